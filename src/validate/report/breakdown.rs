//! Which figures a report puts forward: those that decide a verdict, and the tap that it breaks down.

use super::{Measurement, Report, TapReport, Verdict};
use crate::difference::worst;

/// Errors by index, as multiples of the floor for one token.
pub(super) type Ratios = [(usize, f64)];

/// A relative L2 error with what it is held to.
#[derive(Clone, Copy)]
pub(super) struct Figures {
    pub(super) error: f64,
    pub(super) floor: f64,
    pub(super) limit: f64,
}

impl Figures {
    pub(super) fn ratio(self) -> f64 {
        self.error / self.floor
    }
}

/// One run of one tap, by token or by expert.
pub(super) struct Breakdown<'a> {
    pub(super) unit: &'static str,
    pub(super) tap: &'a str,
    pub(super) ratios: &'a Ratios,
    /// The largest of them that passes.
    pub(super) limit: f64,
}

impl Measurement {
    /// Whether all tokens together pass, and one alone does not.
    pub(super) fn fails_by_one_token(&self) -> bool {
        let all_pass = self.difference.zip(self.limit).is_some_and(|(all, limit)| all.relative_l2() <= limit);
        self.verdict == Verdict::Failed && all_pass
    }

    /// The worst token's if only that fails, else those of all tokens.
    pub(super) fn deciding_figures(&self) -> Option<Figures> {
        if self.fails_by_one_token() {
            let (floor, limit) = (self.token_floor?, self.token_limit?);
            return Some(Figures { error: self.worst_token_ratio? * floor, floor, limit });
        }
        Some(Figures { error: self.difference?.relative_l2(), floor: self.floor?, limit: self.limit? })
    }
}

impl TapReport {
    /// The condition that it fails under, if it fails only so, and else its isolated run.
    pub(super) fn run_alone(&self) -> Option<&Measurement> {
        let failing = self.failing_conditions().next().filter(|_| !self.fails_alone());
        failing.map(|(_, run)| run).or(self.isolated.as_ref())
    }
}

impl Report {
    /// By token and by expert: the first failure if it has such figures, else the run that has the largest.
    pub(super) fn breakdowns(&self) -> Vec<Breakdown<'_>> {
        type RatiosOf = fn(&Measurement) -> &Ratios;
        let units: [(_, RatiosOf); 2] = [("token", |run| &run.by_token), ("expert", |run| &run.by_expert)];
        let breakdowns = units.into_iter().filter_map(|(unit, ratios_of)| {
            let has_ratios = |(_, run): &(&TapReport, &Measurement)| !ratios_of(run).is_empty();
            let failure = self.first_failure().and_then(|tap| Some((tap, tap.deciding_run()?))).filter(has_ratios);
            let known_inputs = self.taps.iter().flat_map(|tap| {
                tap.isolated.iter().chain(tap.conditions.iter().map(|(_, run)| run)).map(move |run| (tap, run))
            });
            let runs: Vec<_> = known_inputs.filter(has_ratios).collect();
            let largest = runs.get(worst(runs.iter().map(|(_, run)| run.worst_token_ratio.unwrap_or(0.0))));
            let (tap, run) = failure.or(largest.copied())?;
            Some(Breakdown { unit, tap: &tap.name, ratios: ratios_of(run), limit: run.token_limit? / run.token_floor? })
        });
        breakdowns.collect()
    }
}

impl Breakdown<'_> {
    /// The few largest, in a sentence.
    pub(super) fn sentence(&self) -> String {
        let (Self { unit, tap, limit, .. }, mut ratios) = (self, self.ratios.to_vec());
        ratios.sort_by(|(_, a), (_, b)| b.abs().total_cmp(&a.abs()));
        let largest: Vec<_> =
            ratios.iter().take(5).map(|(index, ratio)| format!("{ratio:.1} ({unit} {index})")).collect();
        format!(
            "By {unit}, the largest errors at {tap} are {} times the floor, with a limit of {limit:.1}.",
            largest.join(", ")
        )
    }
}
