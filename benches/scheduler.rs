//! The host time that scheduling a decode step of 256 requests takes: planning it and taking its results in.

// The scheduler is private and needs no device, so its sources are compiled in.
#![allow(dead_code, unused_imports)]

#[path = "../src/layers/step/slots.rs"]
mod layers;
#[path = "../src/engine/draft/lookup.rs"]
mod lookup;
#[path = "../src/engine/schedule/mod.rs"]
mod schedule;

use std::hint::black_box;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use lookup::Lookup;
use schedule::{BlockPool, CacheManager, Scheduler, SequenceOptions, StepLimits};

const REQUESTS: usize = 256;
const STEPS: usize = 1024;

fn main() {
    for max_draft in [0, 4] {
        let mut times = time_steps(max_draft);
        times.sort();
        let mean = times.iter().sum::<Duration>() / STEPS as u32;
        let (median, slow) = (times[STEPS / 2], times[STEPS * 99 / 100]);
        println!("speculate {max_draft}: median {median:.1?}, mean {mean:.1?}, 99th percentile {slow:.1?}");
    }
}

fn time_steps(max_draft: usize) -> Vec<Duration> {
    let pool = CacheManager::new(BlockPool::new(REQUESTS * 32, 128).with_prefix_cache(true));
    let mut scheduler = Scheduler::new(StepLimits { sequences: REQUESTS, tokens: 2048, lone_tokens: 2048 }, pool);
    let mut state = 1_u32;
    let mut token = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        state >> 24
    };
    for request in 0..REQUESTS {
        scheduler.add(
            (0..1000 + request).map(|_| token()).collect(),
            SequenceOptions { reuses_prefix: true, ..Default::default() },
            Lookup::new(max_draft),
        );
    }
    let (mut chunks, mut times) = (Vec::new(), Vec::new());
    while times.len() < STEPS {
        let is_decode = chunks.len() == REQUESTS;
        let start = Instant::now();
        scheduler.schedule(&mut chunks);
        if max_draft > 0 {
            scheduler.add_drafts(&mut chunks, |sequence, _, room| sequence.task.propose(&sequence.tokens, room));
        }
        black_box(scheduler.stats());
        for chunk in &chunks {
            black_box(scheduler.get(chunk).map(|sequence| sequence.blocks()));
        }
        for chunk in &chunks {
            let (sequence, next) = (scheduler.get_mut(chunk).unwrap(), chunk.is_last.then(&mut token));
            let (accepted, _) = chunk.verify(
                |_| next,
                |_, _| {
                    sequence.tokens.extend(next);
                    ControlFlow::Continue(())
                },
            );
            if !chunk.draft.is_empty() {
                sequence.task.record(chunk.draft.len(), accepted, true);
            }
            scheduler.commit(chunk, accepted);
        }
        times.extend(is_decode.then(|| start.elapsed()));
    }
    times
}
