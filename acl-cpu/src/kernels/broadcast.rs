//! Element-wise arithmetic and sums, for any element type.

use super::ThreadPool;
use super::dtype::{Dtype, Lane, TILE, for_each_chunk};
use super::strided::Walk;

/// `out = f(inputs)`, computed in `L` and rounded once. `out` is contiguous, and `walk` steps by 0 or 1 along a row.
pub fn map<L: Lane, const N: usize>(
    pool: &ThreadPool,
    walk: &Walk<N>,
    inputs: [(Dtype, &[u8]); N],
    (dtype, out): (Dtype, &mut [u8]),
    f: impl Fn([L; N]) -> L + Sync,
) {
    let size = dtype.size();
    for_each_chunk(pool, out, size, |first, out| {
        let (mut tiles, mut results) = ([[L::zeroed(); TILE]; N], [L::zeroed(); TILE]);
        let (mut done, total) = (0, out.len() / size);
        while done < total {
            let len = TILE.min(total - done).min(walk.width - (first + done) % walk.width);
            let positions = walk.positions(first + done);
            for (i, tile) in tiles.iter_mut().enumerate() {
                let (dtype, src) = inputs[i];
                let src = &src[positions[i] * dtype.size()..];
                if walk.steps[i] == 0 {
                    L::load(dtype, src, &mut tile[..1]);
                    let value = tile[0];
                    tile[..len].fill(value);
                } else {
                    L::load(dtype, src, &mut tile[..len]);
                }
            }
            for (j, result) in results[..len].iter_mut().enumerate() {
                *result = f(std::array::from_fn(|i| tiles[i][j]));
            }
            L::store(dtype, &results[..len], &mut out[done * size..]);
            done += len;
        }
    });
}

/// `x = f(x)` for each element, computed in `L`.
pub fn map_in_place<L: Lane>(pool: &ThreadPool, dtype: Dtype, x: &mut [u8], f: impl Fn(L) -> L + Sync) {
    for_each_chunk(pool, x, dtype.size(), |_, x| {
        let mut tile = [L::zeroed(); TILE];
        for x in x.chunks_mut(TILE * dtype.size()) {
            let tile = &mut tile[..x.len() / dtype.size()];
            L::load(dtype, x, tile);
            tile.iter_mut().for_each(|value| *value = f(*value));
            L::store(dtype, tile, x);
        }
    });
}

/// The sum of each `width`-long row, accumulated in `L`.
pub fn sum_rows<L: Lane>(pool: &ThreadPool, dtype: Dtype, x: &[u8], width: usize, out: &mut [u8]) {
    let size = dtype.size();
    pool.for_each_row(out, size, |row, out| {
        let (mut tile, mut total) = ([L::zeroed(); TILE], L::zeroed());
        // Summing tile by tile keeps the rounding error of a long row small.
        for x in x[row * width * size..][..width * size].chunks(TILE * size) {
            let tile = &mut tile[..x.len() / size];
            L::load(dtype, x, tile);
            // Sixteen sums side by side can be one vector.
            let (mut sums, (vectors, rest)) = ([L::zeroed(); 16], tile.as_chunks::<16>());
            for vector in vectors {
                sums = std::array::from_fn(|lane| sums[lane] + vector[lane]);
            }
            total = total + sums.iter().chain(rest).fold(L::zeroed(), |sum, &value| sum + value);
        }
        L::store(dtype, &[total], out);
    });
}

/// The sum of the rows of `x`, each as long as `out`, accumulated in `L`.
pub fn sum_columns<L: Lane>(pool: &ThreadPool, dtype: Dtype, x: &[u8], out: &mut [u8]) {
    let (size, row_bytes) = (dtype.size(), out.len());
    for_each_chunk(pool, out, size, |first, out| {
        for (index, out) in out.chunks_mut(TILE * size).enumerate() {
            let (mut tile, mut totals, len) = ([L::zeroed(); TILE], [L::zeroed(); TILE], out.len() / size);
            for row in x.chunks_exact(row_bytes) {
                L::load(dtype, &row[(first + index * TILE) * size..], &mut tile[..len]);
                totals.iter_mut().zip(&tile[..len]).for_each(|(total, &value)| *total = *total + value);
            }
            L::store(dtype, &totals[..len], out);
        }
    });
}

/// The running sum along each `width`-long row, accumulated in `L`.
pub fn running_sums<L: Lane>(pool: &ThreadPool, dtype: Dtype, x: &[u8], width: usize, out: &mut [u8]) {
    let size = dtype.size();
    pool.for_each_row(out, width * size, |row, out| {
        let (mut tile, mut total) = ([L::zeroed(); TILE], L::zeroed());
        for (x, out) in x[row * width * size..][..width * size].chunks(TILE * size).zip(out.chunks_mut(TILE * size)) {
            let tile = &mut tile[..x.len() / size];
            L::load(dtype, x, tile);
            for value in tile.iter_mut() {
                total = total + *value;
                *value = total;
            }
            L::store(dtype, tile, out);
        }
    });
}
