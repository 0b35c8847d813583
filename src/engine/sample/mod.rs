//! Chooses the next token from what the device sent back. The settings apply in transformers' order: logit bias,
//! repetition penalty, frequency and presence penalties (vLLM's), a constraint, temperature, top-k, top-p, min-p.

mod adjust;
mod filter;
mod logprobs;
#[cfg(test)]
mod tests;

use std::fmt;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::adjust::Adjustments;
pub(super) use self::filter::Candidate;
use self::filter::{first_past, keep_top_k, keep_top_p, likeliest_first, total};
use super::output::TokenLogprobs;
use crate::executor::{Logits, Read};
use crate::{Error, Result};

/// Above this, selecting on the device saves little over downloading the row.
const MAX_DEVICE_TOP_K: usize = 1024;

/// A request's sampling settings, with the model's defaults filled in.
#[derive(Debug, Clone)]
pub(super) struct Sampling {
    pub vocab_size: usize,
    pub temperature: f32,
    /// At least 1, and less than the vocabulary.
    pub top_k: Option<usize>,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    /// How many alternatives go with each token's log-probability, if that is wanted.
    pub logprobs: Option<usize>,
    /// This many tokens are sampled before any of `stop_tokens`, which ascend.
    pub min_tokens: usize,
    pub stop_tokens: Vec<u32>,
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
        check("repetition_penalty", penalty, (1e-6..=1e6).contains(&penalty), "from 1e-6 to 1e6, where 1 is off")?;
        check("presence_penalty", self.presence_penalty, self.presence_penalty.abs() <= 2.0, "from -2 to 2")?;
        check("frequency_penalty", self.frequency_penalty, self.frequency_penalty.abs() <= 2.0, "from -2 to 2")?;
        for &(_, bias) in &self.logit_bias {
            check("logit_bias", bias, bias.abs() <= 100.0, "from -100 to 100 for each token")?;
        }
        check_alternatives("logprobs", self.logprobs)
    }

    fn is_greedy(&self) -> bool {
        self.temperature == 0.0 || self.top_k == Some(1)
    }
}

/// Refuses to report more alternatives for a token than the device selects.
pub(super) fn check_alternatives(name: &'static str, count: Option<usize>) -> Result<()> {
    match count.filter(|&count| count > MAX_DEVICE_TOP_K) {
        Some(count) => Err(Error::BadSetting { name, value: count.to_string(), expected: "at most 1024" }),
        None => Ok(()),
    }
}

/// Replaces `candidates` with `logits`, in the order of their ids.
fn list(logits: &Logits, candidates: &mut Vec<Candidate>) {
    candidates.clear();
    match logits {
        Logits::NotANumber => {}
        &Logits::Best(id) => candidates.push(Candidate { id, score: 0.0 }),
        Logits::Top { tokens, .. } => {
            candidates.extend(tokens.iter().map(|&(id, score)| Candidate { id, score }));
            candidates.sort_unstable_by_key(|candidate| candidate.id);
        }
        Logits::Row(row) => candidates.extend((0..).zip(row.iter()).map(|(id, &score)| Candidate { id, score })),
    }
}

/// A rule for which tokens may come next.
pub(super) trait Constraint: fmt::Debug + Send {
    /// Drops the candidates that may not, and fails if that is all of them.
    fn filter(&mut self, candidates: &mut Vec<Candidate>) -> Result<()>;
    fn accept(&mut self, token: u32) -> Result<()>;
    /// Whether the output is complete, and not even a stop token can follow.
    fn is_exhausted(&self) -> bool;
}

/// One request's settings, random numbers and token counts.
#[derive(Debug)]
pub(super) struct Sampler {
    settings: Sampling,
    adjustments: Adjustments,
    constraint: Option<Box<dyn Constraint>>,
    /// Named, so that a seed keeps its meaning across releases. One number is drawn per token, so neither batching
    /// nor preemption changes what a request draws.
    random: ChaCha8Rng,
}

impl Sampler {
    pub fn new(settings: Sampling, seed: Option<u64>, prompt: &[u32]) -> Self {
        let adjustments = Adjustments::new(&settings, prompt);
        let random = seed.map_or_else(rand::make_rng, ChaCha8Rng::seed_from_u64);
        Self { settings, adjustments, constraint: None, random }
    }

    pub fn constrained(self, constraint: Option<Box<dyn Constraint>>) -> Self {
        Self { constraint, ..self }
    }

    /// Whether its constraint lets no token follow.
    pub fn is_exhausted(&self) -> bool {
        self.constraint.as_ref().is_some_and(|constraint| constraint.is_exhausted())
    }

    /// The least that it must see for the next token, and for each of the `ahead` that may follow it in the same step.
    pub fn read(&self, ahead: usize) -> Read {
        if self.constraint.is_some() {
            return Read::Row;
        }
        let kept = if self.settings.is_greedy() { Some(1) } else { self.settings.top_k };
        // If n logits are lowered and none raised, the largest k afterwards were among the largest k + n before.
        let (Some(kept), Some(lowered)) = (kept, self.adjustments.lowered(ahead)) else { return Read::Row };
        let barred = if self.settings.min_tokens > 0 { self.settings.stop_tokens.len() } else { 0 };
        let k = (kept + lowered + barred).max(self.settings.logprobs.unwrap_or(0));
        match k {
            _ if k > MAX_DEVICE_TOP_K || k >= self.settings.vocab_size => Read::Row,
            1 if self.settings.logprobs.is_none() => Read::Best,
            _ => Read::Top { k, normalised: self.settings.logprobs.is_some() },
        }
    }

    /// Picks the token that follows `history`, and counts it as output. `candidates` is scratch space.
    pub fn sample(&mut self, logits: &Logits, history: &[u32], candidates: &mut Vec<Candidate>) -> Result<u32> {
        list(logits, candidates);
        self.adjustments.apply(candidates);
        let is_sound = !candidates.iter().any(|candidate| candidate.score.is_nan())
            && !matches!(logits, Logits::Top { best_logprob: Some(logprob), .. } if !logprob.is_finite());
        if let Some(constraint) = &mut self.constraint {
            constraint.filter(candidates)?;
        }
        self.bar_early_stops(candidates);
        let best = candidates.iter().copied().min_by(likeliest_first).filter(|best| is_sound && best.score.is_finite());
        let token = best.map(|best| if self.settings.is_greedy() { best.id } else { self.draw(candidates, best) });
        // What a card selects among NaNs is unspecified, and it would not check the id as the next step's index.
        let token = token.filter(|&token| (token as usize) < self.settings.vocab_size);
        let token = token.ok_or(Error::NonFiniteLogits { position: history.len() - 1 })?;
        self.adjustments.count(token);
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token)?;
        }
        Ok(token)
    }

    /// The log-probabilities that go with a `token` sampled from `logits`, if the request wants them.
    pub fn logprobs(&self, logits: &Logits, token: u32, candidates: &mut Vec<Candidate>) -> Option<TokenLogprobs> {
        self.settings.logprobs.map(|alternatives| logprobs::of(logits, token, alternatives, candidates))
    }

    /// Counts down `min_tokens`. A constraint that lets nothing else follow overrules it.
    fn bar_early_stops(&mut self, candidates: &mut Vec<Candidate>) {
        let Sampling { min_tokens: left @ 1.., stop_tokens, .. } = &mut self.settings else { return };
        *left -= 1;
        let goes_on = |candidate: &Candidate| stop_tokens.binary_search(&candidate.id).is_err();
        if candidates.iter().any(goes_on) {
            candidates.retain(goes_on);
        }
    }

    fn draw(&mut self, candidates: &mut Vec<Candidate>, best: Candidate) -> u32 {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        if let Some(k) = top_k {
            keep_top_k(candidates, k);
        }
        for candidate in candidates.iter_mut() {
            candidate.score = ((candidate.score - best.score) / temperature).exp();
        }
        if top_p < 1.0 {
            keep_top_p(candidates, top_p.into());
        }
        candidates.retain(|candidate| candidate.score >= min_p);

        let point = self.random.random::<f64>() * total(candidates);
        first_past(candidates, point).map_or(best.id, |index| candidates[index].id)
    }
}
