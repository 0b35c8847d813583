//! Grouped-query attention over the paged cache.

use super::kernels::PagedAttention;
use super::linear::{Linear, SplitLinear};
use super::lookup::no_such_mixer;
use super::norm::RmsNorm;
use super::step::{LayerCache, Shard, Step};
use crate::Result;
use crate::acl::{Tensor, ops};
use crate::checkpoint::spec::{AttentionSpec, MixerSpec};
use crate::weights::{Input, Loader, Part, Quantiser, Share};

/// Causal self-attention with rotary positions and, as in Qwen3, an optional norm on each query and key head.
/// From Qwen3-Next on, a gate multiplies each element of the result.
#[derive(Debug)]
pub struct Attention {
    path: String,
    qkv_proj: SplitLinear<3>,
    qk_norm: Option<(RmsNorm, RmsNorm)>,
    gate_proj: Option<Linear>,
    o_proj: Linear,
    head_dim: usize,
    scale: f64,
    q_shard: Option<Shard>,
    kv_shard: Option<Shard>,
}

impl Attention {
    /// Loads the module at `path`, such as `model.layers.0.self_attn`.
    ///
    /// # Errors
    /// Also if the model's attention is latent, which is [`LatentAttention`](super::LatentAttention).
    pub fn load(loader: &Loader, path: &str) -> Result<Self> {
        match loader.spec().mixer(path) {
            Some(MixerSpec::Grouped(spec)) => Self::from_spec(loader, spec),
            _ => Err(no_such_mixer(loader, path)),
        }
    }

    pub(crate) fn from_spec(loader: &Loader, spec: &AttentionSpec) -> Result<Self> {
        let &AttentionSpec { qkv: [ref q, ref k, ref v], head_dim, scale, .. } = spec;
        let (shares, hidden) = (loader.shares(), Share::all(loader.config().hidden_size));
        let (q_width, kv_width) = (shares.heads.times(head_dim), shares.kv_heads.times(head_dim));
        let (q_shard, kv_shard) = (Shard::of(shares.heads), Shard::of(shares.kv_heads));
        let norm = |spec, shard| RmsNorm::from_spec(loader, spec).map(|norm| norm.over_heads(shard));
        // With a gate, a head has its query's rows and then its gate's.
        let half = |first| Part::of_rows(q, q_width.range().map(|row| row / head_dim * head_dim + first + row));
        let queries = if spec.is_gated { half(0) } else { Part::new(q, q_width) };
        let parts = [queries, Part::new(k, kv_width), Part::new(v, kv_width)];
        Ok(Self {
            path: spec.path.clone(),
            qkv_proj: SplitLinear::load(loader, parts, Share::all(q.shape[1]))?,
            qk_norm: match &spec.qk_norms {
                Some([q_norm, k_norm]) => Some((norm(q_norm, q_shard)?, norm(k_norm, kv_shard)?)),
                None => None,
            },
            gate_proj: spec.is_gated.then(|| Linear::load_parts(loader, &[half(head_dim)], hidden)).transpose()?,
            o_proj: Linear::load_parts(loader, &[Part::new(&spec.output, hidden)], q_width)?,
            head_dim,
            scale,
            q_shard,
            kv_shard,
        })
    }

    /// `x` and the result are `[tokens, hidden]`. The tokens' keys and values are written to `cache`.
    pub fn forward(&self, step: &Step, x: &Tensor, cache: &mut LayerCache) -> Result<Tensor> {
        self.forward_input(step, &x.into(), cache)
    }

    /// How it quantises its input, if the norm before it may do that for it.
    pub(crate) fn quantiser(&self) -> Option<&Quantiser> {
        self.qkv_proj.quantiser().filter(|_| self.gate_proj.is_none())
    }

    pub(crate) fn forward_input(&self, step: &Step, x: &Input, cache: &mut LayerCache) -> Result<Tensor> {
        let tap_q = |name, tensor| step.tap_shard(&self.path, name, self.q_shard, tensor);
        let tap_kv = |name, tensor| step.tap_shard(&self.path, name, self.kv_shard, tensor);
        let [tokens, _] = x.tensor().dims()?;
        let into_heads = |x: Tensor| x.reshape(&[tokens, x.shape()[1] / self.head_dim, self.head_dim]);

        let [q, k, v] = self.qkv_proj.forward_input(step, x)?;
        // The module of that name gives the gates too.
        let q_name = if self.gate_proj.is_some() { "query" } else { "q_proj" };
        let (q, k, v) =
            (tap_q(q_name, into_heads(q)?)?, tap_kv("k_proj", into_heads(k)?)?, tap_kv("v_proj", into_heads(v)?)?);
        let (q, k) = match &self.qk_norm {
            Some((q_norm, k_norm)) => (q_norm.forward(step, &q)?, k_norm.forward(step, &k)?),
            None => (q, k),
        };
        let (q, k) = step.kernels().rope.run_on_start(q, k, &step.angles)?;
        let (q, k) = (tap_q("q_rope", q)?, tap_kv("k_rope", k)?);

        cache.write(step, [&k, &v])?;
        let [keys, values] = cache.pages();
        let heads = step.attention_form.run(&PagedAttention {
            query: &q,
            keys,
            values,
            sequences: step.sequences(),
            mask: &step.backdrop.mask,
            scale: self.scale,
        })?;
        let mut heads = tap_q("attention", heads)?;
        if let Some(gate_proj) = &self.gate_proj {
            let gate = tap_q("output_gate", into_heads(gate_proj.forward_input(x)?)?)?;
            heads = tap_q("gated", ops::mul(&heads, &ops::sigmoid(&gate)?)?)?;
        }
        let partial = self.o_proj.forward(&heads.reshape(&[tokens, heads.len() / tokens])?)?;
        step.tap(&self.path, "o_proj", step.sum_over_ranks(partial)?)
    }
}
