//! What a step is, and what it answers.

use std::ops::{Deref, Range};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Choice;
use crate::layers::StateSlots;
use crate::model::Batch;

/// One step: the tokens to run, and what to bring back of them. Every rank runs the same one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StepPlan {
    pub(super) batch: Batch,
    /// One for each [`Answer`], in the order of the batch's rows.
    pub(super) reads: Vec<Read>,
}

impl StepPlan {
    /// Empties it, keeping its memory.
    pub fn clear(&mut self) {
        self.batch.clear();
        self.reads.clear();
    }

    /// Adds a sequence's next `tokens`, which follow the `past` ones that its `blocks` hold. It gets one answer to
    /// `read`, and one more for each token of the `draft` that follows them.
    pub fn push(&mut self, tokens: &[u32], draft: &[u32], past: usize, blocks: &[u32], read: Read) {
        self.push_with(tokens, draft, past, blocks, |_| read.clone());
    }

    /// Like [`push`](Self::push), with the `read` of each row by how many tokens of the draft precede it.
    pub fn push_with(
        &mut self,
        tokens: &[u32],
        draft: &[u32],
        past: usize,
        blocks: &[u32],
        read: impl FnMut(usize) -> Read,
    ) {
        let first = self.reads.len();
        self.reads.extend((0..=draft.len()).map(read));
        let tokens = if draft.is_empty() { tokens } else { &[tokens, draft].concat() };
        self.batch.push(tokens, past, blocks, self.reads[first..].iter().map(Read::rows).sum());
    }

    /// Says where the sequence that was pushed last keeps its recurrent state, if it has one.
    pub fn hold(&mut self, state: Option<&StateSlots>) {
        if let Some(slots) = state {
            self.batch.hold(slots);
        }
    }
}

/// What the host needs of the logits after a sequence's tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Read {
    /// The tokens only fill the cache.
    Nothing,
    /// The next token, which the device chooses.
    Token(Choice),
    /// Every logit.
    Row,
    /// The log-probability of each of these after one of the sequence's last tokens, in order, with the `k` likeliest
    /// tokens there.
    Score { targets: Vec<u32>, k: usize },
}

impl Read {
    /// The likeliest next token.
    pub fn greedy() -> Self {
        Self::Token(Choice::GREEDY)
    }

    /// How many rows of the final hidden state it takes.
    pub(super) fn rows(&self) -> usize {
        match self {
            Self::Nothing => 0,
            Self::Token(_) | Self::Row => 1,
            Self::Score { targets, .. } => targets.len(),
        }
    }
}

/// The answer to a [`Read`].
#[derive(Clone, Debug)]
pub(crate) enum Answer {
    Nothing,
    /// `None` if the logits were no distribution.
    Token(Option<Chosen>),
    Row(SharedRow),
    Scores(Vec<Scored>),
}

/// The answer to a [`Read::Token`].
#[derive(Clone, Debug)]
pub(crate) struct Chosen {
    pub token: u32,
    /// Under the model's own distribution, if they were asked for.
    pub logprobs: Option<Scored>,
}

/// One token's log-probability.
#[derive(Clone, Debug)]
pub(crate) struct Scored {
    pub logprob: f32,
    /// The likeliest tokens and their log-probabilities, likeliest first: at least as many as were asked for.
    pub top: Vec<(u32, f32)>,
}

/// One row of a download, which is too large to copy.
#[derive(Clone, Debug)]
pub(crate) struct SharedRow {
    pub(super) rows: Arc<Vec<f32>>,
    pub(super) range: Range<usize>,
}

impl Deref for SharedRow {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.rows[self.range.clone()]
    }
}
