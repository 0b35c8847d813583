//! How much scratch memory a device wants for some calls.

use acl_sys::{Api, Operator};

use super::error::Result;
use super::graph::largest_workspace;
use super::launch::{Arg, Call};

/// The largest workspace of some calls, in bytes. They share one when eager, and another in graphs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Workspaces {
    pub eager: usize,
    pub captured: usize,
}

impl Workspaces {
    /// For a `call` whose phase one has asked for `bytes`.
    pub(super) fn of(call: &Call, api: &Api, bytes: u64) -> Result<Self> {
        let is_paged =
            || call.args.iter().any(|arg| arg.0.starts_with("blockTable") && matches!(arg.1, Arg::Tensor(..)));
        let tells_largest = call.operator == Operator::FusedInferAttentionScoreV4
            && api.aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize.is_some();
        let captured = match tells_largest && is_paged() {
            // A capture would fail in the same way, and leave the steps eager.
            true => {
                largest_workspace(call, api).or_else(|error| if error.is_refusal() { Ok(bytes) } else { Err(error) })?
            }
            false => bytes,
        };
        Ok(Self { eager: bytes as usize, captured: captured as usize })
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Self { eager: self.eager.max(other.eager), captured: self.captured.max(other.captured) }
    }
}
