//! What one layer keeps between steps: paged keys and values, or recurrent states.

use super::Step;
use super::backdrop::Backdrop;
use super::recurrent::{RecurrentState, StateShape};
use crate::Result;
use crate::acl::Tensor;
use crate::error::ensure;
use crate::layers::kernels::BLOCK_SIZE;

/// How much a cache holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CacheSize {
    pub blocks: usize,
    /// The recurrent states, which a model without linear attention ignores.
    pub slots: usize,
}

/// Any of the blocks can then be a sequence's first.
impl From<usize> for CacheSize {
    fn from(blocks: usize) -> Self {
        Self { blocks, slots: blocks }
    }
}

/// What one attention layer keeps of each token, in blocks of [`BLOCK_SIZE`] tokens that a [`Batch`](super::Batch)
/// assigns; or what a layer of linear attention keeps of each sequence.
#[derive(Debug)]
pub struct LayerCache {
    /// Of no blocks, for a layer that has only a recurrent state.
    parts: [Pages; 2],
    pub(super) recurrent: Option<RecurrentState>,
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
    /// Allocates `blocks` blocks. For a model with linear attention it also holds a recurrent state for each, so that it
    /// serves a layer of either kind.
    pub fn new(backdrop: &Backdrop, blocks: usize) -> Result<Self> {
        let recurrent = StateShape::of(backdrop).map(|shape| RecurrentState::new(backdrop, shape, blocks, false));
        Ok(Self { recurrent: recurrent.transpose()?, ..Self::paged(backdrop, blocks)? })
    }

    /// For a layer with keys and values.
    pub(crate) fn paged(backdrop: &Backdrop, blocks: usize) -> Result<Self> {
        ensure!(blocks > 0, "a KV cache needs at least one block");
        let pages = |[heads, head_dim]: [usize; 2]| -> Result<Pages> {
            let tensor =
                Tensor::resident(backdrop.stream(), &[blocks, BLOCK_SIZE, heads * head_dim], backdrop.dtype())?;
            // A card's kernels load whole tiles, and nothing promises that a stray NaN past the end stays masked.
            tensor.zero()?;
            Ok(Pages { slots: tensor.reshape(&[blocks * BLOCK_SIZE, heads, head_dim])?, blocks: tensor })
        };
        let [first, second] = token_shapes(backdrop);
        Ok(Self { parts: [pages(first)?, pages(second)?], recurrent: None })
    }

    /// For a layer of linear attention. If the slots are not `leased`, it checks that no batch rewinds a sequence.
    pub(crate) fn recurrent(backdrop: &Backdrop, shape: StateShape, slots: usize, is_leased: bool) -> Result<Self> {
        let nothing = Tensor::empty(backdrop.stream(), &[0], backdrop.dtype())?;
        let parts = [(); 2].map(|()| Pages { blocks: nothing.clone(), slots: nothing.clone() });
        Ok(Self { parts, recurrent: Some(RecurrentState::new(backdrop, shape, slots, is_leased)?) })
    }

    /// Gives the sequences that resume from a snapshot their own copies of its last block. It must come before the
    /// step's other writes.
    pub(crate) fn copy_resumed_blocks(&mut self, step: &Step) -> Result<()> {
        match step.packed.passes.as_ref().and_then(|passes| passes.blocks.as_ref()) {
            Some(copies) if self.blocks() > 0 => {
                step.packed.check_blocks(self.blocks())?;
                self.pages().into_iter().try_for_each(|pages| step.copy(copies, pages, pages))
            }
            _ => Ok(()),
        }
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
