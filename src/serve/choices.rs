//! A request's running choices, read as one stream of events that is counted on its way.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_util::stream::{SelectAll, Stream, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, watch};

use super::Shared;
use super::admission::Submitted;
use super::error::{ApiError, Result};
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
    permits: OwnedSemaphorePermit,
    is_overdue: watch::Receiver<bool>,
    shared: Arc<Shared>,
    usage: Usage,
}

impl Choices {
    pub fn new(shared: Arc<Shared>, submitted: Submitted, permits: OwnedSemaphorePermit, arrived: Instant) -> Self {
        let Submitted { generations, n } = submitted;
        let prompt_tokens = generations.iter().step_by(n).map(|generation| generation.prompt_ids().len()).sum();
        shared.metrics.prompt_tokens.inc_by(prompt_tokens as u64);
        let choice = |(index, generation)| Choice {
            index,
            generation,
            counts_prompt: index % n == 0,
            arrived,
            last_event: None,
            outcome: "abort",
            shared: shared.clone(),
        };
        Self {
            unfinished: generations.len(),
            running: generations.into_iter().enumerate().map(choice).collect(),
            permits,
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
        let event = item.event.inspect_err(|_| drop(self.shared.health()))?;
        self.usage.generated += usize::from(event.token_id().is_some());
        self.usage.cached += item.cached_tokens;
        if event.finish_reason().is_some() {
            self.unfinished -= 1;
            // Before the client can know, so that it always finds room for another.
            drop(self.permits.split(1));
        }
        Ok(Some((item.index, event)))
    }

    /// The tokens so far.
    pub fn usage(&self) -> Usage {
        self.usage
    }
}

struct Choice {
    index: usize,
    generation: GenerationStream,
    counts_prompt: bool,
    arrived: Instant,
    last_event: Option<Instant>,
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
    fn record(&mut self, event: &Event) {
        let (metrics, now) = (&self.shared.metrics, Instant::now());
        let last_event = self.last_event.replace(now);
        if event.token_id().is_some() {
            metrics.generation_tokens.inc();
            match last_event {
                Some(last) => metrics.time_per_token.observe((now - last).as_secs_f64()),
                None => metrics.time_to_first_token.observe((now - self.arrived).as_secs_f64()),
            }
        }
        if let Some(reason) = event.finish_reason() {
            metrics.latency.observe((now - self.arrived).as_secs_f64());
            self.outcome = reason.as_str();
        }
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
        self.shared.metrics.count_finished(self.outcome);
    }
}
