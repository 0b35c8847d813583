//! The dense feed-forward layer.

use super::linear::Linear;
use super::loader::Loader;
use super::sharding::Share;
use super::step::Step;
use crate::Result;
use crate::acl::{Tensor, ops};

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
        let (hidden, width) = (Share::all(loader.config().hidden_size), loader.layout().mlp_width);
        let [gate, up, down] = ["gate", "up", "down"].map(|name| format!("{path}.{name}_proj"));
        Ok(Self {
            path: path.into(),
            gate_up_proj: Linear::load_shares(loader, &[(&gate, width), (&up, width)], hidden)?,
            down_proj: Linear::load_shares(loader, &[(&down, hidden)], width)?,
        })
    }

    /// `x` and the result are `[tokens, hidden]`.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        let gate_up = step.tap(&self.path, "gate_up_proj", self.gate_up_proj.forward(x)?)?;
        let hidden = step.tap(&self.path, "swiglu", ops::swiglu(&gate_up)?)?;
        step.tap(&self.path, "", step.sum_over_ranks(self.down_proj.forward(&hidden)?)?)
    }
}
