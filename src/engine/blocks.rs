//! Which blocks of the KV cache are free. Blocks are only numbers here.

/// Hands out each block to one owner at a time.
#[derive(Debug)]
pub(super) struct BlockAllocator {
    block_size: usize,
    /// A stack, so that a lightly loaded engine keeps touching the same memory.
    free: Vec<u32>,
}

impl BlockAllocator {
    pub fn new(blocks: u32, block_size: usize) -> Self {
        Self { block_size, free: (0..blocks).rev().collect() }
    }

    pub fn free_blocks(&self) -> usize {
        self.free.len()
    }

    /// Extends `owned` to hold `tokens` tokens. If too few blocks are free it takes none and returns false.
    #[must_use]
    pub fn grow(&mut self, owned: &mut Vec<u32>, tokens: usize) -> bool {
        let missing = tokens.div_ceil(self.block_size).saturating_sub(owned.len());
        let Some(left) = self.free.len().checked_sub(missing) else { return false };
        owned.extend(self.free.drain(left..).rev());
        true
    }

    /// Takes back all of `owned`.
    pub fn release(&mut self, owned: &mut Vec<u32>) {
        self.free.extend(owned.drain(..).rev());
    }
}
