//! The ranks of one job, as threads of this process or as processes. It carries messages and knows no model.
//!
//! Tensors travel through `hccl`, and `message`s over channels. `threads` wires those up within a process. Between
//! processes, a `socket` bridges them once `join` has admitted its peer.
//!
//! A card's collective does not notice a dead peer. So the first failure raises an `alarm`, which reaches every rank
//! and ends all its waits.

mod affinity;
mod alarm;
mod handshake;
mod hccl;
mod join;
mod launch;
mod message;
mod owner;
mod socket;
mod threads;

use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub(crate) use self::affinity::Cores;
use self::alarm::Alarm;
pub(crate) use self::alarm::OnFailure;
pub use self::launch::Launch;
use self::message::{Message, Outbox, Payload};
pub(crate) use self::threads::run_ranks;
use crate::acl::Communicator;
use crate::{Error, Result};

/// How often a wait for a message looks at the alarm.
const POLL: Duration = Duration::from_millis(100);
/// How long a process waits to hear that its error only follows from another's death, before it takes the blame.
const GRACE: Duration = Duration::from_millis(500);
/// How long the end of a rank waits for its threads. One that is stuck in the driver is left behind.
const PATIENCE_AFTER_STOP: Duration = Duration::from_secs(30);
const PATIENCE_AFTER_FAILURE: Duration = Duration::from_secs(3);

/// One rank's ties to the others, to whom rank 0 can broadcast an `M`. Dropping rank 0's ends the job.
pub(crate) struct Group<M = ()> {
    rank: usize,
    ranks: usize,
    inbox: Mutex<Receiver<Arc<Message<M>>>>,
    /// The followers for rank 0, and rank 0 for a follower.
    peers: Vec<Outbox<M>>,
    alarm: Arc<Alarm>,
    /// Followers in this process, or the threads that serve sockets.
    threads: Mutex<Vec<JoinHandle<()>>>,
    spans_processes: bool,
    is_on_one_host: bool,
    /// Kept until a failure has been announced, so that no peer fails first for want of it.
    communicator: OnceLock<Communicator>,
    found_aiv_wrong: AtomicBool,
}

impl<M> Group<M> {
    /// A rank with no peers yet, and the way into its inbox.
    fn new(rank: usize, ranks: usize, alarm: Arc<Alarm>) -> (Self, Outbox<M>) {
        let (sender, inbox) = mpsc::channel();
        let (inbox, peers, threads, communicator) = (inbox.into(), Vec::new(), Mutex::default(), OnceLock::new());
        (
            Self {
                rank,
                ranks,
                inbox,
                peers,
                alarm,
                threads,
                spans_processes: false,
                is_on_one_host: true,
                found_aiv_wrong: false.into(),
                communicator,
            },
            sender,
        )
    }

    /// The whole of a job of one rank.
    pub fn alone() -> Arc<Self> {
        Arc::new(Self::new(0, 1, Alarm::new(None)).0)
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// On rank 0, sends what `make` gives to every follower. With none, it is not made.
    pub fn broadcast(&self, make: impl FnOnce() -> M) {
        if self.rank == 0 && self.ranks > 1 {
            self.send(Message::Broadcast(make()));
        }
    }

    /// On a follower, waits for rank 0's next broadcast. It is `None` once rank 0 has ended.
    pub fn next_broadcast(&self) -> Result<Option<M>>
    where
        M: Payload,
    {
        match Arc::unwrap_or_clone(self.receive()?) {
            Message::Broadcast(payload) => Ok(Some(payload)),
            Message::Stop => Ok(None),
            _ => Err(out_of_step()),
        }
    }

    /// Checks that every process has rank 0's `identity`, a list of names and values. Threads need no such check.
    pub fn agree(&self, identity: impl FnOnce() -> Result<Vec<(String, String)>>) -> Result<()> {
        if !self.spans_processes || self.ranks == 1 {
            return Ok(());
        }
        let identity = identity()?;
        if self.rank == 0 {
            self.send(Message::Identity(identity));
            return Ok(());
        }
        let Message::Identity(leaders) = &*self.receive()? else { return Err(out_of_step()) };
        match identity.iter().zip(leaders).find(|(ours, theirs)| ours != theirs) {
            Some(((name, ours), (_, theirs))) => Err(Error::Join(format!(
                "its {name} is {ours}, but rank 0's is {theirs}; start every rank with the same program, model and flags"
            ))),
            None => Ok(()),
        }
    }

    /// The least of every rank's `value`. It waits for the slowest rank for as long as that is alive.
    pub fn minimum(&self, value: usize) -> Result<usize> {
        let receive = || match *self.receive()? {
            Message::Number(number) => Ok(number),
            _ => Err(out_of_step()),
        };
        if self.rank > 0 {
            self.send(Message::Number(value));
            return receive();
        }
        let least = (1..self.ranks).try_fold(value, |least, _| receive().map(|number| least.min(number)))?;
        self.send(Message::Number(least));
        Ok(least)
    }

    /// The life of a follower that only stands for one: it takes every message, and leaves every vote to rank 0.
    pub fn stand_in(&self) -> Result<()> {
        self.send(Message::Number(usize::MAX));
        loop {
            match *self.receive()? {
                Message::Number(_) => self.send(Message::Number(usize::MAX)),
                Message::Stop => return Ok(()),
                _ => {}
            }
        }
    }

    /// Whether every rank says yes.
    pub fn all(&self, yes: bool) -> Result<bool> {
        Ok(self.minimum(yes.into())? == 1)
    }

    /// Ends the job on every rank, and returns the error to report: that of the rank which failed first.
    pub fn fail(&self, error: Error) -> Error {
        if self.ranks == 1 {
            return error;
        }
        if self.spans_processes {
            wait_until(GRACE, || self.alarm.is_raised());
        }
        self.alarm.raise(self.rank, error.to_string())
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
    fn send(&self, message: Message<M>) {
        let message = Arc::new(message);
        for peer in &self.peers {
            let _ = peer.send(message.clone());
        }
    }

    fn receive(&self) -> Result<Arc<Message<M>>> {
        self.wait_for(&self.inbox.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Starts a thread that the end of this rank waits for, though not for ever.
    fn spawn(&self, name: String, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = thread::Builder::new().name(name).spawn(work).map_err(|cause| Error::Thread { cause })?;
        self.threads.lock().unwrap_or_else(PoisonError::into_inner).push(thread);
        Ok(())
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

impl<M> Drop for Group<M> {
    fn drop(&mut self) {
        // Another thread may have raised the alarm but not yet announced it, and a Stop must not get in first.
        self.send(match self.check() {
            Err(Error::RankFailed { rank, cause }) => Message::Failed { rank, cause },
            _ => Message::Stop,
        });
        self.communicator.take();
        let patience = if self.alarm.is_raised() { PATIENCE_AFTER_FAILURE } else { PATIENCE_AFTER_STOP };
        let threads = self.threads.get_mut().unwrap_or_else(PoisonError::into_inner);
        wait_until(patience, || threads.iter().all(JoinHandle::is_finished));
    }
}

pub(crate) fn out_of_step() -> Error {
    Error::Panic { message: "the ranks are out of step".into() }
}

fn wait_until(limit: Duration, is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() && start.elapsed() < limit {
        thread::sleep(Duration::from_millis(2));
    }
}
