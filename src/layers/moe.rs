//! The sparse mixture-of-experts layer.

use super::linear::ExpertLinear;
use super::mlp::Mlp;
use super::router::Gate;
use super::step::Step;
use crate::acl::{Tensor, ops};
use crate::weights::{Loader, Share, Shares};
use crate::{Error, Result};

/// Each token's weighted sum over the few gated MLPs that a router picks for it, plus any that all tokens share.
#[derive(Debug)]
pub struct SparseMoe {
    path: String,
    gate: Gate,
    gate_up_proj: ExpertLinear,
    down_proj: ExpertLinear,
    shared_experts: Option<Mlp>,
}

impl SparseMoe {
    /// Loads the module at `path`, such as `model.layers.0.mlp`.
    pub fn load(loader: &Loader, path: &str) -> Result<Self> {
        let no_experts = || Error::InvalidInput(format!("{path} cannot be loaded as experts: the model is dense"));
        let config = loader.config().moe.as_ref().ok_or_else(no_experts)?;
        let Shares { experts, expert_width: width, shared_width, .. } = *loader.shares();
        let hidden = Share::all(loader.config().hidden_size);
        let load = |fused, parts, shares| ExpertLinear::load(loader, &format!("{path}.experts"), fused, parts, shares);
        Ok(Self {
            path: path.into(),
            gate: Gate::load(loader, format!("{path}.gate"), config)?,
            gate_up_proj: load("gate_up_proj", &["gate_proj", "up_proj"][..], [experts, width, hidden])?,
            down_proj: load("down_proj", &["down_proj"], [experts, hidden, width])?,
            shared_experts: (shared_width.whole > 0)
                .then(|| Mlp::load_share(loader, &format!("{path}.shared_experts"), shared_width))
                .transpose()?,
        })
    }

    /// `x` and the result are `[tokens, hidden]`. Nothing leaves the device.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        let tap = |name, tensor| step.tap(&self.path, name, tensor);
        let choice = self.gate.forward(step, x)?;
        let (ids, weights) = (tap("expert_ids", choice.ids)?, tap("expert_weights", choice.weights)?);

        // Rows sorted by expert, so that one grouped matmul serves them all.
        let routing = &step.backdrop.routing;
        let (routed, weights) = routing.dispatch(x, &ids, weights, self.gate_up_proj.row_form(step))?;
        let hidden = ops::swiglu(&self.gate_up_proj.forward_routed(step, &routed)?)?;
        let rows = self.down_proj.forward_in(step, &hidden, &routed.counts)?;
        let mut partial = routing.combine(&rows, &routed, &weights)?;
        if let Some(shared_experts) = &self.shared_experts {
            partial = ops::add(&partial, &shared_experts.partial(step, x)?)?;
        }
        tap("", step.sum_over_ranks(partial)?)
    }
}
