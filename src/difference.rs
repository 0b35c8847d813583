//! How far two tensors are apart.

/// The distance of computed values from expected ones, summed in f64.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Difference {
    error_squared: f64,
    got_squared: f64,
    expected_squared: f64,
    dot: f64,
    max_abs: f64,
    non_finite: usize,
}

impl Difference {
    /// Compares element by element. If any is NaN or infinite, every measure is NaN, and so within no limit.
    ///
    /// # Panics
    /// If the lengths differ.
    pub fn between(got: &[f32], expected: &[f32]) -> Self {
        assert_eq!(got.len(), expected.len(), "the tensors to compare differ in length");
        let mut sum = Self::default();
        for (&got, &expected) in got.iter().zip(expected) {
            let (got, expected) = (f64::from(got), f64::from(expected));
            let error = (got - expected).abs();
            sum.non_finite += usize::from(!error.is_finite());
            sum.error_squared += error * error;
            sum.got_squared += got * got;
            sum.expected_squared += expected * expected;
            sum.dot += got * expected;
            sum.max_abs = sum.max_abs.max(error);
        }
        sum
    }

    pub(crate) fn merge(self, other: Self) -> Self {
        Self {
            error_squared: self.error_squared + other.error_squared,
            got_squared: self.got_squared + other.got_squared,
            expected_squared: self.expected_squared + other.expected_squared,
            dot: self.dot + other.dot,
            max_abs: self.max_abs.max(other.max_abs),
            non_finite: self.non_finite + other.non_finite,
        }
    }

    /// ‖expected‖²
    pub(crate) fn expected_squared(&self) -> f64 {
        self.expected_squared
    }

    /// ‖got − expected‖ / ‖expected‖, which is 0 for equal tensors even if they are all zeros.
    pub fn relative_l2(&self) -> f64 {
        self.if_finite(if self.error_squared == 0.0 {
            0.0
        } else {
            (self.error_squared / self.expected_squared).sqrt()
        })
    }

    /// The cosine of the angle between the two: 1 if they are equal, else 0 if one is all zeros.
    pub fn cosine(&self) -> f64 {
        let norms = (self.got_squared * self.expected_squared).sqrt();
        self.if_finite(match (self.error_squared == 0.0, norms == 0.0) {
            (true, _) => 1.0,
            (false, true) => 0.0,
            (false, false) => (self.dot / norms).clamp(-1.0, 1.0),
        })
    }

    /// The largest absolute error of any element.
    pub fn max_abs(&self) -> f64 {
        self.if_finite(self.max_abs)
    }

    /// The number of elements that are NaN or infinite on either side.
    pub fn non_finite(&self) -> usize {
        self.non_finite
    }

    fn if_finite(&self, measure: f64) -> f64 {
        if self.non_finite == 0 { measure } else { f64::NAN }
    }
}

/// How far a probe's result may be from its known answer, in relative L2. Rounding to bf16 or int8 stays below half of it.
pub(crate) const PROBE_LIMIT: f64 = 2e-2;

/// Inputs for a test: `len` scattered multiples of `step`, from `first` to 15 steps above it. They have so few bits that
/// every float type holds them exactly.
pub(crate) fn scattered(len: usize, first: f32, step: f32) -> Vec<f32> {
    let mut state = (len as u32 ^ first.to_bits()).wrapping_mul(0x9e37_79b9);
    let mut next = || {
        state = state.wrapping_mul(0x2c92_77b5).wrapping_add(0xac56_4b05);
        first + step * (state >> 28) as f32
    };
    (0..len).map(|_| next()).collect()
}

/// The index of the first largest value, where NaN is larger than any.
pub(crate) fn worst(values: impl IntoIterator<Item = f64>) -> usize {
    let ranked = values.into_iter().map(|value| if value.is_nan() { f64::INFINITY } else { value }).enumerate();
    ranked.min_by(|(_, a), (_, b)| b.total_cmp(a)).map_or(0, |(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn measures_follow_their_definitions() {
        let difference = Difference::between(&[4.0], &[3.0]).merge(Difference::between(&[3.0], &[4.0]));
        assert_eq!((difference.relative_l2(), difference.cosine(), difference.max_abs()), (0.08f64.sqrt(), 0.96, 1.0));
        let zeros = Difference::between(&[0.0], &[0.0]);
        assert_eq!((zeros.relative_l2(), zeros.cosine()), (0.0, 1.0));
        assert_eq!(Difference::between(&[1.0], &[0.0]).relative_l2(), f64::INFINITY);
    }

    #[test]
    fn equal_infinities_are_no_agreement() {
        let difference = Difference::between(&[1.0, f32::INFINITY], &[1.0, f32::INFINITY]);
        assert!(difference.relative_l2().is_nan() && difference.cosine().is_nan() && difference.max_abs().is_nan());
        assert_eq!((difference.non_finite(), worst([2.0, f64::NAN, f64::NAN])), (1, 1));
    }
}
