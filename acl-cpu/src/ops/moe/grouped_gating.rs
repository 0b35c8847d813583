//! Choosing each token's experts within its best groups of experts.

use crate::kernels::dtype::Lane;
use crate::kernels::routing::{GroupRank, Groups, choose_within_groups};
use crate::ops::prelude::*;

const MAX_EXPERTS: usize = 2048;
/// A card sorts each group in runs of this length, and pads it to whole runs.
const SORTED_RUN: usize = 32;

pub(in crate::ops) fn gating_top_k(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("x")?.typed(FLOATS)?.not_empty()?;
    let [tokens, experts] = x.dims("[tokens, experts]")?;
    require!(experts <= MAX_EXPERTS, "x has {experts} experts, and at most {MAX_EXPERTS} are allowed");
    let bias = call.optional("bias", |bias| bias.is(x.dtype, &[experts]))?;
    let groups = groups(call, experts)?;
    let (k, candidates) = (call.int("k"), groups.kept * groups.size);
    require!(
        (1..=candidates as i64).contains(&k),
        "k is {k}, but must be in 1..={candidates}, the kept groups' experts"
    );
    let k = k as usize;
    let (renorm, norm_type) = (call.int("renorm"), call.int("normType"));
    require!(renorm == 0, "renorm is {renorm}, but must be 0; sigmoid scores are renormalised regardless");
    require!(matches!(norm_type, 0 | 1), "normType is {norm_type}, but must be 0 (softmax) or 1 (sigmoid)");
    let is_sigmoid = norm_type == 1;
    let (factor, epsilon) = (call.float("routedScalingFactor") as f32, call.float("eps") as f32);
    let weights = call.tensor("yOut")?.is(x.dtype, &[tokens, k])?.contiguous()?;
    let ids = call.tensor("expertIdxOut")?.is(Dtype::I32, &[tokens, k])?.contiguous()?;
    let all_scores = call.tensor("outOut")?.typed(&[Dtype::F32])?;
    all_scores.dims::<2>("[tokens, experts]")?;
    let all_scores = if call.flag("outFlag") {
        Some(call.write(all_scores.shaped(&x.shape)?.contiguous()?))
    } else {
        call.clobber("outOut")?;
        None
    };

    let (dtype, logits, bias) = (x.dtype, call.read(x), bias.map(|bias| call.read(bias)));
    let (weights, ids) = (call.write(weights), call.write(ids));
    Ok(Box::new(move |run| {
        let logits = run.floats(logits);
        let mut scores = vec![0.0; logits.len()];
        if is_sigmoid {
            scores.iter_mut().zip(&*logits).for_each(|(score, logit)| *score = 1.0 / (1.0 + (-logit).exp()));
        } else {
            kernels::softmax::<f32, f32>(run.pool, &logits, experts, &mut scores);
        }
        let bias = bias.map(|bias| run.floats(bias));
        let mut chosen = choose_within_groups(&scores, bias.as_deref(), groups, k, run.write(ids));
        for chosen in chosen.chunks_exact_mut(k) {
            let total = if is_sigmoid { chosen.iter().sum::<f32>() + epsilon } else { 1.0 };
            chosen.iter_mut().for_each(|weight| *weight = *weight / total * factor);
        }
        f32::store(dtype, &chosen, run.write(weights));
        if let Some(all_scores) = all_scores {
            run.write::<f32>(all_scores).copy_from_slice(&scores);
        }
        Ok(())
    }))
}

fn groups(call: &mut Call, experts: usize) -> Result<Groups> {
    let (count, kept) = (call.int("groupCount"), call.int("kGroup"));
    require!(count > 0 && experts as i64 % count == 0, "groupCount is {count}, but must divide the {experts} experts");
    require!((1..=count).contains(&kept), "kGroup is {kept}, but must be in 1..={count}");
    let (count, kept) = (count as usize, kept as usize);
    let size = experts / count;
    let rank = match call.int("groupSelectMode") {
        0 => GroupRank::Best,
        1 => GroupRank::SumOfBestTwo,
        mode => refuse!(Rule, "groupSelectMode is {mode}, but must be 0 (maximum) or 1 (sum of the top two)"),
    };
    require!(size >= rank.members(), "groupSelectMode 1 sums a group's top two experts, but each group has one");
    // Groups that exclude nothing, or that are single experts, go to a kernel without groups.
    let padded = count * size.next_multiple_of(SORTED_RUN);
    require!(
        kept == count || size == 1 || padded <= MAX_EXPERTS,
        "{count} groups, each padded to a multiple of {SORTED_RUN}, hold {padded} experts, and at most {MAX_EXPERTS} fit"
    );
    Ok(Groups { count, size, kept, rank })
}
