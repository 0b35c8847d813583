//! Tells whether a model fits a set of cards and estimates its speed there, from its `config.json` alone.
//!
//! The engine's own layers and executor run at full size on the CPU device's dry run, which checks every call against
//! the card's contracts and counts every byte, but holds no data. A cost model prices those calls. No figure here is a
//! measurement of a card.
//!
//! ```
//! use ascend_llm::Engine;
//! use ascend_llm::plan::Plan;
//!
//! let engine = Engine::builder("test-data/tiny-qwen3-moe").tensor_parallel(2).max_batch(16);
//! let report = Plan::for_engine(&engine).batch(4).prompt_tokens(1000).new_tokens(200).run()?;
//! assert!(report.fits && report.estimate.unwrap().tpot_ms > 0.0);
//! # Ok::<(), ascend_llm::Error>(())
//! ```

mod cost;
mod estimate;
mod ranking;
mod rehearsal;
mod report;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use self::cost::{Measured, Pricing, Rates};
pub use self::estimate::{Estimate, Load, OperatorCost, PublishedRuns, Speculation};
pub use self::ranking::{Choice, Ranking};
use self::rehearsal::{Rehearsal, Workload};
pub use self::report::{Layout, Report, StepCounts};
use crate::acl::Device;
use crate::checkpoint::{self, Config, Overrides};
use crate::error::ensure;
use crate::executor::{MAX_COUNT, Sizing};
use crate::model::{BLOCK_SIZE, Sharding};
use crate::{EngineBuilder, Error, Result};

/// Attention takes no more sequences in one call.
const MAX_BATCH: usize = 4096;
const DEFAULT_CHIP: &str = "910B3";
/// As for a benchmark.
const DEFAULT_PROMPT_TOKENS: usize = 512;
const DEFAULT_NEW_TOKENS: usize = 128;

/// A model, the cards to put it on, and the load that it should carry.
#[derive(Clone, Debug)]
#[must_use]
pub struct Plan {
    model: PathBuf,
    overrides: Overrides,
    layout: Layout,
    sizing: Sizing,
    eager: bool,
    chip: Option<String>,
    timings: Option<PathBuf>,
    batch: usize,
    prompt_tokens: Option<usize>,
    new_tokens: Option<usize>,
}

/// The chip that is planned for.
struct Card {
    /// A dry run of it.
    options: acl_cpu::Options,
    chip: String,
    memory: usize,
    rates: Rates,
}

impl Plan {
    /// One request of the model's whole context on one Ascend 910B3, with the engine's default settings. `model` is a
    /// `config.json`, its folder or a hub id, of which no weights are downloaded.
    pub fn new(model: impl Into<PathBuf>) -> Self {
        Self::for_engine(&crate::Engine::builder(model))
    }

    /// Like [`new`](Self::new), with the model, ranks, sizes and other settings of the engine that `builder` would build.
    /// Its devices are not opened.
    pub fn for_engine(builder: &EngineBuilder) -> Self {
        let ((model, overrides), options) = (builder.model(), builder.options());
        Self {
            model: model.into(),
            overrides: overrides.clone(),
            layout: Layout { tensor_parallel: builder.ranks(), expert_parallel: options.expert_parallel },
            sizing: options.sizing,
            eager: options.eager,
            chip: None,
            timings: None,
            batch: 1,
            prompt_tokens: None,
            new_tokens: None,
        }
    }

    /// The number of cards.
    pub fn tensor_parallel(mut self, ranks: usize) -> Self {
        self.layout.tensor_parallel = ranks;
        self
    }

    /// Gives each card whole experts.
    pub fn expert_parallel(mut self, expert_parallel: bool) -> Self {
        self.layout.expert_parallel = expert_parallel;
        self
    }

    /// The chip, such as `910B4` or `Ascend910_9391`. The default is that of the [`timings`](Self::timings), or `910B3`.
    pub fn chip(self, chip: impl Into<String>) -> Self {
        Self { chip: Some(chip.into()), ..self }
    }

    /// Prices calls by the times in this report of `doctor --full`, in place of published ones.
    pub fn timings(self, file: impl Into<PathBuf>) -> Self {
        Self { timings: Some(file.into()), ..self }
    }

    /// How many requests must fit at once, each with a whole context. The engine's batch and steps are made that large.
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// Asks for an [`Estimate`] for prompts of this length, by default 512. A request then needs room only for its prompt
    /// and its [`new_tokens`](Self::new_tokens), unless a context is given too.
    pub fn prompt_tokens(self, tokens: usize) -> Self {
        Self { prompt_tokens: Some(tokens), ..self }
    }

    /// Likewise, for answers of this length, by default 128.
    pub fn new_tokens(self, tokens: usize) -> Self {
        Self { new_tokens: Some(tokens), ..self }
    }

    /// Changes to the config, among them the tokens per request, [`Overrides::max_context`].
    pub fn overrides(self, overrides: Overrides) -> Self {
        Self { overrides, ..self }
    }

    /// Rehearses loading, a full prefill chunk and decoding. Not fitting is an answer, not an error.
    ///
    /// # Errors
    /// If the config or the timings cannot be used, the chip is unknown, the model does not divide among the cards, the
    /// requests are longer than its context, or a call breaks one of the card's contracts.
    pub fn run(&self) -> Result<Report> {
        let (card, config) = (self.card()?, self.config()?);
        let workload = self.workload(&config, self.batch)?;
        let rehearse = |layout| Rehearsal::load(&card, &config, layout);

        let rehearsal = rehearse(self.layout)?;
        let memory = rehearsal.memory(workload);
        let eager = rehearsal.steps(workload, false)?;
        let replayed = rehearse(self.layout)?.steps(workload, !self.eager)?;

        let mut smallest_fit = None;
        if !memory.fits() {
            // Loading is slow, so layouts whose experts alone are too large are not tried. A split may have widened int4.
            let ranks = self.layout.tensor_parallel;
            let all_experts = eager.expert_bytes * ranks / if ranks > 1 { 4 } else { 1 };
            let layouts = layouts(&config, self.layout.expert_parallel);
            for layout in layouts.filter(|layout| all_experts / layout.tensor_parallel < card.memory) {
                if layout != self.layout && rehearse(layout)?.memory(workload).fits() {
                    smallest_fit = Some(layout);
                    break;
                }
            }
        }
        let traffic = report::bytes_read_per_step(&config, self.layout, workload, &memory, eager.expert_bytes);
        let mut report =
            Report::new(card.chip.clone(), self.layout, workload, &memory, smallest_fit, [eager, replayed], traffic);
        if self.has_load() {
            report.estimate = Some(self.estimate_on(rehearse(self.layout)?, self.load(&config)?, workload)?);
        }
        Ok(report)
    }

    /// The report's [`estimate`](Report::estimate) alone, which is quicker. It assumes that the requests fit.
    ///
    /// # Errors
    /// As [`run`](Self::run).
    pub fn estimate(&self) -> Result<Estimate> {
        let (card, config) = (self.card()?, self.config()?);
        let (workload, load) = (self.workload(&config, self.batch)?, self.load(&config)?);
        self.estimate_on(Rehearsal::load(&card, &config, self.layout)?, load, workload)
    }

    fn estimate_on(&self, rehearsal: Rehearsal, load: Load, workload: Workload) -> Result<Estimate> {
        let pricing = Pricing::new(&rehearsal.card.rates, rehearsal.config(), rehearsal.ranks);
        // Only a prompt with no request ahead of it gets the larger steps.
        let step_tokens =
            if load.batch == 1 { rehearsal.memory(workload).step_tokens } else { workload.sizing.max_step_tokens };
        let mut stage = rehearsal.stage(Workload { context: load.context(), ..workload }, !self.eager)?;
        Estimate::rehearse(&mut stage, &pricing, load, step_tokens)
    }

    fn card(&self) -> Result<Card> {
        let measured = self.timings.as_deref().map(Measured::read).transpose()?;
        let chip = self.chip.as_deref().or(measured.as_ref().and_then(Measured::chip)).unwrap_or(DEFAULT_CHIP);
        let options = acl_cpu::Options::default().dry_run(true).chip(chip);
        let options = options.map_err(|error| Error::InvalidInput(error.to_string()))?;
        let device = Device::on_cpu(&acl_cpu::Instance::new(options.clone()))?;
        let (chip, memory) = (device.chip().to_owned(), device.memory()?.total);
        let mut rates = Rates::published(&chip, memory);
        if let Some(measured) = measured {
            rates = measured.apply(rates);
        }
        Ok(Card { options, chip, memory, rates })
    }

    fn config(&self) -> Result<Config> {
        Ok(Config::read(&checkpoint::locate_config(&self.model)?, &self.overrides)?)
    }

    fn has_load(&self) -> bool {
        self.prompt_tokens.or(self.new_tokens).is_some()
    }

    /// A length that is not given is cut to fit a short context.
    fn load(&self, config: &Config) -> Result<Load> {
        let limit = config.max_context;
        let room = |taken: usize| limit.saturating_sub(taken).max(1);
        let new_tokens =
            self.new_tokens.unwrap_or_else(|| DEFAULT_NEW_TOKENS.min(room(self.prompt_tokens.unwrap_or(limit / 2))));
        let prompt_tokens = self.prompt_tokens.unwrap_or_else(|| DEFAULT_PROMPT_TOKENS.min(room(new_tokens)));
        for (name, count) in [("prompt_tokens", prompt_tokens), ("new_tokens", new_tokens)] {
            if count == 0 {
                return Err(Error::BadSetting { name, value: count.to_string(), expected: "1 or more" });
            }
        }
        let load = Load { batch: self.batch, prompt_tokens, new_tokens };
        ensure!(
            load.context() <= limit,
            "{prompt_tokens} prompt tokens and {new_tokens} new ones are more than the context of {limit}; ask for fewer"
        );
        Ok(load)
    }

    /// What one engine must have room for, with `batch` requests.
    fn workload(&self, config: &Config, batch: usize) -> Result<Workload> {
        if !(1..=MAX_BATCH).contains(&batch) {
            return Err(Error::BadSetting { name: "batch", value: batch.to_string(), expected: "from 1 to 4096" });
        }
        self.sizing.check()?;
        let [max_batch, max_step_tokens] = [self.sizing.max_batch, self.sizing.max_step_tokens].map(|n| n.max(batch));
        let sizing = Sizing { max_batch, max_step_tokens, ..self.sizing };
        let is_by_load = self.has_load() && self.overrides.max_context.is_none();
        let context = if is_by_load { self.load(config)?.context() } else { config.max_context };
        let workload = Workload { batch, context, sizing };
        ensure!(
            workload.blocks() < MAX_COUNT,
            "{batch} requests of {context} tokens are more than a cache's {} slots; lower the batch or the context",
            MAX_COUNT * BLOCK_SIZE
        );
        Ok(workload)
    }
}

/// Every layout that the model allows, fewest cards first, and of two the one that is `expert_parallel` or not, as asked.
fn layouts(config: &Config, expert_parallel: bool) -> impl Iterator<Item = Layout> {
    let choices = [expert_parallel, !expert_parallel];
    (1..=config.num_heads)
        .flat_map(move |ranks| choices.map(|expert_parallel| Layout { tensor_parallel: ranks, expert_parallel }))
        .filter(|layout| Sharding::check(config, layout.tensor_parallel, layout.expert_parallel).is_ok())
}
