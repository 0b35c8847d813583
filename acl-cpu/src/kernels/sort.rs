//! Sorting, top-k and nucleus filtering.

use std::cmp::Reverse;

use bytemuck::cast_slice_mut;

use super::dtype::{Dtype, Int, Lane};

/// Which elements of a row come first. NaN counts as the largest value.
#[derive(Clone, Copy)]
pub struct Order {
    pub descending: bool,
    /// Whether the later of two equal elements comes first.
    pub later_first: bool,
}

impl Order {
    /// Largest first, and the earlier of equals.
    pub const LARGEST: Self = Self { descending: true, later_first: false };
}

/// Up to this `k`, keeping the best so far in order beats partitioning the row.
const FEW: usize = 64;

/// Finds the first positions of rows in some order, reusing its buffers.
#[derive(Default)]
pub struct Sorter {
    keys: Vec<i64>,
    positions: Vec<usize>,
}

impl Sorter {
    /// The positions of the first `k` elements of `row` in `order`.
    pub fn first(&mut self, dtype: Dtype, row: &[u8], k: usize, order: Order) -> &[usize] {
        self.load_keys(dtype, row, order.descending);
        let Self { keys, positions } = self;
        let rank = |&i: &usize| (Reverse(keys[i]), if order.later_first { !i } else { i });
        positions.clear();
        if k > FEW {
            positions.extend(0..keys.len());
            positions.select_nth_unstable_by_key(k - 1, rank);
            positions.truncate(k);
            positions.sort_unstable_by_key(rank);
        } else if k > 0 {
            let mut threshold = i64::MIN;
            for (i, &key) in keys.iter().enumerate() {
                if key >= threshold {
                    positions.insert(positions.partition_point(|kept| rank(kept) < rank(&i)), i);
                    positions.truncate(k);
                    threshold = positions.get(k - 1).map_or(i64::MIN, |&last| keys[last]);
                }
            }
        }
        positions
    }

    /// Gives each element an integer that is larger the earlier the element should come.
    fn load_keys(&mut self, dtype: Dtype, row: &[u8], descending: bool) {
        self.keys.resize(row.len() / dtype.size(), 0);
        if dtype.is_float() {
            f64::load(dtype, row, cast_slice_mut(&mut self.keys));
            for key in &mut self.keys {
                let magnitude = *key & i64::MAX;
                let signed = if *key < 0 { -magnitude } else { magnitude };
                *key = if f64::from_bits(*key as u64).is_nan() { i64::MAX } else { signed };
            }
        } else {
            Int::load(dtype, row, cast_slice_mut(&mut self.keys));
        }
        if !descending {
            self.keys.iter_mut().for_each(|key| *key = !*key);
        }
    }
}

/// Sets to minus infinity the logits below the `k`-th largest, then the least likely of the rest for as long as their
/// probabilities sum to at most `1 - p`. The largest always stays.
pub fn keep_top_k_top_p(sorter: &mut Sorter, logits: &mut [f32], k: Option<usize>, p: Option<f32>) {
    if let Some(k) = k {
        let least = logits[sorter.first(Dtype::F32, bytemuck::cast_slice(logits), k, Order::LARGEST)[k - 1]];
        logits.iter_mut().filter(|logit| **logit < least).for_each(|logit| *logit = f32::NEG_INFINITY);
    }
    if let Some(p) = p {
        let left = logits.iter().filter(|&&logit| logit != f32::NEG_INFINITY).count().max(1);
        let order = Order { descending: true, later_first: true };
        let sorted = sorter.first(Dtype::F32, bytemuck::cast_slice(logits), left, order);
        let max = logits[sorted[0]];
        let total: f32 = sorted.iter().rev().map(|&i| (logits[i] - max).exp()).sum();
        let mut dropped = 0.0;
        for &i in sorted[1..].iter().rev() {
            dropped += (logits[i] - max).exp() / total;
            if dropped > 1.0 - p {
                break;
            }
            logits[i] = f32::NEG_INFINITY;
        }
    }
}
