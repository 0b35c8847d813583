//! The collectives that a sharded model uses, on a thread for each device.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak, mpsc};
use std::thread;
use std::time::Duration;

use super::report::{Check, Outcome, Sequence};
use super::{Subject, timing};
use crate::acl::{Communicator, DType, Device, DeviceSpec, Error, Graph, Result, Stream, Tensor, ops};
use crate::group::{Group, run_ranks};

const TIME_LIMIT: Duration = Duration::from_secs(60);
pub(super) const LEN: usize = 4096;

/// What each rank does.
type Test<T> = fn(&Stream, &Communicator) -> Result<T>;

/// Which NPUs take part. The CPU device is always checked as a pair.
pub(super) enum Participants<'a> {
    AllVisible,
    Listed(&'a [DeviceSpec]),
    /// Other cards may be someone else's.
    Alone,
}

pub(super) fn checks(subject: &Subject) {
    let test: Test<_> = |stream, communicator| run_rank(stream, communicator).map(|()| communicator.is_aiv());
    on_all_ranks(subject, "collectives", test, |is_aiv| {
        let chosen = if is_aiv { "HcclCommInitRootInfoConfig, in AIV mode" } else { "HcclCommInitRootInfo" };
        let sequence = Sequence { job: "collectives".into(), chosen: Some(chosen.into()), refused: Vec::new() };
        subject.log.edit(|report| report.sequences.push(sequence));
    });
}

pub(super) fn times(subject: &Subject) {
    on_all_ranks(subject, "timing a small all-reduce", time_rank, |(time, ranks)| {
        subject.log.measure(super::Timed::AllReduce.at(ranks), time, timing::MICROSECONDS);
    });
}

/// One check, which hands rank 0's result to `note`.
fn on_all_ranks<T: Send + 'static>(subject: &Subject, name: &str, test: Test<T>, note: impl FnOnce(T)) {
    let Subject { device, participants, log, .. } = *subject;
    log.check(name, |name| {
        if let (Err(why), Participants::AllVisible | Participants::Alone) = (device.require_hccl(), participants) {
            return Check { outcome: Outcome::NotOffered, ..Check::failed(name, why) };
        }
        match open(device, participants) {
            Ok(devices) => {
                let name = format!("{name} across {} device(s)", devices.len());
                Check::of(name, within(TIME_LIMIT, &devices, test).map(note).map(|()| None))
            }
            Err(error) => Check::failed(name, error),
        }
    });
}

fn open(device: &Device, participants: &Participants) -> Result<Vec<Device>> {
    match participants {
        Participants::Listed(specs) => Device::open_group(specs, specs.len(), None),
        _ if !device.is_installed_cann() => Device::open_group(&[DeviceSpec::Cpu], 2, Some(1)),
        Participants::AllVisible => Device::open_group(&[DeviceSpec::Npu(0)], device.visible_devices()? as usize, None),
        Participants::Alone => Ok(vec![device.clone()]),
    }
}

/// Runs `test` on every rank. The job is not waited for beyond `limit`: nothing can interrupt a call that is stuck in the
/// driver.
fn within<T: Send + 'static>(limit: Duration, devices: &[Device], test: Test<T>) -> std::result::Result<T, String> {
    let running = Arc::new(Mutex::new(BTreeSet::from_iter(0..devices.len())));
    let (done, outcome) = mpsc::channel();
    let any_rank = Arc::new(OnceLock::<Weak<Group>>::new());
    let job = {
        let (devices, running, any_rank) = (devices.to_vec(), running.clone(), any_rank.clone());
        move || {
            let work = |stream: &Stream, group: &Arc<Group>| {
                any_rank.get_or_init(|| Arc::downgrade(group));
                let result = test(stream, &group.new_communicator(stream)?)?;
                // The engine would do without it, but a card's owner wants to hear of it.
                if group.found_aiv_wrong() {
                    return Err(Error::Mismatch("collectives gave wrong values in AIV mode alone".into()).into());
                }
                running.lock().unwrap_or_else(PoisonError::into_inner).remove(&group.rank());
                Ok(result)
            };
            run_ranks(&devices, work, work)
        }
    };
    thread::spawn(move || drop(done.send(job())));
    match outcome.recv_timeout(limit) {
        Ok(Ok(mut results)) => Ok(results.remove(0)),
        Ok(Err(crate::Error::RankFailed { rank, cause })) => Err(format!("rank {rank} on {}: {cause}", devices[rank])),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => {
            let running = Vec::from_iter(running.lock().unwrap_or_else(PoisonError::into_inner).clone());
            let message = format!("ranks {running:?} did not finish within {limit:?}; see HCCL's log in ~/ascend/log");
            if let Some(group) = any_rank.get().and_then(Weak::upgrade) {
                group.fail(crate::Error::Unsupported(message.clone()));
            }
            Err(message)
        }
    }
}

/// Zeros and ones, so that every partial sum is exact in bf16 in whatever order the ranks are added.
fn part(rank: usize, round: usize) -> Vec<f32> {
    (0..LEN).map(|at| ((at + round) / (rank + 1) % 2) as f32).collect()
}

fn run_rank(stream: &Stream, communicator: &Communicator) -> Result<()> {
    let upload = |round| Tensor::from_f32(stream, &part(communicator.rank(), round), &[LEN], DType::Bf16);
    let input = upload(0)?;
    let step = || communicator.all_gather(&input).and_then(|all| communicator.all_reduce_sum(&input).map(|()| all));
    let compare = |gathered: &Tensor, round, how| {
        let parts: Vec<_> = (0..communicator.ranks()).map(|rank| part(rank, round)).collect();
        let sum: Vec<f32> = (0..LEN).map(|at| parts.iter().map(|part| part[at]).sum()).collect();
        match (gathered.to_f32()? == parts.concat(), input.to_f32()? == sum) {
            (true, true) => Ok(()),
            (false, _) => Err(Error::Mismatch(format!("HcclAllGather gave wrong values {how}"))),
            (_, false) => Err(Error::Mismatch(format!("HcclAllReduce in place gave a wrong sum {how}"))),
        }
    };
    compare(&step()?, 0, "when called directly")?;
    if Graph::is_offered(stream.device()) {
        let (graph, gathered) = Graph::capture(stream, step)?;
        for round in 1..3 {
            ops::copy_into(&input, &upload(round)?)?;
            graph.replay(&[])?;
            compare(&gathered, round, "in a graph; run with --eager")?;
        }
    }
    Ok(())
}

/// Every rank makes the same number of calls, so that cannot follow from the time.
fn time_rank(stream: &Stream, communicator: &Communicator) -> Result<(f64, usize)> {
    let zeros = Tensor::from_f32(stream, &[0.0; LEN], &[LEN], DType::Bf16)?;
    let time = |runs| timing::mean(stream, runs, || communicator.all_reduce_sum(&zeros));
    time(2)?;
    Ok((time(50)?, communicator.ranks()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(limit: Duration, test: fn(&Stream, &Communicator) -> Result<()>) -> String {
        within(limit, &Device::open_group(&[DeviceSpec::Cpu], 2, Some(1)).unwrap(), test).unwrap_err()
    }

    #[test]
    fn a_wrong_result_fails() {
        let message = failure(TIME_LIMIT, |stream, communicator| {
            if communicator.rank() == 0 {
                return run_rank(stream, communicator);
            }
            let input = Tensor::from_f32(stream, &part(1, 0), &[LEN], DType::Bf16)?;
            communicator.all_gather(&input)?;
            communicator.all_reduce_sum(&ops::neg(&input)?)?;
            stream.synchronize()
        });
        assert!(message.contains("rank 0") && message.contains("wrong sum"), "{message}");
    }

    #[test]
    fn a_wrong_result_in_aiv_mode_fails_although_the_ranks_do_without_it() {
        let instance = acl_cpu::Instance::new(acl_cpu::Options::default().strict(true).threads(1).devices(2));
        let devices = [0, 1].map(|index| crate::acl::faulty::idle_all_gather(&instance, index));
        let message = within(TIME_LIMIT, &devices, |_, _| Ok(())).unwrap_err();
        assert!(message.contains("wrong values in AIV mode"), "{message}");
    }

    #[test]
    fn a_rank_that_stalls_runs_into_the_limit() {
        let message = failure(Duration::from_millis(200), |stream, communicator| {
            while communicator.rank() == 1 {
                thread::park();
            }
            run_rank(stream, communicator)
        });
        assert!(message.contains("ranks [0, 1] did not finish"), "{message}");
    }
}
