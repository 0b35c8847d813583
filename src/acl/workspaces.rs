//! How much scratch memory a device wants for some calls.

use acl_sys::{Api, Operator};

use super::error::Result;
use super::graph::largest_workspace;
use super::launch::{Arg, Call, Callee};

/// The largest workspace of some calls, in bytes. They share one when eager, and another in graphs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Workspaces {
    pub eager: usize,
    pub captured: usize,
}

impl Workspaces {
    /// For a `call` whose phase one has asked for `bytes`.
    pub(super) fn of(call: &Call<impl Callee>, api: &Api, bytes: u64) -> Result<Self> {
        let operator = Operator::FusedInferAttentionScoreV4;
        let tells_largest = call.operator.declared() == Some(operator)
            && api.aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize.is_some()
            && call.args.iter().any(|(name, arg)| name.starts_with("blockTable") && matches!(arg, Arg::Tensor(..)));
        let captured = match tells_largest.then(|| largest_workspace(&Call { operator, args: call.args }, api)) {
            None => bytes,
            // A capture would fail in the same way, and leave the steps eager.
            Some(Err(error)) if error.is_refusal() => bytes,
            Some(largest) => largest?,
        };
        Ok(Self { eager: bytes as usize, captured: captured as usize })
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Self { eager: self.eager.max(other.eager), captured: self.captured.max(other.captured) }
    }
}
