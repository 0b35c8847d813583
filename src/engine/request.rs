//! What a caller asks of the engine.

use super::sampler::Sampling;
use crate::Result;
use crate::checkpoint::{ChatOptions, GenerationConfig, Message};
use crate::error::ensure;

#[derive(Debug, Clone)]
pub(super) enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    Chat(Vec<Message>, ChatOptions),
}

/// A prompt and how to continue it. Settings that are left alone come from the model's `generation_config.json`.
///
/// Strings, token ids and messages convert into one, so [`Engine::submit`](crate::Engine::submit) takes them as they
/// are. Values are checked on submission.
///
/// ```
/// use ascend_llm::{Message, Request};
///
/// let greedy = Request::text("The capital of France is").max_tokens(8).temperature(0.0);
/// let repeatable = Request::chat([Message::user("Name a colour.")]).temperature(0.8).top_p(0.9).seed(7);
/// let one_line = Request::text("Once upon a time").stop_strings(["\n"]).presence_penalty(1.5).logprobs(5);
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Request {
    pub(super) prompt: Prompt,
    pub(super) options: Options,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Options {
    pub max_tokens: Option<usize>,
    pub seed: Option<u64>,
    pub never_speculates: bool,
    pub stop_strings: Vec<String>,
    stop_tokens: Vec<u32>,
    pub ignore_eos: bool,
    #[cfg(feature = "json-schema")]
    pub json_schema: Option<std::sync::Arc<serde_json::Value>>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: f32,
    frequency_penalty: f32,
    logit_bias: Vec<(u32, f32)>,
    logprobs: Option<usize>,
}

impl Request {
    fn new(prompt: Prompt) -> Self {
        Self { prompt, options: Options::default() }
    }

    /// Continues a text as it stands, without the chat template.
    pub fn text(text: impl Into<String>) -> Self {
        Self::new(Prompt::Text(text.into()))
    }

    /// Continues token ids. The model needs no tokenizer for this.
    pub fn ids(ids: impl Into<Vec<u32>>) -> Self {
        Self::new(Prompt::Ids(ids.into()))
    }

    /// Answers a conversation, rendered by the model's chat template.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        Self::chat_with(messages, ChatOptions::new())
    }

    /// As [`chat`](Self::chat), with tools or variables for the template.
    pub fn chat_with(messages: impl IntoIterator<Item = Message>, options: ChatOptions) -> Self {
        Self::new(Prompt::Chat(messages.into_iter().collect(), options))
    }

    /// Generates at most this many tokens. With no limit here or in the model, only the context sets one.
    pub fn max_tokens(mut self, max_tokens: usize) -> Self {
        self.options.max_tokens = Some(max_tokens);
        self
    }

    /// Divides the logits by this before sampling. 0 is greedy.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.options.temperature = Some(temperature);
        self
    }

    /// Samples among the `k` likeliest tokens. 0 is off.
    pub fn top_k(mut self, k: usize) -> Self {
        self.options.top_k = Some(k);
        self
    }

    /// Samples among the fewest likeliest tokens that hold the share `p` of what top-k left. 1 is off.
    pub fn top_p(mut self, p: f32) -> Self {
        self.options.top_p = Some(p);
        self
    }

    /// Drops tokens that are less than `p` times as likely as the likeliest. 0 is off.
    pub fn min_p(mut self, p: f32) -> Self {
        self.options.min_p = Some(p);
        self
    }

    /// Above 1, makes the tokens of the prompt and the output so far less likely, as transformers does. 1 is off.
    pub fn repetition_penalty(mut self, penalty: f32) -> Self {
        self.options.repetition_penalty = Some(penalty);
        self
    }

    /// Subtracts this, from -2 to 2, from the logit of each token that is in the output so far. 0 is off.
    pub fn presence_penalty(mut self, penalty: f32) -> Self {
        self.options.presence_penalty = penalty;
        self
    }

    /// Subtracts this, from -2 to 2, from a token's logit for each time that it is in the output so far. 0 is off.
    pub fn frequency_penalty(mut self, penalty: f32) -> Self {
        self.options.frequency_penalty = penalty;
        self
    }

    /// Adds a value from -100 to 100 to the logit of each given token, before the penalties. Of two values for one
    /// token, the later counts.
    pub fn logit_bias(mut self, biases: impl IntoIterator<Item = (u32, f32)>) -> Self {
        self.options.logit_bias = biases.into_iter().collect();
        self
    }

    /// Reports each token's [log-probability](crate::TokenLogprobs), with that many of the likeliest `alternatives`,
    /// from 0 to 1,024.
    pub fn logprobs(mut self, alternatives: usize) -> Self {
        self.options.logprobs = Some(alternatives);
        self
    }

    /// Ends the text before the first of these to be completed, wherever tokens begin and end. There may be 256, of 1
    /// to 4,096 bytes each. Special tokens have no text, so it takes [`stop_tokens`](Self::stop_tokens) to stop at one.
    pub fn stop_strings(mut self, strings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.stop_strings = strings.into_iter().map(Into::into).collect();
        self
    }

    /// Ends at any of these tokens, as well as at the model's.
    pub fn stop_tokens(mut self, ids: impl IntoIterator<Item = u32>) -> Self {
        self.options.stop_tokens = ids.into_iter().collect();
        self
    }

    /// Makes sampling repeatable: the same seed and logits give the same tokens.
    pub fn seed(mut self, seed: u64) -> Self {
        self.options.seed = Some(seed);
        self
    }

    /// With `false`, keeps this request out of the engine's [speculation](crate::EngineBuilder::speculate).
    pub fn allow_speculation(mut self, allow: bool) -> Self {
        self.options.never_speculates = !allow;
        self
    }

    /// Goes on past the model's stop tokens. The request's own stop tokens and strings still end it.
    pub fn ignore_eos(mut self, ignore: bool) -> Self {
        self.options.ignore_eos = ignore;
        self
    }

    /// Samples only tokens that keep the output on course to be JSON that fits `schema`.
    ///
    /// A stop token can come only once the value is complete, but the token limit or a stop string can still cut it
    /// short. A thinking model may think first, and then the value follows `</think>`. The model is not shown the
    /// schema, so the prompt should say what is wanted.
    ///
    /// Submission compiles the schema, and refuses one that is invalid, too large, refers to another document or has
    /// a keyword that cannot be enforced. It also refuses [`ignore_eos`](Self::ignore_eos) with a schema.
    ///
    /// ```
    /// use ascend_llm::{Engine, Request};
    /// use serde_json::{Value, json};
    ///
    /// let engine = Engine::builder("test-data/tiny-qwen3-moe").max_batch(1).build()?;
    /// let schema = json!({
    ///     "type": "object",
    ///     "properties": {"city": {"enum": ["Paris", "Rome"]}},
    ///     "required": ["city"],
    ///     "additionalProperties": false,
    /// });
    /// let text = engine.submit(Request::text("The capital of France is").json_schema(schema))?.wait()?.text;
    /// let answer: Value = serde_json::from_str(&text)?;
    /// assert!(answer["city"] == "Paris" || answer["city"] == "Rome");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[cfg(feature = "json-schema")]
    pub fn json_schema(mut self, schema: serde_json::Value) -> Self {
        self.options.json_schema = Some(schema.into());
        self
    }
}

impl Options {
    pub fn sampling(&self, defaults: &GenerationConfig, vocab_size: usize) -> Result<Sampling> {
        check_ids("logit_bias", self.logit_bias.iter().map(|&(id, _)| id), vocab_size)?;
        let sampling = Sampling {
            vocab_size,
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k).filter(|k| (1..vocab_size).contains(k)),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            logit_bias: self.logit_bias.clone(),
            logprobs: self.logprobs,
        };
        sampling.check()?;
        Ok(sampling)
    }

    /// The request's and the model's, in ascending order.
    pub fn stop_tokens(&self, defaults: &GenerationConfig, vocab_size: usize) -> Result<Vec<u32>> {
        check_ids("the stop tokens", self.stop_tokens.iter().copied(), vocab_size)?;
        let mut ids = self.stop_tokens.clone();
        if !self.ignore_eos {
            ids.extend(&defaults.stop_tokens);
        }
        ids.sort_unstable();
        Ok(ids)
    }
}

fn check_ids(setting: &str, ids: impl Iterator<Item = u32>, vocab_size: usize) -> Result<()> {
    for id in ids {
        ensure!(
            (id as usize) < vocab_size,
            "token id {id} in {setting} is outside the model's vocabulary; ids must be below {vocab_size}"
        );
    }
    Ok(())
}

impl From<&str> for Request {
    fn from(text: &str) -> Self {
        Self::text(text)
    }
}

impl From<String> for Request {
    fn from(text: String) -> Self {
        Self::text(text)
    }
}

impl From<&[u32]> for Request {
    fn from(ids: &[u32]) -> Self {
        Self::ids(ids)
    }
}

impl From<Vec<u32>> for Request {
    fn from(ids: Vec<u32>) -> Self {
        Self::ids(ids)
    }
}

impl From<Vec<Message>> for Request {
    fn from(messages: Vec<Message>) -> Self {
        Self::chat(messages)
    }
}
