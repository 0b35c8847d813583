//! The few sizes that steps are padded to, so that few graphs serve them all.

use crate::model::{BLOCK_SIZE, Batch, Model};

/// A longer step hides its launches behind its own work, and a graph of it would hold much memory for good.
pub(in crate::executor) const MAX_MIXED_TOKENS: usize = 2048;
/// A graph for mixed steps has room for a multiple of this many sequences: a default batch, and the padding.
const MIXED_SEQUENCES: usize = 320;
/// Past this, latent attention takes a way whose calls depend on the lengths.
const MAX_TOKENS_EACH: usize = 16;
/// The multiplications in a product that takes a CPU about as long as a layer's launches.
const SMALL_PRODUCT: usize = 1 << 25;
/// Up to here each expert has so few rows that a CPU waits for its weights.
const MEMORY_BOUND_TOKENS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Shape {
    /// Decoding, or equally long drafts. Only the KV lengths change between replays.
    Uniform { sequences: usize, tokens_each: usize },
    /// Tokens that divide in any way among up to so many sequences.
    Mixed { tokens: usize, sequences: usize },
}

impl Shape {
    /// `None` for a batch that no graph serves.
    pub fn of(batch: &Batch, allows_mixed: bool) -> Option<Self> {
        let (sequences, tokens_each) = (batch.sequences().len(), batch.tokens_each());
        if allows_mixed && tokens_each != Some(1) && batch.len() <= MAX_MIXED_TOKENS {
            let tokens = token_bucket(batch.len());
            // Some sequence has two tokens.
            let sequences = (sequences + 1).next_multiple_of(MIXED_SEQUENCES).min(tokens.saturating_sub(1));
            return Some(Self::Mixed { tokens, sequences });
        }
        let tokens_each =
            tokens_each.filter(|&each| each == 1 || each <= MAX_TOKENS_EACH && batch.wants_every_row())?;
        let shape = Self::Uniform { sequences: sequence_bucket(sequences), tokens_each };
        (shape.tokens() - batch.len() <= BLOCK_SIZE).then_some(shape)
    }

    /// With room for no more sequences than a cache has `blocks`. Attention's docs ask that of the captured call too.
    pub fn within(self, blocks: usize) -> Self {
        match self {
            Self::Mixed { tokens, sequences } => Self::Mixed { tokens, sequences: sequences.min(blocks) },
            Self::Uniform { .. } => self,
        }
    }

    pub fn tokens(self) -> usize {
        match self {
            Self::Uniform { sequences, tokens_each } => sequences * tokens_each,
            Self::Mixed { tokens, .. } => tokens,
        }
    }

    pub fn is_mixed(self) -> bool {
        matches!(self, Self::Mixed { .. })
    }

    /// The sequences that fill `batch` up: how many, and the tokens of each. Together they fit one block.
    pub fn padding(self, batch: &Batch) -> (usize, usize) {
        let rows = self.tokens() - batch.len();
        match self {
            Self::Uniform { tokens_each, .. } => (rows / tokens_each.max(1), tokens_each),
            Self::Mixed { .. } => (rows.min(1), rows),
        }
    }
}

/// The longest piece of a prompt that is worth a graph, which computes padding, and the last layer for every row.
///
/// Where launches are cheap, that is one whose time goes to reading the weights, or a small model's.
pub(super) fn max_prompt_tokens(model: &Model) -> usize {
    match model.stream().device().has_costly_launches() {
        true => MAX_MIXED_TOKENS,
        false => (SMALL_PRODUCT / model.config().hidden_size.pow(2)).max(MEMORY_BOUND_TOKENS),
    }
}

/// A padding row costs as much as a real one, most of all in experts that only it needs, so the steps stay small: 28
/// graphs up to 256 sequences, and under a quarter wasted.
pub(crate) fn sequence_bucket(sequences: usize) -> usize {
    sequences.next_multiple_of((sequences.next_power_of_two() / 8).clamp(1, 32))
}

/// Mixed steps come in every size, so theirs are coarser: 32 graphs in all, and under a third wasted.
fn token_bucket(tokens: usize) -> usize {
    if tokens <= 8 { tokens } else { tokens.next_multiple_of((tokens.next_power_of_two() / 4).min(BLOCK_SIZE)) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn buckets_are_few_and_waste_little() {
        assert_eq!(BTreeSet::from_iter((1..=256).map(sequence_bucket)).len(), 28);
        assert_eq!(BTreeSet::from_iter((1..=MAX_MIXED_TOKENS).map(token_bucket)).len(), 32);
        for rows in 1..=4096 {
            let [uniform, mixed] = [sequence_bucket(rows) - rows, token_bucket(rows) - rows];
            assert!(uniform < BLOCK_SIZE && 4 * uniform < rows && mixed < BLOCK_SIZE && 2 * mixed < rows, "{rows}");
        }
    }

    #[test]
    fn a_model_without_mixed_graphs_still_replays_equal_drafts() {
        let shapes = |pieces: &[(usize, usize)]| {
            let mut batch = Batch::new();
            pieces.iter().for_each(|&(tokens, wanted)| batch.push(&vec![0; tokens], 0, &[], wanted));
            [false, true].map(|allows_mixed| Shape::of(&batch, allows_mixed))
        };
        let uniform = |sequences, tokens_each| Some(Shape::Uniform { sequences, tokens_each });
        let mixed = |tokens, sequences| Some(Shape::Mixed { tokens, sequences });
        assert_eq!(shapes(&[(1, 1); 9]), [uniform(10, 1); 2]);
        assert_eq!(shapes(&[(4, 4); 9]), [uniform(10, 4), mixed(48, 47)]);
        assert_eq!(shapes(&[(4, 1)]), [None, mixed(4, 3)]);
        assert_eq!(shapes(&[(1, 1), (600, 0)]), [None, mixed(640, 320)]);
        assert_eq!(shapes(&[(MAX_MIXED_TOKENS + 1, 1)]), [None; 2]);
        assert_eq!(mixed(640, 320).map(|shape| shape.within(100)), mixed(640, 100));
    }
}
