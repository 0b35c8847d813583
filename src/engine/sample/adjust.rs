//! Logit bias and the three penalties: what changes single tokens' logits.

use std::collections::HashMap;

use super::{Candidate, Sampling};

#[derive(Debug)]
pub(super) struct Adjustments {
    repetition: f32,
    presence: f32,
    frequency: f32,
    can_raise: bool,
    /// Only tokens that some setting affects, so it stays empty for most requests.
    tokens: HashMap<u32, Token>,
}

#[derive(Debug, Default)]
struct Token {
    bias: f32,
    is_in_prompt: bool,
    times_output: u32,
}

impl Adjustments {
    pub fn new(settings: &Sampling, prompt: &[u32]) -> Self {
        let Sampling {
            repetition_penalty: repetition, presence_penalty: presence, frequency_penalty: frequency, ..
        } = *settings;
        let mut tokens = HashMap::<u32, Token>::new();
        for &(id, bias) in &settings.logit_bias {
            tokens.entry(id).or_default().bias = bias;
        }
        let can_raise =
            repetition < 1.0 || presence < 0.0 || frequency < 0.0 || tokens.values().any(|token| token.bias > 0.0);
        if repetition != 1.0 {
            for &id in prompt {
                tokens.entry(id).or_default().is_in_prompt = true;
            }
        }
        Self { repetition, presence, frequency, can_raise, tokens }
    }

    /// The most logits that are lowered once `ahead` more tokens are out, or `None` if any may be raised.
    pub fn lowered(&self, ahead: usize) -> Option<usize> {
        (!self.can_raise).then(|| self.tokens.len() + if self.has_penalty() { ahead } else { 0 })
    }

    pub fn count(&mut self, output: u32) {
        if self.has_penalty() {
            self.tokens.entry(output).or_default().times_output += 1;
        }
    }

    /// `candidates` are in the order of their ids.
    pub fn apply(&self, candidates: &mut [Candidate]) {
        for (id, token) in &self.tokens {
            if let Ok(index) = candidates.binary_search_by_key(id, |candidate| candidate.id) {
                candidates[index].score = self.adjust(candidates[index].score, token);
            }
        }
    }

    fn adjust(&self, mut logit: f32, token: &Token) -> f32 {
        logit += token.bias;
        if token.is_in_prompt || token.times_output > 0 {
            logit = if logit < 0.0 { logit * self.repetition } else { logit / self.repetition };
        }
        if token.times_output > 0 {
            logit -= self.frequency * token.times_output as f32 + self.presence;
        }
        logit
    }

    fn has_penalty(&self) -> bool {
        self.repetition != 1.0 || self.presence != 0.0 || self.frequency != 0.0
    }
}
