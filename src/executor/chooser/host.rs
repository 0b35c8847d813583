//! The plain twin of the device's sampler: one row of logits at a time, on the host.

use super::filter::{Candidate, first_past, keep_top_k, keep_top_p, likeliest_first, total};
use super::{Adjustment, Choice, Penalties, Unseen};

/// The token, or `None` if `logits` are no distribution. `earlier` holds the tokens that are [`Unseen::OnDevice`].
pub(super) fn choose(logits: &[f32], choice: &Choice, earlier: &[i32]) -> Option<u32> {
    let mut candidates: Vec<_> = (0..).zip(logits).map(|(id, &score)| Candidate { id, score }).collect();
    for token in with_unseen(choice, earlier) {
        if let Some(candidate) = candidates.get_mut(token.id as usize) {
            candidate.score = adjusted(candidate.score, &token, choice.penalties);
        }
    }
    if candidates.iter().any(|candidate| candidate.score.is_nan()) {
        return None;
    }
    if let Some(mask) = &choice.mask {
        candidates.retain(|candidate| mask.allows(candidate.id));
    }
    let best = candidates.iter().copied().min_by(likeliest_first).filter(|best| best.score.is_finite())?;
    match choice.kept() {
        Some(1) => return Some(best.id),
        Some(k) => keep_top_k(&mut candidates, k),
        None => {}
    }
    for candidate in &mut candidates {
        candidate.score = ((candidate.score - best.score) / choice.temperature).exp();
    }
    if choice.top_p < 1.0 {
        keep_top_p(&mut candidates, choice.top_p.into());
    }
    candidates.retain(|candidate| candidate.score >= choice.min_p);
    Some(first_past(&candidates, choice.number * total(&candidates)).map_or(best.id, |index| candidates[index].id))
}

fn with_unseen(choice: &Choice, earlier: &[i32]) -> Vec<Adjustment> {
    let mut tokens = choice.adjustments.clone();
    for unseen in &choice.unseen {
        let id = match *unseen {
            Unseen::Known(id) => id,
            Unseen::OnDevice(index) => earlier[index] as u32,
        };
        match tokens.iter_mut().find(|token| token.id == id) {
            Some(token) => token.times_output += 1,
            None => tokens.push(Adjustment { id, times_output: 1, ..Adjustment::default() }),
        }
    }
    tokens
}

fn adjusted(mut logit: f32, token: &Adjustment, penalties: Penalties) -> f32 {
    logit += token.addend();
    if token.is_in_prompt || token.times_output > 0 {
        logit = if logit < 0.0 { logit * penalties.repetition } else { logit / penalties.repetition };
    }
    if token.times_output > 0 {
        logit -= penalties.frequency * token.times_output as f32 + penalties.presence;
    }
    logit
}
