//! What a step is, and what it answers.

use std::ops::{Deref, Range};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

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
        let answers = 1 + draft.len();
        let tokens = if draft.is_empty() { tokens } else { &[tokens, draft].concat() };
        self.batch.push(tokens, past, blocks, answers * read.rows());
        self.reads.extend(std::iter::repeat_n(read, answers));
    }
}

/// What the host needs of the logits after a sequence's tokens. The less it is, the less is downloaded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Read {
    /// The tokens only fill the cache.
    Nothing,
    /// The likeliest next token.
    Best,
    /// The `k` largest logits and, if `normalised`, the log-probability of the largest.
    Top { k: usize, normalised: bool },
    /// Every logit.
    Row,
    /// The log-probability of each of these after one of the sequence's last tokens, in order, with the `k` likeliest
    /// tokens there.
    Score { targets: Vec<u32>, k: usize },
}

impl Read {
    /// How many rows of the final hidden state it takes.
    pub(super) fn rows(&self) -> usize {
        match self {
            Self::Nothing => 0,
            Self::Best | Self::Top { .. } | Self::Row => 1,
            Self::Score { targets, .. } => targets.len(),
        }
    }
}

/// The answer to a [`Read`].
#[derive(Clone, Debug)]
pub(crate) enum Answer {
    Nothing,
    Logits(Logits),
    Scores(Vec<Scored>),
}

/// One row of a [`Read::Score`].
#[derive(Clone, Debug)]
pub(crate) struct Scored {
    pub logprob: f32,
    /// The likeliest tokens and their log-probabilities, likeliest first: at least as many as were asked for.
    pub top: Vec<(u32, f32)>,
}

/// As much of one row of logits as was read.
#[derive(Clone, Debug)]
pub(crate) enum Logits {
    Best(u32),
    /// In place of `Best`, for a row that holds a NaN.
    NotANumber,
    Top {
        /// The tokens with the largest logits, and those: at least as many as were asked for.
        tokens: Vec<(u32, f32)>,
        /// Any other token's is less by as much as its logit is.
        best_logprob: Option<f32>,
    },
    Row(SharedRow),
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

#[cfg(test)]
impl Logits {
    pub fn row(logits: &[f32]) -> Self {
        Self::Row(SharedRow { rows: Arc::new(logits.into()), range: 0..logits.len() })
    }
}
