//! The collectives that a sharded model uses, on a thread for each device.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use super::report::{Check, Outcome};
use super::{Subject, guarded};
use crate::acl::{
    AbortSignal, Communicator, DType, Device, DeviceSpec, Error, Graph, Result, RootInfo, Stream, Tensor, ops,
};

const TIME_LIMIT: Duration = Duration::from_secs(60);
const LEN: usize = 4096;

/// Which NPUs take part. The CPU device is always checked as a pair.
pub(super) enum Group<'a> {
    AllVisible,
    Listed(&'a [DeviceSpec]),
    /// Other cards may be someone else's.
    Alone,
}

pub(super) fn checks(&Subject { device, group, .. }: &Subject) -> Vec<Check> {
    vec![guarded("collectives", |name| {
        if let (Err(why), Group::AllVisible | Group::Alone) = (device.require_hccl(), group) {
            return Check { outcome: Outcome::NotOffered, ..Check::failed(name, why) };
        }
        match open(device, group) {
            Ok(devices) => {
                let name = format!("{name} across {} device(s)", devices.len());
                Check::of(name, within(TIME_LIMIT, &devices, run_rank).map(|()| None))
            }
            Err(error) => Check::failed(name, error),
        }
    })]
}

fn open(device: &Device, group: &Group) -> Result<Vec<Device>> {
    match group {
        Group::Listed(specs) => Device::open_group(specs, specs.len(), None),
        _ if !device.is_installed_cann() => Device::open_group(&[DeviceSpec::Cpu], 2, Some(1)),
        Group::AllVisible => Device::open_group(&[DeviceSpec::Npu(0)], device.visible_devices()? as usize, None),
        Group::Alone => Ok(vec![device.clone()]),
    }
}

/// Runs `test` on every rank. The threads are not joined: nothing can interrupt one that is stuck in HCCL's set-up.
fn within(
    limit: Duration,
    devices: &[Device],
    test: fn(&Stream, &Communicator) -> Result<()>,
) -> std::result::Result<(), String> {
    let root = RootInfo::new(&devices[0]).map_err(|error| error.to_string())?;
    let (signal, ranks, deadline) = (AbortSignal::new(), devices.len(), Instant::now() + limit);
    let (done, outcomes) = mpsc::channel();
    for (rank, device) in devices.iter().cloned().enumerate() {
        let (root, signal, done) = (root.clone(), signal.clone(), done.clone());
        thread::spawn(move || {
            let run = || {
                let (communicator, stream) = (Communicator::new(&device, &root, rank, ranks)?, Stream::new(&device)?);
                stream.set_abort_signal(&signal)?;
                test(&stream, &communicator)
            };
            let outcome = run();
            drop(device);
            let _ = done.send((rank, outcome));
        });
    }
    drop(done);
    let mut running: Vec<usize> = (0..ranks).collect();
    while !running.is_empty() {
        let failure = match outcomes.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok((rank, Ok(()))) => {
                running.retain(|&other| other != rank);
                continue;
            }
            Ok((rank, Err(error))) => format!("rank {rank} on {}: {error}", devices[rank]),
            Err(_) => format!("ranks {running:?} did not finish within {limit:?}; see HCCL's log in ~/ascend/log"),
        };
        signal.abort();
        return Err(failure);
    }
    Ok(())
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
