//! What a launch, a replay and the main operators cost in time and memory, at the model's shapes.

use std::time::Instant;

use crate::acl::ops::{self, Attend, AttentionLayout, CausalMask, GroupedMatmulVersion, TopKWeights};
use crate::acl::{DType, Error, Graph, Operator, Result, Stream, Tensor};
use crate::doctor::timing::{self, MICROSECONDS};
use crate::doctor::{Check, Outcome, Subject, Timed};
use crate::layers::BLOCK_SIZE;

/// Queues the same calls each time.
type Work = Box<dyn Fn() -> Result<Tensor>>;
/// Makes the inputs for a size.
type Setup = fn(&Inputs, usize) -> Result<Work>;

const TOKENS: &[usize] = &[1, 16, 256, 2048];
const OPERATORS: &[(Timed, &[usize], Setup)] = &[
    (Timed::Copy, &[1, 16, 256, 1024], copy),
    (Timed::Norm, TOKENS, norm),
    (Timed::Matmul, TOKENS, matmul),
    (Timed::Decode, &[128, 2048, 16384], decode),
    (Timed::Prompt, &[16, 256, 2048], prefill),
    (Timed::TopK, &[1, 16, 256], top_k),
];
const EXPERT_OPERATORS: &[(Timed, &[usize], Setup)] =
    &[(Timed::Routing, TOKENS, routing), (Timed::GroupedMatmul, TOKENS, grouped_matmul)];
/// An operator that takes this many microseconds is not timed at larger sizes.
const SLOW: f64 = 10_000.0;
const GRAPH_CALLS: usize = 32;

pub(super) fn checks(subject: &Subject) {
    let (device, log) = (subject.device, subject.log);
    let check = |what: &str, measure: &dyn Fn() -> Result<()>| {
        log.check(&format!("timing {what}"), |name| match measure() {
            // The checks of the other parts tell whether the engine needs it.
            Err(error @ (Error::Missing { .. } | Error::Operator { .. } | Error::OutOfMemory { .. })) => {
                Check { outcome: Outcome::NotOffered, ..Check::failed(name, error) }
            }
            result => Check::of(name, result.map(|()| None)),
        });
    };
    let free_at_first = device.memory().map(|memory| memory.free);
    check("a launch", &|| launch(subject));
    check("a replay", &|| replay(subject));
    let for_experts = if subject.config().moe.is_some() { EXPERT_OPERATORS } else { &[] };
    for &(timed, sizes, setup) in OPERATORS.iter().chain(for_experts) {
        check(timed.name(), &|| operator(subject, timed, sizes, setup));
    }
    log.check("measuring memory", |name| Check::of(name, free_at_first.and_then(|free| memory(subject, free))));
}

/// Zeros with the model's sizes and dtype.
struct Inputs<'a> {
    stream: Stream,
    subject: &'a Subject<'a>,
}

impl<'a> Inputs<'a> {
    fn new(subject: &'a Subject<'a>) -> Result<Self> {
        Ok(Self { stream: Stream::new(subject.device)?, subject })
    }

    fn zeros(&self, shape: &[usize]) -> Result<Tensor> {
        let tensor = Tensor::resident(&self.stream, shape, self.subject.dtype())?;
        tensor.zero().map(|()| tensor)
    }

    fn hidden(&self, tokens: usize) -> Result<Tensor> {
        self.zeros(&[tokens, self.subject.config().hidden_size])
    }
}

fn operator(subject: &Subject, timed: Timed, sizes: &[usize], setup: Setup) -> Result<()> {
    for &size in sizes {
        let measure = || {
            let planning = Inputs { stream: Stream::for_probing(subject.device)?, subject };
            setup(&planning, size)?()?;
            let workspaces = planning.stream.planned_workspaces();
            drop(planning);
            let inputs = Inputs::new(subject)?;
            let work = setup(&inputs, size)?;
            Ok((timing::each(&inputs.stream, || work().map(drop))?, workspaces))
        };
        let (time, workspaces) = match measure() {
            Err(Error::OutOfMemory { .. }) if size > sizes[0] => break,
            result => result?,
        };
        let name = timed.at(size);
        subject.log.measure(&name, time, MICROSECONDS);
        subject.log.measure(format!("{name}: workspace"), workspaces.eager as f64, "bytes");
        if workspaces.captured != workspaces.eager {
            subject.log.measure(format!("{name}: workspace in a graph"), workspaces.captured as f64, "bytes");
        }
        if time > SLOW {
            break;
        }
    }
    Ok(())
}

fn launch(subject: &Subject) -> Result<()> {
    const CALLS: usize = 200;
    let inputs = Inputs::new(subject)?;
    let x = inputs.zeros(&[16])?;
    let whole = timing::each(&inputs.stream, || ops::neg(&x).map(drop))?;
    let start = Instant::now();
    (0..CALLS).try_for_each(|_| ops::neg(&x).map(drop))?;
    subject.log.measure(Timed::Launch.name(), start.elapsed().as_secs_f64() * 1e6 / CALLS as f64, MICROSECONDS);
    subject.log.measure("a launch of a tiny operator", whole, MICROSECONDS);
    let waited = timing::each(&inputs.stream, || ops::neg(&x).and_then(|_| inputs.stream.synchronize()))?;
    subject.log.measure("a launch and a wait", waited, MICROSECONDS);
    Ok(())
}

fn replay(subject: &Subject) -> Result<()> {
    if !Graph::is_offered(subject.device) {
        return Err(Error::Missing { function: "graphs of attention" });
    }
    let inputs = Inputs::new(subject)?;
    let x = inputs.zeros(&[16])?;
    let tiny: Work = Box::new(move || ops::neg(&x));
    for (timed, work, lengths) in
        [(Timed::TinyReplay, tiny, &[][..]), (Timed::AttentionReplay, decode(&inputs, 128)?, &[128])]
    {
        work()?;
        let (graph, ()) = Graph::capture(&inputs.stream, || (0..GRAPH_CALLS).try_for_each(|_| work().map(drop)))?;
        let time = timing::each(&inputs.stream, || graph.replay(lengths))?;
        subject.log.measure(timed.at(GRAPH_CALLS), time, MICROSECONDS);
    }
    Ok(())
}

/// Other programs on the card move these figures too.
fn memory(subject: &Subject, free_at_first: usize) -> Result<Option<f64>> {
    let taken_since = |before: usize| subject.device.memory().map(|memory| before as f64 - memory.free as f64);
    subject.log.measure("memory that CANN keeps after these operators", taken_since(free_at_first)?, "bytes");
    let (stream, mut held) = (Stream::new(subject.device)?, Vec::new());
    for bytes in [1 << 19, 1 << 20, 1 << 21, 1 << 24] {
        let free = subject.device.memory()?.free;
        held.push(Tensor::resident(&stream, &[bytes], DType::U8)?);
        subject.log.measure(format!("an allocation of {bytes} bytes"), taken_since(free)?, "bytes");
    }
    Ok(None)
}

fn copy(inputs: &Inputs, mebibytes: usize) -> Result<Work> {
    let (from, to) = (inputs.zeros(&[mebibytes << 19])?, inputs.zeros(&[mebibytes << 19])?);
    Ok(Box::new(move || ops::copy_into(&to, &from).map(|()| to.clone())))
}

fn norm(inputs: &Inputs, tokens: usize) -> Result<Work> {
    let (x, weight) = (inputs.hidden(tokens)?, inputs.zeros(&[inputs.subject.config().hidden_size])?);
    Ok(Box::new(move || ops::rms_norm(&x, &weight, 1e-6)))
}

fn matmul(inputs: &Inputs, tokens: usize) -> Result<Work> {
    let config = inputs.subject.config();
    let weight = inputs.hidden((config.num_heads + 2 * config.num_kv_heads) * config.head_dim)?.transpose(0, 1)?;
    let x = inputs.hidden(tokens)?;
    Ok(Box::new(move || ops::matmul(&x, &weight)))
}

fn decode(inputs: &Inputs, keys: usize) -> Result<Work> {
    attention(inputs, 1, keys)
}

fn prefill(inputs: &Inputs, tokens: usize) -> Result<Work> {
    attention(inputs, tokens, tokens)
}

fn attention(inputs: &Inputs, tokens: usize, keys: usize) -> Result<Work> {
    let config = inputs.subject.config();
    let (heads, kv_heads, dim, blocks) =
        (config.num_heads, config.num_kv_heads, config.head_dim, keys.div_ceil(BLOCK_SIZE));
    let (operator, layout, shape) = match inputs.subject.device.offers(Operator::FusedInferAttentionScoreV4) {
        true => (Operator::FusedInferAttentionScoreV4, AttentionLayout::Tnd, [tokens, heads, dim]),
        false => (Operator::FusedInferAttentionScore, AttentionLayout::Bsh, [1, tokens, heads * dim]),
    };
    let cache = || inputs.zeros(&[blocks, BLOCK_SIZE, kv_heads * dim]);
    let (query, key, value, mask) = (inputs.zeros(&shape)?, cache()?, cache()?, CausalMask::new(&inputs.stream)?);
    let table = Tensor::from_slice(&inputs.stream, &Vec::from_iter(0..blocks as i32), &[1, blocks])?;
    Ok(Box::new(move || {
        let (new, all) = ([tokens], [keys]);
        let attend = Attend::new(layout, &query, &key, &value, heads, 1.0).kv_heads(kv_heads).lengths(&new, &all);
        Ok(attend.paged(&table).causal(&mask).launch(operator)?.output)
    }))
}

fn top_k(inputs: &Inputs, rows: usize) -> Result<Work> {
    let vocabulary = inputs.subject.config().vocab_size;
    let logits = inputs.zeros(&[rows, vocabulary])?;
    Ok(Box::new(move || Ok(ops::top_k(&logits, vocabulary.min(20))?.0)))
}

/// The number of experts, how many a token picks, and their width.
fn experts(inputs: &Inputs) -> [usize; 3] {
    inputs.subject.config().moe.as_ref().map_or([1; 3], |moe| [moe.num_experts, moe.top_k, moe.expert_width])
}

fn routing(inputs: &Inputs, tokens: usize) -> Result<Work> {
    let [experts, top_k, _] = experts(inputs);
    let (x, logits) = (inputs.hidden(tokens)?, inputs.zeros(&[tokens, experts])?);
    let has_v3 = inputs.subject.device.offers(Operator::MoeInitRoutingV3);
    let route = if has_v3 { ops::moe_init_routing_v3 } else { ops::moe_init_routing_v2 };
    Ok(Box::new(move || {
        let choice = ops::moe_gating_v2(&logits, top_k, TopKWeights::Renormalised)?;
        let routed = route(&x, &choice.ids, experts)?;
        ops::moe_finalize_routing(&routed.rows, &routed.positions, &choice.weights)
    }))
}

/// The rows are spread evenly over as many experts as they can reach.
fn grouped_matmul(inputs: &Inputs, tokens: usize) -> Result<Work> {
    let [experts, top_k, width] = experts(inputs);
    let (rows, version) = (tokens * top_k, GroupedMatmulVersion::offered_by(inputs.subject.device));
    let reached = experts.min(rows);
    let weights = inputs.zeros(&[reached, 2 * width, inputs.subject.config().hidden_size])?.transpose(1, 2)?;
    let counts = Vec::from_iter((0..reached).map(|expert| ((rows + expert) / reached) as i64));
    let (x, counts) = (inputs.hidden(rows)?, Tensor::from_slice(&inputs.stream, &counts, &[reached])?);
    Ok(Box::new(move || ops::grouped_matmul(&x, &weights, &counts, version)))
}
