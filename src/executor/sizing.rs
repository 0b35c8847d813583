//! How large the cache is, and what is kept free beside it.

use serde::{Deserialize, Serialize};

use super::Chooser;
use super::graphs::MAX_MIXED_TOKENS;
use super::readback::{scored_rows, scoring_bytes};
use crate::acl::MemoryInfo;
use crate::layers::{CacheSize, MAX_STATE_DRAFT};
use crate::model::{BLOCK_SIZE, Model, StepSizes};
use crate::{Error, Result};

/// The most blocks whose slots an i32 can number, and far more than any other count needs.
pub(crate) const MAX_COUNT: usize = i32::MAX as usize / BLOCK_SIZE;
/// A request leaves up to three snapshots of its recurrent state: two near its prompt's end and one after its reply.
const SNAPSHOTS_EACH: usize = 3;
/// So that an engine for one request at a time still remembers a few conversations.
const FEWEST_SNAPSHOTS: usize = 16;

/// The settings that the size of the cache follows from, named as the engine's builder names them.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Sizing {
    pub kv_blocks: Option<usize>,
    pub memory_utilization: f64,
    pub total_memory_utilization: Option<f64>,
    pub max_batch: usize,
    pub max_step_tokens: usize,
    /// Whether [`fitted`](Self::fitted) may raise that.
    pub steps_can_grow: bool,
    /// Whether there is room for the graphs of mixed steps, which [`fitted`](Self::fitted) may deny.
    pub has_mixed_graphs: bool,
    pub speculate: usize,
    /// Whether nobody asked for the draft head, which then gives way to the cache.
    pub head_is_optional: bool,
    pub prefix_cache: bool,
}

impl Default for Sizing {
    fn default() -> Self {
        Self {
            kv_blocks: None,
            memory_utilization: 0.9,
            total_memory_utilization: None,
            max_batch: 256,
            max_step_tokens: 2048,
            steps_can_grow: true,
            has_mixed_graphs: true,
            speculate: 0,
            head_is_optional: false,
            prefix_cache: true,
        }
    }
}

impl Sizing {
    /// Among others, it refuses steps that a card's attention operator would refuse only once the engine is that busy.
    pub fn check(&self) -> Result<()> {
        for (name, count, range, expected) in [
            ("kv_blocks", self.kv_blocks.unwrap_or(1), 1..=MAX_COUNT, "from 1 to 16777215"),
            ("max_batch", self.max_batch, 1..=4096, "from 1 to 4096"),
            ("max_step_tokens", self.max_step_tokens, 1..=1 << 20, "from 1 to 1048576"),
            ("speculate", self.speculate, 0..=64, "from 0 (off) to 64"),
        ] {
            if !range.contains(&count) {
                return Err(Error::BadSetting { name, value: count.to_string(), expected });
            }
        }
        for (name, share) in [
            ("memory_utilization", self.memory_utilization),
            ("total_memory_utilization", self.total_memory_utilization.unwrap_or(1.0)),
        ] {
            if !(share > 0.0 && share <= 1.0) {
                return Err(Error::BadSetting { name, value: share.to_string(), expected: "above 0 and at most 1" });
            }
        }
        Ok(())
    }

    /// Restates a share of the whole memory as one of what is `free` once the weights are loaded.
    pub fn after_weights(mut self, before: MemoryInfo, free: usize) -> Self {
        if let Some(share) = self.total_memory_utilization {
            let left = share * before.total as f64 - before.free.saturating_sub(free) as f64;
            self.memory_utilization = (left / free.max(1) as f64).clamp(0.0, 1.0);
        }
        self
    }

    pub fn with_step_tokens(self, max_step_tokens: usize) -> Self {
        Self { max_step_tokens, steps_can_grow: false, ..self }
    }

    /// Settles the size of a step, given the bytes that are `free` once `model` is loaded. Long prompts run faster in
    /// large steps, which may cost a tenth of the cache, or nothing of one whose size was asked for.
    ///
    /// A device so full that graphs of mixed steps would cost more than that does without them.
    pub fn fitted(self, model: &Model, free: usize) -> Self {
        let lean = Self { has_mixed_graphs: false, ..self };
        let [with, without] = [self, lean].map(|sizing| sizing.budget(model, free).blocks().unwrap_or(0));
        let most_of = |count: usize| count - count / 10;
        if with == 0 || with < most_of(without) {
            return lean;
        }
        let small = self.budget(model, free);
        let fits = |larger: &Self| {
            let budget = larger.budget(model, free);
            budget.share() >= self.kv_blocks.unwrap_or(most_of(with)) && budget.slots >= most_of(small.slots)
        };
        let larger = [8192, 4096].into_iter().filter(|&tokens| self.steps_can_grow && tokens > self.max_step_tokens);
        larger.map(|tokens| self.with_step_tokens(tokens)).find(fits).unwrap_or(self)
    }

    /// The size of the cache on the device that `model` was just loaded on.
    pub(super) fn cache_size(&self, model: &Model) -> Result<CacheSize> {
        let budget = self.budget(model, model.stream().device().memory()?.free);
        Ok(CacheSize { blocks: budget.blocks()?, slots: budget.slots })
    }

    /// How `free` bytes are divided, once the largest step's activations are kept out of the cache. The engine and
    /// `plan` both go by this.
    pub fn budget(&self, model: &Model, free: usize) -> CacheBudget<impl Fn(usize) -> usize> {
        let (context, sequences) = (model.config().max_context, self.max_batch.min(self.max_step_tokens));
        let tokens = self.max_step_tokens.min(self.max_batch * context);
        let vocab_size = model.config().vocab_size;
        // A step's sampled rows are done with before its scored ones begin.
        let [sampled, scored] =
            [self.max_batch * (1 + self.speculate), scored_rows(vocab_size)].map(|it| it.min(tokens));
        let readback_bytes = Chooser::working_bytes(vocab_size, sampled).max(scoring_bytes(model, scored));
        let mixed =
            if self.has_mixed_graphs && model.backdrop().captures_any_division() { MAX_MIXED_TOKENS } else { 0 };
        let graph_rows = (sequences * (1 + self.speculate)).max(mixed).min(tokens);
        let sizes = StepSizes { tokens, logit_rows: sampled.max(scored), readback_bytes, sequences, graph_rows };
        let budget = CacheBudget {
            free,
            slots: 0,
            state_bytes: 0,
            activations: model.activation_bytes(sizes).saturating_add(Chooser::resident_bytes(vocab_size)),
            // Graphs have a block of their own, for padding rows.
            cache_bytes: |blocks: usize| model.cache_bytes(blocks + 1),
            utilization: self.memory_utilization,
            asked: self.kv_blocks,
            usable: (sequences * context.div_ceil(BLOCK_SIZE)).min(MAX_COUNT),
        };
        match model.config().linear {
            Some(_) => budget.with_slots(self.useful_slots(sequences), |slots| model.state_bytes(slots)),
            None => budget,
        }
    }

    /// The recurrent states of so many running `sequences`, of their drafts, and of the snapshots that they leave.
    fn useful_slots(&self, sequences: usize) -> usize {
        let running = sequences.min(self.kv_blocks.unwrap_or(usize::MAX));
        let snapshots = if self.prefix_cache { FEWEST_SNAPSHOTS.max(SNAPSHOTS_EACH * running) } else { 0 };
        running * (1 + self.speculate.min(MAX_STATE_DRAFT)) + snapshots
    }
}

/// Device memory after the weights are loaded, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct CacheBudget<F> {
    free: usize,
    pub activations: usize,
    /// The recurrent states, if the model has any, and what they take.
    pub slots: usize,
    pub state_bytes: usize,
    /// What a cache of so many blocks takes.
    cache_bytes: F,
    /// The share of `free` that activations and a cache of no given size take together.
    utilization: f64,
    asked: Option<usize>,
    /// The most blocks that running requests can fill.
    usable: usize,
}

impl<F: Fn(usize) -> usize> CacheBudget<F> {
    /// What blocks and slots share.
    fn room(&self) -> usize {
        ((self.free as f64 * self.utilization) as usize).saturating_sub(self.activations)
    }

    /// Sets aside up to `useful` slots. The blocks keep what was asked for, or else half of the room if they can use it.
    fn with_slots(self, useful: usize, state_bytes: impl Fn(usize) -> usize) -> Self {
        let for_blocks = match self.asked {
            Some(blocks) => (self.cache_bytes)(blocks),
            None => (self.cache_bytes)(self.usable).min(self.room() / 2),
        };
        let slots = most_within(self.room().saturating_sub(for_blocks), &state_bytes).clamp(1, useful);
        Self { slots, state_bytes: state_bytes(slots), ..self }
    }

    /// The blocks that the cache's share of the memory holds.
    pub fn share(&self) -> usize {
        most_within(self.room().saturating_sub(self.state_bytes), &self.cache_bytes)
    }

    /// The blocks that were asked for, or else a share of the memory, but no more than could ever be used.
    pub fn blocks(&self) -> Result<usize> {
        let blocks = self.asked.unwrap_or_else(|| self.share().clamp(1, self.usable));
        let bytes = (self.cache_bytes)(blocks).saturating_add(self.state_bytes);
        if bytes.saturating_add(self.activations) > self.free {
            let [bytes, activations, free] = [bytes, self.activations, self.free].map(|bytes| bytes as u64);
            return Err(Error::NoRoomForCache { blocks, bytes, activations, free });
        }
        Ok(blocks)
    }
}

/// The largest count whose `bytes` are within `room`. Pages make the size a staircase, so it is found bit by bit.
fn most_within(room: usize, bytes: impl Fn(usize) -> usize) -> usize {
    let bits = (0..=MAX_COUNT.ilog2()).rev().map(|bit| 1 << bit);
    bits.fold(0, |count, bit| if bytes(count + bit) <= room { count + bit } else { count })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn budget() -> CacheBudget<fn(usize) -> usize> {
        let cache_bytes = |blocks: usize| 10 * blocks;
        CacheBudget {
            free: 1100,
            activations: 100,
            slots: 0,
            state_bytes: 0,
            cache_bytes,
            utilization: 0.5,
            asked: None,
            usable: 7,
        }
    }

    #[test]
    fn recurrent_states_take_half_of_the_room_and_whatever_blocks_cannot_use() {
        let divided = |budget: CacheBudget<_>, useful| {
            let budget = budget.with_slots(useful, |slots| 25 * slots);
            (budget.slots, budget.blocks().unwrap())
        };
        assert_eq!(divided(CacheBudget { usable: 1000, ..budget() }, 1000), (9, 22));
        assert_eq!(divided(CacheBudget { usable: 1000, ..budget() }, 2), (2, 40));
        assert_eq!(divided(budget(), 1000), (15, 7));
        assert_eq!(divided(CacheBudget { asked: Some(90), ..budget() }, 1000), (1, 90));
        let no_room = CacheBudget { asked: Some(98), ..budget() }.with_slots(9, |slots| 25 * slots).blocks();
        assert!(matches!(no_room, Err(Error::NoRoomForCache { bytes: 1005, .. })));
    }

    #[test]
    fn the_cache_takes_its_share_of_what_is_left_and_no_more_than_can_be_used() {
        let budget = budget();
        assert_eq!(CacheBudget { usable: 1000, ..budget }.blocks().unwrap(), 45);
        assert_eq!(budget.blocks().unwrap(), 7);
        assert_eq!(CacheBudget { asked: Some(100), ..budget }.blocks().unwrap(), 100);
        let too_many = CacheBudget { asked: Some(101), ..budget };
        assert!(matches!(too_many.blocks(), Err(Error::NoRoomForCache { bytes: 1010, .. })));
        assert_eq!(CacheBudget { free: 110, ..budget }.blocks().unwrap(), 1);
        assert!(matches!(CacheBudget { free: 50, ..budget }.blocks(), Err(Error::NoRoomForCache { .. })));
    }

    #[test]
    fn a_share_of_the_whole_memory_counts_the_weights_and_not_other_programs() {
        let sizing = Sizing { total_memory_utilization: Some(0.5), ..Sizing::default() };
        let share =
            |before, after| sizing.after_weights(MemoryInfo { free: before, total: 1000 }, after).memory_utilization;
        assert_eq!([share(1000, 800), share(600, 400), share(300, 100), share(1000, 400)], [0.375, 0.75, 1.0, 0.0]);
    }

    #[test]
    fn a_step_is_no_larger_than_one_attention_call() {
        let check = |max_batch, max_step_tokens| Sizing { max_batch, max_step_tokens, ..Sizing::default() }.check();
        check(4096, 1 << 20).unwrap();
        assert!(matches!(check(4097, 1), Err(Error::BadSetting { name: "max_batch", .. })));
        assert!(matches!(check(1, (1 << 20) + 1), Err(Error::BadSetting { name: "max_step_tokens", .. })));
    }
}
