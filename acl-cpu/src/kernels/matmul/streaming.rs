//! The product of a few rows: each weight goes from memory to a register once, and is never stored.

use super::Part;
use super::weights::{WeightSource, Weights};
use crate::kernels::element::{Element, Encoding, convert};
use crate::kernels::memory::Scratch;
use crate::kernels::prefetch;
use crate::kernels::simd::{Simd, vectorized};

/// The most rows whose sums fit in registers.
pub(super) const MAX_ROWS: usize = 5;
/// Weights per stream between prefetches: a cache line of 16-bit ones.
const STEP: usize = 32;
/// How far ahead of each stream to prefetch, in bytes, on a core that wants many.
const PREFETCH_DISTANCE: usize = 512;

/// Computes `part`. `fresh_rows` are its rows of `x`, unless the last call left them in `scratch`.
pub(super) fn multiply<S: Simd, T: Element>(
    s: S,
    part: Part<T, Weights<T>>,
    fresh_rows: Option<&[T]>,
    scratch: &mut Scratch,
) {
    let [_, k] = part.weights.shape();
    let [x] = scratch.split([part.rows.len() * k]);
    if let Some(fresh_rows) = fresh_rows {
        vectorized!(s, {
            for (src, dst) in fresh_rows.chunks_exact(k.max(1)).zip(x.chunks_exact_mut(k.max(1))) {
                let whole = k / STEP * STEP;
                for at in (0..whole).step_by(2 * S::LANES) {
                    // SAFETY: a step is a whole number of such pieces.
                    let [a, b] = unsafe { load_two(s, src.as_ptr().add(at)) };
                    s.write(&mut dst[at..], a);
                    s.write(&mut dst[at + S::LANES..], b);
                }
                convert(s, &src[whole..], &mut dst[whole..]);
            }
        });
    }
    // Few streams, or else as many as the registers allow, up to eight.
    let multiply = match (part.rows.len(), const { S::REGISTERS == 32 }, s.prefers_few_streams()) {
        (1, true, true) => multiply_rows::<S, T, 1, 2>,
        (1, false, true) => multiply_rows::<S, T, 1, 3>,
        (1, _, false) => multiply_rows::<S, T, 1, 8>,
        (2, true, true) => multiply_rows::<S, T, 2, 2>,
        (2, true, false) => multiply_rows::<S, T, 2, 8>,
        (2, false, _) => multiply_rows::<S, T, 2, 4>,
        (3, true, true) => multiply_rows::<S, T, 3, 2>,
        (3, true, false) => multiply_rows::<S, T, 3, 7>,
        (3, false, _) => multiply_rows::<S, T, 3, 3>,
        (4, true, false) => multiply_rows::<S, T, 4, 5>,
        (4, ..) => multiply_rows::<S, T, 4, 2>,
        (_, true, _) => multiply_rows::<S, T, MAX_ROWS, 3>,
        (_, false, _) => multiply_rows::<S, T, MAX_ROWS, 2>,
    };
    multiply(s, part, x);
}

/// Two vectors' worth of values. Those of `bf16` come as the even and the odd ones, which takes no shuffle.
///
/// # Safety
/// `2 * LANES` elements must be readable at `src`.
#[inline(always)]
unsafe fn load_two<S: Simd, T: Element>(s: S, src: *const T) -> [S::Vector; 2] {
    // SAFETY: the caller's promise.
    unsafe {
        match T::ENCODING {
            Encoding::Bf16 => s.split_pairs(s.load_bits(src.cast())),
            _ => [s.load(src), s.load(src.add(S::LANES))],
        }
    }
}

fn multiply_rows<S: Simd, T: Element, const ROWS: usize, const STREAMS: usize>(
    s: S,
    mut part: Part<T, Weights<T>>,
    x: &[f32],
) {
    let Part { weights, group, .. } = part;
    let ([_, k], bias) = (weights.shape(), weights.bias(group));
    let x: [&[f32]; ROWS] = std::array::from_fn(|row| &x[row * k..][..k]);
    // Each stream takes its own stretch of the columns, so that it runs on through memory from one to the next.
    // Streams that run out repeat the last column.
    let (first, last, stretch) = (part.columns.start, part.columns.end - 1, part.columns.len().div_ceil(STREAMS));
    vectorized!(s, {
        let (mut indices, mut columns) = ([first; STREAMS], [weights.column(group, first); STREAMS]);
        for offset in 0..stretch {
            for stream in 0..STREAMS {
                indices[stream] = last.min(first + stream * stretch + offset);
                columns[stream] = weights.column(group, indices[stream]);
            }
            // SAFETY: the rows and the columns are all `k` long.
            let sums = unsafe { dot_products(s, x, columns, k) };
            for (&index, sums) in indices.iter().zip(&sums) {
                let bias = bias.map_or(0.0, |bias| bias[index]);
                for (row, sum) in sums.iter().enumerate() {
                    part.output(row, index..index + 1)[0] = T::from_f32(sum + bias);
                }
            }
        }
    });
}

/// # Safety
/// Every row and column must be `k` long.
#[inline(always)]
unsafe fn dot_products<S: Simd, T: Element, const ROWS: usize, const STREAMS: usize>(
    s: S,
    x: [&[f32]; ROWS],
    columns: [&[T]; STREAMS],
    k: usize,
) -> [[f32; ROWS]; STREAMS] {
    let (mut sums, distance) = ([[s.splat(0.0); ROWS]; STREAMS], prefetch::distance(s, PREFETCH_DISTANCE));
    for step in 0..k / STEP {
        for column in columns {
            s.prefetch(column.as_ptr().wrapping_add(step * STEP).cast::<u8>().wrapping_add(distance));
        }
        for piece in 0..STEP / (2 * S::LANES) {
            let at = step * STEP + piece * 2 * S::LANES;
            for (sums, column) in sums.iter_mut().zip(columns) {
                // SAFETY: `at + 2 * LANES` is at most `k`.
                let weights = unsafe { load_two(s, column.as_ptr().add(at)) };
                for (half, weights) in weights.into_iter().enumerate() {
                    for (sum, x) in sums.iter_mut().zip(x) {
                        // SAFETY: as above.
                        *sum = s.mul_add(weights, unsafe { s.load(x.as_ptr().add(at + half * S::LANES)) }, *sum);
                    }
                }
            }
        }
    }
    let mut totals = [[0.0; ROWS]; STREAMS];
    for (totals, sums) in totals.iter_mut().zip(sums) {
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total = s.sum_lanes(sum);
        }
    }
    for at in (k / STEP * STEP..k).step_by(S::LANES) {
        for (totals, column) in totals.iter_mut().zip(columns) {
            let weights = s.read(&column[at..]);
            for (total, x) in totals.iter_mut().zip(x) {
                *total += s.sum_lanes(s.mul(weights, s.read(&x[at..])));
            }
        }
    }
    totals
}
