//! Decode steps as graph replays: one launch instead of one per operator.

use std::collections::BTreeMap;

use crate::Result;
use crate::acl::{Graph, Tensor};
use crate::layers::Observer;
use crate::model::{BLOCK_SIZE, Batch, KvCache, Model};

/// The batch size whose graph serves `sequences`. A padding row costs as much as a real one, most of all in experts
/// that only it needs, so the steps stay small: 28 graphs up to 256 sequences, and under a quarter wasted.
fn bucket(sequences: usize) -> usize {
    sequences.next_multiple_of(match sequences {
        0..=8 => 1,
        9..=16 => 2,
        17..=32 => 4,
        33..=64 => 8,
        65..=128 => 16,
        _ => 32,
    })
}

#[derive(Debug)]
struct Captured {
    graph: Graph,
    /// Token ids, positions, slots and the block table, rewritten before each replay.
    inputs: Tensor,
    hidden: Tensor,
}

/// A model's cache, and its steps: run through graphs where a step allows it and eagerly otherwise.
///
/// A bucket is captured when it is first needed, after that step has run eagerly and so loaded its kernels.
#[derive(Debug)]
pub(super) struct Replayer {
    /// `None` when graphs are off.
    graphs: Option<BTreeMap<usize, Captured>>,
    padded: Batch,
    cache: KvCache,
    /// One more than the caller was given, for padding rows to write to.
    spare_block: u32,
    has_tried_capture: bool,
}

impl Replayer {
    /// Allocates a cache with `blocks` blocks for the caller's batches. Graphs are used if `wanted` and offered.
    pub fn new(model: &Model, blocks: usize, wanted: bool) -> Result<Self> {
        let graphs = (wanted && model.backdrop().can_capture()).then(BTreeMap::new);
        let cache = model.new_cache(blocks + usize::from(graphs.is_some()))?;
        Ok(Self { graphs, padded: Batch::new(), cache, spare_block: blocks as u32, has_tried_capture: false })
    }

    pub fn is_on(&self) -> bool {
        self.graphs.is_some()
    }

    pub fn turn_off(&mut self) {
        self.graphs = None;
    }

    /// Whether a capture was tried since the last call.
    pub fn take_capture_attempt(&mut self) -> bool {
        std::mem::take(&mut self.has_tried_capture)
    }

    /// The blocks that the caller's batches may use.
    pub fn blocks(&self) -> usize {
        self.spare_block as usize
    }

    /// As [`Model::forward`]. The result must be used before the next call.
    pub fn forward(&mut self, model: &Model, batch: &Batch, taps: Option<&mut dyn Observer>) -> Result<Tensor> {
        if let Some(taps) = taps {
            return model.forward_observed(batch, &mut self.cache, taps);
        }
        let (sequences, rows) = (batch.len(), bucket(batch.len()));
        let padding = rows - sequences;
        // Older CANN refuses a call whose sequences, padding too, sum to more blocks than the cache has.
        let fits =
            batch.block_sum() + padding <= self.spare_block as usize + 1 && padding <= model.config().max_context;
        let Some(graphs) = self.graphs.as_mut().filter(|_| fits && batch.is_pure_decode()) else {
            return model.forward(batch, &mut self.cache);
        };

        if padding > 0 {
            self.padded.clone_from(batch);
            // Each padding row gets a slot of its own, since one call may not write a slot twice.
            (0..padding).for_each(|row| self.padded.push(&[0], row, &[self.spare_block], 1));
        }
        let table_width = model.config().max_context.div_ceil(BLOCK_SIZE).min(self.spare_block as usize);
        let packed = model.backdrop().pack(if padding > 0 { &self.padded } else { batch }, table_width)?;
        packed.check_blocks(self.spare_block as usize + 1)?;

        if let Some(Captured { graph, inputs, hidden }) = graphs.get(&rows) {
            inputs.write(packed.indices())?;
            graph.replay(packed.kv_lengths())?;
            return Ok(hidden.narrow(0, 0, sequences)?);
        }

        let inputs = Tensor::from_slice(model.stream(), packed.indices(), &[packed.indices().len()])?;
        let mut run = || model.run(&model.backdrop().step_on(&inputs, packed.clone())?, &mut self.cache);
        let result = run()?.narrow(0, 0, sequences)?;
        self.has_tried_capture = true;
        match Graph::capture(model.stream(), run) {
            Ok((graph, hidden)) => drop(graphs.insert(rows, Captured { graph, inputs, hidden })),
            Err(error) => {
                tracing::warn!("capturing the decode step failed, so steps run eagerly from now on: {error}");
                self.graphs = None;
            }
        }
        Ok(result)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_few_and_waste_little() {
        let buckets: std::collections::BTreeSet<_> = (1..=256).map(bucket).collect();
        assert!(buckets.len() <= 28, "{buckets:?}");
        for sequences in 1..=4096 {
            let padding = bucket(sequences) - sequences;
            assert!(padding < BLOCK_SIZE && 4 * padding < sequences, "{sequences}");
        }
    }
}
