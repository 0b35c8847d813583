//! A vector of int4 columns, and the prefetching of those that follow.

use std::marker::PhantomData;
use std::ops::Range;

use super::QuantisedWeights;
use super::runs::{RUN, WORDS};
use crate::kernels::memory::CACHE_LINE;
use crate::kernels::prefetch::Ahead;
use crate::kernels::simd::Simd;
use crate::kernels::{Element, WeightLayout};

const RUN_BYTES: usize = RUN / 2;

/// Reads a vector of columns a run at a time, and prefetches for the strips that follow.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    at: *const u8,
    column_bytes: usize,
    later_weights: Ahead,
    /// Scales or offsets, for which strips take turns.
    later_scales: *const u8,
    span_bytes: usize,
    data: PhantomData<&'a [u8]>,
}

impl<'a> Strip<'a> {
    /// A strip that is short of columns, or whose last run is short, is copied to `padded`.
    #[inline(always)]
    pub fn new<S: Simd, T: Element>(
        s: S,
        w: &'a QuantisedWeights<T>,
        group: usize,
        columns: Range<usize>,
        spans: usize,
        padded: &'a mut [u8],
    ) -> Self {
        let mut data = &w.data_from(group, columns.start)[..columns.len() * w.k / 2];
        let later_weights = Ahead::of(s, data);
        if data.len() < padded.len() {
            pad(data, w.k / 2, padded, padded.len() / S::LANES);
            data = padded;
        }
        let (ahead, span_len) = match w.scale_layout {
            WeightLayout::Kn => (2 * CACHE_LINE / size_of::<T>(), w.n),
            WeightLayout::Nk => (2 * S::LANES, 2 * S::LANES),
        };
        let values = w.offsets.filter(|_| columns.start / S::LANES % 2 == 1).unwrap_or(w.scales);
        let index = w.scale_layout.index([w.n, spans], group, columns.start + ahead, 0);
        Self {
            at: data.as_ptr(),
            column_bytes: data.len() / S::LANES,
            later_weights,
            later_scales: values.as_ptr().wrapping_add(index).cast(),
            span_bytes: span_len * size_of::<T>(),
            data: PhantomData,
        }
    }

    #[inline(always)]
    pub fn begin_span<S: Simd>(&mut self, s: S) {
        s.prefetch(self.later_scales);
        self.later_scales = self.later_scales.wrapping_add(self.span_bytes);
    }

    /// Prefetches as much as is read, if it is called for each `step` of so many `runs`.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&mut self, s: S, runs: usize, step: usize) {
        if step.is_multiple_of(Ahead::BYTES / RUN_BYTES / runs) {
            self.later_weights.fetch(s);
        }
    }

    /// # Safety
    /// The strip must have that lane and that run.
    #[inline(always)]
    pub unsafe fn run_of(&self, lane: usize, run: usize) -> &'a [u8; RUN_BYTES] {
        // SAFETY: the caller's promise, and every lane has a column of whole runs.
        unsafe { &*self.at.add(lane * self.column_bytes + run * RUN_BYTES).cast() }
    }

    /// One run of every column.
    ///
    /// # Safety
    /// The columns must have that run.
    #[inline(always)]
    pub unsafe fn across<S: Simd>(&mut self, s: S, run: usize) -> [S::Vector; WORDS] {
        self.prefetch(s, S::LANES, run);
        // SAFETY: the caller's promise, and every lane has a column of whole runs.
        unsafe { s.load_words_across(self.at.add(run * RUN_BYTES), self.column_bytes) }
    }
}

/// A column repeats its last integer, whose weight is finite if the real ones are. Spare columns are left as they are.
#[inline(never)]
fn pad(data: &[u8], column_bytes: usize, padded: &mut [u8], padded_bytes: usize) {
    for (padded, column) in padded.chunks_exact_mut(padded_bytes).zip(data.chunks_exact(column_bytes)) {
        padded[..column_bytes].copy_from_slice(column);
        padded[column_bytes..].fill((column[column_bytes - 1] >> 4) * 0x11);
    }
}
