//! Decoding `[N, K]` weights for the product of many rows. They are transposed while still packed in words.

use std::ops::Range;

use super::QuantisedWeights;
use super::fields::Fields;
use super::scaling::Scaling;
use crate::kernels::memory::CACHE_LINE;
use crate::kernels::prefetch::Upcoming;
use crate::kernels::simd::{MAX_LANES, Simd, vectorized};
use crate::kernels::tile::panel_width;
use crate::kernels::{Element, WeightLayout};

/// `depth` starts on a word, and no word has two scales. The panel's columns past `columns` are left meaningless.
pub(super) fn pack<S: Simd, T: Element, const BITS: usize>(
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
        let panel = &mut panel[..depth.len().next_multiple_of(fields) * width];
        let [mut by_column, mut by_word] = [[0.0f32; MAX_LANES * MAX_LANES]; 2];
        for first in columns.clone().step_by(S::LANES) {
            let lanes = first..columns.end.min(first + S::LANES);
            let (mut scaling, mut splits, mut span_end) =
                (Scaling::<S, T>::new(s, s.splat(0.0), s.splat(0.0)), true, 0);
            for block in depth.clone().step_by(S::LANES * fields) {
                for (words, column) in by_column.chunks_exact_mut(S::LANES).zip(lanes.clone()) {
                    s.write(
                        words,
                        Fields::<BITS>::unsigned(s, s.read_bits(&w.data_from(group, column)[block * BITS / 8..])),
                    );
                }
                // SAFETY: both arrays hold the largest square.
                unsafe { s.transpose(by_column.as_ptr(), S::LANES, by_word.as_mut_ptr(), S::LANES) };
                for word in 0..S::LANES.min((depth.end - block).div_ceil(fields)) {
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
                    let words = s.read(&by_word[word * S::LANES..][..S::LANES]);
                    let rows = &mut panel[(at - depth.start) * width + first - columns.start..]
                        [..(fields - 1) * width + S::LANES];
                    if splits {
                        for field in 0..fields {
                            s.write(&mut rows[field * width..], scaling.field::<BITS, true>(words, field));
                        }
                    } else {
                        for field in 0..fields {
                            s.write(&mut rows[field * width..], scaling.field::<BITS, false>(words, field));
                        }
                    }
                }
            }
        }
        *upcoming = ahead;
    });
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
