//! The sparse mixture-of-experts layer.

use super::linear::{ExpertLinear, Linear};
use super::loader::Loader;
use super::sharding::{Layout, Share};
use super::step::Step;
use crate::acl::{Tensor, ops};
use crate::checkpoint::MoeConfig;
use crate::{Error, Result};

/// Each token's weighted sum over the few gated MLPs that a router picks for it.
#[derive(Debug)]
pub struct SparseMoe {
    path: String,
    config: MoeConfig,
    gate: Linear,
    gate_up_proj: ExpertLinear,
    down_proj: ExpertLinear,
}

impl SparseMoe {
    /// Loads the module at `path`, such as `model.layers.0.mlp`.
    pub fn load(loader: &Loader, path: &str) -> Result<Self> {
        let no_experts = || Error::InvalidInput(format!("{path} cannot be loaded as experts: the model is dense"));
        let config = loader.config().moe.clone().ok_or_else(no_experts)?;
        let Layout { experts, expert_width: width, .. } = *loader.layout();
        let hidden = Share::all(loader.config().hidden_size);
        let load = |fused, parts, shares| ExpertLinear::load(loader, &format!("{path}.experts"), fused, parts, shares);
        Ok(Self {
            path: path.into(),
            config,
            gate: Linear::load(loader, &format!("{path}.gate"), hidden.whole, experts.whole)?,
            gate_up_proj: load("gate_up_proj", &["gate_proj", "up_proj"][..], [experts, width, hidden])?,
            down_proj: load("down_proj", &["down_proj"], [experts, hidden, width])?,
        })
    }

    /// `x` and the result are `[tokens, hidden]`. Nothing leaves the device.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        let tap = |name, tensor| step.tap(&self.path, name, tensor);
        let logits = tap("gate", self.gate.forward(x)?)?;
        let choice = step.recipe().gating.run(&logits, &self.config)?;
        let (ids, weights) = (tap("expert_ids", choice.ids)?, tap("expert_weights", choice.weights)?);

        // Rows sorted by expert, so that one grouped matmul serves them all.
        let routing = &step.backdrop.routing;
        let (routed, weights) = routing.dispatch(x, &ids, weights, self.gate_up_proj.row_form(step))?;
        let hidden = ops::swiglu(&self.gate_up_proj.forward_routed(step, &routed)?)?;
        let rows = self.down_proj.forward_in(step, &hidden, &routed.counts)?;
        let partial = routing.combine(&rows, &routed, &weights)?;
        tap("", step.sum_over_ranks(partial)?)
    }
}
