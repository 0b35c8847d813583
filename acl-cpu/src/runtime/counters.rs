//! What an instance has been asked to do.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// An instance's totals over all its devices, counted where the calls cross the ABI.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Successful calls of an operator's phase two, captured ones and task updates included. A replay adds none.
    pub operator_launches: u64,
    /// The copy, cast and transpose kernels that a card would add to those launches.
    pub hidden_copies: u64,
    /// Waits for a stream, an event or a device, including the one inside an asynchronous copy of pageable memory.
    /// One that times out is not counted.
    pub synchronizations: u64,
    /// Successful calls of `aclrtMalloc`.
    pub device_allocations: u64,
    /// Successful calls of `aclmdlRIExecuteAsync`.
    pub graph_replays: u64,
    /// Successful calls of a collective, by all ranks of the instance, captured ones included. A replay adds none.
    pub collective_calls: u64,
    /// The size of those calls' send buffers.
    pub collective_bytes: u64,
    /// Those of the collective calls whose communicator is in AIV mode.
    pub aiv_collective_calls: u64,
    /// Operator launches and collective calls for which a card would not be held to its deterministic kernels.
    pub unrepeatable_calls: u64,
    /// The pageable host memory that a card would fill and upload for `aclrtMemsetAsync`: up to 64 MiB for each call.
    pub staged_fill_bytes: u64,
    /// The plans that a card would now hold in its cache. Only strict mode counts those that were accepted.
    pub cached_plans: u64,
    /// Those of them that tiling refused. Each stays for good, and in time stops the cache from evicting.
    pub pinned_plans: u64,
    /// Device memory allocated now, with the padding that CANN adds.
    pub bytes_in_use: usize,
    /// The most that `bytes_in_use` has been.
    pub peak_bytes: usize,
}

/// One device's allocations, with the padding that CANN adds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// Allocated now.
    pub bytes_in_use: usize,
    /// The most that `bytes_in_use` has been.
    pub peak_bytes: usize,
    /// How much of `bytes_in_use` nobody asked for: CANN's padding, and the rest of each last page.
    pub padding_bytes: usize,
    /// What a card's communicators would take besides. Only a dry run charges it.
    pub communicator_bytes: usize,
}

#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: usize) {
        if count > 0 {
            self.0.fetch_add(count as u64, Relaxed);
        }
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// The running side of [`Counters`].
#[derive(Default)]
pub(super) struct Tally {
    pub operator_launches: Counter,
    pub hidden_copies: Counter,
    pub synchronizations: Counter,
    pub device_allocations: Counter,
    pub graph_replays: Counter,
    pub collective_calls: Counter,
    pub collective_bytes: Counter,
    pub aiv_collective_calls: Counter,
    pub unrepeatable_calls: Counter,
    pub staged_fill_bytes: Counter,
}
