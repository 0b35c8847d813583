//! What the engine's thread keeps for a request, and how a step's answer advances it.

use std::ops::ControlFlow;

use super::channel::Sender;
use super::output::{Event, FinishReason};
use super::runner::{Answer, Want};
use super::sampler::{Candidate, Logits, Sampler};
use super::scheduler::Chunk;
use super::text::OutputText;
use crate::{Error, Result};

pub(super) enum Job {
    Generate(Box<Generating>),
    Score(Scoring),
}

impl Job {
    pub fn want(&self, chunk: &Chunk) -> Want<'_> {
        match self {
            Self::Generate(job) if chunk.is_last => Want::Next(job.sampler.need(chunk.draft.len())),
            Self::Generate(_) => Want::Nothing,
            Self::Score(job) => Want::Logprobs(&job.targets[chunk.positions.clone()]),
        }
    }

    pub fn is_cancelled(&self) -> bool {
        match self {
            Self::Generate(job) => job.events.is_closed(),
            Self::Score(job) => job.result.is_closed(),
        }
    }

    /// Takes the answer to [`want`](Self::want), appends any new token, and breaks if the request is over.
    pub fn advance(
        &mut self,
        chunk: &Chunk,
        answer: Answer,
        tokens: &mut Vec<u32>,
        scratch: &mut Vec<Candidate>,
    ) -> ControlFlow<()> {
        match (self, answer) {
            (_, Answer::Nothing) => ControlFlow::Continue(()),
            (Self::Generate(job), Answer::Next(logits)) => {
                let event = job.next_event(logits, tokens, scratch);
                let goes_on = event.as_ref().is_ok_and(|event| event.finish_reason.is_none());
                job.events.send(event);
                if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            }
            (Self::Score(job), Answer::Logprobs(logprobs)) => job.record(chunk, logprobs),
            _ => unreachable!("an answer is of the kind that was wanted"),
        }
    }
}

pub(super) struct Generating {
    pub sampler: Sampler,
    /// In ascending order.
    pub stop_tokens: Vec<u32>,
    /// The length, prompt included, at which it ends.
    pub max_length: usize,
    /// `None` for a model without a tokenizer.
    pub text: Option<OutputText>,
    pub events: Sender<Result<Event>>,
}

impl Generating {
    fn next_event(&mut self, logits: Logits, tokens: &mut Vec<u32>, scratch: &mut Vec<Candidate>) -> Result<Event> {
        let token = self.sampler.sample(logits, tokens, scratch)?;
        let logprobs = self.sampler.logprobs(logits, token, scratch);
        tokens.push(token);

        let is_stop_token = self.stop_tokens.binary_search(&token).is_ok();
        let is_full = tokens.len() >= self.max_length;
        let (text, met_stop_string) = match &mut self.text {
            Some(text) => text.push((!is_stop_token).then_some(token), is_stop_token || is_full)?,
            None => (String::new(), false),
        };
        let finish_reason = if is_stop_token || met_stop_string {
            Some(FinishReason::Stop)
        } else {
            is_full.then_some(FinishReason::Length)
        };
        Ok(Event { token_id: Some(token), text, logprobs, finish_reason })
    }
}

pub(super) struct Scoring {
    /// The token that follows each of the sequence's.
    pub targets: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub result: Sender<Result<Vec<f32>>>,
}

impl Scoring {
    fn record(&mut self, chunk: &Chunk, logprobs: &[f32]) -> ControlFlow<()> {
        if let Some(row) = logprobs.iter().position(|logprob| !logprob.is_finite()) {
            self.result.send(Err(Error::NonFiniteLogits { position: chunk.positions.start + row }));
            return ControlFlow::Break(());
        }
        // After a preemption the chunks start over.
        self.logprobs.truncate(chunk.positions.start);
        self.logprobs.extend_from_slice(logprobs);
        if !chunk.is_last {
            return ControlFlow::Continue(());
        }
        self.result.send(Ok(std::mem::take(&mut self.logprobs)));
        ControlFlow::Break(())
    }
}
