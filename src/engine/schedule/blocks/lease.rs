//! What a sequence holds of the cache, and the calls through which the scheduler gets it, whatever the layers keep.

use std::ops::Range;

use super::states::StatePool;
use super::{BlockPool, BlockTable, Salt};
use crate::layers::{MAX_STATE_DRAFT, Resume, StateSlots};

/// How far before a prompt's end its state is kept. A chat's next turn repeats all of the prompt but the few tokens
/// that open the reply's thinking, and this many are still one call of the recurrent operator.
const PROMPT_MARGIN: usize = 8;

/// One sequence's share of the cache. It is empty until it is admitted, and again once it is released.
#[derive(Debug, Default)]
pub(crate) struct Lease {
    table: BlockTable,
    /// `None` for a model without recurrent layers.
    state: Option<Box<StateLease>>,
}

#[derive(Debug, Default)]
struct StateLease {
    /// As of the step that was planned last.
    slots: StateSlots,
    /// What its first step is to start from.
    resumes: Option<Resume>,
    leaves_snapshots: bool,
    /// The lengths at which steps yet to be planned take snapshots, in rising order.
    wanted: Vec<usize>,
    /// The snapshots of steps that are not committed yet.
    taken: Vec<(usize, u32)>,
}

impl Lease {
    pub fn salted(salt: Option<Salt>) -> Self {
        Self { table: BlockTable::salted(salt), state: None }
    }

    pub fn blocks(&self) -> &[u32] {
        self.table.blocks()
    }

    /// Where the step that was planned last keeps the recurrent state, if the model has one.
    pub fn state(&self) -> Option<&StateSlots> {
        self.state.as_ref().map(|state| &state.slots)
    }

    /// The lengths of the snapshots that it is about to publish.
    fn coming_snapshots(&self) -> impl Iterator<Item = usize> {
        self.state.iter().flat_map(|state| state.taken.iter().map(|&(len, _)| len).chain(state.wanted.iter().copied()))
    }
}

/// Gives out leases on one cache.
#[derive(Debug)]
pub(crate) struct CacheManager {
    pool: BlockPool,
    states: Option<StatePool>,
}

impl CacheManager {
    pub fn new(pool: BlockPool) -> Self {
        Self { pool, states: None }
    }

    /// For a model whose recurrent layers have so many `slots`. Any other has 0.
    pub fn with_slots(self, slots: usize) -> Self {
        Self { states: (slots > 0).then(|| StatePool::new(slots)), ..self }
    }

    /// For a draft head, whose entry for a token depends on the next one: a block is then shared only by sequences that
    /// agree on the token after it too. A snapshot is not held to that, which can cost a guess but no right token.
    pub fn with_lookahead(mut self, is_on: bool) -> Self {
        self.pool.lookahead = is_on.into();
        self
    }

    pub fn pool(&self) -> &BlockPool {
        &self.pool
    }

    /// Forgets every prefix. No lease may be in use.
    pub fn clear(&mut self) {
        self.pool.clear();
        self.states = self.states.as_ref().map(|states| StatePool::new(states.slots()));
    }

    /// For when a step has failed that a [released](Self::release) lease counted on.
    pub fn forget_snapshots(&mut self) {
        self.states.iter_mut().for_each(StatePool::forget_all);
    }

    /// The most tokens that `lease` could grow to hold now.
    pub fn reach(&self, lease: &Lease) -> usize {
        self.pool.reach(&lease.table)
    }

    /// Starts an empty lease for `tokens`, and returns how many of them it holds already. `None` if they do not all fit,
    /// or if one of the `running` sequences is computing a prefix that is worth the wait.
    ///
    /// Its first tokens must be [planned](Self::plan) for the very next step.
    pub fn admit<'a>(
        &mut self,
        lease: &mut Lease,
        tokens: &[u32],
        reuses_prefix: bool,
        mut running: impl Iterator<Item = (&'a Lease, &'a [u32])>,
    ) -> Option<usize> {
        if tokens.len() > self.reach(lease) || self.states.as_ref().is_some_and(|states| states.free_slots() == 0) {
            return None;
        }
        // The last token is always run, since its logits are not cached.
        let reusable = if reuses_prefix { tokens.len() - 1 } else { 0 };
        let (block_size, table) = (self.pool.block_size, &mut lease.table);
        let known = &tokens[..reusable + self.pool.lookahead];
        let shared = self.pool.share_prefix(table, known);
        let snapshot = self.states.as_ref().and_then(|states| states.find(&tokens[..reusable], &self.pool, table));
        let reused = if self.states.is_some() { snapshot.map_or(0, |(len, _)| len) } else { shared };

        let is_worth_the_wait = |(other, theirs): (&Lease, &[u32])| {
            let gains = |len: usize| (reused + block_size..=reusable).contains(&len) && theirs[..len] == tokens[..len];
            self.pool.have_same_next_block((table, known), (&other.table, theirs))
                || (other.table.salt == table.salt && other.coming_snapshots().any(gains))
        };
        if running.any(is_worth_the_wait) {
            self.pool.shrink(table, 0);
            return None;
        }
        if let Some(states) = &mut self.states {
            self.pool.shrink(table, reused.saturating_sub(1) / block_size * block_size);
            let resumes = snapshot.map(|(_, resumes)| resumes);
            if let Some(Resume { slot, block }) = resumes {
                states.touch(slot);
                self.pool.touch(block);
            }
            let slots = StateSlots { slot: states.take().expect("a slot is free"), ..StateSlots::default() };
            // Where it leaves the prompts before it, which will serve others that have their start in common; and its
            // last whole block, for one that differs only towards the end.
            let last = tokens.len().saturating_sub(PROMPT_MARGIN);
            let mut wanted = vec![shared.min(last), last / block_size * block_size, last];
            wanted.retain(|&len| reuses_prefix && len > reused);
            wanted.sort_unstable();
            wanted.dedup();
            let state = StateLease { slots, resumes, leaves_snapshots: reuses_prefix, wanted, taken: Vec::new() };
            lease.state = Some(state.into());
        }
        Some(reused)
    }

    /// Extends `lease` to hold `tokens` tokens, which must be within its [`reach`](Self::reach).
    pub fn grow(&mut self, lease: &mut Lease, tokens: usize) {
        self.pool.grow(&mut lease.table, tokens);
    }

    /// Records that the next step runs these `positions`, which follow those planned before.
    pub fn plan(&mut self, lease: &mut Lease, positions: Range<usize>) {
        self.grow(lease, positions.end);
        let Some((states, state)) = self.states.as_mut().zip(lease.state.as_deref_mut()) else { return };
        let StateLease { slots, resumes, wanted, taken, .. } = state;
        states.give_back(slots.drafts.drain(..));
        (slots.end, slots.resumes) = (positions.end, resumes.take());
        let reached = wanted.extract_if(.., |&mut len| len <= positions.end);
        slots.snapshots = reached.filter_map(|len| Some((len, states.take()?))).collect();
        taken.extend(&slots.snapshots);
    }

    /// The longest draft that could follow `tokens` tokens.
    pub fn draft_room(&self, lease: &Lease, tokens: usize) -> usize {
        let slots = self.states.as_ref().map_or(usize::MAX, |states| states.free_slots().min(MAX_STATE_DRAFT));
        slots.min(self.reach(lease) - tokens)
    }

    /// Adds `count` guesses, within the [`draft_room`](Self::draft_room), to the step that was planned up to `tokens`.
    pub fn plan_draft(&mut self, lease: &mut Lease, tokens: usize, count: usize) {
        self.grow(lease, tokens + count);
        if let Some((states, state)) = self.states.as_mut().zip(lease.state.as_mut()) {
            state.slots.drafts.extend((0..count).map(|_| states.take().expect("a draft is within its room")));
        }
    }

    /// Takes back the guesses after the first `tokens` tokens. It must come before the lease's next step is planned.
    pub fn roll_back(&mut self, lease: &mut Lease, tokens: usize) {
        // The rejected rows stay in the cache, past the sequence's end, until later steps overwrite them.
        self.pool.shrink(&mut lease.table, tokens);
        if let Some((states, state)) = self.states.as_mut().zip(lease.state.as_mut()) {
            let StateSlots { slot, end, drafts, .. } = &mut state.slots;
            if let Some(last_accepted) = tokens.checked_sub(*end + 1) {
                std::mem::swap(slot, &mut drafts[last_accepted]);
                *end = tokens;
            }
            states.give_back(drafts.drain(..));
        }
    }

    /// Lets other sequences find what `lease` holds of the first `computed` of the `tokens` that are known.
    pub fn commit(&mut self, lease: &mut Lease, tokens: &[u32], computed: usize) {
        self.pool.publish(&mut lease.table, &tokens[..tokens.len().min(computed + self.pool.lookahead)]);
        if let Some((states, state)) = self.states.as_mut().zip(lease.state.as_mut()) {
            for (len, slot) in state.taken.extract_if(.., |&mut (len, _)| len <= computed) {
                states.publish(slot, &tokens[..len], &mut self.pool, &lease.table);
            }
        }
    }

    /// Empties `lease`. `ran` are the tokens that the steps launched so far have run or will run, as far as that is sure.
    /// A state that is at their end stays as a snapshot, for the next turn or for the return from a preemption.
    pub fn release(&mut self, lease: &mut Lease, ran: &[u32]) {
        if let Some((states, state)) = self.states.as_mut().zip(lease.state.take()) {
            let StateLease { slots: StateSlots { slot, end, drafts, .. }, leaves_snapshots, taken, .. } = *state;
            states.give_back(drafts);
            if leaves_snapshots {
                // Only the blocks before the snapshot's own, since the step that runs its last token may yet fail.
                let known = (end + self.pool.lookahead).saturating_sub(1);
                self.pool.publish(&mut lease.table, &ran[..ran.len().min(known)]);
            }
            for (len, slot) in taken.into_iter().chain([(end, slot)]) {
                match ran.get(..len).filter(|tokens| leaves_snapshots && !tokens.is_empty()) {
                    Some(tokens) => states.publish(slot, tokens, &mut self.pool, &lease.table),
                    None => states.give_back([slot]),
                }
            }
        }
        self.pool.shrink(&mut lease.table, 0);
    }

    #[cfg(test)]
    pub(super) fn free_slots(&self) -> usize {
        self.states.as_ref().map_or(0, StatePool::free_slots)
    }
}
