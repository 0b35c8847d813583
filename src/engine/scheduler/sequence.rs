//! A request as the scheduler sees it, and its share of a step.

use std::ops::Range;

use super::super::blocks::BlockTable;
use super::super::drafter::Drafter;

/// Names a sequence. Ids rise in order of arrival and are never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SequenceId(pub u64);

/// The work that a sequence may skip. The default is none.
#[derive(Debug, Default)]
pub(in super::super) struct Shortcuts {
    /// Whether it may start from cached blocks, and so get no answer for their positions.
    pub reuses_prefix: bool,
    pub drafter: Option<Box<Drafter>>,
}

/// A request's tokens and their place in the cache, with whatever its owner keeps beside them.
#[derive(Debug)]
pub(in super::super) struct Sequence<Job> {
    pub(super) id: SequenceId,
    /// The prompt, then what has been generated. The owner appends each new token. Drafts are never here.
    pub tokens: Vec<u32>,
    /// How many tokens are in the cache once every planned step has run.
    pub(super) planned: usize,
    pub(super) table: BlockTable,
    pub(super) shortcuts: Shortcuts,
    /// How many tokens came from the prefix cache when it was first admitted.
    pub(super) reused: Option<usize>,
    pub job: Job,
}

impl<Job> Sequence<Job> {
    pub fn blocks(&self) -> &[u32] {
        self.table.blocks()
    }

    pub fn cached_tokens(&self) -> usize {
        self.reused.unwrap_or(0)
    }

    /// Plans as many uncached tokens as the budget allows. There are none while a step's result is still awaited.
    pub(super) fn next_chunk(&mut self, index: usize, budget: &mut usize) -> Option<Chunk> {
        let positions = self.planned..self.tokens.len().min(self.planned.saturating_add(*budget));
        *budget -= positions.len();
        self.planned = positions.end;
        let is_last = positions.end == self.tokens.len();
        (!positions.is_empty()).then_some(Chunk { id: self.id, index, positions, is_last, draft: Vec::new() })
    }
}

/// One sequence's share of a step.
#[derive(Debug, Clone)]
pub(in super::super) struct Chunk {
    pub(super) id: SequenceId,
    /// Where the sequence was among the running ones, which usually saves a search.
    pub(super) index: usize,
    pub positions: Range<usize>,
    /// Whether it reaches the sequence's last token, and so predicts a new one.
    pub is_last: bool,
    /// Guesses to run after the last token. Each predicts one more, which counts if the guesses so far were right.
    pub draft: Vec<u32>,
}

impl Chunk {
    /// How many tokens it runs.
    pub fn rows(&self) -> usize {
        self.positions.len() + self.draft.len()
    }
}
