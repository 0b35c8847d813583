//! Which part of a tap one rank computes.

use crate::weights::Share;

/// One rank's part of a tap, along the axis after the tokens'. The parts of all ranks have the same length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shard {
    /// The first head or column that the rank holds.
    pub start: usize,
    /// How many it holds.
    pub len: usize,
    /// How many the model has.
    pub whole: usize,
    /// How many tensors, each divided so, lie side by side on the axis: two for gate and up.
    pub fused: usize,
}

impl Shard {
    /// `None` if the rank holds it all.
    pub(crate) fn of(share: Share) -> Option<Self> {
        Self::of_fused(share, 1)
    }

    pub(crate) fn of_fused(share @ Share { whole, start, len }: Share, fused: usize) -> Option<Self> {
        (!share.is_all()).then_some(Self { start, len, whole, fused })
    }
}
