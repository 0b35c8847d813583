//! From the prices of a decode step and of a step with prompts to the times that a client would see.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::cost::{Pricing, is_attention};
use super::rehearsal::{Chunk, Stage};
use crate::Result;
use crate::acl::Task;

/// The only two constants that are fitted to whole runs, in microseconds a step. Published runs take this much more than
/// their kernels for each further card of a host, up to 8, and for each sequence. Nobody has shown why, or that this
/// engine is spared it.
const FOR_EACH_RANK: f64 = 400.0;
const FOR_EACH_SEQUENCE: f64 = 40.0;

/// `tests/suite/estimate.rs` holds these two to its runs.
const FITTED: PublishedRuns = PublishedRuns { count: 13, mean_error: 0.11, worst_error: 0.23 };
const HELD_OUT: PublishedRuns = PublishedRuns { count: 5, mean_error: 0.07, worst_error: 0.14 };

/// The requests that an estimate is for. They arrive together, and each client sends another when its answer ends.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Load {
    /// Requests at once.
    pub batch: usize,
    /// The length of each prompt.
    pub prompt_tokens: usize,
    /// The tokens generated for each.
    pub new_tokens: usize,
}

/// How far the cost model is from other engines' published runs, as shares of theirs.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct PublishedRuns {
    /// How many runs.
    pub count: usize,
    /// The mean size of the error.
    pub mean_error: f64,
    /// The largest.
    pub worst_error: f64,
}

/// The calls of one operator in a step.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OperatorCost {
    /// CANN's name.
    pub operator: String,
    /// How many there are.
    pub calls: usize,
    /// Their estimated time together.
    pub microseconds: f64,
}

/// What it costs to check drafts. How many of them are right cannot be told from a config.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Speculation {
    /// The guesses for each request.
    pub drafts: usize,
    /// A step that checks them, with the passes of the draft head if there is one.
    pub round_ms: f64,
    /// The tokens that a round must yield for each request to be as fast as decoding without drafts.
    pub break_even_tokens: f64,
}

/// How fast a model would be, by a cost model. It is no measurement.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The mean time to a request's first token, with its wait for the prompts before it.
    pub ttft_ms: f64,
    /// The mean time between its later tokens, with the other requests' prompts that run meanwhile.
    pub tpot_ms: f64,
    /// Generated tokens, over all requests.
    pub tokens_per_second: f64,
    /// What those are for.
    #[serde(flatten)]
    pub load: Load,
    /// A greedy step in which every request decodes, half-way through its answer.
    pub decode_step_ms: f64,
    /// That step's time on the device, the slowest operator first.
    pub decode_step: Vec<OperatorCost>,
    /// If the engine speculates. The other figures are without drafts.
    pub speculation: Option<Speculation>,
    /// That this is an estimate, what it was made from and its errors, in words.
    pub label: String,
    /// The error of the time per token, on the runs that two of the model's constants are fitted to.
    pub published_runs: PublishedRuns,
    /// The error of the tokens per second, on runs that nothing is fitted to.
    pub held_out_runs: PublishedRuns,
}

impl PublishedRuns {
    fn in_words(self) -> String {
        let [mean, worst] = [self.mean_error, self.worst_error].map(|error| 100.0 * error);
        format!("off by {mean:.0}% on average and by up to {worst:.0}% on {} published runs", self.count)
    }
}

impl Load {
    pub(super) fn context(self) -> usize {
        self.prompt_tokens.saturating_add(self.new_tokens)
    }
}

impl Estimate {
    /// The prompts run first, in steps of up to `step_tokens`, and the requests that are past theirs decode in those steps
    /// too. One such step, from the middle, stands for all.
    pub(super) fn rehearse(stage: &mut Stage, pricing: &Pricing, load: Load, step_tokens: usize) -> Result<Self> {
        let Load { batch, prompt_tokens, new_tokens } = load;
        let decoding = Chunk { tokens: 1, past: prompt_tokens + (new_tokens - 1) / 2, drafts: 0 };
        let (decode, decode_step) = price(stage, pricing, &vec![decoding; batch])?;

        let fit_together = batch.saturating_mul(prompt_tokens) <= step_tokens;
        let room = if fit_together { step_tokens } else { step_tokens - (batch - 1) / 2 };
        let (prompts, chunks) = ((room / prompt_tokens).clamp(1, batch), prompt_tokens.div_ceil(room));
        let tokens = prompt_tokens.div_ceil(chunks);
        let mut step = vec![decoding; (batch - prompts) / 2];
        step.extend(vec![Chunk { tokens, past: (prompt_tokens - tokens) / 2, drafts: 0 }; prompts]);
        let (mixed, _) = price(stage, pricing, &step)?;

        // Drafts get what is left of a step, and stay within the request.
        let drafts = stage.drafts.min(step_tokens / batch - 1).min(load.context() - 2);
        let mut speculation = None;
        if drafts > 0 {
            let past = decoding.past.min(load.context() - 1 - drafts);
            let (round, _) = price(stage, pricing, &vec![Chunk { tokens: 1, past, drafts }; batch])?;
            speculation = Some(Speculation { drafts, round_ms: round / 1e3, break_even_tokens: round / decode });
        }

        // Requests get their first tokens in groups, and then take part in the steps of the groups after theirs.
        let (groups, chunks, later_tokens) = (batch as f64 / prompts as f64, chunks as f64, (new_tokens - 1) as f64);
        let beside_prompts = (chunks * (groups - 1.0) / 2.0).min(later_tokens);
        let pure_decoding = (later_tokens - beside_prompts) * decode;
        let tpot = if new_tokens == 1 { decode } else { (beside_prompts * mixed + pure_decoding) / later_tokens };
        Ok(Self {
            ttft_ms: chunks * (groups + 1.0) / 2.0 * mixed / 1e3,
            tpot_ms: tpot / 1e3,
            tokens_per_second: 1e6 * (batch * new_tokens) as f64 / (chunks * groups * mixed + pure_decoding),
            load,
            decode_step_ms: decode / 1e3,
            decode_step,
            speculation,
            label: format!(
                "This is an estimate from {}, and no measurement. With published times, the time per token is {} \
                 of other engines that the model is fitted to. The throughput is {} that it is not fitted to.",
                pricing.rates.source,
                FITTED.in_words(),
                HELD_OUT.in_words()
            ),
            published_runs: FITTED,
            held_out_runs: HELD_OUT,
        })
    }
}

/// A step's time, and the device's part of it by operator. The host launches while the device runs, so the slower counts.
fn price(stage: &mut Stage, pricing: &Pricing, chunks: &[Chunk]) -> Result<(f64, Vec<OperatorCost>)> {
    let (tasks, counters) = stage.taped(chunks)?;
    let (mut operators, mut updates) = (BTreeMap::new(), 0);
    for task in &tasks {
        let name = match task {
            Task::Operator(kernel) => {
                updates += u64::from(counters.graph_replays > 0 && is_attention(kernel));
                kernel.name.as_str()
            }
            Task::Collective { sent, received, .. } if sent == received => "HcclAllReduce",
            Task::Collective { .. } => "HcclAllGather",
        };
        let (calls, microseconds) = operators.entry(name).or_insert((0, 0.0));
        (*calls, *microseconds) = (*calls + 1, *microseconds + pricing.task(task));
    }
    let cost = |(name, (calls, microseconds)): (&str, _)| OperatorCost { operator: name.into(), calls, microseconds };
    let mut operators: Vec<_> = operators.into_iter().map(cost).collect();
    operators.sort_by(|a, b| b.microseconds.total_cmp(&a.microseconds));

    let device: f64 = operators.iter().map(|cost| cost.microseconds).sum();
    let launches = counters.operator_calls.saturating_sub(updates);
    let host = updates as f64 * pricing.rates.update + launches as f64 * pricing.rates.launch;
    let unexplained = FOR_EACH_RANK * (pricing.ranks.min(8) - 1) as f64 + FOR_EACH_SEQUENCE * chunks.len() as f64;
    Ok((device.max(host) + unexplained, operators))
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at once, each of {} prompt and {} new tokens", self.batch, self.prompt_tokens, self.new_tokens)
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 5;
        writeln!(f, "Estimated speed for {}", self.load)?;
        writeln!(f, "  {:<44}{:>10.1} ms", "time to the first token", self.ttft_ms)?;
        writeln!(f, "  {:<44}{:>10.1} ms", "time per later token", self.tpot_ms)?;
        writeln!(f, "  {:<44}{:>10.0} tokens/s", "throughput", self.tokens_per_second)?;
        writeln!(f, "  {:<44}{:>10.1} ms", "a decode step", self.decode_step_ms)?;
        for OperatorCost { operator, calls, microseconds } in self.decode_step.iter().take(SHOWN) {
            writeln!(f, "    {operator:<42}{:>10.1} ms in {calls} calls", microseconds / 1e3)?;
        }
        if let Some(Speculation { drafts, round_ms, break_even_tokens }) = self.speculation {
            let round = format!("a round with {drafts} drafts");
            writeln!(f, "  {round:<44}{round_ms:>10.1} ms, which pays from {break_even_tokens:.2} tokens a round")?;
        }
        writeln!(f, "{}", self.label)
    }
}
