//! What the engine's thread keeps for a request, and how a step's answer advances it.

use std::ops::ControlFlow;
use std::sync::mpsc::Sender;

use futures_channel::mpsc::UnboundedSender;

use super::output::{Event, FinishReason, TokenLogprobs};
use super::request::OutputText;
use super::sample::Sampler;
use super::schedule::Chunk;
use super::score::Scorer;
use crate::executor::{Answer, Chosen, Read, Scored, Unseen};
use crate::reply::{self, Ending};
use crate::{Error, Result};

pub(super) enum Job {
    Generate(Box<Generating>),
    Score(Scoring),
}

impl Job {
    /// What to read after `chunk`. A token is read greedily until [`choice`](Self::choice) says how, which can depend on
    /// tokens that are not known yet.
    pub fn read(&self, chunk: &Chunk) -> Read {
        match self.scorer() {
            Some(scorer) => scorer.read(chunk),
            None if chunk.is_last => Read::greedy(),
            None => Read::Nothing,
        }
    }

    /// How to choose the token after all those that are known and the `unseen` ones of a draft.
    pub fn choice(&mut self, unseen: &[Unseen]) -> Read {
        match self {
            Self::Generate(job) => job.sampler.read(unseen),
            Self::Score(_) => unreachable!("a score chooses no token"),
        }
    }

    /// Set while it scores its prompt.
    pub fn scorer(&self) -> Option<&Scorer> {
        match self {
            Self::Generate(job) => job.scorer.as_ref(),
            Self::Score(job) => Some(&job.scorer),
        }
    }

    /// The length, prompt included, at which it stops generating.
    pub fn max_length(&self) -> usize {
        if let Self::Generate(job) = self { job.max_length } else { 0 }
    }

    /// Ends a generation with what it has so far.
    pub fn cancel(&mut self) {
        let Self::Generate(job) = self else { return };
        job.deliver();
        if !job.is_over {
            job.unsent = Some(Event::end(FinishReason::Cancelled));
            job.deliver();
        }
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
    pub fn advance(&mut self, chunk: &Chunk, answer: &Answer, tokens: &mut Vec<u32>) -> ControlFlow<()> {
        match (self, answer) {
            (_, Answer::Nothing) => ControlFlow::Continue(()),
            (Self::Generate(job), Answer::Token(chosen)) => job.pick(chosen.as_ref(), tokens),
            (Self::Generate(job), Answer::Scores(rows)) => job.record(chunk, rows, tokens),
            (Self::Score(job), Answer::Scores(rows)) => job.record(chunk, rows),
            _ => unreachable!("an answer is of the kind that was read"),
        }
    }
}

pub(super) struct Generating {
    pub sampler: Sampler,
    /// Set until the prompt has been scored, if it is to be.
    pub scorer: Option<Scorer>,
    /// For the first event.
    pub prompt_logprobs: Vec<TokenLogprobs>,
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
    /// Once the prompt is scored its last token is appended, and the sequence goes on like any other.
    fn record(&mut self, chunk: &Chunk, rows: &[Scored], tokens: &mut Vec<u32>) -> ControlFlow<()> {
        let scorer = self.scorer.as_mut().expect("only a scorer reads scores");
        match scorer.record(chunk, rows) {
            Ok(None) => {}
            Ok(Some(prompt_logprobs)) if tokens.len() + 1 == self.max_length => {
                self.send(Ok(Event { prompt_logprobs, ..Event::end(FinishReason::Length) }));
            }
            Ok(Some(logprobs)) => {
                tokens.push(scorer.last_token());
                (self.scorer, self.prompt_logprobs) = (None, logprobs);
            }
            Err(error) => self.send(Err(error)),
        }
        if self.is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// Appends the next token. Its event is left for later, unless it is the last or its text may make it so.
    fn pick(&mut self, chosen: Option<&Chosen>, tokens: &mut Vec<u32>) -> ControlFlow<()> {
        self.deliver();
        if self.is_over {
            return ControlFlow::Break(());
        }
        match self.sampler.accept(chosen, tokens.len() - 1) {
            Ok((token, logprobs)) => {
                tokens.push(token);
                let finish_reason = match self.stop_tokens.binary_search(&token) {
                    Ok(_) => Some(FinishReason::Stop),
                    Err(_) if self.sampler.is_exhausted() => Some(FinishReason::Stop),
                    Err(_) => (tokens.len() >= self.max_length).then_some(FinishReason::Length),
                };
                let prompt_logprobs = std::mem::take(&mut self.prompt_logprobs);
                self.unsent = Some(Event {
                    token_id: Some(token),
                    logprobs,
                    prompt_logprobs,
                    finish_reason,
                    ..Event::end(FinishReason::Stop)
                });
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
        let stop_string = output.stops.met().map(Into::into);
        let stop_token = event.token_id.filter(|_| token.is_none());
        let stop_tag = stop_token.map(|id| output.decoder.tokenizer().token_bytes(id)).filter(|it| reply::is_tag(it));
        let stop = output.stops.met().map(str::as_bytes).or(stop_tag);
        let interruption = stop.map(|stop| if reply::closes_call(stop) { Ending::AtClosingTag } else { Ending::Cut });
        Ok(Event { text, finish_reason, stop_string, interruption, ..event })
    }

    fn send(&mut self, item: Result<Event>) {
        self.is_over = !item.as_ref().is_ok_and(|event| event.finish_reason.is_none());
        // A reader that has gone is removed before the next step.
        let _ = self.events.unbounded_send(item);
    }
}

pub(super) struct Scoring {
    pub scorer: Scorer,
    pub result: Sender<Result<Vec<f32>>>,
}

impl Scoring {
    fn record(&mut self, chunk: &Chunk, rows: &[Scored]) -> ControlFlow<()> {
        let Some(result) = self.scorer.record(chunk, rows).transpose() else { return ControlFlow::Continue(()) };
        self.finish(result.map(|tokens| tokens.iter().map(|token| token.logprob).collect()));
        ControlFlow::Break(())
    }

    fn finish(&self, result: Result<Vec<f32>>) {
        // The caller waits for it, and has no way to cancel.
        let _ = self.result.send(result);
    }
}
