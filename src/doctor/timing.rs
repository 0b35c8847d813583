//! The time that queued work takes, by the host's clock.

use std::time::Instant;

use crate::acl::{Result, Stream};

pub(super) const MICROSECONDS: &str = "microseconds";

/// The mean time of `work` over `runs` runs and the wait for the last, in microseconds.
pub(super) fn mean(stream: &Stream, runs: usize, work: impl Fn() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..runs).try_for_each(|_| work())?;
    stream.synchronize()?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / runs as f64)
}

/// [`mean`] over about 20 ms, after a run that loads the kernels.
pub(super) fn each(stream: &Stream, work: impl Fn() -> Result<()>) -> Result<f64> {
    mean(stream, 1, &work)?;
    let once = mean(stream, 1, &work)?;
    match (20_000.0 / once).min(100.0) as usize {
        0 | 1 => Ok(once),
        runs => mean(stream, runs, &work),
    }
}
