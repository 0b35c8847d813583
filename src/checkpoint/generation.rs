//! `generation_config.json`: a model's own defaults for sampling and stopping.

use std::path::Path;

use serde_json::Value;

use super::config::stop_tokens;
use super::json::Object;
use super::{Config, Result};

/// Decoding options of transformers that are not applied, each with the number that turns it off.
const NOT_APPLIED: [(&str, f64); 9] = [
    ("num_beams", 1.0),
    ("typical_p", 1.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_new_tokens", 0.0),
    ("bad_words_ids", 0.0),
    ("suppress_tokens", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("sequence_bias", 0.0),
    ("stop_strings", 0.0),
];

/// How the model's authors suggest that it is sampled. A request can override all of it.
///
/// ```
/// let checkpoint = ascend_llm::checkpoint::Checkpoint::open("test-data/tiny-qwen3-moe")?;
/// assert_eq!((checkpoint.generation().temperature, checkpoint.generation().top_k), (0.6, Some(20)));
/// # Ok::<(), ascend_llm::checkpoint::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct GenerationConfig {
    /// Tokens that end a completion: those of `generation_config.json`, then those of `config.json`.
    pub stop_tokens: Vec<u32>,
    /// Divides the logits. 0 is greedy, which it is unless the file sets `do_sample`.
    pub temperature: f32,
    /// Sample among this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Sample among the likeliest tokens that make up this probability. 1 is off.
    pub top_p: f32,
    /// Drop tokens whose probability is under this share of the likeliest one's. 0 is off.
    pub min_p: f32,
    /// Makes tokens that have already appeared less likely. 1 is off.
    pub repetition_penalty: f32,
    /// The most tokens in a completion.
    pub max_new_tokens: Option<usize>,
}

impl Default for GenerationConfig {
    /// Greedy, with no stop token and no limit.
    fn default() -> Self {
        Self {
            stop_tokens: Vec::new(),
            temperature: 0.0,
            top_k: None,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            max_new_tokens: None,
        }
    }
}

impl GenerationConfig {
    /// Reads the file, if there is one.
    pub(super) fn read(path: &Path, config: &Config) -> Result<Self> {
        let json = Object::read_optional(path)?;
        for (key, off) in NOT_APPLIED {
            let is_off = |value: &Value| value.as_f64() == Some(off) || value.as_array().is_some_and(Vec::is_empty);
            if json.get(key).is_some_and(|value| !is_off(value)) {
                tracing::warn!("`{key}` in {} is not applied", path.display());
            }
        }

        let mut stop = Vec::new();
        for &id in stop_tokens(&json)?.iter().flatten().chain(&config.stop_tokens) {
            // The model cannot produce an id past its vocabulary, which cut-down models often still name.
            if (id as usize) < config.vocab_size && !stop.contains(&id) {
                stop.push(id);
            }
        }

        let number = |key, range, default| json.number(key, range).map(|value| value.map_or(default, |v| v as f32));
        let temperature = number("temperature", 0.0..=1e6, 1.0)?;
        // Files tuned for vLLM turn top-k off with -1, and transformers' with 0.
        let top_k = json.parse("top_k", "a whole number, or 0 for no limit", |value| {
            value.as_f64().filter(|k| k.fract() == 0.0 && *k >= -1.0).map(|k| k as usize)
        })?;
        Ok(Self {
            stop_tokens: stop,
            temperature: if json.flag("do_sample")? == Some(true) { temperature } else { 0.0 },
            top_k: top_k.filter(|&k| k > 0),
            // A top-p of zero keeps just the likeliest token, as the smallest positive one does.
            top_p: number("top_p", 0.0..=1.0, 1.0)?.max(f32::MIN_POSITIVE),
            min_p: number("min_p", 0.0..=1.0, 0.0)?,
            repetition_penalty: number("repetition_penalty", 1e-6..=1e6, 1.0)?,
            max_new_tokens: json.count("max_new_tokens", 1..=u32::MAX as usize)?,
        })
    }
}
