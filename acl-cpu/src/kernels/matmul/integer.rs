//! Int8 rows times int8 weights, summed exactly in `i32`, which wraps as it does on a card.

use std::ops::Range;

use super::share_parts;
use super::weights::WeightLayout;
use crate::kernels::ThreadPool;
use crate::kernels::simd::with_backend;

/// One int8 matrix, or one per group of rows, back to back.
#[derive(Clone, Copy)]
pub struct IntegerWeights<'a> {
    /// `N * K` elements per group.
    pub data: &'a [i8],
    /// The order of each matrix's axes.
    pub layout: WeightLayout,
    /// Output width.
    pub n: usize,
    /// Input width.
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
    let IntegerWeights { data, layout, n, k } = w;
    with_backend!(pool.instruction_set(), |s| {
        share_parts(s, pool, x, (&w, [n, k]), group_rows, out, |mut part, _, scratch| {
            let (group, columns) = (part.group, part.columns.clone());
            let [sums] = scratch.split([columns.len()]);
            let sums: &mut [i32] = bytemuck::cast_slice_mut(sums);
            for (index, row) in part.rows.clone().enumerate() {
                for (sum, column) in sums.iter_mut().zip(columns.clone()) {
                    let weight = |at| i32::from(data[layout.index([n, k], group, column, at)]);
                    *sum = (0..k).map(|at| i32::from(x[row * k + at]) * weight(at)).fold(0, i32::wrapping_add);
                }
                let out = part.output(index, columns.clone());
                finish(Outputs { group, row, columns: columns.clone(), sums, out });
            }
        });
    });
}
