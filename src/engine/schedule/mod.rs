//! Decides which tokens each step runs. It touches no device.
//!
//! There is no prefill phase and no decode phase: a sequence has tokens, some of them cached, and a step runs some of
//! the rest. Sequences are served in order of arrival, which gives three guarantees:
//!
//! - A sequence is admitted only if those before it left some of the token budget. So only the youngest running one
//!   can be part-way through its prompt, and a long prompt never delays a decode by more than one step.
//! - When blocks run out, the youngest running sequence gives up its own and is recomputed later.
//! - The oldest sequence therefore always advances, and nobody starves.
//!
//! The sequences of a call that asks for several arrive a few at a time, as `siblings` lets them.
//!
//! [`Scheduler::schedule`] needs no result of the step before, unless that has drafts. [`Scheduler::commit`] takes the
//! results in, and only then can other sequences find the blocks that the step filled. So a step's sequence may have been
//! preempted or removed by the time that its results come.

mod blocks;
mod sequence;
mod siblings;
mod stats;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use self::blocks::Lease;
pub(crate) use self::blocks::Salt;
pub(super) use self::blocks::{BlockPool, CacheManager};
pub(crate) use self::sequence::Chunk;
use self::sequence::SequenceId;
pub(super) use self::sequence::{Sequence, SequenceOptions};
use self::siblings::Siblings;
pub use self::stats::Stats;

/// What one step may hold.
#[derive(Debug, Clone, Copy)]
pub(super) struct StepLimits {
    pub sequences: usize,
    pub tokens: usize,
    /// The oldest sequence's prompt may take up to this many instead, in a step of its own. Nobody is decoding then, and
    /// whoever waits would have to wait for all of that prompt anyway.
    pub lone_tokens: usize,
}

/// Both queues are in order of arrival, and every running sequence is older than every waiting one.
#[derive(Debug)]
pub(super) struct Scheduler<Task> {
    limits: StepLimits,
    cache: CacheManager,
    running: Vec<Sequence<Task>>,
    waiting: VecDeque<Sequence<Task>>,
    siblings: Siblings<Task>,
    arrivals: u64,
    totals: Stats,
}

impl<Task> Scheduler<Task> {
    pub fn new(limits: StepLimits, cache: CacheManager) -> Self {
        Self {
            limits,
            cache,
            running: Vec::new(),
            waiting: VecDeque::new(),
            siblings: Siblings::new(),
            arrivals: 0,
            totals: Stats::default(),
        }
    }

    /// Queues a sequence. It must not be empty, and must be removed before it outgrows the whole cache.
    pub fn add(&mut self, tokens: Vec<u32>, mut options: SequenceOptions, task: Task) {
        options.reuses_prefix &= self.cache.pool().has_prefix_cache();
        let (id, lease) = (SequenceId(self.arrivals), Lease::salted(options.salt));
        let sequence = Sequence { id, tokens, awaited: None, planned: 0, lease, options, reused: None, task };
        match sequence.options.parent {
            Some(parent) => self.siblings.hold(parent, sequence),
            None => self.arrive(sequence),
        }
    }

    fn arrive(&mut self, sequence: Sequence<Task>) {
        self.waiting.push_back(Sequence { id: SequenceId(self.arrivals), ..sequence });
        self.arrivals += 1;
    }

    /// Replaces `chunks` with those of the next step, one-token ones first.
    pub fn schedule(&mut self, chunks: &mut Vec<Chunk>) {
        chunks.clear();
        for sequence in self.siblings.release(self.running.iter().chain(&self.waiting), self.limits.sequences) {
            self.arrive(sequence);
        }
        let one_is_ending = self.running.iter().any(|sequence| sequence.planned == sequence.len());
        let (mut budget, mut index, mut has_preempted) = (self.limits.tokens, 0, false);
        // One that was preempted just now may have a result still to come.
        while budget > 0 && (index < self.running.len() || !has_preempted && self.admit()) {
            let sequence = &mut self.running[index];
            let len = sequence.len();
            if len <= self.cache.reach(&sequence.lease) {
                self.cache.grow(&mut sequence.lease, len);
                if index == 0 {
                    budget = budget.max(self.limits.lone_tokens.min(len.saturating_sub(sequence.planned)));
                }
                if let Some(chunk) = sequence.next_chunk(index, &mut budget) {
                    self.cache.plan(&mut sequence.lease, chunk.positions.clone());
                    chunks.push(chunk);
                }
                index += 1;
            } else if one_is_ending {
                // Its blocks are worth the wait of a step.
                break;
            } else {
                self.preempt_youngest();
                has_preempted = true;
            }
        }
        sort(chunks);
    }

    /// Starts the oldest waiting sequence if all its tokens fit, so that no prompt runs out of blocks half-way.
    fn admit(&mut self) -> bool {
        let Some(next) = self.waiting.front_mut() else { return false };
        if self.running.len() == self.limits.sequences {
            return false;
        }
        let running = self.running.iter().map(|other| (&other.lease, &other.tokens[..]));
        let Some(reused) = self.cache.admit(&mut next.lease, &next.tokens, next.options.reuses_prefix, running) else {
            return false;
        };
        next.planned = reused;
        if next.options.reuses_prefix && next.reused.is_none() {
            self.totals.prefix_queried_tokens += next.tokens.len() as u64;
            self.totals.prefix_hit_tokens += reused as u64;
        }
        next.reused.get_or_insert(next.planned);
        self.running.extend(self.waiting.pop_front());
        true
    }

    fn preempt_youngest(&mut self) {
        let mut sequence = self.running.pop().expect("the sequence that needs a block is running");
        sequence.release(&mut self.cache);
        self.waiting.push_front(sequence);
        self.totals.preemptions += 1;
    }

    /// Adds to the `chunks` that were just scheduled what `propose` gives for each, which is told how much there is room
    /// for. Guesses get only the tokens and blocks that are left over, so they never keep a sequence out of a step.
    pub fn add_drafts(
        &mut self,
        chunks: &mut [Chunk],
        mut propose: impl FnMut(&mut Sequence<Task>, &Chunk, usize) -> Vec<u32>,
    ) {
        let mut budget = self.limits.tokens.saturating_sub(chunks.iter().map(|chunk| chunk.positions.len()).sum());
        for chunk in chunks.iter_mut().filter(|chunk| chunk.is_last) {
            let (sequence, len) = (&mut self.running[chunk.index], chunk.positions.end);
            let room = budget.min(self.cache.draft_room(&sequence.lease, len));
            chunk.draft = propose(sequence, chunk, room);
            self.cache.plan_draft(&mut sequence.lease, len, chunk.draft.len());
            budget -= chunk.draft.len();
        }
        sort(chunks);
    }

    /// Records that a chunk has run. The owner has appended the tokens that it yielded, through [`Chunk::verify`],
    /// which tells how much of its draft was `accepted`.
    pub fn commit(&mut self, chunk: &Chunk, accepted: usize) {
        if let Some(sequence) = self.get_mut(chunk) {
            sequence.awaited = None;
        }
        let Some(index) = self.index_of(chunk) else { return };
        let Sequence { tokens, planned, lease, .. } = &mut self.running[index];
        // A request that fails can have a right guess without its token.
        let computed = tokens.len().min(chunk.positions.end + accepted);
        if !chunk.draft.is_empty() {
            self.totals.drafted_tokens += chunk.draft.len() as u64;
            self.totals.accepted_tokens += accepted as u64;
            *planned = computed;
            self.cache.roll_back(lease, computed);
        }
        self.cache.commit(lease, tokens, computed);
    }

    /// A chunk's sequence, if it is still running.
    pub fn get(&self, chunk: &Chunk) -> Option<&Sequence<Task>> {
        self.index_of(chunk).map(|index| &self.running[index])
    }

    /// A chunk's sequence, also if it has been preempted since.
    pub fn get_mut(&mut self, chunk: &Chunk) -> Option<&mut Sequence<Task>> {
        match self.index_of(chunk) {
            Some(index) => self.running.get_mut(index),
            None => self.waiting_index_of(chunk).map(|index| &mut self.waiting[index]),
        }
    }

    pub fn running_mut(&mut self) -> impl Iterator<Item = &mut Sequence<Task>> {
        self.running.iter_mut()
    }

    /// The tasks that have been in a step: those running, and those preempted, which wait at the front.
    pub fn started_tasks(&mut self) -> impl Iterator<Item = &mut Task> {
        let preempted = self.waiting.iter_mut().take_while(|sequence| sequence.reused.is_some());
        self.running.iter_mut().chain(preempted).map(|sequence| &mut sequence.task)
    }

    /// Ends a chunk's sequence and frees its blocks.
    pub fn remove(&mut self, chunk: &Chunk) {
        if let Some(index) = self.index_of(chunk) {
            self.running.remove(index).release(&mut self.cache);
        } else if let Some(index) = self.waiting_index_of(chunk) {
            self.waiting.remove(index);
        }
    }

    /// Ends the sequences of a step that was planned but has failed.
    pub fn abandon(&mut self, chunks: &[Chunk]) {
        for chunk in chunks {
            match self.index_of(chunk) {
                Some(index) => self.cache.release(&mut self.running.remove(index).lease, &[]),
                // It stopped in the step before, and left what this one was to compute.
                None => self.cache.forget_snapshots(),
            }
        }
    }

    /// Ends every sequence, running or waiting, whose task `is_over`.
    pub fn remove_if(&mut self, is_over: impl Fn(&mut Task) -> bool) {
        self.siblings.remove_if(&is_over);
        self.waiting.retain_mut(|sequence| !is_over(&mut sequence.task));
        for mut sequence in self.running.extract_if(.., |sequence| is_over(&mut sequence.task)) {
            sequence.release(&mut self.cache);
        }
    }

    fn index_of(&self, chunk: &Chunk) -> Option<usize> {
        if self.running.get(chunk.index).is_some_and(|sequence| sequence.id == chunk.id) {
            return Some(chunk.index);
        }
        self.running.binary_search_by_key(&chunk.id, |sequence| sequence.id).ok()
    }

    fn waiting_index_of(&self, chunk: &Chunk) -> Option<usize> {
        self.waiting.binary_search_by_key(&chunk.id, |sequence| sequence.id).ok()
    }

    /// For an idle scheduler whose model has changed.
    pub fn clear_prefix_cache(&mut self) {
        self.cache.clear();
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.siblings.count() == 0
    }

    pub fn stats(&self) -> Stats {
        Stats {
            running: self.running.len(),
            waiting: self.waiting.len() + self.siblings.count(),
            used_blocks: self.cache.pool().used_blocks(),
            free_blocks: self.cache.pool().free_blocks(),
            cached_blocks: self.cache.pool().idle_blocks(),
            ..self.totals
        }
    }
}

/// Where attention takes one length per call, neighbours of equal length share it.
fn sort(chunks: &mut [Chunk]) {
    chunks.sort_unstable_by_key(|chunk| (chunk.positions.len() > 1, chunk.draft.len(), chunk.id));
}
