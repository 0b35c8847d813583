//! Where a sequence's recurrent state is during one step. A slot holds one state, and has the same number in each layer.

use serde::{Deserialize, Serialize};

/// The most guesses that a recurrent state can be rolled back from.
pub(crate) const MAX_STATE_DRAFT: usize = 7;

/// The slots of one sequence of a batch. No other sequence of the batch may write them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StateSlots {
    /// Holds the state before the step, unless the sequence starts or resumes, and receives that after `end` tokens.
    pub slot: u32,
    pub end: usize,
    pub resumes: Option<Resume>,
    /// In rising order, lengths up to `end` after which the state is also copied to a slot.
    pub snapshots: Vec<(usize, u32)>,
    /// These receive the state after each of the guesses that follow `end`. Any further tokens are padding.
    pub drafts: Vec<u32>,
}

/// A snapshot to start from. It is read before the step writes anything, so the same step may reuse its memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Resume {
    pub slot: u32,
    /// Holds the keys and values of the snapshot's last block, which are copied to the sequence's own.
    pub block: u32,
}
