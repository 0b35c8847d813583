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
