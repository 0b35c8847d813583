//! The dense feed-forward layer.

use super::linear::Linear;
use super::step::{Shard, Step};
use crate::Result;
use crate::acl::{Tensor, ops};
use crate::weights::{Loader, Part, Share};

/// `down(silu(gate(x)) * up(x))`
#[derive(Debug)]
pub struct Mlp {
    path: String,
    gate_up_proj: Linear,
    down_proj: Linear,
    width: Share,
}

impl Mlp {
    /// Loads the module at `path`, such as `model.layers.0.mlp`.
    pub fn load(loader: &Loader, path: &str) -> Result<Self> {
        Self::load_share(loader, path, loader.shares().mlp_width)
    }

    pub(super) fn load_share(loader: &Loader, path: &str, width: Share) -> Result<Self> {
        let hidden = Share::all(loader.config().hidden_size);
        let part = |name, outputs| Part::new(format!("{path}.{name}_proj"), outputs);
        Ok(Self {
            path: path.into(),
            gate_up_proj: Linear::load_parts(loader, &[part("gate", width), part("up", width)], hidden)?,
            down_proj: Linear::load_parts(loader, &[part("down", hidden)], width)?,
            width,
        })
    }

    /// `x` and the result are `[tokens, hidden]`.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        step.tap(&self.path, "", step.sum_over_ranks(self.partial(step, x)?)?)
    }

    /// This rank's term of the result.
    pub(super) fn partial(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        let tap = |name, shard, tensor| step.tap_shard(&self.path, name, shard, tensor);
        let gate_up = tap("gate_up_proj", Shard::of_fused(self.width, 2), self.gate_up_proj.forward(x)?)?;
        let hidden = tap("swiglu", Shard::of(self.width), ops::swiglu(&gate_up)?)?;
        self.down_proj.forward(&hidden)
    }
}
