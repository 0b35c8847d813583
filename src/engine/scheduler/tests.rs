use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const BLOCK: usize = 4;

fn scheduler<Job>(blocks: usize, sequences: usize, tokens: usize) -> Scheduler<Job> {
    Scheduler::new(StepLimits { sequences, tokens }, BlockAllocator::new(blocks as u32, BLOCK))
}

/// Plans a step, gives a token to each sequence that predicts one, and returns who ran which positions.
fn step(scheduler: &mut Scheduler<char>) -> Vec<(char, Range<usize>)> {
    let mut plan = Vec::new();
    scheduler.plan(&mut plan);
    for chunk in plan.iter().filter(|chunk| chunk.is_last) {
        scheduler.get_mut(chunk.id).tokens.push(0);
    }
    plan.into_iter().map(|chunk| (scheduler.get(chunk.id).job, chunk.positions)).collect()
}

#[test]
fn a_long_prompt_is_chunked_beside_a_running_decode() {
    let mut scheduler = scheduler(16, 4, 5);
    scheduler.add(vec![0; 2], 'a');
    scheduler.add(vec![0; 9], 'b');
    scheduler.add(vec![0; 1], 'c');
    assert_eq!(step(&mut scheduler), [('a', 0..2), ('b', 0..3)]);
    assert_eq!(step(&mut scheduler), [('a', 2..3), ('b', 3..7)]);
    assert_eq!(step(&mut scheduler), [('a', 3..4), ('c', 0..1), ('b', 7..9)]);
}

#[test]
fn the_youngest_is_preempted_and_recomputed() {
    let mut scheduler = scheduler(2, 4, 16);
    scheduler.add(vec![0; 4], 'a');
    scheduler.add(vec![0; 2], 'b');
    assert_eq!(step(&mut scheduler), [('a', 0..4), ('b', 0..2)]);
    assert_eq!(step(&mut scheduler), [('a', 4..5)]);
    assert_eq!(scheduler.stats(), Stats { running: 1, waiting: 1, free_blocks: 0, preemptions: 1 });
    scheduler.remove_if(|&job| job == 'a');
    assert_eq!(step(&mut scheduler), [('b', 0..3)]);
}

#[test]
fn a_sequence_whose_token_is_awaited_is_not_planned_twice() {
    let mut scheduler = scheduler(4, 4, 16);
    scheduler.add(vec![0; 3], 'a');
    scheduler.plan(&mut Vec::new());
    scheduler.add(vec![0; 2], 'b');
    assert_eq!(step(&mut scheduler), [('b', 0..2)]);
}

#[derive(Debug, Clone, Copy)]
struct Visitor {
    arrives: usize,
    leaves: Option<usize>,
    prompt: usize,
    output: usize,
}

fn visitor() -> impl Strategy<Value = Visitor> {
    (0..30_usize, prop::option::weighted(0.3, 0..60_usize), 1..20_usize, 1..20_usize)
        .prop_map(|(arrives, leaves, prompt, output)| Visitor { arrives, leaves, prompt, output })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    /// Each cache slot records who wrote it for which position, so a lost or shared block shows as a wrong read.
    #[test]
    fn every_request_ends_with_its_own_history(
        visitors in prop::collection::vec(visitor(), 1..16),
        blocks in 1..8_usize,
        max_sequences in 1..6_usize,
        max_tokens in 1..12_usize,
    ) {
        let mut scheduler = scheduler::<usize>(blocks, max_sequences, max_tokens);
        let capacity = blocks * BLOCK;
        let mut cache = vec![None; capacity];
        let mut open = BTreeSet::new();
        let mut plan = Vec::new();
        for now in 0.. {
            for (name, visitor) in visitors.iter().enumerate().filter(|(_, visitor)| visitor.arrives == now) {
                scheduler.add(vec![0; visitor.prompt.min(capacity)], name);
                open.insert(name);
            }
            scheduler.remove_if(|&name| visitors[name].leaves == Some(now));
            open.retain(|&name| visitors[name].leaves != Some(now));
            if now > 30 && scheduler.is_idle() {
                break;
            }
            prop_assert!(now < 2000, "the requests never end");

            let oldest = scheduler.running.first().or(scheduler.waiting.front()).map(|sequence| sequence.id);
            scheduler.plan(&mut plan);
            prop_assert_eq!(plan.iter().map(|chunk| chunk.id).min(), oldest);
            prop_assert!(plan.len() <= max_sequences);
            prop_assert!(plan.iter().map(|chunk| chunk.positions.len()).sum::<usize>() <= max_tokens);
            prop_assert!(plan.is_sorted_by_key(|chunk| chunk.positions.len() > 1));
            prop_assert_eq!(plan.len(), scheduler.running.len(), "a running sequence was stalled");

            let mut all: Vec<u32> = scheduler.running.iter().flat_map(|sequence| sequence.blocks.clone()).collect();
            prop_assert_eq!(all.len() + scheduler.stats().free_blocks, blocks);
            all.sort_unstable();
            prop_assert!(all.windows(2).all(|pair| pair[0] != pair[1]), "a block has two owners");

            for chunk in &plan {
                let sequence = scheduler.get_mut(chunk.id);
                let name = sequence.job;
                for position in 0..chunk.positions.end {
                    let slot = &mut cache[sequence.blocks[position / BLOCK] as usize * BLOCK + position % BLOCK];
                    if chunk.positions.contains(&position) {
                        *slot = Some((name, position));
                    }
                    prop_assert_eq!(*slot, Some((name, position)));
                }
                if chunk.is_last {
                    sequence.tokens.push(0);
                    if sequence.tokens.len() >= (visitors[name].prompt + visitors[name].output).min(capacity + 1) {
                        scheduler.remove(chunk.id);
                        prop_assert!(open.remove(&name));
                    }
                }
            }
        }
        prop_assert!(open.is_empty(), "requests were lost: {open:?}");
        prop_assert_eq!(scheduler.stats().free_blocks, blocks);
    }
}
