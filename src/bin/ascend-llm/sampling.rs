//! The sampling flags. Ranges are checked here too, so that a typo does not cost a model load.

use ascend_llm::Request;
use clap::builder::NonEmptyStringValueParser;

use crate::args::token_id;

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Sampling (defaults come from the model's generation_config.json)")]
pub struct SamplingArgs {
    /// Generate at most this many tokens
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub max_tokens: Option<usize>,
    /// Divide the logits by this; 0 is greedy
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = temperature)]
    temperature: Option<f32>,
    /// Sample among the K likeliest tokens; 0 or -1 is off
    #[arg(long, value_name = "K", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    top_k: Option<i64>,
    /// Sample among the likeliest tokens that hold this share of the probability; 1 is off
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = top_p)]
    top_p: Option<f32>,
    /// Drop tokens that are less than P times as likely as the likeliest; 0 is off
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = between(0.0, 1.0))]
    min_p: Option<f32>,
    /// Above 1, make the tokens of the prompt and the output less likely; 1 is off
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = between(1e-6, 1e6))]
    repetition_penalty: Option<f32>,
    /// Subtract this from the logit of each token that is in the output; -2 to 2
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = between(-2.0, 2.0))]
    presence_penalty: Option<f32>,
    /// Subtract this from a token's logit for each time that it is in the output; -2 to 2
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = between(-2.0, 2.0))]
    frequency_penalty: Option<f32>,
    /// Add a value from -100 to 100 to each of these tokens' logits
    #[arg(long, value_name = "ID=BIAS,...", value_delimiter = ',', value_parser = bias)]
    logit_bias: Vec<(u32, f32)>,
    /// End the text before this string; can be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub stop: Vec<String>,
    /// End at any of these tokens, as well as at the model's
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', value_parser = token_id)]
    stop_token_ids: Vec<u32>,
    /// Hold the output to this JSON schema, given as JSON text
    #[arg(long, value_name = "JSON", value_parser = |text: &str| text.parse::<serde_json::Value>())]
    json_schema: Option<serde_json::Value>,
    /// Make sampling repeatable
    #[arg(long, value_name = "S", allow_negative_numbers = true)]
    seed: Option<u64>,
}

impl SamplingArgs {
    pub fn apply(&self, mut request: Request) -> Request {
        if let Some(count) = self.max_tokens {
            request = request.max_tokens(count);
        }
        if let Some(temperature) = self.temperature {
            request = request.temperature(temperature);
        }
        if let Some(k) = self.top_k {
            request = request.top_k(usize::try_from(k).unwrap_or(0));
        }
        if let Some(p) = self.top_p {
            request = request.top_p(p);
        }
        if let Some(p) = self.min_p {
            request = request.min_p(p);
        }
        if let Some(penalty) = self.repetition_penalty {
            request = request.repetition_penalty(penalty);
        }
        if let Some(penalty) = self.presence_penalty {
            request = request.presence_penalty(penalty);
        }
        if let Some(penalty) = self.frequency_penalty {
            request = request.frequency_penalty(penalty);
        }
        if let Some(schema) = &self.json_schema {
            request = request.json_schema(schema.clone());
        }
        if let Some(seed) = self.seed {
            request = request.seed(seed);
        }
        request
            .logit_bias(self.logit_bias.iter().copied())
            .stop_strings(&self.stop)
            .stop_tokens(self.stop_token_ids.iter().copied())
    }
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..f32::INFINITY).contains(value)).ok_or("must be a number, 0 (greedy) or more")
}

fn top_p(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|&value| value > 0.0 && value <= 1.0).ok_or("must be a number above 0 and at most 1")
}

fn between(low: f32, high: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        let value = text.trim().parse().ok().filter(|value| (low..=high).contains(value));
        value.ok_or_else(|| format!("must be a number from {low} to {high}"))
    }
}

fn bias(text: &str) -> Result<(u32, f32), &'static str> {
    let pair = text.split_once('=');
    let pair = pair.and_then(|(id, bias)| token_id(id).ok().zip(between(-100.0, 100.0)(bias).ok()));
    pair.ok_or("must be token ids with biases from -100 to 100, such as 7=-100,42=1.5")
}
