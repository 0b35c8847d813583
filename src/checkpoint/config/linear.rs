//! The dimensions of linear attention.

use super::{MAX_HEAD_DIM, MAX_HEADS};
use crate::checkpoint::Result;
use crate::checkpoint::json::Object;

/// Far above the 4 of every released model.
const MAX_CONV_WIDTH: usize = 16;

/// Gated DeltaNet, which keeps a state of fixed size for each sequence in place of every token's key and value.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct LinearConfig {
    /// Query and key heads.
    pub key_heads: usize,
    /// Value heads, a multiple of `key_heads`. Each has a state of `value_dim` by `key_dim`.
    pub value_heads: usize,
    /// Width of a query or key head.
    pub key_dim: usize,
    /// Width of a value head.
    pub value_dim: usize,
    /// Tokens that the convolution sees, counting the newest.
    pub conv_width: usize,
}

impl LinearConfig {
    pub(in crate::checkpoint) fn parse(json: &Object) -> Result<Self> {
        let key_heads = json.count("linear_num_key_heads", 1..=MAX_HEADS)?.unwrap_or(16);
        let value_heads = json.count("linear_num_value_heads", 1..=MAX_HEADS)?.unwrap_or(32);
        if !value_heads.is_multiple_of(key_heads) {
            let expected = format!("a multiple of `linear_num_key_heads` ({key_heads})");
            return Err(json.bad_value("linear_num_value_heads", expected));
        }
        Ok(Self {
            key_heads,
            value_heads,
            key_dim: json.count("linear_key_head_dim", 1..=MAX_HEAD_DIM)?.unwrap_or(128),
            value_dim: json.count("linear_value_head_dim", 1..=MAX_HEAD_DIM)?.unwrap_or(128),
            conv_width: json.count("linear_conv_kernel_dim", 2..=MAX_CONV_WIDTH)?.unwrap_or(4),
        })
    }

    /// The widths of all queries, all keys and all values, which the convolution takes side by side.
    pub(crate) fn channels(&self) -> [usize; 3] {
        [self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.value_heads * self.value_dim]
    }
}
