//! Float rows times int8 or int4 weights, which stay packed. The rows are never quantised.
//!
//! As on a card, a weight is `(q + offset) * scale` rounded to the dtype of the rows (`scaling`). A few rows stream the
//! weights (`int4`, `int8`), and many rows meet them a panel at a time (`panels`).

mod fields;
mod int4;
mod int8;
mod lookup;
mod pairs;
mod panels;
mod runs;
mod scaling;
mod staging;
mod strip;

use std::ops::Range;

use self::pairs::Pairs;
use super::streaming::MAX_ROWS;
use super::weights::{WeightLayout, WeightSource};
use super::{blocked, share_parts};
use crate::kernels::prefetch::Upcoming;
use crate::kernels::simd::{Simd, with_backend};
use crate::kernels::tile::panel_width;
use crate::kernels::{Element, ThreadPool};

/// The width of a two's complement weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bits {
    /// Two to a byte, the first in the low nibble.
    Four = 4,
    /// One to a byte.
    Eight = 8,
}

/// One quantised matrix, or one per group of rows, back to back.
#[derive(Clone, Copy)]
pub struct QuantisedWeights<'a, T> {
    /// `N * K` weights per group. With [`Bits::Four`] the innermost axis has an even length.
    pub data: &'a [u8],
    /// The width of each.
    pub bits: Bits,
    /// The order of each matrix's axes.
    pub layout: WeightLayout,
    /// Output width.
    pub n: usize,
    /// Input width, above 0.
    pub k: usize,
    /// How many neighbours along `K` share a scale. The last span may be short.
    pub span: usize,
    /// `N * ceil(K / span)` per group.
    pub scales: &'a [T],
    /// Like the scales.
    pub offsets: Option<&'a [T]>,
    /// The order of the scales' axes, with spans in the place of `K`.
    pub scale_layout: WeightLayout,
    /// `N` values per group, added before rounding.
    pub bias: Option<&'a [f32]>,
}

/// [`grouped_matmul`](super::grouped_matmul) with quantised weights.
pub fn quantised_matmul<T: Element>(
    pool: &ThreadPool,
    x: &[T],
    w: QuantisedWeights<T>,
    group_rows: &[usize],
    out: &mut [T],
) {
    with_backend!(pool.instruction_set(), |s| {
        let pairs = Pairs::new(s, pool, &w, group_rows);
        share_parts(s, pool, x, (&w, [w.n, w.k]), group_rows, out, |part, fresh_rows, scratch| match w.bits {
            Bits::Four if w.streams(part.rows.len()) => int4::multiply(s, part, fresh_rows, scratch),
            Bits::Eight if w.streams(part.rows.len()) => int8::multiply(s, part, fresh_rows, scratch),
            _ => blocked::multiply(s, part, pairs.as_ref(), fresh_rows, scratch),
        });
    });
}

impl<T: Element> QuantisedWeights<'_, T> {
    fn spans(&self) -> usize {
        self.k.div_ceil(self.span)
    }

    /// Whether so many rows stream the weights, and need no panels.
    fn streams(&self, rows: usize) -> bool {
        rows <= MAX_ROWS && self.has_one_scale_per(runs::WORDS)
    }

    /// Whether a column is in one piece, and each run of so many 32-bit words in it has a single scale.
    fn has_one_scale_per(&self, words: usize) -> bool {
        let weights = words * 32 / self.bits as usize;
        self.layout == WeightLayout::Nk && (self.span >= self.k || self.span.is_multiple_of(weights))
    }

    /// The data from the start of a column of the `[N, K]` layout to the end of the last matrix.
    #[inline(always)]
    fn data_from(&self, group: usize, column: usize) -> &[u8] {
        &self.data[(group * self.n + column) * (self.k * self.bits as usize / 8)..]
    }

    fn weight(&self, group: usize, column: usize, at: usize) -> f32 {
        let index = self.layout.index([self.n, self.k], group, column, at);
        let q = match self.bits {
            Bits::Four => (self.data[index / 2] >> (index % 2 * 4) << 4) as i8 >> 4,
            Bits::Eight => self.data[index] as i8,
        };
        let index = self.scale_layout.index([self.n, self.spans()], group, column, at / self.span);
        scaling::weight(q, self.offsets.map_or(T::zeroed(), |offsets| offsets[index]), self.scales[index])
    }
}

impl<T: Element> WeightSource for QuantisedWeights<'_, T> {
    fn shape(&self) -> [usize; 2] {
        [self.n, self.k]
    }

    fn bias(&self, group: usize) -> Option<&[f32]> {
        self.bias.map(|bias| &bias[group * self.n..][..self.n])
    }

    fn bytes_of(&self, group: usize, columns: Range<usize>) -> Option<(*const u8, usize)> {
        let column_bytes = self.k * self.bits as usize / 8;
        let start = self.data.as_ptr().wrapping_add((group * self.n + columns.start) * column_bytes);
        (self.layout == WeightLayout::Nk).then_some((start, columns.len() * column_bytes))
    }

    fn pack<S: Simd>(
        &self,
        s: S,
        group: usize,
        columns: Range<usize>,
        depth: Range<usize>,
        panel: &mut [f32],
        upcoming: &mut Upcoming,
    ) {
        if self.has_one_scale_per(1) {
            return panels::packer::<S, T, false>(self.bits)(s, self, group, columns, depth, panel, upcoming);
        }
        for (row, at) in panel.chunks_exact_mut(panel_width::<S>()).zip(depth) {
            row.fill(0.0);
            row.iter_mut().zip(columns.clone()).for_each(|(weight, column)| *weight = self.weight(group, column, at));
        }
    }
}
