//! Turns requests into steps, and steps into tokens.
//!
//! The caller's thread tokenizes and checks a request, so a bad one never reaches the engine's thread. That thread runs
//! the `worker`. Each step, `schedule` picks tokens and cache blocks, the executor runs them and reads back as little
//! as `sample` needs, and each `job` passes its new token down a channel of its own. On several devices all that is
//! rank 0, and the other ranks' executors follow its steps.

mod builder;
mod chat;
mod draft;
mod handle;
mod job;
mod lifecycle;
mod limits;
mod output;
mod placement;
mod queue;
mod replicas;
pub(crate) mod request;
mod sample;
mod schedule;
mod score;
mod worker;

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

pub use builder::EngineBuilder;
pub use chat::{ChatGeneration, Reply};
pub use lifecycle::Shutdown;
pub use output::{CancelHandle, Completion, Event, FinishReason, Generation, GenerationStream, Score, TokenLogprobs};
pub use replicas::Replicas;
pub use request::Request;
pub(crate) use request::Settings;
pub use schedule::Stats;
pub(crate) use worker::{Step, Worker};

use self::draft::Drafter;
use self::handle::{Task, WorkerHandle};
use self::job::{Generating, Job, Scoring};
use self::limits::Limits;
use self::queue::{Queue, WhenFull};
use self::request::{Common, Frontend, Prepared};
use self::schedule::SequenceOptions;
use self::score::Scorer;
use crate::Result;
use crate::acl::Device;
use crate::checkpoint::{ChatTemplate, Config, Overrides, Tokenizer};
use crate::group::Cores;

/// A loaded model that serves requests from any number of threads, batching those that overlap.
///
/// Clones share one model, cache and thread. When the last clone and the last [`Generation`] are dropped, the drop
/// waits for the current step, and the thread ends and frees the device's memory. [`shutdown`](Self::shutdown) ends it
/// whoever still holds it.
///
/// If the device fails, every open and later request gets [`Error::EngineStopped`](crate::Error::EngineStopped) with
/// the cause. If it only lacks memory for a step or refuses one of its operators, that step's requests get
/// [`Error::StepFailed`](crate::Error::StepFailed) and the others go on.
///
/// ```
/// use ascend_llm::{Engine, Request};
///
/// let engine = Engine::builder("test-data/tiny-qwen3-moe").max_batch(1).build()?;
/// let request = Request::text("The capital of France is").max_tokens(8).temperature(0.0);
/// assert!(engine.submit(request)?.wait()?.text.contains("Paris"));
/// # Ok::<(), ascend_llm::Error>(())
/// ```
#[derive(Clone)]
pub struct Engine {
    shared: Arc<Shared>,
}

struct Shared {
    worker: WorkerHandle,
    queue: Arc<Queue>,
    /// The longest draft.
    speculate: usize,
    device: Device,
    ranks: usize,
    cores: Cores,
    max_step_tokens: usize,
    config: Config,
    overrides: Overrides,
    frontend: Frontend,
    limits: Limits,
}

impl Engine {
    /// Starts configuring an engine for a model folder or a Hugging Face id such as `Qwen/Qwen3-30B-A3B`.
    pub fn builder(model: impl Into<PathBuf>) -> EngineBuilder {
        EngineBuilder::new(model.into())
    }

    /// Queues a request, and returns without waiting for the device.
    ///
    /// # Errors
    /// If the prompt is empty, leaves no room in the context or has an id outside the vocabulary; if it needs a
    /// tokenizer or chat template that the model lacks; if a setting is out of range or a JSON schema cannot be enforced;
    /// if the request could never fit the cache; if the [queue is full](crate::Error::QueueFull); or if the engine has
    /// stopped.
    pub fn submit(&self, request: impl Into<Request>) -> Result<Generation> {
        self.submit_prepared(self.prepare(request.into())?)
    }

    /// As [`submit`](Self::submit), but blocks while the queue is full. Room appears as requests end, whether or not
    /// their events have been read, so one thread can submit any number of requests and read them afterwards.
    ///
    /// # Errors
    /// As [`submit`](Self::submit), except for a full queue.
    pub fn submit_blocking(&self, request: impl Into<Request>) -> Result<Generation> {
        self.enqueue(self.prepare(request.into())?, WhenFull::Wait)
    }

    /// The first half of [`submit`](Self::submit), which is all the work that it does on the caller's thread.
    pub(crate) fn prepare(&self, request: Request) -> Result<Prepared> {
        self.prepare_with(request, &Common::default())
    }

    /// For one of several requests that have the same settings, and so the same `common`.
    pub(crate) fn prepare_with(&self, request: Request, common: &Common) -> Result<Prepared> {
        self.shared.frontend.prepare(request, &self.shared.limits, 1, common)
    }

    /// The second half.
    pub(crate) fn submit_prepared(&self, request: Prepared) -> Result<Generation> {
        self.enqueue(request, WhenFull::Refuse)
    }

    fn enqueue(&self, mut request: Prepared, when_full: WhenFull) -> Result<Generation> {
        let sampler = request.take_sampler();
        let Prepared { ids, stop_tokens, max_length, text, may_speculate, prompt_logprobs, salt, parent, .. } = request;
        let scorer = prompt_logprobs.and_then(|alternatives| Scorer::new(&ids, alternatives));
        let drafter = (self.shared.speculate > 0 && may_speculate)
            .then(|| Box::new(Drafter::new(self.shared.speculate, self.shared.config.draft.is_some())));
        // An engine that drains must not have its callers wait for room, or try again.
        self.health()?;
        let ticket = self.shared.queue.enter(when_full)?;
        let entry = ticket.entry();
        let (events, receiver) = futures_channel::mpsc::unbounded();
        if max_length == ids.len() && scorer.is_none() {
            let _ = events.unbounded_send(Ok(Event::end(FinishReason::Length)));
        } else {
            let tokens = ids[..ids.len() - usize::from(scorer.is_some())].to_vec();
            let options = SequenceOptions { reuses_prefix: scorer.is_none(), salt, parent };
            let job = Generating {
                sampler,
                scorer,
                prompt_logprobs: Vec::new(),
                stop_tokens,
                max_length,
                text,
                events,
                unsent: None,
                is_over: false,
            };
            let task = Task { ticket, job: Job::Generate(Box::new(job)), drafter };
            self.shared.worker.add(tokens, options, task)?;
        }
        Ok(Generation::new(self.clone(), ids, receiver, entry))
    }

    /// Computes the log-probability of each token of a request's prompt, and blocks until that is done. The request's
    /// other settings play no part. It waits for room if the queue is full, and runs the whole prompt even if the
    /// prefix cache has some of it.
    ///
    /// # Errors
    /// As [`submit`](Self::submit), except that the prompt may fill the context; and if the device fails.
    pub fn score(&self, request: impl Into<Request>) -> Result<Score> {
        let Shared { worker, frontend, limits, .. } = &*self.shared;
        let prompt_ids = frontend.text.encode(request.into().prompt, false)?.ids;
        limits.check_prompt(&prompt_ids, 0)?;
        limits.check_cache(prompt_ids.len())?;

        let Some(scorer) = Scorer::new(&prompt_ids, 0) else { return Ok(Score { prompt_ids, logprobs: Vec::new() }) };
        let inputs = prompt_ids[..prompt_ids.len() - 1].to_vec();
        let (result, receiver) = mpsc::channel();
        worker.health()?;
        let ticket = self.shared.queue.enter(WhenFull::Wait)?;
        let (entry, job) = (ticket.entry(), Job::Score(Scoring { scorer, result }));
        worker.add(inputs, SequenceOptions::default(), Task { ticket, job, drafter: None })?;
        let logprobs = receiver.recv().unwrap_or_else(|_| Err(worker.failure()));
        entry.leave();
        Ok(Score { prompt_ids, logprobs: logprobs? })
    }

    /// How many devices the model is split over.
    pub fn ranks(&self) -> usize {
        self.shared.ranks
    }

    /// The device that the model runs on, or rank 0's.
    pub fn device(&self) -> &Device {
        &self.shared.device
    }

    /// The model's dimensions, among them its context length.
    pub fn config(&self) -> &Config {
        &self.shared.config
    }

    /// The model's tokenizer. Without one, prompts must be token ids and events have no text.
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.shared.frontend.text.tokenizer()
    }

    /// The template that chat requests are rendered with.
    ///
    /// # Errors
    /// If the model has none, or it does not compile.
    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        self.shared.frontend.text.chat_template()
    }

    /// The folder that the model was loaded from.
    #[cfg(feature = "serve")]
    pub(crate) fn model_dir(&self) -> &std::path::Path {
        &self.shared.frontend.text.dir
    }

    /// The size of the KV cache, in blocks of 128 tokens.
    pub fn kv_blocks(&self) -> usize {
        self.shared.limits.kv_blocks
    }

    /// The [most tokens in a step](EngineBuilder::max_step_tokens), which by default follows from the free memory.
    pub fn max_step_tokens(&self) -> usize {
        self.shared.max_step_tokens
    }

    /// For the thread that runs its steps.
    pub(crate) fn cores(&self) -> &Cores {
        &self.shared.cores
    }

    /// How many requests can be open at once: `max_batch` plus `max_queue`. A request is no longer open once its last
    /// item has been read, or at the step after it was cancelled.
    pub fn capacity(&self) -> usize {
        self.shared.queue.capacity()
    }

    /// Whether the engine can still serve requests. It does not wait for the device.
    ///
    /// # Errors
    /// [`Error::EngineStopped`](crate::Error::EngineStopped), for good, once the device or the thread has failed
    /// or a [`shutdown`](Self::shutdown) has begun.
    pub fn health(&self) -> Result<()> {
        self.shared.worker.health()
    }

    /// How busy the engine is. The figures can lag behind a request's events by a moment.
    pub fn stats(&self) -> Stats {
        self.shared.worker.stats()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = formatter.debug_struct("Engine");
        fields.field("device", self.device()).field("stats", &self.stats()).finish_non_exhaustive()
    }
}
