//! One layer's paged keys and values.

use super::Step;
use super::backdrop::Backdrop;
use crate::Result;
use crate::acl::Tensor;
use crate::error::ensure;
use crate::layers::kernels::BLOCK_SIZE;

/// What one attention layer keeps of each token, in blocks of [`BLOCK_SIZE`] tokens that a [`Batch`](super::Batch)
/// assigns.
#[derive(Debug)]
pub struct LayerCache {
    parts: [Pages; 2],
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
        let pages = |[heads, head_dim]: [usize; 2]| -> Result<Pages> {
            let tensor =
                Tensor::resident(backdrop.stream(), &[blocks, BLOCK_SIZE, heads * head_dim], backdrop.dtype())?;
            // A card's kernels load whole tiles, and nothing promises that a stray NaN past the end stays masked.
            tensor.zero()?;
            Ok(Pages { slots: tensor.reshape(&[blocks * BLOCK_SIZE, heads, head_dim])?, blocks: tensor })
        };
        let [first, second] = token_shapes(backdrop);
        Ok(Self { parts: [pages(first)?, pages(second)?] })
    }

    /// The device memory that one block takes in each of the two buffers.
    pub(crate) fn part_bytes(backdrop: &Backdrop) -> [usize; 2] {
        token_shapes(backdrop).map(|[heads, dim]| BLOCK_SIZE * heads * dim * backdrop.dtype().size())
    }

    /// The number of blocks.
    pub fn blocks(&self) -> usize {
        self.parts[0].blocks.shape()[0]
    }

    /// The keys and the values or, for latent attention, the latents and the rotary keys. Each is
    /// `[blocks * BLOCK_SIZE, heads, width]`. Keys are rotated, with the halves of a head as the pairs.
    pub fn parts(&self) -> [&Tensor; 2] {
        self.parts.each_ref().map(|pages| &pages.slots)
    }

    pub(in crate::layers) fn pages(&self) -> [&Tensor; 2] {
        self.parts.each_ref().map(|pages| &pages.blocks)
    }

    pub(in crate::layers) fn write(&mut self, step: &Step, rows: [&Tensor; 2]) -> Result<()> {
        step.packed.check_blocks(self.blocks())?;
        Ok(step.kernels().cache_write(step.slots.len()).run(self.parts(), &step.slots, rows)?)
    }
}

/// The heads and their width in each part.
fn token_shapes(backdrop: &Backdrop) -> [[usize; 2]; 2] {
    match backdrop.config().latent {
        Some(latent) => [[1, latent.kv_rank], [1, latent.rotary_dim]],
        None => [[backdrop.shares().kv_heads.len, backdrop.config().head_dim]; 2],
    }
}
