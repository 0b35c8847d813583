//! Finds a computed block by what it holds and what came before it.

use std::collections::HashMap;
use std::sync::Arc;

/// The hash of a request's `cache_salt`. Sequences share blocks only if theirs are equal, or neither has one.
pub(crate) type Salt = [u32; 8];

/// What comes before a block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Parent {
    Start(Option<Salt>),
    Block(u32),
}

/// Names a whole prefix for good: the serial number of its last block, or 0 and the salt if it is empty.
pub(super) type Anchor = (u64, Option<Salt>);

/// The serial number of the block before, or 0 at the start of a sequence, as two words; a first block's salt; then the
/// block's tokens.
///
/// The map compares whole keys, and a serial number is never given out twice, even when a block is used again. So by
/// induction equal keys mean equal prefixes, whatever their hashes are.
type Key = Arc<[u32]>;

#[derive(Debug, Clone)]
struct Entry {
    key: Key,
    serial: u64,
}

#[derive(Debug)]
pub(super) struct PrefixIndex {
    blocks: HashMap<Key, u32>,
    /// By block.
    entries: Vec<Option<Entry>>,
    last_serial: u64,
}

impl PrefixIndex {
    pub fn new(blocks: usize) -> Self {
        Self { blocks: HashMap::new(), entries: vec![None; blocks], last_serial: 0 }
    }

    pub fn contains(&self, block: u32) -> bool {
        self.entries[block as usize].is_some()
    }

    /// The block that holds `tokens` after `parent`, which must be in the index.
    pub fn find(&self, parent: Parent, tokens: &[u32]) -> Option<u32> {
        self.blocks.get(&self.key(parent, tokens)).copied()
    }

    /// As [`find`](Self::find), but if there is no such block, `block` becomes it.
    pub fn find_or_insert(&mut self, parent: Parent, tokens: &[u32], block: u32) -> u32 {
        *self.blocks.entry(self.key(parent, tokens)).or_insert_with_key(|key| {
            self.last_serial += 1;
            self.entries[block as usize] = Some(Entry { key: key.clone(), serial: self.last_serial });
            block
        })
    }

    pub fn remove(&mut self, block: u32) {
        if let Some(entry) = self.entries[block as usize].take() {
            self.blocks.remove(&entry.key);
        }
    }

    /// `parent` must be in the index.
    pub fn anchor(&self, parent: Parent) -> Anchor {
        match parent {
            Parent::Start(salt) => (0, salt),
            Parent::Block(block) => (self.entries[block as usize].as_ref().expect("a parent is cached").serial, None),
        }
    }

    fn key(&self, parent: Parent, tokens: &[u32]) -> Key {
        let (serial, salt) = self.anchor(parent);
        let before = [serial as u32, (serial >> 32) as u32].into_iter().chain(salt.into_iter().flatten());
        before.chain(tokens.iter().copied()).collect()
    }
}
