//! The threads that read requests. Slow kinds of work have their own, so that they never hold up quick requests, and
//! all are few, so that a burst leaves the engine its cores.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A larger body can take long to parse, render and tokenise.
const MAX_SMALL_BODY_BYTES: usize = 32 << 10;
/// Each request that waits for a schema's turn holds an idle thread, of which tokio has 512.
const MAX_SCHEMAS_IN_LINE: usize = 256;
/// Far longer than any request within the limits takes to read.
const STUCK_AFTER: Duration = Duration::from_secs(60);

pub(super) struct Lanes {
    small: Lane,
    large: Lane,
    pub schemas: Lane,
    pub schema_line: Semaphore,
}

impl Lanes {
    pub fn new() -> Self {
        let threads = thread::available_parallelism().map_or(0, |cores| cores.get() / 2).clamp(2, 16);
        let [small, large, schemas] = [threads, threads / 2, threads].map(Lane::new);
        Self { small, large, schemas, schema_line: Semaphore::new(MAX_SCHEMAS_IN_LINE) }
    }

    pub fn for_body(&self, bytes: usize) -> &Lane {
        if bytes <= MAX_SMALL_BODY_BYTES { &self.small } else { &self.large }
    }

    /// Whether some kind of request can no longer get in.
    pub fn are_stuck(&self) -> bool {
        [&self.small, &self.large, &self.schemas].iter().any(|lane| lane.is_full_for(STUCK_AFTER))
    }
}

pub(super) struct Lane {
    threads: Arc<Semaphore>,
    last_start: Mutex<Instant>,
}

impl Lane {
    fn new(threads: usize) -> Self {
        Self { threads: Arc::new(Semaphore::new(threads)), last_start: Mutex::new(Instant::now()) }
    }

    /// Waits for a thread, in order of arrival.
    pub async fn enter(&self) -> OwnedSemaphorePermit {
        let turn = self.threads.clone().acquire_owned().await.expect("a lane is never closed");
        *self.last_start.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
        turn
    }

    fn is_full_for(&self, time: Duration) -> bool {
        self.threads.available_permits() == 0
            && self.last_start.lock().unwrap_or_else(PoisonError::into_inner).elapsed() >= time
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_full_lane_shows_and_holds_up_no_other() {
        let lanes = Lanes::new();
        let large = lanes.for_body(MAX_SMALL_BODY_BYTES + 1);
        let turns: Vec<_> = std::iter::from_fn(|| large.enter().now_or_never()).collect();
        assert!(large.is_full_for(Duration::ZERO) && !lanes.are_stuck());
        assert!(lanes.for_body(100).enter().now_or_never().is_some() && lanes.schemas.enter().now_or_never().is_some());
        drop(turns);
        assert!(!large.is_full_for(Duration::ZERO));
    }
}
