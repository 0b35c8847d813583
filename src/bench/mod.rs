//! Measures an engine's speed, and what a decode step costs the host.
//!
//! ```
//! use ascend_llm::Engine;
//! use ascend_llm::bench::Bench;
//!
//! let report = Bench::new().prompt_tokens(16).new_tokens(4).run(Engine::builder("test-data/tiny-qwen3-moe"))?;
//! assert_eq!(report.per_decode_step.unwrap().synchronizations, 1.0);
//! # Ok::<(), ascend_llm::Error>(())
//! ```

mod profile;
mod report;
mod round;

use std::sync::Arc;
use std::time::Instant;

pub use self::profile::{OperatorTime, Phase, Profile};
pub use self::report::{Report, StepCost};
use self::round::Round;
use crate::acl::{Device, Stream, Timeline};
use crate::engine::Settings;
use crate::executor::{MAX_COUNT, sequence_bucket};
use crate::model::BLOCK_SIZE;
use crate::{EngineBuilder, Error, Request, Result};

/// Enough to capture a graph and replay it, and for the pools to settle.
const WARM_UP_TOKENS: usize = 4;
/// Drafts come in several lengths, each with a graph of its own.
const SPECULATIVE_WARM_UP_TOKENS: usize = 32;
/// More would only make the trace large.
const PROFILED_TOKENS: usize = 33;

/// A batch of requests with random prompts, all submitted at once.
#[derive(Clone, Debug)]
#[must_use]
pub struct Bench {
    prompt_tokens: usize,
    new_tokens: usize,
    batch: usize,
    settings: Settings,
    profile: bool,
    dry_run: bool,
}

impl Default for Bench {
    fn default() -> Self {
        let greedy =
            Request::ids([]).temperature(0.0).repetition_penalty(1.0).presence_penalty(0.0).frequency_penalty(0.0);
        Self {
            prompt_tokens: 512,
            new_tokens: 128,
            batch: 1,
            settings: greedy.settings,
            profile: false,
            dry_run: false,
        }
    }
}

impl Bench {
    /// One greedy request with 512 tokens of prompt and 128 of output.
    pub fn new() -> Self {
        Self::default()
    }

    /// The length of each prompt.
    pub fn prompt_tokens(self, prompt_tokens: usize) -> Self {
        Self { prompt_tokens, ..self }
    }

    /// The tokens that each request generates. The first comes out of the prefill, so 1 measures prefill alone.
    pub fn new_tokens(self, new_tokens: usize) -> Self {
        Self { new_tokens, ..self }
    }

    /// How many requests run together.
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// Gives every request the settings of `request`, whose prompt and `max_tokens` are not used. Those that it leaves alone
    /// come from the model's `generation_config.json`. If a stop or a schema ends a request early, timing ends there.
    pub fn sampling(self, request: Request) -> Self {
        Self { settings: request.settings, ..self }
    }

    /// Adds a further run that times each operator. The engine is then eager throughout, as a graph hides its operators.
    pub fn profile(self, profile: bool) -> Self {
        Self { profile, ..self }
    }

    /// Runs rank 0 from the model's config alone, on a device that computes nothing, in place of the builder's. That gives
    /// the counts and [our host time](StepCost::engine_microseconds) for a model of any size, and no speed.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Builds an engine, warms it up, measures it and drops it.
    ///
    /// The builder's batch and cache sizes are replaced by what the requests need, a step is allowed at least two tokens
    /// per request, and the prefix cache is turned off.
    ///
    /// # Errors
    /// If a count is 0, the requests do not fit the model's context or the device, or the engine fails.
    pub fn run(&self, builder: EngineBuilder) -> Result<Report> {
        let Self { prompt_tokens, new_tokens, batch, .. } = *self;
        for (name, count) in [("prompt_tokens", prompt_tokens), ("new_tokens", new_tokens), ("batch", batch)] {
            if !(1..=MAX_COUNT).contains(&count) {
                return Err(Error::BadSetting { name, value: count.to_string(), expected: "from 1 to 16777215" });
            }
        }
        let builder = if self.dry_run { builder.dry_run() } else { builder };
        builder.check()?;
        let drafts = builder.options().sizing.speculate;
        let (given, needed) = (builder.options().sizing.max_step_tokens, ((2 + drafts) * batch).min(MAX_COUNT));
        let builder = if needed > given { builder.max_step_tokens(needed) } else { builder };
        let round = |prompt_tokens, new_tokens| Round::new(self, prompt_tokens, new_tokens, given.max(needed), drafts);
        let timed = round(prompt_tokens, new_tokens);

        let start = Instant::now();
        let timeline = self.profile.then(Arc::<Timeline>::default);
        let first_stream = |device: &Device| {
            // A handle of its own: nobody else's calls are counted, and nobody else's are emptied below.
            let device = device.reopen()?;
            match &timeline {
                Some(timeline) => Stream::with_hook(&device, timeline.clone()),
                None => Stream::new(&device),
            }
        };
        // Without a block for each row that pads the batch to its graph, the steps would be eager.
        let padding = sequence_bucket(batch) - batch;
        let blocks = (batch * timed.longest().div_ceil(BLOCK_SIZE) + padding).min(MAX_COUNT);
        let builder = builder.max_batch(batch).kv_blocks(blocks);
        // This thread takes the place of the engine's own, so that it sees every step.
        let (engine, mut worker) = builder.prefix_cache(false).load(first_stream)?;
        let (load, device) = (start.elapsed(), engine.device().clone());

        let _pinned = engine.cores().pin();

        let warm_up_prompt = prompt_tokens.min(engine.max_step_tokens().div_ceil(batch));
        let warm_up_tokens = if drafts == 0 { WARM_UP_TOKENS } else { SPECULATIVE_WARM_UP_TOKENS };
        let warm_up = round(warm_up_prompt, new_tokens.min(warm_up_tokens));
        timed.check_fit(engine.config().max_context)?;
        warm_up.run(&engine, &mut worker, 0, None)?;
        let measured = timed.run(&engine, &mut worker, 1, None)?;
        let profile = timeline.map(|timeline| {
            let profiled = round(prompt_tokens, new_tokens.min(PROFILED_TOKENS));
            timeline.switch(true);
            let steps = profiled.run(&engine, &mut worker, 1, Some(&timeline));
            timeline.switch(false);
            steps.map(|run| Profile::new(run.steps))
        });
        let profile = profile.transpose()?;
        // The engine's last step has been waited for, so the device is idle. Other ranks would wait for emptied calls,
        // and the zeros that they return would change the drafts, or break a schema.
        let noop =
            (new_tokens > 1 && (engine.ranks() == 1 || self.dry_run) && drafts == 0 && !self.settings.has_schema())
                .then(|| device.with_noop_calls(|| timed.run(&engine, &mut worker, 1, None)))
                .transpose()?;
        Ok(Report::new(self, &device, load, &measured, &noop.unwrap_or_default().steps, profile))
    }
}
