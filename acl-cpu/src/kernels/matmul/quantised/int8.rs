//! The product of a few rows with int8 `[N, K]` weights, which go from memory to a register once. Lanes lie along `K`.

use std::ops::Range;

use super::QuantisedWeights;
use super::scaling::Scaling;
use crate::kernels::element::{Element, convert};
use crate::kernels::matmul::Part;
use crate::kernels::matmul::streaming::MAX_ROWS;
use crate::kernels::matmul::weights::{WeightLayout, WeightSource};
use crate::kernels::memory::{CACHE_LINE, Scratch};
use crate::kernels::prefetch;
use crate::kernels::simd::{MAX_LANES, Simd, vectorized};

/// How far ahead of each stream to prefetch, in bytes, on a core that wants many.
const PREFETCH_DISTANCE: usize = 1024;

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
        1 if const { S::REGISTERS == 32 } && s.prefers_few_streams() => multiply_rows::<S, T, 1, 3>(s, part, x),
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
    let (stretch, bias) = ((end - start).div_ceil(STREAMS), w.bias(group));
    vectorized!(s, {
        let (splits, has_offsets) = survey(s, w, group, start..end);
        for step in 0..stretch {
            let mut columns = [0; STREAMS];
            for (stream, column) in columns.iter_mut().enumerate() {
                *column = (end - 1).min(start + stream * stretch + step);
            }
            let sums = match (splits, has_offsets) {
                (true, false) => sum_columns::<S, T, ROWS, STREAMS, true, false>(s, w, group, columns, x),
                (true, true) => sum_columns::<S, T, ROWS, STREAMS, true, true>(s, w, group, columns, x),
                (false, _) => sum_columns::<S, T, ROWS, STREAMS, false, true>(s, w, group, columns, x),
            };
            for row in 0..ROWS {
                let mut four = [s.splat(0.0); 4];
                for (vector, sums) in four.iter_mut().zip(&sums) {
                    *vector = sums[row];
                }
                for (column, sum) in columns.into_iter().zip(s.sum_four(four)) {
                    part.output(row, column..column + 1)[0] = T::from_f32(sum + bias.map_or(0.0, |bias| bias[column]));
                }
            }
        }
    });
}

/// Whether every scale and offset of `columns` [splits](Scaling::splits), and whether any offset is not zero.
#[inline(always)]
fn survey<S: Simd, T: Element>(s: S, w: &QuantisedWeights<T>, group: usize, columns: Range<usize>) -> (bool, bool) {
    let (spans, mut splits, mut has_offsets) = (w.spans(), true, false);
    let (pieces, len) = match w.scale_layout {
        WeightLayout::Nk => (1, columns.len() * spans),
        WeightLayout::Kn => (spans, columns.len()),
    };
    for piece in 0..pieces {
        let first = w.scale_layout.index([w.n, spans], group, columns.start, piece);
        for at in (first..first + len).step_by(S::LANES) {
            let offsets = match w.offsets {
                Some(offsets) => s.read(&offsets[at..first + len]),
                None => s.splat(0.0),
            };
            splits &= Scaling::<S, T>::new(s, s.read(&w.scales[at..first + len]), offsets).splits();
            has_offsets |= !s.all_at_most(s.max(offsets, s.sub(s.splat(0.0), offsets)), s.splat(0.0));
        }
    }
    (splits, has_offsets)
}

/// Every choice of flags that applies gives the same sums.
#[inline(always)]
fn sum_columns<
    S: Simd,
    T: Element,
    const ROWS: usize,
    const STREAMS: usize,
    const SPLITS: bool,
    const OFFSETS: bool,
>(
    s: S,
    w: &QuantisedWeights<T>,
    group: usize,
    indices: [usize; STREAMS],
    x: &[f32],
) -> [[S::Vector; ROWS]; STREAMS] {
    // The usual case is spared a division.
    let (mut sums, spans) = ([[s.splat(0.0); ROWS]; STREAMS], if w.span >= w.k { 1 } else { w.spans() });
    for span in 0..spans {
        let depth = span * w.span..w.k.min((span + 1) * w.span);
        let mut columns = [(&[][..], Scaling::<S, T>::new(s, s.splat(0.0), s.splat(0.0))); STREAMS];
        for (column, index) in columns.iter_mut().zip(indices) {
            let at = w.scale_layout.index([w.n, spans], group, index, span);
            let offset = w.offsets.filter(|_| OFFSETS).map_or(0.0, |offsets| offsets[at].to_f32());
            let scaling = Scaling::new(s, s.splat(w.scales[at].to_f32()), s.splat(offset));
            *column = (&w.data[(group * w.n + index) * w.k..][depth.clone()], scaling);
        }
        add_span::<S, T, ROWS, STREAMS, SPLITS, OFFSETS>(s, &mut sums, &columns, x, depth);
    }
    sums
}

/// Adds the products over `depth`, which is what `columns` hold.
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
    // Four vectors are few enough for the compiler to unroll.
    let (piece_len, distance) = (CACHE_LINE.min(4 * S::LANES), prefetch::distance(s, PREFETCH_DISTANCE));
    for piece in 0..whole / piece_len {
        for (bytes, _) in columns {
            s.prefetch(bytes.as_ptr().wrapping_add(piece * piece_len).wrapping_add(distance));
        }
        for vector in 0..piece_len / S::LANES {
            let at = piece * piece_len + vector * S::LANES;
            // SAFETY: the vector is within `depth`, which the columns and each row were seen to hold.
            unsafe { add_vector::<S, T, ROWS, STREAMS, SPLITS, OFFSETS>(s, sums, columns, rows, at) };
        }
    }
    for at in (whole / piece_len * piece_len..whole).step_by(S::LANES) {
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
