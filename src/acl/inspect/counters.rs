//! Counts of the calls that cross the ABI. They are kept on our side of it, so a card has them too.

use std::ops::Sub;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// What has been asked of a [`Device`](crate::acl::Device) and its clones since it was opened. Subtract two for an interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Calls of an operator's second phase, captured ones and a replay's attention updates included.
    pub operator_calls: u64,
    /// Launches of a captured graph.
    pub graph_replays: u64,
    /// Waits of the host for a stream or an event.
    pub synchronizations: u64,
    /// Allocations of device memory that reached the driver.
    pub device_allocations: u64,
    /// The time spent in the synchronisations.
    pub waited: Duration,
}

impl Sub for Counters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            operator_calls: self.operator_calls.saturating_sub(earlier.operator_calls),
            graph_replays: self.graph_replays.saturating_sub(earlier.graph_replays),
            synchronizations: self.synchronizations.saturating_sub(earlier.synchronizations),
            device_allocations: self.device_allocations.saturating_sub(earlier.device_allocations),
            waited: self.waited.saturating_sub(earlier.waited),
        }
    }
}

#[derive(Default)]
pub(in crate::acl) struct Count(AtomicU64);

impl Count {
    #[inline]
    pub(in crate::acl) fn add_one(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// The running side of [`Counters`].
#[derive(Default)]
pub(in crate::acl) struct Tally {
    pub(in crate::acl) operator_calls: Count,
    pub(in crate::acl) graph_replays: Count,
    pub(in crate::acl) device_allocations: Count,
    synchronizations: Count,
    waited_nanoseconds: AtomicU64,
}

impl Tally {
    /// Counts and times a call that blocks on the device.
    pub(in crate::acl) fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = wait();
        self.waited_nanoseconds.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        self.synchronizations.add_one();
        result
    }

    pub(in crate::acl) fn read(&self) -> Counters {
        Counters {
            operator_calls: self.operator_calls.0.load(Relaxed),
            graph_replays: self.graph_replays.0.load(Relaxed),
            synchronizations: self.synchronizations.0.load(Relaxed),
            device_allocations: self.device_allocations.0.load(Relaxed),
            waited: Duration::from_nanos(self.waited_nanoseconds.load(Relaxed)),
        }
    }
}
