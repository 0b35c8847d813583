//! Choosing each token's experts.

use crate::kernels::dtype::Lane;
use crate::kernels::routing::choose_experts;
use crate::ops::plan::Output;
use crate::ops::prelude::*;

const MAX_K: usize = 1024;

/// What both versions have.
struct Gating {
    dtype: Dtype,
    experts: usize,
    k: usize,
    logits: Input,
    finished: Option<Input>,
    weights: Output,
    ids: Output,
}

impl Gating {
    /// Also gives the shape of the logits.
    fn new(call: &mut Call) -> Result<(Self, Shape)> {
        let x = call.tensor("x")?.typed(FLOATS)?.not_empty()?;
        require!(matches!(x.rank(), 2 | 3), "x has shape {:?}, but must have rank 2 or 3", x.shape);
        let last = x.rank() - 1;
        let finished = call.optional("finished", |finished| finished.is(Dtype::Bool, &x.shape[..last]))?;
        let (experts, k) = (x.shape[last], call.int("k"));
        require!((1..=experts.min(MAX_K) as i64).contains(&k), "k is {k}, but must be in 1..={}", experts.min(MAX_K));
        let k = k as usize;
        let weights = call.tensor("yOut")?.is(x.dtype, &x.shape.with(last, k))?.contiguous()?;
        let ids = call.tensor("expertIdxOut")?.is(Dtype::I32, &weights.shape)?.contiguous()?;

        let (logits, finished) = (call.read(x), finished.map(|finished| call.read(finished)));
        let (weights, ids) = (call.write(weights), call.write(ids));
        Ok((Self { dtype: x.dtype, experts, k, logits, finished, weights, ids }, x.shape))
    }

    fn choose(&self, run: &Run, renormalise: bool) {
        let ids = run.write(self.ids);
        let weights = choose_experts(&run.floats(self.logits), self.experts, self.k, renormalise, ids);
        f32::store(self.dtype, &weights, run.write(self.weights));
        let finished = self.finished.map_or(&[][..], |finished| run.read::<u8>(finished));
        for (ids, _) in ids.chunks_exact_mut(self.k).zip(finished).filter(|(_, finished)| **finished != 0) {
            ids.fill(self.experts as i32);
        }
    }
}

pub(in crate::ops) fn gating_top_k_softmax(call: &mut Call) -> Result<Kernel> {
    let (gating, shape) = Gating::new(call)?;
    let slots = call.tensor("rowIdxOut")?.is(Dtype::I32, &shape.with(shape.len() - 1, gating.k))?.contiguous()?;

    let (slots, tokens, k) = (call.write(slots), shape.count() / gating.experts, gating.k);
    Ok(Box::new(move |run| {
        gating.choose(run, false);
        for (slot, slot_major) in run.write::<i32>(slots).iter_mut().enumerate() {
            *slot_major = (slot % k * tokens + slot / k) as i32;
        }
        Ok(())
    }))
}

pub(in crate::ops) fn gating_top_k_softmax_v2(call: &mut Call) -> Result<Kernel> {
    let (gating, shape) = Gating::new(call)?;
    let renorm = call.int("renorm");
    require!(matches!(renorm, 0 | 1), "renorm is {renorm}, but must be 0 or 1");
    let softmax = if call.flag("outputSoftmaxResultFlag") && renorm == 0 {
        let softmax = call.tensor("softmaxResultOut")?.is(Dtype::F32, &shape)?.contiguous()?;
        Some(call.write(softmax))
    } else {
        call.clobber("softmaxResultOut")?;
        None
    };

    Ok(Box::new(move |run| {
        gating.choose(run, renorm == 1);
        if let Some(softmax) = softmax {
            kernels::softmax::<f32, f32>(run.pool, &run.floats(gating.logits), gating.experts, run.write(softmax));
        }
        Ok(())
    }))
}
