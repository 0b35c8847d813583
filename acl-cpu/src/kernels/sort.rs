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

/// An integer that is smaller the earlier `value` comes.
#[inline(always)]
fn rank(value: f32, descending: bool) -> u32 {
    // Adding zero makes the two zeros one.
    let bits = (value + 0.0).to_bits();
    let ascending = if value.is_nan() { u32::MAX } else { bits ^ ((bits as i32 >> 31) as u32 | 1 << 31) };
    if descending { !ascending } else { ascending }
}

fn first_floats<T: Element>(pool: &ThreadPool, row: &[T], descending: bool, out: &mut [i64]) {
    if descending && 8 * out.len() < row.len() {
        let largest = with_simd!(pool.instruction_set(), |s| largest(s, row, out.len()));
        out.iter_mut().zip(largest).for_each(|(out, (_, position))| *out = position.into());
    } else {
        counting_sort(row, descending, out);
    }
}

/// The ranks and positions of at least the `k` largest, in order. Nearly every vector is passed over by one comparison.
#[inline(always)]
fn largest<S: Simd, T: Element>(s: S, row: &[T], k: usize) -> Vec<(u32, u32)> {
    let (mut kept, mut bar) = (Vec::with_capacity(2 * (k + S::LANES)), f32::NAN);
    for (vector, values) in row.chunks(S::LANES).enumerate() {
        if s.all_at_most(s.read_or(values, f32::NEG_INFINITY), s.splat(bar)) {
            continue;
        }
        for (at, value) in (vector * S::LANES..).zip(values) {
            let is_beaten = value.to_f32() <= bar;
            if !is_beaten {
                kept.push((rank(value.to_f32(), true), at as u32));
            }
        }
        if kept.len() >= 2 * k + S::LANES {
            bar = row[kept.select_nth_unstable(k - 1).1.1 as usize].to_f32();
            kept.truncate(k);
        }
    }
    kept.sort_unstable();
    kept
}

/// Sorts only the distinct values, and deals the positions out among them. A vocabulary's logits have 16 bits, so they and
/// whatever is made of them take a few thousand values, whose table stays in the cache.
fn counting_sort<T: Element>(row: &[T], descending: bool, out: &mut [i64]) {
    const CACHED_SLOTS: usize = 1 << 15;
    let enough = (2 * row.len()).next_power_of_two();
    if !try_counting_sort(row, descending, enough.min(CACHED_SLOTS), out) {
        try_counting_sort(row, descending, enough, out);
    }
}

/// It gives up if the distinct values fill more than half of `size` slots, which is a power of two.
fn try_counting_sort<T: Element>(row: &[T], descending: bool, size: usize, out: &mut [i64]) -> bool {
    let mut scratch = Scratch::take();
    let [table, keys, places] = scratch.split([2 * size, row.len(), row.len()]).map(cast_slice_mut::<f32, u32>);
    table.fill(0);
    keys.iter_mut().zip(row).for_each(|(key, value)| *key = rank(value.to_f32(), descending));

    // A hash table of ranks and their counts. Each key turns into its slot, and gets its place among its equals.
    let (table, mut distinct, shift) = (table.as_chunks_mut::<2>().0, Vec::new(), 64 - size.ilog2());
    for (key, place) in keys.iter_mut().zip(places.iter_mut()) {
        let mut slot = (u64::from(*key).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> shift) as usize;
        while table[slot][0] != *key && table[slot][1] != 0 {
            slot = (slot + 1) & (size - 1);
        }
        let [rank, count] = &mut table[slot];
        if *count == 0 {
            *rank = *key;
            distinct.push((*key, slot));
            if 2 * distinct.len() > size {
                return false;
            }
        }
        (*key, *place) = (slot as u32, *count);
        *count += 1;
    }

    distinct.sort_unstable();
    distinct.into_iter().fold(0, |start, (_, slot)| start + std::mem::replace(&mut table[slot][1], start));
    // With every place known first, no scattered write waits for another.
    places.iter_mut().zip(keys.iter()).for_each(|(place, &slot)| *place += table[slot as usize][1]);
    for (position, &place) in (0..).zip(places.iter()) {
        if let Some(out) = out.get_mut(place as usize) {
            *out = position;
        }
    }
    true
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
