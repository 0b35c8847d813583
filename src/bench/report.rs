//! What a benchmark found.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::Bench;
use super::profile::Profile;
use super::round::{Run, StepRecord};
use crate::acl::{Counters, Device};

/// The result of [`Bench::run`]. It displays as a table, and serialises as `ascend-llm bench --json` prints it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The device, as it displays itself.
    pub device: String,
    /// Whether it computed nothing. The speeds are then not numbers, which JSON writes as `null`.
    pub dry_run: bool,
    /// The length of each prompt.
    pub prompt_tokens: usize,
    /// The tokens generated for each request.
    pub new_tokens: usize,
    /// How many requests ran together.
    pub batch: usize,
    /// The time to open the device and build the engine.
    pub load_seconds: f64,
    /// All prompts' tokens, over the time until every request had its first token.
    pub prefill_tokens_per_second: f64,
    /// Summed over the batch. `None` if there was no step in which every request decoded.
    pub decode_tokens_per_second: Option<f64>,
    /// The drafted tokens that were right, in the decode steps. Each is one more token from its step.
    pub accepted_tokens: u64,
    /// `None` in the same case.
    pub per_decode_step: Option<StepCost>,
    /// If one was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
}

/// What a decode step costs the host. Counts are means, as [`Counters`] defines them, and times are medians.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct StepCost {
    /// Operator calls. With a graph, these are the attention updates and the calls after the last layer.
    pub operator_calls: f64,
    /// Kernels that the device runs, with those inside a graph and the copies that CANN adds for strided tensors.
    pub kernels: f64,
    /// Bytes copied to the host, for the whole batch.
    pub download_bytes: f64,
    /// The share of steps that were launched before the tokens of the step before had reached the host.
    pub launched_ahead: f64,
    /// Launches of a captured graph.
    pub graph_replays: f64,
    /// Waits for the device.
    pub synchronizations: f64,
    /// Allocations that reached the driver.
    pub device_allocations: f64,
    /// The time that the host spends on a step, less its waits for the device.
    pub host_microseconds: f64,
    /// Our side of the ABI alone: the time of the same steps when CANN's functions return at once. It is not
    /// measured with drafts or a schema, nor with several ranks outside a dry run.
    pub engine_microseconds: Option<f64>,
}

impl Report {
    pub(super) fn new(
        bench: &Bench,
        device: &Device,
        load: Duration,
        Run { steps, accepted_tokens }: &Run,
        noop_steps: &[StepRecord],
        profile: Option<Profile>,
    ) -> Self {
        let Bench { prompt_tokens, new_tokens, batch, dry_run, .. } = *bench;
        let ((prefill, decode), (_, noop_decode)) = (split(steps), split(noop_steps));
        let decoded = (batch * decode.len()) as u64 + accepted_tokens;
        let seconds = |steps: &[StepRecord]| steps.iter().map(|step| step.duration).sum::<Duration>().as_secs_f64();
        let speed = |tokens: f64, steps| if dry_run { f64::NAN } else { tokens / seconds(steps) };
        let mean = |count: fn(Counters) -> u64| {
            decode.iter().map(|step| count(step.counters)).sum::<u64>() as f64 / decode.len() as f64
        };
        let per_decode_step = (!decode.is_empty()).then(|| StepCost {
            operator_calls: mean(|counters| counters.operator_calls),
            kernels: mean(|counters| counters.kernels),
            download_bytes: mean(|counters| counters.download_bytes),
            launched_ahead: decode.iter().filter(|step| step.is_ahead).count() as f64 / decode.len() as f64,
            graph_replays: mean(|counters| counters.graph_replays),
            synchronizations: mean(|counters| counters.synchronizations),
            device_allocations: mean(|counters| counters.device_allocations),
            host_microseconds: median_host_microseconds(decode),
            engine_microseconds: (!noop_decode.is_empty()).then(|| median_host_microseconds(noop_decode)),
        });
        Self {
            device: device.to_string(),
            dry_run,
            prompt_tokens,
            new_tokens,
            batch,
            load_seconds: load.as_secs_f64(),
            prefill_tokens_per_second: speed((batch * prompt_tokens) as f64, prefill),
            decode_tokens_per_second: per_decode_step.map(|_| speed(decoded as f64, decode)),
            accepted_tokens: *accepted_tokens,
            per_decode_step,
            profile,
        }
    }
}

/// The prefill steps, and the decode steps.
fn split(steps: &[StepRecord]) -> (&[StepRecord], &[StepRecord]) {
    steps.split_at(steps.partition_point(|step| !step.is_decode))
}

fn median_host_microseconds(steps: &[StepRecord]) -> f64 {
    let mut times: Vec<_> = steps.iter().map(|step| step.duration.saturating_sub(step.counters.waited)).collect();
    times.sort_unstable();
    times[times.len() / 2].as_nanos() as f64 / 1e3
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, prompt_tokens, new_tokens, batch, .. } = self;
        let device = if self.dry_run { "a dry run, which computes nothing" } else { device };
        writeln!(f, "batch {batch}, prompt tokens {prompt_tokens}, new tokens {new_tokens}, on {device}")?;
        let mut row = |name, value: f64, unit: &str| {
            if value.is_nan() { Ok(()) } else { writeln!(f, "{name:<34}{value:>10.2}{unit}") }
        };
        row("load", self.load_seconds, " s")?;
        row("prefill", self.prefill_tokens_per_second, " tokens/s")?;
        if let (Some(speed), Some(step)) = (self.decode_tokens_per_second, self.per_decode_step) {
            row("decode", speed, " tokens/s")?;
            if self.accepted_tokens > 0 {
                row("accepted drafts", self.accepted_tokens as f64, " tokens")?;
            }
            row("launched ahead", 100.0 * step.launched_ahead, " % of decode steps")?;
            row("kernels", step.kernels, " per decode step")?;
            row("downloads", step.download_bytes, " bytes per decode step")?;
            row("operator calls", step.operator_calls, " per decode step")?;
            row("graph replays", step.graph_replays, " per decode step")?;
            row("synchronisations", step.synchronizations, " per decode step")?;
            row("device allocations", step.device_allocations, " per decode step")?;
            row("host time", step.host_microseconds, " µs per decode step")?;
            if let Some(ours) = step.engine_microseconds {
                row("host time, our side of the ABI", ours, " µs per decode step")?;
                if step.graph_replays == 0.0 {
                    row("", ours / step.operator_calls, " µs per operator call")?;
                }
            }
        }
        if let Some(profile) = &self.profile {
            write!(f, "{profile}")?;
        }
        Ok(())
    }
}
