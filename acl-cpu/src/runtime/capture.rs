//! Recording streams' tasks into a graph, and the calls that are forbidden meanwhile.
//!
//! Tasks are kept in the order of capture, which satisfies every dependency between the captured streams.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

use acl_sys::*;

use super::graph::{Graph, Group};
use super::state::State;
use super::task::{Task, Work};
use super::thread::Caller;
use super::{Error, Handle, Result, fault};

/// CANN 8.1's headers have no name for it.
const STREAM_CAPTURE_UNMATCHED: i32 = 107036;

thread_local! {
    static THREAD_MODE: Cell<aclmdlRICaptureMode> = const { Cell::new(ACL_MODEL_RI_CAPTURE_MODE_GLOBAL) };
}

pub(super) struct Capture {
    id: u64,
    pub context: Handle,
    device: usize,
    mode: aclmdlRICaptureMode,
    thread: ThreadId,
    /// The stream that began the capture, then those that joined it by waiting for an event.
    members: Vec<Member>,
    pub tasks: Vec<Task>,
    groups: Vec<Handle>,
    /// The first forbidden call.
    invalidated_by: Option<String>,
}

struct Member {
    stream: Handle,
    /// A vector clock: how many steps of each member come before this one's next.
    clock: Vec<u64>,
    open_group: Option<Vec<Arc<Work>>>,
}

/// An event's record inside a capture.
#[derive(Clone)]
pub(super) struct CapturedRecord {
    capture: u64,
    clock: Vec<u64>,
}

impl Capture {
    fn member_index(&self, stream: Handle) -> Option<usize> {
        self.members.iter().position(|member| member.stream == stream)
    }

    /// Counts one more step of `stream`, which becomes a member if it is none.
    fn step(&mut self, stream: Handle) -> Result<&mut Member> {
        self.check_valid()?;
        let index = self.member_index(stream).unwrap_or_else(|| {
            self.members.push(Member { stream, clock: Vec::new(), open_group: None });
            self.members.len() - 1
        });
        let count = self.members.len();
        let member = &mut self.members[index];
        member.clock.resize(count, 0);
        member.clock[index] += 1;
        Ok(member)
    }

    fn check_valid(&self) -> Result {
        self.invalidated_by.as_ref().map_or(Ok(()), |cause| {
            let message = format!("the capture was invalidated by an earlier call: {cause}");
            Err(Error::new(ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED, message))
        })
    }

    /// The error for a forbidden call, which also dooms the capture.
    pub fn invalidate(&mut self, status: i32, message: &str) -> Error {
        self.invalidated_by.get_or_insert_with(|| message.into());
        Error::misuse(status, message)
    }

    pub fn add(&mut self, stream: Handle, task: Task) -> Result {
        match (&mut self.step(stream)?.open_group, task) {
            (_, Task::Replay(_)) => {
                return Err(self.invalidate(ACL_ERROR_RT_STREAM_CAPTURED, "a graph's replay cannot be captured"));
            }
            (None, task) => self.tasks.push(task),
            (Some(group), task) => match Group::admit(task) {
                Ok(work) => group.push(work),
                Err(error) => return Err(self.invalidate(error.status, &error.message)),
            },
        }
        Ok(())
    }

    pub fn record(&mut self, stream: Handle) -> Result<CapturedRecord> {
        Ok(CapturedRecord { capture: self.id, clock: self.step(stream)?.clock.clone() })
    }

    fn check_complete(&self) -> Result {
        self.check_valid()?;
        if self.members.iter().any(|member| member.open_group.is_some()) {
            return Err(Error::misuse(ACL_ERROR_STREAM_TASK_GROUP_STATUS, "a task group is still open"));
        }
        let origin = &self.members[0].clock;
        if self.members.iter().enumerate().any(|(index, member)| origin.get(index) != member.clock.get(index)) {
            let message = "a stream joined the capture, and the stream that began it has not waited for its last task";
            return Err(Error::misuse(ACL_ERROR_RT_STREAM_UNJOINED, message));
        }
        Ok(())
    }
}

impl State {
    pub fn capture_of(&mut self, stream: Handle) -> Option<&mut Capture> {
        self.captures.iter_mut().find(|capture| capture.member_index(stream).is_some())
    }

    fn require_capture(&mut self, stream: Handle) -> Result<&mut Capture> {
        self.capture_of(stream).ok_or_else(not_capturing)
    }

    /// For the calls that wait for a stream, query it or destroy it.
    pub fn forbid_if_capturing(&mut self, stream: Handle) -> Result {
        self.capture_of(stream).map_or(Ok(()), |capture| {
            let message = "a stream cannot be synchronised, queried or destroyed during its capture";
            Err(capture.invalidate(ACL_ERROR_RT_STREAM_CAPTURED, message))
        })
    }

    /// For the calls that wait for an event or query it.
    pub fn forbid_if_captured(&mut self, record: &CapturedRecord) -> Result {
        self.captures.iter_mut().find(|capture| capture.id == record.capture).map_or(Ok(()), |capture| {
            let message = "an event cannot be synchronised or queried during its capture";
            Err(capture.invalidate(ACL_ERROR_RT_EVENT_CAPTURED, message))
        })
    }

    /// For synchronous copies and fills, which a capture's mode forbids on some threads.
    pub fn forbid_by_capture_mode(&mut self, status: i32) -> Result {
        const GLOBAL: aclmdlRICaptureMode = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;
        let forbids = |capture: &&mut Capture| match (capture.mode, THREAD_MODE.get()) {
            (ACL_MODEL_RI_CAPTURE_MODE_RELAXED, _) | (_, ACL_MODEL_RI_CAPTURE_MODE_RELAXED) => false,
            (GLOBAL, GLOBAL) => true,
            _ => capture.thread == thread::current().id(),
        };
        self.captures.iter_mut().find(forbids).map_or(Ok(()), |capture| {
            Err(capture.invalidate(status, "a synchronous copy or fill is forbidden during a capture in this mode"))
        })
    }

    /// Makes `stream` wait for a captured record, which draws it into that capture.
    pub fn join_capture(&mut self, stream: Handle, record: &CapturedRecord) -> Result {
        if let Some(own) = self.capture_of(stream).filter(|own| own.id != record.capture) {
            return Err(own.invalidate(ACL_ERROR_STREAM_CAPTURE_CONFLICT, "the event was recorded in another capture"));
        }
        let context = self.streams.get(stream)?.context;
        let is_default = self.contexts.get(context)?.default_stream == stream;
        let Some(capture) = self.captures.iter_mut().find(|capture| capture.id == record.capture) else {
            return Err(Error::misuse(
                ACL_ERROR_RT_EVENT_CAPTURED,
                "the event was last recorded in a finished capture",
            ));
        };
        if is_default {
            return Err(capture.invalidate(ACL_ERROR_RT_STREAM_CAPTURE_IMPLICIT, "the NULL stream cannot be captured"));
        }
        if context != capture.context {
            return Err(capture.invalidate(ACL_ERROR_RT_STREAM_CONTEXT, "a capture cannot span contexts"));
        }
        let clock = &mut capture.step(stream)?.clock;
        clock.iter_mut().zip(&record.clock).for_each(|(own, recorded)| *own = (*own).max(*recorded));
        Ok(())
    }

    pub fn discard_capture(&mut self, index: usize) {
        let capture = self.captures.remove(index);
        self.release_graph_resources(capture.device, &capture.groups);
    }
}

fn not_capturing() -> Error {
    Error::misuse(ACL_ERROR_RT_STREAM_NOT_CAPTURED, "the stream is not being captured")
}

fn check_mode(mode: aclmdlRICaptureMode) -> Result {
    if mode > ACL_MODEL_RI_CAPTURE_MODE_RELAXED {
        return Err(Error::invalid(format!("{mode} is not a capture mode")));
    }
    Ok(())
}

/// `aclmdlRICaptureThreadExchangeMode`
pub(crate) fn exchange_thread_mode(mode: aclmdlRICaptureMode) -> Result<aclmdlRICaptureMode> {
    Caller::get()?;
    check_mode(mode)?;
    Ok(THREAD_MODE.replace(mode))
}

/// `aclmdlRICaptureBegin`
pub(crate) fn begin(stream: Handle, mode: aclmdlRICaptureMode) -> Result {
    static BEGUN: AtomicU64 = AtomicU64::new(0);
    let caller = Caller::using(stream)?;
    check_mode(mode)?;
    if stream.is_null() {
        return Err(Error::misuse(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the NULL stream cannot be captured"));
    }
    let mut state = caller.shared.state();
    state.resolve(&caller, stream)?;
    if state.capture_of(stream).is_some() {
        return Err(Error::misuse(ACL_ERROR_RT_STREAM_CAPTURED, "the stream is already being captured"));
    }
    if state.streams.get(stream)?.update.is_some() {
        return Err(Error::misuse(ACL_ERROR_STREAM_TASK_GROUP_STATUS, "the stream is in a task update"));
    }
    state.reserve_streams(caller.device, 1)?;
    state.captures.push(Capture {
        id: BEGUN.fetch_add(1, Relaxed),
        context: caller.context,
        device: caller.device,
        mode,
        thread: thread::current().id(),
        members: vec![Member { stream, clock: vec![0], open_group: None }],
        tasks: Vec::new(),
        groups: Vec::new(),
        invalidated_by: None,
    });
    Ok(())
}

/// `aclmdlRICaptureEnd`. A capture that is not valid ends too, with no graph.
pub(crate) fn end(stream: Handle) -> Result<Handle> {
    let caller = Caller::using(stream)?;
    let mut state = caller.shared.state();
    let stream = state.resolve(&caller, stream)?;
    let index = state.captures.iter().position(|capture| capture.member_index(stream).is_some());
    let index = index.ok_or_else(not_capturing)?;
    let capture = &mut state.captures[index];
    if capture.members[0].stream != stream {
        return Err(capture.invalidate(STREAM_CAPTURE_UNMATCHED, "a capture must end on the stream that began it"));
    }
    if capture.mode != ACL_MODEL_RI_CAPTURE_MODE_RELAXED && capture.thread != thread::current().id() {
        let message = "a capture must end on the thread that began it, unless its mode is RELAXED";
        return Err(Error::misuse(ACL_ERROR_RT_STREAM_CAPTURE_WRONG_THREAD, message));
    }
    if let Err(error) = capture.check_complete().and(fault::in_call("aclmdlRICaptureEnd")) {
        state.discard_capture(index);
        return Err(error);
    }
    let Capture { context, device, tasks, groups, .. } = state.captures.remove(index);
    state.graphs.insert(Arc::new(Graph { context, device, tasks, groups, more_streams: OnceLock::new() }))
}

/// `aclmdlRICaptureTaskGrpBegin`
pub(crate) fn begin_group(stream: Handle) -> Result {
    let caller = Caller::using(stream)?;
    let mut state = caller.shared.state();
    let stream = state.resolve(&caller, stream)?;
    let open_group = &mut state.require_capture(stream)?.step(stream)?.open_group;
    if open_group.is_some() {
        return Err(Error::misuse(ACL_ERROR_STREAM_TASK_GROUP_STATUS, "the stream already has an open task group"));
    }
    *open_group = Some(Vec::new());
    Ok(())
}

/// `aclmdlRICaptureTaskGrpEnd`
pub(crate) fn end_group(stream: Handle) -> Result<Handle> {
    let caller = Caller::using(stream)?;
    let mut state = caller.shared.state();
    let stream = state.resolve(&caller, stream)?;
    let Some(works) = state.require_capture(stream)?.step(stream)?.open_group.take() else {
        return Err(Error::misuse(ACL_ERROR_STREAM_TASK_GROUP_STATUS, "the stream has no open task group"));
    };
    if let Err(error) = fault::in_call("aclmdlRICaptureTaskGrpEnd") {
        state.require_capture(stream)?.invalidate(error.status, &error.message);
        return Err(error);
    }
    let group = Arc::new(Group::new(caller.context, works.into()));
    let handle = state.groups.insert(group.clone())?;
    let capture = state.require_capture(stream)?;
    capture.tasks.push(Task::Group(group));
    capture.groups.push(handle);
    Ok(handle)
}
