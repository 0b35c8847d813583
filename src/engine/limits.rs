//! Whether a request fits the model and the cache, and how large the cache is.

use serde::{Deserialize, Serialize};

use super::runner::scored_rows;
use super::scheduler::StepLimits;
use crate::model::{BLOCK_SIZE, Model};
use crate::{Error, Result};

/// The most blocks whose slots an i32 can number, and far more than any other count needs.
pub(super) const MAX_COUNT: usize = i32::MAX as usize / BLOCK_SIZE;

/// The sizes that no request may exceed.
#[derive(Debug, Clone, Copy)]
pub(super) struct Limits {
    pub vocab_size: usize,
    pub max_context: usize,
    pub kv_blocks: usize,
}

impl Limits {
    /// Checks a prompt that must leave room in the context for `reserved` more tokens.
    pub fn check_prompt(&self, ids: &[u32], reserved: usize) -> Result<()> {
        if ids.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        if let Some((position, &id)) = ids.iter().enumerate().find(|&(_, &id)| id as usize >= self.vocab_size) {
            return Err(Error::TokenOutOfRange { id, position, vocab_size: self.vocab_size });
        }
        let limit = self.max_context.saturating_sub(reserved);
        if ids.len() > limit {
            return Err(Error::PromptTooLong { tokens: Some(ids.len()), limit, max_context: self.max_context });
        }
        Ok(())
    }

    /// Checks that a sequence can reach `length` tokens once it has the cache to itself.
    pub fn check_cache(&self, length: usize) -> Result<()> {
        if length > self.longest_in_cache() {
            let needed = (length - 1).div_ceil(BLOCK_SIZE);
            return Err(Error::CacheTooSmall { tokens: length, needed, blocks: self.kv_blocks });
        }
        Ok(())
    }

    /// The length at which a generation ends. A `max_tokens` that the request asks for must fit the cache, whereas
    /// the model's default is cut to fit.
    pub fn max_length(&self, prompt: usize, max_tokens: Option<usize>, default: Option<usize>) -> Result<usize> {
        let length = prompt.saturating_add(max_tokens.or(default).unwrap_or(usize::MAX)).min(self.max_context);
        self.check_cache(if max_tokens.is_some() { length } else { prompt + 1 })?;
        Ok(length.min(self.longest_in_cache()))
    }

    /// A sequence's last token is never run, so it takes no slot.
    fn longest_in_cache(&self) -> usize {
        self.kv_blocks * BLOCK_SIZE + 1
    }
}

impl StepLimits {
    /// Refuses steps that a card's attention operator would refuse only once the engine is that busy.
    pub(super) fn check(self) -> Result<()> {
        for (name, count, most, expected) in [
            ("max_batch", self.sequences, 4096, "from 1 to 4096"),
            ("max_step_tokens", self.tokens, 1 << 20, "from 1 to 1048576"),
        ] {
            if !(1..=most).contains(&count) {
                return Err(Error::BadSetting { name, value: count.to_string(), expected });
            }
        }
        Ok(())
    }
}

/// The settings that the size of the cache follows from.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Sizing {
    pub kv_blocks: Option<usize>,
    pub utilization: f64,
    pub step: StepLimits,
    pub speculate: usize,
}

impl Sizing {
    /// The size of the cache on the device that `model` was just loaded on.
    pub fn blocks(&self, model: &Model) -> Result<usize> {
        let (sequences, max_context) = (self.step.sequences.min(self.step.tokens), model.config().max_context);
        let budget = CacheBudget {
            free: model.stream().device().memory()?.free as u64,
            activations: activation_reserve(model, self.step, self.speculate) as u64,
            block: model.cache_block_bytes() as u64,
            utilization: self.utilization,
        };
        budget.blocks(self.kv_blocks, (sequences * max_context.div_ceil(BLOCK_SIZE)).min(MAX_COUNT))
    }
}

/// The device memory that is kept out of the cache for the largest step.
pub(super) fn activation_reserve(model: &Model, step: StepLimits, speculate: usize) -> usize {
    let tokens = step.tokens.min(step.sequences * model.config().max_context);
    // A step's sampled rows are done with before its scored ones begin.
    let logit_rows = (step.sequences * (1 + speculate)).max(scored_rows(model.config().vocab_size)).min(tokens);
    model.activation_bytes(tokens, logit_rows)
}

/// Device memory after the weights are loaded, in bytes.
#[derive(Debug, Clone, Copy)]
pub(super) struct CacheBudget {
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
    fn a_step_is_no_larger_than_one_attention_call() {
        let check = |sequences, tokens| StepLimits { sequences, tokens }.check();
        check(4096, 1 << 20).unwrap();
        assert!(matches!(check(4097, 1), Err(Error::BadSetting { name: "max_batch", .. })));
        assert!(matches!(check(1, (1 << 20) + 1), Err(Error::BadSetting { name: "max_step_tokens", .. })));
    }

    #[test]
    fn a_generation_ends_at_the_nearest_limit() {
        let roomy = Limits { vocab_size: 10, max_context: 200, kv_blocks: 2 };
        assert_eq!(roomy.max_length(10, Some(5), Some(50)).unwrap(), 15);
        assert_eq!(roomy.max_length(10, None, Some(50)).unwrap(), 60);
        assert_eq!(roomy.max_length(10, Some(usize::MAX), None).unwrap(), 200);

        let tight = Limits { kv_blocks: 1, ..roomy };
        assert_eq!(tight.max_length(128, None, Some(50)).unwrap(), 129);
        assert_eq!(tight.max_length(10, Some(119), None).unwrap(), 129);
        assert!(matches!(tight.max_length(10, Some(120), None), Err(Error::CacheTooSmall { needed: 2, .. })));
        assert!(matches!(tight.max_length(129, None, None), Err(Error::CacheTooSmall { needed: 2, .. })));
    }
}
