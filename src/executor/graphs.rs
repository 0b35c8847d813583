//! Decode steps as graph replays: one launch instead of one per operator.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use super::Order;
use crate::acl::{self, Graph, Stream, Tensor};
use crate::group::Group;
use crate::layers::{AttentionForm, CacheSize, Observer};
use crate::model::{BLOCK_SIZE, Batch, KvCache, Model};
use crate::{Error, Result};

/// How long a rank whose captured collective has failed waits to hear that the others' did too.
const PATIENCE_WITH_HCCL: Duration = Duration::from_secs(5);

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

/// A graph's rows, and the form of their attention.
type Key = (usize, AttentionForm);

#[derive(Debug)]
struct Captured {
    graph: Graph,
    /// Token ids, positions, slots and the block table, rewritten before each replay.
    inputs: Tensor,
    hidden: Tensor,
    is_observed: bool,
    has_run: bool,
}

/// A model's cache, and its steps: run through graphs where a step allows it and eagerly otherwise.
///
/// A bucket is captured when it is first needed, after that step has run eagerly and so loaded its kernels. A replay is
/// padded and has links of its own, so all ranks use graphs or none does.
#[derive(Debug)]
pub(super) struct Replayer {
    /// `None` when graphs are off.
    graphs: Option<BTreeMap<Key, Captured>>,
    padded: Batch,
    cache: KvCache,
    /// One more than the caller was given, for padding rows to write to.
    spare_block: u32,
    pub slots: usize,
}

impl Replayer {
    /// Allocates a cache with `blocks` blocks for the caller's batches. Graphs are used if `wanted` and offered.
    pub fn new(model: &Model, CacheSize { blocks, slots }: CacheSize, wanted: bool) -> Result<Self> {
        let graphs = (wanted && model.backdrop().can_capture()).then(BTreeMap::new);
        let cache = model.allocate_cache(CacheSize { blocks: blocks + usize::from(graphs.is_some()), slots }, true)?;
        Ok(Self { graphs, padded: Batch::new(), cache, spare_block: blocks as u32, slots })
    }

    pub fn is_on(&self) -> bool {
        self.graphs.is_some()
    }

    pub fn turn_off(&mut self) {
        self.graphs = None;
    }

    /// The blocks that the caller's batches may use.
    pub fn blocks(&self) -> usize {
        self.spare_block as usize
    }

    /// Captures and replays the graph of every batch of up to `sequences`, while the cache is still empty. The largest
    /// goes first, so that the others reuse its memory.
    pub fn capture_ahead(&mut self, model: &Model, sequences: usize, group: &Arc<Group<Order>>) -> Result<()> {
        let buckets: BTreeSet<_> = (1..=sequences.min(self.blocks())).map(bucket).collect();
        for &rows in buckets.range(..=self.blocks() + 1).rev() {
            let mut batch = Batch::new();
            (0..rows as u32).for_each(|block| {
                batch.push(&[0], 0, &[block], 1);
                batch.mark_padding();
            });
            for _capture_then_replay in 0..2 {
                if self.is_on() {
                    self.forward(model, &batch, None, group)?;
                }
            }
        }
        Ok(model.stream().release_cached_memory()?)
    }

    /// As [`Model::forward`]. The result must be used before the next call.
    ///
    /// A graph that is captured with `taps` holds the work that they queue, and its replays do not call them.
    pub fn forward(
        &mut self,
        model: &Model,
        batch: &Batch,
        mut taps: Option<&mut dyn Observer>,
        group: &Arc<Group<Order>>,
    ) -> Result<Tensor> {
        let (sequences, rows) = (batch.len(), bucket(batch.len()));
        let padding = rows - sequences;
        // Older CANN refuses a call whose sequences, padding too, sum to more blocks than the cache has.
        let fits = batch.block_sum() + padding <= self.blocks() + 1 && padding <= model.config().max_context;
        if !(self.is_on() && fits && batch.is_pure_decode()) {
            return self.eagerly(model, batch, taps);
        }

        if padding > 0 {
            self.padded.clone_from(batch);
            // Each padding row gets a slot of its own, since one call may not write a slot twice.
            (0..padding).for_each(|row| {
                self.padded.push(&[0], row, &[self.spare_block], 1);
                self.padded.mark_padding();
            });
        }
        let max_context = model.config().max_context;
        let table_width = max_context.div_ceil(BLOCK_SIZE).min(self.blocks());
        let packed = model.backdrop().pack(if padding > 0 { &self.padded } else { batch }, table_width)?;
        packed.check_blocks(self.blocks() + 1)?;
        if !packed.is_replayable(self.slots) {
            return self.eagerly(model, batch, taps);
        }
        let key = (rows, model.backdrop().attention_form(&vec![1; rows], packed.kv_lengths()));
        let is_captured = self.graphs.as_ref().and_then(|graphs| graphs.get(&key)).map(|graph| graph.is_observed);
        if taps.is_some() && is_captured == Some(false) {
            return self.eagerly(model, batch, taps);
        }

        if let Some(graphs) = self.graphs.as_mut().filter(|_| is_captured.is_some()) {
            graphs[&key].inputs.write(packed.indices())?;
            if replay(graphs, key, packed.kv_lengths(), group)? {
                return Ok(graphs[&key].hidden.narrow(0, 0, sequences)?);
            }
            self.turn_off();
            return self.eagerly(model, batch, taps);
        }

        // The extremes of what a replay can be given.
        let (mut shortest, mut longest) = (vec![1; rows], vec![1; rows]);
        shortest[0] = key.1.least_keys;
        longest[0] = max_context.min(table_width.min(self.blocks() + 2 - rows) * BLOCK_SIZE);
        let is_observed = taps.is_some();
        let inputs = Tensor::from_slice(model.stream(), packed.indices(), &[packed.indices().len()])?;
        let mut run = || {
            let step = model.backdrop().step_on(&inputs, packed.clone())?;
            match &mut taps {
                Some(taps) => model.run(&step.observed_by(&mut **taps), &mut self.cache),
                None => model.run(&step, &mut self.cache),
            }
        };
        let result = run()?.narrow(0, 0, sequences)?;
        // A rank whose kernel has faulted skips the step's collectives, and must not go on to capture them.
        if group.ranks() > 1 {
            model.stream().synchronize()?;
        }
        match (capture(model.stream(), group, run, [&shortest, &longest])?, &mut self.graphs) {
            (Some((graph, hidden)), Some(graphs)) => {
                graphs.insert(key, Captured { graph, inputs, hidden, is_observed, has_run: false });
            }
            _ => self.turn_off(),
        }
        Ok(result)
    }

    fn eagerly(&mut self, model: &Model, batch: &Batch, taps: Option<&mut dyn Observer>) -> Result<Tensor> {
        match taps {
            Some(taps) => model.forward_observed(batch, &mut self.cache, taps),
            None => model.forward(batch, &mut self.cache),
        }
    }
}

/// The graph of `run`, if every rank can capture it and update it to each of `lengths`.
///
/// The ranks vote before each collective and at the end. One that has failed votes no, once, and that ends the voting.
fn capture(
    stream: &Stream,
    group: &Arc<Group<Order>>,
    run: impl FnOnce() -> Result<Tensor>,
    lengths: [&[usize]; 2],
) -> Result<Option<(Graph, Tensor)>> {
    let (voters, is_on) = (group.clone(), Arc::new(AtomicBool::new(true)));
    let vote = move |yes: bool| {
        is_on.store(is_on.load(Relaxed) && voters.all(yes).unwrap_or(false), Relaxed);
        is_on.load(Relaxed)
    };
    let vote_for_collective = vote.clone();
    let captured = Graph::capture(stream, || {
        Graph::check_ranks_with(stream, move || vote_for_collective(true));
        run()
    });
    let captured = captured.and_then(|(graph, hidden)| {
        lengths.iter().try_for_each(|lengths| graph.check_lengths(lengths))?;
        Ok((graph, hidden))
    });
    let error = match captured {
        Ok(captured) => return group.check().map(|()| vote(true).then_some(captured)),
        Err(error) => error,
    };
    thread::scope(|scope| {
        let (_voted, wait) = mpsc::channel::<()>();
        // Ranks whose own call did not fail are inside HCCL, waiting for this one, and cannot vote.
        if matches!(&error, Error::Device(acl::Error::Runtime { function, .. }) if function.starts_with("Hccl")) {
            let fatal = only_with_eager(&error);
            scope.spawn(move || {
                if wait.recv_timeout(PATIENCE_WITH_HCCL) == Err(mpsc::RecvTimeoutError::Timeout) {
                    group.fail(fatal);
                }
            });
        }
        vote(false);
    });
    group.check()?;
    tracing::warn!("capturing the decode step failed, so steps run eagerly from now on: {error}");
    Ok(None)
}

/// Replays the graph for `key`, and says whether that stands. If not, every rank must run the step again, eagerly.
fn replay(graphs: &mut BTreeMap<Key, Captured>, key: Key, kv_lengths: &[usize], group: &Group<Order>) -> Result<bool> {
    let is_first = graphs.get_mut(&key).is_some_and(|captured| !std::mem::replace(&mut captured.has_run, true));
    let refusal = match graphs[&key].graph.replay(kv_lengths) {
        Ok(()) => None,
        // With several ranks, only a first replay is voted on. That is when a graph takes its hardware queues.
        Err(error @ acl::Error::Runtime { function: "aclmdlRIExecuteAsync", .. }) if is_first => Some(error),
        Err(error) if group.ranks() == 1 => Some(error),
        Err(error) => return Err(error.into()),
    };
    if refusal.is_none() && !is_first || group.all(refusal.is_none())? {
        return Ok(true);
    }
    let all_were_refused = group.all(refusal.is_some())?;
    if let Some(error) = refusal {
        if !all_were_refused {
            // The others are in the graph's collectives, which only its replay here can answer.
            graphs.retain(|&other, _| other == key);
            graphs[&key].graph.replay(kv_lengths).map_err(|error| only_with_eager(&error.into()))?;
        }
        // A fault of the device is no reason to try another way.
        graphs[&key].inputs.stream().synchronize()?;
        tracing::warn!("replaying the decode step failed, so steps run eagerly from now on: {error}");
    }
    Ok(false)
}

fn only_with_eager(error: &Error) -> Error {
    Error::Unsupported(format!("a graph failed on this rank alone, so run with --eager: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_few_and_waste_little() {
        let buckets: BTreeSet<_> = (1..=256).map(bucket).collect();
        assert!(buckets.len() <= 28, "{buckets:?}");
        for sequences in 1..=4096 {
            let padding = bucket(sequences) - sequences;
            assert!(padding < BLOCK_SIZE && 4 * padding < sequences, "{sequences}");
        }
    }
}
