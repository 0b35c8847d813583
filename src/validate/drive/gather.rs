//! Taps of which each rank computes a part.
//!
//! A reference's noise floors are those of whole taps, so each rank gathers the whole, and carries on with its part of
//! whatever the listener returns.

use crate::Result;
use crate::acl::{Communicator, Tensor};
use crate::layers::Shard;

pub(super) struct Gather<'a> {
    pub(super) communicator: &'a Communicator,
    pub(super) shard: Shard,
}

impl Gather<'_> {
    fn parts(&self) -> usize {
        self.shard.whole / self.shard.len
    }

    /// The values that `own` has side by side in the whole tap too.
    fn run_len(&self, own: &Tensor) -> usize {
        own.len() / own.shape()[0] / self.shard.fused
    }

    /// The whole tap's shape without the token axis, and its values.
    pub(super) fn whole(&self, own: &Tensor) -> Result<(Vec<usize>, Vec<f32>)> {
        let all = self.communicator.all_gather(own)?.to_f32()?;
        // Where ranks hold copies of a head, each takes another copy, so that every one is judged.
        let copies = self.communicator.ranks() / self.parts();
        let parts: Vec<_> = all.chunks(own.len()).skip(self.communicator.rank() % copies).step_by(copies).collect();
        let len = self.run_len(own);
        let runs = (0..own.len()).step_by(len).flat_map(|start| parts.iter().map(move |part| &part[start..][..len]));
        let mut shape = own.shape()[1..].to_vec();
        shape[0] *= self.parts();
        Ok((shape, runs.flatten().copied().collect()))
    }

    /// The values of the `whole` tap that correspond to `own`.
    pub(super) fn select(&self, whole: &[f32], own: &Tensor) -> Vec<f32> {
        let runs = whole.chunks(self.run_len(own)).skip(self.shard.start / self.shard.len).step_by(self.parts());
        runs.flatten().copied().collect()
    }
}
