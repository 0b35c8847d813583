//! Carries one request's results from the engine's thread to a blocking or an async reader.
//!
//! Sending never waits, so a slow reader stalls nobody. What piles up is bounded by the request's token limit.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

pub(super) fn channel<T>() -> (Sender<T>, Receiver<T>) {
    let state = State { items: VecDeque::new(), is_closed: false, waker: None };
    let shared = Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() });
    (Sender(shared.clone()), Receiver(shared))
}

struct State<T> {
    items: VecDeque<T>,
    /// Set by whichever end leaves first.
    is_closed: bool,
    waker: Option<Waker>,
}

struct Shared<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

impl<T> Shared<T> {
    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State<T>)) {
        let waker = {
            let mut state = self.lock();
            change(&mut state);
            state.waker.take()
        };
        self.changed.notify_one();
        // Outside the lock: a waker may poll at once.
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

pub(super) struct Sender<T>(Arc<Shared<T>>);

impl<T> Sender<T> {
    pub fn send(&self, item: T) {
        self.0.change(|state| state.items.push_back(item));
    }

    pub fn is_closed(&self) -> bool {
        self.0.lock().is_closed
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.0.change(|state| state.is_closed = true);
    }
}

pub(super) struct Receiver<T>(Arc<Shared<T>>);

impl<T> Receiver<T> {
    /// The next item, or `None` once the sender is gone and all were read.
    pub fn receive(&self) -> Option<T> {
        let state = self.0.changed.wait_while(self.0.lock(), |state| state.items.is_empty() && !state.is_closed);
        state.unwrap_or_else(PoisonError::into_inner).items.pop_front()
    }

    pub fn poll(&self, context: &Context) -> Poll<Option<T>> {
        let mut state = self.0.lock();
        if state.items.is_empty() && !state.is_closed {
            state.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(state.items.pop_front())
    }

    /// Tells the sender that nobody is reading.
    pub fn close(&self) {
        let mut state = self.0.lock();
        state.is_closed = true;
        state.waker = None;
    }
}
