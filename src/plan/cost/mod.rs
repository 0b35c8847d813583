//! What a card would take for the calls of a step.
//!
//! Each task costs a fixed time, its bytes over a memory rate, and its arithmetic over a peak. Families of operators are
//! known by their names, so that a new version is priced as its siblings are, and any other as a pass over its tensors.

mod measured;
mod rates;
#[cfg(test)]
mod tests;

pub(super) use self::measured::Measured;
pub(super) use self::rates::Rates;
use crate::acl::{DType, Kernel, Operand, Task};
use crate::checkpoint::Config;

/// The operators that cost more than a pass over their tensors, by a word of their names: their fixed
/// microseconds, and the share of [`Rates::selected`] at which they go through their input.
const SLOW: &[(&str, f64, Option<f64>)] = &[
    ("MoeInitRouting", 15.0, None),
    ("Cumsum", 30.0, None),
    ("Topk", 15.0, Some(1.0)),
    ("ArgMax", 15.0, Some(1.0)),
    ("TopKTopP", 15.0, Some(0.25)),
    ("Sort", 15.0, Some(0.25)),
    ("Argsort", 15.0, Some(0.25)),
];
/// A product with experts starts each of them.
const GROUPED_MICROSECONDS: f64 = 12.0;
/// Attention gives a core one head of one sequence at a time. Starting the call and one such round
/// takes 17 µs, and we assume that about half of it is the round's.
const ATTENTION_MICROSECONDS: f64 = 9.0;
const ROUND_MICROSECONDS: f64 = 8.0;
/// So many cores reach attention's rate, and one alone gets that share of it.
const CORES_AT_FULL_RATE: f64 = 16.0;
/// Published reports put tiled weights from 1 to 11% ahead.
const UNTILED_SLOWDOWN: f64 = 1.05;

/// The rates, and what the calls do not tell: how tokens spread over experts.
pub(super) struct Pricing<'a> {
    pub rates: &'a Rates,
    /// How many experts there are, and how many a token picks.
    experts: [f64; 2],
    pub ranks: usize,
}

impl<'a> Pricing<'a> {
    pub fn new(rates: &'a Rates, config: &Config, ranks: usize) -> Self {
        let experts = config.moe.as_ref().map_or([1; 2], |moe| [moe.num_experts, moe.top_k]);
        Self { rates, experts: experts.map(|count| count as f64), ranks }
    }

    /// In microseconds, as are all times here.
    pub fn task(&self, task: &Task) -> f64 {
        match *task {
            Task::Operator(ref kernel) => {
                let copy = |&bytes: &usize| self.rates.kernel + 2.0 * bytes as f64 / self.rates.streamed;
                self.operator(kernel) + kernel.hidden_copies.iter().map(copy).sum::<f64>()
            }
            Task::Collective { sent, received, ranks } => self.collective(sent, received, ranks),
        }
    }

    fn operator(&self, kernel: &Kernel) -> f64 {
        let price = if is_attention(kernel) {
            self.attention(kernel)
        } else if is_named(kernel, &["Matmul", "MatMul"]) {
            self.product(kernel)
        } else if is_named(kernel, &["GatedDeltaRule"]) {
            self.delta_rule(kernel)
        } else {
            None
        };
        price.unwrap_or_else(|| self.pass(kernel))
    }

    /// An operator that goes once through its tensors, or through the rows of them that an index names.
    fn pass(&self, kernel: &Kernel) -> f64 {
        let operands = || kernel.operands.iter();
        let bytes = if is_named(kernel, &["IndexSelect", "Gather"]) {
            2.0 * bytes(operands().filter(|operand| operand.is_written))
        } else if is_named(kernel, &["Scatter", "IndexPut", "IndexCopy"]) {
            2.0 * bytes(operands().filter(|operand| !operand.is_written))
        } else if is_named(kernel, &["InplaceCopy", "InplaceZero"]) {
            bytes(operands())
        } else {
            bytes(operands().filter(|operand| operand.is_read)) + bytes(operands().filter(|operand| operand.is_written))
        };
        let slow = SLOW.iter().find(|(word, ..)| kernel.name.contains(word));
        let (fixed, share) = slow.map_or((self.rates.kernel, None), |&(_, fixed, share)| (fixed, share));
        let values = kernel.operands.first().map_or(0, Operand::len) as f64;
        fixed.max(self.rates.kernel)
            + share.map_or(bytes / self.rates.streamed, |share| values / (share * self.rates.selected))
    }

    /// Memory and arithmetic are added, not overlapped. That fits published square products of side 1024 to 8192 within a
    /// quarter, with no factor for efficiency.
    fn product(&self, kernel: &Kernel) -> Option<f64> {
        let (rates, [x, weight, rest @ ..]) = (self.rates, &kernel.operands[..]) else { return None };
        let (fixed, weights_read, rows_used, flops) = if is_named(kernel, &["Grouped"]) {
            let [rows, held] = [x, weight].map(|operand| operand.shape[0] as f64);
            let (touched, own_rows) = self.busiest_rank(rows, held);
            let fixed = GROUPED_MICROSECONDS.max(rates.kernel);
            (fixed, touched / held, own_rows / rows, 2.0 * own_rows * weight.len() as f64 / held)
        } else {
            let output = rest.iter().find(|operand| operand.is_written)?;
            (rates.kernel, 1.0, 1.0, 2.0 * output.len() as f64 * *x.shape.last()? as f64)
        };
        let stored = weights_read * (weight.bytes() as f64 + bytes(rest.iter().filter(|operand| operand.is_read)));
        let activations = rows_used * (x.bytes() as f64 + bytes(rest.iter().filter(|operand| operand.is_written)));
        let layout = if is_named(kernel, &["Nz", "NZ"]) { 1.0 } else { UNTILED_SLOWDOWN };
        // The vector cores turn integers into floats while the next ones are being read.
        let is_widened = x.dtype.is_float() && !weight.dtype.is_float();
        let widening = if is_widened { weights_read * weight.len() as f64 / rates.computed } else { 0.0 };
        let peak = if x.dtype == DType::I8 { 2.0 * rates.flops } else { rates.flops };
        Some(fixed + (layout * stored / rates.weights).max(widening) + activations / rates.weights + flops / peak)
    }

    /// How many of a rank's `held` experts get any of the `rows`, and how many rows they get, if tokens pick uniformly.
    /// Where ranks hold different experts, all wait for the one that has most to do.
    fn busiest_rank(&self, rows: f64, held: f64) -> (f64, f64) {
        let [experts, top_k] = self.experts;
        let (chance, share) = (1.0 - (1.0 - top_k / experts).powf(rows / top_k), (held / experts).min(1.0));
        // The expected largest of so many normal values, in deviations, to within a tenth up to 16.
        let excess = if share < 1.0 { 0.7 * (self.ranks as f64).ln() } else { 0.0 };
        let largest = |trials: f64, p: f64| (trials * p + excess * (trials * p * (1.0 - p)).sqrt()).min(trials);
        (largest(held, chance), largest(rows, share))
    }

    fn attention(&self, kernel: &Kernel) -> Option<f64> {
        let (rates, query, output) = (self.rates, kernel.operand("query")?, kernel.operand("attentionOut")?);
        let number = |name| kernel.numbers(name).first().map(|&number| number as f64);
        let (heads, kv_heads) = (number("numHeads")?, number("numKeyValueHeads")?);
        let (is_packed, is_paged) = (kernel.has_text("TND"), kernel.operand("blockTable").is_some());
        let (rows, each) =
            if is_packed { (query.shape[0], 1) } else { (query.shape[0] * query.shape[1], query.shape[1]) };
        let rotary = kernel.operand("queryRope").map_or(0, Operand::len);
        let [key_dim, value_dim] = [query.len() + rotary, output.len()].map(|len| len as f64 / rows as f64 / heads);
        // A paged cache with a rotary part is latent, and its values are its keys.
        let cached = if is_paged && rotary > 0 { key_dim } else { key_dim + value_dim };
        let key_bytes = cached * kernel.operand("key")?.dtype.size() as f64;

        let keys = lengths(kernel.numbers("actualSeqLengthsKv"), is_packed && !is_paged);
        let queries = lengths(kernel.numbers("actualSeqLengths"), is_packed).chain(std::iter::repeat(each as f64));
        let (mut sequences, mut all_keys, mut pairs, mut longest_on_one_core) = (0.0, 0.0, 0.0, 0f64);
        for (keys, queries) in keys.zip(queries).filter(|&(_, queries)| queries > 0.0) {
            (sequences, all_keys) = (sequences + 1.0, all_keys + keys);
            pairs += queries * (keys - (queries - 1.0) / 2.0).max(1.0);
            // Only the other layouts split a decoding sequence's keys over cores.
            if is_packed && queries <= 16.0 {
                longest_on_one_core = longest_on_one_core.max(keys);
            }
        }
        let memory = key_bytes * (kv_heads * all_keys).max(CORES_AT_FULL_RATE * longest_on_one_core) / rates.streamed;
        let arithmetic = 2.0 * heads * pairs * (key_dim + value_dim) / rates.attention_flops;
        Some(self.rounds(sequences * kv_heads) + memory + arithmetic)
    }

    fn rounds(&self, heads: f64) -> f64 {
        ATTENTION_MICROSECONDS.max(self.rates.kernel) + ROUND_MICROSECONDS * (heads / self.rates.cores).ceil()
    }

    /// The recurrent form reads a sequence's slot of the state, and writes one for each token.
    fn delta_rule(&self, kernel: &Kernel) -> Option<f64> {
        let (key, value) = (kernel.operand("key")?, kernel.operand("value")?);
        let (sequences, tokens) = (kernel.operand("actualSeqLengths")?.len(), value.shape[0]);
        let slot = |state: &Operand| (state.bytes() / state.shape[0] * (sequences + tokens)) as f64;
        let moved = |operand: &Operand| if operand.name == "stateRef" { slot(operand) } else { operand.bytes() as f64 };
        let updates = (value.len() * key.shape.last()?) as f64;
        let memory = kernel.operands.iter().map(moved).sum::<f64>() / self.rates.streamed;
        Some(self.rounds(1.0) + memory + updates / self.rates.computed)
    }

    /// A host's cards are linked pairwise, so each link carries one card's share. An all-reduce makes two such passes.
    fn collective(&self, sent: usize, received: usize, ranks: usize) -> f64 {
        let rates = self.rates;
        let (local, hosts) = (ranks.min(rates.cards_per_host) as f64, ranks.div_ceil(rates.cards_per_host) as f64);
        let share = if sent == received { 2 * sent } else { sent.max(received) } as f64 / local;
        let between_hosts =
            if hosts > 1.0 { rates.collective + share * (1.0 - 1.0 / hosts) / rates.network } else { 0.0 };
        rates.collective + share / rates.link + between_hosts
    }
}

pub(super) fn is_attention(kernel: &Kernel) -> bool {
    is_named(kernel, &["FusedInferAttentionScore"])
}

/// The weights and scales of all the experts that a task is given.
pub(super) fn expert_bytes(task: &Task) -> usize {
    match task {
        Task::Operator(kernel) if is_named(kernel, &["GroupedMatmul"]) => {
            let stacks = kernel.operands[1..].iter().filter(|operand| operand.is_read && operand.shape.len() > 1);
            stacks.map(Operand::bytes).sum()
        }
        _ => 0,
    }
}

fn is_named(kernel: &Kernel, words: &[&str]) -> bool {
    words.iter().any(|word| kernel.name.contains(word))
}

fn bytes<'a>(operands: impl Iterator<Item = &'a Operand>) -> f64 {
    operands.map(Operand::bytes).sum::<usize>() as f64
}

fn lengths(list: &[i64], are_running_sums: bool) -> impl Iterator<Item = f64> {
    let before = std::iter::once(&0).chain(list);
    list.iter().zip(before).map(move |(&entry, &before)| if are_running_sums { entry - before } else { entry } as f64)
}
