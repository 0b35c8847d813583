//! The product of a few rows with int4 `[N, K]` weights, which go from memory to a register once.
//!
//! Each lane has its own column, so a span's scales are one vector and no sum crosses lanes. A vector of columns is a
//! *strip*. Where its offsets are zero and its scales so short that no weight needs rounding, a scale is applied once to
//! the sum over a run. Other strips go to `lookup`. Strips start at multiples of the lanes, so that choice does not
//! depend on the number of threads.

use super::fields::Fields;
use super::runs::{self, FIELDS, Floats, Integers, RUN, WORDS};
use super::scaling::dropped_bits;
use super::staging::{Table, stage};
use super::strip::Strip;
use super::{QuantisedWeights, lookup};
use crate::kernels::matmul::Part;
use crate::kernels::matmul::streaming::MAX_ROWS;
use crate::kernels::matmul::weights::WeightSource;
use crate::kernels::memory::Scratch;
use crate::kernels::simd::{Simd, vectorized};
use crate::kernels::{Element, WeightLayout};

const SIGN_BIT: u32 = 1 << 31;
const NIBBLE_SIGN_BITS: u32 = 0x8888_8888;

/// The bits that a scale must not have if its product with every int4 is to be exact in `T`: the last three of its
/// significand, and the one that makes it 2 or more, beyond which there could be an overflow.
const fn inexact_bits<T: Element>() -> u32 {
    1 << 30 | ((8 << dropped_bits::<T>()) - 1)
}

/// Whether every weight is exactly `q * scale`, given the bits that are set in any scale and in any offset.
#[inline(always)]
fn are_exact<S: Simd, T: Element>(s: S, [scales, offsets]: [S::Vector; 2]) -> bool {
    let inexact = s.add(s.masked_integer(scales, inexact_bits::<T>()), s.masked_integer(offsets, !SIGN_BIT));
    s.all_at_most(inexact, s.splat(0.0))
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
    let [floats, integers, scales, offsets, padded] = scratch.split([
        runs * rows * size_of::<Floats>() / 4,
        if uses_integers::<S>(rows) { runs * size_of::<Integers>() / 4 } else { 0 },
        staged,
        staged,
        runs * WORDS * S::LANES,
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
    multiply_rows(s, part, floats, integers, [scales, offsets, padded]);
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
    [scales, offsets, padded]: [&mut [f32]; 3],
) {
    let (w, group, floats) = (part.weights, part.group, floats.as_chunks::<ROWS>().0);
    let (spans, runs_per_span) = (w.spans(), w.span.div_ceil(RUN));
    // Experts' scales are a row apart for each span, and staging them waits for every load. So they are read as the
    // sums go, where the first span's are exact, until that has once been in vain.
    let mut in_place = w.offsets.filter(|_| ROWS == 1 && w.scale_layout == WeightLayout::Kn);
    vectorized!(s, {
        for first in part.columns.clone().step_by(S::LANES) {
            let columns = first..part.columns.end.min(first + S::LANES);
            let strip = Strip::new(s, w, group, columns.clone(), spans, bytemuck::cast_slice_mut(padded));
            let sums = 'sums: {
                if ROWS == 1
                    && columns.len() == S::LANES
                    && let Some(stored_offsets) = in_place
                    && let start = w.scale_layout.index([w.n, spans], group, first, 0)
                    && are_exact::<S, T>(s, [s.read(&w.scales[start..]), s.read(&stored_offsets[start..])])
                {
                    let range = start..start + (spans - 1) * w.n + S::LANES;
                    let mut table = Table::new(s, &w.scales[range.clone()], Some(&stored_offsets[range]), w.n);
                    // SAFETY: there is a run of `x` for each run of the strip, and a vector in the table for each span.
                    let sums = unsafe { scale_sums(s, strip, runs_per_span, floats, integers, &mut table) };
                    if are_exact::<S, T>(s, table.bits) {
                        break 'sums sums;
                    }
                    in_place = None;
                }
                let mut bits = [stage(s, w, w.scales, group, columns.clone(), scales), s.splat(0.0)];
                if let Some(values) = w.offsets {
                    bits[1] = stage(s, w, values, group, columns.clone(), offsets);
                }
                // SAFETY: as above, with the vectors that were just staged.
                unsafe {
                    if are_exact::<S, T>(s, bits) {
                        let mut table = Table::new(s, scales, None, S::LANES);
                        scale_sums(s, strip, runs_per_span, floats, integers, &mut table)
                    } else {
                        lookup::multiply::<S, T, ROWS>(s, strip, runs_per_span, floats, [scales, offsets])
                    }
                }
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

/// For weights that are exactly `q * scale`.
///
/// # Safety
/// `strip` must have as many runs as `floats`, and so must `integers` if they are used. `table` must have a vector for
/// each span.
#[inline(always)]
unsafe fn scale_sums<S: Simd, E: Element, const ROWS: usize>(
    s: S,
    mut strip: Strip,
    runs_per_span: usize,
    floats: &[[Floats; ROWS]],
    integers: &[Integers],
    table: &mut Table<S, E>,
) -> [S::Vector; ROWS] {
    let (mut totals, mut runs_left, mut scales) = ([s.splat(0.0); ROWS], 0, s.splat(0.0));
    for (run, x) in floats.iter().enumerate() {
        if runs_left == 0 {
            strip.begin_span(s);
            // SAFETY: the caller's promise.
            scales = unsafe { table.next(s) };
            runs_left = runs_per_span;
        }
        runs_left = runs_left.wrapping_sub(1);
        // SAFETY: the caller's promise.
        let (mut words, integers) =
            unsafe { (strip.across(s, run), uses_integers::<S>(ROWS).then(|| integers.get_unchecked(run))) };
        if let Some(Integers { limbs, start, unit, fits: 1 }) = integers {
            for word in &mut words {
                *word = s.flip_bits(*word, NIBBLE_SIGN_BITS);
            }
            let sums = s.mul(s.limb_product(words, limbs, *start), s.splat(*unit));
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
