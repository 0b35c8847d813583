//! Verdicts on a module that a caller runs alone.

use super::{Judge, Records};
use crate::difference::Difference;
use crate::validate::reference::Floors;
use crate::validate::report::{Measurement, Verdict};
use crate::validate::tap::{Mode, block_of_ids};

impl Judge<'_> {
    /// The isolated run of the tap that has these `floors`.
    ///
    /// `ties` are the tokens that chose other experts in a near-tie, each with its distance from what those give.
    /// `has_own_logits` says that the router was not fed the golden ones.
    pub(crate) fn alone(
        &self,
        floors: &Floors,
        records: &Records,
        ties: &[(usize, Difference)],
        has_own_logits: bool,
    ) -> Option<Measurement> {
        let mut tokens = records.taps.get(&(Mode::Isolated, floors.name.clone()))?.clone();
        if let Some(block) = block_of_ids(&floors.name) {
            return self.choice(block, if has_own_logits { Mode::Accumulated } else { Mode::Isolated }, &tokens);
        }
        let mut tied = Vec::new();
        for &(token, difference) in ties {
            if difference.relative_l2() < tokens[token].difference.relative_l2() {
                tokens[token].difference = difference;
                tied.push(token);
            }
        }
        let mut measurement = self.values(floors, Mode::Isolated, &tokens);
        if let (Some(&token), Verdict::Passed) = (tied.first(), measurement.verdict) {
            measurement.verdict = Verdict::NearTie;
            measurement.worst = Some(self.locate(token, None));
            measurement.note =
                Some(format!("{} of {} tokens choose other experts in a near-tie", tied.len(), tokens.len()));
        }
        Some(measurement)
    }
}
