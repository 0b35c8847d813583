//! Top-k and top-p in linear time. Each finds the last token that it keeps by selection in a copy, so candidates stay
//! in the order of their ids, and a draw does not depend on the selection's algorithm.

use std::cmp::Ordering;

#[derive(Debug, Clone, Copy)]
pub(super) struct Candidate {
    pub id: u32,
    /// A logit at first, and after the softmax a probability relative to the likeliest token's.
    pub score: f32,
}

/// Ties go to the lower id, since a device may return them in any order.
pub(super) fn likeliest_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.score.total_cmp(&a.score).then(a.id.cmp(&b.id))
}

pub(super) fn keep_top_k(candidates: &mut Vec<Candidate>, k: usize) {
    if k == 0 {
        candidates.clear();
    } else if k < candidates.len() {
        keep_up_to(candidates, |copy| *copy.select_nth_unstable_by(k - 1, likeliest_first).1);
    }
}

/// Keeps the fewest likeliest tokens that hold the share `p` of the probability.
pub(super) fn keep_top_p(candidates: &mut Vec<Candidate>, p: f64) {
    let all = total(candidates);
    // Tokens below this hold under 1 - p even together. They are most of a vocabulary.
    let negligible = (1.0 - p) * all / candidates.len() as f64;
    candidates.retain(|candidate| f64::from(candidate.score) >= negligible);
    keep_up_to(candidates, |mut undecided| {
        let mut lacking = p * all;
        while undecided.len() > 1 {
            let middle = undecided.len() / 2;
            undecided.select_nth_unstable_by(middle, likeliest_first);
            let (likelier, rest) = undecided.split_at_mut(middle);
            let held = total(likelier);
            if held >= lacking {
                undecided = likelier;
            } else {
                lacking -= held;
                undecided = rest;
            }
        }
        undecided[0]
    });
}

/// Drops what is less likely than the candidate that `find_last` picks from a copy, which it may reorder.
fn keep_up_to(candidates: &mut Vec<Candidate>, find_last: impl FnOnce(&mut [Candidate]) -> Candidate) {
    let count = candidates.len();
    candidates.extend_from_within(..);
    let last = find_last(&mut candidates[count..]);
    candidates.truncate(count);
    candidates.retain(|candidate| likeliest_first(candidate, &last).is_le());
}

pub(super) fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.score)).sum()
}

/// Where the running sum of the scores first exceeds `point`.
pub(super) fn first_past(candidates: &[Candidate], point: f64) -> Option<usize> {
    let mut sum = 0.0;
    candidates.iter().position(|candidate| {
        sum += f64::from(candidate.score);
        sum > point
    })
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn top_p_by_selection_keeps_what_sorting_keeps() {
        let mut random = ChaCha8Rng::seed_from_u64(4);
        for (count, p) in [(1, 0.5), (2, 0.5), (7, 0.3), (1000, 0.001), (1000, 0.999), (151_936, 0.95)] {
            // Whole numbers, so that sums are exact and ties common.
            let mut kept: Vec<_> =
                (0..count).map(|id| Candidate { id, score: random.random_range(1..50) as f32 }).collect();
            let mut sorted = kept.clone();
            sorted.sort_by(likeliest_first);
            sorted.truncate(first_past(&sorted, (p * total(&sorted)).next_down()).unwrap() + 1);
            sorted.sort_by_key(|candidate| candidate.id);
            keep_top_p(&mut kept, p);
            assert!(kept.iter().map(|kept| kept.id).eq(sorted.iter().map(|sorted| sorted.id)), "{count} at {p}");
        }
    }
}
