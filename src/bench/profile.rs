//! Time per operator, as a table and as a trace.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{fmt, io};

use serde::Serialize;
use serde_json::{Value, json};

use super::round::StepRecord;

/// Every operator call of a prefill and of up to 32 decode steps, timed on the device between two events.
///
/// Where the host is slower than the device, a call's time includes the host's time to launch it.
#[derive(Clone, Debug, Serialize)]
pub struct Profile {
    operators: Vec<OperatorTime>,
    #[serde(skip)]
    steps: Vec<StepRecord>,
}

/// A part of a request's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// The steps until every request has its first token.
    Prefill,
    /// The steps after them.
    Decode,
}

/// One operator's calls in one phase.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OperatorTime {
    /// When they were made.
    pub phase: Phase,
    /// CANN's name, such as `aclnnMatmul`.
    pub operator: &'static str,
    /// How many there were.
    pub calls: u64,
    /// Their time together.
    pub microseconds: f64,
}

impl Phase {
    fn of(step: &StepRecord) -> Self {
        if step.is_decode { Self::Decode } else { Self::Prefill }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

impl Profile {
    pub(super) fn new(steps: Vec<StepRecord>) -> Self {
        let mut totals = BTreeMap::new();
        for (phase, span) in steps.iter().flat_map(|step| step.spans.iter().map(|span| (Phase::of(step), span))) {
            let operator = span.operator.name();
            let unseen = OperatorTime { phase, operator, calls: 0, microseconds: 0.0 };
            let total = totals.entry((phase, operator)).or_insert(unseen);
            total.calls += 1;
            total.microseconds += microseconds(span.duration);
        }
        let mut operators: Vec<_> = totals.into_values().collect();
        operators.sort_by(|a, b| a.phase.cmp(&b.phase).then(b.microseconds.total_cmp(&a.microseconds)));
        Self { operators, steps }
    }

    /// The prefill's operators and then the decode's, each with the slowest first.
    pub fn operators(&self) -> &[OperatorTime] {
        &self.operators
    }

    /// Writes the steps and the calls with their arguments in Chrome's trace format, which Perfetto opens.
    pub fn write_trace(&self, writer: impl io::Write) -> io::Result<()> {
        const ENGINE: u32 = 1;
        const DEVICE: u32 = 2;
        let origin = self.steps.first().map_or_else(Instant::now, |step| step.start);
        let slice = |track: u32, name: &str, start: Instant, duration: Duration, args: Value| {
            let (start, duration) = (microseconds(start - origin), microseconds(duration));
            json!({ "ph": "X", "pid": 1, "tid": track, "name": name, "ts": start, "dur": duration, "args": args })
        };
        let label = |(track, name)| json!({ "ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": { "name": name } });
        let mut events = Vec::from([(ENGINE, "steps"), (DEVICE, "operators")].map(label));
        // Perfetto drops a slice that overlaps its neighbour, as the rounding of event times could make one do.
        let mut device_free = origin;
        for step in &self.steps {
            let waited = json!({ "waited_microseconds": microseconds(step.counters.waited) });
            events.push(slice(ENGINE, Phase::of(step).name(), step.start, step.duration, waited));
            for span in &step.spans {
                let start = span.start.max(device_free);
                device_free = start + span.duration + Duration::from_nanos(2);
                let arguments = json!({ "arguments": span.arguments });
                events.push(slice(DEVICE, span.operator.name(), start, span.duration, arguments));
            }
        }
        Ok(serde_json::to_writer(writer, &json!({ "traceEvents": events }))?)
    }
}

fn microseconds(duration: Duration) -> f64 {
    duration.as_nanos() as f64 / 1e3
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for rows in self.operators.chunk_by(|a, b| a.phase == b.phase) {
            let total: f64 = rows.iter().map(|row| row.microseconds).sum();
            writeln!(f, "\n{:<34}{:>10}{:>12}{:>12}{:>8}", rows[0].phase.name(), "calls", "ms", "µs a call", "share")?;
            for &OperatorTime { operator, calls, microseconds, .. } in rows {
                let (each, share) = (microseconds / calls as f64, 100.0 * microseconds / total);
                writeln!(f, "{operator:<34}{calls:>10}{:>12.2}{each:>12.1}{share:>7.1}%", microseconds / 1e3)?;
            }
        }
        Ok(())
    }
}
