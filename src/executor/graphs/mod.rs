//! Forward passes as graph replays: one launch instead of one per operator.

mod shape;
pub(crate) mod trial;
mod votes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(super) use self::shape::MAX_MIXED_TOKENS;
pub(crate) use self::shape::sequence_bucket;
use self::shape::{Shape, max_prompt_tokens};
use self::votes::{Outcome, only_with_eager};
use super::Order;
use super::pass::{Output, Part, Pass};
use crate::Result;
use crate::acl::{DType, Graph, Lengths, Tensor, ops};
use crate::group::Group;
use crate::layers::{AttentionForm, CacheSize, IndexMirror, Observer, StepIndices};
use crate::model::{BLOCK_SIZE, Batch, KvCache, Model};

/// A sequence with more tokens than this may take another form of attention.
const LONG_PAST: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    part: Part,
    shape: Shape,
    form: AttentionForm,
}

#[derive(Debug)]
struct Captured {
    graph: Graph,
    /// Token ids, positions, slots and the block table, rewritten before each replay. It may be longer than they are.
    indices: Tensor,
    /// Where a draft head's input is copied. It may have more rows than the graph.
    features: Option<Tensor>,
    output: Output,
    is_observed: bool,
    has_run: bool,
}

/// A model's cache, and its passes: run through graphs where a batch allows it and eagerly otherwise.
///
/// A shape is captured when it is first needed, after that pass has run eagerly and so loaded its kernels.
#[derive(Debug)]
pub(super) struct Replayer {
    graphs: BTreeMap<Key, Captured>,
    is_on: bool,
    allows_mixed: bool,
    /// A step in which one sequence brings more tokens is eager.
    max_prompt_tokens: usize,
    captures: u64,
    padded: Batch,
    mirror: IndexMirror,
    /// The graph whose indices `mirror` holds.
    mirrored: Option<Key>,
    cache: KvCache,
    /// One more than the caller was given, for padding rows to write to.
    spare_block: u32,
    pub slots: usize,
}

impl Replayer {
    /// Allocates a cache with `blocks` blocks for the caller's batches. Graphs are used if `wanted` and offered.
    pub fn new(model: &Model, CacheSize { blocks, slots }: CacheSize, wanted: bool) -> Result<Self> {
        let backdrops = [model.backdrop(), Part::Head.backdrop(model)];
        let is_on = wanted && backdrops.iter().all(|backdrop| backdrop.can_capture());
        Ok(Self {
            graphs: BTreeMap::new(),
            is_on,
            allows_mixed: backdrops.iter().all(|backdrop| backdrop.captures_any_division()),
            max_prompt_tokens: max_prompt_tokens(model),
            captures: 0,
            padded: Batch::new(),
            mirror: IndexMirror::default(),
            mirrored: None,
            cache: model.allocate_cache(CacheSize { blocks: blocks + usize::from(is_on), slots }, true)?,
            slots,
            spare_block: blocks as u32,
        })
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn turn_off(&mut self) {
        self.is_on = false;
        self.graphs.clear();
    }

    pub fn turn_off_mixed(&mut self) {
        self.allows_mixed = false;
        self.graphs.retain(|key, _| !key.shape.is_mixed());
    }

    /// Gives up each kind of graph that any rank's device replays wrongly.
    pub fn try_out(&mut self, model: &Model, group: &Group<Order>) -> Result<()> {
        let device = model.stream().device();
        if !group.all(!(self.is_on && trial::is_wrong(device, trial::DECODE)))? {
            self.turn_off();
        }
        if !group.all(!(self.is_on && self.allows_mixed && trial::is_wrong(device, trial::MIXED)))? {
            self.turn_off_mixed();
        }
        Ok(())
    }

    /// The blocks that the caller's batches may use.
    pub fn blocks(&self) -> usize {
        self.spare_block as usize
    }

    /// How many captures have been tried.
    pub fn captures(&self) -> u64 {
        self.captures
    }

    /// The rows of the graph that would serve `batch`.
    pub fn graph_rows(&self, model: &Model, batch: &Batch) -> Option<usize> {
        self.shape(model, batch).map(Shape::tokens)
    }

    /// Whether a graph of `batch`'s shape has been captured.
    pub fn has_graph(&self, model: &Model, part: Part, batch: &Batch) -> bool {
        let shape = self.shape(model, batch);
        self.graphs.keys().any(|key| key.part == part && Some(key.shape) == shape)
    }

    fn shape(&self, model: &Model, batch: &Batch) -> Option<Shape> {
        let is_worth_it = batch.sequences().all(|sequence| sequence.tokens.len() <= self.max_prompt_tokens);
        let shape =
            Shape::of(batch, self.allows_mixed && is_worth_it).filter(|_| self.is_on)?.within(self.blocks() + 1);
        let (sequences, tokens_each) = shape.padding(batch);
        // Older CANN refuses a call whose sequences, padding too, sum to more blocks than the cache has.
        let fits = batch.block_sum() + sequences <= self.blocks() + 1;
        (fits && sequences * tokens_each <= model.config().max_context).then_some(shape)
    }

    /// Captures and replays the decode graph of every batch of up to `sequences`, while the cache is still empty. The
    /// largest goes first, so that the others reuse its memory.
    pub fn capture_ahead(&mut self, model: &Model, sequences: usize, group: &Arc<Group<Order>>) -> Result<()> {
        let part = if model.has_draft_head() { Part::Tapped } else { Part::Target };
        let buckets: BTreeSet<_> = (1..=sequences.min(self.blocks())).map(sequence_bucket).collect();
        for &rows in buckets.range(..=self.blocks() + 1).rev() {
            let form = |past: usize| {
                let kv_lengths = [vec![past + 1], vec![1; rows - 1]].concat();
                model.backdrop().attention_form(&vec![1; rows], &kv_lengths)
            };
            let has_long_form =
                LONG_PAST < model.config().max_context.min(self.blocks() * BLOCK_SIZE) && form(LONG_PAST) != form(0);
            for past in [0].into_iter().chain(has_long_form.then_some(LONG_PAST)) {
                let mut batch = Batch::new();
                batch.push(&[0], past, &[0; LONG_PAST / BLOCK_SIZE + 1], 1);
                batch.mark_padding();
                (1..rows as u32).for_each(|block| batch.push_padding(1, 0, block));
                for _capture_then_replay in 0..2 {
                    if self.shape(model, &batch).is_some() {
                        self.run(model, &Pass::new(part, &batch), None, group)?;
                    }
                }
            }
        }
        Ok(model.stream().release_cached_memory()?)
    }

    /// Queues `pass`. Whatever reads its output must be queued before the next one.
    ///
    /// A graph that is captured with `taps` holds the work that they queue, and its replays do not call them.
    pub fn run(
        &mut self,
        model: &Model,
        pass: &Pass,
        taps: Option<&mut dyn Observer>,
        group: &Arc<Group<Order>>,
    ) -> Result<Output> {
        let Some(shape) = self.shape(model, pass.batch).filter(|_| !pass.is_eager) else {
            return pass.run_eagerly(model, &mut self.cache, taps);
        };
        let packed = self.pack(model, pass, shape, 0)?;
        if !packed.is_replayable(self.slots) {
            return pass.run_eagerly(model, &mut self.cache, taps);
        }
        let form = pass.part.backdrop(model).attention_form(packed.query_lengths(), packed.kv_lengths());
        let key = Key { part: pass.part, shape, form };
        let output = match self.graphs.get(&key) {
            None => self.run_and_capture(model, pass, key, taps, group)?,
            Some(captured) if taps.is_some() && !captured.is_observed => {
                return pass.run_eagerly(model, &mut self.cache, taps);
            }
            Some(_) => match self.replay(model, pass, key, &packed, group)? {
                Some(output) => output,
                None => return pass.run_eagerly(model, &mut self.cache, taps),
            },
        };
        output.wanted_by(pass.batch)
    }

    /// A graph gives results for all its rows, since which of them are wanted differs from step to step.
    fn pack(&mut self, model: &Model, pass: &Pass, shape: Shape, table_width: usize) -> Result<StepIndices> {
        let Pass { part, batch, .. } = *pass;
        let (sequences, tokens_each) = shape.padding(batch);
        let is_whole = sequences == 0 && batch.wants_every_row();
        if !is_whole {
            self.padded.clone_from(batch);
            self.padded.want_every_row();
            // Each padding row gets a slot of its own, since one call may not write a slot twice.
            (0..sequences)
                .for_each(|index| self.padded.push_padding(tokens_each, index * tokens_each, self.spare_block));
        }
        let packed = part.pack(model, if is_whole { batch } else { &self.padded }, table_width)?;
        packed.check_blocks(self.blocks() + 1)?;
        Ok(packed)
    }

    fn table_width(&self, model: &Model) -> usize {
        model.config().max_context.div_ceil(BLOCK_SIZE).min(self.blocks())
    }

    fn run_and_capture(
        &mut self,
        model: &Model,
        pass: &Pass,
        key: Key,
        mut taps: Option<&mut dyn Observer>,
        group: &Arc<Group<Order>>,
    ) -> Result<Output> {
        let packed = &self.pack(model, pass, key.shape, self.table_width(model))?;
        self.mirrored = None;
        let (extremes, spread);
        let (recorded, trials) = match key.shape {
            Shape::Uniform { sequences, tokens_each } => {
                extremes = self.extreme_lengths(model, sequences, tokens_each, key.form);
                (packed, extremes.iter().map(|kv| Lengths { query: None, kv }).collect())
            }
            // Attention's workspace is sized for the number of sequences that it is captured with.
            Shape::Mixed { sequences, .. } => {
                spread = packed.spread_over(sequences);
                (&spread, vec![lengths(key.shape, packed)])
            }
        };
        let indices = self.indices_buffer(model, recorded.indices().len())?;
        indices.narrow(0, 0, recorded.indices().len())?.write(recorded.indices())?;
        let features = pass.features.map(|given| self.features_buffer(given, key.shape.tokens())).transpose()?;
        fill(pass, &indices, features.as_ref())?;

        let is_observed = taps.is_some();
        let mut run = |packed: &StepIndices| {
            let features = features.as_ref().map(|buffer| buffer.narrow(0, 0, key.shape.tokens())).transpose()?;
            let taps = taps.as_mut().map(|taps| &mut **taps as &mut dyn Observer);
            key.part.run(model, &indices, packed.clone(), features.as_ref(), &mut self.cache, taps)
        };
        let result = run(packed)?;
        // A rank whose kernel has faulted skips the step's collectives, and must not go on to capture them.
        if group.ranks() > 1 {
            model.stream().synchronize()?;
        }
        let captured = votes::capture(model.stream(), group, || run(recorded), &trials)?;
        self.captures += 1;
        match captured {
            Some((graph, Output { hidden, features: tapped })) => {
                // Otherwise each graph would keep blocks of its own, which can be eight times the size of its results.
                let output =
                    Output { hidden: hidden.shared_with_graphs(), features: tapped.map(Tensor::shared_with_graphs) };
                self.graphs.insert(key, Captured { graph, indices, features, output, is_observed, has_run: false });
            }
            None => self.give_up(key.shape),
        }
        Ok(result)
    }

    /// The shortest and the longest KV lengths that a replay can be given.
    fn extreme_lengths(&self, model: &Model, sequences: usize, each: usize, form: AttentionForm) -> [Vec<usize>; 2] {
        let most_blocks = self.table_width(model).min(self.blocks() + 2 - sequences);
        let longest = model.config().max_context.min(most_blocks * BLOCK_SIZE);
        [form.least_keys.max(each), longest].map(|first| [vec![first], vec![each; sequences - 1]].concat())
    }

    /// Room for at least `len` indices. Graphs share it where they can, since a long context's block tables take megabytes.
    fn indices_buffer(&self, model: &Model, len: usize) -> Result<Tensor> {
        match self.graphs.values().find(|captured| captured.indices.len() >= len) {
            Some(captured) => Ok(captured.indices.clone()),
            None => Ok(Tensor::empty(model.stream(), &[len.next_power_of_two()], DType::I32)?),
        }
    }

    /// At least `rows` rows like those of `given`. Graphs share them where they can.
    fn features_buffer(&self, given: &Tensor, rows: usize) -> Result<Tensor> {
        let mut existing = self.graphs.values().filter_map(|captured| captured.features.as_ref());
        if let Some(buffer) = existing.find(|buffer| buffer.shape()[0] >= rows) {
            return Ok(buffer.clone());
        }
        let buffer = Tensor::empty(given.stream(), &[rows.next_power_of_two(), given.shape()[1]], given.dtype())?;
        // Padding rows read it too.
        buffer.zero()?;
        Ok(buffer)
    }

    /// `None` if the pass must be run eagerly after all.
    fn replay(
        &mut self,
        model: &Model,
        pass: &Pass,
        key: Key,
        packed: &StepIndices,
        group: &Group<Order>,
    ) -> Result<Option<Output>> {
        let table_width = self.table_width(model);
        let Some(captured) = self.graphs.get_mut(&key) else { return Ok(None) };
        if self.mirrored.take() != Some(key) {
            self.mirror.forget();
        }
        for range in self.mirror.update(packed, table_width) {
            captured.indices.narrow(0, range.start, range.len())?.write(&self.mirror.entries()[range])?;
        }
        self.mirrored = Some(key);
        fill(pass, &captured.indices, captured.features.as_ref())?;
        let (lengths, is_first) = (lengths(key.shape, packed), !std::mem::replace(&mut captured.has_run, true));
        let output = captured.output.clone();
        let (output, refusal) = match votes::replay(&captured.graph, lengths, is_first, group)? {
            Outcome::Launched => return Ok(Some(output)),
            Outcome::Refused(refusal) => (None, refusal),
            // A recurrent state has moved on, and cannot take the step again.
            Outcome::Spoilt(error) if model.config().linear.is_some() => {
                self.give_up(key.shape);
                return Err(error.into());
            }
            Outcome::Spoilt(error) => (None, Some(error)),
            Outcome::LaunchedBySome(refusal) => {
                if refusal.is_some() {
                    // That frees their queues.
                    self.graphs.retain(|&other, _| other == key);
                    let retried = self.graphs[&key].graph.prepare(lengths).and_then(|prepared| prepared.launch());
                    retried.map_err(|error| only_with_eager(&error.into()))?;
                }
                self.turn_off();
                (Some(output), refusal)
            }
        };
        if let Some(error) = refusal {
            // A fault of the device is no reason to try another way.
            model.stream().synchronize()?;
            tracing::warn!("replaying a step failed, so its like run eagerly from now on: {error}");
        }
        self.give_up(key.shape);
        Ok(output)
    }

    /// A device that cannot update a mixed step's graph may well replay the others.
    fn give_up(&mut self, shape: Shape) {
        if shape.is_mixed() { self.turn_off_mixed() } else { self.turn_off() }
    }
}

fn lengths(shape: Shape, packed: &StepIndices) -> Lengths<'_> {
    Lengths { query: shape.is_mixed().then(|| packed.query_lengths()), kv: packed.kv_lengths() }
}

/// Puts what `pass` has on the device where a graph reads it.
fn fill(pass: &Pass, indices: &Tensor, features: Option<&Tensor>) -> Result<()> {
    if let Some((buffer, given)) = features.zip(pass.features) {
        ops::copy_into(&buffer.narrow(0, 0, given.shape()[0])?, given)?;
    }
    pass.feed_into(indices)
}
