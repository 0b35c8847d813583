//! One rank's model and steps on a dry run. All ranks are the same size, so rank 0 stands for them.

use std::time::{Duration, Instant};

use acl_cpu::{Instance, Options};

use super::report::{Layout, StepCounts};
use crate::Result;
use crate::acl::ops::CausalMask;
use crate::acl::{Communicator, Device, RootInfo, Stream};
use crate::checkpoint::Config;
use crate::executor::{Executor, Read, Sizing, StepPlan};
use crate::group::Group;
use crate::layers::{Backdrop, Loader};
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
    pub needed_blocks: usize,
    pub room_blocks: usize,
    /// `None` if the engine would not start.
    pub engine_blocks: Option<usize>,
}

impl Memory {
    pub fn fits(&self) -> bool {
        self.engine_blocks.is_some_and(|blocks| self.needed_blocks <= blocks)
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
}

pub(super) struct Rehearsal {
    model: Model,
    instance: Instance,
}

impl Rehearsal {
    pub fn load(options: Options, config: &Config, layout: Layout) -> Result<Self> {
        let instance = Instance::new(options.memory(UNLIMITED_MEMORY));
        let device = Device::on_cpu(&instance)?;
        let sharding = match layout.tensor_parallel {
            1 => None,
            ranks => Some(Sharding::new(Communicator::new(&device, &RootInfo::new(&device)?, 0, ranks)?)),
        };
        let sharding = sharding.map(|sharding| sharding.expert_parallel(layout.expert_parallel));
        Ok(Self { model: Model::load_weightless(&Stream::new(&device)?, config, sharding)?, instance })
    }

    /// How the engine would divide a card of `card` bytes.
    pub fn memory(&self, card: usize, workload: Workload) -> Memory {
        let used = self.instance.memory_use()[0];
        let tables =
            Backdrop::table_bytes(&Loader::weightless(self.model.stream(), self.model.config())) + CausalMask::BYTES;
        let free = card.saturating_sub(used.bytes_in_use + used.communicator_bytes);
        let budget = workload.sizing.budget(&self.model, free);
        Memory {
            card,
            weights: used.bytes_in_use.saturating_sub(tables + used.padding_bytes),
            tables,
            padding: used.padding_bytes,
            communicator: used.communicator_bytes,
            reserved: budget.activations,
            block: self.model.cache_block_bytes(),
            needed_blocks: workload.blocks(),
            room_blocks: budget.share(),
            engine_blocks: budget.blocks().ok(),
        }
    }

    /// The last prefill chunk of one request, then decode steps of all, each at the end of its context.
    pub fn steps(self, workload: Workload, use_graphs: bool) -> Result<Steps> {
        let Self { model, instance } = self;
        let device = model.stream().device().clone();
        let blocks: Vec<u32> = (0..workload.blocks() as u32).collect();
        let chunk = vec![0; workload.sizing.max_step_tokens.min(workload.context)];
        let mut executor = Executor::new(model, blocks.len(), use_graphs, &Group::alone())?;
        let resident = instance.counters().bytes_in_use;

        let mut plan = StepPlan::default();
        let mut step = |sequences: usize, tokens: &[u32]| {
            plan.clear();
            for blocks in blocks.chunks(blocks.len() / workload.batch).take(sequences) {
                plan.push(tokens, &[], workload.context - tokens.len(), blocks, Read::greedy());
            }
            executor.launch(&plan, None)?.wait().map(drop)
        };
        let mut counted = |sequences: usize, tokens: &[u32]| -> Result<StepCounts> {
            let before = instance.counters();
            step(sequences, tokens)?;
            let after = instance.counters();
            Ok(StepCounts {
                tokens: sequences * tokens.len(),
                operator_calls: after.operator_launches - before.operator_launches,
                hidden_copies: after.hidden_copies - before.hidden_copies,
                collective_calls: after.collective_calls - before.collective_calls,
                collective_bytes: after.collective_bytes - before.collective_bytes,
            })
        };
        let prefill = counted(1, &chunk)?;
        // The first step of a size is the one that captures it.
        counted(workload.batch, &[0])?;
        let decode = counted(workload.batch, &[0])?;
        let counters = instance.counters();

        let mut times = device.with_noop_calls(|| {
            let timed = |_| {
                let start = Instant::now();
                step(workload.batch, &[0]).map(|()| start.elapsed())
            };
            (0..TIMED_STEPS).map(timed).collect::<Result<Vec<_>>>()
        })?;
        times.sort();
        let (activation_bytes, replays) = (counters.peak_bytes - resident, counters.graph_replays > 0);
        Ok(Steps { prefill, decode, activation_bytes, host_time: times[TIMED_STEPS / 2], replays })
    }
}
