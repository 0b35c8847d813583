//! What is particular to the taps of a mixture of experts: a choice is a set, and it can nearly tie.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// For each of one token's golden experts, the slot of ours that stands for it: the same expert if we chose it, else
/// the best of those that the reference did not choose.
pub(crate) fn match_slots(ours: &[f32], golden: &[f32]) -> Vec<usize> {
    let same: Vec<_> = golden.iter().map(|id| ours.iter().position(|own| own == id)).collect();
    let mut spare = (0..ours.len()).filter(|&slot| !same.contains(&Some(slot)));
    same.iter().map(|slot| slot.or_else(|| spare.next()).unwrap_or(0)).collect()
}

/// An expert of the reference's that we replaced by another.
#[derive(Clone, Copy, Debug)]
pub(super) struct Swap {
    pub(super) golden: usize,
    /// As the device gave it, so perhaps no expert at all.
    pub(super) ours: i64,
    /// Whether `ours` fills another slot too.
    pub(super) repeated: bool,
}

impl Swap {
    pub(super) fn all(ours: &[f32], golden: &[f32]) -> Vec<Self> {
        let pairs = golden.iter().zip(match_slots(ours, golden)).map(|(&golden, slot)| (golden, ours[slot]));
        let swap = |(golden, own): (f32, f32)| Self {
            golden: golden as usize,
            ours: own as i64,
            repeated: ours.iter().filter(|&&id| id == own).count() > 1,
        };
        pairs.filter(|(golden, own)| golden != own).map(swap).collect()
    }

    /// Whether the two golden logits are close enough to change places, if the row of `logits` has the relative L2
    /// error `noise` and each is then rounded by up to `roundoff` of itself.
    pub(super) fn is_near_tie(&self, logits: &[f32], noise: f64, roundoff: f64) -> bool {
        let logit = |expert: usize| logits.get(expert).copied().map(f64::from);
        let ours = usize::try_from(self.ours).ok().filter(|_| !self.repeated).and_then(logit);
        let Some((golden, ours)) = logit(self.golden).zip(ours) else { return false };
        let mean_square = logits.iter().map(|&logit| f64::from(logit).powi(2)).sum::<f64>() / logits.len() as f64;
        golden - ours <= noise * (2.0 * mean_square).sqrt() + roundoff * (golden.abs() + ours.abs())
    }
}

/// The mean error of each expert's tokens. `tokens` holds each token's experts and its error.
pub(super) fn mean_by_expert(tokens: impl Iterator<Item = (Vec<f32>, f64)>) -> Vec<(usize, f64)> {
    let mut errors = BTreeMap::<usize, Vec<f64>>::new();
    for (ids, error) in tokens {
        ids.into_iter().for_each(|id| errors.entry(id as usize).or_default().push(error));
    }
    errors.into_iter().map(|(expert, errors)| (expert, errors.iter().sum::<f64>() / errors.len() as f64)).collect()
}

/// The experts that best explain which tokens fail: used by most of those that do, and least by those that do not.
pub(super) struct Blame {
    /// More than one if the same tokens use them.
    pub(super) experts: Vec<usize>,
    pub(super) failing_users: usize,
    pub(super) passing_users: usize,
}

impl Blame {
    /// `tokens` holds each token's experts and whether it fails.
    pub(super) fn assign(tokens: impl Iterator<Item = (Vec<f32>, bool)>) -> Option<Self> {
        let mut users = BTreeMap::<usize, (usize, Reverse<usize>)>::new();
        for (ids, fails) in tokens {
            for id in ids {
                let (failing, Reverse(passing)) = users.entry(id as usize).or_default();
                *(if fails { failing } else { passing }) += 1;
            }
        }
        let best @ (failing_users, Reverse(passing_users)) = *users.values().max()?;
        let experts = users.iter().filter(|&(_, &count)| count == best).map(|(&id, _)| id).collect();
        Some(Self { experts, failing_users, passing_users })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choices_are_sets() {
        assert!(Swap::all(&[5.0, 2.0], &[2.0, 5.0]).is_empty());
        assert_eq!(match_slots(&[5.0, 7.0, 2.0], &[2.0, 5.0, 1.0]), [2, 0, 1]);
    }

    #[test]
    fn only_close_logits_of_real_and_distinct_experts_tie() {
        let logits = [2.0, 1.0, 0.999, -1.0];
        let ties = |ours: [f32; 2]| Swap::all(&ours, &[0.0, 1.0])[0].is_near_tie(&logits, 0.01, 0.004);
        assert!(ties([0.0, 2.0]));
        assert_eq!([[0.0, 3.0], [1.0, 2.0], [0.0, 0.0], [0.0, 4.0], [0.0, -1.0]].map(ties), [false; 5]);
    }
}
