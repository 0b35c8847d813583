//! The product of many rows: weights are decoded a panel at a time, and each panel meets every row.

use std::ops::Range;

use super::Part;
use super::weights::WeightSource;
use crate::kernels::element::{Element, Encoding, convert};
use crate::kernels::memory::Scratch;
use crate::kernels::prefetch::Upcoming;
use crate::kernels::simd::{Simd, vectorized};
use crate::kernels::tile::{self, Block, panel_width};

/// The most values in a panel: half of the first-level cache, which is 48 KB where AVX-512 is usual and 32 KB elsewhere.
const fn panel_len<S: Simd>() -> usize {
    if S::REGISTERS == 32 { 6144 } else { 4096 }
}

/// Computes `part`. `fresh_rows` are its rows of `x`, unless the last call left them in `scratch`.
/// `pairs` are the part's weights again, as half as many `f32` that each hold two `bf16`.
pub(super) fn multiply<S: Simd, T: Element, W: WeightSource>(
    s: S,
    part: Part<T, W>,
    pairs: Option<&impl WeightSource>,
    fresh_rows: Option<&[T]>,
    scratch: &mut Scratch,
) {
    let weights = part.weights;
    match pairs {
        Some(pairs) if T::ENCODING == Encoding::Bf16 && s.has_pair_product() => {
            multiply_panels::<S, T, true>(s, part, pairs, fresh_rows, scratch);
        }
        _ => multiply_panels::<S, T, false>(s, part, weights, fresh_rows, scratch),
    }
}

/// With `PAIRS`, each `f32` of `weights` is two `bf16`, and `x` is kept likewise.
fn multiply_panels<S: Simd, T: Element, const PAIRS: bool>(
    s: S,
    mut part: Part<T, impl WeightSource>,
    weights: &impl WeightSource,
    fresh_rows: Option<&[T]>,
    scratch: &mut Scratch,
) {
    let group = part.group;
    let ([_, k], rows, width) = (weights.shape(), part.rows.len(), panel_width::<S>());
    let depths = even_pieces(k, panel_len::<S>() / width);
    let [x, panel, sums] = scratch.split([rows * k, panel_len::<S>(), rows * width]);

    // `x` is kept as `[piece of K, row, depth]`, the order in which it is read.
    if let Some(fresh_rows) = fresh_rows {
        vectorized!(s, {
            for (row, src) in fresh_rows.chunks_exact(if PAIRS { 2 * k } else { k }.max(1)).enumerate() {
                for depth in depths.clone() {
                    let dst = &mut x[depth.start * rows + row * depth.len()..][..depth.len()];
                    if PAIRS {
                        bytemuck::cast_slice_mut(dst).copy_from_slice(&src[2 * depth.start..2 * depth.end]);
                    } else {
                        convert(s, &src[depth], dst);
                    }
                }
            }
        });
    }

    for start in part.columns.clone().step_by(width) {
        let columns = start..part.columns.end.min(start + width);
        let next_panel = weights.bytes_of(group, start + width..start + 2 * width);
        let mut upcoming =
            next_panel.map_or(Upcoming::NOTHING, |(at, bytes)| Upcoming::contiguous(at, bytes, tile::rounds(rows, k)));
        sums.fill(0.0);
        for depth in depths.clone() {
            weights.pack(s, group, columns.clone(), depth.clone(), panel, &mut upcoming);
            let left = Block { data: &x[depth.start * rows..], rows, columns: depth.len(), stride: depth.len() };
            tile::multiply_lanes::<S, PAIRS>(s, left, panel, sums, width, &mut upcoming);
        }
        part.write_sums(s, columns, sums, width);
    }
}

/// Cuts `0..len` into nearly equal pieces of whole cache lines, at most `max` long.
fn even_pieces(len: usize, max: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let step = len.div_ceil(len.div_ceil(max).max(1)).max(1).next_multiple_of(32);
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}
