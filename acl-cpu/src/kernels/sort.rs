//! Sorting, top-k and nucleus filtering.

use std::cmp::Reverse;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::dtype::{Dtype, Int, Lane};
use super::memory::Scratch;
use super::simd::{Simd, with_simd};
use super::{Element, ThreadPool};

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

/// Fills `out` with the positions of the first `k` elements in `order` of each `width`-long row of `x`.
pub fn first_of_rows(pool: &ThreadPool, dtype: Dtype, x: &[u8], [width, k]: [usize; 2], order: Order, out: &mut [i64]) {
    let bytes = width * dtype.size();
    pool.for_each_costly_row(out, k, width / 2 + 16 * k, |row, out| {
        let row = &x[row * bytes..][..bytes];
        let is_tuned = !order.later_first && u32::try_from(width).is_ok();
        match dtype {
            Dtype::F32 if is_tuned => first_floats::<f32>(pool, cast_slice(row), order.descending, out),
            Dtype::BF16 if is_tuned => first_floats::<bf16>(pool, cast_slice(row), order.descending, out),
            Dtype::F16 if is_tuned => first_floats::<f16>(pool, cast_slice(row), order.descending, out),
            _ => {
                out.iter_mut().zip(Sorter::default().first(dtype, row, k, order)).for_each(|(out, &i)| *out = i as i64)
            }
        }
    });
}

/// Fills `out` with the elements at `positions`, which are `k` for each `width`-long row of `x`.
pub fn pick_from_rows(pool: &ThreadPool, dtype: Dtype, x: &[u8], sizes: [usize; 2], positions: &[i64], out: &mut [u8]) {
    fn pick<T: Pod + Send + Sync>(pool: &ThreadPool, x: &[u8], [width, k]: [usize; 2], at: &[i64], out: &mut [u8]) {
        let x = cast_slice::<_, T>(x);
        pool.for_each_row(cast_slice_mut::<_, T>(out), k, |row, out| {
            out.iter_mut().zip(&at[row * k..]).for_each(|(out, &at)| *out = x[row * width + at as usize]);
        });
    }
    match dtype.size() {
        1 => pick::<u8>(pool, x, sizes, positions, out),
        2 => pick::<u16>(pool, x, sizes, positions, out),
        4 => pick::<u32>(pool, x, sizes, positions, out),
        _ => pick::<u64>(pool, x, sizes, positions, out),
    }
}

/// An integer that is smaller the earlier `value` comes, with its `position` in the low half.
#[inline(always)]
fn ranked(value: f32, position: usize, descending: bool) -> u64 {
    // Adding zero makes the two zeros one.
    let bits = (value + 0.0).to_bits();
    let ascending = if value.is_nan() { u32::MAX } else { bits ^ ((bits as i32 >> 31) as u32 | 1 << 31) };
    u64::from(if descending { !ascending } else { ascending }) << 32 | position as u64
}

fn first_floats<T: Element>(pool: &ThreadPool, row: &[T], descending: bool, out: &mut [i64]) {
    let k = out.len();
    let mut report = |ranks: &[u64]| out.iter_mut().zip(ranks).for_each(|(out, &rank)| *out = (rank as u32).into());
    if descending && 8 * k < row.len() {
        return report(&with_simd!(pool.instruction_set(), |s| largest(s, row, k)));
    }
    let mut scratch = Scratch::take();
    let [ranks, spare] = scratch.split([2 * row.len(); 2]).map(cast_slice_mut::<f32, u64>);
    ranks
        .iter_mut()
        .zip(row)
        .enumerate()
        .for_each(|(at, (rank, value))| *rank = ranked(value.to_f32(), at, descending));
    report(radix_sort(ranks, spare));
}

/// At least the `k` largest, [`ranked`] and in order. Nearly every vector is passed over by one comparison.
#[inline(always)]
fn largest<S: Simd, T: Element>(s: S, row: &[T], k: usize) -> Vec<u64> {
    let (mut kept, mut bar) = (Vec::with_capacity(2 * (k + S::LANES)), f32::NAN);
    for (vector, values) in row.chunks(S::LANES).enumerate() {
        if s.all_at_most(s.read_or(values, f32::NEG_INFINITY), s.splat(bar)) {
            continue;
        }
        for (at, value) in (vector * S::LANES..).zip(values) {
            let is_beaten = value.to_f32() <= bar;
            if !is_beaten {
                kept.push(ranked(value.to_f32(), at, true));
            }
        }
        if kept.len() >= 2 * k + S::LANES {
            bar = row[*kept.select_nth_unstable(k - 1).1 as u32 as usize].to_f32();
            kept.truncate(k);
        }
    }
    kept.sort_unstable();
    kept
}

/// Sorts `ranks`, whose low halves already ascend, into either slice.
fn radix_sort<'a>(mut ranks: &'a mut [u64], mut spare: &'a mut [u64]) -> &'a [u64] {
    const BITS: usize = 11;
    if ranks.len() < 1 << BITS {
        ranks.sort_unstable();
        return ranks;
    }
    let digit = |rank: u64, pass: usize| (rank >> (32 + pass * BITS)) as usize % (1 << BITS);
    let mut counts = [[0u32; 1 << BITS]; 3];
    for &rank in &*ranks {
        counts.iter_mut().enumerate().for_each(|(pass, counts)| counts[digit(rank, pass)] += 1);
    }
    for (pass, starts) in counts.iter_mut().enumerate() {
        starts.iter_mut().fold(0, |sum, start| sum + std::mem::replace(start, sum));
        for &rank in &*ranks {
            let start = &mut starts[digit(rank, pass)];
            spare[*start as usize] = rank;
            *start += 1;
        }
        std::mem::swap(&mut ranks, &mut spare);
    }
    ranks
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
        let least = logits[sorter.first(Dtype::F32, cast_slice(logits), k, Order::LARGEST)[k - 1]];
        logits.iter_mut().filter(|logit| **logit < least).for_each(|logit| *logit = f32::NEG_INFINITY);
    }
    if let Some(p) = p {
        let left = logits.iter().filter(|&&logit| logit != f32::NEG_INFINITY).count().max(1);
        let order = Order { descending: true, later_first: true };
        let sorted = sorter.first(Dtype::F32, cast_slice(logits), left, order);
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
