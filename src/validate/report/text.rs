//! A report in words: the terminal's table, and the sentences and cells that the web page shares.

use std::collections::BTreeSet;
use std::fmt;

use super::{Location, Measurement, Report, TapReport, Verdict};
use crate::difference::worst;

pub(super) const WORST_TOKEN: &str = "worst token";
pub(super) const COLUMNS: [&str; 5] = ["rel L2", "x floor", WORST_TOKEN, "cosine", "max error"];

pub(super) type RunOf = fn(&TapReport) -> Option<&Measurement>;
pub(super) const RUNS: [(&str, RunOf); 2] =
    [("isolated", |tap| tap.isolated.as_ref()), ("accumulated", |tap| tap.accumulated.as_ref())];

/// Such as `0,3-5`.
pub(crate) fn ranges(layers: &BTreeSet<usize>) -> String {
    let layers: Vec<_> = layers.iter().collect();
    let runs = layers.chunk_by(|&&a, &&b| a + 1 == b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// The values of [`COLUMNS`].
pub(super) fn cells(run: Option<&Measurement>) -> [String; 5] {
    let Some((difference, ratio)) = run.and_then(|run| run.difference.zip(run.ratio())) else {
        let word = run.map_or("-", |run| if run.verdict == Verdict::Passed { "same" } else { "differs" });
        return [word, "-", "-", "-", "-"].map(String::from);
    };
    let multiple = |ratio: f64| if ratio < 1e4 { format!("{ratio:.2}") } else { format!("{ratio:.1e}") };
    [
        format!("{:.2e}", difference.relative_l2()),
        multiple(ratio),
        run.and_then(|run| run.worst_token_ratio).map_or("-".into(), multiple),
        format!("{:.6}", difference.cosine()),
        format!("{:.2e}", difference.max_abs()),
    ]
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "token {} (id {}", self.token, self.token_id)?;
        if let Some(text) = &self.text {
            write!(f, " {text:?}")?;
        }
        if self.step == 0 { f.write_str(", prefill)") } else { write!(f, ", decode step {})", self.step) }?;
        for (label, index) in [("head", self.head), ("expert", self.expert), ("rank", self.rank)] {
            if let Some(index) = index {
                write!(f, ", {label} {index}")?;
            }
        }
        Ok(())
    }
}

impl TapReport {
    /// The run that decides the verdict.
    pub(super) fn deciding_run(&self) -> Option<&Measurement> {
        self.runs().find(|run| run.verdict == self.verdict())
    }

    pub(super) fn result(&self) -> String {
        let Some(run) = self.deciding_run() else { return "FAIL: never computed".into() };
        if let Some(condition) = self.failing_condition() {
            return format!("FAIL {}", condition.place(run));
        }
        let place = run.worst.as_ref().map(Location::to_string).unwrap_or_default();
        match run.verdict {
            Verdict::Passed => "ok".into(),
            Verdict::NearTie => format!("near-tie: {place}"),
            Verdict::Failed if self.fails_alone() => format!("FAIL: {place}"),
            Verdict::Failed => format!("fail (accumulated): {place}"),
        }
    }
}

impl Report {
    pub(super) fn facts(&self) -> [(&'static str, String); 4] {
        let (prompt, decoded) = (self.steps[0], self.steps[1..].iter().sum::<usize>());
        let producer = if self.producer.is_empty() { String::new() } else { format!(" ({})", self.producer) };
        [
            ("model", format!("{} ({})", self.model, self.dtype)),
            ("golden", format!("{}{producer}", self.golden)),
            ("device", self.device.clone()),
            ("checked", format!("layers {}; {prompt} prompt and {decoded} decoded tokens", ranges(&self.layers))),
        ]
    }

    pub(super) fn headline(&self) -> String {
        match self.first_failure() {
            Some(tap) => match tap.failing_condition() {
                Some(condition) => format!("FAILED: first at {}, {condition}", tap.name),
                None => format!("FAILED: first at {}", tap.name),
            },
            None if !self.passed() => "FAILED: a check at load found a wrong result".into(),
            None => format!("PASSED: all {} taps are within their limits", self.taps.len()),
        }
    }

    /// What to know beyond the headline, a sentence each.
    pub(super) fn findings(&self) -> Vec<String> {
        let count = |matches: fn(&TapReport) -> bool| self.taps.iter().filter(|tap| matches(tap)).count();
        let mut lines = Vec::new();
        if let Some(tap) = self.first_failure() {
            match tap.deciding_run() {
                Some(_) if tap.failing_condition().is_some() => {}
                Some(run) => {
                    let mode = if tap.fails_alone() { "Fed the golden input" } else { "In the accumulated run" };
                    lines.extend(run.note.iter().map(|note| format!("{mode}, {note}.")));
                    lines.extend(run.worst.iter().map(|place| format!("Worst: {place}.")));
                }
                None => lines.push("The dump has this tap, but the model never computed it.".into()),
            }
            for (condition, run) in tap.failing_conditions() {
                lines.extend(run.note.iter().map(|note| format!("It fails {}: {note}.", condition.place(run))));
            }
            let breakdowns = self.breakdowns().into_iter().filter(|breakdown| breakdown.tap == tap.name);
            lines.extend(breakdowns.map(|breakdown| breakdown.sentence()));
            let (alone, all) = (
                count(|tap| tap.fails_alone() || tap.failing_condition().is_some()),
                count(|tap| tap.verdict() == Verdict::Failed),
            );
            let (total, more) = (self.taps.len(), all - alone);
            lines.push(format!("Of {total} taps, failing in isolation: {alone}; only when accumulated: {more}."));
            if alone == 0 {
                lines.push(
                    "No checked module is wrong alone: small errors add up, or the fault is outside them.".into(),
                );
            }
        } else {
            for (mode, run_of) in RUNS {
                let ratios: Vec<_> =
                    self.taps.iter().filter_map(|tap| Some((run_of(tap)?.ratio()?, &tap.name))).collect();
                if let Some((ratio, name)) = ratios.get(worst(ratios.iter().map(|&(ratio, _)| ratio))) {
                    lines.push(format!("The largest {mode} error is {ratio:.2} times its noise floor, at {name}."));
                }
            }
        }
        lines.extend(self.coverage.findings());
        let near_ties = count(|tap| tap.verdict() == Verdict::NearTie);
        if near_ties > 0 {
            lines.push(format!(
                "Layers whose choice of experts differs only by near-ties, which is no failure: {near_ties}."
            ));
        }
        lines.extend(self.notes.iter().cloned());
        if let Some(first) = self.unused.first() {
            lines.push(format!("Tensors of the file that were not used: {}, such as {first}.", self.unused.len()));
        }
        if let Some(first) = self.unchecked.first() {
            lines.push(format!(
                "Not checked, because the dump lacks them: {} taps, such as {first}.",
                self.unchecked.len()
            ));
        }
        lines
    }
}

/// Escapes control characters, which a path or a dump may hold and a terminal would obey.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (label, value) in self.facts() {
            writeln!(f, "{label:<8} {}", printable(&value))?;
        }
        let width = self.taps.iter().map(|tap| tap.name.len()).max().unwrap_or(0).min(80);
        let group = |[l2, ratio, token, cosine, max]: [String; 5]| {
            format!("{l2:>8} {ratio:>7} {token:>11} {cosine:>9} {max:>9}")
        };
        let heading = group(COLUMNS.map(String::from));
        writeln!(f, "\n{:width$}  {:-^48}  {:-^48}", "", " isolated ", " accumulated ")?;
        writeln!(f, "{:width$}  {heading}  {heading}  result", "tap")?;
        for tap in &self.taps {
            let [isolated, accumulated] = RUNS.map(|(_, run_of)| group(cells(run_of(tap))));
            writeln!(f, "{:width$}  {isolated}  {accumulated}  {}", printable(&tap.name), tap.result())?;
        }
        write!(f, "\n{}", printable(&self.headline()))?;
        self.findings().iter().try_for_each(|line| write!(f, "\n  {}", printable(line)))
    }
}
