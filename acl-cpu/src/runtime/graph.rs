//! Captured graphs: replaying them and updating their task groups.

use std::sync::{Arc, Mutex, OnceLock};

use acl_sys::*;

use super::kernel_type::KernelType;
use super::state::State;
use super::stream::{Deadline, QUEUE_DEPTH, Stream};
use super::task::{Action, Position, Task, Work};
use super::thread::{self, Caller};
use super::{Error, Handle, Result, fault, lock, stream};

/// CANN 8.1's headers have no name for it.
const MODEL_RUNNING: i32 = 107037;

pub(super) struct Graph {
    pub context: Handle,
    pub device: usize,
    pub tasks: Vec<Task>,
    pub groups: Vec<Handle>,
    /// What its first replay took, beyond the stream that its capture did.
    pub more_streams: OnceLock<usize>,
}

impl Graph {
    /// A stream for each further queue that its tasks fill, and two for HCCL, as vllm-ascend budgets a communicator.
    fn streams_to_replay(&self) -> usize {
        self.tasks.len() / QUEUE_DEPTH + 2 * usize::from(self.tasks.iter().any(|task| task.has_collective(&|_| true)))
    }
}

/// Operator calls in a graph that can be replaced between replays.
pub(super) struct Group {
    context: Handle,
    works: Mutex<Arc<[Arc<Work>]>>,
}

impl Group {
    pub fn new(context: Handle, works: Arc<[Arc<Work>]>) -> Self {
        Self { context, works: Mutex::new(works) }
    }

    pub fn admit(task: Task) -> Result<Arc<Work>> {
        match task {
            Task::Work(work) if matches!(work.action, Action::Operator { .. }) => Ok(work),
            _ => Err(Error::misuse(ACL_ERROR_STREAM_TASK_GROUP_INTR, "a task group can hold only operators")),
        }
    }

    pub fn works(&self) -> Arc<[Arc<Work>]> {
        lock(&self.works).clone()
    }

    pub fn replace(&self, works: Arc<[Arc<Work>]>) {
        *lock(&self.works) = works;
    }
}

/// A group's replacement, while it is being collected.
pub(super) struct Update {
    group: Arc<Group>,
    works: Vec<Arc<Work>>,
    /// The thread's count when it began.
    failed_calls: u64,
}

impl Update {
    pub fn add(&mut self, task: Task) -> Result {
        self.works.push(Group::admit(task)?);
        Ok(())
    }
}

/// The kernels that a card would launch for `works`, which an update must leave as they are.
fn kernels(works: &[Arc<Work>]) -> impl Iterator<Item = (&'static str, KernelType)> {
    works.iter().flat_map(|work| {
        let (copies, kernel_type) = match &work.action {
            Action::Operator { plan, kernel_type, .. } => (plan.hidden_copies(), *kernel_type),
            _ => (0, KernelType::Usual),
        };
        std::iter::repeat_n(("a hidden copy", KernelType::Usual), copies).chain([(work.name(), kernel_type)])
    })
}

impl State {
    pub fn remove_graph(&mut self, graph: Handle) -> Result {
        let graph = self.graphs.remove(graph)?;
        self.devices[graph.device].streams -= graph.more_streams.get().unwrap_or(&0);
        self.release_graph_resources(graph.device, &graph.groups);
        Ok(())
    }

    pub fn release_graph_resources(&mut self, device: usize, groups: &[Handle]) {
        self.devices[device].streams -= 1;
        for &group in groups {
            let _ = self.groups.remove(group);
        }
    }
}

fn check_context(caller: &Caller, context: Handle) -> Result {
    if context != caller.context {
        let message = "the graph belongs to another context than this thread's current one";
        return Err(Error::misuse(ACL_ERROR_RT_MODEL_CONTEXT, message));
    }
    Ok(())
}

/// `aclmdlRIExecuteAsync`
pub(crate) fn replay(graph: Handle, stream: Handle) -> Result {
    let caller = Caller::using(graph)?;
    let mut state = caller.shared.state();
    let stream = state.resolve(&caller, stream)?;
    let graph = state.graphs.get(graph)?.clone();
    check_context(&caller, graph.context)?;
    if graph.more_streams.get().is_none() {
        state.reserve_streams(graph.device, graph.streams_to_replay())?;
        graph.more_streams.get_or_init(|| graph.streams_to_replay());
    }
    // Whoever waits for an external event names no stream to release, so what sets one is never deferred.
    let hurry = caller.shared.is_strict() && graph.tasks.iter().any(|task| matches!(task, Task::Set(_)));
    state.submit(&caller, stream, Task::Replay(graph))?;
    caller.shared.tally.graph_replays.add(1);
    if hurry { stream::hurry(&caller.shared, state, stream) } else { Ok(()) }
}

/// `aclmdlRIDestroy`, which like CANN's waits ten seconds for the graph's replays.
pub(crate) fn destroy(handle: Handle) -> Result {
    let caller = Caller::using(handle)?;
    let state = caller.shared.state();
    let graph = state.graphs.get(handle)?;
    check_context(&caller, graph.context)?;
    let replays_it = |task: &Task| matches!(task, Task::Replay(queued) if Arc::ptr_eq(queued, graph));
    let last_replay = |(handle, stream): (Handle, &Stream)| {
        stream.tasks_through_last(replays_it).map(|tasks| Position { stream: handle, tasks })
    };
    let ends: Vec<_> = state.streams.iter().filter_map(last_replay).collect();
    let deadline = Deadline::after_millis(10_000)?;
    match stream::sleep_until(&caller.shared, state, deadline, |state| state.demand_all(&ends)) {
        (mut state, true) => state.remove_graph(handle),
        (_, false) => Err(Error::misuse(MODEL_RUNNING, "the graph is still being replayed; synchronise first")),
    }
}

/// `aclmdlRICaptureTaskUpdateBegin`
pub(crate) fn begin_update(stream: Handle, group: Handle) -> Result {
    let caller = Caller::using(group)?;
    let mut state = caller.shared.state();
    let stream = state.resolve(&caller, stream)?;
    let group = state.groups.get(group)?.clone();
    check_context(&caller, group.context)?;
    if state.capture_of(stream).is_some() {
        return Err(Error::misuse(ACL_ERROR_RT_STREAM_CAPTURED, "a task update needs a stream that is not capturing"));
    }
    if state.streams.values().any(|other| other.context == caller.context && other.update.is_some()) {
        return Err(Error::misuse(ACL_ERROR_STREAM_TASK_GROUP_STATUS, "another task update has not ended"));
    }
    let update = Update { group, works: Vec::new(), failed_calls: thread::failed_calls() };
    state.streams.get_mut(stream)?.update = Some(update);
    Ok(())
}

/// `aclmdlRICaptureTaskUpdateEnd`. The update takes effect when the stream gets to it.
pub(crate) fn end_update(stream: Handle) -> Result {
    let caller = Caller::using(stream)?;
    let mut state = caller.shared.state();
    let stream = state.resolve(&caller, stream)?;
    let Some(Update { group, works, failed_calls }) = state.streams.get_mut(stream)?.update.take() else {
        return Err(Error::misuse(ACL_ERROR_STREAM_TASK_GROUP_STATUS, "no task update has begun on the stream"));
    };
    fault::in_call("aclmdlRICaptureTaskUpdateEnd")?;
    let captured = group.works();
    let names = |works| kernels(works).map(|(name, _)| name);
    if !names(&captured).eq(names(&works)) {
        let list = |works| names(works).collect::<Vec<_>>().join(", ");
        let message = format!("the task group holds [{}], but the update has [{}]", list(&captured), list(&works));
        // A caller whose operator call has failed has no other way to end the update.
        let is_misuse = thread::failed_calls() == failed_calls;
        return Err(Error { is_misuse, ..Error::new(ACL_ERROR_RT_INTERNAL_ERROR, message) });
    }
    // No misuse: a caller cannot know which kernel tiling will pick.
    if let Some(((name, _), _)) = kernels(&captured).zip(kernels(&works)).find(|(old, new)| old != new) {
        let message = format!("{name} takes another type of kernel for these arguments than for the captured ones");
        return Err(Error::new(ACL_ERROR_RT_INTERNAL_ERROR, message));
    }
    state.submit(&caller, stream, Task::Update(group, works.into()))
}
