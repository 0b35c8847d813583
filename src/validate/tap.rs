//! Taps: their names, and how a driver hands them to whoever judges or stores them.

use std::fmt;
use std::ops::Range;

use crate::Result;
use crate::layers::Shard;

/// The model's first tap.
pub(super) const EMBEDDING: &str = "model.embed_tokens";
pub(super) const NORM: &str = "model.norm";
/// The model's last tap.
pub(super) const LOGITS: &str = "lm_head";
/// What the taps of a draft head start with.
pub(super) const DRAFT: &str = "draft.";

// The taps of one block of experts, after the name of the block's own output.
pub(super) const ROUTER_LOGITS: &str = ".gate";
pub(super) const EXPERT_IDS: &str = ".expert_ids";
pub(super) const EXPERT_WEIGHTS: &str = ".expert_weights";

// The tensors of a block's probe, which has a row for each expert where a tap has one for each token.
pub(super) const PROBE_INPUT: &str = ".probe_input";
pub(super) const PROBE_WEIGHTS: &str = ".probe_weights";
pub(super) const PROBE_OUTPUT: &str = ".probe_output";
pub(super) const PROBE_TENSORS: [&str; 3] = [PROBE_INPUT, PROBE_WEIGHTS, PROBE_OUTPUT];

/// Linear attention's recurrent state, after the name of its block. It has a row for each of [`state_steps`].
pub(super) const STATE: &str = ".state";

/// Those of so many `steps` after which states are compared: the first and the last.
pub(super) fn state_steps(steps: usize) -> Vec<usize> {
    (0..steps).filter(|&step| step == 0 || step + 1 == steps).collect()
}

/// Splits a tap's name into its layer and the rest, which is empty for the layer's output.
pub(super) fn split_name(tap: &str) -> Option<(usize, &str)> {
    let rest = tap.strip_prefix("model.layers.")?;
    let (layer, module) = rest.split_once('.').unwrap_or((rest, ""));
    Some((layer.parse().ok()?, module))
}

pub(super) fn is_layer_output(tap: &str) -> bool {
    split_name(tap).is_some_and(|(_, module)| module.is_empty())
}

/// The tap that `layer` starts from.
pub(super) fn input_of_layer(layer: usize) -> String {
    layer.checked_sub(1).map_or(EMBEDDING.into(), |before| format!("model.layers.{before}"))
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

/// A further way to run a module, in which it is fed known inputs as in the isolated run. It displays as a phrase, such
/// as "under graph replay".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Condition {
    /// Each expert is given one of the dump's probe rows.
    ExpertProbe,
    /// The engine's executor prefills the prompt in two steps.
    Chunks,
    /// It starts a sequence after a cache block that another wrote.
    PrefixHit,
    /// It runs several sequences in one step.
    Batch,
    /// It decodes without a graph, because the device captured none.
    Decode,
    /// It decodes by replaying a graph.
    Replay,
    /// It decodes tokens that it takes from the device, as when a step is launched ahead.
    RunAhead,
    /// It replays the graph of a step that holds part of a prompt.
    MixedReplay,
    /// It replays the graph of a step that verifies drafts.
    SpeculativeReplay,
    /// It decodes a sequence that is long enough for attention to split its keys over the cores.
    LongDecode,
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ExpertProbe => "on the experts' probe rows",
            Self::Chunks => "in chunks",
            Self::PrefixHit => "after a prefix hit",
            Self::Batch => "in a batch",
            Self::Decode => "in eager decode",
            Self::Replay => "under graph replay",
            Self::RunAhead => "with tokens from the device",
            Self::MixedReplay => "in a replayed mixed step",
            Self::LongDecode => "in a long sequence's decode",
            Self::SpeculativeReplay => "in a replayed speculative step",
        })
    }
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
    /// This rank's term, if `values` are a sum over ranks.
    pub(super) term: Option<Vec<f32>>,
}

pub(super) trait Listener {
    /// The values of the tap `name`, for a run that starts there.
    fn input(&mut self, mode: Mode, name: &str, tokens: Range<usize>) -> Result<Vec<f32>>;

    /// Whether it has the inputs of a probe of the experts of `block`, and wants the output as an isolated tap.
    fn has_probe(&self, _block: &str) -> bool {
        false
    }

    /// Whether it wants the recurrent state called `name` as a tap. A run carries on with its own.
    fn has_state(&self, _name: &str) -> bool {
        false
    }

    /// Returns the values to carry on with, if not the device's own.
    fn tap(&mut self, tap: Tap) -> Result<Option<Vec<f32>>>;
}
