//! Bounds how many requests an engine has open.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Instant;

use crate::{Error, Result};

/// What a submission does when there is no room.
#[derive(Debug, Clone, Copy)]
pub(super) enum WhenFull {
    Refuse,
    Wait,
}

/// Running and waiting requests count together, so that an idle engine takes a whole batch at once.
#[derive(Debug)]
pub(super) struct Queue {
    max_batch: usize,
    max_queue: usize,
    open: Mutex<usize>,
    has_room: Condvar,
}

impl Queue {
    pub fn new(max_batch: usize, max_queue: usize) -> Arc<Self> {
        Arc::new(Self { max_batch, max_queue, open: Mutex::new(0), has_room: Condvar::new() })
    }

    pub fn capacity(&self) -> usize {
        self.max_batch.saturating_add(self.max_queue)
    }

    pub fn max_batch(&self) -> usize {
        self.max_batch
    }

    pub fn open(&self) -> usize {
        *self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn enter(self: &Arc<Self>, when_full: WhenFull) -> Result<Ticket> {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        while *open == self.capacity() {
            match when_full {
                WhenFull::Refuse => {
                    return Err(Error::QueueFull { max_batch: self.max_batch, max_queue: self.max_queue });
                }
                WhenFull::Wait => open = self.has_room.wait(open).unwrap_or_else(PoisonError::into_inner),
            }
        }
        *open += 1;
        Ok(Ticket(Arc::new(Entry {
            queue: self.clone(),
            has_left: false.into(),
            cached_tokens: 0.into(),
            accepted_tokens: 0.into(),
            started: OnceLock::new(),
            is_cancelled: false.into(),
        })))
    }
}

/// A request's entry in the queue, shared by the engine's thread and the reader. Whichever sees the request end first gives it up,
/// so a caller that has read a last event can always submit another request.
#[derive(Debug)]
pub(super) struct Entry {
    queue: Arc<Queue>,
    has_left: AtomicBool,
    /// Set before the worker is told to look, which orders it.
    is_cancelled: AtomicBool,
    /// Set before the first event is sent, which orders it.
    cached_tokens: AtomicUsize,
    /// Each is counted before its event is sent.
    accepted_tokens: AtomicUsize,
    /// When it was first put in a step.
    pub started: OnceLock<Instant>,
}

impl Entry {
    pub fn leave(&self) {
        // Under the lock, so that the second to call does not return before the first has made room.
        let mut open = self.queue.open.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.has_left.swap(true, Ordering::Relaxed) {
            *open -= 1;
            self.queue.has_room.notify_one();
        }
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens.load(Ordering::Relaxed)
    }

    pub fn accepted_tokens(&self) -> usize {
        self.accepted_tokens.load(Ordering::Relaxed)
    }
}

/// The engine's hold on a [`Entry`]. Dropping it leaves the queue.
#[derive(Debug)]
pub(super) struct Ticket(Arc<Entry>);

impl Ticket {
    pub fn entry(&self) -> Arc<Entry> {
        self.0.clone()
    }

    pub fn mark_started(&self) {
        self.0.started.get_or_init(Instant::now);
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled.load(Ordering::Relaxed)
    }

    pub fn count_accepted_token(&self) {
        self.0.accepted_tokens.fetch_add(1, Ordering::Relaxed);
    }

    pub fn set_cached_tokens(&self, tokens: usize) {
        self.0.cached_tokens.store(tokens, Ordering::Relaxed);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.leave();
    }
}
