//! One batch of requests through the engine, step by step.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_core::Stream;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::Bench;
use crate::acl::{Counters, Span, Timeline};
use crate::engine::{Settings, Step, Worker};
use crate::error::ensure;
use crate::{Engine, Error, Generation, GenerationStream, Request, Result};

/// One step, with all that the worker does between it and the one before.
#[derive(Clone, Debug)]
pub(super) struct StepRecord {
    /// Whether it came after the last prompt token's step.
    pub is_decode: bool,
    /// Whether it was launched before the tokens of the step before had reached the host.
    pub is_ahead: bool,
    pub start: Instant,
    pub duration: Duration,
    pub counters: Counters,
    pub spans: Vec<Span>,
}

/// What a round did.
#[derive(Debug, Default)]
pub(super) struct Run {
    /// Those that ran the prompts, then those in which every request decoded.
    pub steps: Vec<StepRecord>,
    /// In the latter.
    pub accepted_tokens: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Round<'a> {
    settings: &'a Settings,
    batch: usize,
    prompt_tokens: usize,
    new_tokens: usize,
    /// The most tokens that a request generates while later ones are still in their prompts.
    head_start: usize,
}

impl<'a> Round<'a> {
    pub fn new(bench: &'a Bench, prompt_tokens: usize, new_tokens: usize, step_tokens: usize, drafts: usize) -> Self {
        let Bench { batch, ref settings, .. } = *bench;
        let later_prompts = (batch - 1).saturating_mul(prompt_tokens);
        let is_staggered = new_tokens > 1 && later_prompts.saturating_add(prompt_tokens) > step_tokens;
        // Drafts get only what the prompts leave of a step, which is nothing until their last.
        let head_start = if is_staggered { later_prompts.div_ceil(step_tokens - batch + 1) + drafts } else { 0 };
        Self { settings, batch, prompt_tokens, new_tokens, head_start }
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

    /// Decodes for `new_tokens - 1` steps, or until a request ends, as one does sooner whose drafts are right.
    pub fn run(self, engine: &Engine, worker: &mut Worker, seed: u64, timeline: Option<&Timeline>) -> Result<Run> {
        let (mut random, vocab_size) = (ChaCha8Rng::seed_from_u64(seed), engine.config().vocab_size as u32);
        // The last step that is timed then launches another before it ends, as every step of a longer request does.
        let spare = usize::from(self.longest() < engine.config().max_context);
        let submit = |_| {
            let prompt: Vec<u32> = (0..self.prompt_tokens).map(|_| random.random_range(0..vocab_size)).collect();
            let mut request = Request::ids(prompt);
            request.settings = self.settings.clone();
            let request = request.max_tokens(self.new_tokens + self.head_start + spare).ignore_eos(true);
            engine.submit(request).map(Generation::into_stream)
        };
        let mut readers = (0..self.batch).map(submit).collect::<Result<Vec<_>>>()?;

        let (mut steps, mut prompts_left, mut decodes_left) = (Vec::new(), self.batch, self.new_tokens - 1);
        // The engine's totals are those of the start of its latest step.
        let (accepted, mut at_first_decode, mut at_first_end) = (|| engine.stats().accepted_tokens, None, None);
        while prompts_left > 0 || decodes_left > 0 {
            let (start, before, is_decode) = (Instant::now(), engine.device().counters(), prompts_left == 0);
            let &Step { ref chunks, is_ahead, .. } = worker.step()?;
            let (duration, counters) = (start.elapsed(), engine.device().counters() - before);
            if chunks.is_empty() || (is_decode && chunks.len() < self.batch) {
                at_first_end = (!chunks.is_empty()).then(accepted);
                // A stop is learnt one step late. That step was only waited for, and its tokens were thrown away.
                steps.pop_if(|last: &mut StepRecord| last.is_decode && last.counters.kernels == 0);
                break;
            }
            prompts_left -= chunks.iter().filter(|chunk| chunk.positions.end == self.prompt_tokens).count();
            if is_decode {
                decodes_left -= 1;
                at_first_decode.get_or_insert_with(accepted);
            }
            let spans = timeline.map_or(Ok(Vec::new()), Timeline::harvest)?;
            steps.push(StepRecord { is_decode, is_ahead, start, duration, counters, spans });
            readers.iter_mut().try_for_each(read_events)?;
        }

        // Those with tokens to spare are still running. That they are dropped is no failure.
        worker.drop_requests()?;
        let mut errors = readers.iter_mut().filter_map(|reader| read_events(reader).err());
        if let Some(error) = errors.find(|error| !matches!(error, Error::EngineStopped { .. })) {
            return Err(error);
        }
        let accepted_tokens = at_first_decode.map_or(0, |first| at_first_end.unwrap_or_else(accepted) - first);
        Ok(Run { steps, accepted_tokens })
    }
}

/// Takes the events that have come, as a service does on other threads. Left to pile up, each would need fresh memory.
fn read_events(reader: &mut GenerationStream) -> Result<()> {
    while let Poll::Ready(Some(event)) = Pin::new(&mut *reader).poll_next(&mut Context::from_waker(Waker::noop())) {
        event?;
    }
    Ok(())
}
