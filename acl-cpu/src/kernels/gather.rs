//! Moving whole rows by index.

use super::ThreadPool;

/// Row `i` of `out` becomes row `source(i)` of `src`, or zeros if there is none. Rows are `width` bytes.
pub fn gather_rows(
    pool: &ThreadPool,
    src: &[u8],
    width: usize,
    out: &mut [u8],
    source: impl Fn(usize) -> Option<usize> + Sync,
) {
    if !out.is_empty() {
        pool.for_each_row(out, width, |i, out| match source(i) {
            Some(row) => out.copy_from_slice(&src[row * width..][..width]),
            None => out.fill(0),
        });
    }
}

/// Row `i` of `src` goes to row `targets[i]` of `out`, unless that is negative. Rows are `width` bytes.
pub fn scatter_rows(src: &[u8], width: usize, targets: &[i64], out: &mut [u8]) {
    for (i, &target) in targets.iter().enumerate() {
        if let Ok(row) = usize::try_from(target) {
            out[row * width..][..width].copy_from_slice(&src[i * width..][..width]);
        }
    }
}
