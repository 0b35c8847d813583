//! Streams, from the device's side: the thread that runs one's tasks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use acl_sys::{ACL_ERROR_RT_MODEL_EXECUTE, ACL_ERROR_RT_NO_STREAM_RESOURCE, ACL_ERROR_RT_WAIT_TIMEOUT};

use super::instance::Shared;
use super::state::State;
use super::stream::Stream;
use super::task::{Fingerprint, Flag, Position, Task, Work};
use super::{Error, Handle, Result, fault};
use crate::kernels::ThreadPool;

/// How long an idle worker polls before it sleeps. A host that is launching operators sends the next one well within
/// this, and so pays for no wake-up.
const POLL_FOR: Duration = Duration::from_micros(30);
/// A deadlock is timed in steps of this, so that time for which the process was suspended counts as one step.
const DEADLOCK_TICK: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Activity {
    /// Running a task or polling for one.
    Awake,
    /// Has nothing to run, and needs a wake-up.
    Asleep,
    /// In a task that waits for an event or for other ranks.
    Blocked,
}

#[derive(Default)]
struct Bell {
    /// For a worker that polls.
    rung: AtomicBool,
    /// For one that sleeps. Goes with the state lock.
    condvar: Condvar,
}

pub(super) struct Worker {
    bell: Arc<Bell>,
    thread: JoinHandle<()>,
}

impl Worker {
    pub fn start(shared: &Arc<Shared>, stream: Handle, device: usize) -> Result<Self> {
        let bell = Arc::<Bell>::default();
        let runner = Runner { shared: shared.clone(), pool: shared.pool(), stream, device, bell: bell.clone() };
        let thread = thread::Builder::new().name("acl-cpu-stream".into()).spawn(move || runner.serve());
        let refused = |error| Error::new(ACL_ERROR_RT_NO_STREAM_RESOURCE, format!("cannot start a thread: {error}"));
        Ok(Self { bell, thread: thread.map_err(refused)? })
    }

    pub fn wake(&self, activity: Activity) {
        self.bell.rung.store(true, Relaxed);
        if activity == Activity::Asleep {
            self.bell.condvar.notify_one();
        }
    }

    /// The stream must be gone from the state already.
    pub fn join(self) {
        self.wake(Activity::Asleep);
        let _ = self.thread.join();
    }
}

struct Runner {
    shared: Arc<Shared>,
    pool: Arc<ThreadPool>,
    stream: Handle,
    device: usize,
    bell: Arc<Bell>,
}

impl Runner {
    fn serve(&self) {
        let mut state = self.shared.state();
        let mut polled = false;
        while let Some(stream) = state.streams.find_mut(self.stream) {
            if let Some(task) = stream.runnable().cloned() {
                let context = stream.context;
                let stopped = state.contexts.find(context).is_none_or(|context| context.stopped_by.is_some());
                drop(state);
                let outcome = if stopped { Ok(()) } else { self.run_and_note(&task) };
                drop(task);
                state = self.shared.state();
                self.finish(&mut state, outcome);
                polled = false;
            } else if !polled {
                self.bell.rung.store(false, Relaxed);
                // A host that waits for the stream will launch nothing, and needs the core.
                let host_may_launch = state.waiting_hosts == 0;
                drop(state);
                let start = Instant::now();
                while host_may_launch && !self.bell.rung.load(Relaxed) && start.elapsed() < POLL_FOR {
                    std::hint::spin_loop();
                }
                state = self.shared.state();
                polled = true;
            } else if !stream.retired.is_empty() {
                let retired = std::mem::take(&mut stream.retired);
                drop((state, retired));
                state = self.shared.state();
            } else {
                stream.activity = Activity::Asleep;
                state = self.bell.condvar.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
        }
    }

    fn run_and_note(&self, task: &Task) -> Result {
        let mut outcome = self.run_caught(task);
        if let Err(error) = &mut outcome {
            self.shared.note(error);
        }
        outcome
    }

    fn run_caught(&self, task: &Task) -> Result {
        catch_unwind(AssertUnwindSafe(|| self.run(task))).map_err(Error::from_panic).flatten()
    }

    fn finish(&self, state: &mut State, outcome: Result) {
        let Some(stream) = state.streams.find_mut(self.stream) else { return };
        if let (Err(error), true, Some(context)) =
            (&outcome, stream.stops_on_failure(), state.contexts.find_mut(stream.context))
        {
            context.stopped_by.get_or_insert_with(|| error.clone());
        }
        if stream.finish_task(outcome) {
            self.shared.progress.notify_all();
        }
    }

    fn run(&self, task: &Task) -> Result {
        let run_work = |work: &Arc<Work>| {
            fault::in_task(&self.shared, self.device, work.name())?;
            work.run(&self.pool, self.shared.is_strict())
        };
        match task {
            Task::Work(work) if task.has_collective(&|_| true) => {
                self.block(&mut self.shared.state());
                let outcome = run_work(work);
                self.set_activity(&mut self.shared.state(), Activity::Awake);
                outcome?;
            }
            Task::Work(work) => run_work(work)?,
            Task::Verify(prints) => prints.iter().try_for_each(Fingerprint::verify)?,
            Task::Stamp(time) => _ = time.set(Instant::now()),
            Task::Wait(position) => self.wait(*position),
            Task::Set(flag) => self.set(flag)?,
            Task::Clear(flag) => {
                let _state = self.shared.state();
                flag.store(false, Relaxed);
            }
            Task::WaitFor(flag) => self.wait_for(flag)?,
            Task::Replay(graph) => {
                let outcome = self.replay(&graph.tasks);
                outcome.map_err(|error| error.within("graph replay").with_status(ACL_ERROR_RT_MODEL_EXECUTE))?;
            }
            Task::Group(group) => group.works().iter().try_for_each(run_work)?,
            Task::Update(group, works) => group.replace(works.clone()),
        }
        Ok(())
    }

    /// After a fault nothing more is computed, but the events are still served: a record left unconsumed would let
    /// the next replay run ahead of its updates.
    fn replay(&self, tasks: &[Task]) -> Result {
        let mut outcome = Ok(());
        for task in tasks {
            match task {
                Task::Work(_) | Task::Group(_) if outcome.is_err() => {}
                Task::Work(_) | Task::Group(_) => outcome = self.run_caught(task),
                _ => self.run(task).map_err(|error| outcome.clone().err().unwrap_or(error))?,
            }
        }
        outcome
    }

    fn set_activity(&self, state: &mut State, activity: Activity) {
        if let Some(stream) = state.streams.find_mut(self.stream) {
            stream.activity = activity;
        }
    }

    /// Marks the stream as blocked. In strict mode a host may be waiting for it to get as far as it can.
    fn block(&self, state: &mut State) {
        self.set_activity(state, Activity::Blocked);
        if self.shared.is_strict() {
            self.shared.progress.notify_all();
        }
    }

    fn wait(&self, position: Position) {
        let mut state = self.shared.state();
        if !state.demand(position) {
            self.block(&mut state);
            let woken = self.shared.progress.wait_while(state, |state| !state.demand(position));
            self.set_activity(&mut woken.unwrap_or_else(PoisonError::into_inner), Activity::Awake);
        }
    }

    fn set(&self, flag: &Flag) -> Result {
        let state = self.shared.state();
        let was_set = flag.swap(true, Relaxed);
        if state.waiting_workers > 0 {
            self.shared.progress.notify_all();
        }
        if was_set && self.shared.is_strict() && state.queued().any(|task| task.waits_for(flag)) {
            let message = "an external event was recorded again before a queued wait had consumed its last record, \
                           so one record is lost; let a replay finish before updating the graph for the next";
            return Err(Error::invalid(message).within("aclrtRecordEvent"));
        }
        Ok(())
    }

    fn wait_for(&self, flag: &Flag) -> Result {
        let mut state = self.shared.state();
        if flag.load(Relaxed) {
            return Ok(());
        }
        self.block(&mut state);
        state.waiting_workers += 1;
        let mut state = self.sleep_until_set(state, flag);
        state.waiting_workers -= 1;
        self.set_activity(&mut state, Activity::Awake);
        if flag.load(Relaxed) {
            return Ok(());
        }
        let message = format!(
            "deadlock: the host waited {:?} for a stream that waits for an external event, which nothing records; \
             every wait, and so every replay, needs one aclrtRecordEvent",
            self.shared.options.deadlock_timeout
        );
        Err(Error::misuse(ACL_ERROR_RT_WAIT_TIMEOUT, message))
    }

    /// Gives up once a host has waited out the deadlock time-out with no stream moving.
    fn sleep_until_set<'a>(&self, mut state: MutexGuard<'a, State>, flag: &Flag) -> MutexGuard<'a, State> {
        let mut stuck_for = Duration::ZERO;
        while !flag.load(Relaxed) && stuck_for <= self.shared.options.deadlock_timeout {
            let woken = self.shared.progress.wait_timeout_while(state, DEADLOCK_TICK, |_| !flag.load(Relaxed));
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
            let stuck = state.waiting_hosts > 0 && !state.streams.values().any(Stream::is_moving);
            stuck_for = if stuck { stuck_for + DEADLOCK_TICK } else { Duration::ZERO };
        }
        state
    }
}
