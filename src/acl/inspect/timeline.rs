//! Times each operator on the device, between two events.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::acl::{Call, Event, Hook, Operator, Result};

/// One operator call as the device ran it.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub(crate) operator: Operator,
    pub(crate) arguments: String,
    pub(crate) start: Instant,
    pub(crate) duration: Duration,
}

/// A [`Hook`] that does nothing until it is switched on.
#[derive(Default)]
pub(crate) struct Timeline {
    is_on: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each call since the last harvest, with the time at which it was queued.
    calls: Vec<(Operator, String, Instant)>,
    /// The events before and after each. They are reused, since a card has a limited number.
    events: Vec<[Event; 2]>,
}

impl Timeline {
    pub(crate) fn switch(&self, is_on: bool) {
        self.is_on.store(is_on, Relaxed);
    }

    /// The calls since the last harvest. The stream must have been idle before the first, and have passed the last.
    pub(crate) fn harvest(&self) -> Result<Vec<Span>> {
        let State { calls, events } = &mut *self.state();
        let Some(&(.., origin)) = calls.first() else { return Ok(Vec::new()) };
        let spans = calls.drain(..).zip(&*events).map(|((operator, arguments, _), [before, after])| {
            let (start, duration) = (origin + before.since(&events[0][0])?, after.since(before)?);
            Ok(Span { operator, arguments, start, duration })
        });
        spans.collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Hook for Timeline {
    fn around(&self, call: &Call, queue: &dyn Fn() -> Result<()>) -> Result<()> {
        if !self.is_on.load(Relaxed) {
            return queue();
        }
        let (stream, arguments) = (call.check_tensors()?, call.to_string());
        let State { calls, events } = &mut *self.state();
        if events.len() == calls.len() {
            events.push([Event::timed(stream.device())?, Event::timed(stream.device())?]);
        }
        let ([before, after], queued) = (&events[calls.len()], Instant::now());
        stream.record(before)?;
        queue()?;
        stream.record(after)?;
        calls.push((call.operator, arguments, queued));
        Ok(())
    }
}
