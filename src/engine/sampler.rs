//! Chooses the next token from what the device sent back, with transformers' meaning and order of the settings:
//! repetition penalty, temperature, top-k, top-p, min-p.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Error, Result};

/// Above this, selecting on the device saves little over downloading the row.
const MAX_DEVICE_TOP_K: usize = 1024;

/// A request's sampling settings, with the model's defaults filled in.
#[derive(Debug, Clone, Copy)]
pub(super) struct Sampling {
    pub temperature: f32,
    /// At least 1, and less than the vocabulary.
    pub top_k: Option<usize>,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
}

impl Sampling {
    pub fn check(&self) -> Result<()> {
        let check = |name, value: f32, is_valid: bool, expected| {
            if is_valid { Ok(()) } else { Err(Error::BadSetting { name, value: value.to_string(), expected }) }
        };
        let Self { temperature, top_p, min_p, repetition_penalty: penalty, .. } = *self;
        check("temperature", temperature, (0.0..f32::INFINITY).contains(&temperature), "0 (greedy) or more")?;
        check("top_p", top_p, top_p > 0.0 && top_p <= 1.0, "above 0 and at most 1")?;
        check("min_p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1")?;
        check("repetition_penalty", penalty, (1e-6..=1e6).contains(&penalty), "from 1e-6 to 1e6, where 1 is off")
    }

    fn is_greedy(&self) -> bool {
        self.temperature == 0.0 || self.top_k == Some(1)
    }
}

/// The least that a sampler must see of a row of logits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    Best,
    Top(usize),
    Row,
}

/// The answer to a [`Need`].
#[derive(Debug, Clone, Copy)]
pub(super) enum Logits<'a> {
    Best(u32),
    /// The largest logits and their tokens: at least as many as were asked for.
    Top {
        values: &'a [f32],
        ids: &'a [i64],
    },
    Row(&'a [f32]),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Candidate {
    id: u32,
    /// A logit at first, and after the softmax a probability relative to the likeliest token's.
    score: f32,
}

/// One request's settings and random numbers.
#[derive(Debug)]
pub(super) struct Sampler {
    settings: Sampling,
    /// Named, so that a seed keeps its meaning across releases. One number is drawn per token, so neither batching
    /// nor preemption changes what a request draws.
    random: ChaCha8Rng,
}

impl Sampler {
    pub fn new(settings: Sampling, seed: Option<u64>) -> Self {
        Self { settings, random: seed.map_or_else(rand::make_rng, ChaCha8Rng::seed_from_u64) }
    }

    pub fn need(&self) -> Need {
        match self.settings.top_k {
            _ if self.settings.repetition_penalty != 1.0 => Need::Row,
            _ if self.settings.is_greedy() => Need::Best,
            Some(k) if k <= MAX_DEVICE_TOP_K => Need::Top(k),
            _ => Need::Row,
        }
    }

    /// Picks the token that follows `history`. `candidates` is scratch space.
    pub fn sample(&mut self, logits: Logits, history: &[u32], candidates: &mut Vec<Candidate>) -> Result<u32> {
        candidates.clear();
        match logits {
            Logits::Best(id) => return Ok(id),
            Logits::Top { values, ids } => {
                candidates.extend(ids.iter().zip(values).map(|(&id, &score)| Candidate { id: id as u32, score }));
            }
            Logits::Row(row) => {
                candidates.extend((0..).zip(row).map(|(id, &score)| Candidate { id, score }));
                penalise(candidates, row, history, self.settings.repetition_penalty);
            }
        }
        let best = candidates.iter().copied().min_by(likeliest_first).filter(|best| best.score.is_finite());
        let Some(best) = best.filter(|_| !candidates.iter().any(|candidate| candidate.score.is_nan())) else {
            return Err(Error::NonFiniteLogits { position: history.len() - 1 });
        };
        if self.settings.is_greedy() {
            return Ok(best.id);
        }

        if let Some(k) = self.settings.top_k {
            keep_top_k(candidates, k);
        }
        for candidate in candidates.iter_mut() {
            candidate.score = ((candidate.score - best.score) / self.settings.temperature).exp();
        }
        if self.settings.top_p < 1.0 {
            keep_top_p(candidates, self.settings.top_p.into());
        }
        candidates.retain(|candidate| candidate.score >= self.settings.min_p);

        let point = self.random.random::<f64>() * total(candidates);
        Ok(first_past(candidates, point).map_or(best.id, |index| candidates[index].id))
    }
}

/// Reads from `row`, so that a token is penalised once however often it has appeared.
fn penalise(candidates: &mut [Candidate], row: &[f32], history: &[u32], penalty: f32) {
    if penalty == 1.0 {
        return;
    }
    for &id in history {
        let logit = row[id as usize];
        candidates[id as usize].score = if logit < 0.0 { logit * penalty } else { logit / penalty };
    }
}

/// Ties go to the lower id, since a device may return them in any order.
fn likeliest_first(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.score.total_cmp(&a.score).then(a.id.cmp(&b.id))
}

fn keep_top_k(candidates: &mut Vec<Candidate>, k: usize) {
    if k < candidates.len() {
        candidates.select_nth_unstable_by(k, likeliest_first);
        candidates.truncate(k);
    }
    candidates.sort_unstable_by(likeliest_first);
}

/// Keeps the fewest likeliest tokens that hold the share `p` of the probability.
fn keep_top_p(candidates: &mut Vec<Candidate>, p: f64) {
    let total = total(candidates);
    // Tokens below this hold under 1 - p even together, and dropping them first spares sorting a whole vocabulary.
    let negligible = (1.0 - p) * total / candidates.len() as f64;
    candidates.retain(|candidate| f64::from(candidate.score) >= negligible);
    candidates.sort_unstable_by(likeliest_first);
    if let Some(last) = first_past(candidates, (p * total).next_down()) {
        candidates.truncate(last + 1);
    }
}

fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.score)).sum()
}

/// Where the running sum of the scores first exceeds `point`.
fn first_past(candidates: &[Candidate], point: f64) -> Option<usize> {
    let mut sum = 0.0;
    candidates.iter().position(|candidate| {
        sum += f64::from(candidate.score);
        sum > point
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Sampling = Sampling { temperature: 1.0, top_k: None, top_p: 1.0, min_p: 0.0, repetition_penalty: 1.0 };
    const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn draws(settings: Sampling, logits: Logits, history: &[u32], count: usize) -> Vec<u32> {
        let (mut sampler, mut scratch) = (Sampler::new(settings, Some(1)), Vec::new());
        (0..count).map(|_| sampler.sample(logits, history, &mut scratch).unwrap()).collect()
    }

    /// Each token's count must be within four standard deviations of its share of `weights`.
    #[track_caller]
    fn assert_follows(settings: Sampling, history: &[u32], weights: [f64; 5]) {
        const DRAWS: usize = 20_000;
        let tokens = draws(settings, Logits::Row(&PROBABILITIES.map(f32::ln)), history, DRAWS);
        for (id, weight) in (0..).zip(weights) {
            let p = weight / weights.iter().sum::<f64>();
            let (count, expected) = (tokens.iter().filter(|&&token| token == id).count() as f64, p * DRAWS as f64);
            assert!((count - expected).abs() <= 4.0 * (expected * (1.0 - p)).sqrt(), "{id}: {count}, not {expected}");
        }
    }

    #[test]
    fn draws_follow_each_setting() {
        assert_follows(PLAIN, &[0], [0.1, 0.4, 0.05, 0.3, 0.15]);
        assert_follows(Sampling { temperature: 0.5, ..PLAIN }, &[0], [0.01, 0.16, 0.0025, 0.09, 0.0225]);
        assert_follows(Sampling { top_k: Some(2), ..PLAIN }, &[0], [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_follows(Sampling { top_p: 0.75, ..PLAIN }, &[0], [0.0, 0.4, 0.0, 0.3, 0.15]);
        assert_follows(Sampling { min_p: 0.2, ..PLAIN }, &[0], [0.1, 0.4, 0.0, 0.3, 0.15]);
        // Doubling a negative logit squares the probability, once for a token seen twice.
        assert_follows(Sampling { repetition_penalty: 2.0, ..PLAIN }, &[1, 1, 3], [0.1, 0.16, 0.05, 0.09, 0.15]);
    }

    #[test]
    fn top_p_sees_the_distribution_after_temperature_and_top_k() {
        assert_follows(Sampling { top_k: Some(3), top_p: 0.75, ..PLAIN }, &[0], [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_follows(Sampling { temperature: 0.5, top_p: 0.75, ..PLAIN }, &[0], [0.0, 0.16, 0.0, 0.09, 0.0]);
    }

    #[test]
    fn extreme_settings_pick_the_likeliest() {
        let tiny = f32::MIN_POSITIVE;
        for settings in [Sampling { temperature: tiny, ..PLAIN }, Sampling { top_p: tiny, ..PLAIN }] {
            assert_follows(settings, &[0], [0.0, 1.0, 0.0, 0.0, 0.0]);
        }
        assert_follows(Sampling { min_p: 1.0, ..PLAIN }, &[0], [0.0, 1.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn the_penalty_divides_positive_logits_also_when_greedy() {
        let settings = Sampling { temperature: 0.0, repetition_penalty: 1.5, ..PLAIN };
        assert_eq!(Sampler::new(settings, None).need(), Need::Row);
        assert_eq!(draws(settings, Logits::Row(&[3.0, 2.5, 1.0]), &[0], 1), [1]);
    }

    #[test]
    fn a_wider_top_k_with_ties_in_another_order_draws_the_same() {
        let settings = Sampling { top_k: Some(3), ..PLAIN };
        let top = Logits::Top { values: &[2.0, 1.0, 1.0, 0.5], ids: &[4, 3, 0, 1] };
        assert_eq!(
            draws(settings, top, &[0], 100),
            draws(settings, Logits::Row(&[1.0, 0.5, 0.0, 1.0, 2.0]), &[0], 100)
        );
    }

    #[test]
    fn logits_that_are_no_distribution_are_an_error() {
        for row in [[1.0, f32::NAN], [1.0, -f32::NAN], [1.0, f32::INFINITY], [f32::NEG_INFINITY; 2]] {
            let result = Sampler::new(PLAIN, None).sample(Logits::Row(&row), &[0, 1], &mut Vec::new());
            assert!(matches!(result, Err(Error::NonFiniteLogits { position: 1 })), "{row:?}");
        }
        assert_eq!(draws(PLAIN, Logits::Row(&[f32::NEG_INFINITY, 0.0]), &[0], 10), [1; 10]);
    }
}
