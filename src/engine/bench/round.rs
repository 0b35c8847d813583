//! One batch of requests through the engine, watched step by step.

use std::ops::ControlFlow;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::super::scheduler::Chunk;
use super::super::{Engine, Request};
use crate::acl::{Counters, Span, Timeline};
use crate::error::ensure;
use crate::{Error, Result};

/// From the end of one step to the end of the next.
#[derive(Clone, Debug)]
pub(super) struct StepRecord {
    /// Whether it came after the last prompt token's step.
    pub is_decode: bool,
    pub start: Instant,
    pub duration: Duration,
    pub counters: Counters,
    pub spans: Vec<Span>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    batch: usize,
    prompt_tokens: usize,
    new_tokens: usize,
    /// The most tokens that a request generates while later ones are still in their prompts.
    head_start: usize,
}

impl Round {
    pub fn new(batch: usize, prompt_tokens: usize, new_tokens: usize, step_tokens: usize) -> Self {
        let later_prompts = (batch - 1).saturating_mul(prompt_tokens);
        let is_staggered = new_tokens > 1 && later_prompts.saturating_add(prompt_tokens) > step_tokens;
        let head_start = if is_staggered { later_prompts.div_ceil(step_tokens - batch + 1) } else { 0 };
        Self { batch, prompt_tokens, new_tokens, head_start }
    }

    /// The most tokens that a request reaches, prompt included.
    pub fn longest(&self) -> usize {
        self.prompt_tokens + self.new_tokens + self.head_start
    }

    pub fn check_fit(&self, max_context: usize) -> Result<()> {
        let (Self { prompt_tokens, new_tokens, .. }, longest) = (self, self.longest());
        ensure!(
            longest <= max_context,
            "with {prompt_tokens} prompt tokens and {new_tokens} new ones a request grows to {longest} tokens, but the \
             model's context is {max_context}; ask for fewer"
        );
        Ok(())
    }

    /// Returns the steps that ran the prompts, then `new_tokens - 1` in which every request decoded.
    pub fn run(self, engine: &Engine, seed: u64, timeline: Option<Arc<Timeline>>) -> Result<Vec<StepRecord>> {
        let (sender, records) = mpsc::channel();
        let device = engine.device().clone();
        let (mut prompts_left, mut decodes_left) = (self.batch, self.new_tokens - 1);
        let mut last = (Instant::now(), device.counters());
        let held = engine.shared.worker.watch(Box::new(move |step: &[Chunk]| {
            let (start, before) = std::mem::replace(&mut last, (Instant::now(), device.counters()));
            if step.is_empty() {
                return ControlFlow::Continue(());
            }
            let is_decode = prompts_left == 0;
            if is_decode && step.len() < self.batch {
                return ControlFlow::Break(());
            }
            prompts_left -= step.iter().filter(|chunk| chunk.positions.end == self.prompt_tokens).count();
            decodes_left -= usize::from(is_decode);
            let is_done = prompts_left == 0 && decodes_left == 0;

            let (duration, counters) = (last.0 - start, last.1 - before);
            let spans = timeline.as_ref().map_or(Ok(Vec::new()), |timeline| timeline.harvest());
            let record = spans.map(|spans| (StepRecord { is_decode, start, duration, counters, spans }, is_done));
            // The bookkeeping above is no part of the next step.
            let is_heard = sender.send(record).is_ok();
            last.0 = Instant::now();
            if is_heard && !is_done { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        }));

        let (mut random, vocab_size) = (ChaCha8Rng::seed_from_u64(seed), engine.config().vocab_size as u32);
        let submit = |_| {
            let prompt: Vec<u32> = (0..self.prompt_tokens).map(|_| random.random_range(0..vocab_size)).collect();
            let request = Request::ids(prompt).max_tokens(self.new_tokens + self.head_start).ignore_eos(true);
            engine.submit(request.temperature(0.0).repetition_penalty(1.0))
        };
        let generations = (0..self.batch).map(submit).collect::<Result<Vec<_>>>()?;
        drop(held);

        let (steps, is_done): (Vec<_>, Vec<_>) = records.try_iter().collect::<crate::acl::Result<_>>()?;
        // Those that were still running when the round ended were dropped, which is no failure.
        let errors = generations.into_iter().filter_map(|generation| generation.wait().err());
        if let Some(error) = errors.into_iter().find(|error| !matches!(error, Error::EngineStopped { .. })) {
            return Err(error);
        }
        if is_done.last() == Some(&true) { Ok(steps) } else { Err(engine.shared.worker.failure()) }
    }
}
