//! The sparse mixture-of-experts layer.

use super::linear::{ExpertLinear, Linear};
use super::loader::Loader;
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
        let (count, width, hidden) = (config.num_experts, config.expert_width, loader.config().hidden_size);
        let experts = |fused, parts, shape| ExpertLinear::load(loader, &format!("{path}.experts"), fused, parts, shape);
        Ok(Self {
            path: path.into(),
            config,
            gate: Linear::load(loader, &format!("{path}.gate"), hidden, count)?,
            gate_up_proj: experts("gate_up_proj", &["gate_proj", "up_proj"][..], [count, 2 * width, hidden])?,
            down_proj: experts("down_proj", &["down_proj"], [count, hidden, width])?,
        })
    }

    /// `x` and the result are `[tokens, hidden]`. Nothing leaves the device.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        let tap = |name, tensor| step.tap(&self.path, name, tensor);
        let logits = tap("gate", self.gate.forward(x)?)?;
        let choice = step.recipe().gating.run(&logits, &self.config)?;
        let (ids, weights) = (tap("expert_ids", choice.ids)?, tap("expert_weights", choice.weights)?);

        // Rows sorted by expert, so that one grouped matmul serves them all.
        let routed = step.recipe().routing.run(x, &ids, self.config.num_experts)?;
        let hidden = ops::swiglu(&self.gate_up_proj.forward(step, &routed.rows, &routed.counts)?)?;
        let rows = self.down_proj.forward(step, &hidden, &routed.counts)?;
        tap("", ops::moe_finalize_routing(&rows, &routed.positions, &weights)?)
    }
}
