//! Taps: their names, and how a driver hands them to whoever judges or stores them.

use std::ops::Range;

use crate::Result;
use crate::layers::Shard;

/// The model's last tap.
pub(super) const LOGITS: &str = "lm_head";

// The taps of one block of experts, after the name of the block's own output.
pub(super) const ROUTER_LOGITS: &str = ".gate";
pub(super) const EXPERT_IDS: &str = ".expert_ids";
pub(super) const EXPERT_WEIGHTS: &str = ".expert_weights";

/// Splits a tap's name into its layer and the rest, which is empty for the layer's output.
pub(super) fn split_name(tap: &str) -> Option<(usize, &str)> {
    let rest = tap.strip_prefix("model.layers.")?;
    let (layer, module) = rest.split_once('.').unwrap_or((rest, ""));
    Some((layer.parse().ok()?, module))
}

/// The block whose choice of experts `tap` is, if it is one.
pub(super) fn block_of_ids(tap: &str) -> Option<&str> {
    tap.strip_suffix(EXPERT_IDS)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Mode {
    /// Each module is fed the reference's input.
    Isolated,
    /// Each module is fed the device's own results.
    Accumulated,
}

/// One step's rows of an intermediate, on the host and gathered from all ranks.
pub(super) struct Tap<'a> {
    pub(super) mode: Mode,
    pub(super) name: &'a str,
    pub(super) tokens: Range<usize>,
    /// Without the token axis.
    pub(super) shape: &'a [usize],
    pub(super) values: Vec<f32>,
    /// What this rank computed, if other ranks computed the rest.
    pub(super) shard: Option<Shard>,
}

pub(super) trait Listener {
    /// The values of the tap `name`, for a run that starts there.
    fn input(&mut self, mode: Mode, name: &str, tokens: Range<usize>) -> Result<Vec<f32>>;

    /// Returns the values to carry on with, if not the device's own.
    fn tap(&mut self, tap: Tap) -> Result<Option<Vec<f32>>>;
}
