//! Plain and grouped matrix products, on weights used where they lie.
//!
//! Rows are cut into batches that share a matrix. A batch of a few rows is bound by memory and streams the weights
//! (`streaming`); a larger one is bound by arithmetic and packs them a panel at a time (`blocked`), unless
//! packing would take as long as the product (`dots`). Threads claim columns by their estimated cost, so one parallel
//! region balances any mix of groups.

mod blocked;
mod dots;
mod integer;
mod quantised;
mod streaming;
mod weights;

use std::ops::Range;

use smallvec::SmallVec;

use self::weights::WeightSource;
use super::element::convert;
use super::memory::{Scratch, SharedOutput};
use super::pool::MIN_CYCLES;
use super::simd::{Simd, vectorized, with_backend};
use super::tile::panel_width;
use super::{Element, ThreadPool};
pub use integer::{IntegerWeights, Outputs, integer_matmul};
pub use quantised::{Bits, QuantisedWeights, quantised_matmul};
pub use weights::{WeightLayout, Weights};

/// The most rows in a batch: enough to make packing negligible, and few enough to stay in cache as `f32`.
const BATCH_ROWS: usize = 192;
/// Fetching a weight from memory takes about as long as multiplying this many rows by it.
const FETCH_COST_IN_ROWS: usize = 4;

/// `out[M, N] = x[M, K] * w + bias`.
pub fn matmul<T: Element>(pool: &ThreadPool, x: &[T], w: Weights<T>, out: &mut [T]) {
    let rows = out.len().checked_div(w.n).unwrap_or(0);
    assert_eq!(rows * w.n, out.len(), "the output is not a whole number of rows");
    grouped_matmul(pool, x, w, &[rows], out);
}

/// Multiplies the next `group_rows[g]` rows of `x` by matrix `g`. Rows past the total are left untouched.
pub fn grouped_matmul<T: Element>(pool: &ThreadPool, x: &[T], w: Weights<T>, group_rows: &[usize], out: &mut [T]) {
    let pairs = w.pairs();
    with_backend!(pool.instruction_set(), |s| {
        share_parts(s, pool, x, (&w, [w.n, w.k]), group_rows, out, |part, fresh_rows, scratch| {
            if let Some(pairs) = pairs.as_ref().filter(|pairs| dots::applies(s, pairs, part.rows.len())) {
                dots::multiply(s, part, pairs, fresh_rows, scratch);
            } else if part.rows.len() <= streaming::MAX_ROWS && w.layout == WeightLayout::Nk {
                streaming::multiply(s, part, fresh_rows, scratch);
            } else {
                blocked::multiply(s, part, pairs.as_ref(), fresh_rows, scratch);
            }
        });
    });
}

/// Rows that meet the same matrix, and their place on the line of costs that threads claim from.
struct Batch {
    group: usize,
    rows: Range<usize>,
    cost: Range<usize>,
    panel_cost: usize,
}

impl Batch {
    /// The panels whose cost begins within `claim`.
    fn panels_in(&self, claim: &Range<usize>) -> Range<usize> {
        let panel =
            |cost: usize| (cost.clamp(self.cost.start, self.cost.end) - self.cost.start).div_ceil(self.panel_cost);
        panel(claim.start)..panel(claim.end)
    }
}

fn plan_batches(group_rows: &[usize], panels: usize, k: usize) -> SmallVec<[Batch; 8]> {
    let mut batches = SmallVec::new();
    let (mut row, mut cost) = (0, 0);
    for (group, &count) in group_rows.iter().enumerate() {
        let end = row + count;
        for batches_left in (1..=count.div_ceil(BATCH_ROWS)).rev() {
            let rows = (end - row).div_ceil(batches_left);
            let panel_cost = (rows + FETCH_COST_IN_ROWS) * k.max(1);
            batches.push(Batch { group, rows: row..row + rows, cost: cost..cost + panels * panel_cost, panel_cost });
            row += rows;
            cost += panels * panel_cost;
        }
    }
    batches
}

/// Some columns of one batch: what a thread works on at a time.
struct Part<'a, T, W> {
    weights: &'a W,
    group: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    out: &'a SharedOutput<'a, T>,
    out_width: usize,
}

impl<T, W> Part<'_, T, W> {
    /// Some of this part's outputs in its `row`th row.
    #[inline(always)]
    fn output(&mut self, row: usize, columns: Range<usize>) -> &mut [T] {
        assert!(row < self.rows.len() && self.columns.start <= columns.start && columns.end <= self.columns.end);
        // SAFETY: parts do not overlap, the slice lies within this one, and it borrows the part exclusively.
        unsafe { self.out.part((self.rows.start + row) * self.out_width + columns.start, columns.len()) }
    }
}

impl<T: Element, W: WeightSource> Part<'_, T, W> {
    /// Adds the bias to each row's `sums` for `columns`, which are `stride` apart, and rounds them into the output.
    #[inline(always)]
    fn write_sums<S: Simd>(&mut self, s: S, columns: Range<usize>, sums: &mut [f32], stride: usize) {
        let bias = self.weights.bias(self.group).map(|bias| &bias[columns.clone()]);
        vectorized!(s, {
            for (row, sums) in sums.chunks_exact_mut(stride).enumerate() {
                let sums = &mut sums[..columns.len()];
                if let Some(bias) = bias {
                    s.add_scaled(sums, 1.0, bias);
                }
                convert(s, sums, self.output(row, columns.clone()));
            }
        });
    }
}

/// Has the pool's threads `compute` every part. It is also given the part's rows of `x`, unless its last call on that
/// thread, with the same scratch, was for the same rows.
fn share_parts<S: Simd, X: Sync, T: Send, W: Sync>(
    _: S,
    pool: &ThreadPool,
    x: &[X],
    (weights, [n, k]): (&W, [usize; 2]),
    group_rows: &[usize],
    out: &mut [T],
    compute: impl Fn(Part<T, W>, Option<&[X]>, &mut Scratch) + Sync,
) {
    let width = panel_width::<S>();
    let batches = plan_batches(group_rows, n.div_ceil(width), k);
    let total_cost = batches.last().map_or(0, |batch| batch.cost.end);
    let out = SharedOutput::new(out);
    pool.share(total_cost, MIN_CYCLES, &|claims| {
        let mut scratch = Scratch::take();
        // Each thread widens the rows for itself, once for all its claims on a batch.
        let mut widened = None;
        for claim in claims {
            let first = batches.partition_point(|batch| batch.cost.end <= claim.start);
            for batch in batches[first..].iter().take_while(|batch| batch.cost.start < claim.end) {
                let panels = batch.panels_in(&claim);
                if panels.is_empty() {
                    continue;
                }
                let (rows, columns) = (batch.rows.clone(), panels.start * width..n.min(panels.end * width));
                let fresh = widened.replace(rows.start) != Some(rows.start);
                let fresh_rows = fresh.then(|| &x[rows.start * k..rows.end * k]);
                let part = Part { weights, group: batch.group, rows, columns, out: &out, out_width: n };
                compute(part, fresh_rows, &mut scratch);
            }
        }
    });
}
