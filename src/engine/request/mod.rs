//! What a caller asks of the engine.

#[cfg(feature = "json-schema")]
mod format;
pub(crate) mod json;
mod prepare;
#[cfg(feature = "json-schema")]
mod schema;
mod settings;
mod text;

#[cfg(feature = "json-schema")]
pub(crate) use self::format::Format;
pub(super) use self::prepare::Frontend;
pub(crate) use self::prepare::{Common, Prepared};
pub(crate) use self::settings::Settings;
pub(super) use self::text::OutputText;
use crate::checkpoint::{ChatOptions, Message};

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
    pub(crate) settings: Settings,
}

impl Request {
    fn new(prompt: Prompt) -> Self {
        Self { prompt, settings: Settings::default() }
    }

    /// Continues a text as it stands, without the chat template.
    pub fn text(text: impl Into<String>) -> Self {
        Self::new(Prompt::Text(text.into()))
    }

    /// Continues token ids. The model needs no tokenizer for this.
    pub fn ids(ids: impl Into<Vec<u32>>) -> Self {
        Self::new(Prompt::Ids(ids.into()))
    }

    /// Answers a conversation, rendered by the model's chat template. A special token that a user's message or a tool's
    /// result spells stays text.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        Self::chat_with(messages, ChatOptions::new())
    }

    /// As [`chat`](Self::chat), with tools or variables for the template.
    pub fn chat_with(messages: impl IntoIterator<Item = Message>, options: ChatOptions) -> Self {
        Self::new(Prompt::Chat(messages.into_iter().collect(), options))
    }

    /// Generates at most this many tokens. With no limit here or in the model, only the context sets one.
    pub fn max_tokens(mut self, max_tokens: usize) -> Self {
        self.settings.max_tokens = Some(max_tokens);
        self
    }

    /// Generates at least this many tokens before a stop token or a stop string can end the output.
    pub fn min_tokens(mut self, min_tokens: usize) -> Self {
        self.settings.min_tokens = Some(min_tokens);
        self
    }

    /// Divides the logits by this before sampling. 0 is greedy.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.settings.temperature = Some(temperature);
        self
    }

    /// Samples among the `k` likeliest tokens. 0 is off.
    pub fn top_k(mut self, k: usize) -> Self {
        self.settings.top_k = Some(k);
        self
    }

    /// Samples among the fewest likeliest tokens that hold the share `p` of what top-k left. 1 is off.
    pub fn top_p(mut self, p: f32) -> Self {
        self.settings.top_p = Some(p);
        self
    }

    /// Drops tokens that are less than `p` times as likely as the likeliest. 0 is off.
    pub fn min_p(mut self, p: f32) -> Self {
        self.settings.min_p = Some(p);
        self
    }

    /// Above 1, makes the tokens of the prompt and the output so far less likely, as transformers does. 1 is off.
    pub fn repetition_penalty(mut self, penalty: f32) -> Self {
        self.settings.repetition_penalty = Some(penalty);
        self
    }

    /// Subtracts this, from -2 to 2, from the logit of each token that is in the output so far. 0 is off.
    pub fn presence_penalty(mut self, penalty: f32) -> Self {
        self.settings.presence_penalty = Some(penalty);
        self
    }

    /// Subtracts this, from -2 to 2, from a token's logit for each time that it is in the output so far. 0 is off.
    pub fn frequency_penalty(mut self, penalty: f32) -> Self {
        self.settings.frequency_penalty = Some(penalty);
        self
    }

    /// Adds a value from -100 to 100 to the logit of each given token, before the penalties. Of two values for one
    /// token, the later counts.
    pub fn logit_bias(mut self, biases: impl IntoIterator<Item = (u32, f32)>) -> Self {
        self.settings.logit_bias = biases.into_iter().collect();
        self
    }

    /// Reports each token's [log-probability](crate::TokenLogprobs), with that many of the likeliest `alternatives`,
    /// from 0 to 1,024.
    pub fn logprobs(mut self, alternatives: usize) -> Self {
        self.settings.logprobs = Some(alternatives);
        self
    }

    /// As [`logprobs`](Self::logprobs), for each of the prompt's tokens after the first. They come with the
    /// [first event](crate::Event::prompt_logprobs). The whole prompt is run, even if the prefix cache has some of it.
    pub fn prompt_logprobs(mut self, alternatives: usize) -> Self {
        self.settings.prompt_logprobs = Some(alternatives);
        self
    }

    /// Whether it asks for [`logprobs`](Self::logprobs).
    pub fn wants_logprobs(&self) -> bool {
        self.settings.logprobs.is_some()
    }

    /// Ends the text before the first of these to be completed, wherever tokens begin and end. There may be 256, of 1
    /// to 4,096 bytes each. Special tokens have no text, so it takes [`stop_tokens`](Self::stop_tokens) to stop at one.
    pub fn stop_strings(mut self, strings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.stop_strings = strings.into_iter().map(Into::into).collect();
        self
    }

    /// Ends at any of these tokens, as well as at the model's.
    pub fn stop_tokens(mut self, ids: impl IntoIterator<Item = u32>) -> Self {
        self.settings.stop_tokens = ids.into_iter().collect();
        self
    }

    /// Makes sampling repeatable: the same seed and logits give the same tokens.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = Some(seed);
        self
    }

    /// With `false`, keeps this request out of the engine's [speculation](crate::EngineBuilder::speculate).
    pub fn allow_speculation(mut self, allow: bool) -> Self {
        self.settings.never_speculates = !allow;
        self
    }

    /// Shares cached prefixes only with requests that have the same salt. Give each tenant a secret one, so that none
    /// can tell from its speed, or its cached tokens, what another has sent.
    pub fn cache_salt(mut self, salt: impl AsRef<[u8]>) -> Self {
        self.settings.set_cache_salt(salt.as_ref());
        self
    }

    /// Goes on past the model's stop tokens. The request's own stop tokens and strings still end it.
    pub fn ignore_eos(mut self, ignore: bool) -> Self {
        self.settings.ignore_eos = ignore;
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
        self.settings.format = Some(Format::Json(schema).into());
        self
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
