//! Where a communicator's ranks meet. It has no thread: whoever brings the last part computes the result.

use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use acl_sys::{HCCL_E_PARA, HCCL_E_REMOTE, HCCL_E_TIMEOUT};

use super::{Call, MAX_RANKS, error, misuse};
use crate::runtime::{Error, Result, lock};

/// A collective's result, or nothing once all ranks have joined.
pub(super) type Reply = Result<Arc<Vec<u8>>>;
pub(super) type Outlet = Sender<Reply>;

#[derive(Clone, Copy)]
pub(super) struct Introduction {
    pub rank: u32,
    pub ranks: u32,
    /// Process, instance and index.
    pub device: [u64; 3],
}

struct Member {
    device: [u64; 3],
    outlet: Outlet,
    part: Option<(Call, Vec<u8>)>,
}

#[derive(Default)]
pub(super) struct Hub {
    state: Mutex<State>,
    /// The threads that carry replies to other processes.
    couriers: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
struct State {
    /// By rank. Emptied by a failure.
    members: Vec<Option<Member>>,
    complete: bool,
    finished_collectives: u64,
    failure: Option<Error>,
}

impl State {
    fn broadcast(&self, reply: &Reply) {
        self.members.iter().flatten().for_each(|member| _ = member.outlet.send(reply.clone()));
    }

    /// A rank hears of it when it next waits, so one that has had all its results never does.
    fn fail(&mut self, error: Error) -> Error {
        let first = self.failure.get_or_insert(error).clone();
        self.broadcast(&Err(first.clone()));
        self.members.clear();
        first
    }

    fn conflict(&self, Introduction { rank, ranks, device }: Introduction) -> Option<String> {
        if rank >= ranks || ranks > MAX_RANKS {
            return Some(format!("there is no rank {rank} of {ranks}"));
        }
        if !self.members.is_empty() && self.members.len() != ranks as usize {
            return Some(format!("rank {rank} counts {ranks} ranks, but another counts {}", self.members.len()));
        }
        if self.members.get(rank as usize).is_some_and(Option::is_some) {
            return Some(format!("two callers claim to be rank {rank}"));
        }
        let other = self.members.iter().position(|member| member.as_ref().is_some_and(|m| m.device == device))?;
        Some(format!("ranks {other} and {rank} are both on device {}; each needs its own", device[2]))
    }
}

pub(super) fn already_used() -> Error {
    error(HCCL_E_PARA, "the root info has been used or has expired; make a new one for each communicator")
}

impl Hub {
    /// Whether every rank has joined, so that the root info is spent.
    pub fn is_complete(&self) -> bool {
        lock(&self.state).complete
    }

    pub fn join(&self, introduction: Introduction, outlet: Outlet) -> Result {
        let mut state = lock(&self.state);
        if state.complete {
            return Err(already_used());
        }
        state.failure.clone().map_or(Ok(()), Err)?;
        if let Some(conflict) = state.conflict(introduction) {
            return Err(state.fail(misuse(HCCL_E_PARA, conflict)));
        }
        state.members.resize_with(introduction.ranks as usize, || None);
        state.members[introduction.rank as usize] = Some(Member { device: introduction.device, outlet, part: None });
        if state.members.iter().all(Option::is_some) {
            state.complete = true;
            state.broadcast(&Ok(Arc::default()));
        }
        Ok(())
    }

    pub fn contribute(&self, rank: u32, call: Call, part: Vec<u8>) {
        let mut state = lock(&self.state);
        let calls = state.members.iter().map(|member| Some(member.as_ref()?.part.as_ref()?.0));
        let differing = calls.enumerate().find_map(|(other, theirs)| Some((other, theirs.filter(|&c| c != call)?)));
        if let Some((other, theirs)) = differing {
            let message = format!(
                "mismatched collectives: after {} that agreed, rank {other} called {theirs} and rank {rank} {call}",
                state.finished_collectives
            );
            state.fail(misuse(HCCL_E_PARA, message));
        }
        let Some(Some(member)) = state.members.get_mut(rank as usize) else { return };
        member.part = Some((call, part));
        if state.members.iter().all(|member| member.as_ref().is_some_and(|member| member.part.is_some())) {
            let parts = state.members.iter_mut().flatten().filter_map(|member| Some(member.part.take()?.1)).collect();
            state.finished_collectives += 1;
            state.broadcast(&Ok(Arc::new(call.combine(parts))));
        }
    }

    pub fn leave(&self, rank: u32) {
        let message = format!("rank {rank} has gone: it destroyed its communicator, or its process ended");
        lock(&self.state).fail(error(HCCL_E_REMOTE, message));
    }

    /// Fails the communicator because a rank has waited in vain, unless its reply is already on the way.
    pub fn time_out(&self, waited: Duration) {
        let mut state = lock(&self.state);
        let is_late = |member: &Option<Member>| member.as_ref().is_none_or(|m| state.complete && m.part.is_none());
        let late = state.members.iter().enumerate().filter(|(_, member)| is_late(member));
        let late: Vec<_> = late.map(|(rank, _)| rank.to_string()).collect();
        if !late.is_empty() && late.len() < state.members.len() {
            let (what, variable) = if state.complete { ("call it", "EXEC") } else { ("join", "CONNECT") };
            let message = format!("waited {waited:?} for rank {} to {what} (HCCL_{variable}_TIMEOUT)", late.join(", "));
            state.fail(error(HCCL_E_TIMEOUT, message));
        }
    }

    pub fn add_courier(&self, courier: JoinHandle<()>) {
        lock(&self.couriers).push(courier);
    }

    /// After a failure, waits until other processes have been sent their last results: this one may be about to exit.
    pub fn flush(&self) {
        lock(&self.couriers).drain(..).for_each(|courier| _ = courier.join());
    }
}
