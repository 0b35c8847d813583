//! Who holds which slot of recurrent state. Slots are only numbers here.
//!
//! A slot is *held* by one sequence, *idle* (a snapshot, which no step writes) or *blank*. A state cannot be cut short,
//! so a prefix can be reused only as far as a snapshot of it, which may be in the middle of a block.

use std::collections::HashMap;

use super::lru::Lru;
use super::prefix::Anchor;
use super::{BlockPool, BlockTable, Kept};
use crate::layers::Resume;

/// The state after some whole blocks and a `tail` of up to one more. It holds no block, and is of no use once one of
/// them is evicted.
#[derive(Debug, Clone)]
struct Snapshot {
    anchor: Anchor,
    tail: Box<[u32]>,
    block: Kept,
}

/// The slots of one cache. A model without recurrent layers has no such pool.
#[derive(Debug)]
pub(super) struct StatePool {
    /// A stack, so that memory that has been touched is used again before any that has not.
    blank: Vec<u32>,
    idle: Lru,
    /// By slot.
    snapshots: Vec<Option<Snapshot>>,
    slots_after: HashMap<Anchor, Vec<u32>>,
}

impl StatePool {
    pub fn new(slots: usize) -> Self {
        let blank = (0..slots as u32).rev().collect();
        Self { blank, idle: Lru::new(slots), snapshots: vec![None; slots], slots_after: HashMap::new() }
    }

    pub fn slots(&self) -> usize {
        self.snapshots.len()
    }

    pub fn free_slots(&self) -> usize {
        self.blank.len() + self.idle.len()
    }

    /// A blank slot, or else that of the snapshot that was used longest ago.
    pub fn take(&mut self) -> Option<u32> {
        self.blank.pop().or_else(|| self.idle.pop_oldest().inspect(|&slot| self.forget(slot)))
    }

    pub fn give_back(&mut self, slots: impl IntoIterator<Item = u32>) {
        self.blank.extend(slots);
    }

    /// Makes a held `slot` the snapshot of `tokens`, whose keys and values `table` holds.
    pub fn publish(&mut self, slot: u32, tokens: &[u32], pool: &mut BlockPool, table: &BlockTable) {
        let depth = (tokens.len() - 1) / pool.block_size;
        let Some(anchor) = pool.anchor(table, depth) else { return self.blank.push(slot) };
        let tail = &tokens[depth * pool.block_size..];
        let twin = self.after(anchor).find(|(_, snapshot)| *snapshot.tail == *tail).map(|(slot, _)| slot);
        if let Some(twin) = twin {
            self.idle.remove(twin);
            self.forget(twin);
            self.blank.push(twin);
        }
        let block = pool.keep(table.blocks[depth]);
        self.snapshots[slot as usize] = Some(Snapshot { anchor, tail: tail.into(), block });
        self.slots_after.entry(anchor).or_default().push(slot);
        self.idle.push_newest(slot);
    }

    /// The longest snapshot that `tokens` start with, and its length. `table` holds the cached blocks that they start with.
    pub fn find(&self, tokens: &[u32], pool: &BlockPool, table: &BlockTable) -> Option<(usize, Resume)> {
        (0..=table.published).rev().find_map(|depth| {
            let start = depth * pool.block_size;
            let fits = |snapshot: &Snapshot| tokens[start..].starts_with(&snapshot.tail) && pool.has(snapshot.block);
            let fitting = self.after(pool.anchor(table, depth)?).filter(|(_, snapshot)| fits(snapshot));
            let (slot, longest) = fitting.max_by_key(|(_, snapshot)| snapshot.tail.len())?;
            Some((start + longest.tail.len(), Resume { slot, block: longest.block.block }))
        })
    }

    /// Makes a snapshot the last to be evicted.
    pub fn touch(&mut self, slot: u32) {
        self.idle.remove(slot);
        self.idle.push_newest(slot);
    }

    pub fn forget_all(&mut self) {
        while let Some(slot) = self.idle.pop_oldest() {
            self.forget(slot);
            self.blank.push(slot);
        }
    }

    fn after(&self, anchor: Anchor) -> impl Iterator<Item = (u32, &Snapshot)> {
        let slots = self.slots_after.get(&anchor).into_iter().flatten();
        slots.filter_map(|&slot| Some((slot, self.snapshots[slot as usize].as_ref()?)))
    }

    fn forget(&mut self, slot: u32) {
        let Snapshot { anchor, .. } = self.snapshots[slot as usize].take().expect("an idle slot is a snapshot");
        let slots = self.slots_after.get_mut(&anchor).expect("a snapshot is listed");
        slots.retain(|&other| other != slot);
        if slots.is_empty() {
            self.slots_after.remove(&anchor);
        }
    }
}
