//! What a request gives back.

use std::fmt;
use std::future::poll_fn;
use std::iter::FusedIterator;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_channel::mpsc::UnboundedReceiver;
use futures_core::Stream;

use super::Engine;
use super::handle::Commands;
use super::queue::Entry;
use crate::reply::Ending;
use crate::{Error, Result};

/// Why a generation ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model produced a stop token or a stop string.
    Stop,
    /// It reached the request's `max_tokens`, or filled the context or the whole KV cache.
    Length,
    /// Its [`CancelHandle`] was used.
    Cancelled,
}

impl FinishReason {
    /// The name that the OpenAI API uses: `stop` or `length`. A cancelled request's is vLLM's `abort`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Cancelled => "abort",
        }
    }
}

impl fmt::Display for FinishReason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

/// How likely the model found a generated token, and what else it found likely there.
///
/// The values are natural logarithms of the model's own probabilities: logit bias, penalties, temperature, top-k,
/// top-p and min-p play no part.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TokenLogprobs {
    /// The generated token's.
    pub logprob: f32,
    /// The likeliest tokens and theirs, likeliest first. The generated token need not be among them.
    pub top: Vec<(u32, f32)>,
}

/// One generated token.
#[derive(Debug, Clone, PartialEq)]
pub struct Event {
    pub(super) token_id: Option<u32>,
    pub(super) text: String,
    pub(super) logprobs: Option<TokenLogprobs>,
    pub(super) prompt_logprobs: Vec<TokenLogprobs>,
    pub(super) finish_reason: Option<FinishReason>,
    pub(super) stop_string: Option<String>,
    /// Set if a stop of the request's own came where the model would have gone on.
    pub(super) interruption: Option<Ending>,
}

impl Event {
    /// A last event without a token.
    pub(super) fn end(reason: FinishReason) -> Self {
        Self {
            token_id: None,
            text: String::new(),
            logprobs: None,
            prompt_logprobs: Vec::new(),
            finish_reason: Some(reason),
            stop_string: None,
            interruption: None,
        }
    }

    /// How the reply ended, for its last event.
    pub(crate) fn ending(&self) -> Ending {
        if self.finish_reason == Some(FinishReason::Stop) {
            self.interruption.unwrap_or(Ending::Whole)
        } else {
            Ending::Cut
        }
    }

    /// The token, or `None` if the generation ends without one, as it does for `max_tokens(0)` and when cancelled.
    pub fn token_id(&self) -> Option<u32> {
        self.token_id
    }

    /// The text that this token releases. Part of a character, and what may be the start of a stop string, wait for a
    /// later event. A stop token adds none of its own, and a model without a tokenizer gives none at all.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Set for every token of a request that asks for [`logprobs`](crate::Request::logprobs).
    pub fn logprobs(&self) -> Option<&TokenLogprobs> {
        self.logprobs.as_ref()
    }

    /// One for each of the prompt's tokens after the first, on the first event of a request that asks for
    /// [`prompt_logprobs`](crate::Request::prompt_logprobs). Otherwise empty.
    pub fn prompt_logprobs(&self) -> &[TokenLogprobs] {
        &self.prompt_logprobs
    }

    /// Set on the last event, and only there.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.finish_reason
    }

    /// The stop string that ended the generation, on its last event.
    pub fn stop_string(&self) -> Option<&str> {
        self.stop_string.as_deref()
    }
}

/// A finished generation.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The prompt as the model saw it, after any chat template.
    pub prompt_ids: Vec<u32>,
    /// The generated tokens, up to and with the one that was a stop token or completed a stop string.
    pub token_ids: Vec<u32>,
    /// Their text, without the stop token or stop string. Empty if the model has no tokenizer.
    pub text: String,
    /// One for each token if the request asked for [`logprobs`](crate::Request::logprobs), else empty.
    pub logprobs: Vec<TokenLogprobs>,
    /// As [`Event::prompt_logprobs`].
    pub prompt_logprobs: Vec<TokenLogprobs>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// How many of the prompt's tokens came from the prefix cache.
    pub cached_tokens: usize,
    /// How many of the generated tokens [speculation](crate::EngineBuilder::speculate) had guessed.
    pub accepted_tokens: usize,
}

/// How likely a model finds a prompt.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The prompt as the model saw it.
    pub prompt_ids: Vec<u32>,
    /// The natural logarithm of the probability of each token after the first, given those before it.
    pub logprobs: Vec<f32>,
}

impl Score {
    /// `exp(-mean(logprobs))`, or `None` for a prompt of one token.
    pub fn perplexity(&self) -> Option<f64> {
        let sum: f64 = self.logprobs.iter().copied().map(f64::from).sum();
        (!self.logprobs.is_empty()).then(|| (-sum / self.logprobs.len() as f64).exp())
    }
}

/// A running request, read as a blocking iterator or, after [`into_stream`](Self::into_stream), from async code.
///
/// The last item is an event with a finish reason, or an error. The engine does not wait for the reader: events queue
/// up until they are read. Dropping it cancels the request and frees its cache blocks before the next step.
#[must_use = "dropping a generation cancels it"]
pub struct Generation {
    prompt_ids: Vec<u32>,
    events: UnboundedReceiver<Result<Event>>,
    has_ended: bool,
    entry: Arc<Entry>,
    engine: Engine,
}

impl Generation {
    pub(super) fn new(
        engine: Engine,
        prompt_ids: Vec<u32>,
        events: UnboundedReceiver<Result<Event>>,
        entry: Arc<Entry>,
    ) -> Self {
        Self { prompt_ids, events, has_ended: false, entry, engine }
    }

    /// The prompt as the model sees it, after any chat template.
    pub fn prompt_ids(&self) -> &[u32] {
        &self.prompt_ids
    }

    /// How many of the prompt's tokens came from the prefix cache. It is known once an event has been read.
    pub fn cached_tokens(&self) -> usize {
        self.entry.cached_tokens()
    }

    /// How many of the tokens so far [speculation](crate::EngineBuilder::speculate) had guessed. It is final once the last
    /// event has been read.
    pub fn accepted_tokens(&self) -> usize {
        self.entry.accepted_tokens()
    }

    /// A way to end this request from another thread or task.
    pub fn cancel_handle(&self) -> CancelHandle {
        CancelHandle { entry: self.entry.clone(), worker: self.engine.shared.worker.commands() }
    }

    /// Blocks until the end, and gathers the events that have not been read yet.
    ///
    /// # Errors
    /// If the request or the engine fails, or if the last item was already read.
    pub fn wait(mut self) -> Result<Completion> {
        let (mut token_ids, mut text, mut logprobs) = (Vec::new(), String::new(), Vec::new());
        let mut prompt_logprobs = Vec::new();
        while let Some(event) = self.next().transpose()? {
            token_ids.extend(event.token_id);
            text += &event.text;
            logprobs.extend(event.logprobs);
            prompt_logprobs.extend(event.prompt_logprobs);
            if let Some(finish_reason) = event.finish_reason {
                let prompt_ids = std::mem::take(&mut self.prompt_ids);
                let cached_tokens = self.cached_tokens();
                return Ok(Completion {
                    prompt_ids,
                    token_ids,
                    text,
                    logprobs,
                    prompt_logprobs,
                    finish_reason,
                    cached_tokens,
                    accepted_tokens: self.accepted_tokens(),
                });
            }
        }
        Err(Error::InvalidInput("the generation has already been read to its end".into()))
    }

    /// The same events as a [`Stream`], which works with any async runtime.
    pub fn into_stream(self) -> GenerationStream {
        GenerationStream(self)
    }

    fn poll(&mut self, context: &mut Context) -> Poll<Option<Result<Event>>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let received = ready!(Pin::new(&mut self.events).poll_next(context));
        // A channel that closes before its last item means that the engine has failed.
        let item = received.unwrap_or_else(|| Err(self.engine.shared.worker.failure()));
        self.has_ended = item.as_ref().map_or(true, |event| event.finish_reason.is_some());
        if self.has_ended {
            self.entry.leave();
        }
        Poll::Ready(Some(item))
    }
}

impl Iterator for Generation {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        pollster::block_on(poll_fn(|context| self.poll(context)))
    }
}

impl FusedIterator for Generation {}

impl Drop for Generation {
    fn drop(&mut self) {
        if !self.has_ended {
            self.events.close();
            self.cancel_handle().cancel();
        }
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Generation").field("prompt_tokens", &self.prompt_ids.len()).finish_non_exhaustive()
    }
}

/// A [`Generation`] for async code. It is a type of its own because `next` would be ambiguous on one that is both an
/// iterator and a stream.
///
/// Polling is cancel safe: an event is only taken when it is returned.
#[derive(Debug)]
#[must_use = "dropping a generation cancels it"]
pub struct GenerationStream(Generation);

impl GenerationStream {
    /// The prompt as the model sees it, after any chat template.
    pub fn prompt_ids(&self) -> &[u32] {
        self.0.prompt_ids()
    }

    /// As [`Generation::cached_tokens`].
    pub fn cached_tokens(&self) -> usize {
        self.0.cached_tokens()
    }

    /// When it left the queue for its first step.
    #[cfg(feature = "serve")]
    pub(crate) fn started(&self) -> Option<std::time::Instant> {
        self.0.entry.started.get().copied()
    }

    /// As [`Generation::cancel_handle`].
    pub fn cancel_handle(&self) -> CancelHandle {
        self.0.cancel_handle()
    }
}

impl Stream for GenerationStream {
    type Item = Result<Event>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        self.get_mut().0.poll(context)
    }
}

/// Cancels one request from anywhere. Clones cancel the same one, and none keeps the engine or the request alive.
///
/// ```
/// use ascend_llm::{Engine, FinishReason, Request};
///
/// let engine = Engine::builder("test-data/tiny-qwen3-moe").max_batch(1).build()?;
/// let generation = engine.submit(Request::text("The capital of France is").ignore_eos(true).max_tokens(1000))?;
/// let handle = generation.cancel_handle();
/// std::thread::spawn(move || handle.cancel());
/// let so_far = generation.wait()?;
/// assert!(so_far.finish_reason == FinishReason::Cancelled || so_far.token_ids.len() == 1000);
/// # Ok::<(), ascend_llm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct CancelHandle {
    entry: Arc<Entry>,
    worker: Commands,
}

impl CancelHandle {
    /// Ends the request before the next step, without waiting for that. Its reader gets the tokens so far, and then an
    /// event with [`FinishReason::Cancelled`]. A request that has already ended is left as it is.
    pub fn cancel(&self) {
        self.entry.cancel();
        self.worker.remove_cancelled();
    }
}
