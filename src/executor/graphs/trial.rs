//! Whether a device replays attention rightly once its lengths have been updated. It can take an update and still not.

use crate::acl::ops::{self, Attend, AttentionLayout, CausalMask};
use crate::acl::{DType, Device, Error, Graph, Lengths, Result, Stream, Tensor};
use crate::difference::Difference;
use crate::layers::BLOCK_SIZE;

const HEADS: usize = 8;
const HEAD_DIM: usize = 128;
/// A replay may split the keys over cores differently, so it can differ by bf16's rounding.
const TOLERANCE: f64 = 1e-2;

/// The query and KV lengths of the step that is captured, and of those that are replayed.
pub(crate) type Steps = [[&'static [usize]; 2]; 4];
pub(crate) const DECODE: Steps =
    [[&[1, 1], &[3, 1]], [&[1, 1], &[4, 2]], [&[1, 1], &[200, 129]], [&[1, 1], &[17, 256]]];
/// Then a prompt beside a decode, two drafts, and a prompt alone.
pub(crate) const MIXED: Steps =
    [[&[12, 12], &[12, 12]], [&[1, 23], &[200, 23]], [&[4, 20], &[130, 256]], [&[24], &[150]]];

/// Whether the replays of `steps` run and differ from eager steps. What only fails is left to the real capture, which
/// has its own fall-back.
pub(super) fn is_wrong(device: &Device, steps: Steps) -> bool {
    let Err(Error::Mismatch(how)) = replay_against_eager(device, steps) else { return false };
    tracing::warn!("this device replays a kind of step wrongly, so its like run eagerly: {how}");
    true
}

fn wavy(stream: &Stream, shape: &[usize], phase: f32) -> Result<Tensor> {
    let values: Vec<f32> =
        (0..shape.iter().product()).map(|at: usize| ((at * at % 8191) as f32 + phase).sin()).collect();
    Tensor::from_f32(stream, &values, shape, DType::Bf16)
}

/// Two chained attention calls, replayed with other queries and lengths than were captured. As in the engine, each
/// replay is queued while the one before may still be running. The inner error is a refusal of the calls or the lengths.
pub(crate) fn replay_against_eager(device: &Device, [captured, steps @ ..]: Steps) -> Result<Result<f64>> {
    let stream = Stream::new(device)?;
    let mask = CausalMask::new(&stream)?;
    let query = wavy(&stream, &[captured[0].iter().sum(), HEADS, HEAD_DIM], 0.0)?;
    let cache_shape = [4, BLOCK_SIZE, HEAD_DIM];
    let (keys, values) = (wavy(&stream, &cache_shape, 1.0)?, wavy(&stream, &cache_shape, 2.0)?);
    let table = Tensor::from_slice(&stream, &[2, 0, 1, 3], &[2, 2])?;
    let step = |[query_lengths, kv_lengths]: [&[usize]; 2]| {
        let table = table.narrow(0, 0, kv_lengths.len())?;
        (0..2).try_fold(query.clone(), |x, _| {
            let attend = Attend::new(AttentionLayout::Tnd, &x, &keys, &values, HEADS, 0.25).kv_heads(1);
            ops::add(&x, &attend.lengths(query_lengths, kv_lengths).paged(&table).causal(&mask).launch_v4()?.output)
        })
    };
    match step(captured) {
        Err(refusal @ (Error::Operator { .. } | Error::Missing { .. })) => return Ok(Err(refusal)),
        result => drop(result?),
    }
    let (graph, replayed) = Graph::capture(&stream, || step(captured))?;

    let mut results = Vec::new();
    for (round, [query_lengths, kv]) in steps.into_iter().enumerate() {
        ops::copy_into(&query, &wavy(&stream, query.shape(), 3.0 + round as f32)?)?;
        let expected = step([query_lengths, kv])?.download()?;
        match graph.prepare(Lengths { query: (query_lengths != captured[0]).then_some(query_lengths), kv }) {
            Ok(prepared) => prepared.launch()?,
            Err(refusal) => return Ok(Err(refusal)),
        }
        results.push((kv, replayed.download()?, expected));
    }
    let mut worst = 0.0f64;
    for (kv_lengths, replayed, expected) in results {
        let error = Difference::between(&replayed.wait_f32()?, &expected.wait_f32()?).relative_l2();
        if error.is_nan() || error > TOLERANCE {
            let message = format!("at KV lengths {kv_lengths:?} the replay is off by {error:.2e}");
            return Err(Error::Mismatch(message));
        }
        worst = worst.max(error);
    }
    Ok(Ok(worst))
}
