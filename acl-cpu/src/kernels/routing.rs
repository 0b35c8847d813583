//! Choosing experts for tokens, and sorting those choices by expert.
//!
//! A *slot* is one choice of one token, numbered token by token.

use std::ops::Range;

use super::dtype::Dtype;
use super::sort::{Order, Sorter};

/// Each row's `k` likeliest experts, likeliest first and the lower id of equals, with their probabilities: under the
/// softmax of the whole row or, if `renormalise`, of the chosen logits alone.
pub fn choose_experts(logits: &[f32], experts: usize, k: usize, renormalise: bool, ids: &mut [i32]) -> Vec<f32> {
    let (mut sorter, mut weights) = (Sorter::default(), Vec::with_capacity(ids.len()));
    for (logits, ids) in logits.chunks_exact(experts).zip(ids.chunks_exact_mut(k)) {
        let chosen = sorter.first(Dtype::F32, bytemuck::cast_slice(logits), k, Order::LARGEST);
        let odds = |expert: usize| (logits[expert] - logits[chosen[0]]).exp();
        let total: f32 = if renormalise { chosen.iter().map(|&e| odds(e)).sum() } else { (0..experts).map(odds).sum() };
        weights.extend(chosen.iter().map(|&expert| odds(expert) / total));
        ids.iter_mut().zip(chosen).for_each(|(id, &expert)| *id = expert as i32);
    }
    weights
}

/// Experts in `count` runs of `size`, of which a token may use the best `kept`.
#[derive(Clone, Copy)]
pub struct Groups {
    pub count: usize,
    pub size: usize,
    pub kept: usize,
    pub rank: GroupRank,
}

/// Which of its experts' scores stand for a group.
#[derive(Clone, Copy)]
pub enum GroupRank {
    Best,
    SumOfBestTwo,
}

impl GroupRank {
    /// How many scores it sums.
    pub fn members(self) -> usize {
        match self {
            Self::Best => 1,
            Self::SumOfBestTwo => 2,
        }
    }
}

/// Each row's `k` best experts within its best groups, by score plus bias, best first and the lower id of equals. Gives
/// their scores without the bias.
pub fn choose_within_groups(
    scores: &[f32],
    bias: Option<&[f32]>,
    groups: Groups,
    k: usize,
    ids: &mut [i32],
) -> Vec<f32> {
    fn best<'a>(sorter: &'a mut Sorter, values: &[f32], count: usize) -> &'a [usize] {
        sorter.first(Dtype::F32, bytemuck::cast_slice(values), count, Order::LARGEST)
    }
    let Groups { count, size, kept, rank } = groups;
    let (mut sorter, mut chosen_scores) = (Sorter::default(), Vec::with_capacity(ids.len()));
    let (mut biased, mut merits, mut kept_groups, mut candidates) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (scores, ids) in scores.chunks_exact(count * size).zip(ids.chunks_exact_mut(k)) {
        scores.clone_into(&mut biased);
        biased.iter_mut().zip(bias.unwrap_or_default()).for_each(|(score, bias)| *score += bias);

        let merit = |group: &[f32]| best(&mut sorter, group, rank.members()).iter().map(|&i| group[i]).sum::<f32>();
        merits.clear();
        merits.extend(biased.chunks_exact(size).map(merit));
        best(&mut sorter, &merits, kept).clone_into(&mut kept_groups);
        kept_groups.sort_unstable();

        candidates.clear();
        candidates.extend(kept_groups.iter().flat_map(|group| &biased[group * size..][..size]));
        for (id, candidate) in ids.iter_mut().zip(best(&mut sorter, &candidates, k)) {
            let expert = kept_groups[candidate / size] * size + candidate % size;
            *id = expert as i32;
            chosen_scores.push(scores[expert]);
        }
    }
    chosen_scores
}

/// The `(expert, slot)` of each slot whose expert is in `experts`, sorted.
pub fn sort_by_expert(ids: &[i32], experts: Range<i64>) -> Vec<(u32, u32)> {
    let slots = ids.iter().zip(0..).filter(|(id, _)| experts.contains(&i64::from(**id)));
    let mut sorted: Vec<_> = slots.map(|(&id, slot)| (id as u32, slot)).collect();
    sorted.sort_unstable_by_key(|&(expert, slot)| u64::from(expert) << 32 | u64::from(slot));
    sorted
}

/// The slots of each expert that has any, from the result of [`sort_by_expert`].
pub fn groups(sorted: &[(u32, u32)]) -> impl Iterator<Item = (usize, &[(u32, u32)])> {
    sorted.chunk_by(|a, b| a.0 == b.0).map(|group| (group[0].0 as usize, group))
}
