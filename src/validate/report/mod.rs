//! The outcome of a validation, and its JSON form.

mod agreement;
mod bars;
mod breakdown;
mod coverage;
mod html;
mod plot;
mod text;

use std::collections::BTreeSet;

pub use agreement::{Agreement, Disagreement, OperatorAgreement};
pub(super) use coverage::Coverage;
use serde_json::{Value, json};
pub(super) use text::{printable, ranges};

use super::tap::Condition;
use crate::acl::DType;
use crate::checkpoint::Checkpoint;
use crate::difference::Difference;

/// What a [`Validation`](super::Validation) found. It displays as a table with a summary below.
#[derive(Clone, Debug)]
#[must_use = "a validation that ran has not always passed"]
pub struct Report {
    pub(super) taps: Vec<TapReport>,
    pub(super) coverage: Coverage,
    pub(super) unchecked: Vec<String>,
    /// The tensors of the golden file that are no tap.
    pub(super) unused: Vec<String>,
    /// What to know of the golden values, a sentence each.
    pub(super) notes: Vec<String>,
    pub(super) model: String,
    pub(super) golden: String,
    pub(super) producer: String,
    pub(super) device: String,
    pub(super) dtype: DType,
    pub(super) steps: Vec<usize>,
    pub(super) layers: BTreeSet<usize>,
    pub(super) tolerance: f64,
}

/// The outcome at one tap. It has no measurement, and fails, if the model never computed it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TapReport {
    /// Such as `model.layers.2.self_attn.o_proj`.
    pub name: String,
    /// The decoder layer that it belongs to.
    pub layer: Option<usize>,
    /// With the module fed the golden input. Absent in a layer that the dump does not hold in full.
    pub isolated: Option<Measurement>,
    /// With the module fed the device's own results.
    pub accumulated: Option<Measurement>,
    /// Under each further condition that reached it. Of a probe's worst place, only the expert and the rank count.
    pub conditions: Vec<(Condition, Measurement)>,
}

/// One tap in one run. A choice of experts has a verdict, but no figures.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Measurement {
    /// Whether it is within the limits.
    pub verdict: Verdict,
    /// The distance from the golden values, over all tokens.
    pub difference: Option<Difference>,
    /// The relative L2 error that rounding alone explains.
    pub floor: Option<f64>,
    /// The largest relative L2 error that passes.
    pub limit: Option<f64>,
    /// The worst token's relative L2 error, as a multiple of the noise floor for one token.
    pub worst_token_ratio: Option<f64>,
    /// The noise floor for one token.
    pub token_floor: Option<f64>,
    /// The largest relative L2 error of one token that passes.
    pub token_limit: Option<f64>,
    /// Each token's position, with its error as a multiple of the floor for one token.
    pub by_token: Vec<(usize, f64)>,
    /// The same for each expert, where they are fed known inputs: the mean of its tokens, or its probe row.
    pub by_expert: Vec<(usize, f64)>,
    /// Where the error is largest.
    pub worst: Option<Location>,
    /// Why it did not plainly pass, in words.
    pub note: Option<String>,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Verdict {
    /// Within the limits.
    Passed,
    /// Other experts were chosen, whose logits are within rounding of the golden ones'. This is no failure.
    NearTie,
    /// Over a limit, NaN or infinite.
    Failed,
}

/// A place in a tap.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Location {
    /// The token's position in the sequence.
    pub token: usize,
    /// Its id.
    pub token_id: u32,
    /// Its text, if the tap fails and the model has a tokenizer.
    pub text: Option<String>,
    /// The forward pass that holds it: 0 is the prompt's, and the rest decode.
    pub step: usize,
    /// That token's worst head, in a tap that has heads.
    pub head: Option<usize>,
    /// In a router's tap, that token's worst expert. In the experts' output, the one that best explains which tokens
    /// fail in isolation.
    pub expert: Option<usize>,
    /// In a sharded run, the rank that computed it. Absent where all ranks hold the same, as after a sum over them.
    pub rank: Option<usize>,
}

impl Report {
    /// Whether no tap failed, and no check at load found a wrong result.
    pub fn passed(&self) -> bool {
        self.first_failure().is_none() && self.coverage.wrong_results.is_empty()
    }

    /// The first tap that fails in isolation, which is where a fault is. If none does, the first that fails under a
    /// [`Condition`], and else in the accumulated run.
    pub fn first_failure(&self) -> Option<&TapReport> {
        let first = self.taps.iter().find(|tap| tap.fails_alone());
        let first = first.or_else(|| self.taps.iter().find(|tap| tap.failing_condition().is_some()));
        first.or_else(|| self.taps.iter().find(|tap| tap.verdict() == Verdict::Failed))
    }

    /// The device that it ran on, as that describes itself.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// Every tap that was checked, in execution order.
    pub fn taps(&self) -> &[TapReport] {
        &self.taps
    }

    /// The object that `docs/guide/validation.md` describes, on one line. Figures that are not finite are null.
    pub fn to_json(&self) -> String {
        let taps = self.taps.iter().map(|tap| {
            json!({
                "name": tap.name,
                "layer": tap.layer,
                "passed": tap.verdict() != Verdict::Failed,
                "verdict": tap.verdict().key(),
                "isolated": tap.isolated.as_ref().map(Measurement::json),
                "accumulated": tap.accumulated.as_ref().map(Measurement::json),
                "conditions": Vec::from_iter(tap.conditions.iter().map(|(condition, run)| condition.json(run))),
            })
        });
        let object = json!({
            "passed": self.passed(),
            "first_failure": self.first_failure().map(|tap| &tap.name),
            "first_failure_condition": self.first_failure().and_then(TapReport::failing_condition).map(Condition::key),
            "wrong_results": self.coverage.wrong_results,
            "coverage": self.coverage.json(),
            "model": self.model,
            "golden": self.golden,
            "device": self.device,
            "dtype": self.dtype.to_string(),
            "steps": self.steps,
            "layers": self.layers,
            "tolerance": self.tolerance,
            "unchecked": self.unchecked,
            "unused": self.unused,
            "notes": self.notes,
            "taps": taps.collect::<Vec<_>>(),
        });
        object.to_string()
    }

    /// Adds how the failing tokens read, if the model has a tokenizer.
    pub(super) fn spell_failing_tokens(&mut self, checkpoint: &Checkpoint) {
        let Some(tokenizer) = (!self.passed()).then(|| checkpoint.tokenizer().ok()).flatten() else { return };
        let measurements = self.taps.iter_mut().flat_map(|tap| tap.isolated.iter_mut().chain(&mut tap.accumulated));
        for worst in measurements.filter(|run| run.verdict == Verdict::Failed).filter_map(|run| run.worst.as_mut()) {
            worst.text = Some(String::from_utf8_lossy(tokenizer.token_bytes(worst.token_id)).into_owned());
        }
    }
}

impl TapReport {
    /// The worst of its runs' verdicts.
    pub fn verdict(&self) -> Verdict {
        self.runs().map(|run| run.verdict).max().unwrap_or(Verdict::Failed)
    }

    /// The first condition under which it fails, if it does not fail in isolation already.
    pub fn failing_condition(&self) -> Option<Condition> {
        self.failing_conditions().next().filter(|_| !self.fails_alone()).map(|(condition, _)| *condition)
    }

    fn failing_conditions(&self) -> impl Iterator<Item = &(Condition, Measurement)> {
        self.conditions.iter().filter(|(_, run)| run.verdict == Verdict::Failed)
    }

    /// Those that best locate a fault come first.
    fn runs(&self) -> impl Iterator<Item = &Measurement> {
        self.isolated.iter().chain(self.conditions.iter().map(|(_, run)| run)).chain(&self.accumulated)
    }

    pub(super) fn fails_alone(&self) -> bool {
        self.isolated.as_ref().map_or(self.runs().next().is_none(), |run| run.verdict == Verdict::Failed)
    }
}

impl Measurement {
    /// The relative L2 error as a multiple of the noise floor.
    pub fn ratio(&self) -> Option<f64> {
        Some(self.difference?.relative_l2() / self.floor?)
    }

    fn json(&self) -> Value {
        let rounded = |ratios: &[(usize, f64)]| {
            Vec::from_iter(ratios.iter().map(|&(index, ratio)| (index, (ratio * 100.0).round() / 100.0)))
        };
        let worst = self.worst.as_ref().map(|Location { token, token_id, text, step, head, expert, rank }| {
            json!({
                "token": token, "token_id": token_id, "text": text, "step": step, "head": head, "expert": expert,
                "rank": rank,
            })
        });
        json!({
            "verdict": self.verdict.key(),
            "relative_l2": self.difference.map(|difference| difference.relative_l2()),
            "cosine": self.difference.map(|difference| difference.cosine()),
            "max_abs": self.difference.map(|difference| difference.max_abs()),
            "non_finite": self.difference.map_or(0, |difference| difference.non_finite()),
            "floor": self.floor,
            "limit": self.limit,
            "ratio": self.ratio(),
            "worst_token_ratio": self.worst_token_ratio,
            "token_floor": self.token_floor,
            "token_limit": self.token_limit,
            "by_token": rounded(&self.by_token),
            "by_expert": rounded(&self.by_expert),
            "worst": worst,
            "note": self.note,
        })
    }
}

impl Verdict {
    fn key(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::NearTie => "near_tie",
            Self::Failed => "failed",
        }
    }
}
