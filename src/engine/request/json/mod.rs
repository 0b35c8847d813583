//! Reads requests from JSON, with OpenAI's and vLLM's field names. A field that [`Request::from_json`] and the server
//! both take is read here, and so means the same to both.
//!
//! [`Request::from_json`]: super::Request::from_json

mod chat;
mod fields;
mod line;

use std::collections::BTreeMap;

use serde_json::Value;

pub(crate) use self::chat::{take_chat_options, take_messages};
use self::fields::Result;
pub(crate) use self::fields::{FieldError, Fields, convert};
use super::Settings;

impl Settings {
    /// Replaces the settings that `fields` gives. Each API asks for log-probabilities and a schema in its own way, so
    /// those are left to the caller.
    pub fn read(&mut self, fields: &mut Fields) -> Result<()> {
        let max_tokens = fields.take_whole("max_tokens")?.or(self.max_tokens);
        self.max_tokens = fields.take_whole("max_completion_tokens")?.or(max_tokens);
        self.min_tokens = fields.take_whole("min_tokens")?.or(self.min_tokens);
        self.seed = take_seed(fields)?.or(self.seed);
        self.temperature = fields.take("temperature")?.or(self.temperature);
        self.top_k = take_top_k(fields)?.or(self.top_k);
        self.top_p = fields.take("top_p")?.or(self.top_p);
        self.min_p = fields.take("min_p")?.or(self.min_p);
        self.repetition_penalty = fields.take("repetition_penalty")?.or(self.repetition_penalty);
        self.presence_penalty = fields.take("presence_penalty")?.or(self.presence_penalty);
        self.frequency_penalty = fields.take("frequency_penalty")?.or(self.frequency_penalty);
        self.ignore_eos = fields.take("ignore_eos")?.unwrap_or(self.ignore_eos);
        if let Some(skips) = fields.take::<bool>("skip_special_tokens")? {
            self.shows_special_tokens = !skips;
        }
        match fields.take::<String>("cache_salt")?.as_deref() {
            // Usually a variable that was never set, which would put all tenants together.
            Some("") => {
                return Err(FieldError::invalid(
                    "cache_salt",
                    "`cache_salt` is empty; give a secret text, or leave it out",
                ));
            }
            Some(salt) => self.set_cache_salt(salt.as_bytes()),
            None => {}
        }
        if let Some(biases) = fields.take::<BTreeMap<u32, f32>>("logit_bias")? {
            self.logit_bias = biases.into_iter().collect();
        }
        if let Some(strings) = take_stop(fields)? {
            self.stop_strings = strings;
        }
        if let Some(ids) = fields.take_whole("stop_token_ids")? {
            self.stop_tokens = ids;
        }
        Ok(())
    }
}

/// OpenAI's seeds are signed.
fn take_seed(fields: &mut Fields) -> Result<Option<u64>> {
    let Some(seed) = fields.take_whole::<Value>("seed")? else { return Ok(None) };
    seed.as_i64().map_or_else(|| convert("seed", seed), |signed| Ok(Some(signed.cast_unsigned())))
}

fn take_top_k(fields: &mut Fields) -> Result<Option<usize>> {
    match fields.take_whole::<isize>("top_k")? {
        Some(k @ ..-1) => {
            Err(FieldError::invalid("top_k", format!("`top_k` is {k}, but must be a count, or 0 or -1 for off")))
        }
        k => Ok(k.map(|k| k.max(0).cast_unsigned())),
    }
}

/// A list of strings or one string. Forms send an empty string for none.
fn take_stop(fields: &mut Fields) -> Result<Option<Vec<String>>> {
    match fields.take("stop")? {
        None => Ok(None),
        Some(Value::String(one)) if one.is_empty() => Ok(Some(Vec::new())),
        Some(Value::String(one)) => Ok(Some(vec![one])),
        Some(list) => convert("stop", list),
    }
}
