//! The product of a few rows with int8 `[N, K]` weights, which go from memory to a register once. Lanes lie along `K`.

use std::ops::Range;

use super::QuantisedWeights;
use super::scaling::Scaling;
use crate::kernels::element::{Element, convert};
use crate::kernels::matmul::Part;
use crate::kernels::matmul::streaming::MAX_ROWS;
use crate::kernels::matmul::weights::WeightSource;
use crate::kernels::memory::{CACHE_LINE, Scratch};
use crate::kernels::simd::{MAX_LANES, Simd, vectorized};

/// How far ahead of each stream to prefetch, in bytes.
const PREFETCH_DISTANCE: usize = 512;

/// Computes `part`. `fresh_rows` are its rows of `x`, unless the last call left them in `scratch`.
pub(super) fn multiply<S: Simd, T: Element>(
    s: S,
    part: Part<T, QuantisedWeights<T>>,
    fresh_rows: Option<&[T]>,
    scratch: &mut Scratch,
) {
    let [x] = scratch.split([part.rows.len() * part.weights.k]);
    if let Some(fresh_rows) = fresh_rows {
        vectorized!(s, convert(s, fresh_rows, x));
    }
    match part.rows.len() {
        1 => multiply_rows::<S, T, 1, 4>(s, part, x),
        2 => multiply_rows::<S, T, 2, 3>(s, part, x),
        3 => multiply_rows::<S, T, 3, 2>(s, part, x),
        4 => multiply_rows::<S, T, 4, 2>(s, part, x),
        _ => multiply_rows::<S, T, MAX_ROWS, 2>(s, part, x),
    }
}

/// Reads `STREAMS` columns at once, each from its own stretch of memory. Streams that run out repeat the last column.
fn multiply_rows<S: Simd, T: Element, const ROWS: usize, const STREAMS: usize>(
    s: S,
    mut part: Part<T, QuantisedWeights<T>>,
    x: &[f32],
) {
    let (w, group, Range { start, end }) = (part.weights, part.group, part.columns.clone());
    let (stretch, spans, bias) = ((end - start).div_ceil(STREAMS), w.spans(), w.bias(group));
    vectorized!(s, {
        for step in 0..stretch {
            let column_of = |stream: usize| (end - 1).min(start + stream * stretch + step);
            let mut sums = [[s.splat(0.0); ROWS]; STREAMS];
            for span in 0..spans {
                let depth = span * w.span..w.k.min((span + 1) * w.span);
                let mut columns = [(&[][..], Scaling::<S, T>::new(s, s.splat(0.0), s.splat(0.0))); STREAMS];
                let (mut splits, mut has_offsets) = (true, false);
                for (stream, column) in columns.iter_mut().enumerate() {
                    let index = w.scale_layout.index([w.n, spans], group, column_of(stream), span);
                    let offset = w.offsets.map_or(0.0, |offsets| offsets[index].to_f32());
                    let scaling = Scaling::new(s, s.splat(w.scales[index].to_f32()), s.splat(offset));
                    (splits, has_offsets) = (splits && scaling.splits(), has_offsets || offset != 0.0);
                    *column = (&w.data_from(group, column_of(stream))[depth.clone()], scaling);
                }
                match (splits, has_offsets) {
                    (true, false) => add_span::<S, T, ROWS, STREAMS, true, false>(s, &mut sums, &columns, x, depth),
                    (true, true) => add_span::<S, T, ROWS, STREAMS, true, true>(s, &mut sums, &columns, x, depth),
                    (false, _) => add_span::<S, T, ROWS, STREAMS, false, true>(s, &mut sums, &columns, x, depth),
                }
            }
            for (stream, sums) in sums.into_iter().enumerate() {
                let column = column_of(stream);
                let bias = bias.map_or(0.0, |bias| bias[column]);
                for (row, sum) in sums.into_iter().enumerate() {
                    part.output(row, column..column + 1)[0] = T::from_f32(s.sum_lanes(sum) + bias);
                }
            }
        }
    });
}

/// Adds the products over `depth`, which is what `columns` hold. Every choice of flags that applies gives the same sums.
#[inline(always)]
fn add_span<S: Simd, T: Element, const ROWS: usize, const STREAMS: usize, const SPLITS: bool, const OFFSETS: bool>(
    s: S,
    sums: &mut [[S::Vector; ROWS]; STREAMS],
    columns: &[(&[u8], Scaling<S, T>); STREAMS],
    x: &[f32],
    depth: Range<usize>,
) {
    let (k, whole) = (x.len() / ROWS, depth.len() / S::LANES * S::LANES);
    assert!(depth.end <= k && columns.iter().all(|(bytes, _)| bytes.len() == depth.len()));
    let mut rows = [std::ptr::null(); ROWS];
    for (row, start) in rows.iter_mut().enumerate() {
        *start = x[row * k + depth.start..].as_ptr();
    }
    // Half a line is short enough for the compiler to unroll.
    const PIECE: usize = CACHE_LINE / 2;
    for piece in 0..whole / PIECE {
        for (bytes, _) in columns {
            s.prefetch(bytes.as_ptr().wrapping_add(piece * PIECE).wrapping_add(PREFETCH_DISTANCE));
        }
        for vector in 0..PIECE / S::LANES {
            let at = piece * PIECE + vector * S::LANES;
            // SAFETY: the vector is within `depth`, which the columns and each row were seen to hold.
            unsafe { add_vector::<S, T, ROWS, STREAMS, SPLITS, OFFSETS>(s, sums, columns, rows, at) };
        }
    }
    for at in (whole / PIECE * PIECE..whole).step_by(S::LANES) {
        // SAFETY: as above.
        unsafe { add_vector::<S, T, ROWS, STREAMS, SPLITS, OFFSETS>(s, sums, columns, rows, at) };
    }
    if whole < depth.len() {
        for (sums, (bytes, scaling)) in sums.iter_mut().zip(columns) {
            let weights = scaling.weights::<SPLITS>(s.read(&padded(&bytes[whole..])));
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum = s.mul_add(weights, s.read(&x[row * k..][depth.start + whole..depth.end]), *sum);
            }
        }
    }
}

/// # Safety
/// Each column and row must have a whole vector at `at`.
#[inline(always)]
unsafe fn add_vector<
    S: Simd,
    T: Element,
    const ROWS: usize,
    const STREAMS: usize,
    const SPLITS: bool,
    const OFFSETS: bool,
>(
    s: S,
    sums: &mut [[S::Vector; ROWS]; STREAMS],
    columns: &[(&[u8], Scaling<S, T>); STREAMS],
    rows: [*const f32; ROWS],
    at: usize,
) {
    for (sums, (bytes, scaling)) in sums.iter_mut().zip(columns) {
        // SAFETY: the caller's promise.
        unsafe {
            let q = s.load_integers(bytes.as_ptr().add(at).cast());
            let weights = if OFFSETS { scaling.weights::<SPLITS>(q) } else { scaling.split(q) };
            for (sum, row) in sums.iter_mut().zip(rows) {
                *sum = s.mul_add(weights, s.load(row.add(at)), *sum);
            }
        }
    }
}

/// Repeats the last integer, whose weight is finite if the real ones are.
#[cold]
fn padded(bytes: &[u8]) -> [f32; MAX_LANES] {
    std::array::from_fn(|lane| f32::from(bytes[lane.min(bytes.len() - 1)] as i8))
}
