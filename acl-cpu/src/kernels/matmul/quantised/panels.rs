//! Decoding `[N, K]` weights for the product of many rows. They are transposed while still packed in words.

use std::ops::Range;

use super::fields::Fields;
use super::scaling::Scaling;
use super::{Bits, QuantisedWeights};
use crate::kernels::memory::CACHE_LINE;
use crate::kernels::prefetch::Upcoming;
use crate::kernels::simd::{MAX_LANES, Simd, vectorized};
use crate::kernels::tile::panel_width;
use crate::kernels::{Element, WeightLayout};

type Pack<S, T> = fn(S, &QuantisedWeights<T>, usize, Range<usize>, Range<usize>, &mut [f32], &mut Upcoming);

/// With `PAIRS`, a row of the panel holds two neighbours along the depth, as `bf16`.
pub(super) fn packer<S: Simd, T: Element, const PAIRS: bool>(bits: Bits) -> Pack<S, T> {
    if bits == Bits::Four { pack::<S, T, 4, PAIRS> } else { pack::<S, T, 8, PAIRS> }
}

/// `depth` starts on a word, and no word has two scales. The panel's columns past `columns` are left meaningless.
fn pack<S: Simd, T: Element, const BITS: usize, const PAIRS: bool>(
    s: S,
    w: &QuantisedWeights<T>,
    group: usize,
    columns: Range<usize>,
    depth: Range<usize>,
    panel: &mut [f32],
    upcoming: &mut Upcoming,
) {
    vectorized!(s, {
        let (fields, width, mut ahead) = (Fields::<BITS>::COUNT, panel_width::<S>(), *upcoming);
        let per_row = 1 + usize::from(PAIRS);
        let panel = &mut panel[..depth.len().next_multiple_of(fields) / per_row * width];
        let mut by_column = [0u8; 4 * MAX_LANES * MAX_LANES];
        for first in columns.clone().step_by(S::LANES) {
            let lanes = first..columns.end.min(first + S::LANES);
            let (mut scaling, mut splits, mut span_end) =
                (Scaling::<S, T>::new(s, s.splat(0.0), s.splat(0.0)), true, 0);
            for block in depth.clone().step_by(S::LANES * fields) {
                let (data, stride) = (&w.data_from(group, first)[block * BITS / 8..], w.k * BITS / 8);
                // SAFETY: each lane has a vector's bytes, in the data as checked or in their copy.
                let by_word = unsafe {
                    if data.len() >= (S::LANES - 1) * stride + 4 * S::LANES {
                        s.load_square_across(data.as_ptr(), stride)
                    } else {
                        copy_last_columns(data, stride, &mut by_column);
                        s.load_square_across(by_column.as_ptr(), 4 * MAX_LANES)
                    }
                };
                for (word, &words) in by_word[..S::LANES.min((depth.end - block).div_ceil(fields))].iter().enumerate() {
                    let at = block + word * fields;
                    if at >= span_end {
                        let span = at / w.span;
                        span_end = (span + 1) * w.span;
                        let scales = across_columns(s, w, w.scales, group, lanes.clone(), span);
                        let offsets = match w.offsets {
                            Some(offsets) => across_columns(s, w, offsets, group, lanes.clone(), span),
                            None => s.splat(0.0),
                        };
                        scaling = Scaling::new(s, scales, offsets);
                        splits = scaling.splits();
                    }
                    ahead.fetch_round(s);
                    let words = Fields::<BITS>::unsigned(s, words);
                    let rows = &mut panel[(at - depth.start) / per_row * width + first - columns.start..];
                    if splits {
                        write_word::<S, T, BITS, PAIRS, true>(s, &scaling, words, rows);
                    } else {
                        write_word::<S, T, BITS, PAIRS, false>(s, &scaling, words, rows);
                    }
                }
            }
        }
        *upcoming = ahead;
    });
}

/// For a square that reaches past the end of the weights.
#[cold]
fn copy_last_columns(data: &[u8], stride: usize, square: &mut [u8]) {
    for (copy, start) in square.chunks_exact_mut(4 * MAX_LANES).zip((0..data.len()).step_by(stride)) {
        copy.iter_mut().zip(&data[start..]).for_each(|(copy, &byte)| *copy = byte);
    }
}

#[inline(always)]
fn write_word<S: Simd, T: Element, const BITS: usize, const PAIRS: bool, const SPLITS: bool>(
    s: S,
    scaling: &Scaling<S, T>,
    words: S::Vector,
    rows: &mut [f32],
) {
    let (count, width) = (Fields::<BITS>::COUNT / (1 + usize::from(PAIRS)), panel_width::<S>());
    let rows = &mut rows[..(count - 1) * width + S::LANES];
    for row in 0..count {
        let weights = if PAIRS {
            s.join_pairs([
                scaling.field::<BITS, SPLITS>(words, 2 * row),
                scaling.field::<BITS, SPLITS>(words, 2 * row + 1),
            ])
        } else {
            scaling.field::<BITS, SPLITS>(words, row)
        };
        s.write(&mut rows[row * width..], weights);
    }
}

/// One span's scales or offsets, for at most a vector of columns.
#[inline(always)]
fn across_columns<S: Simd, T: Element>(
    s: S,
    w: &QuantisedWeights<T>,
    values: &[T],
    group: usize,
    columns: Range<usize>,
    span: usize,
) -> S::Vector {
    let spans = w.spans();
    let values = &values[w.scale_layout.index([w.n, spans], group, columns.start, span)..];
    if w.scale_layout == WeightLayout::Kn || spans == 1 {
        s.prefetch(values.as_ptr().cast::<u8>().wrapping_add(CACHE_LINE));
        return s.read(values);
    }
    let mut lanes = [0.0; MAX_LANES];
    for (index, lane) in lanes[..columns.len()].iter_mut().enumerate() {
        *lane = values[index * spans].to_f32();
    }
    s.read(&lanes)
}
