//! The engine's loop: it takes in requests, schedules a step, runs it and hands out the results, over and over.
//!
//! The device is idle from a step's one synchronisation until the next launch. So in steady decoding only picking the
//! tokens and scheduling are left there: the tokens are turned to text and sent while the next step runs.

use std::collections::VecDeque;
use std::sync::{Arc, PoisonError, mpsc};

use super::handle::{Command, Status, Task, Work, WorkerHandle};
use super::schedule::{Chunk, Scheduler, Sequence};
use crate::error::catch_panic;
use crate::executor::{Answer, Executor, StepPlan, Unseen};
use crate::{Error, Result};

/// Dropping the first three ends the open requests, which should not wait for a failed device to be freed.
pub(crate) struct Worker {
    scheduler: Scheduler<Task>,
    /// What has arrived but must wait for a reload.
    backlog: VecDeque<Work>,
    inbox: mpsc::Receiver<Command>,
    executor: Executor,
    status: Arc<Status>,
    /// The current step, as the scheduler and the executor see it.
    chunks: Vec<Chunk>,
    plan: StepPlan,
    is_draining: bool,
    is_stopping: bool,
}

impl Worker {
    pub(super) fn new(scheduler: Scheduler<Task>, executor: Executor) -> (Self, WorkerHandle) {
        let (handle, inbox) = WorkerHandle::new(scheduler.stats());
        let (waker, status) = (handle.commands(), handle.status.clone());
        executor.group().on_failure(move || drop(waker.0.send(Command::Stop)));
        let (backlog, chunks, plan, is_draining, is_stopping) = Default::default();
        (Self { scheduler, backlog, inbox, executor, status, chunks, plan, is_draining, is_stopping }, handle)
    }

    pub(super) fn run(mut self) {
        if let Err(cause) = catch_panic(|| self.serve()) {
            self.stop(cause);
        }
    }

    /// Steps while there is work and sleeps while there is none, until it is told to stop.
    fn serve(&mut self) -> Result<()> {
        loop {
            self.try_step()?;
            let is_idle = self.scheduler.is_idle() && self.backlog.is_empty();
            if self.is_stopping || (self.is_draining && is_idle) {
                self.drop_requests();
                return self.executor.group().check();
            }
            if is_idle {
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
        self.backlog.clear();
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
                Command::Queue(work) => self.backlog.push_back(work),
                Command::RemoveCancelled => has_cancelled = true,
                Command::Drain => self.is_draining = true,
                Command::Stop => self.is_stopping = true,
            }
        }
        if has_cancelled {
            self.scheduler.remove_if(end_if_cancelled);
            self.backlog
                .retain_mut(|work| if let Work::Request(.., task) = work { !end_if_cancelled(task) } else { true });
        }
    }

    /// Passes the backlog's requests to the scheduler, as far as a reload that has to wait.
    fn admit(&mut self) -> Result<()> {
        while let Some(work) = self.backlog.pop_front() {
            match work {
                Work::Request(tokens, options, task) => self.scheduler.add(tokens, options, task),
                Work::Reload { model, checkpoint, outcome } if self.scheduler.is_idle() && !self.is_stopping => {
                    // The failure is recorded before `outcome` is dropped, which sends the caller to look for it.
                    let reloaded = catch_panic(|| self.executor.reload(&model, &checkpoint));
                    let reloaded = reloaded.map_err(|cause| self.stop(cause))?;
                    if reloaded.is_ok() {
                        self.scheduler.clear_prefix_cache();
                    }
                    self.publish_stats();
                    let _ = outcome.send(reloaded);
                }
                reload => {
                    self.backlog.push_front(reload);
                    break;
                }
            }
        }
        Ok(())
    }

    fn try_step(&mut self) -> Result<()> {
        self.take_commands(None);
        self.admit()?;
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
            let blocks = self.scheduler.get(chunk).blocks().to_vec();
            let Sequence { tokens, task, .. } = self.scheduler.get_mut(chunk);
            task.ticket.mark_started();
            let unseen: Vec<_> = chunk.draft.iter().copied().map(Unseen::Known).collect();
            let read = |row| task.job.read(chunk, &unseen[..row]);
            self.plan.push_with(&tokens[chunk.positions.clone()], &chunk.draft, chunk.positions.start, &blocks, read);
            self.plan.hold(self.scheduler.get(chunk).state());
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
            let (accepted, flow) = chunk.verify(tokens, |row, tokens| job.advance(chunk, &own[row], tokens));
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

fn end_if_cancelled(task: &mut Task) -> bool {
    let is_cancelled = task.ticket.is_cancelled();
    if is_cancelled {
        task.job.cancel();
    }
    is_cancelled
}
