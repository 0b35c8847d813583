//! Multi-head latent attention over a paged cache of latents.

use std::sync::Arc;

use super::kernels::{PagedLatents, UpProjection};
use super::linear::{Linear, SplitLinear};
use super::lookup::no_such_mixer;
use super::norm::RmsNorm;
use super::step::{LayerCache, Shard, Step};
use crate::Result;
use crate::acl::Tensor;
use crate::checkpoint::LatentConfig;
use crate::checkpoint::spec::{LatentSpec, MixerSpec, Module};
use crate::weights::{Loader, Part, Share};

/// Causal self-attention as in DeepSeek-V3. The cache holds one latent and one rotary key per token, from which every
/// head's key and value follow.
#[derive(Debug)]
pub struct LatentAttention {
    path: String,
    /// Absent if queries are projected directly.
    q_down: Option<(Linear, RmsNorm)>,
    /// The plain and the rotary parts of the heads.
    q_proj: SplitLinear<2>,
    /// The latent and the rotary key.
    kv_a_proj: SplitLinear<2>,
    kv_a_layernorm: RmsNorm,
    kv_b_proj: UpProjection,
    o_proj: Linear,
    heads: Share,
    scale: f64,
}

impl LatentAttention {
    /// Loads the module at `path`, such as `model.layers.0.self_attn`.
    ///
    /// # Errors
    /// Also if the model's attention is grouped-query, which is [`Attention`](super::Attention).
    pub fn load(loader: &Loader, path: &str) -> Result<Self> {
        match loader.spec().mixer(path) {
            Some(MixerSpec::Latent(spec)) => Self::from_spec(loader, spec),
            _ => Err(no_such_mixer(loader, path)),
        }
    }

    pub(crate) fn from_spec(loader: &Loader, spec: &LatentSpec) -> Result<Self> {
        let LatentConfig { query_rank, kv_rank, plain_dim, rotary_dim, value_dim, interleaved } = spec.config;
        let (hidden, heads) = (loader.config().hidden_size, loader.shares().heads);
        let q_down = spec.query_down.as_ref().map(|(module, norm)| -> Result<_> {
            Ok((Linear::load_whole(loader, module)?, RmsNorm::from_spec(loader, norm)?))
        });
        let q_parts = split_heads(&spec.query, heads, [plain_dim, rotary_dim], interleaved);
        let kv_a_parts = split_heads(&spec.kv_down, Share::all(1), [kv_rank, rotary_dim], interleaved);
        let [keys, values] = split_heads(&spec.kv_up, heads, [plain_dim, value_dim], false);
        let per_head =
            |part: Part, dim| -> Result<_> { Ok(loader.per_head_matrix(part)?.reshape(&[heads.len, dim, kv_rank])?) };
        Ok(Self {
            path: spec.path.clone(),
            q_down: q_down.transpose()?,
            q_proj: SplitLinear::load(loader, q_parts, Share::all(query_rank.unwrap_or(hidden)))?,
            kv_a_proj: SplitLinear::load(loader, kv_a_parts, Share::all(hidden))?,
            kv_a_layernorm: RmsNorm::from_spec(loader, &spec.kv_norm)?,
            kv_b_proj: UpProjection { keys: per_head(keys, plain_dim)?, values: per_head(values, value_dim)? },
            o_proj: Linear::load_parts(loader, &[Part::new(&spec.output, Share::all(hidden))], heads.times(value_dim))?,
            heads,
            scale: spec.scale,
        })
    }

    /// `x` and the result are `[tokens, hidden]`. The tokens' latents and rotary keys are written to `cache`.
    pub fn forward(&self, step: &Step, x: &Tensor, cache: &mut LayerCache) -> Result<Tensor> {
        let tap = |name, tensor| step.tap(&self.path, name, tensor);
        let tap_q = |name, tensor| step.tap_shard(&self.path, name, Shard::of(self.heads), tensor);
        let [tokens, _] = x.dims()?;
        let into_heads = |x: Tensor, heads: usize| x.reshape(&[tokens, heads, x.shape()[1] / heads]);

        let [q_plain, q_rotary] = match &self.q_down {
            Some((proj, norm)) => {
                self.q_proj.forward(step, &norm.forward(step, &tap("q_a_proj", proj.forward(x)?)?)?)?
            }
            None => self.q_proj.forward(step, x)?,
        };
        let q_plain = tap_q("q_plain", into_heads(q_plain, self.heads.len)?)?;
        let [latent, k_rotary] = self.kv_a_proj.forward(step, x)?;
        let latent = self.kv_a_layernorm.forward(step, &tap("kv_latent", latent)?)?;
        let (q_rotary, k_rotary) =
            step.kernels().rope.run(into_heads(q_rotary, self.heads.len)?, into_heads(k_rotary, 1)?, &step.angles)?;
        let (q_rotary, k_rotary) = (tap_q("q_rope", q_rotary)?, tap("k_rope", k_rotary)?);

        cache.write(step, [&into_heads(latent, 1)?, &k_rotary])?;
        let [latents, rotary_keys] = cache.pages();
        let heads = step.kernels().latent.run(&PagedLatents {
            plain_query: &q_plain,
            rotary_query: &q_rotary,
            latents,
            rotary_keys,
            up: &self.kv_b_proj,
            sequences: step.sequences(),
            mask: &step.backdrop.mask,
            scale: self.scale,
        })?;
        let heads = tap_q("attention", heads)?;
        let partial = self.o_proj.forward(&heads.reshape(&[tokens, heads.len() / tokens])?)?;
        tap("o_proj", step.sum_over_ranks(partial)?)
    }
}

/// Takes apart a module whose rows are, head by head, two runs of these `widths`.
///
/// If the second run holds `interleaved` rotary pairs, its even rows are put before its odd ones. That is the only
/// pairing that the card's fused RoPE takes, and scores do not change when queries and keys are permuted alike.
fn split_heads(module: &Module, heads: Share, widths @ [first, second]: [usize; 2], interleaved: bool) -> [Part; 2] {
    let row = |index: usize| if interleaved { index % (second / 2) * 2 + index / (second / 2) } else { index };
    let starts = (0..heads.whole).map(|head| head * (first + second));
    let firsts = starts.clone().flat_map(|start| start..start + first);
    let seconds = starts.flat_map(|start| (0..second).map(move |index| start + first + row(index)));
    let order: Arc<[usize]> = firsts.chain(seconds).collect();
    [0, 1].map(|run| {
        let Share { start, len, .. } = heads.times(widths[run]);
        let outputs = Share { whole: order.len(), start: run * heads.whole * first + start, len };
        Part::new(module, outputs).reordered(order.clone())
    })
}
