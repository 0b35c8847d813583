//! One engine on several devices.
//!
//! Rank 0 schedules and samples. It sends each step's plan to the followers, which run the same model calls on their
//! own slices and download nothing, so ranks cannot drift apart. Tensors travel through HCCL; this module carries only
//! `message`s, over channels. Between processes, a `socket` bridges the channels once `join` has admitted its peer.
//!
//! A card's collective does not notice a dead peer. So the first failure raises an `alarm`, which reaches every rank
//! and ends all its waits.

mod alarm;
mod handshake;
mod join;
mod launch;
mod message;
mod socket;
mod start;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use launch::Launch;
pub(super) use {
    alarm::OnFailure,
    message::Planned,
    start::{Settings, Shard},
};

use self::alarm::Alarm;
use self::message::{Message, Outbox, Plan};
use crate::acl::Communicator;
use crate::{Error, Result};

/// How often a wait for a message looks at the alarm.
const POLL: Duration = Duration::from_millis(100);
/// How long a process waits to hear that its error only follows from another's death, before it takes the blame.
const GRACE: Duration = Duration::from_millis(500);
/// How long the end of a rank waits for its threads. One that is stuck in the driver is left behind.
const PATIENCE_AFTER_STOP: Duration = Duration::from_secs(30);
const PATIENCE_AFTER_FAILURE: Duration = Duration::from_secs(3);

/// One rank's ties to the others. Dropping rank 0's ends the job.
pub(super) struct Rank {
    index: usize,
    count: usize,
    inbox: Receiver<Arc<Message>>,
    /// The followers for rank 0, and rank 0 for a follower.
    peers: Vec<Outbox>,
    alarm: Arc<Alarm>,
    /// Followers in this process, or the threads that serve sockets.
    threads: Vec<JoinHandle<()>>,
    spans_processes: bool,
    /// Kept until a failure has been announced, so that no peer fails first for want of it.
    communicator: Option<Communicator>,
}

impl Rank {
    /// A rank with no peers yet, and the way into its inbox.
    fn new(index: usize, count: usize, alarm: Arc<Alarm>) -> (Self, Outbox) {
        let (sender, inbox) = mpsc::channel();
        let (peers, threads) = (Vec::new(), Vec::new());
        (Self { index, count, inbox, peers, alarm, threads, spans_processes: false, communicator: None }, sender)
    }

    /// Rank 0 of a job in this process, with a thread for each of `followers`. With none, it is the whole job.
    pub fn lead_threads(followers: Vec<Shard>, on_failure: Option<OnFailure>) -> Result<Self> {
        let (count, alarm) = (followers.len() + 1, Alarm::new(on_failure));
        let (mut leader, to_leader) = Self::new(0, count, alarm.clone());
        for (index, shard) in (1..).zip(followers) {
            let (mut follower, to_follower) = Self::new(index, count, alarm.clone());
            follower.peers.push(to_leader.clone());
            leader.peers.push(to_follower);
            // Rank 0 reports the error, which it learns from the alarm.
            let thread = spawn(format!("ascend-llm-rank-{index}"), move || drop(follower.follow(|| Ok(shard))));
            leader.threads.push(thread.map_err(|error| leader.fail(error))?);
        }
        Ok(leader)
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn has_followers(&self) -> bool {
        self.index == 0 && self.count > 1
    }

    pub fn send_plan(&self, plan: Plan) {
        self.send(Message::Step(plan));
    }

    /// The least of every rank's `value`. It waits for the slowest rank for as long as that is alive.
    pub fn minimum(&self, value: usize) -> Result<usize> {
        let receive = || match *self.receive()? {
            Message::Number(number) => Ok(number),
            _ => Err(out_of_step()),
        };
        if self.index > 0 {
            self.send(Message::Number(value));
            return receive();
        }
        let least = (1..self.count).try_fold(value, |least, _| receive().map(|number| least.min(number)))?;
        self.send(Message::Number(least));
        Ok(least)
    }

    /// Whether every rank says yes.
    pub fn all(&self, yes: bool) -> Result<bool> {
        Ok(self.minimum(yes.into())? == 1)
    }

    /// Ends the job on every rank, and returns the error to report: that of the rank which failed first.
    pub fn fail(&self, error: Error) -> Error {
        if self.count == 1 {
            return error;
        }
        if self.spans_processes {
            wait_until(GRACE, || self.alarm.is_raised());
        }
        self.alarm.raise(self.index, error.to_string())
    }

    /// Calls `wake` once any rank has failed, which an idle engine would not otherwise notice.
    pub fn on_failure(&self, wake: impl FnOnce() + Send + 'static) {
        self.alarm.listen(Box::new(|_| wake()));
    }

    /// Fails if any rank has.
    pub fn check(&self) -> Result<()> {
        self.alarm.check()
    }

    /// A peer that has gone is found out by the alarm, not here.
    fn send(&self, message: Message) {
        let message = Arc::new(message);
        self.peers.iter().for_each(|peer| drop(peer.send(message.clone())));
    }

    fn receive(&self) -> Result<Arc<Message>> {
        self.wait_for(&self.inbox)
    }

    fn wait_for<T>(&self, receiver: &Receiver<T>) -> Result<T> {
        loop {
            let received = receiver.recv_timeout(POLL);
            self.check()?;
            match received {
                Ok(value) => return Ok(value),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(out_of_step()),
            }
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        // Another thread may have raised the alarm but not yet announced it, and a Stop must not get in first.
        self.send(match self.check() {
            Err(Error::RankFailed { rank, cause }) => Message::Failed { rank, cause },
            _ => Message::Stop,
        });
        self.communicator = None;
        let patience = if self.alarm.is_raised() { PATIENCE_AFTER_FAILURE } else { PATIENCE_AFTER_STOP };
        wait_until(patience, || self.threads.iter().all(JoinHandle::is_finished));
    }
}

fn out_of_step() -> Error {
    Error::Panic { message: "the ranks are out of step".into() }
}

fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new().name(name).spawn(work).map_err(|cause| Error::Thread { cause })
}

fn wait_until(limit: Duration, is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() && start.elapsed() < limit {
        thread::sleep(Duration::from_millis(2));
    }
}
