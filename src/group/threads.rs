//! A job in one process, with a thread for each rank.

use std::sync::Arc;
use std::thread;

use super::Group;
use super::alarm::{Alarm, OnFailure};
use super::message::Payload;
use crate::acl::{self, Device, Stream};
use crate::error::catch_panic;
use crate::{Error, Result};

impl<M: Payload> Group<M> {
    /// Rank 0 and its followers, tied by channels.
    fn in_process(ranks: usize, on_failure: Option<OnFailure>) -> (Arc<Self>, Vec<Arc<Self>>) {
        let alarm = Alarm::new(on_failure);
        let (mut leader, to_leader) = Self::new(0, ranks, alarm.clone());
        let mut followers = Vec::new();
        for rank in 1..ranks {
            let (mut follower, to_follower) = Self::new(rank, ranks, alarm.clone());
            follower.peers.push(to_leader.clone());
            leader.peers.push(to_follower);
            followers.push(Arc::new(follower));
        }
        (Arc::new(leader), followers)
    }

    /// Rank 0 of a job that outlasts this call, with a thread for each of `followers`. Their errors reach it through the
    /// alarm.
    pub fn lead<F>(followers: Vec<F>, on_failure: Option<OnFailure>) -> Result<Arc<Self>>
    where
        F: FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    {
        let (leader, groups) = Self::in_process(followers.len() + 1, on_failure);
        for (group, work) in groups.into_iter().zip(followers) {
            leader.spawn(group.thread_name(), move || drop(group.run(work))).map_err(|error| leader.fail(error))?;
        }
        Ok(leader)
    }

    /// Does a rank's `work`. An error or a panic ends the other ranks' too.
    fn run<T>(self: Arc<Self>, work: impl FnOnce(&Arc<Self>) -> Result<T>) -> Result<T> {
        catch_panic(|| work(&self)).inspect_err(|error| drop(self.alarm.raise(self.rank, error.to_string())))
    }

    fn thread_name(&self) -> String {
        format!("ascend-llm-rank-{}", self.rank)
    }
}

/// Runs a job to its end: `first` as rank 0 on this thread, and `other` on a thread for each further device. The first
/// rank to fail ends all, and its error is returned.
pub(crate) fn run_ranks<M: Payload, T: Send>(
    devices: &[Device],
    first: impl FnOnce(&Stream, &Arc<Group<M>>) -> Result<T>,
    other: impl Fn(&Stream, &Arc<Group<M>>) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let streams = devices.iter().map(Stream::new).collect::<acl::Result<Vec<_>>>()?;
    if let [stream] = &streams[..] {
        return Ok(vec![first(stream, &Group::alone())?]);
    }
    let (leader, followers) = Group::in_process(devices.len(), None);
    let (alarm, other) = (leader.alarm.clone(), &other);
    // A rank that left with work queued would take its communicator from under the others.
    let finish = |stream: &Stream, result: T| Result::Ok(stream.synchronize().map(|()| result)?);
    let mut outcomes: Vec<Result<T>> = thread::scope(|scope| {
        let mut threads = Vec::new();
        for (group, stream) in followers.into_iter().zip(&streams[1..]) {
            let thread = thread::Builder::new().name(group.thread_name());
            let thread = thread.spawn_scoped(scope, move || group.run(|group| finish(stream, other(stream, group)?)));
            threads.push(thread.map_err(|cause| leader.fail(Error::Thread { cause }))?);
        }
        let own = leader.run(|group| finish(&streams[0], first(&streams[0], group)?));
        let others = threads.into_iter().map(|thread| thread.join().expect("a rank catches its panics"));
        Result::Ok([own].into_iter().chain(others).collect())
    })?;

    let Some(rank) = alarm.first_to_fail() else { return outcomes.into_iter().collect() };
    outcomes.swap(0, rank);
    outcomes.into_iter().collect::<Result<_>>().map_err(|error| match error {
        Error::Device(_) | Error::Unsupported(_) | Error::Panic { .. } => {
            Error::RankFailed { rank, cause: error.to_string() }
        }
        // The input is at fault, for every rank alike.
        _ => error,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::acl::{DeviceSpec, Tensor};

    /// Sums the ranks' numbers, but for rank 2, which does `instead` once they are connected.
    fn sum_unless(instead: impl Fn() -> Result<()> + Sync) -> Result<Vec<f32>> {
        let work = |stream: &Stream, group: &Arc<Group>| {
            let communicator = group.connect(stream)?.unwrap();
            if group.rank() == 2 {
                instead()?;
            }
            let number = Tensor::from_slice(stream, &[group.rank() as f32], &[1])?;
            communicator.all_reduce_sum(&number)?;
            Ok(10.0 * number.to_f32()?[0] + group.rank() as f32)
        };
        run_ranks(&Device::open_group(&[DeviceSpec::Cpu], 3, Some(1)).unwrap(), work, work)
    }

    #[test]
    fn results_come_in_the_order_of_the_ranks() {
        assert_eq!(sum_unless(|| Ok(())).unwrap(), [30.0, 31.0, 32.0]);
    }

    #[test]
    fn the_first_to_fail_ends_the_others_waits_and_is_the_one_reported() {
        assert!(matches!(sum_unless(|| Err(Error::EmptyPrompt)), Err(Error::EmptyPrompt)));
        let error = sum_unless(|| panic!("a rank's bug")).unwrap_err();
        assert!(matches!(&error, Error::RankFailed { rank: 2, cause } if cause.contains("a rank's bug")), "{error}");
    }
}
