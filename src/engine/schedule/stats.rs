//! What an engine tells about its load.

/// An engine's load, as of the start of its latest step or its last going idle. The totals count from when it was
/// built.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests that hold cache blocks and take part in steps.
    pub running: usize,
    /// Requests that wait for room in the batch or the cache.
    pub waiting: usize,
    /// Cache blocks that a request holds. A shared one counts once.
    pub used_blocks: usize,
    /// Cache blocks that no request holds.
    pub free_blocks: usize,
    /// The free blocks that the prefix cache can still find.
    pub cached_blocks: usize,
    /// Total of prompt tokens looked up in the prefix cache. Resuming after a preemption does not count.
    pub prefix_queried_tokens: u64,
    /// Total of those that were found.
    pub prefix_hit_tokens: u64,
    /// How often a request gave up its blocks to an older one.
    pub preemptions: u64,
    /// Total of tokens that speculation guessed.
    pub drafted_tokens: u64,
    /// Total of those that were right.
    pub accepted_tokens: u64,
}
