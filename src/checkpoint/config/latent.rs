//! The dimensions of latent attention.

use super::{MAX_HEAD_DIM, MAX_HEADS, MAX_WIDTH};
use crate::checkpoint::Result;
use crate::checkpoint::json::Object;

/// Multi-head latent attention, in which all heads' keys and values are projected up from one short vector per token.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct LatentConfig {
    /// Width that queries are projected down to first, unless they are projected directly.
    pub query_rank: Option<usize>,
    /// Width of a token's latent.
    pub kv_rank: usize,
    /// Width of the part of a query or key head that is not rotated.
    pub plain_dim: usize,
    /// Width of the part that is. All heads share that part of their key.
    pub rotary_dim: usize,
    /// Width of a value head.
    pub value_dim: usize,
    /// Whether the checkpoint's rotary pairs are neighbours, and not half a head apart.
    pub interleaved: bool,
}

impl LatentConfig {
    pub(in crate::checkpoint) fn parse(json: &Object, num_heads: usize) -> Result<Self> {
        let key = "num_key_value_heads";
        if json.count(key, 1..=MAX_HEADS)?.is_some_and(|heads| heads != num_heads) {
            return Err(json.bad_value(key, format!("the same as `num_attention_heads` ({num_heads})")));
        }
        let rotary_dim = json.count("qk_rope_head_dim", 2..=MAX_HEAD_DIM)?.unwrap_or(64);
        if !rotary_dim.is_multiple_of(2) {
            return Err(json.bad_value("qk_rope_head_dim", "even"));
        }
        let default_query_rank = (!json.is_null("q_lora_rank")).then_some(1536);
        Ok(Self {
            query_rank: json.count("q_lora_rank", 1..=MAX_WIDTH)?.or(default_query_rank),
            kv_rank: json.count("kv_lora_rank", 1..=MAX_HEAD_DIM)?.unwrap_or(512),
            plain_dim: json.count("qk_nope_head_dim", 1..=MAX_HEAD_DIM)?.unwrap_or(128),
            rotary_dim,
            value_dim: json.count("v_head_dim", 1..=MAX_HEAD_DIM)?.unwrap_or(128),
            interleaved: json.flag("rope_interleave")?.unwrap_or(!json.is_null("rope_interleave")),
        })
    }
}
