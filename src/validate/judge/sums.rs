//! What summing over ranks adds to a noise floor.
//!
//! A reference computes a projection whole and rounds it once. Each of several ranks rounds its own term, and the
//! all-reduce rounds again with every term that it adds. The terms can be far larger than their sum.

use super::{ONE_ROUNDING, TokenRecord};

/// About this share of a layer's taps are sums over ranks.
const SHARE_OF_SUMS: f64 = 2.0 / 15.0;

/// The terms that ranks added up to one token's row.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Terms {
    /// Those that are not all zeros, which are added exactly.
    count: usize,
    /// The sum of their squared norms.
    squares: f64,
    /// The largest magnitude in any of them, or in their sum.
    peak: f64,
}

impl Terms {
    pub(super) fn of_one_rank(term: &[f32], sum: &[f32]) -> Self {
        let squares = term.iter().map(|&value| f64::from(value).powi(2)).sum();
        let peak = term.iter().chain(sum).fold(0f32, |peak, value| peak.max(value.abs())).into();
        Self { count: usize::from(squares != 0.0), squares, peak }
    }

    pub(super) fn merge(self, other: Self) -> Self {
        Self { count: self.count + other.count, squares: self.squares + other.squares, peak: self.peak.max(other.peak) }
    }
}

/// The squared norms of everything that is rounded on the way to a sum, which is itself left out. HCCL may add the terms
/// in any order, so this is the mean over all orders.
fn rounded_on_the_way(count: usize, terms: f64, sum: f64) -> f64 {
    let n = count as f64;
    let running = (2..count).map(|k| k as f64).map(|k| k / n * (terms + (k - 1.0) / (n - 1.0) * (sum - terms)));
    if count < 2 { 0.0 } else { terms + running.sum::<f64>() }
}

/// The relative L2 errors that summing adds to all of `tokens`, and to the worst of them.
pub(super) fn added_errors(tokens: &[TokenRecord], roundoff: f64) -> [f64; 2] {
    let (mut errors, mut norms, mut ratios) = (0.0, 0.0, Vec::new());
    for TokenRecord { terms, difference, .. } in tokens {
        // The expected norm, since a device whose sums are wrongly small must not raise its own floor.
        let norm = difference.expected_squared();
        // A few huge values can make up most of a token. Their errors do not average out, and each is uniform over up to
        // `roundoff` of the value either way.
        let peak = terms.count.saturating_sub(1) as f64 * terms.peak.powi(2) / 3.0;
        let spread = ONE_ROUNDING.powi(2) * rounded_on_the_way(terms.count, terms.squares, norm);
        let error = roundoff.powi(2) * (spread + peak);
        if (error / norm).is_finite() {
            (errors, norms) = (errors + error, norms + norm);
            ratios.push(error / norm);
        }
    }
    // As for the reference's own floors, a huge token does not stand for all.
    let mean = ratios.iter().sum::<f64>() / ratios.len().max(1) as f64;
    [mean.max(errors / norms), ratios.into_iter().fold(0.0, f64::max)].map(f64::sqrt)
}

/// The error of the tap `name` on so many `ranks`, as a multiple of its error on one, if the terms are unrelated.
pub(super) fn factor(name: &str, ranks: usize) -> f64 {
    let is_sum = [".o_proj", ".out_proj", ".mlp"].iter().any(|end| name.ends_with(end));
    if is_sum { (1.0 + rounded_on_the_way(ranks, 1.0, 1.0)).sqrt() } else { 1.0 }
}

/// By how much an accumulated error grows when every earlier sum was over so many `ranks`, with unrelated terms.
pub(super) fn growth(ranks: usize) -> f64 {
    (1.0 + SHARE_OF_SUMS * rounded_on_the_way(ranks, 1.0, 1.0)).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn running_sums_are_averaged_over_every_order() {
        // The terms 5, -4 and 1 make the first running sums 1, 6 and -3.
        approx::assert_relative_eq!(rounded_on_the_way(3, 42.0, 4.0), 42.0 + (1.0 + 36.0 + 9.0) / 3.0);
        assert_eq!((rounded_on_the_way(1, 9.0, 9.0), growth(1)), (0.0, 1.0));
    }
}
