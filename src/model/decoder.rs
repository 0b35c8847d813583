//! One decoder layer.

use crate::Result;
use crate::acl::Tensor;
use crate::checkpoint::spec::{LayerSpec, MixerSpec, MlpSpec};
use crate::error::ensure;
use crate::layers::{
    Attention, GatedDeltaNet, LatentAttention, LayerCache, Loader, Mlp, Residual, RmsNorm, SparseMoe, Step,
};

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has few layers")]
enum SelfAttention {
    Grouped(Attention),
    Latent(LatentAttention),
    Linear(GatedDeltaNet),
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has few layers")]
enum FeedForward {
    Dense(Mlp),
    Sparse(SparseMoe),
}

/// One whole layer of any architecture: `h += attention(norm(h)); h += mlp(norm(h))`.
#[derive(Debug)]
pub struct DecoderLayer {
    /// Also the tap name of the layer's output.
    path: String,
    attention_residual_name: String,
    input_layernorm: RmsNorm,
    self_attn: SelfAttention,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
}

impl DecoderLayer {
    /// Loads `model.layers.<index>`.
    pub fn load(loader: &Loader, index: usize) -> Result<Self> {
        let layers = loader.spec().layers.len();
        ensure!(index < layers, "there is no layer {index}: the model's {layers} are numbered from 0");
        Self::from_spec(loader, &loader.spec().layers[index])
    }

    pub(crate) fn from_spec(loader: &Loader, spec: &LayerSpec) -> Result<Self> {
        let LayerSpec { path, norms: [input_norm, post_attention_norm], mixer, mlp, .. } = spec;
        let input_norm = RmsNorm::from_spec(loader, input_norm)?;
        let self_attn = match mixer {
            MixerSpec::Grouped(spec) => SelfAttention::Grouped(Attention::from_spec(loader, spec)?),
            MixerSpec::Latent(spec) => SelfAttention::Latent(LatentAttention::from_spec(loader, spec)?),
            MixerSpec::DeltaNet(spec) => SelfAttention::Linear(GatedDeltaNet::from_spec(loader, spec)?),
        };
        let post_attention_norm = RmsNorm::from_spec(loader, post_attention_norm)?;
        let mlp = match mlp {
            MlpSpec::Dense(spec) => FeedForward::Dense(Mlp::from_spec(loader, spec, loader.shares().mlp_width)?),
            MlpSpec::Sparse(spec) => FeedForward::Sparse(SparseMoe::from_spec(loader, spec)?),
        };
        // The other blocks read their input more than once, as a router does beside its experts.
        let for_attention =
            if let SelfAttention::Grouped(attention) = &self_attn { attention.quantiser() } else { None };
        let for_mlp = if let FeedForward::Dense(mlp) = &mlp { mlp.quantiser() } else { None };
        Ok(Self {
            path: path.clone(),
            attention_residual_name: format!("{path}.attention_residual"),
            input_layernorm: input_norm.feeding(loader, for_attention)?,
            post_attention_layernorm: post_attention_norm.feeding(loader, for_mlp)?,
            self_attn,
            mlp,
        })
    }

    /// Whether it keeps a state for each sequence, in place of keys and values.
    pub(crate) fn is_recurrent(&self) -> bool {
        matches!(self.self_attn, SelfAttention::Linear(_))
    }

    /// `hidden` and the result are `[tokens, hidden]`. The step's keys and values, or its states, are written to `cache`.
    pub fn forward(&self, step: &Step, hidden: &Tensor, cache: &mut LayerCache) -> Result<Tensor> {
        let mut hidden = Residual::from_tensor(step, hidden)?;
        self.attend(step, &mut hidden, cache)?;
        self.feed_forward(step, &mut hidden)?;
        hidden.into_tensor(step)
    }

    pub(crate) fn attend<'a>(&'a self, step: &Step, hidden: &mut Residual<'a>, cache: &mut LayerCache) -> Result<()> {
        let x = hidden.input_through(step, &self.input_layernorm)?;
        let x = match &self.self_attn {
            SelfAttention::Grouped(attention) => attention.forward_input(step, &x, cache)?,
            SelfAttention::Latent(attention) => attention.forward(step, x.floats(), cache)?,
            SelfAttention::Linear(attention) => attention.forward(step, x.floats(), cache)?,
        };
        hidden.add(step, x, &self.attention_residual_name)
    }

    pub(crate) fn feed_forward<'a>(&'a self, step: &Step, hidden: &mut Residual<'a>) -> Result<()> {
        let x = hidden.input_through(step, &self.post_attention_layernorm)?;
        let x = match &self.mlp {
            FeedForward::Dense(mlp) => mlp.forward_input(step, &x)?,
            FeedForward::Sparse(moe) => moe.forward(step, x.floats())?,
        };
        hidden.add(step, x, &self.path)
    }
}
