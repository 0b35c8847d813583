//! HCCL: communicators and the collectives that streams run through them.
//!
//! The process that made the root info holds a [`hub::Hub`]. Each rank hands it its part of a collective, directly or
//! over TCP, and sleeps until the hub sends every rank the same result.

mod aiv;
mod call;
mod hub;
mod root;
mod settings;
mod tcp;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, slice};

use acl_sys::*;
use smallvec::smallvec;

pub(crate) use call::{Call, Kind};
use hub::{Hub, Introduction, Outlet, Reply};
use root::Root;
pub(crate) use root::create as create_root;

use super::memory::{Memory, Place};
use super::stream::{Deadline, Stream};
use super::task::{Action, Position, Task, Use, Work};
use super::thread::{self, Caller};
use super::{Error, Handle, Result, lock, stream};
use crate::ops::Profile;

/// Far more than any job has, and few enough that a wrong count costs no memory.
const MAX_RANKS: u32 = 1 << 16;

fn error(status: HcclResult, message: impl Into<String>) -> Error {
    Error::new(status as i32, message)
}

fn misuse(status: HcclResult, message: impl Into<String>) -> Error {
    Error::misuse(status as i32, message)
}

enum Link {
    /// A dry run's, which has nobody to wait for.
    Alone,
    Local(Arc<Hub>),
    Remote(tcp::Connection),
}

/// One rank's end of a communicator.
pub(super) struct Communicator {
    pub context: Handle,
    device: usize,
    rank: u32,
    ranks: u32,
    link: Link,
    /// Locked for the length of a collective.
    inbox: Mutex<Inbox>,
    /// Into `inbox`.
    outlet: Outlet,
    connect_timeout: Duration,
    timeout: Duration,
    is_deterministic: bool,
    is_aiv: bool,
    /// Before CANN 9.0, AIV mode has kernels only on the device of the process's first communicator in it.
    lacks_kernels: bool,
    /// Device memory that a dry run charges for it.
    buffer_bytes: usize,
}

struct Inbox {
    replies: Receiver<Reply>,
    /// After one failure the ranks are out of step for good.
    failure: Option<Error>,
}

impl Communicator {
    /// Ends this rank's part, and fails any collective that waits for it or that it waits in.
    pub fn leave(&self) {
        let _ = self.outlet.send(Err(error(HCCL_E_UNAVAIL, "the communicator was destroyed before this ran")));
        match &self.link {
            Link::Alone => {}
            Link::Local(hub) => {
                hub.leave(self.rank);
                hub.flush();
            }
            Link::Remote(connection) => connection.close(),
        }
    }

    /// The hub's next reply. If there is none in time, the hub is asked to fail and to say whom it was waiting for.
    fn receive(&self, inbox: &mut Inbox, timeout: Duration) -> Reply {
        const ANSWER_WITHIN: Duration = Duration::from_secs(5);
        let reply = inbox.replies.recv_timeout(timeout).or_else(|_| {
            match &self.link {
                Link::Alone => {}
                Link::Local(hub) => hub.time_out(timeout),
                Link::Remote(connection) => connection.send(tcp::Request::TimeOut(timeout)),
            }
            inbox.replies.recv_timeout(ANSWER_WITHIN)
        });
        let silent = |_| Err(error(HCCL_E_TIMEOUT, format!("the root's process has not answered for {timeout:?}")));
        reply.unwrap_or_else(silent).inspect_err(|error| inbox.failure = Some(error.clone()))
    }

    /// Gives this rank's part of `call`, and returns the result once every rank has.
    fn meet(&self, call: Call, part: Vec<u8>, timeout: Duration) -> Reply {
        let mut inbox = lock(&self.inbox);
        inbox.failure.clone().map_or(Ok(()), Err)?;
        match &self.link {
            Link::Alone => return Ok(Arc::default()),
            Link::Local(hub) => hub.contribute(self.rank, call, part),
            Link::Remote(connection) => connection.send(tcp::Request::Contribute(call, part)),
        }
        self.receive(&mut inbox, timeout)
    }

    /// If `stream` is being captured, blocks until every rank captures `call`, as a card does to set up its links.
    fn link_if_capturing(&self, caller: &Caller, stream: Handle, call: Call) -> Result {
        let mut state = caller.shared.state();
        if state.capture_of(stream).is_none() {
            return Ok(());
        }
        // The hub takes a rank's calls in order, so those that are queued go first.
        let uses_it = |task: &Task| task.has_collective(&|used| ptr::eq(used, self));
        let last_use = |(handle, stream): (Handle, &Stream)| {
            stream.tasks_through_last(uses_it).map(|tasks| Position { stream: handle, tasks })
        };
        let ends: Vec<_> = state.streams.iter().filter_map(last_use).collect();
        drop(stream::sleep_until(&caller.shared, state, Deadline::NEVER, |state| state.demand_all(&ends)));
        self.meet(call.captured(), Vec::new(), self.connect_timeout).map(drop)
    }

    /// Runs one collective, from the first use to the second, and returns when every rank has given its part.
    ///
    /// # Safety
    /// No other thread may use those bytes meanwhile.
    pub unsafe fn exchange(&self, call: Call, uses: &[Use]) -> Result {
        let (send, receive) = (&uses[0], &uses[1]);
        // SAFETY: `uses` keeps the bytes mapped, and the caller vouches for the rest.
        let part = unsafe { slice::from_raw_parts(send.pointer(), send.bytes.len()) }.to_vec();
        let reply = self.meet(call, part, self.timeout);
        // A wait returns the runtime's statuses, not HCCL's.
        let result = reply.map_err(|error| {
            let timed_out = error.status == HCCL_E_TIMEOUT as i32;
            let status = if timed_out { ACL_ERROR_RT_WAIT_TIMEOUT } else { ACL_ERROR_RT_INTERNAL_ERROR };
            error.with_status(status).within(call.name())
        })?;
        assert_eq!(result.len(), receive.bytes.len(), "the hub checks that all ranks make the same call");
        // SAFETY: as above.
        unsafe { ptr::copy_nonoverlapping(result.as_ptr(), receive.pointer(), result.len()) };
        Ok(())
    }
}

/// `HcclCommInitRootInfo` and `HcclCommInitRootInfoConfig`, which return once every rank has called.
pub(crate) fn join(ranks: u32, root: &HcclRootInfo, rank: u32, config: Option<&HcclCommConfig>) -> Result<Handle> {
    let Caller { shared, context, device } = Caller::get()?;
    if rank >= ranks || ranks > MAX_RANKS {
        return Err(misuse(HCCL_E_PARA, format!("there is no rank {rank} of {ranks}, or that is too many ranks")));
    }
    let (root, options) = (Root::parse(root)?, &shared.options);
    let (connect_timeout, timeout) = (settings::connect_timeout(options)?, settings::exec_timeout(options)?);
    let buffer_bytes = if options.dry_run { settings::buffer_bytes()? } else { 0 };
    let is_deterministic = shared.determinism.of_collectives.load(Relaxed);
    let is_aiv = aiv::is_asked_for(config)?;
    // A dry run's communicators stand for those of separate jobs.
    if is_aiv
        && !options.dry_run
        && shared.state().communicators.iter().any(|(_, other)| other.is_aiv && other.device == device)
    {
        return Err(misuse(HCCL_E_NOT_SUPPORT, format!("device {device} already has a communicator in AIV mode")));
    }
    let lacks_kernels =
        is_aiv && *shared.aiv_device.get_or_init(|| device) != device && options.profile == Profile::Cann8_1;
    let introduction = Introduction { rank, ranks, device: [root::process_id()?, shared.id as u64, device as u64] };
    let (outlet, replies) = mpsc::channel();
    let link = if options.dry_run {
        shared.memory().set_aside(device, buffer_bytes)?;
        Link::Alone
    } else if let Some(hub) = root.local_hub()? {
        hub.join(introduction, outlet.clone())?;
        Link::Local(hub)
    } else {
        Link::Remote(tcp::Connection::open(&root, introduction, outlet.clone())?)
    };
    let inbox = Mutex::new(Inbox { replies, failure: None });
    let communicator = Communicator {
        context,
        device,
        rank,
        ranks,
        link,
        inbox,
        outlet,
        connect_timeout,
        timeout,
        is_deterministic,
        is_aiv,
        lacks_kernels,
        buffer_bytes,
    };
    if !options.dry_run {
        let welcome = communicator.receive(&mut lock(&communicator.inbox), connect_timeout);
        welcome.inspect_err(|_| communicator.leave())?;
    }
    shared.state().communicators.insert(Arc::new(communicator))
}

/// `HcclCommDestroy`, which waits neither for streams nor for other ranks.
pub(crate) fn destroy(handle: Handle) -> Result {
    let shared = thread::owner(handle)?;
    let mut state = shared.state();
    let communicator = state.communicators.get(handle)?;
    let uses_it = |task: &Task| task.has_collective(&|used| ptr::eq(used, &**communicator));
    if state.queued().any(uses_it) {
        return Err(misuse(HCCL_E_AGAIN, "queued work still uses the communicator; synchronise first"));
    }
    if state.captured().any(uses_it) {
        return Err(misuse(HCCL_E_AGAIN, "a graph still uses the communicator; destroy the graph first"));
    }
    let communicator = state.communicators.remove(handle)?;
    drop(state);
    shared.memory().put_back(communicator.device, communicator.buffer_bytes);
    communicator.leave();
    Ok(())
}

/// `HcclAllReduce` and `HcclAllGather`
pub(crate) fn launch(call: Call, send: usize, receive: usize, handle: Handle, stream: Handle) -> Result {
    let caller = Caller::using(handle)?;
    let communicator = caller.shared.state().communicators.get(handle)?.clone();
    if communicator.device != caller.device {
        let (own, current) = (communicator.device, caller.device);
        return Err(misuse(HCCL_E_PARA, format!("the communicator is on device {own}, this thread on {current}")));
    }
    if communicator.lacks_kernels {
        return Err(error(HCCL_E_RUNTIME, "the kernel is invalid: HCCL loaded its AIV kernels on another device"));
    }
    let part = call.part_bytes()?;
    if communicator.is_aiv {
        let is_a2 = caller.shared.options.chip.name.to_bytes().starts_with(b"Ascend910B");
        let is_captured = caller.shared.state().capture_of(stream).is_some();
        aiv::check(call, communicator.ranks, is_a2, is_captured)?;
    }
    if part == 0 {
        return Ok(());
    }
    let result = if call.kind == Kind::Gather { part.saturating_mul(communicator.ranks as usize) } else { part };
    let claim = |memory: &Memory, start: usize, len: usize, writes| {
        let used = memory.claim(start, start..start.saturating_add(len), writes)?;
        if used.block.place != Place::Device(caller.device) {
            return Err(Error::invalid(format!("it is not in the memory of device {}", caller.device)));
        }
        if !start.is_multiple_of(part / call.count as usize) {
            return Err(Error::invalid("it is not aligned to its element size"));
        }
        Ok(used)
    };
    let memory = caller.shared.memory();
    let send = claim(&memory, send, part, false).map_err(|error| error.within("sendBuf"))?;
    let receive = claim(&memory, receive, result, true).map_err(|error| error.within("recvBuf"))?;
    drop(memory);
    if send.overlaps(&receive.bytes) && (call.kind == Kind::Gather || send.bytes != receive.bytes) {
        return Err(misuse(HCCL_E_PARA, "the buffers overlap; only HcclAllReduce is known to work in place"));
    }
    communicator.link_if_capturing(&caller, stream, call)?;
    let (is_deterministic, is_aiv) = (communicator.is_deterministic, communicator.is_aiv);
    let work = Work { action: Action::Collective(communicator, call), uses: smallvec![send, receive] };
    stream::submit_work(&caller, stream, work)?;
    caller.shared.tally.collective_calls.add(1);
    caller.shared.tally.aiv_collective_calls.add(usize::from(is_aiv));
    caller.shared.tally.collective_bytes.add(part);
    caller.shared.tally.unrepeatable_calls.add(usize::from(!is_deterministic));
    Ok(())
}
