//! A request's side of sampling: its settings, random numbers and token counts, from which it tells the executor how to
//! choose each token.

mod adjust;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::fmt;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::adjust::Adjustments;
use super::output::TokenLogprobs;
use crate::executor::{Choice, Chosen, Mask, Read, Scored, Unseen};
use crate::{Error, Result};

const MAX_ALTERNATIVES: usize = 1024;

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
}

/// Refuses to report more alternatives for a token than the device selects.
pub(super) fn check_alternatives(name: &'static str, count: Option<usize>) -> Result<()> {
    match count.filter(|&count| count > MAX_ALTERNATIVES) {
        Some(count) => Err(Error::BadSetting { name, value: count.to_string(), expected: "at most 1024" }),
        None => Ok(()),
    }
}

/// A rule for which tokens may come next.
pub(super) trait Constraint: fmt::Debug + Send {
    /// Those that may. It fails if there are none.
    fn mask(&mut self) -> Result<Mask>;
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
    /// Why the constraint gave no mask for the next token.
    failure: Option<Error>,
    /// Named, so that a seed keeps its meaning across releases. One number is drawn per token, so neither batching
    /// nor preemption changes what a request draws.
    random: ChaCha8Rng,
    /// Those of the next tokens. A rejected draft leaves its number here.
    numbers: VecDeque<f64>,
}

impl Sampler {
    pub fn new(mut settings: Sampling, seed: Option<u64>, prompt: &[u32]) -> Self {
        settings.stop_tokens.retain(|&id| (id as usize) < settings.vocab_size);
        settings.stop_tokens.dedup();
        if settings.stop_tokens.len() == settings.vocab_size {
            settings.min_tokens = 0;
        }
        let adjustments = Adjustments::new(&settings, prompt);
        let random = seed.map_or_else(rand::make_rng, ChaCha8Rng::seed_from_u64);
        Self { settings, adjustments, constraint: None, failure: None, random, numbers: VecDeque::new() }
    }

    pub fn constrained(self, constraint: Option<Box<dyn Constraint>>) -> Self {
        Self { constraint, ..self }
    }

    /// Whether its constraint lets no token follow.
    pub fn is_exhausted(&self) -> bool {
        self.constraint.as_ref().is_some_and(|constraint| constraint.is_exhausted())
    }

    /// How to choose the token after the accepted and the `unseen` ones. It uses nothing up, so the read may be discarded.
    /// With a constraint, no token may be unseen.
    pub fn read(&mut self, unseen: &[Unseen]) -> Read {
        while self.numbers.len() <= unseen.len() {
            self.numbers.push_back(self.random.random());
        }
        let mask = self.mask();
        let Sampling { temperature, top_k, top_p, min_p, logprobs, min_tokens, ref stop_tokens, .. } = self.settings;
        let barred = if min_tokens > unseen.len() && mask.is_none() { &stop_tokens[..] } else { &[] };
        Read::Token(Choice {
            adjustments: self.adjustments.barring(barred),
            unseen: if self.adjustments.counts_output() { unseen.into() } else { Vec::new() },
            penalties: self.adjustments.penalties,
            mask,
            temperature,
            top_k,
            top_p,
            min_p,
            number: self.numbers[unseen.len()],
            logprobs,
        })
    }

    /// What the constraint allows, less the stop tokens before `min_tokens`, unless it lets nothing else follow.
    fn mask(&mut self) -> Option<Mask> {
        let mask = self.constraint.as_mut()?.mask().map_err(|error| self.failure = Some(error)).ok()?;
        if self.settings.min_tokens == 0 {
            return Some(mask);
        }
        let mut going_on = mask.clone();
        self.settings.stop_tokens.iter().for_each(|&id| going_on.set(id, false));
        Some(if going_on.is_empty() { mask } else { going_on })
    }

    /// Takes the answer to the read for the token after `position`, and counts it as output.
    pub fn accept(&mut self, chosen: Option<&Chosen>, position: usize) -> Result<(u32, Option<TokenLogprobs>)> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        let chosen = chosen.filter(|chosen| (chosen.token as usize) < self.settings.vocab_size);
        let &Chosen { token, ref logprobs } = chosen.ok_or(Error::NonFiniteLogits { position })?;
        self.numbers.pop_front();
        self.settings.min_tokens = self.settings.min_tokens.saturating_sub(1);
        self.adjustments.count(token);
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token)?;
        }
        Ok((token, logprobs.as_ref().zip(self.settings.logprobs).map(|(scored, count)| reported(scored, count))))
    }
}

/// Ties go to the lower id, since a device may return them in any order.
fn reported(scored: &Scored, alternatives: usize) -> TokenLogprobs {
    let mut top = scored.top.clone();
    top.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    top.truncate(alternatives);
    TokenLogprobs { logprob: scored.logprob, top }
}
