//! The host's description of one step.

use serde::{Deserialize, Serialize};

use super::passes::{Hold, Passes, Row};
use super::slots::StateSlots;
use crate::Result;
use crate::error::ensure;
use crate::layers::kernels::BLOCK_SIZE;
use crate::weights::Share;

/// The new tokens of any number of sequences, run in one forward pass. Prefill, a chunk of a prefill and decode differ
/// only in how many tokens a sequence brings.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    tokens: Vec<u32>,
    /// Every sequence's blocks, one list after another.
    blocks: Vec<u32>,
    sequences: Vec<Entry>,
    /// By the index of their sequence, in rising order.
    #[serde(default)]
    holds: Vec<(usize, Hold)>,
}

impl Clone for Batch {
    fn clone(&self) -> Self {
        let mut batch = Self::new();
        batch.clone_from(self);
        batch
    }

    /// Keeps this batch's memory, which the derived one would not.
    fn clone_from(&mut self, source: &Self) {
        self.tokens.clone_from(&source.tokens);
        self.blocks.clone_from(&source.blocks);
        self.sequences.clone_from(&source.sequences);
        self.holds.clone_from(&source.holds);
    }
}

/// How much of a batch is one sequence's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Entry {
    past: usize,
    new: usize,
    blocks: usize,
    wanted_rows: usize,
}

/// One sequence's share of a batch, as it was pushed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pushed<'a> {
    pub tokens: &'a [u32],
    pub past: usize,
    pub blocks: &'a [u32],
    pub wanted_rows: usize,
}

/// A checked batch as the device takes it: index arrays that travel in one upload, and the lengths that stay on the host.
#[derive(Clone, Debug)]
pub(crate) struct StepIndices {
    pub(in crate::layers) indices: Vec<i32>,
    pub(in crate::layers) positions_at: usize,
    pub(in crate::layers) slots_at: usize,
    pub(in crate::layers) wanted_at: usize,
    pub(in crate::layers) wanted_len: usize,
    pub(in crate::layers) table_at: usize,
    pub(in crate::layers) table_width: usize,
    pub(in crate::layers) query_lengths: Vec<usize>,
    pub(in crate::layers) kv_lengths: Vec<usize>,
    /// How many blocks a cache must have for every block named to exist.
    blocks_needed: usize,
    /// For a model with recurrent states.
    pub(super) passes: Option<Passes>,
}

impl StepIndices {
    pub(crate) fn indices(&self) -> &[i32] {
        &self.indices
    }

    pub(crate) fn query_lengths(&self) -> &[usize] {
        &self.query_lengths
    }

    /// The same indices, with the tokens divided evenly among so many `sequences`. It can be captured, but not run.
    pub(crate) fn spread_over(&self, sequences: usize) -> Self {
        let tokens: usize = self.query_lengths.iter().sum();
        let lengths: Vec<_> = (0..sequences).map(|index| (tokens + index) / sequences).collect();
        let mut spread = Self { query_lengths: lengths.clone(), kv_lengths: lengths, ..self.clone() };
        spread.indices.resize(self.table_at + sequences * self.table_width, 0);
        spread
    }

    pub(crate) fn kv_lengths(&self) -> &[usize] {
        &self.kv_lengths
    }

    /// Whether its calls follow from its numbers of sequences and tokens alone, on a cache of `slots` recurrent states.
    pub(crate) fn is_replayable(&self, slots: usize) -> bool {
        self.passes.as_ref().is_none_or(|passes| passes.is_replayable(slots))
    }

    /// Refuses a block that a cache of `blocks` blocks does not have.
    pub(crate) fn check_blocks(&self, blocks: usize) -> Result<()> {
        let needed = self.blocks_needed;
        ensure!(needed <= blocks, "the batch uses block {}, but the KV cache has {blocks}", needed - 1);
        Ok(())
    }
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Empties it, keeping its memory.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.blocks.clear();
        self.sequences.clear();
        self.holds.clear();
    }

    /// Adds a sequence's next `tokens`, which follow the `past` ones that the cache holds. `blocks` lists its cache
    /// blocks in order, enough for both. The model returns results for the last `wanted_rows` of the tokens.
    ///
    /// In a model with linear attention, a sequence's recurrent state is kept under the number of its first block, which
    /// no other sequence may start with. A `past` of 0 starts it afresh, and any other must be where it left off.
    ///
    /// On CANN 8.1, neighbours with equal numbers of tokens share an attention call, so add decoding sequences together.
    pub fn push(&mut self, tokens: &[u32], past: usize, blocks: &[u32], wanted_rows: usize) {
        let blocks = &blocks[..blocks.len().min(past.saturating_add(tokens.len()).div_ceil(BLOCK_SIZE))];
        self.tokens.extend_from_slice(tokens);
        self.blocks.extend_from_slice(blocks);
        self.sequences.push(Entry { past, new: tokens.len(), blocks: blocks.len(), wanted_rows });
    }

    /// Says that the sequence that was pushed last only fills up a graph, and has no recurrent state.
    pub(crate) fn mark_padding(&mut self) {
        self.holds.push((self.sequences.len() - 1, Hold::Padding));
    }

    /// Says where the sequence that was pushed last keeps its recurrent state.
    pub(crate) fn hold(&mut self, slots: &StateSlots) {
        self.holds.push((self.sequences.len() - 1, Hold::Leased(slots.clone())));
    }

    /// Of a batch that has been checked.
    pub(super) fn state_rows(&self) -> impl Iterator<Item = Row<'_>> {
        let mut holds = self.holds.iter().peekable();
        let mut blocks = &self.blocks[..];
        self.sequences.iter().enumerate().map(move |(index, entry)| {
            let hold = holds.next_if(|(owner, _)| *owner == index).map(|(_, hold)| hold);
            Row {
                positions: entry.past..entry.past + entry.new,
                blocks: blocks.split_off(..entry.blocks).unwrap_or_default(),
                hold,
            }
        })
    }

    /// The number of tokens.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether it has no tokens.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Adds a sequence that only fills up a graph's rows: `tokens` tokens after `past`, all in the one `block`.
    pub(crate) fn push_padding(&mut self, tokens: usize, past: usize, block: u32) {
        self.push(&[0; BLOCK_SIZE][..tokens], past, &[block], tokens);
        self.mark_padding();
    }

    pub(crate) fn want_every_row(&mut self) {
        self.sequences.iter_mut().for_each(|sequence| sequence.wanted_rows = sequence.new);
    }

    pub(crate) fn wants_every_row(&self) -> bool {
        self.sequences.iter().all(|sequence| sequence.wanted_rows == sequence.new)
    }

    /// How many tokens each sequence brings, if all bring equally many.
    pub(crate) fn tokens_each(&self) -> Option<usize> {
        let first = self.sequences.first()?.new;
        self.sequences.iter().all(|sequence| sequence.new == first).then_some(first)
    }

    pub(crate) fn sequences(&self) -> impl ExactSizeIterator<Item = Pushed<'_>> {
        let (mut tokens, mut blocks) = (&self.tokens[..], &self.blocks[..]);
        self.sequences.iter().map(move |entry| Pushed {
            // Only a batch that `check` will refuse has too few.
            tokens: tokens.split_off(..entry.new).unwrap_or_default(),
            past: entry.past,
            blocks: blocks.split_off(..entry.blocks).unwrap_or_default(),
            wanted_rows: entry.wanted_rows,
        })
    }

    /// The blocks of all sequences, a shared one counted once for each.
    pub(crate) fn block_sum(&self) -> usize {
        self.blocks.len()
    }

    /// A card checks no index, so everything that becomes one is checked here.
    fn check(&self, vocab_size: usize, max_context: usize) -> Result<()> {
        ensure!(!self.sequences.is_empty(), "the batch is empty");
        // Only a batch that was deserialised can disagree with itself.
        let total = |count: fn(&Entry) -> usize| self.sequences.iter().map(count).fold(0, usize::saturating_add);
        ensure!(
            total(|entry| entry.new) == self.tokens.len() && total(|entry| entry.blocks) == self.blocks.len(),
            "the batch's sequences do not add up to its tokens and blocks; build it with `push`"
        );
        for &token in &self.tokens {
            ensure!((token as usize) < vocab_size, "token id {token} is outside the vocabulary of {vocab_size}");
        }
        for &block in &self.blocks {
            ensure!((block as usize) < i32::MAX as usize / BLOCK_SIZE, "no cache has a block {block}");
        }
        for (index, &Entry { past, new, blocks, wanted_rows }) in self.sequences.iter().enumerate() {
            let total = past.saturating_add(new);
            ensure!(new > 0, "sequence {index} of the batch has no tokens");
            ensure!(wanted_rows <= new, "sequence {index} wants results for {wanted_rows} of its {new} tokens");
            ensure!(
                total <= max_context,
                "sequence {index} has {total} tokens, but the model's context is {max_context}"
            );
            ensure!(
                total <= blocks * BLOCK_SIZE,
                "sequence {index} has {total} tokens, but only {blocks} blocks of {BLOCK_SIZE}"
            );
        }
        Ok(())
    }

    /// The block table is as wide as the longest sequence needs, and at least `table_width`.
    pub(in crate::layers) fn pack(&self, vocab: Share, max_context: usize, table_width: usize) -> Result<StepIndices> {
        self.check(vocab.whole, max_context)?;
        // Each array starts on 64 bytes, as it would in an allocation of its own.
        let stride = self.len().next_multiple_of(16);
        let [positions_at, slots_at, wanted_at, table_at] = [1, 2, 3, 4].map(|array| array * stride);
        let table_width = self.sequences.iter().map(|sequence| sequence.blocks).fold(table_width, usize::max);
        let mut indices = vec![0; table_at + self.sequences.len() * table_width];

        let (mut row, mut wanted_len, mut remaining_blocks) = (0, 0, &self.blocks[..]);
        for (index, sequence) in self.sequences.iter().enumerate() {
            let blocks;
            (blocks, remaining_blocks) = remaining_blocks.split_at(sequence.blocks);
            for (entry, &block) in indices[table_at + index * table_width..].iter_mut().zip(blocks) {
                *entry = block as i32;
            }
            let end = sequence.past + sequence.new;
            for position in sequence.past..end {
                indices[row] = embedding_row(vocab, self.tokens[row]) as i32;
                indices[positions_at + row] = position as i32;
                indices[slots_at + row] =
                    (blocks[position / BLOCK_SIZE] as usize * BLOCK_SIZE + position % BLOCK_SIZE) as i32;
                if position >= end - sequence.wanted_rows {
                    indices[wanted_at + wanted_len] = row as i32;
                    wanted_len += 1;
                }
                row += 1;
            }
        }
        check_distinct(&indices[slots_at..][..self.len()])?;
        Ok(StepIndices {
            indices,
            positions_at,
            slots_at,
            wanted_at,
            wanted_len,
            table_at,
            table_width,
            query_lengths: self.sequences.iter().map(|sequence| sequence.new).collect(),
            kv_lengths: self.sequences.iter().map(|sequence| sequence.past + sequence.new).collect(),
            passes: None,
            blocks_needed: self.blocks.iter().max().map_or(0, |&block| block as usize + 1),
        })
    }
}

/// The row of a rank's embedding table for `token`, which is the row of zeros at its end for another rank's token. The
/// host looks it up, which saves the device a comparison and a mask.
pub(super) fn embedding_row(vocab: Share, token: u32) -> usize {
    (token as usize).wrapping_sub(vocab.start).min(vocab.len)
}

/// Refuses two writes to one cache slot, of which a card keeps either.
fn check_distinct(slots: &[i32]) -> Result<()> {
    let mut slots = slots.to_vec();
    slots.sort_unstable();
    for pair in slots.windows(2) {
        let slot = pair[0] as usize;
        ensure!(
            pair[0] != pair[1],
            "the batch writes two tokens to place {} of block {}; give each sequence blocks of its own to write to",
            slot % BLOCK_SIZE,
            slot / BLOCK_SIZE
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_follow_each_sequences_blocks() {
        let mut batch = Batch::new();
        batch.push(&[9], 5, &[3, 8], 1);
        batch.push(&[4, 5, 6], 126, &[7, 1], 2);
        let packed = batch.pack(Share::all(10), 200, 0).unwrap();
        let array = |at: usize, len: usize| &packed.indices[at..at + len];
        assert_eq!(array(0, 4), [9, 4, 5, 6]);
        assert_eq!(array(packed.positions_at, 4), [5, 126, 127, 128]);
        assert_eq!(array(packed.slots_at, 4), [3 * 128 + 5, 7 * 128 + 126, 7 * 128 + 127, 128]);
        assert_eq!(array(packed.wanted_at, packed.wanted_len), [0, 2, 3]);
        assert_eq!(array(packed.table_at, 4), [3, 0, 7, 1]);
        assert_eq!((packed.query_lengths, packed.kv_lengths, packed.blocks_needed), (vec![1, 3], vec![6, 129], 8));
    }

    #[test]
    fn what_would_be_a_bad_index_is_refused() {
        let refusal = |tokens: &[u32], past, blocks: &[u32]| {
            let mut batch = Batch::new();
            batch.push(tokens, past, blocks, 0);
            batch.pack(Share::all(10), 200, 0).unwrap_err().to_string()
        };
        assert!(refusal(&[10], 0, &[0]).contains("outside the vocabulary"));
        assert!(refusal(&[1], 200, &[0, 1]).contains("context is 200"));
        assert!(refusal(&[1], 128, &[0]).contains("only 1 blocks"));
        assert!(refusal(&[1], 0, &[u32::MAX]).contains("no cache has"));
        assert!(refusal(&[], 0, &[0]).contains("no tokens"));
    }

    #[test]
    fn a_deserialised_batch_is_the_same_or_is_refused() {
        let mut batch = Batch::new();
        batch.push(&[4, 5, 6], 126, &[7, 1], 2);
        let pack = |json: &str| serde_json::from_str::<Batch>(json).unwrap().pack(Share::all(10), 200, 0);
        let json = serde_json::to_string(&batch).unwrap();
        assert_eq!(pack(&json).unwrap().indices, batch.pack(Share::all(10), 200, 0).unwrap().indices);
        for damaged in [json.replace("[4,5,6]", "[4,5]"), json.replace("[7,1]", "[7]")] {
            assert!(pack(&damaged).unwrap_err().to_string().contains("do not add up"));
        }
    }

    #[test]
    fn two_tokens_cannot_share_a_slot() {
        let mut batch = Batch::new();
        (0..300).for_each(|block| batch.push(&[1], 5, &[block], 1));
        batch.push(&[1, 1], 6, &[17], 1);
        batch.pack(Share::all(10), 200, 0).unwrap();
        batch.push(&[1, 1], 132, &[17, 299], 1);
        let refusal = batch.pack(Share::all(10), 200, 0).unwrap_err().to_string();
        assert!(refusal.contains("two tokens to place 5 of block 299"), "{refusal}");
    }
}
