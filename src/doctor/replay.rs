//! Checks of the two things that the engine does around operators: replaying them, and asking before it calls.

use super::Subject;
use super::report::{Check, Outcome};
use crate::acl::ops::{self, Attend, AttentionLayout, CausalMask};
use crate::acl::{DType, Device, Error, Graph, Result, Stream, Tensor};
use crate::difference::Difference;
use crate::layers::{AttentionKernel, BLOCK_SIZE, Kernel};

const HEADS: usize = 8;
const HEAD_DIM: usize = 128;
/// A replay may split the keys over cores differently, so it can differ by bf16's rounding.
const TOLERANCE: f64 = 1e-2;

pub(super) fn checks(subject: &Subject) {
    subject.log.check("graph replay against eager", |name| {
        if !Graph::is_offered(subject.device) {
            let why = "this release cannot capture attention, so every step runs eagerly";
            return Check { outcome: Outcome::NotOffered, ..Check::failed(name, why) };
        }
        match replay_against_eager(subject.device) {
            // A symbol does not tell that the release takes the call, and the engine has then chosen another.
            Ok(Err(refusal)) if !subject.has_chosen(Kernel::Attention(AttentionKernel::Tnd)) => {
                Check { outcome: Outcome::NotOffered, ..Check::failed(name, refusal) }
            }
            result => Check::of(name, result.flatten().map(Some)),
        }
    });
    subject.log.check("a call that was first only probed", |name| Check::of(name, probe_then_run(subject.device)));
}

fn wavy(stream: &Stream, shape: &[usize], phase: f32) -> Result<Tensor> {
    let values: Vec<f32> =
        (0..shape.iter().product()).map(|at: usize| ((at * at % 8191) as f32 + phase).sin()).collect();
    Tensor::from_f32(stream, &values, shape, DType::Bf16)
}

/// Two chained attention calls, replayed with other queries and lengths than were captured. The inner error is a
/// refusal of the calls themselves, before any capture.
fn replay_against_eager(device: &Device) -> Result<Result<f64>> {
    let stream = Stream::new(device)?;
    let mask = CausalMask::new(&stream)?;
    let query = wavy(&stream, &[2, HEADS, HEAD_DIM], 0.0)?;
    let cache_shape = [4, BLOCK_SIZE, HEAD_DIM];
    let (keys, values) = (wavy(&stream, &cache_shape, 1.0)?, wavy(&stream, &cache_shape, 2.0)?);
    let table = Tensor::from_slice(&stream, &[2, 0, 1, 3], &[2, 2])?;
    let step = |kv_lengths: &[usize]| {
        (0..2).try_fold(query.clone(), |x, _| {
            let attend = Attend::new(AttentionLayout::Tnd, &x, &keys, &values, HEADS, 0.25).kv_heads(1);
            ops::add(&x, &attend.lengths(&[1, 1], kv_lengths).paged(&table).causal(&mask).launch_v4()?.output)
        })
    };
    match step(&[3, 1]) {
        Err(refusal @ (Error::Operator { .. } | Error::Missing { .. })) => return Ok(Err(refusal)),
        result => drop(result?),
    }
    let (graph, replayed) = Graph::capture(&stream, || step(&[3, 1]))?;

    let mut worst = 0.0f64;
    for (round, kv_lengths) in [[4, 2], [200, 129], [17, 256]].iter().enumerate() {
        ops::copy_into(&query, &wavy(&stream, query.shape(), 3.0 + round as f32)?)?;
        graph.replay(kv_lengths)?;
        let error = Difference::between(&replayed.to_f32()?, &step(kv_lengths)?.to_f32()?).relative_l2();
        if error.is_nan() || error > TOLERANCE {
            let message = format!("at KV lengths {kv_lengths:?} the replay is off by {error:.2e}; run with --eager");
            return Err(Error::Mismatch(message));
        }
        worst = worst.max(error);
    }
    Ok(Ok(worst))
}

/// CANN caches plans by shape, and one that was never launched must not be served from that cache empty.
fn probe_then_run(device: &Device) -> Result<Option<f64>> {
    let negate = |stream: Stream| ops::neg(&Tensor::from_slice(&stream, &[1.5f32; 77], &[7, 11])?);
    negate(Stream::for_probing(device)?)?;
    if negate(Stream::new(device)?)?.to_f32()? == [-1.5; 77] {
        return Ok(None);
    }
    Err(Error::Mismatch("aclnnNeg gave a wrong result after a discarded plan of the same shape".into()))
}
