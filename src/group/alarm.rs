//! A job's first failure, shared by all the ranks and sockets of one process.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crate::acl::AbortSignal;
use crate::{Error, Result};

/// Called once, on whichever thread learns of the failure, with an [`Error::RankFailed`].
pub(crate) type OnFailure = Box<dyn FnOnce(&Error) + Send>;

pub(super) struct Alarm {
    failure: OnceLock<(usize, String)>,
    listeners: Mutex<Vec<OnFailure>>,
    /// Ends the streams' waits.
    pub signal: AbortSignal,
}

impl Alarm {
    pub fn new(listener: Option<OnFailure>) -> Arc<Self> {
        let listeners = Mutex::new(listener.into_iter().collect());
        Arc::new(Self { failure: OnceLock::new(), listeners, signal: AbortSignal::new() })
    }

    /// Records that `rank` failed, unless another did first, and returns the first failure.
    pub fn raise(&self, rank: usize, cause: String) -> Error {
        let (rank, cause) = self.failure.get_or_init(|| (rank, cause)).clone();
        self.signal.abort();
        let error = Error::RankFailed { rank, cause };
        let listeners = std::mem::take(&mut *self.listeners.lock().unwrap_or_else(PoisonError::into_inner));
        // The caller's own listener was the first to be added, and may block. It must not hold up the sockets'.
        listeners.into_iter().rev().for_each(|listener| listener(&error));
        error
    }

    /// A listener that comes too late is called at once.
    pub fn listen(&self, listener: OnFailure) {
        let mut listeners = self.listeners.lock().unwrap_or_else(PoisonError::into_inner);
        match self.check() {
            Ok(()) => listeners.push(listener),
            Err(error) => listener(&error),
        }
    }

    pub fn first_to_fail(&self) -> Option<usize> {
        self.failure.get().map(|&(rank, _)| rank)
    }

    pub fn is_raised(&self) -> bool {
        self.failure.get().is_some()
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), |(rank, cause)| Err(Error::RankFailed { rank, cause }))
    }
}
