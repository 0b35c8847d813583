//! The operators that differ between CANN releases, and the choice among them. A kernel here is one operator, or a few
//! in a row, that does one job.

mod answers;
mod attention;
mod delta_rule;
mod latent;
mod moe;
mod probe;
mod rows;
mod sequences;
#[cfg(test)]
mod tests;
mod trials;
mod tuning;

use std::fmt;

pub(super) use attention::PagedAttention;
pub(crate) use attention::{AttentionKernel, RopeKernel};
pub(crate) use delta_rule::RecurrentKernel;
pub(crate) use latent::LatentKernel;
pub(super) use latent::{PagedLatents, UpProjection};
pub(super) use moe::Routing;
pub(crate) use moe::{GatingKernel, RoutingKernel};
pub(crate) use probe::{Decision, Probe, Rejection};
pub(crate) use rows::{CacheWriteKernel, SplitKernel};
pub(super) use sequences::Sequences;
pub(crate) use tuning::AttentionForm;
use tuning::DecodeKernels;

use crate::acl::Workspaces;
use crate::acl::ops::GroupedMatmulVersion;

/// Tokens per cache block: the only size that every CANN release takes for both prefill and decode.
pub const BLOCK_SIZE: usize = 128;

/// One of several ways to do the same job.
trait Candidate: Copy + fmt::Display + 'static {
    /// Its name among the kernels of all jobs.
    const KEY: fn(Self) -> Kernel;
    /// What it computes.
    const JOB: &str;
    /// Best first.
    const CANDIDATES: &[Self];
}

/// A kernel of any job. It displays as the operators that it calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kernel {
    Split(SplitKernel),
    Rope(RopeKernel),
    CacheWrite(CacheWriteKernel),
    Attention(AttentionKernel),
    /// Attention, when every sequence brings one token.
    Decode(AttentionKernel),
    Latent(LatentKernel),
    Recurrent(RecurrentKernel),
    /// The gated delta rule for many tokens of a sequence.
    Chunked,
    Gating(GatingKernel),
    Routing(RoutingKernel),
    /// V3, quantising the rows that it sorts.
    Int8Routing,
    GroupedMatmul(GroupedMatmulVersion),
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rope(kernel) => kernel.fmt(f),
            Self::Split(kernel) => kernel.fmt(f),
            Self::CacheWrite(kernel) => kernel.fmt(f),
            Self::Attention(kernel) => kernel.fmt(f),
            Self::Decode(kernel) => write!(f, "{kernel}, one token each"),
            Self::Latent(kernel) => kernel.fmt(f),
            Self::Recurrent(kernel) => kernel.fmt(f),
            Self::Chunked => f.write_str("aclnnChunkGatedDeltaRule"),
            Self::Gating(kernel) => kernel.fmt(f),
            Self::Routing(kernel) => kernel.fmt(f),
            Self::Int8Routing => write!(f, "{}, to int8", RoutingKernel::V3),
            Self::GroupedMatmul(kernel) => kernel.fmt(f),
        }
    }
}

/// The kernels that one device accepts for one model. For a job that the model lacks, it holds the first candidate.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernels {
    pub(super) rope: RopeKernel,
    pub(super) split: SplitKernel,
    short_write: CacheWriteKernel,
    middling_write: CacheWriteKernel,
    pub(super) attention: AttentionKernel,
    decode: DecodeKernels,
    pub(super) latent: LatentKernel,
    pub(super) recurrent: RecurrentKernel,
    /// If not, a prompt goes through the recurrent operator, a few tokens at a time.
    pub(super) can_chunk: bool,
    pub(super) gating: GatingKernel,
    pub(super) routing: RoutingKernel,
    /// Whether routing can quantise the rows that it sorts.
    pub(super) routes_to_int8: bool,
    pub(super) grouped_matmul: GroupedMatmulVersion,
    pub(super) workspaces: Workspaces,
}
