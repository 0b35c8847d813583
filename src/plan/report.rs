//! What a plan found, as data and as text.

use std::fmt;

use serde::Serialize;

use super::estimate::Estimate;
use super::rehearsal::{Memory, Steps, Workload};
use crate::checkpoint::Config;
use crate::model::BLOCK_SIZE;

/// How a model is spread over cards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Layout {
    /// The number of cards.
    pub tensor_parallel: usize,
    /// Whether each has whole experts.
    pub expert_parallel: bool,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--tp {}{}", self.tensor_parallel, if self.expert_parallel { " --expert-parallel" } else { "" })
    }
}

/// What one card is asked to do in one eager greedy step.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct StepCounts {
    /// The tokens in the step.
    pub tokens: usize,
    /// Operator launches.
    pub operator_calls: u64,
    /// Copy kernels that CANN would add for strided tensors.
    pub hidden_copies: u64,
    /// All-reduces and all-gathers.
    pub collective_calls: u64,
    /// The size of what this card contributes to them.
    pub collective_bytes: u64,
}

/// The result of a [`Plan`](super::Plan). Sizes are in bytes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether the engine would have cache and recurrent states for `batch` requests of `context` tokens.
    pub fits: bool,
    /// If not, the layout with the fewest cards that would, if there is one.
    pub smallest_layout_that_fits: Option<Layout>,
    /// The chip's full name.
    pub chip: String,
    /// The layout that was asked about.
    #[serde(flatten)]
    pub layout: Layout,
    /// Requests at once.
    pub batch: usize,
    /// Tokens per request.
    pub context: usize,
    /// The memory that a card's system leaves to applications.
    pub memory_bytes_per_device: usize,
    /// The weights.
    pub weight_bytes_per_device: usize,
    /// The rotary tables and the causal mask.
    pub table_bytes_per_device: usize,
    /// What CANN's padding and its pages add to the weights and tables.
    pub padding_bytes_per_device: usize,
    /// HCCL's buffers.
    pub communicator_bytes_per_device: usize,
    /// What the rehearsed steps took for activations and workspaces.
    pub activation_bytes_per_device: usize,
    /// What the engine keeps free for them.
    pub activation_reserve_bytes_per_device: usize,
    /// The recurrent states of a model with linear attention, with their snapshots for the prefix cache.
    pub state_bytes_per_device: usize,
    /// How many such states there is room for. Each running request needs one.
    pub state_slots: usize,
    /// Keys and values of one token, over all layers.
    pub kv_bytes_per_token_per_device: usize,
    /// The cache that the requests need.
    pub kv_needed_bytes_per_device: usize,
    /// The cache that there is room for.
    pub kv_room_bytes_per_device: usize,
    /// The blocks of 128 tokens that the engine would give its cache, or `None` if it would not start.
    pub kv_blocks: Option<usize>,
    /// Operator launches in an eager decode step.
    pub operator_calls_per_step: u64,
    /// What a card contributes to the collectives of a decode step.
    pub collective_bytes_per_step: u64,
    /// A decode step of the whole batch.
    pub decode: StepCounts,
    /// A full prefill chunk.
    pub prefill: StepCounts,
    /// This host's time for an eager decode step, without the scheduler and without the time inside CANN.
    pub host_microseconds_per_step_eager: f64,
    /// The same with graph replay, if the release has it.
    pub host_microseconds_per_step_graph: Option<f64>,
    /// The memory bandwidth behind the ceiling: a figure in circulation, not one from Huawei.
    pub assumed_bytes_per_second: f64,
    /// Decoded tokens per second, over the batch, if a step cost nothing but reading its weights and cache once.
    pub tokens_per_second_ceiling: f64,
    /// If the plan has a length of prompts or of answers. It assumes that the requests fit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Estimate>,
}

/// What a card must read in a decode step at full context, if tokens pick experts uniformly.
pub(super) fn bytes_read_per_step(
    config: &Config,
    layout: Layout,
    workload: Workload,
    memory: &Memory,
    experts: usize,
) -> f64 {
    let idle_experts = config
        .moe
        .as_ref()
        .map_or(0.0, |moe| (1.0 - moe.top_k as f64 / moe.num_experts as f64).powi(workload.batch as i32));
    // Of the embedding only a row per token is read, unless it is also the head.
    let table_rows = if config.tie_word_embeddings { 0 } else { config.vocab_size.div_ceil(layout.tensor_parallel) };
    let embedding = table_rows * config.hidden_size * size_of::<half::bf16>();
    (memory.weights.saturating_sub(embedding) + memory.needed_blocks * memory.block) as f64
        - idle_experts * experts as f64
}

impl Report {
    pub(super) fn new(
        chip: String,
        layout: Layout,
        workload: Workload,
        memory: &Memory,
        smallest_layout_that_fits: Option<Layout>,
        [eager, replayed]: [Steps; 2],
        bytes_read: f64,
    ) -> Self {
        let bandwidth = if memory.card > 32 << 30 { 1.6e12 } else { 0.8e12 };
        let microseconds = |steps: &Steps| steps.host_time.as_secs_f64() * 1e6;
        Self {
            fits: memory.fits(),
            smallest_layout_that_fits,
            chip,
            layout,
            batch: workload.batch,
            context: workload.context,
            memory_bytes_per_device: memory.card,
            weight_bytes_per_device: memory.weights,
            table_bytes_per_device: memory.tables,
            padding_bytes_per_device: memory.padding,
            communicator_bytes_per_device: memory.communicator,
            activation_bytes_per_device: eager.activation_bytes.max(replayed.activation_bytes),
            activation_reserve_bytes_per_device: memory.reserved,
            state_bytes_per_device: memory.state_bytes,
            state_slots: memory.slots,
            kv_bytes_per_token_per_device: memory.block / BLOCK_SIZE,
            kv_needed_bytes_per_device: memory.needed_blocks * memory.block,
            kv_room_bytes_per_device: memory.room_blocks * memory.block,
            kv_blocks: memory.engine_blocks,
            operator_calls_per_step: eager.decode.operator_calls,
            collective_bytes_per_step: eager.decode.collective_bytes,
            decode: eager.decode,
            prefill: eager.prefill,
            host_microseconds_per_step_eager: microseconds(&eager),
            host_microseconds_per_step_graph: replayed.replays.then(|| microseconds(&replayed)),
            assumed_bytes_per_second: bandwidth,
            tokens_per_second_ceiling: workload.batch as f64 * bandwidth / bytes_read,
            estimate: None,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { chip, layout, batch, context, .. } = self;
        let verdict = match self.smallest_layout_that_fits {
            _ if self.fits => "fits".into(),
            Some(smallest) => format!("does not fit; the smallest layout that does is {smallest}"),
            None => "does not fit, nor does any layout; lower --context or --batch, or quantise".into(),
        };
        writeln!(f, "{chip} with {layout}, {batch} x {context} tokens: {verdict}\n\nPer card")?;
        let room_tokens = self.kv_room_bytes_per_device / self.kv_bytes_per_token_per_device;
        let used = self.activation_bytes_per_device as f64 / 1e9;
        for (name, bytes, note) in [
            ("memory", self.memory_bytes_per_device, "what a card's system leaves".into()),
            ("weights", self.weight_bytes_per_device, String::new()),
            ("padding", self.padding_bytes_per_device, "to whole pages of 2 MiB".into()),
            ("tables and HCCL", self.table_bytes_per_device + self.communicator_bytes_per_device, String::new()),
            (
                "activations",
                self.activation_reserve_bytes_per_device,
                format!("kept free; the rehearsal took {used:.3}"),
            ),
            ("recurrent states", self.state_bytes_per_device, format!("{} slots", self.state_slots)),
            ("room for KV cache", self.kv_room_bytes_per_device, format!("{room_tokens} tokens")),
            (
                "KV cache needed",
                self.kv_needed_bytes_per_device,
                format!("{} bytes a token", self.kv_bytes_per_token_per_device),
            ),
        ] {
            if name == "recurrent states" && self.state_slots == 0 {
                continue;
            }
            writeln!(f, "{}", format!("  {name:<18}{:>9.3} GB  {note}", bytes as f64 / 1e9).trim_end())?;
        }

        writeln!(f, "\nPer eager step    tokens  operator calls  hidden copies  collectives  collective bytes")?;
        for (name, step) in [("decode", self.decode), ("prefill chunk", self.prefill)] {
            let StepCounts { tokens, operator_calls, hidden_copies, collective_calls, collective_bytes } = step;
            writeln!(
                f,
                "  {name:<14}{tokens:>8}{operator_calls:>16}{hidden_copies:>15}{collective_calls:>13}{collective_bytes:>18}"
            )?;
        }

        write!(f, "\nOur host time per decode step: {:.0} µs eager", self.host_microseconds_per_step_eager)?;
        if let Some(replayed) = self.host_microseconds_per_step_graph {
            write!(f, ", {replayed:.0} µs with graph replay")?;
        }
        let (ceiling, bandwidth) = (self.tokens_per_second_ceiling, self.assumed_bytes_per_second / 1e12);
        writeln!(
            f,
            "\nMemory-bandwidth ceiling: {ceiling:.0} tokens/s at an assumed {bandwidth} TB/s. It is a bound, not a forecast."
        )?;
        if let Some(estimate) = &self.estimate {
            writeln!(f, "\n{estimate}")?;
        }
        writeln!(f, "This was a dry run on the CPU device. Nothing here was measured on a card.")
    }
}
