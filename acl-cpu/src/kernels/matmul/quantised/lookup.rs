//! Int4 weights that need rounding. A span has only sixteen different ones, so each is rounded once and looked up.
//!
//! Lanes lie along `K`, and neighbouring columns go in step so that their sums hide each other's latency.

use super::runs::{Floats, RUN};
use super::scaling::Scaling;
use super::strip::Strip;
use crate::kernels::Element;
use crate::kernels::simd::{MAX_LANES, Simd, Table};

/// Columns that go in step.
const COLUMNS: usize = 4;
/// The runs of a column in a cache line.
const LINE_RUNS: usize = 4;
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
    let tables = [scales, offsets];
    let is_whole_lines = runs_per_span.is_multiple_of(LINE_RUNS) && floats.len().is_multiple_of(LINE_RUNS);
    // SAFETY: the caller's promise.
    unsafe {
        if const { ROWS == 1 && S::REGISTERS == 32 } && splits && is_whole_lines {
            sum_strip::<S, T, ROWS, LINE_RUNS>(s, strip, runs_per_span / LINE_RUNS, floats.as_chunks().0, tables, true)
        } else {
            sum_strip::<S, T, ROWS, 1>(s, strip, runs_per_span, floats.as_chunks().0, tables, splits)
        }
    }
}

/// Goes through the columns in steps of `RUNS` runs, which changes only the speed.
///
/// # Safety
/// `strip` must have as many runs as `steps` has in all.
#[inline(always)]
unsafe fn sum_strip<S: Simd, T: Element, const ROWS: usize, const RUNS: usize>(
    s: S,
    mut strip: Strip,
    steps_per_span: usize,
    steps: &[[[Floats; ROWS]; RUNS]],
    [scales, offsets]: [&[f32]; 2],
    splits: bool,
) -> [S::Vector; ROWS] {
    // Narrow vectors have too few registers for more tables. One row has some to spare for a second sum.
    let (columns, chains) = (if S::REGISTERS == 32 { COLUMNS } else { COLUMNS / 2 }, if ROWS == 1 { 2 } else { 1 });
    let mut by_row = [[0.0f32; MAX_LANES]; ROWS];
    for first in (0..S::LANES).step_by(columns) {
        let (mut sums, mut tables) = ([[[s.splat(0.0); 2]; ROWS]; COLUMNS], [[s.splat(0.0); 4]; COLUMNS]);
        let (mut span_at, mut steps_left) = (first, 0);
        for (step, x) in steps.iter().enumerate() {
            if steps_left == 0 {
                let (scales, offsets) = (&scales[span_at..][..columns], &offsets[span_at..][..columns]);
                for (column, table) in tables[..columns].iter_mut().enumerate() {
                    *table = weights_of::<S, T>(s, scales[column], offsets[column], splits);
                }
                (span_at, steps_left) = (span_at + S::LANES, steps_per_span);
            }
            steps_left -= 1;
            strip.prefetch(s, columns * RUNS, step);
            for (run, x) in x.iter().enumerate() {
                for (column, (sums, table)) in sums[..columns].iter_mut().zip(&tables).enumerate() {
                    // SAFETY: the caller's promise.
                    let weights = s.look_up::<T>(table, unsafe { strip.run_of(first + column, step * RUNS + run) });
                    for (vector, &weights) in weights[..RUN / S::LANES].iter().enumerate() {
                        for (sums, x) in sums.iter_mut().zip(x) {
                            let sum = &mut sums[vector % chains];
                            *sum = s.mul_add(weights, s.read(&x.in_lookup_order[vector * S::LANES..]), *sum);
                        }
                    }
                }
            }
        }
        for (row, totals) in by_row.iter_mut().enumerate() {
            let mut four = [s.splat(0.0); COLUMNS];
            for (vector, sums) in four.iter_mut().zip(&sums) {
                *vector = s.add(sums[row][0], sums[row][1]);
            }
            totals[first..][..columns].copy_from_slice(&s.sum_four(four)[..columns]);
        }
    }
    let mut totals = [s.splat(0.0); ROWS];
    for (total, lanes) in totals.iter_mut().zip(&by_row) {
        *total = s.read(lanes);
    }
    totals
}

#[inline(always)]
fn weights_of<S: Simd, T: Element>(s: S, scale: f32, offset: f32, splits: bool) -> Table<S> {
    let (scaling, mut weights) = (Scaling::<S, T>::new(s, s.splat(scale), s.splat(offset)), [s.splat(0.0); 4]);
    for (weights, q) in weights.iter_mut().zip(NIBBLE_VALUES.chunks_exact(S::LANES)) {
        *weights = if splits { scaling.weights_once(s.read(q)) } else { scaling.weights::<false>(s.read(q)) };
    }
    s.table::<T>(weights)
}
