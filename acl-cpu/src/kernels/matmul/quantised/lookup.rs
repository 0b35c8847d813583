//! Int4 weights that need rounding. A span has only sixteen different ones, so each is rounded once and looked up.
//!
//! Lanes lie along `K`, and neighbouring columns go in step so that their sums hide each other's latency.

use super::runs::{Floats, RUN};
use super::scaling::Scaling;
use super::strip::Strip;
use crate::kernels::Element;
use crate::kernels::simd::{MAX_LANES, Simd, Table};

const COLUMNS: usize = 2;
const NIBBLE_VALUES: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., -8., -7., -6., -5., -4., -3., -2., -1.];

/// Each row's sums with the columns of `strip`, whose scales and offsets are staged as `[span, lane]`.
///
/// # Safety
/// `strip` must have as many runs as `floats`.
#[inline(always)]
pub(super) unsafe fn multiply<S: Simd, T: Element, const ROWS: usize>(
    s: S,
    mut strip: Strip,
    runs_per_span: usize,
    floats: &[[Floats; ROWS]],
    [scales, offsets]: [&[f32]; 2],
) -> [S::Vector; ROWS] {
    let mut splits = true;
    for (scales, offsets) in scales.chunks_exact(S::LANES).zip(offsets.chunks_exact(S::LANES)) {
        strip.begin_span(s);
        splits &= Scaling::<S, T>::new(s, s.read(scales), s.read(offsets)).splits();
    }
    // One row has registers to spare for a second sum.
    let chains = if ROWS == 1 { 2 } else { 1 };
    let mut by_column = [[0.0f32; MAX_LANES * MAX_LANES]; ROWS];
    for first in (0..S::LANES).step_by(COLUMNS) {
        let (mut sums, mut run) = ([[[s.splat(0.0); 2]; ROWS]; COLUMNS], 0);
        for (scales, offsets) in scales.chunks_exact(S::LANES).zip(offsets.chunks_exact(S::LANES)) {
            let mut tables = [[s.splat(0.0); 4]; COLUMNS];
            for (column, table) in tables.iter_mut().enumerate() {
                *table = weights_of::<S, T>(s, scales[first + column], offsets[first + column], splits);
            }
            for x in &floats[run..floats.len().min(run + runs_per_span)] {
                strip.prefetch(s, COLUMNS, run);
                for (column, (sums, table)) in sums.iter_mut().zip(&tables).enumerate() {
                    // SAFETY: the caller's promise.
                    let weights = s.look_up::<T>(table, unsafe { strip.run_of(first + column, run) });
                    for (vector, &weights) in weights[..RUN / S::LANES].iter().enumerate() {
                        for (sums, x) in sums.iter_mut().zip(x) {
                            let sum = &mut sums[vector % chains];
                            *sum = s.mul_add(weights, s.read(&x.in_lookup_order[vector * S::LANES..]), *sum);
                        }
                    }
                }
                run += 1;
            }
        }
        for (column, sums) in sums.into_iter().enumerate() {
            for (square, [a, b]) in by_column.iter_mut().zip(sums) {
                s.write(&mut square[(first + column) * S::LANES..], s.add(a, b));
            }
        }
    }
    let mut totals = [s.splat(0.0); ROWS];
    for (total, square) in totals.iter_mut().zip(&by_column) {
        *total = s.sum_rows(square);
    }
    totals
}

#[inline(always)]
fn weights_of<S: Simd, T: Element>(s: S, scale: f32, offset: f32, splits: bool) -> Table<S> {
    let (scaling, mut weights) = (Scaling::<S, T>::new(s, s.splat(scale), s.splat(offset)), [s.splat(0.0); 4]);
    for (weights, q) in weights.iter_mut().zip(NIBBLE_VALUES.chunks_exact(S::LANES)) {
        *weights = if splits { scaling.weights::<true>(s.read(q)) } else { scaling.weights::<false>(s.read(q)) };
    }
    s.table::<T>(weights)
}
