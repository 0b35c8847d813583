//! The engine's loop: it takes in requests, schedules a step, runs it and hands out the results, over and over.

mod steps;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::{Arc, PoisonError, mpsc};

pub(crate) use self::steps::Step;
use self::steps::Steps;
use super::draft::Pace;
use super::handle::{Command, Status, Task, Work, WorkerHandle};
use super::schedule::Scheduler;
use crate::error::catch_panic;
use crate::executor::{Executor, Launched};
use crate::{Error, Result};

/// Dropping the first three ends the open requests, which should not wait for a failed device to be freed.
pub(crate) struct Worker {
    scheduler: Scheduler<Task>,
    /// What has arrived but must wait for a reload.
    backlog: VecDeque<Work>,
    inbox: mpsc::Receiver<Command>,
    /// The step that the device is running.
    launched: Option<Launched>,
    executor: Executor,
    status: Arc<Status>,
    steps: Steps,
    pace: Pace,
    is_draining: bool,
    is_stopping: bool,
}

impl Worker {
    pub(super) fn new(scheduler: Scheduler<Task>, executor: Executor, pace: Pace) -> (Self, WorkerHandle) {
        let (handle, inbox) = WorkerHandle::new(scheduler.stats());
        let (waker, status) = (handle.commands(), handle.status.clone());
        executor.group().on_failure(move || drop(waker.0.send(Command::Stop)));
        let (backlog, launched, steps, is_draining, is_stopping) = Default::default();
        (Self { scheduler, backlog, inbox, launched, executor, status, steps, pace, is_draining, is_stopping }, handle)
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
            let is_idle = self.is_idle() && self.backlog.is_empty();
            if self.is_stopping || (self.is_draining && is_idle) {
                self.executor.group().check()?;
                return self.drop_requests();
            }
            if is_idle {
                self.publish_stats();
                self.take_commands(Some(self.inbox.recv().unwrap_or(Command::Stop)));
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.scheduler.is_idle() && self.launched.is_none()
    }

    /// For a caller that drives the worker itself: takes in what has arrived and finishes one step, which it returns.
    /// That has no chunks if there is no work. The next step may be running by then.
    pub fn step(&mut self) -> Result<&Step> {
        match catch_panic(|| self.try_step()) {
            Ok(()) => Ok(&self.steps.finished),
            Err(cause) => Err(self.stop(cause)),
        }
    }

    /// Ends every request without a last event, once the device has finished the step that it is running.
    pub fn drop_requests(&mut self) -> Result<()> {
        if let Some(launched) = self.launched.take() {
            self.executor.wait(launched)?;
        }
        self.forget_requests();
        Ok(())
    }

    fn forget_requests(&mut self) {
        self.scheduler.remove_if(|_| true);
        self.backlog.clear();
        self.publish_stats();
    }

    /// Stops the engine for good, on every rank.
    fn stop(&mut self, cause: Error) -> Error {
        let cause = self.status.failure.get_or_init(|| Arc::new(self.executor.group().fail(cause))).clone();
        self.launched = None;
        self.forget_requests();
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
                Work::Reload { model, checkpoint, outcome } if self.is_idle() && !self.is_stopping => {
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
        self.steps.finished.chunks.clear();
        if self.is_stopping || self.is_idle() { self.executor.group().check() } else { self.run_step() }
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
