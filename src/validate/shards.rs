//! Taps of which each rank computes a part.
//!
//! The dump's noise floors are those of whole taps, so each rank gathers the whole, and carries on with its part of
//! whatever the listener returns.

use super::run::split_name;
use crate::Result;
use crate::acl::{Communicator, Tensor};
use crate::layers::Backdrop;
use crate::weights::{Share, Shares};

/// How one tap is divided along the axis after the tokens'.
pub(super) struct Split<'a> {
    communicator: &'a Communicator,
    pub(super) share: Share,
    /// How many times the axis holds the whole, one after another: twice for gate and up.
    repeats: usize,
}

impl<'a> Split<'a> {
    /// `None` if the rank has all of the tap.
    pub(super) fn of(backdrop: &'a Backdrop, tap: &str) -> Option<Self> {
        let Shares { heads, kv_heads, mlp_width, shared_width, .. } = *backdrop.shares();
        let (share, repeats) = match split_name(tap)?.1.split_once('.')? {
            ("self_attn", "q_proj" | "q_norm" | "q_plain" | "q_rope" | "attention") => (heads, 1),
            ("self_attn", "k_proj" | "k_norm" | "k_rope" | "v_proj") => (kv_heads, 1),
            ("mlp", "gate_up_proj") => (mlp_width, 2),
            ("mlp", "swiglu") => (mlp_width, 1),
            ("mlp", "shared_experts.gate_up_proj") => (shared_width, 2),
            ("mlp", "shared_experts.swiglu") => (shared_width, 1),
            _ => return None,
        };
        Some(Self { communicator: backdrop.communicator()?, share, repeats })
    }

    fn parts(&self) -> usize {
        self.share.whole / self.share.len
    }

    /// The values that `own` has side by side in the whole tap too.
    fn run_len(&self, own: &Tensor) -> usize {
        own.len() / own.shape()[0] / self.repeats
    }

    /// The whole tap's shape without the token axis, and its values.
    pub(super) fn gather(&self, own: &Tensor) -> Result<(Vec<usize>, Vec<f32>)> {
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
        let runs = whole.chunks(self.run_len(own)).skip(self.share.start / self.share.len).step_by(self.parts());
        runs.flatten().copied().collect()
    }
}
