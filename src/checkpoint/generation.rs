//! `generation_config.json`: a model's own defaults for sampling and stopping.

use std::path::Path;

use super::config::stop_tokens;
use super::json::Object;
use super::{Config, Result, files, tokenizer};

/// transformers' own default, which some tools write out.
const UNCHOSEN_MAX_LENGTH: usize = 20;

/// Options of transformers that are not applied, and that 1 turns off. Zero or nothing turns off the others.
const OFF_AT_ONE: [&str; 7] = [
    "num_beams",
    "num_beam_groups",
    "num_return_sequences",
    "typical_p",
    "encoder_repetition_penalty",
    "guidance_scale",
    "length_penalty",
];

/// These change how transformers computes or what it returns, and never which tokens it picks without a beam.
const INERT: &[&str] = &[
    "bos_token_id",
    "cache_config",
    "cache_implementation",
    "compile_config",
    "decoder_start_token_id",
    "disable_compile",
    "early_stopping",
    "low_memory",
    "max_cache_len",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "pad_token_id",
    "prefill_chunk_size",
    "renormalize_logits",
    "return_dict_in_generate",
    "use_cache",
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
    /// Tokens that end a completion: those of `generation_config.json`, those of `config.json`, then the tokenizer's.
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
    /// Taken from the logit of each token that is in the output. 0 is off.
    pub presence_penalty: f32,
    /// Taken from a token's logit for each time that it is in the output. 0 is off.
    pub frequency_penalty: f32,
    /// The most tokens in a completion.
    pub max_new_tokens: Option<usize>,
    /// The fewest tokens in a completion.
    pub min_new_tokens: Option<usize>,
    /// The most tokens in a prompt and its completion, if there is no `max_new_tokens`. It does not limit a prompt that
    /// is already that long.
    pub max_length: Option<usize>,
    /// The fewest tokens in a prompt and its completion, if there is no `min_new_tokens`.
    pub min_length: Option<usize>,
    /// Texts that end a completion.
    pub stop_strings: Vec<String>,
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
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            max_new_tokens: None,
            min_new_tokens: None,
            max_length: None,
            min_length: None,
            stop_strings: Vec::new(),
        }
    }
}

impl GenerationConfig {
    /// Reads the file in `dir`, if there is one, and warns of each setting that is not applied.
    pub(super) fn read(dir: &Path, config: &Config) -> Result<Self> {
        let json = Object::read_optional(&dir.join(files::GENERATION_CONFIG))?;
        let generation = Self::parse(&json, config, tokenizer::end_token(dir))?;
        let is_off = |key: &&str| json.entries().any(|(name, value)| name == *key && value == 1.0);
        let off = OFF_AT_ONE.into_iter().filter(is_off);
        json.warn_of_unread(&INERT.iter().copied().chain(off).collect::<Vec<_>>());
        Ok(generation)
    }

    /// The most tokens that follow a prompt of this length.
    pub(crate) fn most_after(&self, prompt: usize) -> Option<usize> {
        self.max_new_tokens.or_else(|| self.max_length?.checked_sub(prompt).filter(|&left| left > 0))
    }

    /// The fewest tokens that follow a prompt of this length.
    pub(crate) fn fewest_after(&self, prompt: usize) -> usize {
        self.min_new_tokens.or_else(|| self.min_length?.checked_sub(prompt)).unwrap_or(0)
    }

    fn parse(json: &Object, config: &Config, end_token: Option<u32>) -> Result<Self> {
        let mut stop = Vec::new();
        for &id in stop_tokens(json)?.iter().flatten().chain(&config.stop_tokens).chain(&end_token) {
            // The model cannot produce an id past its vocabulary, which cut-down models often still name.
            if (id as usize) < config.vocab_size && !stop.contains(&id) {
                stop.push(id);
            }
        }

        let number = |key, range, default| json.number(key, range).map(|value| value.map_or(default, |v| v as f32));
        let temperature = number("temperature", 0.0..=1e6, 1.0)?;
        if json.get("do_sample").is_none() && ![0.0, 1.0].contains(&temperature) {
            let path = json.path().display();
            tracing::warn!("{path} has a `temperature` but no `do_sample`, so decoding is greedy, as in transformers");
        }
        // Files tuned for vLLM turn top-k off with -1, and transformers' with 0.
        let top_k = json.parse("top_k", "a whole number, or 0 for no limit", |value| {
            value.as_f64().filter(|k| k.fract() == 0.0 && *k >= -1.0).map(|k| k as usize)
        })?;
        // Zero and -1 both stand for no limit.
        let length = |key| {
            let tokens = json.parse(key, "a number of tokens", |value| value.as_f64().map(|tokens| tokens as usize));
            tokens.map(|tokens| tokens.filter(|&tokens| tokens > 0))
        };
        let stop_strings = json.parse("stop_strings", "a string or a list of strings", |value| {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            items.iter().map(|item| item.as_str()).collect::<Option<Vec<_>>>()
        })?;
        Ok(Self {
            stop_tokens: stop,
            temperature: if json.flag("do_sample")? == Some(true) { temperature } else { 0.0 },
            top_k: top_k.filter(|&k| k > 0),
            // A top-p of zero keeps just the likeliest token, as the smallest positive one does.
            top_p: number("top_p", 0.0..=1.0, 1.0)?.max(f32::MIN_POSITIVE),
            min_p: number("min_p", 0.0..=1.0, 0.0)?,
            repetition_penalty: number("repetition_penalty", 1e-6..=1e6, 1.0)?,
            presence_penalty: number("presence_penalty", -2.0..=2.0, 0.0)?,
            frequency_penalty: number("frequency_penalty", -2.0..=2.0, 0.0)?,
            max_new_tokens: json.count("max_new_tokens", 1..=u32::MAX as usize)?,
            min_new_tokens: length("min_new_tokens")?,
            max_length: length("max_length")?.filter(|&tokens| tokens != UNCHOSEN_MAX_LENGTH),
            min_length: length("min_length")?,
            stop_strings: stop_strings.into_iter().flatten().filter(|text| !text.is_empty()).map(Into::into).collect(),
        })
    }
}
