//! Int8 rows times int8 weights, summed exactly in `i32`, which wraps as it does on a card.

use std::ops::Range;

use super::weights::WeightLayout;
use super::{Part, share_parts};
use crate::kernels::ThreadPool;
use crate::kernels::memory::Scratch;
use crate::kernels::simd::{MAX_LANES, Simd, vectorized, with_backend};

/// The most rows whose sums fit in registers.
const TILE_ROWS: usize = 5;
/// The weights that meet every tile of rows in turn, in bytes: few enough to stay in the second-level cache.
const CHUNK_BYTES: usize = 128 << 10;
/// Weights per stream between prefetches: a cache line.
const STEP: usize = 64;
/// How far ahead of each stream to prefetch, in bytes.
const PREFETCH_DISTANCE: usize = 512;

/// One int8 matrix, or one per group of rows, back to back.
#[derive(Clone, Copy)]
pub struct IntegerWeights<'a> {
    /// `N * K` elements per group.
    pub data: &'a [i8],
    /// The order of each matrix's axes.
    pub layout: WeightLayout,
    /// Output width.
    pub n: usize,
    /// Input width, above 0.
    pub k: usize,
}

/// Neighbouring outputs of one row, and the sums that they are made from.
pub struct Outputs<'a, T> {
    /// The matrix that the row met.
    pub group: usize,
    /// Counted over all groups.
    pub row: usize,
    /// Which of the `N`.
    pub columns: Range<usize>,
    /// One per column.
    pub sums: &'a [i32],
    /// One per column.
    pub out: &'a mut [T],
}

/// Multiplies the next `group_rows[g]` rows of `x` by matrix `g`, and has `finish` turn the sums into outputs. Rows
/// past the total are left untouched.
pub fn integer_matmul<T: Send>(
    pool: &ThreadPool,
    x: &[i8],
    w: IntegerWeights,
    group_rows: &[usize],
    out: &mut [T],
    finish: &(dyn Fn(Outputs<T>) + Sync),
) {
    with_backend!(pool.instruction_set(), |s| {
        share_parts(s, pool, x, (&w, [w.n, w.k]), group_rows, out, |part, fresh_rows, scratch| {
            multiply(s, part, fresh_rows, scratch, finish);
        });
    });
}

/// Computes `part`. `fresh_rows` are its rows of `x`, unless the last call left them in `scratch`.
fn multiply<S: Simd, T>(
    s: S,
    mut part: Part<T, IntegerWeights>,
    fresh_rows: Option<&[i8]>,
    scratch: &mut Scratch,
    finish: &(dyn Fn(Outputs<T>) + Sync),
) {
    let (IntegerWeights { data, layout, n, k }, group, rows) = (*part.weights, part.group, part.rows.len());
    let matrix = &data[group * n * k..][..n * k];
    let chunk = if rows <= TILE_ROWS { n } else { (CHUNK_BYTES / k).max(4) };
    // Rows are kept as `i16`, padded with zeros to whole steps.
    let stride = k.next_multiple_of(STEP);
    let [x, sums] = scratch.split([rows * stride / 2, TILE_ROWS * chunk]);
    let (x, sums): (&mut [i16], &mut [i32]) = (bytemuck::cast_slice_mut(x), bytemuck::cast_slice_mut(sums));
    for (src, dst) in fresh_rows.unwrap_or_default().chunks_exact(k).zip(x.chunks_exact_mut(stride)) {
        dst.iter_mut().zip(src).for_each(|(wide, &narrow)| *wide = narrow.into());
        dst[k..].fill(0);
    }

    for start in part.columns.clone().step_by(chunk) {
        let columns = start..part.columns.end.min(start + chunk);
        for (tile, x) in x.chunks(TILE_ROWS * stride).enumerate() {
            let sums = &mut sums[..x.len() / stride * columns.len()];
            match (layout, x.len() / stride) {
                (WeightLayout::Kn, _) => add_up_rows(x, &matrix[start..], [n, k], sums),
                (_, 1) => dot_products::<S, 1, 4>(s, x, &matrix[start * k..], k, sums),
                (_, 2) => dot_products::<S, 2, 4>(s, x, &matrix[start * k..], k, sums),
                (_, 3) => dot_products::<S, 3, 3>(s, x, &matrix[start * k..], k, sums),
                (_, 4) => dot_products::<S, 4, 2>(s, x, &matrix[start * k..], k, sums),
                _ => dot_products::<S, TILE_ROWS, 2>(s, x, &matrix[start * k..], k, sums),
            }
            for (sums, index) in sums.chunks_exact(columns.len()).zip(tile * TILE_ROWS..) {
                let (row, out) = (part.rows.start + index, part.output(index, columns.clone()));
                finish(Outputs { group, row, columns: columns.clone(), sums, out });
            }
        }
    }
}

/// Fills `out` (`[row, column]`) from the first columns of `[K, N]` weights.
fn add_up_rows(x: &[i16], weights: &[i8], [n, k]: [usize; 2], out: &mut [i32]) {
    let rows = x.chunks_exact(k.next_multiple_of(STEP));
    out.fill(0);
    for (sums, x) in out.chunks_exact_mut(out.len() / rows.len()).zip(rows) {
        for (&x, weights) in x.iter().zip(weights.chunks(n)) {
            for (sum, &weight) in sums.iter_mut().zip(weights) {
                *sum = sum.wrapping_add(i32::from(x) * i32::from(weight));
            }
        }
    }
}

/// Fills `out` (`[row, column]`) from the first columns of `[N, K]` weights. Each stream takes its own stretch of them.
fn dot_products<S: Simd, const ROWS: usize, const STREAMS: usize>(
    s: S,
    x: &[i16],
    weights: &[i8],
    k: usize,
    out: &mut [i32],
) {
    let (width, stride) = (out.len() / ROWS, k.next_multiple_of(STEP));
    let stretch = width.div_ceil(STREAMS);
    assert!(x.len() == ROWS * stride && weights.len() >= width * k);
    // SAFETY: the assertion covers every step of the rows and every whole step of the columns.
    vectorized!(s, unsafe {
        let (x, stride, k) = (x.as_ptr(), stride, k);
        for offset in 0..stretch {
            // Streams that run out repeat the last column.
            let column_of = |stream: usize| (width - 1).min(stream * stretch + offset);
            let (mut sums, mut columns) = ([[s.splat(0.0); ROWS]; STREAMS], [weights.as_ptr(); STREAMS]);
            for (stream, column) in columns.iter_mut().enumerate() {
                *column = column.add(column_of(stream) * k);
            }
            for step in 0..k / STEP {
                for column in columns {
                    s.prefetch(column.wrapping_add(step * STEP + PREFETCH_DISTANCE).cast());
                }
                add_step(s, &mut sums, x, stride, columns, step * STEP);
            }
            if k < stride {
                let mut tails = [[0; STEP]; STREAMS];
                for (tail, column) in tails.iter_mut().zip(&mut columns) {
                    tail[..k % STEP].copy_from_slice(std::slice::from_raw_parts(column.add(stride - STEP), k % STEP));
                    *column = tail.as_ptr();
                }
                add_step(s, &mut sums, x.add(stride - STEP), stride, columns, 0);
            }
            for (stream, sums) in sums.iter().enumerate() {
                for (row, &sum) in sums.iter().enumerate() {
                    let mut lanes = [0.0f32; MAX_LANES];
                    s.write(&mut lanes, sum);
                    let lanes: [i32; MAX_LANES] = bytemuck::cast(lanes);
                    out[row * width + column_of(stream)] = lanes.into_iter().fold(0, i32::wrapping_add);
                }
            }
        }
    });
}

/// # Safety
/// A step must be readable from `at` in each column, and in each row of `x`, which are `stride` apart.
#[inline(always)]
unsafe fn add_step<S: Simd, const ROWS: usize, const STREAMS: usize>(
    s: S,
    sums: &mut [[S::Vector; ROWS]; STREAMS],
    x: *const i16,
    stride: usize,
    columns: [*const i8; STREAMS],
    at: usize,
) {
    for vector in 0..STEP / (2 * S::LANES) {
        let at = at + vector * 2 * S::LANES;
        for (sums, column) in sums.iter_mut().zip(columns) {
            // SAFETY: the caller's promise.
            unsafe {
                let weights = s.load_integer_pairs(column.add(at));
                for (row, sum) in sums.iter_mut().enumerate() {
                    *sum = s.mul_add_integer_pairs(weights, s.load_bits(x.add(row * stride + at).cast()), *sum);
                }
            }
        }
    }
}
