//! The register-blocked product behind large matmuls and attention.
//!
//! The right operand is a *panel*: `[depth, width]` in `f32`, a few vectors wide and small enough for the first-level
//! cache, packed just before use. The left operand is plain `f32` rows, taken a few at a time.

use std::ops::Range;

use super::element::{Element, Encoding, convert};
use super::memory::CACHE_LINE;
use super::prefetch::Upcoming;
use super::simd::{Simd, vectorized};

/// Rows in a tile. Their sums take three quarters of the registers, which leaves a panel's row and one broadcast.
pub(super) const TILE_ROWS: usize = 6;
const MAX_PANEL_VECTORS: usize = 4;
/// Steps along the depth between rounds of prefetching.
const ROUND: usize = 8;
/// Packing a panel prefetches as often as multiplying this many tiles by it.
const PACKING_IN_TILES: usize = 2;

/// The number of columns in a panel.
pub(super) const fn panel_width<S: Simd>() -> usize {
    panel_vectors::<S>() * S::LANES
}

const fn panel_vectors<S: Simd>() -> usize {
    S::REGISTERS / 8
}

/// Part of a matrix whose rows are contiguous.
#[derive(Clone, Copy)]
pub(super) struct Block<'a, T> {
    pub data: &'a [T],
    pub rows: usize,
    pub columns: usize,
    pub stride: usize,
}

impl<'a, T> Block<'a, T> {
    #[inline(always)]
    fn row(&self, row: usize) -> &'a [T] {
        &self.data[row * self.stride..][..self.columns]
    }

    #[inline(always)]
    pub fn check_bounds(&self) {
        let inside = self.rows == 0 || (self.rows - 1) * self.stride + self.columns <= self.data.len();
        assert!(inside, "a matrix reaches past the end of its slice");
    }
}

/// Fills a panel whose columns are the rows of `src`, then zeros.
pub(super) fn pack_transposed<S: Simd, T: Element>(s: S, src: Block<T>, panel: &mut [f32], upcoming: &mut Upcoming) {
    let width = panel_width::<S>();
    let panel = &mut panel[..src.columns * width];
    src.check_bounds();
    assert!(src.rows <= width);
    if src.rows < width {
        panel.fill(0.0);
    }
    let (whole_rows, whole_columns) = (src.rows / S::LANES * S::LANES, src.columns / S::LANES * S::LANES);
    vectorized!(s, {
        let (from, stride, to) = (src.data.as_ptr(), src.stride, panel.as_mut_ptr());
        let (width, mut ahead) = (panel_width::<S>(), *upcoming);
        // Neighbouring `bf16` move together as one word, which halves the shuffles.
        let paired = if T::ENCODING == Encoding::Bf16 { whole_columns / (2 * S::LANES) * 2 * S::LANES } else { 0 };
        for row in (0..whole_rows).step_by(S::LANES) {
            for column in (0..paired).step_by(2 * S::LANES) {
                ahead.fetch_round(s);
                ahead.fetch_round(s);
                // SAFETY: the two squares lie inside `src` and `panel`, whose bounds were checked above.
                unsafe {
                    let words = s.load_square_across(from.add(row * stride + column).cast(), 2 * stride);
                    for (word, &words) in words[..S::LANES].iter().enumerate() {
                        let ([even, odd], to) = (s.split_pairs(words), to.add((column + 2 * word) * width + row));
                        s.store(to, even);
                        s.store(to.add(width), odd);
                    }
                }
            }
            for column in (paired..whole_columns).step_by(S::LANES) {
                ahead.fetch_round(s);
                // SAFETY: as above, for one square.
                unsafe { s.transpose(from.add(row * stride + column), stride, to.add(column * width + row), width) };
            }
        }
        *upcoming = ahead;
    });
    for row in if whole_columns == src.columns { whole_rows } else { 0 }..src.rows {
        let done = if row < whole_rows { whole_columns } else { 0 };
        for (column, x) in src.row(row).iter().enumerate().skip(done) {
            panel[column * width + row] = x.to_f32();
        }
    }
}

/// Fills a panel whose columns are the columns of `src`, then zeros.
pub(super) fn pack<S: Simd, T: Element>(s: S, src: Block<T>, panel: &mut [f32], upcoming: &mut Upcoming) {
    vectorized!(s, {
        let (src, width, mut ahead) = (src, panel_width::<S>(), *upcoming);
        for (row, dst) in panel[..src.rows * width].chunks_exact_mut(width).enumerate() {
            if row % (ROUND / PACKING_IN_TILES) == 0 {
                ahead.fetch_round(s);
            }
            if src.columns == width {
                let row = &src.row(row)[..width];
                for vector in 0..panel_vectors::<S>() {
                    s.write(&mut dst[vector * S::LANES..], s.read(&row[vector * S::LANES..]));
                }
            } else {
                dst.fill(0.0);
                convert(s, src.row(row), &mut dst[..src.columns]);
            }
        }
        *upcoming = ahead;
    });
}

/// The rounds of prefetching in products of `rows` rows with panels whose depths add up to `depth`, packing included.
pub(super) fn rounds(rows: usize, depth: usize) -> usize {
    (rows.div_ceil(TILE_ROWS) + PACKING_IN_TILES) * depth.div_ceil(ROUND)
}

/// Cuts `rows` into tiles of even height, because a very low one has too few sums to hide the latency of its additions.
#[inline(always)]
pub(super) fn tiles(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let count = rows.div_ceil(TILE_ROWS);
    let (height, taller) = (rows / count.max(1), rows % count.max(1));
    (0..count).map(move |tile| tile * height + tile.min(taller)..(tile + 1) * height + (tile + 1).min(taller))
}

/// `sums += left * panel`, where the rows of `sums` are a panel wide and `sums_stride` apart.
pub(super) fn multiply<S: Simd>(
    s: S,
    left: Block<f32>,
    panel: &[f32],
    sums: &mut [f32],
    sums_stride: usize,
    upcoming: &mut Upcoming,
) {
    multiply_lanes::<S, false>(s, left, panel, sums, sums_stride, upcoming);
}

/// [`multiply`], where with `PAIRS` each `f32` of `left` and `panel` is two `bf16`, neighbours along the depth.
pub(super) fn multiply_lanes<S: Simd, const PAIRS: bool>(
    s: S,
    left: Block<f32>,
    panel: &[f32],
    sums: &mut [f32],
    sums_stride: usize,
    upcoming: &mut Upcoming,
) {
    for Range { start: row, end } in tiles(left.rows) {
        let rows = end - row;
        let tile = match rows {
            1 => multiply_tile::<S, 1, PAIRS>,
            2 => multiply_tile::<S, 2, PAIRS>,
            3 => multiply_tile::<S, 3, PAIRS>,
            4 => multiply_tile::<S, 4, PAIRS>,
            5 => multiply_tile::<S, 5, PAIRS>,
            _ => multiply_tile::<S, TILE_ROWS, PAIRS>,
        };
        let left = Block { data: &left.data[row * left.stride..], rows, ..left };
        tile(s, left, panel, &mut sums[row * sums_stride..], sums_stride, upcoming);
    }
}

fn multiply_tile<S: Simd, const ROWS: usize, const PAIRS: bool>(
    s: S,
    left: Block<f32>,
    panel: &[f32],
    sums: &mut [f32],
    sums_stride: usize,
    upcoming: &mut Upcoming,
) {
    left.check_bounds();
    assert!(left.rows == ROWS && panel.len() >= left.columns * panel_width::<S>());
    assert!(sums.len() >= (ROWS - 1) * sums_stride + panel_width::<S>());
    assert!(!PAIRS || s.has_pair_product());
    // SAFETY: the assertions above cover `ROWS` rows of `left` and `sums`, and a panel row per column of `left`.
    vectorized!(s, unsafe {
        let (stride, depth, sums, sums_stride) = (left.stride, left.columns, sums.as_mut_ptr(), sums_stride);
        let (mut left, mut panel, mut ahead) = (left.data.as_ptr(), panel.as_ptr(), *upcoming);
        let mut next_tile = left.wrapping_add(ROWS * stride);
        let mut tile = [[s.splat(0.0); MAX_PANEL_VECTORS]; ROWS];
        for _ in 0..depth / ROUND {
            ahead.fetch_round(s);
            for line in 0..ROWS.div_ceil(2) {
                s.prefetch(next_tile.cast::<u8>().wrapping_add(CACHE_LINE * line));
            }
            next_tile = next_tile.wrapping_add(ROWS * ROUND);
            for _ in 0..ROUND {
                add_outer_product::<S, ROWS, PAIRS>(s, &mut tile, left, stride, panel);
                (left, panel) = (left.add(1), panel.add(panel_width::<S>()));
            }
        }
        for _ in 0..depth % ROUND {
            add_outer_product::<S, ROWS, PAIRS>(s, &mut tile, left, stride, panel);
            (left, panel) = (left.add(1), panel.add(panel_width::<S>()));
        }
        for (row, products) in tile.iter().enumerate() {
            for (vector, &product) in products[..panel_vectors::<S>()].iter().enumerate() {
                let sums = sums.add(row * sums_stride + vector * S::LANES);
                s.store(sums, s.add(s.load(sums), product));
            }
        }
        *upcoming = ahead;
    });
}

/// # Safety
/// `ROWS` values `stride` apart must be readable at `column`, and a panel's width at `panel_row`. `PAIRS` needs
/// [`Simd::has_pair_product`].
#[inline(always)]
unsafe fn add_outer_product<S: Simd, const ROWS: usize, const PAIRS: bool>(
    s: S,
    tile: &mut [[S::Vector; MAX_PANEL_VECTORS]; ROWS],
    column: *const f32,
    stride: usize,
    panel_row: *const f32,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut right = tile[0];
        for (vector, right) in right[..panel_vectors::<S>()].iter_mut().enumerate() {
            *right = s.load(panel_row.add(vector * S::LANES));
        }
        for (row, sums) in tile.iter_mut().enumerate() {
            let left = s.splat(*column.add(row * stride));
            for (sum, &right) in sums.iter_mut().zip(&right[..panel_vectors::<S>()]) {
                *sum = if PAIRS { s.mul_add_pairs(left, right, *sum) } else { s.mul_add(left, right, *sum) };
            }
        }
    }
}
