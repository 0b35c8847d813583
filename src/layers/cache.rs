//! One layer's paged keys and values.

use super::backdrop::Backdrop;
use super::step::Step;
use crate::Result;
use crate::acl::{Tensor, ops};
use crate::error::ensure;

/// Tokens per cache block: the only size that every CANN release takes for both prefill and decode.
pub const BLOCK_SIZE: usize = 128;

/// One attention layer's keys and values, in blocks of [`BLOCK_SIZE`] tokens that a [`Batch`](super::Batch) assigns.
#[derive(Debug)]
pub struct LayerCache {
    keys: Pages,
    values: Pages,
}

/// Two views of one buffer, since each operator wants its own shape.
#[derive(Debug)]
struct Pages {
    /// `[blocks, BLOCK_SIZE, heads * head_dim]`, for attention.
    blocks: Tensor,
    /// `[blocks * BLOCK_SIZE, heads, head_dim]`, for writing.
    slots: Tensor,
}

impl LayerCache {
    /// Allocates `blocks` blocks.
    pub fn new(backdrop: &Backdrop, blocks: usize) -> Result<Self> {
        ensure!(blocks > 0, "a KV cache needs at least one block");
        let (heads, head_dim) = (backdrop.layout().kv_heads.len, backdrop.config().head_dim);
        let pages = || -> Result<Pages> {
            let tensor =
                Tensor::resident(backdrop.stream(), &[blocks, BLOCK_SIZE, heads * head_dim], backdrop.dtype())?;
            // A card's kernels load whole tiles, and nothing promises that a stray NaN past the end stays masked.
            tensor.zero()?;
            Ok(Pages { slots: tensor.reshape(&[blocks * BLOCK_SIZE, heads, head_dim])?, blocks: tensor })
        };
        Ok(Self { keys: pages()?, values: pages()? })
    }

    /// The device memory that one block takes.
    pub(crate) fn block_bytes(backdrop: &Backdrop) -> usize {
        2 * BLOCK_SIZE * backdrop.layout().kv_heads.len * backdrop.config().head_dim * backdrop.dtype().size()
    }

    /// The number of blocks.
    pub fn blocks(&self) -> usize {
        self.keys.blocks.shape()[0]
    }

    pub(super) fn write(&mut self, step: &Step, keys: &Tensor, values: &Tensor) -> Result<()> {
        step.packed.check_blocks(self.blocks())?;
        ops::scatter_rows(&self.keys.slots, &step.slots, keys)?;
        Ok(ops::scatter_rows(&self.values.slots, &step.slots, values)?)
    }

    pub(super) fn keys(&self) -> &Tensor {
        &self.keys.blocks
    }

    pub(super) fn values(&self) -> &Tensor {
        &self.values.blocks
    }
}
