//! Ways to move a step's rows: cutting a joint product into its parts, and writing keys and values to the cache.

use std::fmt;

use super::{BLOCK_SIZE, Candidate, Kernel};
use crate::acl::{Result, Tensor, ops};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SplitKernel {
    Fused,
    /// One copy for each part.
    Copies,
}

impl Candidate for SplitKernel {
    const KEY: fn(Self) -> Kernel = Kernel::Split;
    const JOB: &str = "splitting a joint product";
    const CANDIDATES: &[Self] = &[Self::Fused, Self::Copies];
}

impl fmt::Display for SplitKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fused => "aclnnSplitWithSize",
            Self::Copies => "aclnnInplaceCopy for each part",
        })
    }
}

impl SplitKernel {
    /// Cuts `[tokens, sum of widths]` into contiguous parts.
    pub(in crate::layers) fn run(self, x: &Tensor, widths: &[usize]) -> Result<Vec<Tensor>> {
        // The parts of one row are contiguous as they lie.
        if self == Self::Fused && x.shape()[0] > 1 {
            return ops::split(x, widths, 1);
        }
        let part = |index: usize| ops::contiguous(&x.narrow(1, widths[..index].iter().sum(), widths[index])?);
        (0..widths.len()).map(part).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CacheWriteKernel {
    /// Keys and values in one kernel.
    Fused,
    Separate,
}

impl Candidate for CacheWriteKernel {
    const KEY: fn(Self) -> Kernel = Kernel::CacheWrite;
    const JOB: &str = "writing the cache";
    const CANDIDATES: &[Self] = &[Self::Fused, Self::Separate];
}

impl fmt::Display for CacheWriteKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fused => "aclnnScatterPaKvCache",
            Self::Separate => "aclnnScatterNdUpdate twice",
        })
    }
}

impl CacheWriteKernel {
    /// Writes keys and values, `[tokens, heads, width]`, to these `slots` of caches of `[all slots, heads, width]`.
    pub(in crate::layers) fn run(self, caches: [&Tensor; 2], slots: &Tensor, rows: [&Tensor; 2]) -> Result<()> {
        if self == Self::Separate {
            return caches.into_iter().zip(rows).try_for_each(|(cache, rows)| ops::scatter_rows(cache, slots, rows));
        }
        let [keys, values] = caches.map(|cache| {
            cache
                .dims()
                .and_then(|[slots, heads, width]| cache.reshape(&[slots / BLOCK_SIZE, BLOCK_SIZE, heads, width]))
        });
        ops::scatter_paged([&keys?, &values?], slots, rows)
    }
}
