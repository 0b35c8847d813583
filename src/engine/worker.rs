//! The engine's loop: it takes in requests, schedules a step, runs it and hands out the results, over and over.
//!
//! The device is idle from a step's one synchronisation until the next launch. So in steady decoding only picking the
//! tokens and scheduling are left there: the tokens are turned to text and sent while the next step runs.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use super::job::Job;
use super::queue::Ticket;
use super::sample::Candidate;
use super::schedule::{Chunk, Scheduler, Sequence, SequenceOptions, Stats};
use crate::error::catch_panic;
use crate::executor::{Answer, Executor, StepPlan};
use crate::{Error, Result};

/// A request while it is in the engine.
pub(super) struct Task {
    pub ticket: Ticket,
    pub job: Job,
}

enum Command {
    Add(Vec<u32>, SequenceOptions, Task),
    RemoveCancelled,
    Stop,
}

/// What the worker tells the handles.
struct Status {
    stats: Mutex<Stats>,
    failure: OnceLock<Arc<Error>>,
}

/// The way to a [`Worker`]. Dropping it waits for the current step and until the device's memory is freed.
pub(super) struct WorkerHandle {
    commands: mpsc::Sender<Command>,
    status: Arc<Status>,
    thread: OnceLock<JoinHandle<()>>,
}

impl WorkerHandle {
    /// Gives the worker a thread, on which it steps whenever there is work.
    pub fn spawn(&self, worker: Worker) -> Result<()> {
        let thread = thread::Builder::new().name("ascend-llm-engine".into()).spawn(|| worker.run());
        let thread = thread.map_err(|cause| Error::Thread { cause })?;
        self.thread.get_or_init(|| thread);
        Ok(())
    }

    pub fn add(&self, tokens: Vec<u32>, options: SequenceOptions, task: Task) -> Result<()> {
        self.health()?;
        self.commands.send(Command::Add(tokens, options, task)).map_err(|_| self.failure())
    }

    pub fn health(&self) -> Result<()> {
        if self.status.failure.get().is_none() { Ok(()) } else { Err(self.failure()) }
    }

    /// Frees the blocks of requests whose reader has gone, before the next step.
    pub fn remove_cancelled(&self) {
        // A thread that has stopped holds no blocks.
        let _ = self.commands.send(Command::RemoveCancelled);
    }

    pub fn stats(&self) -> Stats {
        *self.status.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Why the worker dropped a request without finishing it.
    pub fn failure(&self) -> Error {
        let unrecorded = || Arc::new(Error::Panic { message: "the request was dropped".into() });
        Error::EngineStopped { cause: self.status.failure.get().cloned().unwrap_or_else(unrecorded) }
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Stop);
        // A waker runs on the engine's thread and may drop the last stream there.
        if let Some(thread) = self.thread.take().filter(|thread| thread.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}

/// Dropping `scheduler` and `inbox` ends the open requests. They come first, since a failed device may be slow to free.
pub(crate) struct Worker {
    scheduler: Scheduler<Task>,
    inbox: mpsc::Receiver<Command>,
    executor: Executor,
    status: Arc<Status>,
    /// The current step, as the scheduler and the executor see it.
    chunks: Vec<Chunk>,
    plan: StepPlan,
    scratch: Vec<Candidate>,
    is_stopping: bool,
}

impl Worker {
    pub(super) fn new(scheduler: Scheduler<Task>, executor: Executor) -> (Self, WorkerHandle) {
        let (commands, inbox) = mpsc::channel();
        let waker = commands.clone();
        executor.group().on_failure(move || drop(waker.send(Command::Stop)));
        let status = Arc::new(Status { stats: Mutex::new(scheduler.stats()), failure: OnceLock::new() });
        let handle = WorkerHandle { commands, status: status.clone(), thread: OnceLock::new() };
        let (chunks, plan, scratch) = Default::default();
        (Self { scheduler, inbox, executor, status, chunks, plan, scratch, is_stopping: false }, handle)
    }

    fn run(mut self) {
        if let Err(cause) = catch_panic(|| self.serve()) {
            self.stop(cause);
        }
    }

    /// Steps while there is work and sleeps while there is none, until it is told to stop.
    fn serve(&mut self) -> Result<()> {
        loop {
            self.try_step()?;
            if self.is_stopping {
                return self.executor.group().check();
            }
            if self.scheduler.is_idle() {
                self.publish_stats();
                self.take_commands(Some(self.inbox.recv().unwrap_or(Command::Stop)));
            }
        }
    }

    /// For a caller that drives the worker itself: takes in what has arrived and runs one step. Returns its chunks, or
    /// none if there is no work.
    pub fn step(&mut self) -> Result<&[Chunk]> {
        match catch_panic(|| self.try_step()) {
            Ok(()) => Ok(&self.chunks),
            Err(cause) => Err(self.stop(cause)),
        }
    }

    /// Ends every request without a last event.
    pub fn drop_requests(&mut self) {
        self.scheduler.remove_if(|_| true);
        self.publish_stats();
    }

    /// Stops the engine for good, on every rank.
    fn stop(&mut self, cause: Error) -> Error {
        let cause = self.status.failure.get_or_init(|| Arc::new(self.executor.group().fail(cause))).clone();
        self.drop_requests();
        Error::EngineStopped { cause }
    }

    /// Obeys `first`, and then the commands that have arrived.
    fn take_commands(&mut self, first: Option<Command>) {
        let mut has_cancelled = false;
        for command in first.into_iter().chain(self.inbox.try_iter()) {
            match command {
                Command::Add(tokens, options, task) => self.scheduler.add(tokens, options, task),
                Command::RemoveCancelled => has_cancelled = true,
                Command::Stop => self.is_stopping = true,
            }
        }
        if has_cancelled {
            self.scheduler.remove_if(|task| task.job.is_cancelled());
        }
    }

    fn try_step(&mut self) -> Result<()> {
        self.take_commands(None);
        if self.is_stopping || self.scheduler.is_idle() {
            self.chunks.clear();
            return self.executor.group().check();
        }
        self.schedule();
        // Only a replay is quick enough to go ahead of the readers. An eager launch can take as long as its step.
        if !self.executor.replays(&self.plan) {
            self.deliver();
        }
        self.publish_stats();
        let launched = self.executor.launch(&self.plan, None);
        self.deliver();
        match launched {
            Ok(in_flight) => self.take_answers(&in_flight.wait()?),
            Err(error) => self.abandon_step(error)?,
        }
        Ok(())
    }

    fn schedule(&mut self) {
        self.scheduler.schedule(&mut self.chunks);
        self.plan.clear();
        for chunk in &self.chunks {
            let sequence = self.scheduler.get(chunk);
            sequence.task.ticket.mark_started();
            let (tokens, read) = (&sequence.tokens[chunk.positions.clone()], sequence.task.job.read(chunk));
            self.plan.push(tokens, &chunk.draft, chunk.positions.start, sequence.blocks(), read);
        }
    }

    /// Fails only the step's requests, if the engine can go on. What the step wrote is in blocks that are theirs alone,
    /// since nothing of it was committed.
    fn abandon_step(&mut self, error: Error) -> Result<()> {
        let cause = Arc::new(self.executor.recover(error)?);
        tracing::warn!("a step failed, and with it {} request(s): {cause}", self.chunks.len());
        for chunk in &self.chunks {
            self.scheduler.get_mut(chunk).task.job.fail(Error::StepFailed { cause: cause.clone() });
            self.scheduler.remove(chunk);
        }
        Ok(())
    }

    fn deliver(&mut self) {
        self.scheduler.started_tasks().for_each(|task| task.job.deliver());
    }

    fn take_answers(&mut self, mut answers: &[Answer]) {
        for chunk in &self.chunks {
            let own = answers.split_off(..=chunk.draft.len()).expect("every read has its answer");
            let sequence = self.scheduler.get_mut(chunk);
            sequence.task.ticket.set_cached_tokens(sequence.cached_tokens());
            let Sequence { tokens, task: Task { job, .. }, .. } = sequence;
            let (accepted, flow) =
                chunk.verify(tokens, |row, tokens| job.advance(chunk, &own[row], tokens, &mut self.scratch));
            self.scheduler.commit(chunk, accepted);
            if flow.is_break() {
                self.scheduler.remove(chunk);
            }
        }
    }

    fn publish_stats(&self) {
        *self.status.stats.lock().unwrap_or_else(PoisonError::into_inner) = self.scheduler.stats();
    }
}
