//! Who holds which block of the KV cache. Blocks are only numbers here.
//!
//! A block is *held* by one or more sequences, *idle* (held by none, but still findable by its prefix) or *blank*.
//! Only full, computed blocks are shared, and nothing writes to those. The last block of a snapshot of recurrent state
//! may be part-filled, so a sequence that resumes from one gets a copy.

mod lease;
mod lru;
mod prefix;
mod states;
#[cfg(test)]
mod tests;

pub(crate) use self::lease::{CacheManager, Lease};
use self::lru::Lru;
pub(crate) use self::prefix::Salt;
use self::prefix::{Anchor, Parent, PrefixIndex};

/// A sequence's blocks, in order.
#[derive(Debug, Default)]
pub(crate) struct BlockTable {
    blocks: Vec<u32>,
    /// How many of them, from the first, are in the prefix cache.
    published: usize,
    salt: Option<Salt>,
}

impl BlockTable {
    pub fn salted(salt: Option<Salt>) -> Self {
        Self { salt, ..Self::default() }
    }

    pub fn blocks(&self) -> &[u32] {
        &self.blocks
    }

    fn last_published(&self) -> Parent {
        self.parent(self.published)
    }

    /// What comes before the block at `depth`.
    fn parent(&self, depth: usize) -> Parent {
        self.blocks[..depth].last().map_or(Parent::Start(self.salt), |&block| Parent::Block(block))
    }
}

/// A block as long as it is not evicted. Its holder may append to it, but changes no row that is computed.
#[derive(Debug, Clone, Copy)]
struct Kept {
    block: u32,
    evictions: u64,
}

/// The blocks of one KV cache.
#[derive(Debug)]
pub(crate) struct BlockPool {
    block_size: usize,
    holders: Vec<u32>,
    /// How many more entries all tables together may have. Older CANN counts a shared block once for each sequence,
    /// and refuses a step whose sum exceeds the pool. Keeping to that also means a block is free whenever this is not 0.
    room: usize,
    /// A stack, so that memory that has been touched is used again before any that has not.
    blank: Vec<u32>,
    idle: Lru,
    /// `None` if the prefix cache is off.
    index: Option<PrefixIndex>,
    /// How many of the tokens after a block count as its content: 0 or 1.
    lookahead: usize,
    /// By block: whether a snapshot ends in it, and how often it has been evicted.
    is_kept: Vec<bool>,
    evictions: Vec<u64>,
}

impl BlockPool {
    pub fn new(blocks: usize, block_size: usize) -> Self {
        let blank = (0..blocks as u32).rev().collect();
        Self {
            block_size,
            holders: vec![0; blocks],
            room: blocks,
            blank,
            idle: Lru::new(blocks),
            index: None,
            lookahead: 0,
            is_kept: vec![false; blocks],
            evictions: vec![0; blocks],
        }
    }

    pub fn with_prefix_cache(self, is_on: bool) -> Self {
        Self { index: is_on.then(|| PrefixIndex::new(self.holders.len())), ..self }
    }

    /// Forgets what every block holds. None may be in use.
    pub fn clear(&mut self) {
        let blank = Self::new(self.holders.len(), self.block_size).with_prefix_cache(self.has_prefix_cache());
        *self = Self { lookahead: self.lookahead, ..blank };
    }

    pub fn has_prefix_cache(&self) -> bool {
        self.index.is_some()
    }

    pub fn free_blocks(&self) -> usize {
        self.blank.len() + self.idle.len()
    }

    pub fn used_blocks(&self) -> usize {
        self.holders.len() - self.free_blocks()
    }

    pub fn idle_blocks(&self) -> usize {
        self.idle.len()
    }

    /// The most tokens that `table` could grow to hold now.
    pub fn reach(&self, table: &BlockTable) -> usize {
        (table.blocks.len() + self.room) * self.block_size
    }

    /// Extends `table` to hold `tokens` tokens, which must be within its [`reach`](Self::reach).
    pub fn grow(&mut self, table: &mut BlockTable, tokens: usize) {
        while table.blocks.len() * self.block_size < tokens {
            let block = self.blank.pop().unwrap_or_else(|| self.evict());
            self.hold(block);
            table.blocks.push(block);
        }
    }

    /// Gives back the blocks that the first `tokens` tokens do not need. The last goes first, so a prefix is evicted
    /// from its end, and no cached block outlives its parent.
    pub fn shrink(&mut self, table: &mut BlockTable, tokens: usize) {
        let kept = tokens.div_ceil(self.block_size).min(table.blocks.len());
        table.blocks.drain(kept..).rev().for_each(|block| self.let_go(block));
        table.published = table.published.min(kept);
    }

    /// Fills an empty table with the cached blocks that `tokens` start with, and returns how many tokens those hold.
    /// All of `tokens` must be within its [`reach`](Self::reach).
    pub fn share_prefix(&mut self, table: &mut BlockTable, tokens: &[u32]) -> usize {
        while let Some(content) = self.next_content(table, tokens) {
            let Some(block) = self.index.as_ref().and_then(|index| index.find(table.last_published(), content)) else {
                break;
            };
            self.hold(block);
            table.blocks.push(block);
            table.published += 1;
        }
        table.published * self.block_size
    }

    /// Puts the full blocks of `computed`, the tokens whose keys and values `table` holds, in the prefix cache. One
    /// that is there already replaces the table's own copy.
    pub fn publish(&mut self, table: &mut BlockTable, computed: &[u32]) {
        while let Some(content) = self.next_content(table, computed)
            && let Some(index) = &mut self.index
        {
            let own = table.blocks[table.published];
            let block = index.find_or_insert(table.last_published(), content, own);
            if block != own {
                self.let_go(own);
                self.hold(block);
                table.blocks[table.published] = block;
            }
            table.published += 1;
        }
    }

    /// Whether two sequences, each a table and its tokens, would publish the same block next.
    pub fn have_same_next_block(&self, a: (&BlockTable, &[u32]), b: (&BlockTable, &[u32])) -> bool {
        a.0.last_published() == b.0.last_published()
            && self.next_content(a.0, a.1).is_some_and(|content| Some(content) == self.next_content(b.0, b.1))
    }

    /// The tokens of the first unpublished block, if they fill it.
    fn next_content<'a>(&self, table: &BlockTable, tokens: &'a [u32]) -> Option<&'a [u32]> {
        tokens.get(table.published * self.block_size..(table.published + 1) * self.block_size + self.lookahead)
    }

    /// Names the first `depth` blocks of `table`, if they are in the prefix cache.
    fn anchor(&self, table: &BlockTable, depth: usize) -> Option<Anchor> {
        self.index.as_ref().filter(|_| depth <= table.published).map(|index| index.anchor(table.parent(depth)))
    }

    /// Has a held block become idle, and not blank, when it is let go.
    fn keep(&mut self, block: u32) -> Kept {
        self.is_kept[block as usize] = true;
        Kept { block, evictions: self.evictions[block as usize] }
    }

    fn has(&self, kept: Kept) -> bool {
        self.evictions[kept.block as usize] == kept.evictions
    }

    /// Makes a kept block the last to be evicted, unless it is also in the prefix cache, where its parent must outlive it.
    fn touch(&mut self, block: u32) {
        if self.holders[block as usize] == 0 && !self.is_published(block) {
            self.idle.remove(block);
            self.idle.push_newest(block);
        }
    }

    fn is_cached(&self, block: u32) -> bool {
        self.is_kept[block as usize] || self.is_published(block)
    }

    fn is_published(&self, block: u32) -> bool {
        self.index.as_ref().is_some_and(|index| index.contains(block))
    }

    fn hold(&mut self, block: u32) {
        if self.holders[block as usize] == 0 && self.is_cached(block) {
            self.idle.remove(block);
        }
        self.holders[block as usize] += 1;
        self.room -= 1;
    }

    fn let_go(&mut self, block: u32) {
        self.holders[block as usize] -= 1;
        self.room += 1;
        match self.holders[block as usize] {
            0 if self.is_cached(block) => self.idle.push_newest(block),
            0 => self.blank.push(block),
            _ => {}
        }
    }

    fn evict(&mut self) -> u32 {
        let block = self.idle.pop_oldest().expect("a block is free while there is room");
        self.index.as_mut().expect("only cached blocks are idle").remove(block);
        self.is_kept[block as usize] = false;
        self.evictions[block as usize] += 1;
        block
    }
}
