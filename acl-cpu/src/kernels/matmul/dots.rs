//! The product of some dozens of `bf16` rows, where the processor multiplies pairs. That is so fast that packing the
//! weights would take as long. So lanes lie along `K`, and a few columns meet every row from where they are stored.

use super::Part;
use super::weights::{WeightSource, Weights};
use crate::kernels::element::Element;
use crate::kernels::memory::Scratch;
use crate::kernels::prefetch::Upcoming;
use crate::kernels::simd::{Simd, vectorized};
use crate::kernels::tile::{Block, TILE_ROWS, tiles};

/// From five rows on it is a little faster too. But its order of summing then tips a near tie in `test_lm_eval.py`.
const MIN_ROWS: usize = 12;
/// Here every sum must cross the lanes. That costs less than packing while there are this many pairs for each row.
const PAIRS_PER_ROW: usize = 8;
const COLUMNS: usize = 4;
/// Columns that are prefetched together, and whose sums are written together.
const STRIP: usize = 32;
/// The most pairs along `K` at a time, so that a tile of rows stays in the first-level cache for a whole strip.
const DEPTH: usize = 512;

/// Whether so many rows should meet these `pairs` here.
pub(super) fn applies<S: Simd>(s: S, pairs: &Weights<f32>, rows: usize) -> bool {
    let few_enough = (MIN_ROWS..=pairs.k.min(DEPTH) / PAIRS_PER_ROW).contains(&rows);
    s.has_pair_product() && few_enough && pairs.k.is_multiple_of(S::LANES)
}

/// Computes `part`, if this [`applies`]. `fresh_rows` are its rows of `x`, unless the last call left them in `scratch`.
pub(super) fn multiply<S: Simd, T: Element>(
    s: S,
    mut part: Part<T, Weights<T>>,
    pairs: &Weights<f32>,
    fresh_rows: Option<&[T]>,
    scratch: &mut Scratch,
) {
    let (group, rows, k) = (part.group, part.rows.len(), pairs.k);
    assert!(applies(s, pairs, rows));
    let [x, sums] = scratch.split([rows * k, rows * STRIP]);

    // `x` is kept as `[tile, vector of K, row]`, the order in which it is read.
    if let Some(fresh_rows) = fresh_rows {
        vectorized!(s, {
            for tile in tiles(rows) {
                for (row, src) in fresh_rows[2 * k * tile.start..2 * k * tile.end].chunks_exact(2 * k).enumerate() {
                    let places = x[tile.start * k..tile.end * k].chunks_exact_mut(tile.len() * S::LANES);
                    for (src, place) in src.chunks_exact(2 * S::LANES).zip(places) {
                        s.write(&mut place[row * S::LANES..], s.read_bits(bytemuck::cast_slice(src)));
                    }
                }
            }
        });
    }

    let rounds = STRIP / COLUMNS * rows.div_ceil(TILE_ROWS) * k / S::LANES;
    for start in part.columns.clone().step_by(STRIP) {
        let strip = start..part.columns.end.min(start + STRIP);
        let next_strip = pairs.bytes_of(group, start + STRIP..start + 2 * STRIP);
        let mut upcoming = next_strip.map_or(Upcoming::NOTHING, |(at, bytes)| Upcoming::contiguous(at, bytes, rounds));
        sums.fill(0.0);
        for tile in tiles(rows) {
            let multiply = match tile.len() {
                4 => multiply_tile::<S, 4>,
                5 => multiply_tile::<S, 5>,
                _ => multiply_tile::<S, TILE_ROWS>,
            };
            for (piece, x) in x[tile.start * k..tile.end * k].chunks(tile.len() * DEPTH).enumerate() {
                let data = &pairs.data[(group * pairs.n + start) * k + piece * DEPTH..];
                let weights = Block { data, rows: strip.len(), columns: x.len() / tile.len(), stride: k };
                multiply(s, x, weights, &mut sums[tile.start * STRIP..], &mut upcoming);
            }
        }
        part.write_sums(s, strip, sums, STRIP);
    }
}

/// Adds each row's products with the columns in `weights` to `sums`, whose rows are a strip apart.
fn multiply_tile<S: Simd, const ROWS: usize>(
    s: S,
    x: &[f32],
    weights: Block<f32>,
    sums: &mut [f32],
    upcoming: &mut Upcoming,
) {
    weights.check_bounds();
    assert!(s.has_pair_product() && ROWS * weights.columns == x.len());
    vectorized!(s, {
        let (weights, mut ahead) = (weights, *upcoming);
        for first in (0..weights.rows).step_by(COLUMNS) {
            let (mut tile, mut columns) = ([[s.splat(0.0); COLUMNS]; ROWS], [std::ptr::null(); COLUMNS]);
            for (column, start) in columns.iter_mut().enumerate() {
                // Past the end, the last column is repeated.
                *start = weights.data.as_ptr().wrapping_add((first + column).min(weights.rows - 1) * weights.stride);
            }
            for (step, x) in x.chunks_exact(ROWS * S::LANES).enumerate() {
                ahead.fetch_round(s);
                let mut vectors = tile[0];
                for (vector, column) in vectors.iter_mut().zip(columns) {
                    // SAFETY: each column is in bounds and has a vector for each step, as asserted.
                    *vector = unsafe { s.load(column.add(step * S::LANES)) };
                }
                for (row, sums) in tile.iter_mut().enumerate() {
                    let x = s.read(&x[row * S::LANES..]);
                    for (sum, vector) in sums.iter_mut().zip(vectors) {
                        // SAFETY: the instruction was asserted.
                        *sum = unsafe { s.mul_add_pairs(x, vector, *sum) };
                    }
                }
            }
            for (row, products) in tile.into_iter().enumerate() {
                let sums = &mut sums[row * STRIP + first..][..COLUMNS];
                sums.iter_mut().zip(s.sum_four(products)).for_each(|(sum, product)| *sum += product);
            }
        }
        *upcoming = ahead;
    });
}
