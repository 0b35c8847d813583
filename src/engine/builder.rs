//! Loading a model and starting its engine.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::blocks::BlockPool;
use super::limits::{CacheBudget, Limits};
use super::queue::Queue;
use super::runner::{Runner, scored_rows};
use super::scheduler::{Scheduler, StepLimits};
use super::text::Text;
use super::worker::WorkerHandle;
use super::{Engine, Shared};
use crate::acl::{Device, DeviceSpec, Hook, Stream};
use crate::checkpoint::{self, Checkpoint, Overrides};
use crate::model::{BLOCK_SIZE, Model};
use crate::{Error, Result};

/// Configures an [`Engine`]. Made by [`Engine::builder`].
#[must_use]
pub struct EngineBuilder {
    model: PathBuf,
    pub(super) device: DeviceChoice,
    pub(super) hook: Option<Arc<dyn Hook>>,
    pub(super) threads: Option<usize>,
    overrides: Overrides,
    requires_tokenizer: bool,
    kv_blocks: Option<usize>,
    memory_utilization: f64,
    prefix_cache: bool,
    speculate: usize,
    eager: bool,
    max_queue: usize,
    pub(super) step: StepLimits,
    on_load_progress: Box<dyn FnMut(u64, u64) + Send>,
}

pub(super) enum DeviceChoice {
    Open(DeviceSpec),
    Opened(Device),
}

impl DeviceChoice {
    pub fn open(&self, threads: Option<usize>) -> Result<Device> {
        match self {
            Self::Open(spec) => Ok(Device::open_with(*spec, threads)?),
            Self::Opened(device) => Ok(device.clone()),
        }
    }
}

impl EngineBuilder {
    pub(super) fn new(model: PathBuf) -> Self {
        Self {
            model,
            device: DeviceChoice::Open(DeviceSpec::Auto),
            hook: None,
            threads: None,
            overrides: Overrides::default(),
            requires_tokenizer: false,
            kv_blocks: None,
            memory_utilization: DEFAULT_MEMORY_UTILIZATION,
            prefix_cache: true,
            speculate: 0,
            eager: false,
            max_queue: 4096,
            step: StepLimits { sequences: 256, tokens: DEFAULT_STEP_TOKENS },
            on_load_progress: Box::new(|_, _| {}),
        }
    }

    /// The device to open. The default is an NPU if there is one, else the CPU.
    pub fn device(mut self, device: DeviceSpec) -> Self {
        self.device = DeviceChoice::Open(device);
        self
    }

    /// Runs on a device that is already open, in place of [`device`](Self::device) and [`threads`](Self::threads).
    pub fn on_device(mut self, device: Device) -> Self {
        self.device = DeviceChoice::Opened(device);
        self
    }

    /// How many threads the CPU device computes with. An NPU does not use it.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// The most tokens in a request, prompt and output together. The default, and the most, is the model's context.
    /// Less saves the device memory that RoPE's tables and the default cache would take.
    pub fn max_model_len(mut self, tokens: usize) -> Self {
        self.overrides.max_context = Some(tokens);
        self
    }

    /// Replaces the `rope_scaling` of `config.json`, whose `rope_theta` is kept. YaRN extends the context.
    ///
    /// ```
    /// let yarn = serde_json::json!({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096});
    /// let engine = ascend_llm::Engine::builder("test-data/tiny-qwen3-moe").rope_scaling(yarn).max_batch(1).build()?;
    /// assert_eq!(engine.config().max_context, 8192);
    /// # Ok::<(), ascend_llm::Error>(())
    /// ```
    pub fn rope_scaling(mut self, scaling: serde_json::Value) -> Self {
        self.overrides.rope_scaling = Some(scaling);
        self
    }

    /// Makes a missing or damaged tokenizer an error of [`build`](Self::build), before any weight is read. Otherwise
    /// only the requests that need one fail, and damage is logged as a warning.
    pub fn require_tokenizer(mut self, require: bool) -> Self {
        self.requires_tokenizer = require;
        self
    }

    /// The size of the KV cache, in blocks of 128 tokens.
    ///
    /// The default is what [`memory_utilization`](Self::memory_utilization) allows, but no more than
    /// [`max_batch`](Self::max_batch) full contexts.
    pub fn kv_blocks(mut self, blocks: usize) -> Self {
        self.kv_blocks = Some(blocks);
        self
    }

    /// The share of the device memory that is free after loading the weights that activations and the KV cache may
    /// take, 0.9 by default. Lower it to leave room for other engines or programs. [`kv_blocks`](Self::kv_blocks)
    /// overrides it.
    pub fn memory_utilization(mut self, share: f64) -> Self {
        self.memory_utilization = share;
        self
    }

    /// Whether a request reuses the whole cache blocks that earlier ones computed for the same first tokens. It is on
    /// by default.
    pub fn prefix_cache(mut self, is_on: bool) -> Self {
        self.prefix_cache = is_on;
        self
    }

    /// Guesses up to this many tokens a step from a request's own prompt and output, and checks them in the same
    /// forward pass. It speeds up output that repeats its context, and leaves the distribution unchanged. The default
    /// is 0, which is off, and the most is 64.
    pub fn speculate(mut self, tokens: usize) -> Self {
        self.speculate = tokens;
        self
    }

    /// With `true`, launches every operator of every step from the host. By default a decode step is captured into a
    /// graph and replayed, where the device can do that.
    pub fn eager(mut self, eager: bool) -> Self {
        self.eager = eager;
        self
    }

    /// How many requests may be open beyond [`max_batch`](Self::max_batch), 4,096 by default. Past that,
    /// [`Engine::submit`] returns [`Error::QueueFull`].
    pub fn max_queue(mut self, requests: usize) -> Self {
        self.max_queue = requests;
        self
    }

    /// The most requests that run at once; others wait their turn. The default is 256.
    pub fn max_batch(mut self, requests: usize) -> Self {
        self.step.sequences = requests;
        self
    }

    /// The most tokens in one step, 2,048 by default. Longer prompts are run in chunks, so a smaller value means
    /// shorter pauses for running requests and less memory for activations.
    pub fn max_step_tokens(mut self, tokens: usize) -> Self {
        self.step.tokens = tokens;
        self
    }

    /// Calls `callback(done, total)`, in bytes, as the weights reach the device.
    pub fn on_load_progress(mut self, callback: impl FnMut(u64, u64) + Send + 'static) -> Self {
        self.on_load_progress = Box::new(callback);
        self
    }

    /// Finds or downloads the model, loads it and starts the engine's thread. It blocks until all that is done.
    ///
    /// # Errors
    /// If a setting is out of range, the device cannot be opened, the checkpoint is missing, damaged or unsupported, or the
    /// weights and cache do not fit the device's memory.
    pub fn build(mut self) -> Result<Engine> {
        self.check()?;
        // The device comes first, so that its absence is not found out after a long download.
        let device = self.device.open(self.threads)?;
        let checkpoint = Checkpoint::open_with(checkpoint::locate(&self.model)?, &self.overrides)?;
        let text = Text::load(&checkpoint, self.requires_tokenizer)?;
        let stream = self.hook.map_or_else(|| Stream::new(&device), |hook| Stream::with_hook(&device, hook))?;
        let model = Model::load(&stream, &checkpoint, &mut *self.on_load_progress)?;

        let limits = size_cache(&device, &model, self.kv_blocks, self.memory_utilization, self.step, self.speculate)?;
        let pool = BlockPool::new(limits.kv_blocks, BLOCK_SIZE).with_prefix_cache(self.prefix_cache);
        let scheduler = Scheduler::new(self.step, pool);
        let (queue, speculate) = (Queue::new(self.step.sequences, self.max_queue), self.speculate);
        let worker = WorkerHandle::spawn(scheduler, Runner::new(model, limits.kv_blocks, !self.eager)?)?;
        let (config, defaults) = (checkpoint.config().clone(), checkpoint.generation().clone());
        Ok(Engine { shared: Arc::new(Shared { worker, queue, speculate, device, config, defaults, text, limits }) })
    }

    pub(super) fn check(&self) -> Result<()> {
        let counts = [
            ("threads", self.threads),
            ("max_model_len", self.overrides.max_context),
            ("kv_blocks", self.kv_blocks),
            ("max_batch", Some(self.step.sequences)),
            ("max_step_tokens", Some(self.step.tokens)),
        ];
        for (name, count) in counts {
            if let Some(count) = count.filter(|count| !(1..=MAX_COUNT).contains(count)) {
                return Err(Error::BadSetting { name, value: count.to_string(), expected: "from 1 to 16777215" });
            }
        }
        if !(self.memory_utilization > 0.0 && self.memory_utilization <= 1.0) {
            let value = self.memory_utilization.to_string();
            return Err(Error::BadSetting { name: "memory_utilization", value, expected: "above 0 and at most 1" });
        }
        if self.speculate > 64 {
            let value = self.speculate.to_string();
            return Err(Error::BadSetting { name: "speculate", value, expected: "from 0 (off) to 64" });
        }
        Ok(())
    }
}

/// The most blocks whose slots an i32 can number, and far more than any other count needs.
pub(super) const MAX_COUNT: usize = i32::MAX as usize / BLOCK_SIZE;

pub(super) const DEFAULT_STEP_TOKENS: usize = 2048;
pub(super) const DEFAULT_MEMORY_UTILIZATION: f64 = 0.9;

/// The device memory that is kept out of the cache for the largest step.
pub(super) fn activation_reserve(model: &Model, step: StepLimits, speculate: usize) -> usize {
    let tokens = step.tokens.min(step.sequences * model.config().max_context);
    // A step's sampled rows are done with before its scored ones begin.
    let logit_rows = (step.sequences * (1 + speculate)).max(scored_rows(model.config().vocab_size)).min(tokens);
    model.activation_bytes(tokens, logit_rows)
}

fn size_cache(
    device: &Device,
    model: &Model,
    asked: Option<usize>,
    utilization: f64,
    step: StepLimits,
    speculate: usize,
) -> Result<Limits> {
    let (vocab_size, max_context) = (model.config().vocab_size, model.config().max_context);
    let sequences = step.sequences.min(step.tokens);
    let budget = CacheBudget {
        free: device.memory()?.free as u64,
        activations: activation_reserve(model, step, speculate) as u64,
        block: model.cache_block_bytes() as u64,
        utilization,
    };
    let kv_blocks = budget.blocks(asked, (sequences * max_context.div_ceil(BLOCK_SIZE)).min(MAX_COUNT))?;
    Ok(Limits { vocab_size, max_context, kv_blocks })
}

impl fmt::Debug for EngineBuilder {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("EngineBuilder").field("model", &self.model).finish_non_exhaustive()
    }
}
