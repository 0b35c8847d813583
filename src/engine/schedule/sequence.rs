//! A request as the scheduler sees it, and its share of a step.

use std::ops::{ControlFlow, Range};

use super::blocks::{CacheManager, Lease, Salt};
use crate::layers::StateSlots;

/// Names a sequence. Ids rise in order of arrival and are never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SequenceId(pub u64);

/// The speed-ups that a sequence may use, and whom it shares with. The default is none.
#[derive(Debug, Default)]
pub(in super::super) struct SequenceOptions {
    /// Whether it may start from cached blocks, and so get no answer for their positions.
    pub reuses_prefix: bool,
    pub salt: Option<Salt>,
    /// Names the call that it is one of several sequences of.
    pub parent: Option<u64>,
}

/// A request's tokens and their place in the cache, with whatever its owner keeps beside them.
#[derive(Debug)]
pub(in super::super) struct Sequence<Task> {
    pub(super) id: SequenceId,
    /// The prompt, then what has been generated. The owner appends each new token. Drafts are never here.
    pub tokens: Vec<u32>,
    /// Set by the owner while a step is choosing one more token, which the next step may run before it is in `tokens`.
    /// The scheduler only hands the value on, as [`Chunk::carried`].
    pub awaited: Option<u32>,
    /// How many tokens are in the cache once every planned step has run.
    pub(super) planned: usize,
    pub(super) lease: Lease,
    pub(super) options: SequenceOptions,
    /// How many tokens came from the prefix cache when it was first admitted, and `None` until then.
    pub(super) reused: Option<usize>,
    pub task: Task,
}

impl<Task> Sequence<Task> {
    pub fn blocks(&self) -> &[u32] {
        self.lease.blocks()
    }

    /// Where its latest chunk keeps the recurrent state, if the model has one.
    pub fn state(&self) -> Option<&StateSlots> {
        self.lease.state()
    }

    pub fn cached_tokens(&self) -> usize {
        self.reused.unwrap_or(0)
    }

    /// With the awaited token.
    pub fn len(&self) -> usize {
        self.tokens.len() + usize::from(self.awaited.is_some())
    }

    /// Plans as many uncached tokens as the budget allows, if there are any.
    pub(super) fn next_chunk(&mut self, index: usize, budget: &mut usize) -> Option<Chunk> {
        let positions = self.planned..self.len().min(self.planned.saturating_add(*budget));
        *budget -= positions.len();
        self.planned = positions.end;
        let (is_last, carried) = (positions.end == self.len(), self.awaited);
        (!positions.is_empty()).then_some(Chunk { id: self.id, index, positions, is_last, carried, draft: Vec::new() })
    }

    /// Gives back all that it holds of the cache.
    pub(super) fn release(&mut self, cache: &mut CacheManager) {
        let ran = self.tokens.len().min(std::mem::take(&mut self.planned));
        cache.release(&mut self.lease, &self.tokens[..ran]);
    }
}

/// One sequence's share of a step.
#[derive(Debug, Clone)]
pub(crate) struct Chunk {
    pub(super) id: SequenceId,
    /// Where the sequence was among the running ones, which usually saves a search.
    pub(super) index: usize,
    pub positions: Range<usize>,
    /// Whether it reaches the sequence's last token, and so predicts a new one.
    pub is_last: bool,
    /// Set if its one token is the sequence's [awaited](Sequence::awaited) one.
    pub carried: Option<u32>,
    /// Guesses to run after the last token. Each predicts one more, which counts if the guesses so far were right.
    pub draft: Vec<u32>,
}

impl Chunk {
    /// Whether it brings more than the latest token of a sequence that is decoding.
    pub fn is_prompt(&self) -> bool {
        self.positions.len() > 1 || !self.is_last
    }

    /// Goes through the chunk's rows while their guesses are right. `chosen` gives a row's token, if it has one. `take`
    /// is given each row that counts, with whether its token had been guessed, and breaks if the sequence is over.
    /// Returns how much of the draft was right, and whether `take` broke.
    ///
    /// Each token is sampled as it would be without a draft. The draft only decides whether the next row was computed
    /// from the right context, so it cannot change the distribution, or even a seed's tokens.
    pub fn verify(
        &self,
        chosen: impl Fn(usize) -> Option<u32>,
        mut take: impl FnMut(usize, bool) -> ControlFlow<()>,
    ) -> (usize, ControlFlow<()>) {
        let mut accepted = 0;
        loop {
            let is_right = self.draft.get(accepted).is_some_and(|&guess| Some(guess) == chosen(accepted));
            let flow = take(accepted, is_right);
            accepted += usize::from(is_right);
            if flow.is_break() || !is_right {
                return (accepted, flow);
            }
        }
    }
}
