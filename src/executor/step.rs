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
    pub reads: Vec<Read>,
    /// Each a row of the batch, and which of the last step's chosen tokens it gets.
    pub(super) carried: Vec<[u32; 2]>,
    /// Whether the model's draft head follows the step. If so, every sequence says what [follows](Self::follow_with) it.
    pub runs_head: bool,
    pub(super) next_tokens: Vec<u32>,
    /// In rising order of their counts.
    pub(super) guessers: Vec<Guesser>,
    /// Whether it is kept from graphs.
    pub is_eager: bool,
}

/// A sequence whose draft the head makes at the start of the step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Guesser {
    pub sequence: usize,
    /// The batch's row of its first guess.
    pub row: usize,
    pub count: usize,
    /// Which of the last step's chosen tokens is its last.
    pub state: u32,
}

impl StepPlan {
    /// Empties it, keeping its memory.
    pub fn clear(&mut self) {
        self.batch.clear();
        self.reads.clear();
        self.carried.clear();
        self.next_tokens.clear();
        self.guessers.clear();
    }

    /// Adds a sequence's next `tokens`, which follow the `past` ones that its `blocks` hold. It gets one answer to
    /// `read`, and one more for each token of the `draft` that follows them.
    pub fn push(&mut self, tokens: &[u32], draft: &[u32], past: usize, blocks: &[u32], read: Read) {
        let answers = 1 + draft.len();
        let tokens = if draft.is_empty() { tokens } else { &[tokens, draft].concat() };
        self.batch.push(tokens, past, blocks, answers * read.rows());
        self.reads.extend(std::iter::repeat_n(read, answers));
    }

    /// Replaces the last token of the last sequence before its `draft` tokens with one that the step before chooses,
    /// counted among those of its [`Read::Token`]s.
    pub fn carry(&mut self, chosen: u32, draft: usize) {
        self.carried.push([(self.batch.len() - 1 - draft) as u32, chosen]);
    }

    /// Gives the token after the last sequence's. It does not count if the step chooses that token.
    pub fn follow_with(&mut self, token: u32) {
        self.next_tokens.push(token);
    }

    /// Has the head replace the `count` tokens of the last sequence's draft. The sequence brings one token besides, which
    /// is the one that the step before chose at `state`.
    pub fn guess(&mut self, state: u32, count: usize) {
        let (sequence, row) = (self.batch.sequences().len() - 1, self.batch.len() - count);
        self.guessers.push(Guesser { sequence, row, count, state });
    }

    /// Where among the head's guesses is a `guess` of the sequence that was the `guesser`th to ask for some.
    pub fn guess_index(&self, guesser: usize, guess: usize) -> usize {
        guess * self.guessers.len() + guesser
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
