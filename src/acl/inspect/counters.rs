//! Counts of the calls that cross the ABI. They are kept on our side of it, so a card has them too.

use std::ops::Sub;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::tape::{Tape, Task};

/// What has been asked of a [`Device`](crate::acl::Device) and its clones since it was opened. Subtract two for an interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Calls of an operator's second phase, captured ones and a replay's attention updates included.
    pub operator_calls: u64,
    /// Kernels that the device runs: one for each operator, eager or in a replayed graph, and the copies that CANN adds for
    /// strided tensors. Collectives and transfers are not among them.
    pub kernels: u64,
    /// Bytes copied from the device to the host.
    pub download_bytes: u64,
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
            kernels: self.kernels.saturating_sub(earlier.kernels),
            download_bytes: self.download_bytes.saturating_sub(earlier.download_bytes),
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
        self.add(1);
    }

    #[inline]
    pub(in crate::acl) fn add(&self, count: u64) {
        self.0.fetch_add(count, Relaxed);
    }
}

/// The running side of [`Counters`].
#[derive(Default)]
pub(in crate::acl) struct Tally {
    pub(in crate::acl) operator_calls: Count,
    pub(in crate::acl) kernels: Count,
    pub(in crate::acl) download_bytes: Count,
    graph_replays: Count,
    pub(in crate::acl) device_allocations: Count,
    synchronizations: Count,
    waited_nanoseconds: AtomicU64,
    /// The tasks since they were last taken. There is none until they first are.
    tasks: OnceLock<Mutex<Vec<Task>>>,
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

    /// Counts the replay of a graph that holds `tape`.
    pub(in crate::acl) fn replayed(&self, tape: &Tape) {
        self.graph_replays.add_one();
        self.kernels.add(tape.kernels);
        self.tape(|| tape.tasks.clone());
    }

    pub(in crate::acl) fn take_tasks(&self) -> Vec<Task> {
        std::mem::take(&mut self.tasks.get_or_init(Mutex::default).lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(in crate::acl) fn is_taping(&self) -> bool {
        self.tasks.get().is_some()
    }

    /// Lists the tasks, which are not made unless somebody is taking them.
    pub(in crate::acl) fn tape<Tasks: IntoIterator<Item = Task>>(&self, tasks: impl FnOnce() -> Tasks) {
        if let Some(taped) = self.tasks.get() {
            taped.lock().unwrap_or_else(PoisonError::into_inner).extend(tasks());
        }
    }

    pub(in crate::acl) fn read(&self) -> Counters {
        Counters {
            operator_calls: self.operator_calls.0.load(Relaxed),
            kernels: self.kernels.0.load(Relaxed),
            download_bytes: self.download_bytes.0.load(Relaxed),
            graph_replays: self.graph_replays.0.load(Relaxed),
            synchronizations: self.synchronizations.0.load(Relaxed),
            device_allocations: self.device_allocations.0.load(Relaxed),
            waited: Duration::from_nanos(self.waited_nanoseconds.load(Relaxed)),
        }
    }
}
