//! Chooses by timing among ways to do one job, where Huawei's sources do not say which is faster.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use crate::acl::{DType, Device, Event, Stream, Tensor, ops};
use crate::{Error, Result};

/// A later candidate must save this share of the time, so that noise does not decide.
const MARGIN: f64 = 0.03;
const RUNS: u32 = 8;
/// Stands for work that could not be timed. It is over four seconds.
const NEVER_NANOSECONDS: usize = u32::MAX as usize;

/// The least of every rank's number.
type Vote = Arc<dyn Fn(usize) -> Result<usize> + Send + Sync>;

/// Makes the choices of one load. Clones share what has been chosen. The default times nothing and asks no other rank.
#[derive(Clone, Default)]
pub(crate) struct Tuner {
    timed_on: Option<Device>,
    vote: Option<Vote>,
    chosen: Arc<Mutex<HashMap<String, Option<usize>>>>,
}

impl Tuner {
    /// Times candidates on the device, if one is given. `least` must return the least of the numbers that the ranks pass.
    pub fn new(timed_on: Option<Device>, least: impl Fn(usize) -> Result<usize> + Send + Sync + 'static) -> Self {
        Self { timed_on, vote: Some(Arc::new(least)), ..Self::default() }
    }

    /// Of the candidates that every rank has, the fastest on its slowest rank or, if nothing is timed, the first.
    ///
    /// A rank passes `None` for one that it cannot use, and all ranks ask about the same jobs in the same order. `prepare`
    /// makes a candidate's inputs on the stream that it is given, and returns the work to time. Only the first question
    /// about a `job` is put to the device, so its name must tell its shapes.
    pub fn fastest<K: Copy + fmt::Display, W: Fn() -> Result<()>>(
        &self,
        job: &str,
        candidates: &[Option<K>],
        prepare: impl Fn(&Stream, K) -> Result<W>,
    ) -> Result<Option<K>> {
        let chosen = || self.chosen.lock().unwrap_or_else(PoisonError::into_inner);
        let known = chosen().get(job).copied();
        let time = |device: &Device, candidate| {
            let stream = Stream::new(device)?;
            device_time(&stream, &prepare(&stream, candidate)?)
        };
        let index = known.map_or_else(|| self.choose(job, candidates, time), Ok)?;
        chosen().insert(job.into(), index);
        Ok(index.and_then(|index| *candidates.get(index)?))
    }

    fn choose<K: Copy + fmt::Display>(
        &self,
        job: &str,
        candidates: &[Option<K>],
        time: impl Fn(&Device, K) -> Result<Duration>,
    ) -> Result<Option<usize>> {
        let mut shared = Vec::new();
        for (index, candidate) in candidates.iter().enumerate() {
            if self.least(candidate.is_some().into())? == 1 {
                shared.extend(candidate.map(|candidate| (index, candidate)));
            }
        }
        let Some(device) = self.timed_on.as_ref().filter(|_| shared.len() > 1) else {
            return Ok(shared.first().map(|&(index, _)| index));
        };
        let mut best: Option<(usize, f64)> = None;
        for (index, candidate) in shared {
            let own = match time(device, candidate) {
                Ok(time) => (time.as_nanos() as usize).min(NEVER_NANOSECONDS),
                Err(Error::Device(error)) if error.is_refusal() => NEVER_NANOSECONDS,
                Err(error) => return Err(error),
            };
            let slowest = (NEVER_NANOSECONDS - self.least(NEVER_NANOSECONDS - own)?) as f64;
            tracing::debug!("{job}: {candidate} takes {:.1} µs", slowest / 1e3);
            if best.is_none_or(|(_, time)| slowest < (1.0 - MARGIN) * time) {
                best = Some((index, slowest));
            }
        }
        Ok(best.map(|(index, _)| index))
    }

    fn least(&self, value: usize) -> Result<usize> {
        self.vote.as_ref().map_or(Ok(value), |least| least(value))
    }
}

impl fmt::Debug for Tuner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tuner").field("chosen", &self.chosen).finish_non_exhaustive()
    }
}

/// The time that one run of `work` takes the device, as in a graph.
///
/// Launching a small kernel takes the host longer than running it takes the device. So the runs are queued behind
/// products that keep the device busy, and those grow until it has not reached the first run when the last is queued.
fn device_time(stream: &Stream, work: &impl Fn() -> Result<()>) -> Result<Duration> {
    const LARGEST_SIDE: usize = 8192;
    let (start, end) = (Event::timed(stream.device())?, Event::timed(stream.device())?);
    // Loads its kernels.
    work()?;
    let mut side = 256;
    loop {
        let zeros = Tensor::empty(stream, &[side, side], DType::Bf16)?;
        zeros.zero()?;
        (0..4).try_for_each(|_| ops::matmul(&zeros, &zeros).map(drop))?;
        stream.record(&start)?;
        (0..RUNS).try_for_each(|_| work())?;
        stream.record(&end)?;
        let was_held_back = !start.is_complete()?;
        stream.synchronize()?;
        if was_held_back || side == LARGEST_SIDE {
            return Ok(end.since(&start)? / RUNS);
        }
        side *= 2;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::acl::{self, DeviceSpec};

    fn device() -> Device {
        Device::open_with(DeviceSpec::Cpu, Some(1)).unwrap()
    }

    /// What a rank chooses among candidates that take so many microseconds, if another rank casts `votes`.
    fn choose(own: &[Option<u64>], votes: &[usize]) -> Option<usize> {
        let votes = Mutex::new(Vec::from(votes).into_iter());
        let least = move |own: usize| Ok(votes.lock().unwrap().next().map_or(own, |other| other.min(own)));
        let time = |_: &Device, microseconds| match microseconds {
            0 => Err(acl::Error::Runtime {
                function: "aclrtMalloc",
                status: acl_sys::ACL_ERROR_RT_MEMORY_ALLOCATION,
                message: String::new(),
            }
            .into()),
            _ => Ok(Duration::from_micros(microseconds)),
        };
        Tuner::new(Some(device()), least).choose("job", own, time).unwrap()
    }

    #[test]
    fn the_fastest_wins_unless_it_is_close_to_an_earlier_one() {
        assert_eq!(choose(&[Some(100), Some(50), Some(70)], &[]), Some(1));
        assert_eq!(choose(&[Some(100), Some(99)], &[]), Some(0));
        assert_eq!(choose(&[None, Some(100), Some(500)], &[]), Some(1));
        assert_eq!(choose(&[Some(0), Some(500)], &[]), Some(1), "the first is refused");
        assert_eq!(choose(&[None, None], &[]), None);
    }

    #[test]
    fn another_rank_can_rule_a_candidate_out_or_be_slow_at_it() {
        let taking = |microseconds: usize| NEVER_NANOSECONDS - 1000 * microseconds;
        assert_eq!(choose(&[Some(100), Some(50)], &[1, 0]), Some(0));
        assert_eq!(choose(&[Some(100), Some(50)], &[1, 1, taking(100), taking(200)]), Some(0));
        assert_eq!(choose(&[Some(100), Some(50)], &[1, 1, taking(10), taking(60)]), Some(1));
    }

    #[test]
    fn work_is_timed_once_for_a_job_and_never_without_a_device() {
        let runs = Cell::new(0);
        let count = || {
            runs.set(runs.get() + 1);
            Ok(())
        };
        let ask = |tuner: &Tuner| tuner.fastest("job", &[None, Some('a'), Some('b')], |_, _| Ok(count)).unwrap();
        assert_eq!((ask(&Tuner::default()), runs.get()), (Some('a'), 0));

        // A dry run's products take no time, however large they grow.
        let tuner = Tuner::new(Some(Device::without_memory().unwrap()), Ok);
        let (first, timed_runs) = (ask(&tuner), runs.get());
        assert!(first.is_some() && timed_runs > 2 * RUNS, "{timed_runs} runs");
        assert_eq!((ask(&tuner.clone()), runs.get()), (first, timed_runs));
    }
}
