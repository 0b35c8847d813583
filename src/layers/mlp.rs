//! The dense feed-forward layer.

use super::linear::Linear;
use super::step::Step;
use crate::Result;
use crate::acl::{Tensor, ops};
use crate::weights::{Loader, Part, Share};

/// `down(silu(gate(x)) * up(x))`
#[derive(Debug)]
pub struct Mlp {
    path: String,
    gate_up_proj: Linear,
    down_proj: Linear,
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
        })
    }

    /// `x` and the result are `[tokens, hidden]`.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        step.tap(&self.path, "", step.sum_over_ranks(self.partial(step, x)?)?)
    }

    /// This rank's term of the result.
    pub(super) fn partial(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        let gate_up = step.tap(&self.path, "gate_up_proj", self.gate_up_proj.forward(x)?)?;
        let hidden = step.tap(&self.path, "swiglu", ops::swiglu(&gate_up)?)?;
        self.down_proj.forward(&hidden)
    }
}
