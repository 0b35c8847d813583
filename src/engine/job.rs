//! What the engine's thread keeps for a request, and how a step's answer advances it.

use std::ops::ControlFlow;
use std::sync::mpsc::Sender;

use futures_channel::mpsc::UnboundedSender;

use super::output::{Event, FinishReason};
use super::request::OutputText;
use super::sample::{Candidate, Sampler};
use super::schedule::Chunk;
use crate::executor::{Answer, Logits, Read};
use crate::{Error, Result};

pub(super) enum Job {
    Generate(Box<Generating>),
    Score(Scoring),
}

impl Job {
    pub fn read(&self, chunk: &Chunk) -> Read {
        match self {
            Self::Generate(job) if chunk.is_last => job.sampler.read(chunk.draft.len()),
            Self::Generate(_) => Read::Nothing,
            Self::Score(job) => Read::Score(job.targets[chunk.positions.clone()].into()),
        }
    }

    pub fn is_cancelled(&self) -> bool {
        matches!(self, Self::Generate(job) if job.events.is_closed())
    }

    /// Sends the event that [`advance`](Self::advance) has left for later, if any.
    pub fn deliver(&mut self) {
        if let Self::Generate(job) = self {
            job.deliver();
        }
    }

    /// Ends the request with `error`.
    pub fn fail(&mut self, error: Error) {
        match self {
            Self::Generate(job) if job.is_over => {}
            Self::Generate(job) => job.send(Err(error)),
            Self::Score(job) => job.finish(Err(error)),
        }
    }

    /// Takes the answer to [`read`](Self::read), appends any new token, and breaks if the request is over.
    pub fn advance(
        &mut self,
        chunk: &Chunk,
        answer: &Answer,
        tokens: &mut Vec<u32>,
        scratch: &mut Vec<Candidate>,
    ) -> ControlFlow<()> {
        match (self, answer) {
            (_, Answer::Nothing) => ControlFlow::Continue(()),
            (Self::Generate(job), Answer::Logits(logits)) => job.pick(logits, tokens, scratch),
            (Self::Score(job), Answer::Scores(logprobs)) => job.record(chunk, logprobs),
            _ => unreachable!("an answer is of the kind that was read"),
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
    /// Sending never waits, so a slow reader stalls nobody. What piles up is bounded by `max_length`. This channel wakes
    /// its reader with no lock held, so a waker may poll or drop the stream at once.
    pub events: UnboundedSender<Result<Event>>,
    /// The latest token's event, still without its text.
    pub unsent: Option<Event>,
    /// Whether the last item has been sent.
    pub is_over: bool,
}

impl Generating {
    /// Appends the next token. Its event is left for later, unless it is the last or its text may make it so.
    fn pick(&mut self, logits: &Logits, tokens: &mut Vec<u32>, scratch: &mut Vec<Candidate>) -> ControlFlow<()> {
        self.deliver();
        if self.is_over {
            return ControlFlow::Break(());
        }
        match self.sampler.sample(logits, tokens, scratch) {
            Ok(token) => {
                let logprobs = self.sampler.logprobs(logits, token, scratch);
                tokens.push(token);
                let finish_reason = match self.stop_tokens.binary_search(&token) {
                    Ok(_) => Some(FinishReason::Stop),
                    Err(_) if self.sampler.is_exhausted() => Some(FinishReason::Stop),
                    Err(_) => (tokens.len() >= self.max_length).then_some(FinishReason::Length),
                };
                self.unsent = Some(Event { token_id: Some(token), text: String::new(), logprobs, finish_reason });
                if finish_reason.is_some() || self.text.as_ref().is_some_and(|text| !text.stops.is_empty()) {
                    self.deliver();
                }
            }
            Err(error) => self.send(Err(error)),
        }
        if self.is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn deliver(&mut self) {
        if let Some(event) = self.unsent.take() {
            let event = self.with_text(event);
            self.send(event);
        }
    }

    fn with_text(&mut self, event: Event) -> Result<Event> {
        let Some(output) = &mut self.text else { return Ok(event) };
        let token = event.token_id.filter(|token| self.stop_tokens.binary_search(token).is_err());
        let (text, met_stop_string) = output.push(token, event.finish_reason.is_some())?;
        let finish_reason = if met_stop_string { Some(FinishReason::Stop) } else { event.finish_reason };
        Ok(Event { text, finish_reason, ..event })
    }

    fn send(&mut self, item: Result<Event>) {
        self.is_over = !item.as_ref().is_ok_and(|event| event.finish_reason.is_none());
        // A reader that has gone is removed before the next step.
        let _ = self.events.unbounded_send(item);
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
            self.finish(Err(Error::NonFiniteLogits { position: chunk.positions.start + row }));
            return ControlFlow::Break(());
        }
        // After a preemption the chunks start over.
        self.logprobs.truncate(chunk.positions.start);
        self.logprobs.extend_from_slice(logprobs);
        if !chunk.is_last {
            return ControlFlow::Continue(());
        }
        let logprobs = std::mem::take(&mut self.logprobs);
        self.finish(Ok(logprobs));
        ControlFlow::Break(())
    }

    fn finish(&self, result: Result<Vec<f32>>) {
        // The caller waits for it, and has no way to cancel.
        let _ = self.result.send(result);
    }
}
