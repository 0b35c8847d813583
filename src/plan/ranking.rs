//! Every way to use a number of cards, fastest first.

use std::fmt;

use rayon::prelude::*;
use serde::Serialize;

use super::estimate::{Estimate, Load};
use super::rehearsal::Rehearsal;
use super::report::Layout;
use super::{Plan, layouts};
use crate::checkpoint::IntType;
use crate::{Error, Result};

/// One way to use the cards.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Choice {
    /// Of each replica.
    #[serde(flatten)]
    pub layout: Layout,
    /// Copies of the model, which share the requests evenly.
    pub replicas: usize,
    /// What a float checkpoint is quantised to while loading.
    #[serde(serialize_with = "int_name")]
    pub quantize: Option<IntType>,
    /// The blocks of 128 tokens in each replica's cache.
    pub kv_blocks: usize,
    /// For all replicas together.
    pub estimate: Estimate,
}

/// The result of [`Plan::rank`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Ranking {
    /// The chip's full name.
    pub chip: String,
    /// How many there are.
    pub cards: usize,
    /// How many of them one host has.
    pub cards_per_host: usize,
    /// What the estimates are for.
    #[serde(flatten)]
    pub load: Load,
    /// The tokens that each request must have room for.
    pub context: usize,
    /// Those that fit, with the most estimated tokens per second first.
    pub choices: Vec<Choice>,
}

impl Plan {
    /// Ranks every layout on up to `cards` cards, with as many replicas as those hold, in place of the plan's own. A
    /// float checkpoint is also tried in int8 and int4, unless the plan already quantises it. The [`batch`](Self::batch)
    /// is that of all replicas together.
    ///
    /// # Errors
    /// As [`run`](Self::run), and if `cards` is not from 1 to 1024.
    pub fn rank(&self, cards: usize) -> Result<Ranking> {
        if !(1..=1024).contains(&cards) {
            return Err(Error::BadSetting { name: "cards", value: cards.to_string(), expected: "from 1 to 1024" });
        }
        let (card, config) = (self.card()?, self.config()?);
        let (whole, load) = (self.workload(&config, self.batch)?, self.load(&config)?);
        let mut configs = vec![(self.overrides.quantize, config.clone())];
        if config.quantization.is_none() {
            for int in [IntType::Int8, IntType::Int4] {
                let quantised = self.clone().overrides(self.overrides.clone().quantize(int));
                configs.push((Some(int), quantised.config()?));
            }
        }
        let is_distinct = |layout: &Layout| layout.tensor_parallel > 1 || !layout.expert_parallel;
        let layouts = layouts(&config, false).filter(|layout| layout.tensor_parallel <= cards).filter(is_distinct);
        let candidates: Vec<_> =
            layouts.flat_map(|layout| configs.iter().map(move |config| (layout, config))).collect();

        let choices = candidates.into_par_iter().map(|(layout, (quantize, config))| {
            let replicas = cards / layout.tensor_parallel;
            let workload = self.workload(config, self.batch.div_ceil(replicas))?;
            let rehearsal = match Rehearsal::load(&card, config, layout) {
                // Integer operators take fewer shapes, and nobody asked for these.
                Err(Error::Unsupported(_)) if *quantize != self.overrides.quantize => return Ok(None),
                rehearsal => rehearsal?,
            };
            let memory = rehearsal.memory(workload);
            let Some(kv_blocks) = memory.engine_blocks.filter(|_| memory.fits()) else { return Ok(None) };
            let one = self.estimate_on(rehearsal, Load { batch: workload.batch, ..load }, workload)?;
            let tokens_per_second = one.tokens_per_second * self.batch as f64 / workload.batch as f64;
            let estimate = Estimate { tokens_per_second, load, ..one };
            Ok(Some(Choice { layout, replicas, quantize: *quantize, kv_blocks, estimate }))
        });
        let mut choices: Vec<_> = choices.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        // Of equals, the one with more bits stays ahead.
        choices.sort_by(|a, b| b.estimate.tokens_per_second.total_cmp(&a.estimate.tokens_per_second));
        let (chip, cards_per_host) = (card.chip, card.rates.cards_per_host);
        Ok(Ranking { chip, cards, cards_per_host, load, context: whole.context, choices })
    }
}

fn int_name<S: serde::Serializer>(int: &Option<IntType>, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    int.map(|int| format!("int{}", int.bits())).serialize(serializer)
}

/// As the flags of `ascend-llm serve`.
impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.layout)?;
        if self.replicas > 1 {
            write!(f, " --data-parallel-size {}", self.replicas)?;
        }
        self.quantize.map_or(Ok(()), |int| write!(f, " --quantize int{}", int.bits()))
    }
}

impl fmt::Display for Ranking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { chip, cards, load, context, .. } = self;
        let Some(best) = self.choices.first() else {
            let batch = load.batch;
            return writeln!(
                f,
                "{cards} x {chip}: nothing fits {batch} x {context} tokens; lower --context or --batch"
            );
        };
        writeln!(f, "{cards} x {chip}: estimated speed for {load}, with room for {context} tokens each\n")?;
        writeln!(f, "{:>10}{:>16}{:>14}{:>14}  flags", "tokens/s", "first token, ms", "later, ms", "cache, tokens")?;
        for choice in &self.choices {
            let Estimate { tokens_per_second, ttft_ms, tpot_ms, .. } = choice.estimate;
            let cache = choice.kv_blocks * crate::model::BLOCK_SIZE;
            writeln!(f, "{tokens_per_second:>10.0}{ttft_ms:>16.0}{tpot_ms:>14.1}{cache:>14}  {choice}")?;
        }
        writeln!(f, "\n{}", best.estimate.label)?;
        if self.choices.iter().any(|choice| choice.quantize.is_some()) {
            writeln!(
                f,
                "--quantize costs some accuracy, and no published time covers its operators: they may be slower."
            )?;
        }
        Ok(())
    }
}
