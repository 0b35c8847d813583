//! A request's running choices, read as one stream of events that is counted on its way.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_util::stream::{SelectAll, Stream, StreamExt};
use tokio::sync::watch;

use super::Shared;
use super::admission::{Pass, Submitted};
use super::error::{ApiError, Result};
use super::metrics::Meters;
use crate::{Event, GenerationStream};

/// A request's tokens. A prompt counts once, however many choices it has.
#[derive(Debug, Clone, Copy)]
pub(super) struct Usage {
    pub prompt: usize,
    /// Those of the prompt that came from the prefix cache.
    pub cached: usize,
    pub generated: usize,
}

/// Dropping it cancels the choices that have not ended.
pub(super) struct Choices {
    running: SelectAll<Choice>,
    unfinished: usize,
    pass: Pass,
    first_token: Option<Instant>,
    /// What the log is told when it is dropped.
    outcome: &'static str,
    is_overdue: watch::Receiver<bool>,
    shared: Arc<Shared>,
    usage: Usage,
}

impl Choices {
    pub fn new(shared: Arc<Shared>, submitted: Submitted, pass: Pass) -> Self {
        let Submitted { generations, replicas, n } = submitted;
        let prompt_tokens = generations.iter().step_by(n).map(|generation| generation.prompt_ids().len()).sum();
        for (generation, &replica) in generations.iter().zip(&replicas).step_by(n) {
            shared.metrics.meters[replica].prompt_tokens.inc_by(generation.prompt_ids().len() as u64);
        }
        let choice = |(index, generation): (usize, _)| Choice {
            index,
            generation,
            counts_prompt: index % n == 0,
            replica: replicas[index],
            arrived: pass.arrived,
            first_event: None,
            last_event: None,
            tokens: 0,
            outcome: "abort",
            shared: shared.clone(),
        };
        Self {
            unfinished: generations.len(),
            running: generations.into_iter().enumerate().map(choice).collect(),
            pass,
            first_token: None,
            outcome: "abort",
            is_overdue: shared.is_overdue.subscribe(),
            shared,
            usage: Usage { prompt: prompt_tokens, cached: 0, generated: 0 },
        }
    }

    /// The next event and the index of its choice, until all have ended.
    pub async fn next(&mut self) -> Result<Option<(usize, Event)>> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let item = tokio::select! {
            biased;
            Some(item) = self.running.next() => item,
            _ = self.is_overdue.wait_for(|&is_overdue| is_overdue) => {
                return Err(ApiError::unavailable("the server is shutting down; send the request again"));
            }
        };
        let event = item.event.inspect_err(|_| {
            self.outcome = "error";
            drop(self.shared.health());
        })?;
        self.first_token.get_or_insert_with(Instant::now);
        self.usage.generated += usize::from(event.token_id().is_some());
        self.usage.cached += item.cached_tokens;
        if let Some(reason) = event.finish_reason() {
            self.unfinished -= 1;
            if self.unfinished == 0 {
                self.outcome = reason.as_str();
            }
        }
        Ok(Some((item.index, event)))
    }

    /// The tokens so far.
    pub fn usage(&self) -> Usage {
        self.usage
    }
}

impl Drop for Choices {
    fn drop(&mut self) {
        if let Some(line) = &self.pass.line {
            let mut facts = line.facts();
            (facts.usage, facts.first_token, facts.outcome) = (Some(self.usage), self.first_token, Some(self.outcome));
        }
    }
}

struct Choice {
    index: usize,
    replica: usize,
    generation: GenerationStream,
    counts_prompt: bool,
    arrived: Instant,
    first_event: Option<Instant>,
    last_event: Option<Instant>,
    tokens: usize,
    /// What the metrics are told when it is dropped.
    outcome: &'static str,
    shared: Arc<Shared>,
}

struct Item {
    index: usize,
    event: crate::Result<Event>,
    /// Those that no earlier item has reported.
    cached_tokens: usize,
}

impl Choice {
    fn meters(&self) -> &Meters {
        &self.shared.metrics.meters[self.replica]
    }

    fn record(&mut self, event: &Event) {
        let now = Instant::now();
        let (first, last) = (*self.first_event.get_or_insert(now), self.last_event.replace(now));
        self.tokens += usize::from(event.token_id().is_some());
        let (meters, seconds) = (self.meters(), |from: Instant, to: Instant| (to - from).as_secs_f64());
        if event.token_id().is_some() {
            meters.generation_tokens.inc();
            match last {
                Some(last) => meters.time_per_token.observe(seconds(last, now)),
                None => meters.time_to_first_token.observe(seconds(self.arrived, now)),
            }
        }
        let Some(reason) = event.finish_reason() else { return };
        let started = self.generation.started().unwrap_or(first);
        meters.latency.observe(seconds(self.arrived, now));
        meters.queue_time.observe(seconds(self.arrived, started));
        meters.prefill_time.observe(seconds(started, first));
        meters.decode_time.observe(seconds(first, now));
        meters.inference_time.observe(seconds(started, now));
        if self.tokens > 1 {
            meters.mean_time_per_token.observe(seconds(first, now) / (self.tokens - 1) as f64);
        }
        meters.prompt_length.observe(self.generation.prompt_ids().len() as f64);
        meters.output_length.observe(self.tokens as f64);
        self.outcome = reason.as_str();
    }
}

impl Stream for Choice {
    type Item = Item;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Item>> {
        let Some(event) = ready!(self.generation.poll_next_unpin(context)) else { return Poll::Ready(None) };
        let reports_cache = self.counts_prompt && self.last_event.is_none();
        let cached_tokens = if reports_cache { self.generation.cached_tokens() } else { 0 };
        match &event {
            Ok(event) => self.record(event),
            Err(_) => self.outcome = "error",
        }
        Poll::Ready(Some(Item { index: self.index, event, cached_tokens }))
    }
}

impl Drop for Choice {
    fn drop(&mut self) {
        self.meters().count_finished(self.outcome);
    }
}
