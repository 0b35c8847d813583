//! Whether a request fits the model and the cache.

use crate::model::BLOCK_SIZE;
use crate::{Error, Result};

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

#[cfg(test)]
mod tests {
    use super::*;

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
