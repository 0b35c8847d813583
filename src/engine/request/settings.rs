//! How a prompt is continued.

use super::json::FieldError;
use crate::checkpoint::GenerationConfig;
use crate::engine::sample::{Sampling, check_alternatives};
use crate::engine::schedule::Salt;
use crate::{Error, Result};

/// Everything in a request but its prompt. `None` leaves a setting to the model.
#[derive(Debug, Clone, Default)]
pub(crate) struct Settings {
    pub max_tokens: Option<usize>,
    pub min_tokens: Option<usize>,
    pub seed: Option<u64>,
    pub never_speculates: bool,
    pub salt: Option<Salt>,
    pub stop_strings: Vec<String>,
    pub stop_tokens: Vec<u32>,
    pub ignore_eos: bool,
    #[cfg(feature = "json-schema")]
    pub format: Option<std::sync::Arc<super::Format>>,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub logit_bias: Vec<(u32, f32)>,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub shows_special_tokens: bool,
}

impl Settings {
    pub fn has_schema(&self) -> bool {
        #[cfg(feature = "json-schema")]
        return self.format.is_some();
        #[cfg(not(feature = "json-schema"))]
        false
    }

    pub fn set_cache_salt(&mut self, salt: &[u8]) {
        self.salt = Some(bytemuck::cast(hmac_sha256::Hash::hash(salt)));
    }

    /// Refuses a token id that the model does not have.
    pub fn check_ids(&self, vocab_size: usize) -> std::result::Result<(), FieldError> {
        let biased = self.logit_bias.iter().map(|&(id, _)| ("logit_bias", id));
        let mut ids = biased.chain(self.stop_tokens.iter().map(|&id| ("stop_token_ids", id)));
        let Some((field, id)) = ids.find(|&(_, id)| id as usize >= vocab_size) else { return Ok(()) };
        let message =
            format!("token id {id} in {field} is outside the model's vocabulary; ids must be below {vocab_size}");
        Err(FieldError::invalid(field, message))
    }

    /// It has no `min_tokens` yet, whose default depends on the prompt.
    pub(super) fn sampling(&self, defaults: &GenerationConfig, vocab_size: usize) -> Result<Sampling> {
        let sampling = Sampling {
            vocab_size,
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k).filter(|k| (1..vocab_size).contains(k)),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            logit_bias: self.logit_bias.clone(),
            logprobs: self.logprobs,
            min_tokens: 0,
            stop_tokens: Vec::new(),
        };
        if let Some((fewest, _)) = self.min_tokens.zip(self.max_tokens).filter(|(fewest, most)| fewest > most) {
            let value = fewest.to_string();
            return Err(Error::BadSetting { name: "min_tokens", value, expected: "at most max_tokens" });
        }
        check_alternatives("prompt_logprobs", self.prompt_logprobs)?;
        sampling.check()?;
        Ok(sampling)
    }

    /// The request's and the model's, in ascending order.
    pub(super) fn all_stop_tokens(&self, defaults: &GenerationConfig) -> Vec<u32> {
        let mut ids = self.stop_tokens.clone();
        if !self.ignore_eos {
            ids.extend(&defaults.stop_tokens);
        }
        ids.sort_unstable();
        ids
    }
}
