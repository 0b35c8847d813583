//! One decoder layer.

use crate::Result;
use crate::layers::{Attention, LatentAttention, LayerCache, Loader, Mlp, Residual, RmsNorm, SparseMoe, Step};

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "all layers of a model have the same")]
enum SelfAttention {
    Grouped(Attention),
    Latent(LatentAttention),
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has few layers")]
enum FeedForward {
    Dense(Mlp),
    Sparse(SparseMoe),
}

/// `h += attention(norm(h)); h += mlp(norm(h))`
#[derive(Debug)]
pub(crate) struct DecoderLayer {
    /// Also the tap name of the layer's output.
    path: String,
    attention_residual_name: String,
    input_layernorm: RmsNorm,
    self_attn: SelfAttention,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
}

impl DecoderLayer {
    pub(crate) fn load(loader: &Loader, index: usize) -> Result<Self> {
        let path = format!("model.layers.{index}");
        let norm = |name| RmsNorm::load(loader, &format!("{path}.{name}"), loader.config().hidden_size);
        let (self_attn, mlp) = (format!("{path}.self_attn"), format!("{path}.mlp"));
        Ok(Self {
            attention_residual_name: format!("{path}.attention_residual"),
            input_layernorm: norm("input_layernorm")?,
            self_attn: match loader.config().latent {
                Some(_) => SelfAttention::Latent(LatentAttention::load(loader, &self_attn)?),
                None => SelfAttention::Grouped(Attention::load(loader, &self_attn)?),
            },
            post_attention_layernorm: norm("post_attention_layernorm")?,
            mlp: if loader.config().is_sparse(index) {
                FeedForward::Sparse(SparseMoe::load(loader, &mlp)?)
            } else {
                FeedForward::Dense(Mlp::load(loader, &mlp)?)
            },
            path,
        })
    }

    pub(crate) fn attend<'a>(&'a self, step: &Step, hidden: &mut Residual<'a>, cache: &mut LayerCache) -> Result<()> {
        let x = hidden.normed(step, &self.input_layernorm)?;
        let x = match &self.self_attn {
            SelfAttention::Grouped(attention) => attention.forward(step, &x, cache)?,
            SelfAttention::Latent(attention) => attention.forward(step, &x, cache)?,
        };
        hidden.add(step, x, &self.attention_residual_name)
    }

    pub(crate) fn feed_forward<'a>(&'a self, step: &Step, hidden: &mut Residual<'a>) -> Result<()> {
        let x = hidden.normed(step, &self.post_attention_layernorm)?;
        let x = match &self.mlp {
            FeedForward::Dense(mlp) => mlp.forward(step, &x)?,
            FeedForward::Sparse(moe) => moe.forward(step, &x)?,
        };
        hidden.add(step, x, &self.path)
    }
}
