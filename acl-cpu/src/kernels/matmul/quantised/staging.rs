//! The scales and offsets of a vector of columns, widened and put in the order `[span, lane]`.

use std::ops::Range;

use super::QuantisedWeights;
use crate::kernels::simd::Simd;
use crate::kernels::{Element, WeightLayout};

/// Reads a vector of scales for one span after another.
pub(super) struct Table<'a, S: Simd, E> {
    scales: &'a [E],
    offsets: Option<&'a [E]>,
    stride: usize,
    at: usize,
    /// The bits that are set in any scale and in any offset so far, if there are offsets.
    pub bits: [S::Vector; 2],
}

impl<'a, S: Simd, E: Element> Table<'a, S, E> {
    #[inline(always)]
    pub fn new(s: S, scales: &'a [E], offsets: Option<&'a [E]>, stride: usize) -> Self {
        Self { scales, offsets, stride, at: 0, bits: [s.splat(0.0); 2] }
    }

    /// # Safety
    /// The scales and any offsets must have a vector left.
    #[inline(always)]
    pub unsafe fn next(&mut self, s: S) -> S::Vector {
        // SAFETY: the caller's promise.
        let scales = unsafe { s.load(self.scales.as_ptr().add(self.at)) };
        if let Some(offsets) = self.offsets {
            // SAFETY: as above.
            let offsets = unsafe { s.load(offsets.as_ptr().add(self.at)) };
            self.bits = [s.or_bits(self.bits[0], scales), s.or_bits(self.bits[1], offsets)];
        }
        self.at += self.stride;
        scales
    }
}

/// Fills `staged` from `values`, which are `w`'s scales or offsets, and gives the bits that are set anywhere in each
/// lane. Lanes past `columns` get zeros.
#[inline(always)]
pub(super) fn stage<S: Simd, T: Element>(
    s: S,
    w: &QuantisedWeights<T>,
    values: &[T],
    group: usize,
    columns: Range<usize>,
    staged: &mut [f32],
) -> S::Vector {
    let (spans, mut bits) = (staged.len() / S::LANES, s.splat(0.0));
    let values = &values[w.scale_layout.index([w.n, spans], group, columns.start, 0)..];
    let is_whole = columns.len() == S::LANES;
    if is_whole && (w.scale_layout == WeightLayout::Kn || spans == 1) {
        assert!((spans - 1) * w.n + S::LANES <= values.len());
        let mut at = values.as_ptr();
        for staged in staged.chunks_exact_mut(S::LANES) {
            // SAFETY: the last span's vector was just seen to be in bounds.
            let lanes = unsafe { s.load(at) };
            at = at.wrapping_add(w.n);
            s.write(staged, lanes);
            bits = s.or_bits(bits, lanes);
        }
        return bits;
    }
    if is_whole && spans >= S::LANES {
        let values = &values[..S::LANES * spans];
        for first in (0..spans).step_by(S::LANES) {
            // The last square overlaps the one before.
            let first = first.min(spans - S::LANES);
            // SAFETY: the square ends within the spans of each column, and within `staged`.
            unsafe {
                s.transpose(values.as_ptr().add(first), spans, staged.as_mut_ptr().add(first * S::LANES), S::LANES);
            }
        }
    } else {
        staged.fill(0.0);
        for (span, staged) in staged.chunks_exact_mut(S::LANES).enumerate() {
            for (lane, staged) in staged[..columns.len()].iter_mut().enumerate() {
                *staged = values[w.scale_layout.index([w.n, spans], 0, lane, span)].to_f32();
            }
        }
    }
    for lanes in staged.chunks_exact(S::LANES) {
        bits = s.or_bits(bits, s.read(lanes));
    }
    bits
}
