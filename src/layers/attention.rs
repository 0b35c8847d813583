//! Grouped-query attention over the paged cache.

use super::kernels::PagedAttention;
use super::linear::{Linear, SplitLinear};
use super::norm::RmsNorm;
use super::step::{LayerCache, Shard, Step};
use crate::Result;
use crate::acl::Tensor;
use crate::error::ensure;
use crate::weights::{Loader, Part, Share};

/// Causal self-attention with rotary positions and, as in Qwen3, an optional norm on each query and key head.
#[derive(Debug)]
pub struct Attention {
    path: String,
    qkv_proj: SplitLinear<3>,
    qk_norm: Option<(RmsNorm, RmsNorm)>,
    o_proj: Linear,
    head_dim: usize,
    q_shard: Option<Shard>,
    kv_shard: Option<Shard>,
}

impl Attention {
    /// Loads the module at `path`, such as `model.layers.0.self_attn`.
    ///
    /// # Errors
    /// Also if the model's attention is latent, which is [`LatentAttention`](super::LatentAttention).
    pub fn load(loader: &Loader, path: &str) -> Result<Self> {
        let (config, shares) = (loader.config(), loader.shares());
        ensure!(config.latent.is_none(), "{path} is latent attention; load it as LatentAttention");
        let (hidden, head_dim) = (Share::all(config.hidden_size), config.head_dim);
        let (q_width, kv_width) = (shares.heads.times(head_dim), shares.kv_heads.times(head_dim));
        let part = |name, outputs| Part::new(format!("{path}.{name}_proj"), outputs);
        let (q_shard, kv_shard) = (Shard::of(shares.heads), Shard::of(shares.kv_heads));
        let norm =
            |name, shard| RmsNorm::load(loader, &format!("{path}.{name}"), head_dim).map(|norm| norm.over_heads(shard));
        Ok(Self {
            path: path.into(),
            qkv_proj: SplitLinear::load(
                loader,
                [part("q", q_width), part("k", kv_width), part("v", kv_width)],
                hidden,
            )?,
            qk_norm: if config.qk_norm { Some((norm("q_norm", q_shard)?, norm("k_norm", kv_shard)?)) } else { None },
            o_proj: Linear::load_parts(loader, &[part("o", hidden)], q_width)?,
            head_dim,
            q_shard,
            kv_shard,
        })
    }

    /// `x` and the result are `[tokens, hidden]`. The tokens' keys and values are written to `cache`.
    pub fn forward(&self, step: &Step, x: &Tensor, cache: &mut LayerCache) -> Result<Tensor> {
        let tap_q = |name, tensor| step.tap_shard(&self.path, name, self.q_shard, tensor);
        let tap_kv = |name, tensor| step.tap_shard(&self.path, name, self.kv_shard, tensor);
        let [tokens, _] = x.dims()?;
        let into_heads = |x: Tensor| x.reshape(&[tokens, x.shape()[1] / self.head_dim, self.head_dim]);

        let [q, k, v] = self.qkv_proj.forward(x)?;
        let (q, k, v) =
            (tap_q("q_proj", into_heads(q)?)?, tap_kv("k_proj", into_heads(k)?)?, tap_kv("v_proj", into_heads(v)?)?);
        let (q, k) = match &self.qk_norm {
            Some((q_norm, k_norm)) => (q_norm.forward(step, &q)?, k_norm.forward(step, &k)?),
            None => (q, k),
        };
        let (q, k) = step.kernels().rope.run(q, k, &step.angles)?;
        let (q, k) = (tap_q("q_rope", q)?, tap_kv("k_rope", k)?);

        cache.write(step, [&k, &v])?;
        let [keys, values] = cache.pages();
        let heads = step.kernels().attention.run(&PagedAttention {
            query: &q,
            keys,
            values,
            sequences: step.sequences(),
            mask: &step.backdrop.mask,
            scale: (self.head_dim as f64).powf(-0.5),
        })?;
        let heads = tap_q("attention", heads)?;
        let partial = self.o_proj.forward(&heads.reshape(&[tokens, heads.len() / tokens])?)?;
        step.tap(&self.path, "o_proj", step.sum_over_ranks(partial)?)
    }
}
