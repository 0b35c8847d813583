//! Streams, from the host's side: queueing and waiting.

use std::collections::VecDeque;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use acl_sys::*;

use super::graph::Update;
use super::instance::Shared;
use super::state::State;
use super::task::{Position, Task, Work};
use super::thread::Caller;
use super::worker::{Activity, Worker};
use super::{Error, Handle, Result};

/// The tasks that a card's queue holds. A launch waits for room, with no time-out, and a graph takes a queue for each so many.
pub(super) const QUEUE_DEPTH: usize = 2013;

pub(super) struct Stream {
    pub context: Handle,
    device: usize,
    /// Unfinished tasks. The one that is running stays at the front.
    queue: VecDeque<Task>,
    /// Finished tasks, which launches drop one by one and the worker before it sleeps. A worker that freed them as it
    /// went would contend with the launching thread for the allocator's lock, at a system call each time.
    pub retired: Vec<Task>,
    finished: u64,
    /// How many tasks may run, counted from the stream's first. Strict mode raises it only when something waits.
    released: u64,
    /// The earliest value of `finished` that someone sleeps for.
    wake_at: u64,
    /// A fault that no call has returned yet, and the value of `finished` after the first task that it covers.
    fault: Option<(u64, Error)>,
    failure_mode: Option<u64>,
    /// Started with the first task.
    pub worker: Option<Worker>,
    pub activity: Activity,
    /// The task group whose replacement this stream is collecting, in place of queueing work.
    pub update: Option<Update>,
}

impl Stream {
    pub fn new(context: Handle, device: usize, deferred: bool) -> Self {
        Self {
            context,
            device,
            queue: VecDeque::new(),
            retired: Vec::new(),
            finished: 0,
            released: if deferred { 0 } else { u64::MAX },
            wake_at: u64::MAX,
            fault: None,
            failure_mode: None,
            worker: None,
            activity: Activity::Awake,
            update: None,
        }
    }

    pub fn queued(&self) -> impl Iterator<Item = &Task> {
        self.queue.iter()
    }

    /// How many tasks the stream must finish to be past the last queued one that is `wanted`.
    pub fn tasks_through_last(&self, wanted: impl Fn(&Task) -> bool) -> Option<u64> {
        self.queue.iter().rposition(wanted).map(|index| self.finished + index as u64 + 1)
    }

    fn submitted(&self) -> u64 {
        self.finished + self.queue.len() as u64
    }

    pub fn runnable(&self) -> Option<&Task> {
        self.queue.front().filter(|_| self.finished < self.released)
    }

    /// Whether the stream can get further with no help from the host or another stream.
    pub fn is_moving(&self) -> bool {
        self.runnable().is_some() && self.activity != Activity::Blocked
    }

    pub fn stops_on_failure(&self) -> bool {
        self.failure_mode == Some(ACL_STOP_ON_FAILURE)
    }

    /// Takes the front task off the queue, and says whether anyone must be woken.
    pub fn finish_task(&mut self, outcome: Result) -> bool {
        self.retired.extend(self.queue.pop_front());
        self.finished += 1;
        if let Err(error) = outcome {
            match &mut self.fault {
                // As on a card the later status wins. The text stays with the likelier cause.
                Some((_, first)) => first.status = error.status,
                None => self.fault = Some((self.finished, error)),
            }
        }
        let awaited = self.finished >= self.wake_at;
        if awaited {
            self.wake_at = u64::MAX;
        }
        // Someone may also be waiting for every stream to come to rest.
        awaited || self.finished == self.released
    }

    fn wake_worker(&mut self) {
        if let (Some(worker), Some(_)) = (&self.worker, self.runnable()) {
            worker.wake(self.activity);
            if self.activity == Activity::Asleep {
                self.activity = Activity::Awake;
            }
        }
    }
}

impl State {
    /// Gives `task` to whatever is taking the stream's tasks: a task update, a capture or the queue.
    pub fn submit(&mut self, caller: &Caller, stream: Handle, task: Task) -> Result {
        if let Some(update) = &mut self.streams.get_mut(stream)?.update {
            return update.add(task);
        }
        if let Some(capture) = self.capture_of(stream) {
            return capture.add(stream, task);
        }
        self.check_not_stopped(caller.context)?;
        let verifier = match &task {
            _ if !caller.shared.is_strict() => None,
            Task::Replay(graph) => Task::verifier(self, &graph.tasks),
            task => Task::verifier(self, std::slice::from_ref(task)),
        };
        // Another rank may wait for this one, whose own host need never wait.
        let is_awaited = caller.shared.is_strict() && task.has_collective(&|_| true);
        let target = self.streams.get_mut(stream)?;
        if target.worker.is_none() {
            target.worker = Some(Worker::start(&caller.shared, stream, target.device)?);
        }
        for task in verifier.into_iter().chain([task]) {
            target.retired.pop();
            target.queue.push_back(task);
        }
        if is_awaited {
            target.released = target.submitted();
        }
        target.wake_worker();
        Ok(())
    }

    pub fn check_not_stopped(&self, context: Handle) -> Result {
        self.contexts.get(context)?.stopped_by.clone().map_or(Ok(()), Err)
    }

    /// The position behind everything that `stream` has been given.
    pub fn end_of(&self, stream: Handle) -> Result<Position> {
        Ok(Position { stream, tasks: self.streams.get(stream)?.submitted() })
    }

    /// Whether `position` has been reached. If not, lets the stream run that far and has it signal when it has.
    pub fn demand(&mut self, position: Position) -> bool {
        // A stream is destroyed only after it has drained.
        let Some(stream) = self.streams.find_mut(position.stream) else { return true };
        if stream.finished >= position.tasks {
            return true;
        }
        stream.wake_at = stream.wake_at.min(position.tasks);
        if stream.released < position.tasks {
            stream.released = position.tasks;
            stream.wake_worker();
        }
        false
    }

    /// [`demand`](Self::demand) for every one of `positions`, also those behind the first that is not reached.
    pub fn demand_all(&mut self, positions: &[Position]) -> bool {
        positions.iter().filter(|&&position| !self.demand(position)).count() == 0
    }

    /// Hands over, once, the fault of any task before `position`.
    pub fn take_fault(&mut self, position: Position) -> Result {
        let Some(stream) = self.streams.find_mut(position.stream) else { return Ok(()) };
        let (context, fault) = (stream.context, stream.fault.take_if(|(tasks, _)| *tasks <= position.tasks));
        self.check_not_stopped(context)?;
        fault.map_or(Ok(()), |(_, error)| Err(error))
    }
}

/// How long a synchronisation may take.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub const NEVER: Self = Self(None);

    /// From CANN's time-out argument.
    pub fn after_millis(timeout: i32) -> Result<Self> {
        match timeout {
            -1 => Ok(Self::NEVER),
            1.. => Ok(Self(Some(Instant::now() + Duration::from_millis(timeout as u64)))),
            _ => Err(Error::invalid(format!("the time-out is {timeout}; give milliseconds above 0, or -1 for none"))),
        }
    }
}

/// Puts the host thread to sleep until `done` or the deadline, and says whether `done` holds.
pub(super) fn sleep_until<'a>(
    shared: &Shared,
    mut state: MutexGuard<'a, State>,
    deadline: Deadline,
    mut done: impl FnMut(&mut State) -> bool,
) -> (MutexGuard<'a, State>, bool) {
    state.waiting_hosts += 1;
    let (mut state, timed_out) = match deadline.0 {
        None => {
            (shared.progress.wait_while(state, |state| !done(state)).unwrap_or_else(PoisonError::into_inner), false)
        }
        Some(deadline) => {
            let left = deadline.saturating_duration_since(Instant::now());
            let woken = shared.progress.wait_timeout_while(state, left, |state| !done(state));
            let (state, outcome) = woken.unwrap_or_else(PoisonError::into_inner);
            (state, outcome.timed_out())
        }
    };
    state.waiting_hosts -= 1;
    (state, !timed_out)
}

/// Waits for `position`, and returns the fault of any task before it.
pub(super) fn wait(
    shared: &Shared,
    state: MutexGuard<State>,
    position: Position,
    deadline: Deadline,
    timeout_status: i32,
) -> Result {
    let (mut state, reached) = sleep_until(shared, state, deadline, |state| state.demand(position));
    if !reached {
        return Err(Error::new(timeout_status, "timed out; the work is still queued"));
    }
    shared.tally.synchronizations.add(1);
    state.take_fault(position)
}

/// Runs the stream at once, as far as it gets without waiting.
pub(super) fn hurry(shared: &Shared, state: MutexGuard<State>, stream: Handle) -> Result {
    let end = state.end_of(stream)?;
    let stuck = |state: &State| state.streams.values().all(|stream| !stream.is_moving());
    drop(sleep_until(shared, state, Deadline::NEVER, |state| state.demand(end) || stuck(state)));
    Ok(())
}

/// `aclrtCreateStream`
pub(crate) fn create() -> Result<Handle> {
    let caller = Caller::get()?;
    let mut state = caller.shared.state();
    state.reserve_streams(caller.device, 1)?;
    state.streams.insert(Stream::new(caller.context, caller.device, caller.shared.is_strict()))
}

/// `aclrtDestroyStream`
pub(crate) fn destroy(stream: Handle) -> Result {
    let caller = Caller::using(stream)?;
    let mut state = caller.shared.state();
    state.streams.get(stream)?;
    state.resolve(&caller, stream)?;
    state.forbid_if_capturing(stream)?;
    drop(state);
    remove(&caller.shared, stream)
}

/// Waits for the stream's work, then ends it and its worker.
pub(super) fn remove(shared: &Shared, handle: Handle) -> Result {
    let drained = |state: &mut State| state.end_of(handle).map_or(true, |end| state.demand(end));
    let (mut state, _) = sleep_until(shared, shared.state(), Deadline::NEVER, drained);
    let stream = state.streams.remove(handle)?;
    if state.contexts.get(stream.context)?.default_stream != handle {
        state.devices[stream.device].streams -= 1;
    }
    drop(state);
    if let Some(worker) = stream.worker {
        worker.join();
    }
    Ok(())
}

/// `aclrtSynchronizeStream` and `aclrtSynchronizeStreamWithTimeout`
pub(crate) fn synchronize(stream: Handle, deadline: Deadline) -> Result {
    let caller = Caller::using(stream)?;
    let mut state = caller.shared.state();
    let stream = state.resolve(&caller, stream)?;
    state.forbid_if_capturing(stream)?;
    let end = state.end_of(stream)?;
    wait(&caller.shared, state, end, deadline, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT)
}

/// `aclrtSynchronizeDevice`, which covers the streams of the current context.
pub(crate) fn synchronize_all() -> Result {
    let caller = Caller::get()?;
    let mut state = caller.shared.state();
    let streams = state.streams.handles_where(|stream| stream.context == caller.context);
    streams.iter().try_for_each(|&stream| state.forbid_if_capturing(stream))?;
    caller.shared.tally.synchronizations.add(1);
    let ends = streams.into_iter().map(|stream| state.end_of(stream)).collect::<Result<Vec<_>>>()?;
    let (mut state, _) = sleep_until(&caller.shared, state, Deadline::NEVER, |state| state.demand_all(&ends));
    let faults: Vec<_> = ends.iter().map(|&end| state.take_fault(end)).collect();
    faults.into_iter().collect()
}

/// `aclrtStreamQuery`
pub(crate) fn query(stream: Handle) -> Result<aclrtStreamStatus> {
    let caller = Caller::using(stream)?;
    let mut state = caller.shared.state();
    let stream = state.resolve(&caller, stream)?;
    state.forbid_if_capturing(stream)?;
    state.check_not_stopped(caller.context)?;
    let end = state.end_of(stream)?;
    Ok(if state.demand(end) { ACL_STREAM_STATUS_COMPLETE } else { ACL_STREAM_STATUS_NOT_READY })
}

/// `aclrtSetStreamFailureMode`
pub(crate) fn set_failure_mode(stream: Handle, mode: u64) -> Result {
    let caller = Caller::using(stream)?;
    let mut state = caller.shared.state();
    let stream = state.resolve(&caller, stream)?;
    let stream = state.streams.get_mut(stream)?;
    if ![ACL_CONTINUE_ON_FAILURE, ACL_STOP_ON_FAILURE].contains(&mode) {
        return Err(Error::invalid(format!("{mode} is not a failure mode")));
    }
    if stream.failure_mode.is_some() {
        return Err(Error::invalid("a stream's failure mode can be set only once"));
    }
    stream.failure_mode = Some(mode);
    Ok(())
}

/// Queues `work`, or captures it.
pub(super) fn submit_work(caller: &Caller, stream: Handle, work: Work) -> Result {
    let task = Task::Work(Arc::new(work));
    let mut state = caller.shared.state();
    let stream = state.resolve(caller, stream)?;
    let target = state.streams.get(stream)?;
    if target.queue.len() >= QUEUE_DEPTH && target.update.is_none() {
        let room = Position { stream, tasks: target.submitted() + 1 - QUEUE_DEPTH as u64 };
        if state.capture_of(stream).is_none() {
            state = sleep_until(&caller.shared, state, Deadline::NEVER, |state| state.demand(room)).0;
        }
    }
    state.submit(caller, stream, task)
}
