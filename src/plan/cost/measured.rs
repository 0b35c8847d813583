//! Rates from the times in a report of `doctor --full`.

use std::path::Path;

use super::{ATTENTION_MICROSECONDS, GROUPED_MICROSECONDS, Rates, UNTILED_SLOWDOWN};
use crate::doctor::{Report, Timed};
use crate::error::ensure;
use crate::{Error, Result, checkpoint};

/// A report with at least one time.
#[derive(Debug)]
pub(in crate::plan) struct Measured(Report);

impl Measured {
    pub fn read(path: &Path) -> Result<Self> {
        let fix = "write one with `ascend-llm doctor --full --out FILE`";
        let report = serde_json::from_str(&checkpoint::read_text(path)?);
        let refuse =
            |error| Error::InvalidInput(format!("{} is not a report of doctor: {error}; {fix}", path.display()));
        let measured = Self(report.map_err(refuse)?);
        ensure!(!measured.adjust(&mut Rates::published("", 0)).is_empty(), "{} holds no times; {fix}", path.display());
        Ok(measured)
    }

    pub fn chip(&self) -> Option<&str> {
        self.0.device.as_ref().map(|device| device.chip.as_str())
    }

    /// `rates`, with each that the report has a time for replaced.
    pub fn apply(&self, mut rates: Rates) -> Rates {
        let device = match &self.0.device {
            Some(device) if device.is_card => format!("an {}", device.chip),
            _ => "the CPU device, which is no card".into(),
        };
        let used = self.adjust(&mut rates).join(", ");
        Rates { source: format!("doctor's times on {device} ({used}), and published ones for the rest"), ..rates }
    }

    /// The largest size up to `limit` at which it was timed, and the time.
    fn time(&self, timed: Timed, limit: f64) -> Option<(f64, f64)> {
        let times = self.0.measurements.iter().filter_map(|measured| Some((timed.size_in(measured)?, measured.value)));
        times.filter(|&(size, time)| (1.0..=limit).contains(&size) && time > 0.0).max_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// Names what it has changed. A later rate is worked out with the earlier ones.
    fn adjust(&self, rates: &mut Rates) -> Vec<&'static str> {
        let mut used = Vec::new();
        let mut time = |name, timed, limit| self.time(timed, limit).inspect(|_| used.push(name));
        let size = |name: &str| self.0.shapes.get(name).map(|&size| size as f64).filter(|&size| size > 0.0);
        let sizes = |names: &[&str]| names.iter().map(|name| size(name)).product::<Option<f64>>();
        // What the other terms of the price leave of a time, but never so little that their error would decide.
        let rate = |work: f64, time: f64, others: f64| work / (time - others).max(time / 4.0);
        const ANY: f64 = f64::MAX;

        if let Some((_, time)) = time("launches", Timed::Launch, ANY) {
            rates.launch = time;
        }
        if let Some((calls, time)) = time("small kernels", Timed::TinyReplay, ANY) {
            rates.kernel = time / calls;
        }
        if let Some((calls, time)) = time("updates", Timed::AttentionReplay, ANY) {
            rates.update = time / calls;
        }
        if let Some((_, time)) = time("collectives", Timed::AllReduce, ANY) {
            rates.collective = time;
        }
        if let Some((mebibytes, time)) = time("copies", Timed::Copy, ANY) {
            // As published, products reach nine tenths of a copy's rate, and other kernels six.
            let copy = rate(2.0 * mebibytes * f64::from(1 << 20), time, rates.kernel);
            (rates.weights, rates.streamed) = (0.9 * copy, 0.6 * copy);
        }
        if let (Some(expert), Some(experts), Some(top_k)) =
            (sizes(&["expert_width", "hidden_size"]), size("num_experts"), size("top_k"))
            && let Some((tokens, time)) = time("experts", Timed::GroupedMatmul, 16.0)
        {
            let bytes = experts.min(tokens * top_k) * 2.0 * expert * 2.0;
            rates.weights = rate(UNTILED_SLOWDOWN * bytes, time, GROUPED_MICROSECONDS);
        }
        if let (Some(hidden), Some(queries), Some(keys)) =
            (size("hidden_size"), sizes(&["num_heads", "head_dim"]), sizes(&["num_kv_heads", "head_dim"]))
        {
            let outputs = queries + 2.0 * keys;
            if let Some((tokens, time)) = time("products", Timed::Matmul, ANY) {
                let bytes = 2.0 * (hidden * outputs + tokens * (hidden + outputs));
                rates.flops = rate(2.0 * tokens * hidden * outputs, time, rates.kernel + bytes / rates.weights);
            }
            if let Some((tokens, time)) = time("attention", Timed::Prompt, ANY) {
                rates.attention_flops = rate(2.0 * queries * tokens * tokens, time, ATTENTION_MICROSECONDS);
            }
        }
        if let Some(vocabulary) = size("vocab_size")
            && let Some((rows, time)) = time("top-k", Timed::TopK, ANY)
        {
            rates.selected = rate(rows * vocabulary, time, rates.kernel);
        }
        used
    }
}
