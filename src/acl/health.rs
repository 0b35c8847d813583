//! What a stream remembers of its failures.
//!
//! CANN reports a kernel's fault to one wait and then carries on, so a second reader, or any reader after a `Drop` that
//! waited, would take the garbage for results.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::error::{Error, Result};

#[derive(Debug, Default)]
pub(super) struct Health {
    /// The fields of the first [`Error::Runtime`].
    failure: OnceLock<(&'static str, i32, String)>,
    is_stuck: AtomicBool,
}

impl Health {
    /// Turns the outcome of a wait into the first failure of any wait. Only an abort comes before that.
    pub(super) fn after_wait(&self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Ok(()) => {}
            Err(Error::Runtime { function, status, message }) => _ = self.failure.set((function, status, message)),
            Err(other) => return Err(other),
        }
        self.check()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure
            .get()
            .cloned()
            .map_or(Ok(()), |(function, status, message)| Err(Error::Runtime { function, status, message }))
    }

    /// Notes that `cause` has left the stream with work that will never finish, and gives the error to report.
    pub(super) fn mark_stuck(&self, cause: Error) -> Result<()> {
        let outcome = self.after_wait(Err(cause));
        // Without a failure on record, a wait that is skipped would pass for a success.
        self.is_stuck.store(self.failure.get().is_some(), Relaxed);
        outcome
    }

    pub(super) fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }
}
