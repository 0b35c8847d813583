//! One rank's model and steps on a dry run. All ranks are the same size, so rank 0 stands for them.

use std::time::{Duration, Instant};

use acl_cpu::Instance;

use super::report::{Layout, StepCounts};
use super::{Card, cost};
use crate::Result;
use crate::acl::ops::CausalMask;
use crate::acl::{Communicator, Counters, Device, MemoryInfo, RootInfo, Stream, Task};
use crate::checkpoint::Config;
use crate::executor::{Executor, Read, Sizing, StepPlan};
use crate::group::Group;
use crate::layers::{Backdrop, CacheSize, Loader, MAX_STATE_DRAFT, StateSlots};
use crate::model::{BLOCK_SIZE, Model, Sharding};

/// More than any card has, so that a model which does not fit can still be measured.
const UNLIMITED_MEMORY: usize = 1 << 44;
const TIMED_STEPS: usize = 21;

#[derive(Clone, Copy)]
pub(super) struct Workload {
    pub batch: usize,
    pub context: usize,
    /// The engine's settings.
    pub sizing: Sizing,
}

impl Workload {
    pub fn blocks(self) -> usize {
        self.batch * self.context.div_ceil(BLOCK_SIZE)
    }
}

/// One card's bytes.
pub(super) struct Memory {
    pub card: usize,
    pub weights: usize,
    pub tables: usize,
    pub padding: usize,
    pub communicator: usize,
    pub reserved: usize,
    pub block: usize,
    /// The most that the engine would put in a step.
    pub step_tokens: usize,
    pub has_mixed_graphs: bool,
    /// The recurrent states, of which each request needs one if the model has any.
    pub slots: usize,
    pub state_bytes: usize,
    pub needed_slots: usize,
    pub needed_blocks: usize,
    pub room_blocks: usize,
    /// `None` if the engine would not start.
    pub engine_blocks: Option<usize>,
}

impl Memory {
    pub fn fits(&self) -> bool {
        self.engine_blocks.is_some_and(|blocks| self.needed_blocks <= blocks) && self.needed_slots <= self.slots
    }
}

pub(super) struct Steps {
    pub prefill: StepCounts,
    pub decode: StepCounts,
    /// The most that the steps took beyond the model and its cache.
    pub activation_bytes: usize,
    /// The median for a decode step, with CANN's functions returning at once.
    pub host_time: Duration,
    pub replays: bool,
    /// What the routed experts take, however they are stored.
    pub expert_bytes: usize,
}

/// One sequence's share of a step.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub tokens: usize,
    pub past: usize,
    /// How many guesses follow its tokens. All of a step have equally many.
    pub drafts: usize,
}

/// A model with a cache, on which steps can run.
pub(super) struct Stage {
    executor: Executor,
    device: Device,
    /// Each sequence's.
    blocks: Vec<Vec<u32>>,
    plan: StepPlan,
    has_states: bool,
    /// The most guesses that a step can check for a sequence.
    pub drafts: usize,
}

impl Stage {
    /// A greedy step.
    fn step(&mut self, chunks: &[Chunk]) -> Result<()> {
        self.plan.clear();
        // The head guesses from what it has kept of the step before.
        let guesses = self.plan.runs_head;
        self.plan.runs_head = chunks[0].drafts > 0 && self.executor.has_draft_head();
        for (index, (&Chunk { tokens, past, drafts }, blocks)) in chunks.iter().zip(&self.blocks).enumerate() {
            let blocks = &blocks[..(past + tokens + drafts).div_ceil(BLOCK_SIZE)];
            self.plan.push(&vec![0; tokens], &vec![0; drafts], past, blocks, Read::greedy());
            // It numbers the sequence's slots, and the tokens that the step chooses for it.
            let first = (index * (1 + drafts)) as u32;
            let for_drafts = (first + 1..).take(drafts).collect();
            let slots = StateSlots { slot: first, end: past + tokens, drafts: for_drafts, ..StateSlots::default() };
            self.plan.hold(self.has_states.then_some(&slots));
            if self.plan.runs_head {
                self.plan.follow_with(0);
                if guesses {
                    self.plan.guess(first, drafts);
                }
            }
        }
        self.executor.launch(&self.plan, None)?.wait().map(drop)
    }

    /// What the device is given for such a step once it is warm.
    pub fn taped(&mut self, chunks: &[Chunk]) -> Result<(Vec<Task>, Counters)> {
        // A graph lists its tasks only if it is captured after this.
        self.device.take_tasks();
        for _capture in 0..1 + usize::from(chunks[0].drafts > 0) {
            self.step(chunks)?;
        }
        self.device.take_tasks();
        let before = self.device.counters();
        self.step(chunks)?;
        Ok((self.device.take_tasks(), self.device.counters() - before))
    }
}

pub(super) struct Rehearsal<'a> {
    pub card: &'a Card,
    pub ranks: usize,
    model: Model,
    instance: Instance,
}

impl<'a> Rehearsal<'a> {
    pub fn load(card: &'a Card, config: &Config, layout: Layout) -> Result<Self> {
        Sharding::check(config, layout.tensor_parallel, layout.expert_parallel)?;
        let instance = Instance::new(card.options.clone().memory(UNLIMITED_MEMORY));
        let device = Device::on_cpu(&instance)?;
        let sharding = match layout.tensor_parallel {
            1 => None,
            ranks => Some(Sharding::new(Communicator::new(&device, &RootInfo::new(&device)?, 0, ranks)?)),
        };
        let sharding = sharding.map(|sharding| sharding.expert_parallel(layout.expert_parallel));
        let model = Model::load_weightless(&Stream::new(&device)?, config, sharding)?;
        Ok(Self { card, ranks: layout.tensor_parallel, model, instance })
    }

    pub fn config(&self) -> &Config {
        self.model.config()
    }

    /// How the engine would divide the card.
    pub fn memory(&self, workload: Workload) -> Memory {
        let (card, used) = (self.card.memory, self.instance.memory_use()[0]);
        let tables =
            Backdrop::table_bytes(&Loader::weightless(self.model.stream(), self.model.config())) + CausalMask::BYTES;
        let free = card.saturating_sub(used.bytes_in_use + used.communicator_bytes);
        let sizing =
            workload.sizing.after_weights(MemoryInfo { free: card, total: card }, free).fitted(&self.model, free);
        let budget = sizing.budget(&self.model, free);
        Memory {
            card,
            weights: used.bytes_in_use.saturating_sub(tables + used.padding_bytes),
            tables,
            padding: used.padding_bytes,
            communicator: used.communicator_bytes,
            reserved: budget.activations,
            block: self.model.cache_block_bytes(),
            step_tokens: sizing.max_step_tokens,
            has_mixed_graphs: sizing.has_mixed_graphs,
            slots: budget.slots,
            state_bytes: budget.state_bytes,
            needed_slots: if self.config().linear.is_some() { workload.batch } else { 0 },
            needed_blocks: workload.blocks(),
            room_blocks: budget.share(),
            engine_blocks: budget.blocks().ok(),
        }
    }

    /// With a cache for the whole `workload`, whether or not the card has room for it.
    pub fn stage(self, workload: Workload, use_graphs: bool) -> Result<Stage> {
        let device = self.model.stream().device().clone();
        let has_states = self.config().linear.is_some();
        let drafts = workload.sizing.speculate.min(if has_states { MAX_STATE_DRAFT } else { usize::MAX });
        let blocks: Vec<u32> = (0..workload.blocks() as u32).collect();
        let blocks = blocks.chunks(blocks.len() / workload.batch).map(Vec::from).collect();
        // An engine's cache is seldom so full that a graph's padding rows find no room.
        let size = CacheSize { blocks: workload.blocks() + BLOCK_SIZE, slots: workload.batch * (1 + drafts) };
        let has_mixed_graphs = self.memory(workload).has_mixed_graphs;
        let executor =
            Executor::new(self.model, size, use_graphs, &Group::alone())?.with_mixed_graphs(has_mixed_graphs);
        Ok(Stage { executor, device, blocks, plan: StepPlan::default(), has_states, drafts })
    }

    /// The last prefill chunk of one request, then decode steps of all, each at the end of its context.
    pub fn steps(self, workload: Workload, use_graphs: bool) -> Result<Steps> {
        let (instance, step_tokens) = (self.instance.clone(), self.memory(workload).step_tokens);
        let mut stage = self.stage(workload, use_graphs)?;
        let resident = instance.counters().bytes_in_use;

        let last = |tokens: usize| Chunk { tokens, past: workload.context - tokens, drafts: 0 };
        let decoding = vec![last(1); workload.batch];
        let mut counted = |chunks: &[Chunk]| -> Result<StepCounts> {
            let before = instance.counters();
            stage.step(chunks)?;
            let after = instance.counters();
            Ok(StepCounts {
                tokens: chunks.iter().map(|chunk| chunk.tokens).sum(),
                operator_calls: after.operator_launches - before.operator_launches,
                hidden_copies: after.hidden_copies - before.hidden_copies,
                collective_calls: after.collective_calls - before.collective_calls,
                collective_bytes: after.collective_bytes - before.collective_bytes,
            })
        };
        let prefill = counted(&[last(step_tokens.min(workload.context))])?;
        // The first step of a size is the one that captures it.
        counted(&decoding)?;
        let decode = counted(&decoding)?;
        let counters = instance.counters();

        let mut times = stage.device.clone().with_noop_calls(|| {
            let timed = |_| {
                let start = Instant::now();
                stage.step(&decoding).map(|()| start.elapsed())
            };
            (0..TIMED_STEPS).map(timed).collect::<Result<Vec<_>>>()
        })?;
        times.sort();
        let (activation_bytes, replays) = (counters.peak_bytes - resident, counters.graph_replays > 0);
        // Last, since listing tasks would slow the timed steps. A graph that is already captured lists none.
        let tasks = if use_graphs { Vec::new() } else { stage.taped(&decoding)?.0 };
        let expert_bytes = tasks.iter().map(cost::expert_bytes).sum();
        Ok(Steps { expert_bytes, prefill, decode, activation_bytes, host_time: times[TIMED_STEPS / 2], replays })
    }
}
