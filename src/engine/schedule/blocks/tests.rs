//! Leases on a cache with recurrent state.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{BlockPool, CacheManager, Lease};

const BLOCK: usize = 4;

/// Stands for a device. Each row of a block and each slot records the whole context that it was computed from.
struct Cache {
    manager: CacheManager,
    rows: Vec<[Vec<u32>; BLOCK]>,
    states: Vec<Vec<u32>>,
}

struct Running {
    lease: Lease,
    tokens: Vec<u32>,
    done: usize,
    /// The planned step's tokens and guesses, with all before them.
    context: Vec<u32>,
}

impl Cache {
    fn new(blocks: usize, slots: usize) -> Self {
        let manager = CacheManager::new(BlockPool::new(blocks, BLOCK).with_prefix_cache(true)).with_slots(slots);
        Self { manager, rows: vec![Default::default(); blocks], states: vec![Vec::new(); slots] }
    }

    fn admit(&mut self, tokens: &[u32], others: &[Running]) -> Option<Running> {
        let (mut lease, others) = (Lease::default(), others.iter().map(|other| (&other.lease, &other.tokens[..])));
        let done = self.manager.admit(&mut lease, tokens, true, others)?;
        self.manager.grow(&mut lease, tokens.len());
        Some(Running { lease, tokens: tokens.into(), done, context: Vec::new() })
    }

    fn plan(&mut self, sequence: &mut Running, chunk: usize, draft: &[u32]) {
        let end = sequence.tokens.len().min(sequence.done + chunk);
        self.manager.plan(&mut sequence.lease, sequence.done..end);
        let room = if end == sequence.tokens.len() { self.manager.draft_room(&sequence.lease, end) } else { 0 };
        let draft = &draft[..room.min(draft.len())];
        self.manager.plan_draft(&mut sequence.lease, end, draft.len());
        sequence.context = [&sequence.tokens[..end], draft].concat();
    }

    /// Runs the planned step, and checks that everything it reads is the sequence's own history.
    fn run(&mut self, sequences: &[Running]) {
        let (rows, states, mut written) = (self.rows.clone(), self.states.clone(), BTreeSet::new());
        for Running { lease, done, context, .. } in sequences {
            let slots = lease.state().unwrap();
            if let Some(resumes) = slots.resumes {
                self.rows[lease.blocks()[(done - 1) / BLOCK] as usize] = rows[resumes.block as usize].clone();
            }
            let start = slots.resumes.map_or(slots.slot, |resumes| resumes.slot);
            assert!(*done == 0 || states[start as usize] == context[..*done]);
            let drafts = (slots.end + 1..).zip(slots.drafts.iter().copied());
            for (len, slot) in drafts.chain([(slots.end, slots.slot)]).chain(slots.snapshots.iter().copied()) {
                assert!(len > *done && written.insert(slot));
                self.states[slot as usize] = context[..len].into();
            }
            for position in *done..context.len() {
                self.rows[lease.blocks()[position / BLOCK] as usize][position % BLOCK] = context[..=position].into();
            }
        }
        for Running { lease, context, .. } in sequences {
            for position in 0..context.len() {
                assert_eq!(
                    self.rows[lease.blocks()[position / BLOCK] as usize][position % BLOCK],
                    context[..=position]
                );
            }
        }
    }

    /// Takes up to `accepted` guesses, and then a 0 as the next token.
    fn commit(&mut self, sequence: &mut Running, accepted: usize) {
        sequence.done = sequence.context.len().min(sequence.tokens.len() + accepted);
        if sequence.done >= sequence.tokens.len() {
            self.manager.roll_back(&mut sequence.lease, sequence.done);
            sequence.tokens = [&sequence.context[..sequence.done], &[0]].concat();
        }
        self.manager.commit(&mut sequence.lease, &sequence.tokens, sequence.done);
    }

    /// Runs a prompt alone and generates `new` tokens. Returns how much of it was cached.
    fn visit(&mut self, prompt: &[u32], new: usize) -> usize {
        let mut sequence = [self.admit(prompt, &[]).unwrap()];
        let cached = sequence[0].done;
        for _ in 0..new {
            self.plan(&mut sequence[0], usize::MAX / 2, &[]);
            self.run(&sequence);
            self.commit(&mut sequence[0], 0);
        }
        let [Running { mut lease, tokens, done, .. }] = sequence;
        self.manager.release(&mut lease, &tokens[..done]);
        cached
    }
}

fn runs(parts: &[(u32, usize)]) -> Vec<u32> {
    parts.iter().flat_map(|&(token, count)| vec![token; count]).collect()
}

#[test]
fn a_next_turn_resumes_after_the_reply_or_shortly_before_it() {
    let mut cache = Cache::new(64, 16);
    assert_eq!(cache.visit(&runs(&[(1, 19)]), 4), 0);
    assert_eq!(cache.visit(&runs(&[(1, 19), (0, 4), (2, 5)]), 1), 22);
    assert_eq!(cache.visit(&runs(&[(1, 17), (2, 12)]), 1), 11);
    assert_eq!(cache.visit(&runs(&[(1, 10), (3, 12)]), 1), 8);
}

#[test]
fn a_start_that_two_prompts_share_serves_the_third() {
    let mut cache = Cache::new(64, 16);
    assert_eq!([2, 3, 4].map(|question| cache.visit(&runs(&[(1, 13), (question, 20)]), 1)), [0, 0, 12]);
}

#[test]
fn equal_prompts_that_arrive_together_wait_for_one_snapshot() {
    let (mut cache, prompt) = (Cache::new(64, 16), runs(&[(1, 30)]));
    let mut first = [cache.admit(&prompt, &[]).unwrap()];
    for _ in 0..3 {
        cache.plan(&mut first[0], 12, &[]);
        assert!(cache.admit(&prompt, &first).is_none());
        cache.run(&first);
        cache.commit(&mut first[0], 0);
    }
    assert_eq!(cache.admit(&prompt, &first).unwrap().done, 22);
}

#[test]
fn a_snapshot_is_found_only_with_its_salt() {
    let mut cache = Cache::new(64, 16);
    cache.visit(&[1; 11], 1);
    let found = [Some([1; 8]), None]
        .map(|salt| cache.manager.admit(&mut Lease::salted(salt), &[1; 11], true, std::iter::empty()));
    assert_eq!(found, [Some(0), Some(3)]);
}

#[test]
fn with_lookahead_a_block_is_shared_only_before_the_same_token() {
    let mut manager = CacheManager::new(BlockPool::new(16, BLOCK).with_prefix_cache(true)).with_lookahead(true);
    let mut visit = |tokens: &[u32]| {
        let mut lease = Lease::default();
        let cached = manager.admit(&mut lease, tokens, true, std::iter::empty()).unwrap();
        manager.plan(&mut lease, cached..tokens.len());
        manager.commit(&mut lease, tokens, tokens.len());
        manager.release(&mut lease, tokens);
        cached
    };
    assert_eq!([1, 2, 1].map(|next| visit(&runs(&[(1, 8), (next, 1)]))), [0, 4, 8]);
}

#[derive(Debug, Clone)]
struct Step {
    arrives: Option<Vec<u32>>,
    leaves: Option<usize>,
    /// Whether the one that leaves does so before its step is committed.
    is_in_flight: bool,
    chunk: usize,
    draft: Vec<u32>,
    accepted: usize,
}

/// Tokens are mostly zeros, so that prompts share prefixes.
fn step() -> impl Strategy<Value = Step> {
    let tokens = |len| prop::collection::vec(prop::bool::weighted(0.05).prop_map(u32::from), len);
    let (arrives, leaves) = (prop::option::of(tokens(1..30)), prop::option::weighted(0.4, 0..4_usize));
    (arrives, leaves, any::<bool>(), 1..24_usize, tokens(0..10), 0..9_usize).prop_map(
        |(arrives, leaves, is_in_flight, chunk, draft, accepted)| Step {
            arrives,
            leaves,
            is_in_flight,
            chunk,
            draft,
            accepted,
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_step_starts_from_its_own_history(
        steps in prop::collection::vec(step(), 1..40),
        blocks in 1..40_usize,
        slots in 1..20_usize,
    ) {
        let (mut cache, mut running) = (Cache::new(blocks, slots), Vec::<Running>::new());
        for step in steps {
            running.retain_mut(|sequence| {
                let fits = sequence.tokens.len() <= cache.manager.reach(&sequence.lease);
                match fits {
                    true => cache.plan(sequence, step.chunk, &step.draft),
                    false => cache.manager.release(&mut sequence.lease, &sequence.tokens[..sequence.done]),
                }
                fits
            });
            if let Some(mut sequence) = step.arrives.and_then(|tokens| cache.admit(&tokens, &running)) {
                cache.plan(&mut sequence, step.chunk, &step.draft);
                running.push(sequence);
            }
            cache.run(&running);
            if let Some(index) = step.leaves.filter(|&index| index < running.len()) {
                let mut sequence = running.remove(index);
                let mut ran = sequence.lease.state().unwrap().end;
                if !step.is_in_flight {
                    cache.commit(&mut sequence, step.accepted);
                    ran = sequence.done;
                }
                cache.manager.release(&mut sequence.lease, &sequence.tokens[..ran]);
            }
            running.iter_mut().for_each(|sequence| cache.commit(sequence, step.accepted));
        }
        running.iter_mut().for_each(|sequence| cache.manager.release(&mut sequence.lease, &[]));
        prop_assert_eq!((cache.manager.pool().free_blocks(), cache.manager.free_slots()), (blocks, slots));
    }
}
