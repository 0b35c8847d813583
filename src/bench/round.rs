//! One batch of requests through the engine, step by step.

use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::acl::{Counters, Span, Timeline};
use crate::engine::Worker;
use crate::error::ensure;
use crate::{Engine, Error, Request, Result};

/// One step, with all that the worker does between it and the one before.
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
    pub fn run(
        self,
        engine: &Engine,
        worker: &mut Worker,
        seed: u64,
        timeline: Option<&Timeline>,
    ) -> Result<Vec<StepRecord>> {
        let (mut random, vocab_size) = (ChaCha8Rng::seed_from_u64(seed), engine.config().vocab_size as u32);
        let submit = |_| {
            let prompt: Vec<u32> = (0..self.prompt_tokens).map(|_| random.random_range(0..vocab_size)).collect();
            let request = Request::ids(prompt).max_tokens(self.new_tokens + self.head_start).ignore_eos(true);
            engine.submit(request.temperature(0.0).repetition_penalty(1.0).presence_penalty(0.0).frequency_penalty(0.0))
        };
        let generations = (0..self.batch).map(submit).collect::<Result<Vec<_>>>()?;

        let (mut steps, mut prompts_left, mut decodes_left) = (Vec::new(), self.batch, self.new_tokens - 1);
        let is_done = loop {
            let (start, before, is_decode) = (Instant::now(), engine.device().counters(), prompts_left == 0);
            let chunks = worker.step()?;
            let (duration, counters) = (start.elapsed(), engine.device().counters() - before);
            // A request has failed.
            if chunks.is_empty() || (is_decode && chunks.len() < self.batch) {
                break false;
            }
            let spans = timeline.map_or(Ok(Vec::new()), Timeline::harvest)?;
            steps.push(StepRecord { is_decode, start, duration, counters, spans });
            prompts_left -= chunks.iter().filter(|chunk| chunk.positions.end == self.prompt_tokens).count();
            decodes_left -= usize::from(is_decode);
            if prompts_left == 0 && decodes_left == 0 {
                break true;
            }
        };

        // Those with a head start to spare are still running. That they are dropped is no failure.
        worker.drop_requests();
        let mut errors = generations.into_iter().filter_map(|generation| generation.wait().err());
        if let Some(error) = errors.find(|error| !matches!(error, Error::EngineStopped { .. })) {
            return Err(error);
        }
        if is_done { Ok(steps) } else { Err(Error::Panic { message: "a request of the benchmark ended early".into() }) }
    }
}
