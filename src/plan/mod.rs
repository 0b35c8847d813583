//! Tells whether a model fits a set of cards, from its `config.json` alone.
//!
//! The engine's own layers and executor run at full size on the CPU device's dry run, which checks every call against
//! the card's contracts and counts every byte, but holds no data. No figure here is a measurement of a card.
//!
//! ```
//! use ascend_llm::plan::Plan;
//!
//! let report = Plan::new("test-data/tiny-qwen3-moe").tensor_parallel(2).run()?;
//! assert!(report.fits);
//! # Ok::<(), ascend_llm::Error>(())
//! ```

mod rehearsal;
mod report;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use self::rehearsal::{Rehearsal, Workload};
pub use self::report::{Layout, Report, StepCounts};
use crate::acl::Device;
use crate::checkpoint::{Config, Overrides};
use crate::error::ensure;
use crate::executor::{MAX_COUNT, Sizing};
use crate::model::{BLOCK_SIZE, Sharding};
use crate::{Error, Result};

/// Attention takes no more sequences in one call.
const MAX_BATCH: usize = 4096;

/// A model, the cards to put it on, and the load that it should carry.
#[derive(Clone, Debug)]
#[must_use]
pub struct Plan {
    model: PathBuf,
    overrides: Overrides,
    layout: Layout,
    chip: String,
    batch: usize,
    sizing: Sizing,
}

impl Plan {
    /// One request of the model's whole context on one Ascend 910B3. `model` is a `config.json` or its folder.
    pub fn new(model: impl Into<PathBuf>) -> Self {
        let layout = Layout { tensor_parallel: 1, expert_parallel: false };
        Self {
            model: model.into(),
            overrides: Overrides::default(),
            layout,
            chip: "910B3".into(),
            batch: 1,
            sizing: Sizing::default(),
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

    /// The chip, such as `910B4` or `Ascend910_9391`.
    pub fn chip(self, chip: impl Into<String>) -> Self {
        Self { chip: chip.into(), ..self }
    }

    /// How many requests must fit at once, each with a whole context.
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// As the [engine's](crate::EngineBuilder::max_batch), and at least the [`batch`](Self::batch).
    pub fn max_batch(mut self, requests: usize) -> Self {
        self.sizing.max_batch = requests;
        self
    }

    /// As the [engine's](crate::EngineBuilder::max_step_tokens), and at least the [`batch`](Self::batch).
    pub fn max_step_tokens(mut self, tokens: usize) -> Self {
        self.sizing.max_step_tokens = tokens;
        self
    }

    /// As the [engine's](crate::EngineBuilder::memory_utilization).
    pub fn memory_utilization(mut self, share: f64) -> Self {
        self.sizing.memory_utilization = share;
        self
    }

    /// Changes to the config, among them the tokens per request, [`Overrides::max_context`].
    pub fn overrides(self, overrides: Overrides) -> Self {
        Self { overrides, ..self }
    }

    /// Rehearses loading, a full prefill chunk and decoding. Not fitting is an answer, not an error.
    ///
    /// # Errors
    /// If the config cannot be used, the chip is unknown, the model does not divide among the cards, or a call breaks
    /// one of the card's contracts.
    pub fn run(&self) -> Result<Report> {
        if !(1..=MAX_BATCH).contains(&self.batch) {
            return Err(Error::BadSetting { name: "batch", value: self.batch.to_string(), expected: "from 1 to 4096" });
        }
        self.sizing.check()?;
        let [max_batch, max_step_tokens] =
            [self.sizing.max_batch, self.sizing.max_step_tokens].map(|n| n.max(self.batch));
        let sizing = Sizing { max_batch, max_step_tokens, ..self.sizing };
        let path = if self.model.is_dir() { self.model.join("config.json") } else { self.model.clone() };
        let config = Config::read(&path, &self.overrides)?;
        Sharding::check(&config, self.layout.tensor_parallel, self.layout.expert_parallel)?;
        let workload = Workload { batch: self.batch, context: config.max_context, sizing };
        ensure!(
            workload.blocks() < MAX_COUNT,
            "{} requests of {} tokens are more than a cache's {} slots; lower the batch or the context",
            self.batch,
            config.max_context,
            MAX_COUNT * BLOCK_SIZE
        );

        let options = acl_cpu::Options::default().dry_run(true).chip(&self.chip);
        let options = options.map_err(|error| Error::InvalidInput(error.to_string()))?;
        let card = Device::on_cpu(&acl_cpu::Instance::new(options.clone()))?;
        let (chip, card_bytes) = (card.chip().to_owned(), card.memory()?.total);
        let rehearse = |config: &Config, layout| Rehearsal::load(options.clone(), config, layout);

        let rehearsal = rehearse(&config, self.layout)?;
        let memory = rehearsal.memory(card_bytes, workload);
        let mut smallest_fit = None;
        if !memory.fits() {
            for layout in self.layouts(&config) {
                if rehearse(&config, layout)?.memory(card_bytes, workload).fits() {
                    smallest_fit = Some(layout);
                    break;
                }
            }
        }
        // What twice the experts would add is what the experts take, however they are stored.
        let mut doubled = config.clone();
        if let Some(moe) = &mut doubled.moe {
            moe.num_experts *= 2;
        }
        let expert_bytes = rehearse(&doubled, self.layout)?.memory(card_bytes, workload).weights - memory.weights;

        let eager = rehearsal.steps(workload, false)?;
        let replayed = rehearse(&config, self.layout)?.steps(workload, true)?;
        let traffic = report::bytes_read_per_step(&config, self.layout, workload, &memory, expert_bytes);
        Ok(Report::new(chip, self.layout, workload, &memory, smallest_fit, [eager, replayed], traffic))
    }

    /// Every layout that the model allows, fewest cards first, and of two the one that was asked for.
    fn layouts(&self, config: &Config) -> impl Iterator<Item = Layout> {
        let choices = [self.layout.expert_parallel, !self.layout.expert_parallel];
        (1..=config.num_heads)
            .flat_map(move |ranks| choices.map(|expert_parallel| Layout { tensor_parallel: ranks, expert_parallel }))
            .filter(|layout| Sharding::check(config, layout.tensor_parallel, layout.expert_parallel).is_ok())
    }
}
