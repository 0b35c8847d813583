//! Events: ordering between streams, waiting and timing.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use acl_sys::*;

use super::capture::CapturedRecord;
use super::state::State;
use super::stream::{self, Deadline};
use super::task::{Flag, Position, Task};
use super::thread::Caller;
use super::{Error, Handle, Result};

/// Of an Atlas A2 device.
const MAX_EVENTS: usize = 65536;

/// Which call made an event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    /// `aclrtCreateEvent` or `aclrtCreateEventWithFlag`: can be reset.
    Classic,
    /// `aclrtCreateEventExWithFlag`: can join streams in a capture.
    Ex,
}

pub(super) struct Event {
    pub context: Handle,
    device: usize,
    style: Style,
    flags: u32,
    /// An external event is a flag: a wait binds to no particular record, and may come before it.
    external: Option<Flag>,
    latest: Option<Record>,
}

#[derive(Clone)]
enum Record {
    Queued { position: Position, time: Arc<OnceLock<Instant>> },
    Captured(CapturedRecord),
}

impl State {
    pub fn remove_event(&mut self, event: Handle) -> Result {
        let device = self.events.remove(event)?.device;
        self.devices[device].events -= 1;
        Ok(())
    }

    /// Where the event's latest record is, for a host that wants to wait for it.
    fn recorded_position(&mut self, event: Handle) -> Result<Option<Position>> {
        match self.events.get(event)?.latest.clone() {
            Some(Record::Queued { position, .. }) => Ok(Some(position)),
            Some(Record::Captured(record)) => self.forbid_if_captured(&record).map(|()| None),
            None => Ok(None),
        }
    }
}

/// `aclrtCreateEvent`, `aclrtCreateEventWithFlag` and `aclrtCreateEventExWithFlag`
pub(crate) fn create(style: Style, flags: u32) -> Result<Handle> {
    let Caller { shared, context, device } = Caller::get()?;
    let is_external = style == Style::Classic && flags == ACL_EVENT_EXTERNAL;
    let ordinary = ACL_EVENT_SYNC | ACL_EVENT_CAPTURE_STREAM_PROGRESS | ACL_EVENT_TIME_LINE;
    if !is_external && (flags == 0 || flags & !ordinary != 0) {
        return Err(Error::invalid(format!(
            "{flags:#x} is not a set of event flags; ACL_EVENT_EXTERNAL goes alone, to aclrtCreateEventWithFlag"
        )));
    }
    let mut state = shared.state();
    if state.devices[device].events == MAX_EVENTS {
        let message = format!("all {MAX_EVENTS} events of device {device} are in use");
        return Err(Error::new(ACL_ERROR_RT_NO_EVENT_RESOURCE, message));
    }
    let external = is_external.then(Flag::default);
    let event = state.events.insert(Event { context, device, style, flags, external, latest: None })?;
    state.devices[device].events += 1;
    Ok(event)
}

/// `aclrtDestroyEvent`. Queued records and waits are unaffected.
pub(crate) fn destroy(event: Handle) -> Result {
    let caller = Caller::using(event)?;
    let mut state = caller.shared.state();
    if let Some(flag) = &state.events.get(event)?.external
        && caller.shared.is_strict()
        && state.captured().any(|task| task.waits_for(flag))
    {
        return Err(Error::invalid("a graph still waits for this event; destroy the graph first"));
    }
    state.remove_event(event)
}

fn classic_in_capture() -> Error {
    let message = "a capture takes only events from aclrtCreateEventExWithFlag, and external ones";
    Error::misuse(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, message)
}

/// `aclrtRecordEvent`
pub(crate) fn record(handle: Handle, stream: Handle) -> Result {
    let caller = Caller::using(handle)?;
    let mut state = caller.shared.state();
    let stream = state.resolve(&caller, stream)?;
    let event = state.events.get(handle)?;
    if event.device != caller.device {
        return Err(Error::misuse(ACL_ERROR_RT_STREAM_CONTEXT, "the event and the stream are on different devices"));
    }
    let (style, external) = (event.style, event.external.clone());
    if let Some(flag) = &external {
        state.submit(&caller, stream, Task::Set(flag.clone()))?;
    }
    let record = match state.capture_of(stream) {
        Some(_) if external.is_some() => return Ok(()),
        Some(_) if style == Style::Classic => return Err(classic_in_capture()),
        Some(capture) => Record::Captured(capture.record(stream)?),
        None => {
            let time = Arc::<OnceLock<Instant>>::default();
            state.submit(&caller, stream, Task::Stamp(time.clone()))?;
            Record::Queued { position: state.end_of(stream)?, time }
        }
    };
    state.events.get_mut(handle)?.latest = Some(record);
    // The worst that a card can do to a task update is to run it early, under the previous replay.
    if external.is_some() && caller.shared.is_strict() { stream::hurry(&caller.shared, state, stream) } else { Ok(()) }
}

/// `aclrtResetEvent`
pub(crate) fn reset(handle: Handle, stream: Handle) -> Result {
    let caller = Caller::using(handle)?;
    let mut state = caller.shared.state();
    let stream = state.resolve(&caller, stream)?;
    let event = state.events.get(handle)?;
    if event.style == Style::Ex {
        let message = "an event from aclrtCreateEventExWithFlag cannot be reset; just record it again";
        return Err(Error::misuse(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, message));
    }
    match event.external.clone() {
        Some(flag) => state.submit(&caller, stream, Task::Clear(flag))?,
        None if state.capture_of(stream).is_some() => return Err(classic_in_capture()),
        None => state.events.get_mut(handle)?.latest = None,
    }
    Ok(())
}

/// `aclrtStreamWaitEvent`
pub(crate) fn make_stream_wait(stream: Handle, event: Handle) -> Result {
    let caller = Caller::using(event)?;
    let mut state = caller.shared.state();
    let stream = state.resolve(&caller, stream)?;
    let event = state.events.get(event)?;
    if let Some(flag) = event.external.clone() {
        return state.submit(&caller, stream, Task::WaitFor(flag));
    }
    if event.flags & ACL_EVENT_SYNC == 0 {
        return Err(Error::invalid("a stream can wait only for an event that was created with ACL_EVENT_SYNC"));
    }
    let (style, latest) = (event.style, event.latest.clone());
    match (latest, state.capture_of(stream)) {
        (_, Some(_)) if style == Style::Classic => Err(classic_in_capture()),
        (None, _) => Ok(()),
        (Some(Record::Captured(record)), _) => state.join_capture(stream, &record),
        (Some(Record::Queued { position, .. }), None) => state.submit(&caller, stream, Task::Wait(position)),
        (Some(Record::Queued { .. }), Some(capture)) => Err(capture.invalidate(
            ACL_ERROR_RT_CAPTURE_DEPENDENCY,
            "a capturing stream cannot wait for a record made outside the capture; use an external event",
        )),
    }
}

/// `aclrtQueryEventStatus`
pub(crate) fn query(event: Handle) -> Result<aclrtEventRecordedStatus> {
    let caller = Caller::using(event)?;
    let mut state = caller.shared.state();
    state.check_not_stopped(state.events.get(event)?.context)?;
    let complete = match state.recorded_position(event)? {
        Some(position) => state.demand(position),
        None => state.events.get(event)?.style == Style::Ex,
    };
    Ok(if complete { ACL_EVENT_RECORDED_STATUS_COMPLETE } else { ACL_EVENT_RECORDED_STATUS_NOT_READY })
}

/// `aclrtSynchronizeEvent` and `aclrtSynchronizeEventWithTimeout`
pub(crate) fn synchronize(event: Handle, deadline: Deadline) -> Result {
    let caller = Caller::using(event)?;
    let mut state = caller.shared.state();
    let position = state.recorded_position(event)?;
    caller.shared.tally.synchronizations.add(usize::from(position.is_none()));
    position.map_or(Ok(()), |position| {
        stream::wait(&caller.shared, state, position, deadline, ACL_ERROR_RT_EVENT_SYNC_TIMEOUT)
    })
}

/// `aclrtEventElapsedTime`
pub(crate) fn elapsed_millis(start: Handle, end: Handle) -> Result<f32> {
    let caller = Caller::using(start)?;
    let state = caller.shared.state();
    let time = |event| {
        let event = state.events.get(event)?;
        let untimed = |why| Error::misuse(ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID, why);
        match &event.latest {
            _ if event.flags & ACL_EVENT_TIME_LINE == 0 => Err(untimed("an event lacks ACL_EVENT_TIME_LINE")),
            Some(Record::Queued { time, .. }) => {
                time.get().copied().ok_or_else(|| untimed("an event has not completed; synchronise first"))
            }
            _ => Err(untimed("an event was never recorded")),
        }
    };
    let (start, end) = (time(start)?, time(end)?);
    Ok((end.saturating_duration_since(start).as_secs_f32() - start.saturating_duration_since(end).as_secs_f32()) * 1e3)
}
