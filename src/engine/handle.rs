//! The way from callers' threads to the worker, and back.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread::{self, JoinHandle, ThreadId};

use super::draft::Drafter;
use super::job::Job;
use super::queue::Ticket;
use super::schedule::{SequenceOptions, Stats};
use crate::checkpoint::Checkpoint;
use crate::{Error, Result};

/// A request while it is in the engine.
pub(super) struct Task {
    pub ticket: Ticket,
    pub job: Job,
    /// `None` if it does not speculate.
    pub drafter: Option<Box<Drafter>>,
}

/// What the worker does in the order of its arrival.
pub(super) enum Work {
    Request(Vec<u32>, SequenceOptions, Task),
    /// It waits for the requests before it to end, so that none sees two sets of weights.
    Reload {
        model: PathBuf,
        checkpoint: Box<Checkpoint>,
        outcome: mpsc::Sender<Result<()>>,
    },
}

pub(super) enum Command {
    Queue(Work),
    RemoveCancelled,
    /// Stop once the work so far is done.
    Drain,
    Stop,
}

/// What the worker and its handle tell each other.
pub(super) struct Status {
    pub stats: Mutex<Stats>,
    pub failure: OnceLock<Arc<Error>>,
    is_shut_down: AtomicBool,
}

/// Sends commands without keeping the worker alive.
#[derive(Clone, Debug)]
pub(super) struct Commands(pub mpsc::Sender<Command>);

impl Commands {
    /// Ends the cancelled requests and frees their blocks, before the next step.
    pub fn remove_cancelled(&self) {
        // A thread that has stopped holds no blocks.
        let _ = self.0.send(Command::RemoveCancelled);
    }
}

/// Dropping it waits for the current step and until the device's memory is freed.
pub(super) struct WorkerHandle {
    commands: Commands,
    pub status: Arc<Status>,
    /// The lock is held while the thread is joined, so that everyone who waits for it does.
    thread: OnceLock<(ThreadId, Mutex<Option<JoinHandle<()>>>)>,
}

impl WorkerHandle {
    pub fn new(stats: Stats) -> (Self, mpsc::Receiver<Command>) {
        let (commands, inbox) = mpsc::channel();
        let status =
            Arc::new(Status { stats: Mutex::new(stats), failure: OnceLock::new(), is_shut_down: false.into() });
        (Self { commands: Commands(commands), status, thread: OnceLock::new() }, inbox)
    }

    /// Gives the worker a thread to `run` on.
    pub fn spawn(&self, run: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = thread::Builder::new().name("ascend-llm-engine".into()).spawn(run);
        let thread = thread.map_err(|cause| Error::Thread { cause })?;
        self.thread.get_or_init(|| (thread.thread().id(), Mutex::new(Some(thread))));
        Ok(())
    }

    pub fn commands(&self) -> Commands {
        self.commands.clone()
    }

    pub fn add(&self, tokens: Vec<u32>, options: SequenceOptions, task: Task) -> Result<()> {
        self.queue(Work::Request(tokens, options, task))
    }

    pub fn queue(&self, work: Work) -> Result<()> {
        self.health()?;
        self.commands.0.send(Command::Queue(work)).map_err(|_| self.failure())
    }

    pub fn health(&self) -> Result<()> {
        self.stopped().map_or(Ok(()), Err)
    }

    pub fn stats(&self) -> Stats {
        *self.status.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Why the worker dropped a request without finishing it.
    pub fn failure(&self) -> Error {
        let unrecorded = || Arc::new(Error::Panic { message: "the request was dropped".into() });
        self.stopped().unwrap_or_else(|| Error::EngineStopped { cause: unrecorded() })
    }

    fn stopped(&self) -> Option<Error> {
        let shut_down = || self.status.is_shut_down.load(Ordering::SeqCst).then(|| Arc::new(Error::ShutDown));
        self.status.failure.get().cloned().or_else(shut_down).map(|cause| Error::EngineStopped { cause })
    }

    /// Refuses further work, sends the `last` command, and waits for the thread to end.
    pub fn shut_down(&self, last: Command) {
        self.status.is_shut_down.store(true, Ordering::SeqCst);
        let _ = self.commands.0.send(last);
        // A waker runs on the engine's thread and may drop the last stream there.
        if let Some((_, thread)) = self.thread.get().filter(|(id, _)| *id != thread::current().id()) {
            let mut thread = thread.lock().unwrap_or_else(PoisonError::into_inner);
            let _ = thread.take().map(JoinHandle::join);
        }
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        self.shut_down(Command::Stop);
    }
}
