use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const BLOCK: usize = 4;

fn scheduler<Task>(blocks: usize, sequences: usize, tokens: usize) -> Scheduler<Task> {
    Scheduler::new(
        StepLimits { sequences, tokens, lone_tokens: tokens },
        CacheManager::new(BlockPool::new(blocks, BLOCK).with_prefix_cache(true)),
    )
}

fn reusing() -> SequenceOptions {
    SequenceOptions { reuses_prefix: true, ..Default::default() }
}

/// Runs a step that gives a 0 to each sequence that predicts a token, and returns who ran which positions.
fn step(scheduler: &mut Scheduler<char>) -> Vec<(char, Range<usize>)> {
    let mut chunks = Vec::new();
    scheduler.schedule(&mut chunks);
    for chunk in &chunks {
        scheduler.get_mut(chunk).unwrap().tokens.extend(chunk.is_last.then_some(0));
        scheduler.commit(chunk, 0);
    }
    chunks.into_iter().map(|chunk| (scheduler.get(&chunk).unwrap().task, chunk.positions)).collect()
}

/// Runs a prompt alone, and returns how much of it was cached.
fn visit(scheduler: &mut Scheduler<char>, prompt: &[u32]) -> usize {
    scheduler.add(prompt.into(), reusing(), 'v');
    let start = step(scheduler)[0].1.start;
    scheduler.remove_if(|_| true);
    start
}

#[test]
fn a_long_prompt_is_chunked_beside_a_running_decode() {
    let mut scheduler = scheduler(16, 4, 5);
    scheduler.add(vec![1; 2], reusing(), 'a');
    scheduler.add(vec![2; 9], reusing(), 'b');
    scheduler.add(vec![3; 1], reusing(), 'c');
    assert_eq!(step(&mut scheduler), [('a', 0..2), ('b', 0..3)]);
    assert_eq!(step(&mut scheduler), [('a', 2..3), ('b', 3..7)]);
    assert_eq!(step(&mut scheduler), [('a', 3..4), ('c', 0..1), ('b', 7..9)]);
}

#[test]
fn a_large_step_holds_up_nobody() {
    let mut scheduler = scheduler(32, 4, 5);
    scheduler.limits.lone_tokens = 20;
    scheduler.add(vec![1; 28], reusing(), 'a');
    scheduler.add(vec![2; 40], reusing(), 'b');
    assert_eq!(step(&mut scheduler), [('a', 0..20)]);
    assert_eq!(step(&mut scheduler), [('a', 20..28)], "its first token does not wait for the next prompt");
    assert_eq!(step(&mut scheduler), [('a', 28..29), ('b', 0..4)]);
    scheduler.remove_if(|&mut name| name == 'a');
    assert_eq!(step(&mut scheduler), [('b', 4..24)]);

    let mut chunks = Vec::new();
    scheduler.schedule(&mut chunks);
    scheduler.add_drafts(&mut chunks, |_, _, room| vec![0; room]);
    assert_eq!((chunks[0].positions.clone(), chunks[0].draft.len()), (24..40, 0));
    scheduler.commit(&chunks[0], 0);
    scheduler.remove_if(|_| true);

    // A cached prefix is no reason for a large step.
    scheduler.add(vec![1; 26], reusing(), 'c');
    scheduler.add(vec![3; 30], reusing(), 'd');
    assert_eq!(step(&mut scheduler), [('c', 24..26), ('d', 0..3)]);
}

#[test]
fn only_sequences_with_the_same_salt_share_blocks() {
    let mut scheduler = scheduler(16, 4, 64);
    let mut cached = |salt: Option<u32>| {
        scheduler.add(vec![1; 9], SequenceOptions { salt: salt.map(|word| [word; 8]), ..reusing() }, 'v');
        let start = step(&mut scheduler)[0].1.start;
        scheduler.remove_if(|_| true);
        start
    };
    assert_eq!([None, Some(1), Some(2), Some(1), None].map(&mut cached), [0, 0, 0, 8, 8]);

    // Nor does one wait for a block that it could not use, which would tell it that another is computing that.
    scheduler.add(vec![2; 9], reusing(), 'a');
    scheduler.add(vec![2; 9], SequenceOptions { salt: Some([1; 8]), ..reusing() }, 'b');
    assert_eq!(step(&mut scheduler), [('a', 0..9), ('b', 0..9)]);
}

#[test]
fn the_sequences_of_one_call_leave_room_for_others() {
    let mut scheduler = scheduler(256, 16, 64);
    let count = |step: &[(char, Range<usize>)], name| step.iter().filter(|chunk| chunk.0 == name).count();
    for name in ['a'; 12].into_iter().chain(['b'; 28]) {
        scheduler.add(vec![1], SequenceOptions { parent: Some(7), ..reusing() }, name);
    }
    assert_eq!((step(&mut scheduler).len(), scheduler.stats().waiting), (12, 28));
    scheduler.add(vec![2], reusing(), 'c');
    assert_eq!(count(&step(&mut scheduler), 'c'), 1);

    scheduler.remove_if(|&mut name| name == 'a');
    assert_eq!(count(&step(&mut scheduler), 'b'), 2);
    for name in ['d'; 4] {
        scheduler.add(vec![1], SequenceOptions { parent: Some(8), ..reusing() }, name);
    }
    assert_eq!(count(&step(&mut scheduler), 'd'), 1);
    scheduler.remove_if(|&mut name| name == 'c');
    assert_eq!(count(&step(&mut scheduler), 'b'), 12);
    scheduler.remove_if(|_| true);
    assert!(scheduler.is_idle());
}

#[test]
fn the_youngest_is_preempted_and_recomputed() {
    let mut scheduler = scheduler(2, 4, 16);
    scheduler.add(vec![1; 4], reusing(), 'a');
    scheduler.add(vec![2; 2], reusing(), 'b');
    assert_eq!(step(&mut scheduler), [('a', 0..4), ('b', 0..2)]);
    assert_eq!(step(&mut scheduler), [('a', 4..5)]);
    let Stats { running, waiting, free_blocks, preemptions, .. } = scheduler.stats();
    assert_eq!((running, waiting, free_blocks, preemptions), (1, 1, 0, 1));
    scheduler.add(vec![3], reusing(), 'c');
    assert_eq!(String::from_iter(scheduler.started_tasks().map(|task| *task)), "ab");
    scheduler.remove_if(|&mut task| task != 'b');
    assert_eq!(step(&mut scheduler), [('b', 0..3)]);
    assert_eq!(scheduler.stats().prefix_queried_tokens, 6);
}

#[test]
fn a_step_that_has_not_run_is_neither_planned_again_nor_reused() {
    let mut scheduler = scheduler(8, 4, 16);
    scheduler.add(vec![1; 5], reusing(), 'a');
    scheduler.schedule(&mut Vec::new());
    scheduler.add(vec![2; 2], reusing(), 'b');
    assert_eq!(step(&mut scheduler), [('b', 0..2)]);
    scheduler.remove_if(|_| true);
    assert_eq!(visit(&mut scheduler, &[1; 5]), 0);
}

#[test]
fn a_token_is_planned_before_it_is_known_and_a_late_stop_leaves_no_trace() {
    let (mut scheduler, mut first, mut second) = (scheduler(8, 4, 16), Vec::new(), Vec::new());
    scheduler.add(vec![1; 7], reusing(), 'a');
    scheduler.schedule(&mut first);
    scheduler.get_mut(&first[0]).unwrap().awaited = Some(5);
    scheduler.schedule(&mut second);
    assert_eq!((second[0].positions.clone(), second[0].carried), (7..8, Some(5)));

    scheduler.get_mut(&first[0]).unwrap().tokens.push(1);
    scheduler.commit(&first[0], 0);
    scheduler.remove(&first[0]);
    assert!(scheduler.get_mut(&second[0]).is_none());
    assert_eq!(visit(&mut scheduler, &[1; 9]), 4, "the block that the stop token filled is not cached");
}

#[test]
fn a_late_stop_leaves_a_snapshot_unless_the_step_that_runs_it_fails() {
    for (fails, cached) in [(false, 8), (true, 0)] {
        let (mut scheduler, mut first, mut second) = (scheduler(8, 4, 16), Vec::new(), Vec::new());
        scheduler.cache = scheduler.cache.with_slots(4);
        scheduler.add(vec![1; 7], reusing(), 'a');
        scheduler.schedule(&mut first);
        scheduler.get_mut(&first[0]).unwrap().awaited = Some(0);
        scheduler.schedule(&mut second);
        scheduler.get_mut(&first[0]).unwrap().tokens.push(1);
        scheduler.commit(&first[0], 0);
        scheduler.remove(&first[0]);
        if fails {
            scheduler.abandon(&second);
        }
        scheduler.add(vec![1; 9], reusing(), 'b');
        assert_eq!(step(&mut scheduler), [('b', cached..9)]);
        assert_ne!(scheduler.running[0].blocks()[1], 1, "the block that the stop token filled is not shared");
    }
}

#[test]
fn nobody_is_preempted_for_blocks_that_are_about_to_be_free() {
    let (mut scheduler, mut first, mut second) = (scheduler(2, 4, 16), Vec::new(), Vec::new());
    "ab".chars().for_each(|name| scheduler.add(vec![name.into(); 4], reusing(), name));
    scheduler.schedule(&mut first);
    scheduler.get_mut(&first[1]).unwrap().awaited = Some(1);
    scheduler.schedule(&mut second);
    assert_eq!((second.len(), scheduler.stats().preemptions), (0, 0));
}

#[test]
fn equal_prompts_that_arrive_together_are_computed_once() {
    let mut scheduler = scheduler(16, 4, 64);
    "abc".chars().for_each(|name| scheduler.add(vec![1; 9], reusing(), name));
    assert_eq!(step(&mut scheduler), [('a', 0..9)]);
    assert_eq!(step(&mut scheduler), [('a', 9..10), ('b', 8..9), ('c', 8..9)]);
    assert_eq!(scheduler.stats().used_blocks, 5);
}

#[test]
fn a_block_is_found_only_after_its_own_prefix() {
    let mut scheduler = scheduler(16, 4, 64);
    let prompt = |blocks: [u32; 2]| [&[blocks[0]; BLOCK][..], &[blocks[1]; BLOCK], &[9]].concat();
    let found = [[1, 2], [3, 4], [1, 4], [2, 2], [1, 2]].map(|blocks| visit(&mut scheduler, &prompt(blocks)));
    assert_eq!(found, [0, 0, 4, 0, 8]);
    assert_eq!(visit(&mut scheduler, &prompt([1, 2])[..8]), 4, "the last token must be run");
}

#[test]
fn the_least_recently_used_prefix_is_evicted_from_its_end() {
    let mut scheduler = scheduler(5, 4, 64);
    let prompts: [&[u32]; 6] = [&[1; 9], &[2; 9], &[1; 9], &[3; 5], &[1; 9], &[2; 9]];
    assert_eq!(prompts.map(|prompt| visit(&mut scheduler, prompt)), [0, 0, 8, 0, 8, 4]);
}

#[derive(Debug, Clone)]
struct Visitor {
    arrives: usize,
    leaves: Option<usize>,
    prompt: Vec<u32>,
    output: usize,
    reuses_prefix: bool,
    max_draft: usize,
}

/// Prompts are mostly zeros, so that they share prefixes and drafts are often right.
fn visitor() -> impl Strategy<Value = Visitor> {
    let prompt = prop::collection::vec(prop::bool::weighted(0.15).prop_map(u32::from), 1..20);
    let leaves = prop::option::weighted(0.3, 0..60_usize);
    (
        0..30_usize,
        leaves,
        prompt,
        1..20_usize,
        prop::bool::weighted(0.8),
        prop::sample::select(&[0, 0, 0, 1, 3, 6_usize][..]),
    )
        .prop_map(|(arrives, leaves, prompt, output, reuses_prefix, max_draft)| Visitor {
            arrives,
            leaves,
            prompt,
            output,
            reuses_prefix,
            max_draft,
        })
}

/// Stands for a model: the next token depends on the whole context.
fn predict(context: &[u32]) -> u32 {
    u32::from(context.iter().fold(1, |hash, token| (hash * 31 + token + 7) % 1009) % 5 == 0)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    /// Each cache slot records the whole context that it was computed from, so a lost, stale or wrongly shared block
    /// shows as a wrong read. Steps overlap as they do in the engine, if it `runs_ahead`.
    #[test]
    fn every_request_ends_with_its_own_history(
        mut visitors in prop::collection::vec(visitor(), 1..16),
        blocks in 1..12_usize,
        max_sequences in 1..6_usize,
        max_tokens in 1..16_usize,
        runs_ahead: bool,
    ) {
        let mut scheduler = scheduler::<usize>(blocks, max_sequences, max_tokens);
        let capacity = blocks * BLOCK;
        visitors.iter_mut().for_each(|visitor| visitor.prompt.truncate(capacity));
        let max_length = |name: usize| (visitors[name].prompt.len() + visitors[name].output).min(capacity + 1);
        let mut cache = vec![Vec::new(); capacity];
        let mut open = BTreeSet::new();
        let (mut chunks, mut in_flight) = (Vec::new(), Vec::new());
        let rows = |chunk: &Chunk| chunk.positions.len() + chunk.draft.len();
        let finish = |scheduler: &mut Scheduler<usize>, open: &mut BTreeSet<usize>, step: &mut Vec<(Chunk, Vec<u32>)>| {
            for (chunk, chosen) in step.drain(..) {
                let Some(Sequence { tokens, task: name, .. }) = scheduler.get_mut(&chunk) else { continue };
                let name = *name;
                let (accepted, flow) = chunk.verify(|row| chosen.get(row).copied(), |row, _| {
                    tokens.extend(chosen.get(row));
                    // The second is a stop that cannot be foreseen.
                    let is_over = tokens.len() == max_length(name) || chunk.is_last && tokens.ends_with(&[1, 0, 1]);
                    if is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
                });
                scheduler.commit(&chunk, accepted);
                if flow.is_break() {
                    scheduler.remove(&chunk);
                    assert!(open.remove(&name));
                }
            }
        };
        for now in 0.. {
            for (name, visitor) in visitors.iter().enumerate().filter(|(_, visitor)| visitor.arrives == now) {
                scheduler.add(visitor.prompt.clone(), SequenceOptions { reuses_prefix: visitor.reuses_prefix, ..Default::default() }, name);
                open.insert(name);
            }
            scheduler.remove_if(|&mut name| visitors[name].leaves == Some(now));
            open.retain(|&name| visitors[name].leaves != Some(now));
            if now > 30 && scheduler.is_idle() {
                break;
            }
            prop_assert!(now < 2000, "the requests never end");

            let oldest = scheduler.running.first().or(scheduler.waiting.front()).map(|sequence| sequence.id);
            scheduler.schedule(&mut chunks);
            scheduler.add_drafts(&mut chunks, |sequence, _, room| {
                vec![0; visitors[sequence.task].max_draft.min(room).min(max_length(sequence.task) - sequence.len() - 1)]
            });
            prop_assert!(chunks.len() <= max_sequences);
            prop_assert!(chunks.iter().map(rows).sum::<usize>() <= max_tokens);
            prop_assert!(chunks.is_sorted_by_key(|chunk| rows(chunk) > 1));
            if !runs_ahead {
                prop_assert_eq!(chunks.iter().map(|chunk| chunk.id).min(), oldest);
                prop_assert_eq!(chunks.len(), scheduler.running.len(), "a running sequence was stalled");
            }

            let held: Vec<u32> = scheduler.running.iter().flat_map(Sequence::blocks).copied().collect();
            prop_assert!(held.len() <= blocks, "older CANN refuses this step");
            prop_assert_eq!(BTreeSet::from_iter(&held).len() + scheduler.stats().free_blocks, blocks);

            let mut launched = Vec::new();
            for chunk in &chunks {
                let sequence = scheduler.get(chunk).unwrap();
                // Here the awaited value is the token itself.
                let known = [&sequence.tokens[..], chunk.carried.as_slice()].concat();
                let context = [&known[..chunk.positions.end], &chunk.draft].concat();
                prop_assert!(context.len() < max_length(sequence.task));
                for position in 0..context.len() {
                    let block = sequence.blocks()[position / BLOCK];
                    let slot = &mut cache[block as usize * BLOCK + position % BLOCK];
                    if position >= chunk.positions.start {
                        prop_assert_eq!(held.iter().filter(|&&other| other == block).count(), 1, "a shared block is written");
                        *slot = context[..=position].to_vec();
                    }
                    prop_assert_eq!(&slot[..], &context[..=position]);
                }
                let ends = (chunk.positions.end..=context.len()).filter(|_| chunk.is_last);
                launched.push((chunk.clone(), Vec::from_iter(ends.map(|end| predict(&context[..end])))));
            }
            finish(&mut scheduler, &mut open, &mut in_flight);
            in_flight = launched;
            if !runs_ahead || chunks.iter().any(|chunk| !chunk.draft.is_empty()) {
                finish(&mut scheduler, &mut open, &mut in_flight);
            }
            for (chunk, chosen) in &in_flight {
                if let Some(sequence) = scheduler.get_mut(chunk) {
                    sequence.awaited = chosen.first().copied().filter(|_| chunk.positions.end + 1 < max_length(sequence.task));
                }
            }
        }
        prop_assert!(open.is_empty(), "requests were lost: {open:?}");
        prop_assert_eq!(scheduler.stats().free_blocks, blocks);
        prop_assert_eq!(scheduler.cache.reach(&Lease::default()), capacity);
    }
}
