//! What a caller asks of the engine.

use super::sampler::Sampling;
use crate::Result;
use crate::checkpoint::{ChatOptions, GenerationConfig, Message};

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
    pub ignore_eos: bool,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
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

    /// Makes sampling repeatable: the same seed and logits give the same tokens.
    pub fn seed(mut self, seed: u64) -> Self {
        self.options.seed = Some(seed);
        self
    }

    /// Goes on past the model's stop tokens.
    pub fn ignore_eos(mut self, ignore: bool) -> Self {
        self.options.ignore_eos = ignore;
        self
    }
}

impl Options {
    pub fn sampling(&self, defaults: &GenerationConfig, vocab_size: usize) -> Result<Sampling> {
        let sampling = Sampling {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k).filter(|k| (1..vocab_size).contains(k)),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
        };
        sampling.check()?;
        Ok(sampling)
    }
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
