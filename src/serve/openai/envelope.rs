//! What surrounds the choices of a chat or a completion, whole or streamed.

use axum::response::sse;
use serde::Serialize;

use super::OpenAi;
use super::tokens::PromptLogprobs;
use crate::Event;
use crate::engine::request::json::Fields;
use crate::serve::admission::{Admitted, Submitted};
use crate::serve::choices::Usage;
use crate::serve::dialect::{Answer, Dialect, random_id};
use crate::serve::error::Result;
use crate::serve::unix_time;
use crate::serve::unread::Unread;

/// Holds what a choice has produced and its client has not been sent, in the form of one route.
pub(super) trait ChoiceWriter: Sized + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    type Choice: Serialize;

    /// Reads the route's fields and submits its choices. It may block.
    fn start(fields: Fields, admitted: &mut Admitted) -> Result<Started<Self>>;

    fn push(&mut self, event: &Event);

    /// Everything, after the last event.
    fn into_whole(self, index: usize) -> Self::Choice;

    /// The prompt's log-probabilities, where they go beside the choices and not in them.
    fn take_prompt_logprobs(&mut self) -> Option<PromptLogprobs> {
        None
    }

    /// What is new since the last call, if anything is.
    fn take_delta(&mut self, index: usize) -> Option<Self::Choice>;
}

pub(super) struct Started<W> {
    /// One for each generation.
    pub writers: Vec<W>,
    pub submitted: Submitted,
    /// To send beside the choices.
    pub prompt_token_ids: Option<Vec<u32>>,
}

pub(super) struct OpenAiAnswer<W> {
    heading: Heading,
    writers: Vec<W>,
    is_streamed: bool,
    stream_options: StreamOptions,
}

struct StreamOptions {
    include_usage: bool,
    continuous_usage_stats: bool,
}

impl StreamOptions {
    fn take(fields: &mut Fields) -> Result<Self> {
        let mut options = fields.take_object("stream_options")?;
        let include_usage = options.take("stream_options.include_usage")?.unwrap_or(false);
        let continuous_usage_stats = options.take("stream_options.continuous_usage_stats")?.unwrap_or(false);
        Unread { harmless: &["stream_options.include_obfuscation"], neutral_value: |_| None }.settle(options)?;
        Ok(Self { include_usage, continuous_usage_stats })
    }
}

struct Heading {
    id: String,
    created: u64,
    model: String,
    prompt_token_ids: Option<Vec<u32>>,
    prompt_logprobs: Option<PromptLogprobs>,
}

/// A whole answer, or one chunk of a stream.
#[derive(Serialize)]
struct Envelope<C> {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<TokenCounts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
}

#[derive(Serialize)]
struct TokenCounts {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

impl Heading {
    /// Only the first envelope has the prompt's ids and log-probabilities.
    fn envelope<C>(&mut self, object: &'static str, choices: Vec<C>, usage: Option<Usage>) -> Envelope<C> {
        let usage = usage.map(|Usage { prompt, cached, generated }| TokenCounts {
            prompt_tokens: prompt,
            completion_tokens: generated,
            total_tokens: prompt + generated,
            prompt_tokens_details: PromptDetails { cached_tokens: cached },
        });
        let (id, model, prompt_token_ids) = (self.id.clone(), self.model.clone(), self.prompt_token_ids.take());
        let prompt_logprobs = self.prompt_logprobs.take();
        Envelope { id, object, created: self.created, model, choices, usage, prompt_token_ids, prompt_logprobs }
    }
}

impl<W: ChoiceWriter> OpenAiAnswer<W> {
    fn chunk(&mut self, choices: Vec<W::Choice>, usage: Option<Usage>) -> sse::Event {
        data(&self.heading.envelope(W::CHUNK_OBJECT, choices, usage))
    }
}

impl<W: ChoiceWriter> Answer for OpenAiAnswer<W> {
    fn start(mut fields: Fields, admitted: &mut Admitted) -> Result<(Self, Submitted)> {
        let model = admitted.shared().model_name(fields.take("model")?)?;
        let stream_options = StreamOptions::take(&mut fields)?;
        let is_streamed = fields.take("stream")?.unwrap_or(false);
        let Started { writers, submitted, prompt_token_ids } = W::start(fields, admitted)?;
        let heading = Heading {
            id: random_id(W::ID_PREFIX),
            created: unix_time(),
            model,
            prompt_token_ids,
            prompt_logprobs: None,
        };
        Ok((Self { heading, writers, is_streamed, stream_options }, submitted))
    }

    fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    fn push(&mut self, choice: usize, event: &Event) {
        self.writers[choice].push(event);
        if let Some(logprobs) = self.writers[choice].take_prompt_logprobs() {
            self.heading.prompt_logprobs = Some(logprobs);
        }
    }

    fn into_whole(mut self, usage: Usage) -> impl Serialize {
        let choices = self.writers.into_iter().enumerate().map(|(index, writer)| writer.into_whole(index)).collect();
        self.heading.envelope(W::OBJECT, choices, Some(usage))
    }

    fn continue_stream(&mut self, choice: usize, usage: Usage) -> Vec<sse::Event> {
        let Some(delta) = self.writers[choice].take_delta(choice) else { return Vec::new() };
        vec![self.chunk(vec![delta], self.stream_options.continuous_usage_stats.then_some(usage))]
    }

    fn close_stream(mut self, outcome: Result<Usage>) -> Vec<sse::Event> {
        let last = match outcome {
            Ok(usage) => self.stream_options.include_usage.then(|| self.chunk(Vec::new(), Some(usage))),
            Err(error) => Some(data(&OpenAi::error(&error))),
        };
        last.into_iter().chain([sse::Event::default().data("[DONE]")]).collect()
    }
}

fn data(value: &impl Serialize) -> sse::Event {
    sse::Event::default().data(serde_json::to_string(value).expect("the wire types have only strings as keys"))
}
