//! Decides which tokens each step runs. It touches no device.
//!
//! There is no prefill phase and no decode phase: a sequence has tokens, some of them cached, and a step runs some of
//! the rest. Sequences are served in order of arrival, which gives three guarantees:
//!
//! - A sequence is admitted only if those before it left some of the token budget. So only the youngest running one
//!   can be part-way through its prompt, and a long prompt never delays a decode by more than one step.
//! - When blocks run out, the youngest running sequence gives up its own and is recomputed later.
//! - The oldest sequence therefore always advances, and nobody starves.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;

use super::blocks::BlockAllocator;

/// Names a sequence. Ids rise in order of arrival and are never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SequenceId(u64);

/// What one step may hold.
#[derive(Debug, Clone, Copy)]
pub(super) struct StepLimits {
    pub sequences: usize,
    pub tokens: usize,
}

/// A request's tokens and their place in the cache, with whatever its owner keeps beside them.
#[derive(Debug)]
pub(super) struct Sequence<Job> {
    id: SequenceId,
    /// The prompt, then what has been generated. The owner appends each new token.
    pub tokens: Vec<u32>,
    /// How many tokens are in the cache once every planned step has run.
    cached: usize,
    blocks: Vec<u32>,
    pub job: Job,
}

impl<Job> Sequence<Job> {
    pub fn blocks(&self) -> &[u32] {
        &self.blocks
    }

    /// Plans as many uncached tokens as the budget allows. There are none while a step's result is still awaited.
    fn next_chunk(&mut self, budget: &mut usize) -> Option<Chunk> {
        let positions = self.cached..self.tokens.len().min(self.cached.saturating_add(*budget));
        *budget -= positions.len();
        self.cached = positions.end;
        (!positions.is_empty()).then_some(Chunk { id: self.id, is_last: positions.end == self.tokens.len(), positions })
    }
}

/// One sequence's share of a step.
#[derive(Debug, Clone)]
pub(super) struct Chunk {
    pub id: SequenceId,
    pub positions: Range<usize>,
    /// Whether it reaches the sequence's last token, and so predicts a new one.
    pub is_last: bool,
}

/// Both queues are in order of arrival, and every running sequence is older than every waiting one.
#[derive(Debug)]
pub(super) struct Scheduler<Job> {
    limits: StepLimits,
    allocator: BlockAllocator,
    running: Vec<Sequence<Job>>,
    waiting: VecDeque<Sequence<Job>>,
    arrivals: u64,
    preemptions: u64,
}

impl<Job> Scheduler<Job> {
    pub fn new(limits: StepLimits, allocator: BlockAllocator) -> Self {
        Self { limits, allocator, running: Vec::new(), waiting: VecDeque::new(), arrivals: 0, preemptions: 0 }
    }

    /// Queues a sequence. It must not be empty, and must be removed before it outgrows the whole cache.
    pub fn add(&mut self, tokens: Vec<u32>, job: Job) {
        self.waiting.push_back(Sequence { id: SequenceId(self.arrivals), tokens, cached: 0, blocks: Vec::new(), job });
        self.arrivals += 1;
    }

    /// Replaces `plan` with the next step, one-token chunks first, and counts its tokens as cached.
    pub fn plan(&mut self, plan: &mut Vec<Chunk>) {
        plan.clear();
        let mut budget = self.limits.tokens;
        let mut index = 0;
        while budget > 0 && (index < self.running.len() || self.admit()) {
            let sequence = &mut self.running[index];
            if self.allocator.grow(&mut sequence.blocks, sequence.tokens.len()) {
                plan.extend(sequence.next_chunk(&mut budget));
                index += 1;
            } else {
                self.preempt_youngest();
            }
        }
        plan.sort_unstable_by_key(|chunk| (chunk.positions.len() > 1, chunk.id));
    }

    /// Starts the oldest waiting sequence if all its tokens fit, so that no prompt runs out of blocks half-way.
    fn admit(&mut self) -> bool {
        if self.running.len() == self.limits.sequences {
            return false;
        }
        let admitted = self.waiting.pop_front_if(|next| self.allocator.grow(&mut next.blocks, next.tokens.len()));
        admitted.map(|sequence| self.running.push(sequence)).is_some()
    }

    fn preempt_youngest(&mut self) {
        let mut sequence = self.running.pop().expect("the sequence that needs a block is running");
        self.allocator.release(&mut sequence.blocks);
        sequence.cached = 0;
        self.waiting.push_front(sequence);
        self.preemptions += 1;
    }

    /// A running sequence.
    pub fn get(&self, id: SequenceId) -> &Sequence<Job> {
        &self.running[self.index_of(id)]
    }

    /// A running sequence.
    pub fn get_mut(&mut self, id: SequenceId) -> &mut Sequence<Job> {
        let index = self.index_of(id);
        &mut self.running[index]
    }

    /// Ends a running sequence and frees its blocks.
    pub fn remove(&mut self, id: SequenceId) {
        let mut sequence = self.running.remove(self.index_of(id));
        self.allocator.release(&mut sequence.blocks);
    }

    /// Ends every sequence, running or waiting, whose job `is_over`.
    pub fn remove_if(&mut self, is_over: impl Fn(&Job) -> bool) {
        self.waiting.retain(|sequence| !is_over(&sequence.job));
        for mut sequence in self.running.extract_if(.., |sequence| is_over(&sequence.job)) {
            self.allocator.release(&mut sequence.blocks);
        }
    }

    fn index_of(&self, id: SequenceId) -> usize {
        self.running.binary_search_by_key(&id, |sequence| sequence.id).expect("a planned sequence is running")
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn stats(&self) -> Stats {
        Stats {
            running: self.running.len(),
            waiting: self.waiting.len(),
            free_blocks: self.allocator.free_blocks(),
            preemptions: self.preemptions,
        }
    }
}

/// An engine's load, as of the start of its latest step or its last going idle.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests that hold cache blocks and take part in steps.
    pub running: usize,
    /// Requests that wait for room in the batch or the cache.
    pub waiting: usize,
    /// Cache blocks that no request holds.
    pub free_blocks: usize,
    /// How often, since the engine was built, a request gave up its blocks to an older one.
    pub preemptions: u64,
}
