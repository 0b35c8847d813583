//! Makes a group's HCCL communicator: in AIV mode if every rank can use that and it computes rightly, else plainly.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::message::Message;
use super::{Group, out_of_step};
use crate::acl::{AbortSignal, AivClaim, Communicator, DType, Device, RootInfo, Stream, Tensor};
use crate::{Error, Result};

/// How long a rank whose call of HCCL has failed waits to hear that the others' did too.
const PATIENCE_WITH_HCCL: Duration = Duration::from_secs(5);
const WARM_UP_LEN: usize = 256;

/// A communicator, and how its first collectives went.
type Joined = Result<(Communicator, Result<()>)>;

impl<M> Group<M> {
    /// As [`new_communicator`](Self::new_communicator), except that a rank which is alone gets none.
    pub fn connect(&self, stream: &Stream) -> Result<Option<Communicator>> {
        (self.ranks > 1).then(|| self.new_communicator(stream)).transpose()
    }

    /// Returns once every rank has called it, which each does once. From then on, a failure of any rank ends the waits
    /// of `stream`.
    pub fn new_communicator(&self, stream: &Stream) -> Result<Communicator> {
        let device = stream.device();
        if self.ranks > 1 && !self.spans_processes {
            device.check_ranks_can_share_process()?;
        }
        stream.set_abort_signal(&self.alarm.signal)?;
        let (communicator, warmed) = match self.join_in_aiv_mode(device)? {
            Some(communicator) => (communicator, Ok(())),
            None => self.join_hccl(device, None)??,
        };
        self.communicator.get_or_init(|| communicator.clone());
        warmed.map(|()| communicator)
    }

    /// Whether AIV mode was passed over because it computed wrongly on this rank, and not because it was refused.
    pub fn found_aiv_wrong(&self) -> bool {
        self.found_aiv_wrong.load(Relaxed)
    }

    /// All ranks get a communicator, or none does.
    fn join_in_aiv_mode(&self, device: &Device) -> Result<Option<Communicator>> {
        // Across hosts a graph cannot hold an all-gather in this mode, and nothing tells us that they are alike.
        let claim = if self.is_on_one_host { AivClaim::take(device, self.ranks)? } else { None };
        if !self.all(claim.is_some())? {
            return Ok(None);
        }
        let joined = self.join_hccl(device, claim)?;
        let (Err(error) | Ok((_, Err(error)))) = &joined else {
            return Ok(if self.all(true)? { Some(joined?.0) } else { None });
        };
        self.vote_no_or_fail(format!(
            "AIV mode failed on this rank alone, so set HCCL_OP_EXPANSION_MODE=HOST: {error}"
        ))?;
        self.found_aiv_wrong.store(matches!(error, Error::WrongResult(_)), Relaxed);
        tracing::warn!("collectives run in HCCL's default mode, since AIV mode failed: {error}");
        Ok(None)
    }

    /// Says no in [`all`](Self::all), after a call of HCCL has failed. Ranks whose own call did not fail are still
    /// inside HCCL, waiting for this one, and cannot vote. So if no answer comes soon, the job ends with this `cause`.
    pub fn vote_no_or_fail(&self, cause: String) -> Result<()> {
        let (alarm, rank) = (&self.alarm, self.rank);
        thread::scope(|scope| {
            let (_voted, wait) = mpsc::channel::<()>();
            scope.spawn(move || {
                if wait.recv_timeout(PATIENCE_WITH_HCCL) == Err(RecvTimeoutError::Timeout) {
                    alarm.raise(rank, cause);
                }
            });
            self.all(false).map(drop)
        })
    }

    /// The outer error is the group's, and the inner ones are HCCL's.
    fn join_hccl(&self, device: &Device, aiv: Option<AivClaim>) -> Result<Joined> {
        let root = if self.rank == 0 {
            let root = RootInfo::new(device)?;
            self.send(Message::RootInfo(root.as_bytes().into()));
            root
        } else {
            let Message::RootInfo(bytes) = &*self.receive()? else { return Err(out_of_step()) };
            RootInfo::from_bytes(bytes)?
        };
        // Joining, and a first collective, block in HCCL where no alarm reaches. So a thread that can be left does both.
        let (device, signal, rank, ranks) = (device.clone(), self.alarm.signal.clone(), self.rank, self.ranks);
        let (sender, receiver) = mpsc::channel();
        self.spawn(format!("ascend-llm-hccl-{rank}"), move || {
            let joined = Communicator::join(&device, &root, rank, ranks, aiv).map(|communicator| {
                let warmed = warm_up(&communicator, &device, &signal);
                (communicator, warmed)
            });
            drop(device);
            let _ = sender.send(joined);
        })?;
        Ok(self.wait_for(&receiver)?.map_err(Error::from))
    }
}

/// Brings up the links, so that a network that does not work is found out before the weights are read. AIV mode's
/// kernels are also held to the known answer.
fn warm_up(communicator: &Communicator, device: &Device, signal: &AbortSignal) -> Result<()> {
    let stream = Stream::new(device)?;
    stream.set_abort_signal(signal)?;
    // Zeros and ones, whose sums are exact in bf16 in any order.
    let part = |rank: usize| (0..WARM_UP_LEN).map(move |at| (at / (rank + 1) % 2) as f32);
    let own = Tensor::from_f32(&stream, &Vec::from_iter(part(communicator.rank())), &[WARM_UP_LEN], DType::Bf16)?;
    let gathered = communicator.is_aiv().then(|| communicator.all_gather(&own)).transpose()?;
    communicator.all_reduce_sum(&own)?;
    stream.synchronize()?;
    let Some(gathered) = gathered.filter(|_| device.computes()) else { return Ok(()) };
    let all = Vec::from_iter((0..communicator.ranks()).flat_map(part));
    let sums = (0..WARM_UP_LEN).map(|at| all[at..].iter().step_by(WARM_UP_LEN).sum::<f32>());
    if own.to_f32()? == Vec::from_iter(sums) && gathered.to_f32()? == all {
        return Ok(());
    }
    Err(Error::WrongResult("its first collectives gave wrong values".into()))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use acl_cpu::{Fault, Instance, Options, Profile};

    use super::*;
    use crate::acl::faulty;
    use crate::group::run_ranks;

    fn instance(profile: Profile, count: usize) -> Instance {
        Instance::new(Options::default().strict(true).profile(profile).threads(1).devices(count).memory(count << 24))
    }

    fn open(instance: &Instance) -> Vec<Device> {
        (0..instance.memory_use().len()).map(|index| Device::on_cpu_index(instance, index).unwrap()).collect()
    }

    /// Whether a job on `devices` runs in AIV mode. `meanwhile` is called on rank 0, while the communicator lives.
    fn uses_aiv_during(devices: &[Device], meanwhile: impl Fn() + Sync) -> Result<bool> {
        let work = |stream: &Stream, group: &Arc<Group>| {
            let communicator = group.new_communicator(stream)?;
            if group.rank() == 0 {
                meanwhile();
            }
            let one = Tensor::from_slice(stream, &[1f32], &[1])?;
            communicator.all_reduce_sum(&one)?;
            assert_eq!(one.to_f32()?, [devices.len() as f32]);
            Ok(communicator.is_aiv())
        };
        let modes = run_ranks(devices, work, work)?;
        assert!(modes.iter().all(|&mode| mode == modes[0]), "{modes:?}");
        Ok(modes[0])
    }

    fn uses_aiv(devices: &[Device]) -> bool {
        uses_aiv_during(devices, || {}).unwrap()
    }

    #[test]
    fn one_communicator_at_a_time_is_in_aiv_mode() {
        let instance = instance(Profile::Current, 2);
        let devices = open(&instance);
        assert!(uses_aiv_during(&devices, || assert!(!uses_aiv(&devices))).unwrap());
        assert!(uses_aiv(&devices) && instance.counters().aiv_collective_calls > 0);
        assert_eq!(instance.violations(), [""; 0]);
    }

    #[test]
    fn aiv_mode_is_not_asked_for_where_it_is_unsafe() {
        for (profile, count, is_deterministic) in
            [(Profile::Cann8_1, 2, false), (Profile::Current, 9, false), (Profile::Current, 2, true)]
        {
            let instance = instance(profile, count);
            let asked = instance.inject(Fault::call("HcclCommInitRootInfoConfig").after(u64::MAX)).unwrap();
            let devices = open(&instance);
            if is_deterministic {
                devices[1].set_deterministic().unwrap();
            }
            assert_eq!((uses_aiv(&devices), asked.matches()), (false, 0), "{profile}, {count} ranks");
        }
    }

    #[test]
    fn a_refusal_or_a_wrong_result_leads_to_the_plain_mode() {
        let refusing = instance(Profile::Current, 2);
        refusing.inject(Fault::call("HcclCommInitRootInfoConfig").lasting()).unwrap();
        assert!(!uses_aiv(&open(&refusing)));

        let instance = instance(Profile::Current, 2);
        assert!(!uses_aiv(&[0, 1].map(|index| faulty::idle_all_gather(&instance, index))));
    }
}
