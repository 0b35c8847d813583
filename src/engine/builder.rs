//! Loading a model and starting its engine.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value};

use super::draft::Pace;
use super::limits::Limits;
use super::placement::Placement;
use super::queue::Queue;
use super::request::Frontend;
use super::schedule::{BlockPool, CacheManager, Scheduler, StepLimits};
use super::worker::Worker;
use super::{Engine, Request, Shared};
use crate::acl::{self, Device, Stream};
use crate::checkpoint::{self, ChatTemplate, Checkpoint, DraftMethod, IntType, Overrides};
use crate::error::catch_panic;
use crate::executor::{Executor, LoadOptions, MAX_COUNT, RankSetup, Sizing};
use crate::group::{Cores, Group};
use crate::model::{BLOCK_SIZE, Sharding};
use crate::{Error, Result};

/// What vllm-ascend's recipes use.
const DEFAULT_DRAFT_TOKENS: usize = 3;

/// Configures an [`Engine`]. Made by [`Engine::builder`].
#[must_use]
pub struct EngineBuilder {
    model: PathBuf,
    pub(super) placement: Placement,
    overrides: Overrides,
    requires_tokenizer: bool,
    template_file: Option<PathBuf>,
    template_defaults: Map<String, Value>,
    prechecks: Vec<Request>,
    sizing: Sizing,
    /// As they were given. `sizing` and `overrides` hold what they come to.
    draft_tokens: Option<usize>,
    draft_method: Option<DraftMethod>,
    eager: bool,
    max_queue: usize,
    on_load_progress: Box<dyn FnMut(u64, u64) + Send>,
}

impl EngineBuilder {
    pub(super) fn new(model: PathBuf) -> Self {
        Self {
            model,
            placement: Placement::default(),
            overrides: Overrides::default(),
            requires_tokenizer: false,
            template_file: None,
            template_defaults: Map::new(),
            prechecks: Vec::new(),
            sizing: Sizing::default(),
            draft_tokens: None,
            draft_method: None,
            eager: false,
            max_queue: 4096,
            on_load_progress: Box::new(|_, _| {}),
        }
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
    pub fn rope_scaling(mut self, scaling: Value) -> Self {
        self.overrides.rope_scaling = Some(scaling);
        self
    }

    /// Quantises a float checkpoint while loading it: to int8 with a scale per row, or to int4 with one per 32 weights.
    /// The embedding, norms and routers stay in float, and an output head of its own becomes int8.
    /// [`Quantization`](checkpoint::Quantization) saves the same integers, so that later loads are quicker.
    pub fn quantize(mut self, int: IntType) -> Self {
        self.overrides.quantize = Some(int);
        self
    }

    /// Makes a missing or damaged tokenizer an error of [`build`](Self::build), before any weight is read. Otherwise
    /// only the requests that need one fail, and damage is logged as a warning.
    pub fn require_tokenizer(mut self, require: bool) -> Self {
        self.requires_tokenizer = require;
        self
    }

    /// Renders chats with this Jinja file, in place of the model's template.
    pub fn chat_template(mut self, file: impl Into<PathBuf>) -> Self {
        self.template_file = Some(file.into());
        self
    }

    /// Values for the chat template's variables, such as `enable_thinking`, where a request gives none.
    pub fn chat_template_defaults(mut self, variables: impl IntoIterator<Item = (String, Value)>) -> Self {
        self.template_defaults.extend(variables);
        self
    }

    /// Makes [`build`](Self::build) fail before any weight is read if this request is sure to be refused, for its
    /// prompt, its settings or the chat template. The request is not run. With a `max_tokens` of 0 the prompt may fill
    /// the context, as for [`Engine::score`].
    ///
    /// ```
    /// use ascend_llm::{Engine, Error};
    ///
    /// let built = Engine::builder("test-data/tiny-qwen3-moe").precheck("").build();
    /// assert!(matches!(built, Err(Error::EmptyPrompt)));
    /// ```
    pub fn precheck(mut self, request: impl Into<Request>) -> Self {
        self.prechecks.push(request.into());
        self
    }

    /// The size of the KV cache, in blocks of 128 tokens.
    ///
    /// The default is what [`memory_utilization`](Self::memory_utilization) allows, but no more than
    /// [`max_batch`](Self::max_batch) full contexts.
    pub fn kv_blocks(mut self, blocks: usize) -> Self {
        self.sizing.kv_blocks = Some(blocks);
        self
    }

    /// The share of the device memory that is free after loading the weights that activations and the KV cache may
    /// take, 0.9 by default. Lower it to leave room for other engines or programs. [`kv_blocks`](Self::kv_blocks)
    /// overrides it.
    pub fn memory_utilization(mut self, share: f64) -> Self {
        self.sizing.memory_utilization = share;
        self
    }

    /// In place of [`memory_utilization`](Self::memory_utilization): the share of the device's whole memory that weights,
    /// activations and the KV cache may take together, as vLLM counts it.
    pub fn total_memory_utilization(mut self, share: f64) -> Self {
        self.sizing.total_memory_utilization = Some(share);
        self
    }

    /// Whether a request reuses the whole cache blocks that earlier ones computed for the same first tokens. It is on
    /// by default. A model with linear attention reuses as much as it has a snapshot of its recurrent state for.
    pub fn prefix_cache(mut self, is_on: bool) -> Self {
        self.sizing.prefix_cache = is_on;
        self
    }

    /// Guesses up to this many tokens a step, and checks them in the same forward pass, which leaves the distribution
    /// unchanged. The guesses come from the [`draft_method`](Self::draft_method). The most is 64, and 0 is off. That is
    /// the default, unless a method is chosen: then it is 3. A model with linear attention guesses at most 7.
    pub fn speculate(mut self, tokens: usize) -> Self {
        self.draft_tokens = Some(tokens);
        self.with_drafts_settled()
    }

    /// Where [speculation](Self::speculate) gets its guesses, by default [`DraftMethod::Auto`]. Every rank of a launched
    /// job needs both settings.
    pub fn draft_method(mut self, method: DraftMethod) -> Self {
        self.draft_method = Some(method);
        self.with_drafts_settled()
    }

    /// [Speculates](Self::speculate) with the EAGLE3 head in this folder, or of this hub id.
    pub fn draft_model(self, head: impl Into<PathBuf>) -> Self {
        self.draft_method(DraftMethod::Eagle3(head.into()))
    }

    fn with_drafts_settled(mut self) -> Self {
        self.sizing.speculate = self.draft_tokens.unwrap_or(DEFAULT_DRAFT_TOKENS);
        let method = self.draft_method.clone().unwrap_or(DraftMethod::Auto);
        self.sizing.head_is_optional = method == DraftMethod::Auto;
        self.overrides.draft = (self.sizing.speculate > 0).then_some(method);
        self
    }

    /// With `true`, launches every operator of every step from the host. By default steps are captured into
    /// graphs and replayed, where the device can do that.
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

    /// The most requests that run at once; others wait their turn. The default is 256, and the limit 4,096.
    pub fn max_batch(mut self, requests: usize) -> Self {
        self.sizing.max_batch = requests;
        self
    }

    /// The most tokens in one step. Longer prompts are run in chunks, so a smaller value means shorter pauses for running
    /// requests and less memory for activations.
    ///
    /// The default is 2,048. On an NPU, a prompt that no other request is ahead of then runs in steps of its own of up to
    /// 8,192 or 4,096, if room for those takes at most a tenth of the cache.
    pub fn max_step_tokens(mut self, tokens: usize) -> Self {
        self.sizing = self.sizing.with_step_tokens(tokens);
        self
    }

    /// Calls `callback(done, total)`, in bytes, as the weights reach the device. With several ranks, they are rank 0's.
    pub fn on_load_progress(mut self, callback: impl FnMut(u64, u64) + Send + 'static) -> Self {
        self.on_load_progress = Box::new(callback);
        self
    }

    /// Finds or downloads the model, loads it and starts the engine's thread. It blocks until all that is done.
    ///
    /// # Errors
    /// If a setting is out of range, the device cannot be opened, the checkpoint is missing, damaged or unsupported, or the
    /// weights and cache do not fit the device's memory. With several ranks, if the model cannot be split so or any
    /// rank fails.
    pub fn build(self) -> Result<Engine> {
        let (engine, worker) = self.load(Stream::new)?;
        let cores = engine.cores().clone();
        engine.shared.worker.spawn(move || {
            let _pinned = cores.pin();
            worker.run();
        })?;
        Ok(engine)
    }

    /// An engine that does nothing until its worker is stepped. `first_stream` makes rank 0's stream.
    pub(crate) fn load(
        mut self,
        first_stream: impl FnOnce(&Device) -> acl::Result<Stream>,
    ) -> Result<(Engine, Worker)> {
        let on_failure = self.placement.on_failure.take();
        let (group, (setup, frontend)) = match &self.placement.launch {
            Some(launch) if launch.rank() > 0 => {
                return Err(Error::Join(format!("this process is rank {}, so it must call follow", launch.rank())));
            }
            // Joining comes first, so that the others hear of whatever goes wrong from here on.
            Some(launch) => {
                let group = Group::join(launch, on_failure)?;
                let prepared = catch_panic(|| self.with_frontend(self.setups(first_stream)?.remove(0)));
                let prepared = prepared.map_err(|error| group.fail(error))?;
                (group, prepared)
            }
            None if self.placement.is_dry() => {
                let prepared = self.with_frontend(self.setups(first_stream)?.remove(0))?;
                (Group::lead(vec![|group: &Arc<Group<_>>| group.stand_in(); self.ranks() - 1], on_failure)?, prepared)
            }
            None => {
                let mut setups = self.setups(first_stream)?;
                let prepared = self.with_frontend(setups.remove(0))?;
                let follower = |setup| move |group: &Arc<_>| Executor::load_and_follow(group, || Ok(setup));
                (Group::lead(setups.into_iter().map(follower).collect(), on_failure)?, prepared)
            }
        };
        let (device, ranks, cores) = (setup.stream.device().clone(), group.ranks(), setup.cores.clone());
        let (mut config, overrides) = (setup.checkpoint.config().clone(), setup.checkpoint.overrides().clone());
        let loaded = catch_panic(|| Executor::load(setup, &group, &mut *self.on_load_progress));
        let executor = loaded.map_err(|error| group.fail(error))?;
        config.draft = config.draft.filter(|_| executor.has_draft_head());

        let limits =
            Limits { vocab_size: config.vocab_size, max_context: config.max_context, kv_blocks: executor.blocks() };
        let pool = BlockPool::new(limits.kv_blocks, BLOCK_SIZE).with_prefix_cache(self.sizing.prefix_cache);
        let cache = CacheManager::new(pool).with_slots(executor.slots()).with_lookahead(executor.has_draft_head());
        let Sizing { max_batch, speculate, max_step_tokens: tokens, .. } = self.sizing;
        // The CPU device divides its memory as a card does. But large steps gain it nothing, and cannot be cut short.
        let max_step_tokens = if device.computes() && !device.is_card() { tokens } else { executor.max_step_tokens() };
        let queue = Queue::new(max_batch, self.max_queue);
        let scheduler =
            Scheduler::new(StepLimits { sequences: max_batch, tokens, lone_tokens: max_step_tokens }, cache);
        let (worker, handle) = Worker::new(scheduler, executor, Pace::new(speculate, self.placement.deterministic));
        let shared = Shared {
            worker: handle,
            cores,
            max_step_tokens,
            queue,
            speculate,
            device,
            ranks,
            config,
            overrides,
            frontend,
            limits,
        };
        Ok((Engine { shared: Arc::new(shared) }, worker))
    }

    /// In place of [`build`](Self::build) on every [launched](Self::launch) rank but 0: loads this rank's part of the
    /// model and runs rank 0's steps. It blocks until rank 0's engine is dropped.
    ///
    /// # Errors
    /// If this is not such a rank, it cannot join the job, or any rank fails.
    pub fn follow(mut self) -> Result<()> {
        let on_failure = self.placement.on_failure.take();
        let launch = self.placement.launch.as_ref().filter(|launch| launch.rank() > 0);
        let launch = launch.ok_or_else(|| Error::Join("only a launched rank above 0 can follow; call build".into()))?;
        Executor::load_and_follow(&Group::join(launch, on_failure)?, || Ok(self.setups(Stream::new)?.remove(0)))
    }

    /// What each rank of this process is to load.
    fn setups(&self, first_stream: impl FnOnce(&Device) -> acl::Result<Stream>) -> Result<Vec<RankSetup>> {
        self.check()?;
        let Placement { expert_parallel, leaves_threads_unpinned, .. } = self.placement;
        // The devices come first, so that their absence is not found out after a long download.
        let devices = self.placement.open()?;
        let checkpoint = Arc::new(if self.placement.is_dry() {
            Checkpoint::without_weights(&self.model, &self.overrides)?
        } else {
            Checkpoint::open_with(checkpoint::locate(&self.model)?, &self.overrides)?
        });
        Sharding::check(checkpoint.config(), self.ranks(), expert_parallel)?;

        let options = self.options();
        let mut streams = vec![first_stream(&devices[0])?];
        for device in &devices[1..] {
            streams.push(Stream::new(device)?);
        }
        let setup = |stream: Stream| {
            let cores = if leaves_threads_unpinned { Cores::default() } else { Cores::near(stream.device()) };
            RankSetup { stream, checkpoint: checkpoint.clone(), options, cores }
        };
        Ok(streams.into_iter().map(setup).collect())
    }

    fn with_frontend(&self, setup: RankSetup) -> Result<(RankSetup, Frontend)> {
        let mut frontend = Frontend::load(&setup.checkpoint, self.requires_tokenizer)?;
        if self.template_file.is_some() || !self.template_defaults.is_empty() {
            let (dir, file) = (setup.checkpoint.dir(), self.template_file.as_deref());
            frontend.text.set_chat_template(ChatTemplate::load(dir, file, &self.template_defaults)?);
        }
        for request in &self.prechecks {
            frontend.precheck(request, &setup.checkpoint, self.sizing.kv_blocks)?;
        }
        Ok((setup, frontend))
    }

    pub(crate) fn model(&self) -> (&Path, &Overrides) {
        (&self.model, &self.overrides)
    }

    pub(crate) fn options(&self) -> LoadOptions {
        let Placement { expert_parallel, deterministic, .. } = self.placement;
        LoadOptions { expert_parallel, deterministic, eager: self.eager, sizing: self.sizing }
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (name, count) in [("threads", self.placement.threads), ("max_model_len", self.overrides.max_context)] {
            if let Some(count) = count.filter(|count| !(1..=MAX_COUNT).contains(count)) {
                return Err(Error::BadSetting { name, value: count.to_string(), expected: "from 1 to 16777215" });
            }
        }
        self.sizing.check()?;
        self.placement.check()
    }
}

impl fmt::Debug for EngineBuilder {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("EngineBuilder").field("model", &self.model).finish_non_exhaustive()
    }
}
