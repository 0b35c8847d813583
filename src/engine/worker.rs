//! The engine's thread: it takes in requests, plans a step, runs it and hands out the results, over and over.
//!
//! The device is idle from a step's one synchronisation until the next launch. So in steady decoding only picking the
//! tokens is left there: the next step is planned, and this one's tokens are turned to text and sent, while a step runs.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use super::job::Job;
use super::queue::Ticket;
use super::runner::{Answers, Launched, Runner, Work};
use super::sampler::Candidate;
use super::scheduler::{Chunk, Forecast, Scheduler, Sequence, Shortcuts};
use super::stats::Stats;
use super::watch::{Hold, OnStep, Watch};
use crate::error::catch_panic;
use crate::{Error, Result};

/// A request while it is in the engine.
pub(super) struct Task {
    pub ticket: Ticket,
    pub job: Job,
}

enum Command {
    Add(Vec<u32>, Shortcuts, Task),
    RemoveCancelled,
    Watch(Watch),
    Stop,
}

/// What the thread tells the handles.
struct Status {
    stats: Mutex<Stats>,
    failure: OnceLock<Arc<Error>>,
}

/// Owns the thread. Dropping it waits for the current step and until the device's memory is freed.
pub(super) struct WorkerHandle {
    commands: mpsc::Sender<Command>,
    status: Arc<Status>,
    thread: Option<JoinHandle<()>>,
}

impl WorkerHandle {
    pub fn spawn(scheduler: Scheduler<Task>, runner: Runner) -> Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let waker = commands.clone();
        runner.rank().on_failure(move || drop(waker.send(Command::Stop)));
        let status = Arc::new(Status { stats: Mutex::new(scheduler.stats()), failure: OnceLock::new() });
        let worker = Worker {
            scheduler,
            inbox,
            runner,
            status: status.clone(),
            plan: Vec::new(),
            forecast: Forecast::default(),
            scratch: Vec::new(),
            has_cancelled: false,
            is_stopping: false,
            watch: None,
        };
        let thread = thread::Builder::new().name("ascend-llm-engine".into()).spawn(|| worker.run());
        Ok(Self { commands, status, thread: Some(thread.map_err(|cause| Error::Thread { cause })?) })
    }

    pub fn add(&self, tokens: Vec<u32>, shortcuts: Shortcuts, task: Task) -> Result<()> {
        self.health()?;
        self.commands.send(Command::Add(tokens, shortcuts, task)).map_err(|_| self.failure())
    }

    pub fn health(&self) -> Result<()> {
        if self.status.failure.get().is_none() { Ok(()) } else { Err(self.failure()) }
    }

    /// Frees the blocks of requests whose reader has gone, before the next step.
    pub fn remove_cancelled(&self) {
        // A thread that has stopped holds no blocks.
        let _ = self.commands.send(Command::RemoveCancelled);
    }

    /// Shows `on_step` the steps of the requests that are submitted before the result is dropped.
    pub fn watch(&self, on_step: OnStep) -> Hold {
        let (watch, hold) = Watch::new(on_step);
        // A thread that has stopped says so to the next request.
        let _ = self.commands.send(Command::Watch(watch));
        hold
    }

    pub fn stats(&self) -> Stats {
        *self.status.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Why the thread dropped a request without finishing it.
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
struct Worker {
    scheduler: Scheduler<Task>,
    inbox: mpsc::Receiver<Command>,
    runner: Runner,
    status: Arc<Status>,
    plan: Vec<Chunk>,
    forecast: Forecast,
    scratch: Vec<Candidate>,
    /// Both are acted on between steps.
    has_cancelled: bool,
    is_stopping: bool,
    watch: Option<Watch>,
}

impl Worker {
    fn run(mut self) {
        if let Err(cause) = catch_panic(|| self.serve()) {
            self.status.failure.get_or_init(|| Arc::new(self.runner.rank().fail(cause)));
            self.scheduler.remove_if(|_| true);
            self.publish_stats();
        }
    }

    fn serve(&mut self) -> Result<()> {
        while self.receive() {
            self.step()?;
        }
        self.runner.rank().check()
    }

    /// Obeys the commands that have arrived, and sleeps until there is work. Returns false when told to stop.
    fn receive(&mut self) -> bool {
        loop {
            self.take_commands();
            if std::mem::take(&mut self.has_cancelled) {
                self.scheduler.remove_if(|task| task.job.is_cancelled());
            }
            if self.is_stopping || !self.scheduler.is_idle() {
                return !self.is_stopping;
            }
            self.publish_stats();
            self.watch = None;
            self.obey(self.inbox.recv().unwrap_or(Command::Stop));
        }
    }

    fn take_commands(&mut self) {
        while let Ok(command) = self.inbox.try_recv() {
            self.obey(command);
        }
    }

    /// It leaves the running sequences alone, so a step may be in flight.
    fn obey(&mut self, command: Command) {
        match command {
            Command::Add(tokens, shortcuts, task) => self.scheduler.add(tokens, shortcuts, task),
            Command::RemoveCancelled => self.has_cancelled = true,
            Command::Watch(watch) => self.watch = Some(watch.start()),
            Command::Stop => self.is_stopping = true,
        }
    }

    fn step(&mut self) -> Result<()> {
        let is_steady = self.scheduler.adopt(&mut self.forecast, &mut self.plan);
        // Only a replay is quick enough to go ahead of the readers. An eager launch can take as long as its step.
        if !(is_steady && self.runner.replays()) {
            self.deliver();
        }
        if !is_steady {
            self.scheduler.plan(&mut self.plan);
        }
        self.publish_stats();
        let launched = self.launch();

        self.deliver();
        let launched = match launched {
            Ok(launched) => launched,
            Err(error) => return self.abandon_step(error),
        };
        self.take_commands();
        self.scheduler.forecast(&self.plan, &mut self.forecast);

        self.take_answers(&launched.wait()?);
        if self.watch.as_mut().is_some_and(|watch| (watch.on_step)(&self.plan).is_break()) {
            self.scheduler.remove_if(|_| true);
        }
        Ok(())
    }

    /// Fails only the step's requests, if the engine can go on. What the step wrote is in blocks that are theirs alone,
    /// since nothing of it was committed.
    fn abandon_step(&mut self, error: Error) -> Result<()> {
        let cause = Arc::new(self.runner.recover(error)?);
        tracing::warn!("a step failed, and with it {} request(s): {cause}", self.plan.len());
        for chunk in &self.plan {
            self.scheduler.get_mut(chunk).job.job.fail(Error::StepFailed { cause: cause.clone() });
            self.scheduler.remove(chunk);
        }
        Ok(())
    }

    fn deliver(&mut self) {
        self.scheduler.running_jobs().for_each(|task| task.job.deliver());
    }

    fn launch(&mut self) -> Result<Launched> {
        self.runner.launch(self.plan.iter().map(|chunk| {
            let sequence = self.scheduler.get(chunk);
            Work {
                tokens: &sequence.tokens[chunk.positions.clone()],
                draft: &chunk.draft,
                past: chunk.positions.start,
                blocks: sequence.blocks(),
                want: sequence.job.job.want(chunk),
            }
        }))
    }

    fn take_answers(&mut self, answers: &Answers) {
        let mut answers = answers.iter();
        for chunk in &self.plan {
            let sequence = self.scheduler.get_mut(chunk);
            sequence.job.ticket.set_cached_tokens(sequence.cached_tokens());
            let Sequence { tokens, job: Task { job, .. }, .. } = sequence;

            // Each token is sampled as it would be without a draft. The draft only decides whether the next row was
            // computed from the right context, so it cannot change the distribution, or even a seed's tokens.
            let (mut is_over, mut is_on_track) = (false, true);
            for (row, answer) in answers.by_ref().take(1 + chunk.draft.len()).enumerate() {
                if is_on_track && !is_over {
                    is_over = job.advance(chunk, answer, tokens, &mut self.scratch).is_break();
                    is_on_track = tokens.last() == chunk.draft.get(row);
                }
            }
            self.scheduler.commit(chunk);
            if is_over {
                self.scheduler.remove(chunk);
            }
        }
    }

    fn publish_stats(&self) {
        *self.status.stats.lock().unwrap_or_else(PoisonError::into_inner) = self.scheduler.stats();
    }
}
