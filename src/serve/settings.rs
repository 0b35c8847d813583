//! The fields that chats and completions share.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{ApiError, Result};
use super::fields::{Fields, convert};
use crate::Request;

/// OpenAI's limits.
const MAX_N: usize = 128;
const MAX_LOGPROBS: usize = 20;

/// How the answer is sent.
#[derive(Debug, Clone, Copy)]
pub(super) enum Delivery {
    Whole,
    Streamed { final_usage: bool, running_usage: bool },
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
    #[serde(rename = "include_obfuscation")]
    _include_obfuscation: Option<bool>,
}

impl Delivery {
    pub fn take(fields: &mut Fields) -> Result<Self> {
        let options: StreamOptions = fields.take("stream_options")?.unwrap_or_default();
        let final_usage = options.include_usage == Some(true);
        Ok(match fields.take("stream")? {
            Some(true) => Self::Streamed { final_usage, running_usage: options.continuous_usage_stats == Some(true) },
            _ => Self::Whole,
        })
    }
}

/// A JSON schema for the output, and the field that asked for it.
pub(super) struct Schema {
    pub value: Value,
    pub param: &'static str,
}

pub(super) struct Settings {
    /// Choices for each prompt.
    pub n: usize,
    pub max_tokens: Option<usize>,
    pub logprobs: Option<usize>,
    pub schema: Option<Schema>,
    pub returns_token_ids: bool,
    seed: Option<u64>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: f32,
    frequency_penalty: f32,
    logit_bias: BTreeMap<u32, f32>,
    stop: Vec<String>,
    stop_token_ids: Vec<u32>,
    ignore_eos: bool,
}

impl Settings {
    /// The two routes ask for `logprobs` in different ways, so each reads that itself.
    pub fn take(fields: &mut Fields, logprobs: Option<usize>, vocab_size: usize) -> Result<Self> {
        let n = fields.take("n")?.unwrap_or(1);
        if !(1..=MAX_N).contains(&n) {
            return Err(ApiError::invalid("n", format!("`n` is {n}, but must be from 1 to {MAX_N}")));
        }
        fields.allow_only("best_of", &n.into())?;
        let max_tokens = fields.take("max_tokens")?;
        let settings = Self {
            n,
            max_tokens: fields.take("max_completion_tokens")?.or(max_tokens),
            logprobs,
            schema: response_format(fields)?,
            returns_token_ids: fields.take("return_token_ids")?.unwrap_or(false),
            seed: seed(fields)?,
            temperature: fields.take("temperature")?,
            top_k: top_k(fields)?,
            top_p: fields.take("top_p")?,
            min_p: fields.take("min_p")?,
            repetition_penalty: fields.take("repetition_penalty")?,
            presence_penalty: fields.take("presence_penalty")?.unwrap_or(0.0),
            frequency_penalty: fields.take("frequency_penalty")?.unwrap_or(0.0),
            logit_bias: fields.take("logit_bias")?.unwrap_or_default(),
            stop: stop(fields)?,
            stop_token_ids: fields.take("stop_token_ids")?.unwrap_or_default(),
            ignore_eos: fields.take("ignore_eos")?.unwrap_or(false),
        };
        check_ids("logit_bias", settings.logit_bias.keys(), vocab_size)?;
        check_ids("stop_token_ids", &settings.stop_token_ids, vocab_size)?;
        Ok(settings)
    }

    /// The request for the choice at `index`.
    pub fn apply(&self, request: Request, index: usize) -> Request {
        let request = request
            .presence_penalty(self.presence_penalty)
            .frequency_penalty(self.frequency_penalty)
            .logit_bias(self.logit_bias.clone())
            .stop_strings(&self.stop)
            .stop_tokens(self.stop_token_ids.clone())
            .ignore_eos(self.ignore_eos);
        // A large odd stride, so that the choices of neighbouring seeds do not repeat each other.
        let seed = self.seed.map(|seed| seed.wrapping_add((index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15)));
        let request = seed.into_iter().fold(request, Request::seed);
        let request = self.max_tokens.into_iter().fold(request, Request::max_tokens);
        let request = self.logprobs.into_iter().fold(request, Request::logprobs);
        let request = self.temperature.into_iter().fold(request, Request::temperature);
        let request = self.top_k.into_iter().fold(request, Request::top_k);
        let request = self.top_p.into_iter().fold(request, Request::top_p);
        let request = self.min_p.into_iter().fold(request, Request::min_p);
        let request = self.repetition_penalty.into_iter().fold(request, Request::repetition_penalty);
        self.schema.iter().map(|schema| schema.value.clone()).fold(request, Request::json_schema)
    }
}

/// A count of alternatives to report for each token.
pub(super) fn alternatives(fields: &mut Fields, name: &str) -> Result<Option<usize>> {
    match fields.take(name)? {
        Some(count) if count > MAX_LOGPROBS => {
            Err(ApiError::invalid(name, format!("`{name}` is {count}, but must be at most {MAX_LOGPROBS}")))
        }
        count => Ok(count),
    }
}

fn seed(fields: &mut Fields) -> Result<Option<u64>> {
    let Some(seed) = fields.take::<Value>("seed")? else { return Ok(None) };
    seed.as_i64().map_or_else(|| convert("seed", seed), |signed| Ok(Some(signed.cast_unsigned())))
}

fn top_k(fields: &mut Fields) -> Result<Option<usize>> {
    match fields.take::<isize>("top_k")? {
        Some(k @ ..-1) => Err(ApiError::invalid("top_k", format!("`top_k` is {k}, but must be a count, or 0 or -1"))),
        k => Ok(k.map(|k| k.max(0).cast_unsigned())),
    }
}

fn stop(fields: &mut Fields) -> Result<Vec<String>> {
    match fields.take("stop")? {
        None => Ok(Vec::new()),
        Some(Value::String(one)) => Ok(Vec::from_iter((!one.is_empty()).then_some(one))),
        Some(list) => convert("stop", list),
    }
}

fn response_format(fields: &mut Fields) -> Result<Option<Schema>> {
    let param = "response_format";
    let Some(format) = fields.take::<Value>(param)? else { return Ok(None) };
    let value = match (format["type"].as_str(), &format["json_schema"]["schema"]) {
        (Some("text"), _) => return Ok(None),
        (Some("json_object"), _) if format["schema"].is_null() => json!({"type": "object"}),
        (Some("json_schema" | "json_object"), Value::Null) => {
            let shape = r#"{"type": "json_schema", "json_schema": {"name": "...", "schema": {...}}}"#;
            return Err(ApiError::invalid(param, format!("a `response_format` with a schema must be {shape}")));
        }
        (Some("json_schema"), schema) => schema.clone(),
        _ => {
            let message = "the `type` of `response_format` must be text, json_object or json_schema";
            return Err(ApiError::invalid(param, message));
        }
    };
    Ok(Some(Schema { value, param }))
}

fn check_ids<'a>(param: &str, ids: impl IntoIterator<Item = &'a u32>, vocab_size: usize) -> Result<()> {
    ids.into_iter().find(|&&id| id as usize >= vocab_size).map_or(Ok(()), |id| {
        Err(ApiError::invalid(
            param,
            format!("token id {id} in `{param}` is too large; ids must be below {vocab_size}"),
        ))
    })
}
