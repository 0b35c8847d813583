//! Turns requests into steps, and steps into tokens.
//!
//! The caller's thread tokenizes and checks a request, so a bad one never reaches the engine's thread. That thread,
//! the `worker`, owns the device. Each step, the `scheduler` picks tokens and cache `blocks`, the `runner` sends them
//! through the model and downloads as little as each request's `sampler` needs, and each `job` passes its new token
//! down its own `channel`.

mod blocks;
mod builder;
mod channel;
mod job;
mod limits;
mod output;
mod request;
mod runner;
mod sampler;
mod scheduler;
mod text;
mod worker;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

pub use builder::EngineBuilder;
pub use output::{Completion, Event, FinishReason, Generation, GenerationStream, Score, TokenLogprobs};
pub use request::Request;
pub use scheduler::Stats;

use self::channel::channel;
use self::job::{Generating, Job, Scoring};
use self::limits::Limits;
use self::sampler::Sampler;
use self::text::{OutputText, StopStrings, Text};
use self::worker::WorkerHandle;
use crate::Result;
use crate::acl::Device;
use crate::checkpoint::{ChatTemplate, Config, GenerationConfig, Tokenizer};

/// A loaded model that serves requests from any number of threads, batching those that overlap.
///
/// Clones share one model, cache and thread. When the last clone and the last [`Generation`] are dropped, the drop
/// waits for the current step, and the thread ends and frees the device's memory.
///
/// If the device fails, every open and later request gets [`Error::EngineStopped`](crate::Error::EngineStopped) with
/// the cause.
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
    device: Device,
    config: Config,
    defaults: GenerationConfig,
    text: Text,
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
    /// tokenizer or chat template that the model lacks; if a setting is out of range; if the request could never fit
    /// the cache; or if the engine has stopped.
    pub fn submit(&self, request: impl Into<Request>) -> Result<Generation> {
        let Shared { worker, defaults, text, limits, .. } = &*self.shared;
        let Request { prompt, options } = request.into();
        let sampling = options.sampling(defaults, limits.vocab_size)?;
        let stop_tokens = options.stop_tokens(defaults, limits.vocab_size)?;
        let stops = StopStrings::new(&options.stop_strings)?;
        let (ids, decoder) = text.encode(prompt, !stops.is_empty())?;
        limits.check_prompt(&ids, 1)?;
        let max_length = limits.max_length(ids.len(), options.max_tokens, defaults.max_new_tokens)?;

        let (events, receiver) = channel();
        if max_length == ids.len() {
            events.send(Ok(Event {
                token_id: None,
                text: String::new(),
                logprobs: None,
                finish_reason: Some(FinishReason::Length),
            }));
        } else {
            let job = Generating {
                sampler: Sampler::new(sampling, options.seed, &ids),
                stop_tokens,
                max_length,
                text: decoder.map(|decoder| OutputText { decoder, stops }),
                events,
            };
            worker.add(ids.clone(), Job::Generate(Box::new(job)))?;
        }
        Ok(Generation::new(self.clone(), ids, receiver))
    }

    /// Computes the log-probability of each token of a request's prompt, and blocks until that is done. The request's
    /// other settings play no part.
    ///
    /// # Errors
    /// As [`submit`](Self::submit), except that the prompt may fill the context; and if the device fails.
    pub fn score(&self, request: impl Into<Request>) -> Result<Score> {
        let Shared { worker, text, limits, .. } = &*self.shared;
        let (prompt_ids, _) = text.encode(request.into().prompt, false)?;
        limits.check_prompt(&prompt_ids, 0)?;
        limits.check_cache(prompt_ids.len())?;

        let (inputs, targets) = (prompt_ids[..prompt_ids.len() - 1].to_vec(), prompt_ids[1..].to_vec());
        if targets.is_empty() {
            return Ok(Score { prompt_ids, logprobs: Vec::new() });
        }
        let (result, receiver) = channel();
        worker.add(inputs, Job::Score(Scoring { targets, logprobs: Vec::new(), result }))?;
        let logprobs = receiver.receive().unwrap_or_else(|| Err(worker.failure()))?;
        Ok(Score { prompt_ids, logprobs })
    }

    /// The device that the model runs on.
    pub fn device(&self) -> &Device {
        &self.shared.device
    }

    /// The model's dimensions, among them its context length.
    pub fn config(&self) -> &Config {
        &self.shared.config
    }

    /// The model's tokenizer. Without one, prompts must be token ids and events have no text.
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.shared.text.tokenizer()
    }

    /// The template that chat requests are rendered with.
    ///
    /// # Errors
    /// If the model has none, or it does not compile.
    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        self.shared.text.chat_template()
    }

    /// The size of the KV cache, in blocks of 128 tokens.
    pub fn kv_blocks(&self) -> usize {
        self.shared.limits.kv_blocks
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
