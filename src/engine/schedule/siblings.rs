//! Keeps a call that asks for many sequences from taking the whole batch, or the head of the queue.

use std::collections::{BTreeMap, VecDeque};

use super::sequence::Sequence;

/// While sequences without a parent are open, the parents that wait divide this part of the batch between them.
const CONTESTED_DIVISOR: usize = 8;
/// More parents than this get no less each, so that many small calls still run whole.
const MOST_SHARES: usize = 4;
/// Otherwise each leaves this part free, so that a newcomer starts at once.
const SPARE_DIVISOR: usize = 4;

/// The sequences that have not joined the queue yet, by parent.
#[derive(Debug)]
pub(super) struct Siblings<Task>(BTreeMap<u64, VecDeque<Sequence<Task>>>);

impl<Task> Siblings<Task> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn hold(&mut self, parent: u64, sequence: Sequence<Task>) {
        self.0.entry(parent).or_default().push_back(sequence);
    }

    /// Those that may join the `queued` ones, which run or wait for a batch of `max_batch`.
    pub fn release<'a>(
        &mut self,
        queued: impl Iterator<Item = &'a Sequence<Task>>,
        max_batch: usize,
    ) -> Vec<Sequence<Task>>
    where
        Task: 'a,
    {
        let mut released = Vec::new();
        if self.0.is_empty() {
            return released;
        }
        let mut counts = BTreeMap::<_, usize>::new();
        queued.for_each(|sequence| *counts.entry(sequence.options.parent).or_default() += 1);
        let share = match counts.contains_key(&None) {
            true => max_batch.div_ceil(CONTESTED_DIVISOR * self.0.len().min(MOST_SHARES)),
            false => max_batch - max_batch / SPARE_DIVISOR,
        };
        self.0.retain(|&parent, held| {
            let room = share.saturating_sub(counts.get(&Some(parent)).copied().unwrap_or(0));
            released.extend(held.drain(..room.min(held.len())));
            !held.is_empty()
        });
        released
    }

    pub fn remove_if(&mut self, is_over: impl Fn(&mut Task) -> bool) {
        self.0.retain(|_, held| {
            held.retain_mut(|sequence| !is_over(&mut sequence.task));
            !held.is_empty()
        });
    }

    pub fn count(&self) -> usize {
        self.0.values().map(VecDeque::len).sum()
    }
}
