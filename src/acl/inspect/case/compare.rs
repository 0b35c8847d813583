//! Whether a run's results are what a case expects.

use super::{Case, Results, Stored, Ties};
use crate::acl::error::require;
use crate::acl::{DType, Error, Result};

impl Case {
    /// The largest relative L2 error, or an [`Error::Mismatch`].
    pub(crate) fn compare(&self, results: &Results) -> Result<f64> {
        let mut errors = Vec::new();
        for (name, expected) in self.expected.iter().filter(|(name, _)| !self.ignored.contains(name)) {
            let got = results.0.get(name).filter(|got| (got.dtype, &got.shape) == (expected.dtype, &expected.shape));
            let got =
                got.ok_or_else(|| Error::Invalid(format!("expect.{name} fits no result of {}", self.operator)))?;
            errors.push(self.compare_one(name, got, expected)?);
        }
        errors.into_iter().reduce(f64::max).ok_or_else(|| Error::Invalid("the case expects no result".into()))
    }

    /// The relative L2 error that it allows.
    pub(crate) fn limit(&self) -> f64 {
        self.tolerance.rel_l2
    }

    fn compare_one(&self, name: &str, got: &Stored, expected: &Stored) -> Result<f64> {
        let dtype = expected.dtype;
        let rows = expected.shape.first().copied().unwrap_or(1).max(1);
        let len = expected.bytes.len() / rows * self.valid_rows.get(name).map_or(rows, |&valid| valid.min(rows));
        let (got, want) = (&got.bytes[..len], &expected.bytes[..len]);
        let (got_values, want_values) = (dtype.decode(got), dtype.decode(want));
        if dtype.is_float() {
            return within_limit(name, &got_values, &want_values, self.limit());
        }
        if dtype == DType::I8 && self.tolerance.int8_ties && differs_only_by_ties(&got_values, &want_values) {
            return Ok(0.0);
        }
        let at = match got.iter().zip(want).position(|(got, want)| got != want) {
            None => None,
            Some(byte) => match self.ties.get(name) {
                Some(ties) => self.first_that_is_no_tie(ties, &got_values, &want_values)?,
                None => Some(byte / dtype.size()),
            },
        };
        at.map_or(Ok(0.0), |at| {
            Err(Error::Mismatch(format!("{name} has {} at element {at}, not {}", got_values[at], want_values[at])))
        })
    }

    fn first_that_is_no_tie(&self, ties: &Ties, got: &[f32], want: &[f32]) -> Result<Option<usize>> {
        let name = &ties.scores;
        let scores =
            self.inputs.get(name).ok_or_else(|| Error::Invalid(format!("its `ties` name no input: {name}")))?;
        let scores = self.views.get(name).map_or_else(|| scores.clone(), |view| scores.gather(view));
        let width = scores.shape.last().copied().unwrap_or(1).max(1);
        let (rows, scores) = (scores.len() / width, scores.values());
        require!(
            rows > 0 && got.len().is_multiple_of(rows),
            "its `ties` name {name}, which has another number of rows"
        );
        let picks = got.len() / rows;
        Ok((0..got.len()).find(|&at| {
            let row = at / picks;
            let score = |index: f32| scores[row * width..][..width].get(index as usize).filter(|_| index >= 0.0);
            let is_tie =
                score(got[at]).zip(score(want[at])).is_some_and(|(a, b)| f64::from((a - b).abs()) <= ties.within);
            !(got[at] == want[at] || is_tie) || got[row * picks..at].contains(&got[at])
        }))
    }
}

/// A wrong rounding mode would move about half of the values.
fn differs_only_by_ties(got: &[f32], want: &[f32]) -> bool {
    let steps = || got.iter().zip(want).map(|(got, want)| (got - want).abs());
    steps().all(|steps| steps <= 1.0) && steps().filter(|&steps| steps > 0.0).count() <= got.len().div_ceil(20)
}

fn within_limit(name: &str, got: &[f32], want: &[f32], limit: f64) -> Result<f64> {
    let (mut difference, mut norm) = (0.0, 0.0);
    for (at, (&got, &want)) in got.iter().zip(want).enumerate() {
        if want == f32::NEG_INFINITY && got == want {
            continue;
        }
        if !(got.is_finite() && want.is_finite()) {
            return Err(Error::Mismatch(format!("{name} has {got} at element {at}, where the reference has {want}")));
        }
        difference += (f64::from(got) - f64::from(want)).powi(2);
        norm += f64::from(want).powi(2);
    }
    let error = (difference / norm.max(f64::MIN_POSITIVE)).sqrt();
    if error <= limit {
        return Ok(error);
    }
    Err(Error::Mismatch(format!("{name} is off by {error:.2e} in relative L2, over the limit of {limit:.0e}")))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::acl::launch::{Arg, Call};
    use crate::acl::{Device, DeviceSpec, Operator, Stream, Tensor};

    #[test]
    fn quantised_rows_may_be_a_step_off_here_and_there() {
        let stream = Stream::new(&Device::open(DeviceSpec::Cpu).unwrap()).unwrap();
        let x = Tensor::from_f32(&stream, &[127.0, 2.5, 3.0, 4.0], &[1, 4], DType::Bf16).unwrap();
        let y = Tensor::empty(&stream, &[1, 4], DType::I8).unwrap();
        let scale = Tensor::empty(&stream, &[1], DType::F32).unwrap();
        let args = [("x", Arg::input(&x)), ("yOut", Arg::output(&y)), ("scaleOut", Arg::output(&scale))];
        let mut case = Case::of_call(&Call { operator: Operator::DynamicQuant, args: &args }).unwrap();
        case.expect_results_of(&stream).unwrap();
        let agrees = |values: [u8; 4]| {
            let mut results = case.expected.clone();
            results.get_mut("yOut").unwrap().bytes = values.into();
            case.compare(&Results(results)).is_ok()
        };
        assert!(agrees([127, 2, 3, 4]) && agrees([127, 3, 3, 4]));
        assert!(!agrees([127, 4, 3, 4]) && !agrees([126, 1, 2, 3]));
    }

    #[test]
    fn only_a_near_tie_excuses_another_expert() {
        let stream = Stream::new(&Device::open(DeviceSpec::Cpu).unwrap()).unwrap();
        let logits = Tensor::from_f32(&stream, &[2.0, 0.5, 0.496, 0.4], &[1, 4], DType::Bf16).unwrap();
        let [weights, ids] = [DType::Bf16, DType::I32].map(|dtype| Tensor::empty(&stream, &[1, 3], dtype).unwrap());
        let args = [
            ("x", Arg::input(&logits)),
            ("k", Arg::Int(3)),
            ("yOut", Arg::output(&weights)),
            ("expertIdxOut", Arg::output(&ids)),
        ];
        let mut case = Case::of_call(&Call { operator: Operator::MoeGatingTopKSoftmaxV2, args: &args }).unwrap();
        case.expect_results_of(&stream).unwrap();
        let agrees = |ids: [f32; 3]| {
            let mut results: BTreeMap<_, _> = case.expected.clone();
            results.get_mut("expertIdxOut").unwrap().bytes = DType::I32.encode(&ids);
            case.compare(&Results(results)).is_ok()
        };
        assert!(agrees([0.0, 1.0, 2.0]) && agrees([0.0, 2.0, 1.0]));
        for wrong in [[0.0, 1.0, 3.0], [0.0, 1.0, 1.0], [0.0, 2.0, 2.0], [-1.0, 1.0, 2.0], [0.0, 1.0, 4.0]] {
            assert!(!agrees(wrong), "{wrong:?}");
        }
    }
}
