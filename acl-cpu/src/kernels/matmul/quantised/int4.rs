//! The product of a few rows with int4 `[N, K]` weights, which go from memory to a register once.
//!
//! Each lane has its own column, so a span's scales are one vector and no sum crosses lanes. A vector of columns is a
//! *strip*. Where its offsets are zero and its scales so short that no weight needs rounding, a scale is applied once to
//! the sum over a run. Strips start at multiples of the lanes, so that choice does not depend on the number of threads.

use super::QuantisedWeights;
use super::fields::Fields;
use super::runs::{self, FIELDS, Floats, Integers, RUN, WORDS};
use super::scaling::{Scaling, dropped_bits};
use super::staging::stage;
use crate::kernels::matmul::Part;
use crate::kernels::matmul::streaming::MAX_ROWS;
use crate::kernels::matmul::weights::WeightSource;
use crate::kernels::memory::{CACHE_LINE, Scratch};
use crate::kernels::simd::{MAX_LANES, Simd, vectorized};
use crate::kernels::{Element, WeightLayout};

const RUN_BYTES: usize = RUN / 2;
const SIGN_BIT: u32 = 1 << 31;
const NIBBLE_SIGN_BITS: u32 = 0x8888_8888;

/// The bits that a scale must not have if its product with every int4 is to be exact in `T`: the last three of its
/// significand, and the one that makes it 2 or more, beyond which there could be an overflow.
const fn inexact_bits<T: Element>() -> u32 {
    1 << 30 | ((8 << dropped_bits::<T>()) - 1)
}

/// Computes `part`. `fresh_rows` are its rows of `x`, unless the last call left them in `scratch`.
pub(super) fn multiply<S: Simd, T: Element>(
    s: S,
    part: Part<T, QuantisedWeights<T>>,
    fresh_rows: Option<&[T]>,
    scratch: &mut Scratch,
) {
    let (w, rows) = (part.weights, part.rows.len());
    let (runs, staged) = (w.k.div_ceil(RUN), w.spans() * S::LANES);
    let [floats, integers, scales, offsets] = scratch.split([
        runs * rows * size_of::<Floats>() / 4,
        if uses_integers::<S>(rows) { runs * size_of::<Integers>() / 4 } else { 0 },
        staged,
        staged,
    ]);
    let (floats, integers) = (bytemuck::cast_slice_mut(floats), bytemuck::cast_slice_mut(integers));
    if let Some(fresh_rows) = fresh_rows {
        runs::arrange(s, fresh_rows, w.k, floats, integers);
        offsets.fill(0.0);
    }
    let multiply_rows = match rows {
        1 => multiply_rows::<S, T, 1>,
        2 => multiply_rows::<S, T, 2>,
        3 => multiply_rows::<S, T, 3>,
        4 => multiply_rows::<S, T, 4>,
        _ => multiply_rows::<S, T, MAX_ROWS>,
    };
    multiply_rows(s, part, floats, integers, [scales, offsets]);
}

/// With more rows, converting the weights once for all of them is as fast.
const fn uses_integers<S: Simd>(rows: usize) -> bool {
    S::HAS_LIMB_PRODUCT && rows == 1
}

fn multiply_rows<S: Simd, T: Element, const ROWS: usize>(
    s: S,
    mut part: Part<T, QuantisedWeights<T>>,
    floats: &[Floats],
    integers: &[Integers],
    [scales, offsets]: [&mut [f32]; 2],
) {
    let (w, group, floats) = (part.weights, part.group, floats.as_chunks::<ROWS>().0);
    vectorized!(s, {
        for first in part.columns.clone().step_by(S::LANES) {
            let columns = first..part.columns.end.min(first + S::LANES);
            let mut inexact =
                s.masked_integer(stage(s, w, w.scales, group, columns.clone(), scales), inexact_bits::<T>());
            if let Some(values) = w.offsets {
                let bits = stage(s, w, values, group, columns.clone(), offsets);
                inexact = s.add(inexact, s.masked_integer(bits, !SIGN_BIT));
            }
            let strip = Strip::new::<S, T>(w, group, first, columns.len());
            let sums = if s.all_at_most(inexact, s.splat(0.0)) {
                scale_sums(s, &strip, floats, integers, scales)
            } else {
                scale_weights::<S, T, ROWS>(s, &strip, floats, scales, offsets)
            };
            let bias = match w.bias(group) {
                Some(bias) => s.read(&bias[columns.clone()]),
                None => s.splat(0.0),
            };
            for (row, sums) in sums.into_iter().enumerate() {
                s.write(part.output(row, columns.clone()), s.add(sums, bias));
            }
        }
    });
}

/// The weights of at most a vector of columns.
struct Strip<'a> {
    data: &'a [u8],
    column_bytes: usize,
    /// The runs that every lane has in full.
    whole_runs: usize,
    runs_per_span: usize,
    /// Scales and offsets that later strips will need, of which each run prefetches a piece, and the bytes between pieces.
    upcoming: ([*const u8; 2], usize),
}

impl<'a> Strip<'a> {
    #[inline(always)]
    fn new<S: Simd, T: Element>(w: &'a QuantisedWeights<T>, group: usize, first: usize, columns: usize) -> Self {
        let (column_bytes, spans, runs_per_span) = (w.k / 2, w.spans(), w.span.div_ceil(RUN));
        let (ahead, step) = match w.scale_layout {
            WeightLayout::Kn => (CACHE_LINE / size_of::<T>(), w.n),
            WeightLayout::Nk => (2 * S::LANES, S::LANES),
        };
        let index = w.scale_layout.index([w.n, spans], group, first + ahead, 0);
        let upcoming = [w.scales, w.offsets.unwrap_or(w.scales)].map(|all| all.as_ptr().wrapping_add(index).cast());
        Self {
            data: &w.data_from(group, first)[..columns * column_bytes],
            column_bytes,
            whole_runs: if columns == S::LANES { column_bytes / RUN_BYTES } else { 0 },
            runs_per_span,
            upcoming: (upcoming, step * size_of::<T>()),
        }
    }

    /// Reads a run, and prefetches as much of the next strip.
    #[inline(always)]
    fn words<S: Simd>(&self, s: S, run: usize, span: usize) -> [S::Vector; WORDS] {
        let next = self.data.as_ptr_range().end.wrapping_add(run * RUN_BYTES * S::LANES);
        for line in 0..RUN_BYTES * S::LANES / CACHE_LINE {
            s.prefetch(next.wrapping_add(line * CACHE_LINE));
        }
        for values in self.upcoming.0 {
            s.prefetch(values.wrapping_add(span * self.upcoming.1));
        }
        // SAFETY: every lane has a whole run in `data`, or else in the padded copy.
        unsafe {
            if run < self.whole_runs {
                s.load_words_across(self.data.as_ptr().add(run * RUN_BYTES), self.column_bytes)
            } else {
                s.load_words_across(padded(self.data, self.column_bytes, run).as_flattened().as_ptr(), RUN_BYTES)
            }
        }
    }
}

/// A short run repeats its last integer, whose weight is finite if the real ones are.
#[cold]
#[inline(never)]
fn padded(data: &[u8], column_bytes: usize, run: usize) -> [[u8; RUN_BYTES]; MAX_LANES] {
    let mut lanes = [[0; RUN_BYTES]; MAX_LANES];
    for (lane, column) in lanes.iter_mut().zip(data.chunks_exact(column_bytes)) {
        let filler = (column[column_bytes - 1] >> 4) * 0x11;
        *lane = std::array::from_fn(|at| column.get(run * RUN_BYTES + at).copied().unwrap_or(filler));
    }
    lanes
}

/// For weights that are exactly `q * scale`.
#[inline(always)]
fn scale_sums<S: Simd, const ROWS: usize>(
    s: S,
    strip: &Strip,
    floats: &[[Floats; ROWS]],
    integers: &[Integers],
    scales: &[f32],
) -> [S::Vector; ROWS] {
    let (mut totals, mut span, mut span_end) = ([s.splat(0.0); ROWS], 0, strip.runs_per_span);
    for (run, x) in floats.iter().enumerate() {
        if run == span_end {
            (span, span_end) = (span + 1, span_end + strip.runs_per_span);
        }
        let (mut words, scales) = (strip.words(s, run, span), s.read(&scales[span * S::LANES..][..S::LANES]));
        if uses_integers::<S>(ROWS) && integers[run].unit != 0 {
            let Integers { limbs, start, unit } = &integers[run];
            for word in &mut words {
                *word = s.flip_bits(*word, NIBBLE_SIGN_BITS);
            }
            let sums = s.mul(s.limb_product(words, limbs, *start), s.splat(f32::from_bits(*unit)));
            totals[0] = s.mul_add(sums, scales, totals[0]);
            continue;
        }
        for (word, words) in words.into_iter().enumerate() {
            let (words, mut sums) = (Fields::<4>::unsigned(s, words), totals);
            for (sum, x) in sums.iter_mut().zip(x) {
                *sum = s.splat(x.starts[word]);
            }
            for field in 0..FIELDS {
                let values = Fields::<4>::value(s, words, field);
                for (sum, x) in sums.iter_mut().zip(x) {
                    *sum = s.mul_add(values, s.splat(x.in_units[word * FIELDS + field]), *sum);
                }
            }
            for (total, sum) in totals.iter_mut().zip(sums) {
                *total = s.mul_add(sum, scales, *total);
            }
        }
    }
    totals
}

/// For any scales and offsets: each weight is rounded.
#[inline(always)]
fn scale_weights<S: Simd, T: Element, const ROWS: usize>(
    s: S,
    strip: &Strip,
    floats: &[[Floats; ROWS]],
    scales: &[f32],
    offsets: &[f32],
) -> [S::Vector; ROWS] {
    let mut totals = [s.splat(0.0); ROWS];
    for (span, floats) in floats.chunks(strip.runs_per_span).enumerate() {
        let scaling = Scaling::<S, T>::new(s, s.read(&scales[span * S::LANES..]), s.read(&offsets[span * S::LANES..]));
        let splits = scaling.splits();
        for (run, x) in floats.iter().enumerate() {
            let words = strip.words(s, span * strip.runs_per_span + run, span);
            if splits {
                add_run::<S, T, ROWS, true>(s, &mut totals, &scaling, words, x);
            } else {
                add_run::<S, T, ROWS, false>(s, &mut totals, &scaling, words, x);
            }
        }
    }
    totals
}

#[inline(always)]
fn add_run<S: Simd, T: Element, const ROWS: usize, const SPLITS: bool>(
    s: S,
    totals: &mut [S::Vector; ROWS],
    scaling: &Scaling<S, T>,
    words: [S::Vector; WORDS],
    x: &[Floats; ROWS],
) {
    for (word, words) in words.into_iter().enumerate() {
        // Sums of their own, so that neighbouring words need not wait for each other.
        let (words, mut sums) = (Fields::<4>::unsigned(s, words), [s.splat(0.0); ROWS]);
        for field in 0..FIELDS {
            let weights = scaling.field::<4, SPLITS>(words, field);
            for (sum, x) in sums.iter_mut().zip(x) {
                *sum = s.mul_add(weights, s.splat(x.values[word * FIELDS + field]), *sum);
            }
        }
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total = s.add(*total, sum);
        }
    }
}
