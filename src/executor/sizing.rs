//! How large the cache is, and what is kept free beside it.

use serde::{Deserialize, Serialize};

use super::readback::scored_rows;
use crate::acl::MemoryInfo;
use crate::model::{BLOCK_SIZE, Model};
use crate::{Error, Result};

/// The most blocks whose slots an i32 can number, and far more than any other count needs.
pub(crate) const MAX_COUNT: usize = i32::MAX as usize / BLOCK_SIZE;

/// The settings that the size of the cache follows from, named as the engine's builder names them.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Sizing {
    pub kv_blocks: Option<usize>,
    pub memory_utilization: f64,
    pub total_memory_utilization: Option<f64>,
    pub max_batch: usize,
    pub max_step_tokens: usize,
    pub speculate: usize,
}

impl Default for Sizing {
    fn default() -> Self {
        Self {
            kv_blocks: None,
            memory_utilization: 0.9,
            total_memory_utilization: None,
            max_batch: 256,
            max_step_tokens: 2048,
            speculate: 0,
        }
    }
}

impl Sizing {
    /// Among others, it refuses steps that a card's attention operator would refuse only once the engine is that busy.
    pub fn check(&self) -> Result<()> {
        for (name, count, range, expected) in [
            ("kv_blocks", self.kv_blocks.unwrap_or(1), 1..=MAX_COUNT, "from 1 to 16777215"),
            ("max_batch", self.max_batch, 1..=4096, "from 1 to 4096"),
            ("max_step_tokens", self.max_step_tokens, 1..=1 << 20, "from 1 to 1048576"),
            ("speculate", self.speculate, 0..=64, "from 0 (off) to 64"),
        ] {
            if !range.contains(&count) {
                return Err(Error::BadSetting { name, value: count.to_string(), expected });
            }
        }
        for (name, share) in [
            ("memory_utilization", self.memory_utilization),
            ("total_memory_utilization", self.total_memory_utilization.unwrap_or(1.0)),
        ] {
            if !(share > 0.0 && share <= 1.0) {
                return Err(Error::BadSetting { name, value: share.to_string(), expected: "above 0 and at most 1" });
            }
        }
        Ok(())
    }

    /// Restates a share of the whole memory as one of what is `free` once the weights are loaded.
    pub(super) fn after_weights(mut self, before: MemoryInfo, free: usize) -> Self {
        if let Some(share) = self.total_memory_utilization {
            let left = share * before.total as f64 - before.free.saturating_sub(free) as f64;
            self.memory_utilization = (left / free.max(1) as f64).clamp(0.0, 1.0);
        }
        self
    }

    /// The size of the cache on the device that `model` was just loaded on.
    pub(super) fn blocks(&self, model: &Model) -> Result<usize> {
        let sequences = self.max_batch.min(self.max_step_tokens);
        let usable = (sequences * model.config().max_context.div_ceil(BLOCK_SIZE)).min(MAX_COUNT);
        self.budget(model, model.stream().device().memory()?.free).blocks(self.kv_blocks, usable)
    }

    /// How `free` bytes are divided, once the largest step's activations are kept out of the cache.
    pub fn budget(&self, model: &Model, free: usize) -> CacheBudget {
        let tokens = self.max_step_tokens.min(self.max_batch * model.config().max_context);
        // A step's sampled rows are done with before its scored ones begin.
        let logit_rows =
            (self.max_batch * (1 + self.speculate)).max(scored_rows(model.config().vocab_size)).min(tokens);
        CacheBudget {
            free: free as u64,
            activations: model.activation_bytes(tokens, logit_rows) as u64,
            block: model.cache_block_bytes() as u64,
            utilization: self.memory_utilization,
        }
    }
}

/// Device memory after the weights are loaded, in bytes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CacheBudget {
    pub free: u64,
    pub activations: u64,
    pub block: u64,
    /// The share of `free` that activations and a cache of no given size take together.
    pub utilization: f64,
}

impl CacheBudget {
    /// The blocks that the cache's share of the memory holds.
    pub fn share(&self) -> u64 {
        ((self.free as f64 * self.utilization) as u64).saturating_sub(self.activations) / self.block
    }

    /// The blocks that were `asked` for, or else a share of the memory, but no more than could ever be `used`.
    pub fn blocks(&self, asked: Option<usize>, used: usize) -> Result<usize> {
        let room = self.free.saturating_sub(self.activations) / self.block;
        let blocks = asked.unwrap_or(self.share().min(used as u64).max(1) as usize);
        if blocks as u64 > room {
            let bytes = self.block.saturating_mul(blocks as u64);
            return Err(Error::NoRoomForCache { blocks, bytes, activations: self.activations, free: self.free });
        }
        Ok(blocks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_takes_its_share_of_what_is_left_and_no_more_than_can_be_used() {
        let budget = CacheBudget { free: 1100, activations: 100, block: 10, utilization: 0.5 };
        assert_eq!(budget.blocks(None, 1000).unwrap(), 45);
        assert_eq!(budget.blocks(None, 7).unwrap(), 7);
        assert_eq!(budget.blocks(Some(100), 7).unwrap(), 100);
        assert!(matches!(budget.blocks(Some(101), 7), Err(Error::NoRoomForCache { bytes: 1010, .. })));
        assert_eq!(CacheBudget { free: 110, ..budget }.blocks(None, 7).unwrap(), 1);
        assert!(matches!(CacheBudget { free: 50, ..budget }.blocks(None, 7), Err(Error::NoRoomForCache { .. })));
    }

    #[test]
    fn a_share_of_the_whole_memory_counts_the_weights_and_not_other_programs() {
        let sizing = Sizing { total_memory_utilization: Some(0.5), ..Sizing::default() };
        let share =
            |before, after| sizing.after_weights(MemoryInfo { free: before, total: 1000 }, after).memory_utilization;
        assert_eq!([share(1000, 800), share(600, 400), share(300, 100), share(1000, 400)], [0.375, 0.75, 1.0, 0.0]);
    }

    #[test]
    fn a_step_is_no_larger_than_one_attention_call() {
        let check = |max_batch, max_step_tokens| Sizing { max_batch, max_step_tokens, ..Sizing::default() }.check();
        check(4096, 1 << 20).unwrap();
        assert!(matches!(check(4097, 1), Err(Error::BadSetting { name: "max_batch", .. })));
        assert!(matches!(check(1, (1 << 20) + 1), Err(Error::BadSetting { name: "max_step_tokens", .. })));
    }
}
