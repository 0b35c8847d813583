//! The sparse mixture-of-experts layer.

use super::linear::{Experts, Linear};
use super::lookup::no_such_block;
use super::mlp::Mlp;
use super::router::Gate;
use super::step::Step;
use crate::acl::{Tensor, ops};
use crate::checkpoint::spec::{MlpSpec, SparseSpec};
use crate::weights::Loader;
use crate::{Error, Result};

/// Each token's weighted sum over the few gated MLPs that a router picks for it, plus any that all tokens share.
#[derive(Debug)]
pub struct SparseMoe {
    path: String,
    gate: Gate,
    experts: Experts,
    shared_experts: Option<Mlp>,
    shared_expert_gate: Option<Linear>,
}

impl SparseMoe {
    /// Loads the module at `path`, such as `model.layers.0.mlp`.
    pub fn load(loader: &Loader, path: &str) -> Result<Self> {
        match loader.spec().mlp(path) {
            Some(MlpSpec::Sparse(spec)) => Self::from_spec(loader, spec),
            Some(MlpSpec::Dense(_)) => Err(Error::InvalidInput(format!("{path} is dense; load it as Mlp"))),
            None => Err(no_such_block(loader, path)),
        }
    }

    pub(crate) fn from_spec(loader: &Loader, spec: &SparseSpec) -> Result<Self> {
        let shared_width = loader.shares().shared_width;
        Ok(Self {
            path: spec.path.clone(),
            gate: Gate::load(loader, spec)?,
            experts: Experts::load(loader, spec)?,
            shared_experts: spec
                .shared
                .as_ref()
                .map(|shared| Mlp::from_spec(loader, shared, shared_width))
                .transpose()?,
            shared_expert_gate: spec.shared_gate.as_ref().map(|gate| Linear::load_whole(loader, gate)).transpose()?,
        })
    }

    /// `x` and the result are `[tokens, hidden]`. Nothing leaves the device.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        let tap = |name, tensor| step.tap(&self.path, name, tensor);
        let choice = self.gate.forward(step, x)?;
        let (ids, weights) = (tap("expert_ids", choice.ids)?, tap("expert_weights", choice.weights)?);

        // Rows sorted by expert, so that one grouped matmul serves them all.
        let routing = &step.backdrop.routing;
        let (routed, weights) = routing.dispatch(x, &ids, weights, self.experts.row_form(step))?;
        let rows = self.experts.forward(step, &routed)?;
        let mut partial = routing.combine(&rows, &routed, &weights)?;
        if let Some(shared_experts) = &self.shared_experts {
            let shared = shared_experts.partial(step, &x.into())?;
            partial = match &self.shared_expert_gate {
                Some(gate) => {
                    let share = tap("shared_expert_weight", ops::sigmoid(&gate.forward(x)?)?)?;
                    ops::addcmul(&partial, &shared, &share, 1.0)?
                }
                None => ops::add(&partial, &shared)?,
            };
        }
        tap("", step.sum_over_ranks(partial)?)
    }
}
