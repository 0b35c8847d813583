//! Log-probabilities under the model's own distribution, before any sampling setting.

use super::filter::{keep_top_k, likeliest_first};
use super::{Candidate, Logits, list};
use crate::engine::output::TokenLogprobs;

/// `token` was sampled from `logits`, which were read for log-probabilities.
pub(super) fn of(logits: &Logits, token: u32, alternatives: usize, candidates: &mut Vec<Candidate>) -> TokenLogprobs {
    list(logits, candidates);
    let best = candidates.iter().map(|candidate| candidate.score).fold(f32::NEG_INFINITY, f32::max);
    let best_logprob = match logits {
        Logits::Top { best_logprob: Some(logprob), .. } => *logprob,
        Logits::Row(row) => -row.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32,
        _ => unreachable!("an answer is of the kind that was read"),
    };
    let logprob_of = |candidate: &Candidate| candidate.score - best + best_logprob;
    let logprob = logprob_of(&candidates[candidates.partition_point(|candidate| candidate.id < token)]);

    keep_top_k(candidates, alternatives);
    candidates.sort_unstable_by(likeliest_first);
    TokenLogprobs { logprob, top: candidates.iter().map(|candidate| (candidate.id, logprob_of(candidate))).collect() }
}
