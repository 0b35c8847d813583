//! Where a matmul's weights come from. The blocked driver sees only [`WeightSource`], whatever the storage format.

use std::ops::Range;

use crate::kernels::element::{Element, Encoding};
use crate::kernels::prefetch::Upcoming;
use crate::kernels::simd::Simd;
use crate::kernels::tile::{self, Block};

/// How a weight matrix is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightLayout {
    /// `[N, K]`, as in checkpoints. The fast one.
    Nk,
    /// `[K, N]`.
    Kn,
}

impl WeightLayout {
    /// Where entry `at` of a column is, in a stack of matrices.
    #[inline(always)]
    pub(super) fn index(self, [n, k]: [usize; 2], group: usize, column: usize, at: usize) -> usize {
        match self {
            Self::Nk => (group * n + column) * k + at,
            Self::Kn => (group * k + at) * n + column,
        }
    }
}

/// One weight matrix, or one per group, back to back.
#[derive(Clone, Copy)]
pub struct Weights<'a, T> {
    /// `N * K` elements per group.
    pub data: &'a [T],
    /// The order of each matrix's axes.
    pub layout: WeightLayout,
    /// Output width.
    pub n: usize,
    /// Input width.
    pub k: usize,
    /// `N` values per group, added before rounding.
    pub bias: Option<&'a [f32]>,
}

/// A stack of matrices that can be decoded to `f32`. A *column* is the `K` weights behind one output.
pub(super) trait WeightSource: Sync {
    /// `[N, K]`.
    fn shape(&self) -> [usize; 2];

    /// A group's `N` biases.
    fn bias(&self, group: usize) -> Option<&[f32]>;

    /// Where `columns`, which may lie past the end, begin and how many bytes they take, if they are in one piece.
    fn bytes_of(&self, group: usize, columns: Range<usize>) -> Option<(*const u8, usize)>;

    /// Decodes the `depth` part of at most a panel's width of columns into `panel`.
    fn pack<S: Simd>(
        &self,
        s: S,
        group: usize,
        columns: Range<usize>,
        depth: Range<usize>,
        panel: &mut [f32],
        upcoming: &mut Upcoming,
    );
}

impl<'a, T> Weights<'a, T> {
    /// One column of the `[N, K]` layout.
    #[inline(always)]
    pub(super) fn column(&self, group: usize, column: usize) -> &'a [T] {
        &self.data[(group * self.n + column) * self.k..][..self.k]
    }
}

impl<T: Element> Weights<'_, T> {
    /// If the columns are contiguous `bf16`: the same bits as half as many `f32`, each a pair of neighbours.
    pub(super) fn pairs(&self) -> Option<Weights<'_, f32>> {
        let Self { data, layout, n, k, bias } = *self;
        let paired = T::ENCODING == Encoding::Bf16 && layout == WeightLayout::Nk && k.is_multiple_of(2);
        let data = bytemuck::try_cast_slice(data).ok().filter(|_| paired)?;
        Some(Weights { data, layout, n, k: k / 2, bias })
    }
}

impl<T: Element> WeightSource for Weights<'_, T> {
    #[inline(always)]
    fn shape(&self) -> [usize; 2] {
        [self.n, self.k]
    }

    fn bias(&self, group: usize) -> Option<&[f32]> {
        self.bias.map(|bias| &bias[group * self.n..][..self.n])
    }

    fn bytes_of(&self, group: usize, columns: Range<usize>) -> Option<(*const u8, usize)> {
        let start = self.data.as_ptr().wrapping_add((group * self.n + columns.start) * self.k);
        (self.layout == WeightLayout::Nk).then_some((start.cast(), columns.len() * self.k * size_of::<T>()))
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
        let Self { n, k, .. } = *self;
        let matrix = &self.data[group * n * k..][..n * k];
        match self.layout {
            WeightLayout::Nk => {
                let data = &matrix[columns.start * k + depth.start..];
                tile::pack_transposed(
                    s,
                    Block { data, rows: columns.len(), columns: depth.len(), stride: k },
                    panel,
                    upcoming,
                );
            }
            WeightLayout::Kn => {
                let data = &matrix[depth.start * n + columns.start..];
                tile::pack(s, Block { data, rows: depth.len(), columns: columns.len(), stride: n }, panel, upcoming);
            }
        }
    }
}
