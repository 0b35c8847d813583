//! DeepSeek's routing, where the order of the logits does not tell which experts tie: a bias is added to their
//! sigmoids, and two groups can tie although none of their experts do.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::acl::DType;
use crate::checkpoint::spec::MlpSpec;
use crate::checkpoint::{Checkpoint, FloatType, Router};

/// The dump's metadata key.
pub(super) const KEY: &str = "grouped_routing";
/// Room for a sigmoid and a sum in f32, in which this router works whatever the model's dtype.
const SCORE_ERROR: f64 = 1e-5;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct GroupedRouting {
    groups: usize,
    top_groups: usize,
    /// By the name of the block of experts.
    biases: HashMap<String, Vec<f64>>,
}

fn sigmoid(logit: f64) -> f64 {
    1.0 / (1.0 + (-logit).exp())
}

fn sum_of_best_two(scores: &[f64]) -> f64 {
    let mut scores = scores.to_vec();
    scores.sort_by(|a, b| b.total_cmp(a));
    scores.iter().take(2).sum()
}

/// The indices of the `count` largest `scores`, best first.
pub(crate) fn best(scores: impl Iterator<Item = f64>, count: usize) -> Vec<usize> {
    let mut ranked: Vec<_> = scores.enumerate().collect();
    ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    ranked.into_iter().take(count).map(|(index, _)| index).collect()
}

impl GroupedRouting {
    /// `None` if the model chooses its experts by softmax, or has none.
    pub(crate) fn of(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let router = checkpoint.config().moe.as_ref().map(|moe| moe.router);
        let Some(Router::GroupedSigmoid { groups, kept_groups, .. }) = router else { return Ok(None) };
        let mut biases = HashMap::new();
        for layer in checkpoint.config().spec().layers {
            let MlpSpec::Sparse(block) = layer.mlp else { continue };
            let Some(name) = &block.choice_bias else { continue };
            let bias = checkpoint.weights().get(name)?;
            let dtype = match bias.float_type()? {
                FloatType::F16 => DType::F16,
                FloatType::Bf16 => DType::Bf16,
                FloatType::F32 => DType::F32,
            };
            biases.insert(block.path, dtype.decode(bias.bytes()).into_iter().map(f64::from).collect());
        }
        Ok(Some(Self { groups, top_groups: kept_groups, biases }))
    }

    /// The `count` experts that the router of `block` chooses from `logits`, best first.
    pub(crate) fn choose(&self, block: &str, logits: &[f32], count: usize) -> Vec<usize> {
        let scores =
            Vec::from_iter(logits.iter().zip(&self.biases[block]).map(|(&logit, bias)| sigmoid(logit.into()) + bias));
        let size = scores.len() / self.groups;
        let kept = best(scores.chunks(size).map(sum_of_best_two), self.top_groups);
        let score = |expert: usize| if kept.contains(&(expert / size)) { scores[expert] } else { f64::NEG_INFINITY };
        best((0..scores.len()).map(score), count)
    }

    /// Whether it describes the router of `block`, which has so many `experts`.
    pub(super) fn covers(&self, block: &str, experts: usize) -> bool {
        (1..=self.groups).contains(&self.top_groups)
            && experts.is_multiple_of(self.groups)
            && self.biases.get(block).is_some_and(|bias| bias.len() == experts)
    }

    /// Whether the router of `block`, which is [covered](Self::covers), could make `choice` from the golden `logits`, if
    /// that row has the relative L2 error `noise`.
    pub(crate) fn could_choose(&self, block: &str, choice: &[f32], logits: &[f32], noise: f64) -> bool {
        let chosen: Vec<_> = (0..logits.len()).filter(|&expert| choice.contains(&(expert as f32))).collect();
        if chosen.len() != choice.len() {
            return false;
        }
        // Two logits may close the same gap as in `Swap::is_near_tie`.
        let mean_square = logits.iter().map(|&logit| f64::from(logit).powi(2)).sum::<f64>() / logits.len() as f64;
        let logit_error = noise * (mean_square / 2.0).sqrt();
        let [low, high] = [-1.0, 1.0].map(|sign| {
            let score = |(&logit, bias)| sigmoid(f64::from(logit) + sign * logit_error) + bias + sign * SCORE_ERROR;
            logits.iter().zip(&self.biases[block]).map(score).collect::<Vec<f64>>()
        });
        let weakest_chosen = chosen.iter().map(|&expert| high[expert]).fold(f64::INFINITY, f64::min);

        let size = logits.len() / self.groups;
        let groups = (0..self.groups).map(|group| group * size..(group + 1) * size).map(|experts| Group {
            low: sum_of_best_two(&low[experts.clone()]),
            high: sum_of_best_two(&high[experts.clone()]),
            is_used: chosen.iter().any(|expert| experts.contains(expert)),
            would_intrude: experts.filter(|expert| !chosen.contains(expert)).any(|expert| low[expert] > weakest_chosen),
        });
        let groups: Vec<_> = groups.collect();
        // Some group is the weakest of those kept, and its score divides them from the others.
        groups.iter().map(|group| group.high).any(|cut| {
            let must_stay = |group: &&Group| group.is_used || group.low > cut;
            let may_stay = |group: &&Group| !group.would_intrude && group.high >= cut;
            let counts = groups.iter().filter(must_stay).count()..=groups.iter().filter(may_stay).count();
            groups.iter().filter(must_stay).all(|group| may_stay(&group)) && counts.contains(&self.top_groups)
        })
    }
}

struct Group {
    /// The bounds of its score.
    low: f64,
    high: f64,
    /// Whether it has a chosen expert.
    is_used: bool,
    /// Whether it has an expert that was not chosen and surely beats one that was.
    would_intrude: bool,
}

/// Shares out the sum of one token's `weights` among the experts `ids`, as the router would have if it had chosen them.
pub(crate) fn reweigh(weights: &mut [f32], ids: &[f32], logits: &[f32]) {
    let scores = ids.iter().map(|&id| logits.get(id as usize).map_or(f64::NAN, |&logit| sigmoid(logit.into())));
    let scale = f64::from(weights.iter().sum::<f32>()) / scores.clone().sum::<f64>();
    weights.iter_mut().zip(scores).for_each(|(weight, score)| *weight = (score * scale) as f32);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For groups of two, with a bias that brings each expert to its score from a logit of 1 or -1.
    fn could_choose(scores: &[f64], top_groups: usize, choice: &[f32], noise: f64) -> bool {
        let logits: Vec<f32> = [1.0, -1.0].into_iter().cycle().take(scores.len()).collect();
        let bias = scores.iter().zip(&logits).map(|(score, &logit)| score - sigmoid(logit.into())).collect();
        let routing = GroupedRouting { groups: scores.len() / 2, top_groups, biases: [("mlp".into(), bias)].into() };
        assert!(routing.covers("mlp", scores.len()));
        routing.could_choose("mlp", choice, &logits, noise)
    }

    #[test]
    fn experts_tie_by_their_biased_scores_and_not_by_their_logits() {
        let allows = |choice: [f32; 2], noise| could_choose(&[0.9, 0.499, 0.5, 0.1], 2, &choice, noise);
        assert!(allows([2.0, 0.0], 0.0) && allows([0.0, 1.0], 0.01) && !allows([0.0, 1.0], 0.0));
        let wrong = [[0.0, 3.0], [1.0, 2.0], [0.0, 0.0], [0.0, 4.0], [0.0, -1.0]];
        assert_eq!(wrong.map(|choice| allows(choice, 0.01)), [false; 5]);
    }

    #[test]
    fn groups_tie_although_their_experts_do_not() {
        let allows = |choice: [f32; 2], noise| could_choose(&[0.9, 0.1, 0.5, 0.499, 0.95, 0.0], 1, &choice, noise);
        assert!(allows([0.0, 1.0], 0.0) && allows([2.0, 3.0], 0.01) && !allows([2.0, 3.0], 0.0));
        assert_eq!([[4.0, 5.0], [0.0, 2.0], [4.0, 0.0]].map(|choice| allows(choice, 0.01)), [false; 3]);
    }

    #[test]
    fn a_kept_group_need_not_be_used_but_must_not_hold_a_better_expert() {
        let with_rival = |rival| [0.9, 0.6, 0.55, 0.45, 0.8, rival];
        assert!(could_choose(&with_rival(0.1), 2, &[0.0, 1.0], 0.01));
        assert!(!could_choose(&with_rival(0.3), 2, &[0.0, 1.0], 0.01));
    }

    #[test]
    fn weights_follow_the_ids_and_keep_their_sum() {
        let mut weights = [2.0, 0.5];
        reweigh(&mut weights, &[2.0, 0.0], &[0.0, 9.0, 3f32.ln()]);
        approx::assert_relative_eq!(weights[..], [1.5, 1.0]);
    }
}
