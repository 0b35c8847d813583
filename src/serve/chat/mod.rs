//! `/v1/chat/completions`.

mod conversation;

use std::mem;

use serde::Serialize;

use self::conversation::Conversation;
use super::admit::Entry;
use super::error::{ApiError, Result};
use super::fields::Fields;
use super::respond::{Draft, Started};
use super::settings::{Settings, alternatives};
use super::tools::{Tools, forced_calls};
use super::wire::{finite, random_id, token_name};
use crate::checkpoint::Tokenizer;
use crate::reply::{Part, ReplyParser};
use crate::{Event, FinishReason, Request};

#[derive(Serialize)]
pub(super) struct ChatChoice {
    index: usize,
    #[serde(flatten)]
    turn: Turn,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Turn {
    Message {
        role: &'static str,
        content: Option<String>,
        #[serde(skip_serializing_if = "String::is_empty")]
        reasoning_content: String,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<Call>,
    },
    Delta {
        #[serde(skip_serializing_if = "Option::is_none")]
        role: Option<&'static str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        content: Option<String>,
        #[serde(skip_serializing_if = "String::is_empty")]
        reasoning_content: String,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<Call>,
    },
}

#[derive(Serialize)]
struct Call {
    /// Only in a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    id: String,
    r#type: &'static str,
    function: Function,
}

#[derive(Serialize)]
struct Function {
    name: String,
    arguments: String,
}

#[derive(Serialize)]
struct Logprobs {
    content: Vec<GeneratedToken>,
}

#[derive(Serialize)]
struct GeneratedToken {
    #[serde(flatten)]
    token: Token,
    top_logprobs: Vec<Token>,
}

#[derive(Serialize)]
struct Token {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub(super) struct ChatDraft {
    /// `None` after the last event.
    parser: Option<ReplyParser>,
    tokenizer: Option<Tokenizer>,
    /// The output so far, if a schema makes it calls and not content.
    forced: Option<String>,
    max_calls: usize,
    calls_made: usize,
    has_sent_role: bool,
    content: String,
    reasoning: String,
    calls: Vec<Call>,
    logprobs: Vec<GeneratedToken>,
    token_ids: Option<Vec<u32>>,
    finish_reason: Option<&'static str>,
}

impl ChatDraft {
    fn add(&mut self, parts: Vec<Part>) {
        for part in parts {
            match part {
                Part::Reasoning(text) => self.reasoning += &text,
                Part::Content(text) => *self.forced.as_mut().unwrap_or(&mut self.content) += &text,
                Part::ToolCall(call) => self.add_call(call.name().into(), call.arguments().into()),
            }
        }
    }

    fn add_call(&mut self, name: String, arguments: String) {
        if self.calls_made < self.max_calls {
            let (index, function) = (Some(self.calls_made), Function { name, arguments });
            self.calls.push(Call { index, id: random_id("call_"), r#type: "function", function });
            self.calls_made += 1;
        }
    }

    fn finish(&mut self, reason: FinishReason) {
        let rest = self.parser.take().map(ReplyParser::finish);
        self.add(rest.unwrap_or_default());
        if let Some(text) = self.forced.take() {
            match forced_calls(&text) {
                Some(calls) => calls.into_iter().for_each(|(name, arguments)| self.add_call(name, arguments)),
                // It was cut short.
                None => self.content = text,
            }
        }
        let has_called = self.calls_made > 0 && reason == FinishReason::Stop;
        self.finish_reason = Some(if has_called { "tool_calls" } else { reason.as_str() });
    }

    fn token(&self, id: u32, logprob: f32) -> Token {
        let tokenizer = self.tokenizer.as_ref();
        let bytes = tokenizer.map(|tokenizer| tokenizer.token_bytes(id).into()).unwrap_or_default();
        Token { token: token_name(tokenizer, id), logprob: finite(logprob), bytes }
    }

    fn take_choice(&mut self, index: usize, turn: Turn) -> ChatChoice {
        ChatChoice {
            index,
            turn,
            logprobs: (!self.logprobs.is_empty()).then(|| Logprobs { content: mem::take(&mut self.logprobs) }),
            finish_reason: self.finish_reason,
            token_ids: self.token_ids.as_mut().map(mem::take),
        }
    }
}

impl Draft for ChatDraft {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Choice = ChatChoice;

    fn start(mut fields: Fields, entry: &mut Entry) -> Result<Started<Self>> {
        let tools = Tools::take(&mut fields)?;
        let Conversation { messages, options } = Conversation::take(&mut fields, &tools)?;
        let logprobs = logprobs(&mut fields)?;
        let mut settings = Settings::take(&mut fields, logprobs, entry.engine().config().vocab_size)?;
        settings.schema = tools.schema(settings.schema.take())?;
        fields.finish()?;

        entry.reserve(settings.n, "n")?;
        let refused = |error| ApiError::refused(error, "messages", None);
        let template = entry.engine().chat_template().map_err(refused)?;
        if !tools.to_parse().is_empty() && !ReplyParser::supports_tools(template) {
            let message = "this model's chat template has no known syntax for tool calls; leave `tools` out, or force a \
                           call with `tool_choice`";
            return Err(ApiError::unsupported("tools", message));
        }
        let prompt = template.render(&messages, &options).map_err(|error| refused(error.into()))?;
        entry.check_length(&prompt, "messages")?;
        let generations = entry.submit(&[Request::chat_with(messages, options)], &settings, "messages")?;
        let draft = |_| Self {
            parser: Some(ReplyParser::new(template, &prompt).tools(tools.to_parse())),
            tokenizer: entry.engine().tokenizer().cloned(),
            forced: tools.are_forced().then(String::new),
            max_calls: if tools.may_be_parallel() { usize::MAX } else { 1 },
            token_ids: settings.returns_token_ids.then(Vec::new),
            ..Self::default()
        };
        let prompt_token_ids = settings.returns_token_ids.then(|| generations[0].prompt_ids().into());
        Ok(Started { drafts: generations.iter().map(draft).collect(), generations, n: settings.n, prompt_token_ids })
    }

    fn push(&mut self, event: &Event) {
        let parts = self.parser.as_mut().map(|parser| parser.push(event.text()));
        self.add(parts.unwrap_or_default());
        if let Some(ids) = &mut self.token_ids {
            ids.extend(event.token_id());
        }
        if let Some((id, logprobs)) = event.token_id().zip(event.logprobs()) {
            let top_logprobs = logprobs.top.iter().map(|&(id, logprob)| self.token(id, logprob)).collect();
            self.logprobs.push(GeneratedToken { token: self.token(id, logprobs.logprob), top_logprobs });
        }
        if let Some(reason) = event.finish_reason() {
            self.finish(reason);
        }
    }

    fn into_whole(mut self, index: usize) -> ChatChoice {
        let turn = Turn::Message {
            role: "assistant",
            content: (!self.content.is_empty() || self.calls.is_empty()).then(|| mem::take(&mut self.content)),
            reasoning_content: mem::take(&mut self.reasoning),
            tool_calls: self.calls.drain(..).map(|call| Call { index: None, ..call }).collect(),
        };
        self.take_choice(index, turn)
    }

    fn take_delta(&mut self, index: usize) -> Option<ChatChoice> {
        let is_first = !mem::replace(&mut self.has_sent_role, true);
        let has_text = !self.content.is_empty() || !self.reasoning.is_empty() || !self.calls.is_empty();
        let has_tokens = !self.logprobs.is_empty() || self.token_ids.as_ref().is_some_and(|ids| !ids.is_empty());
        if !(is_first || has_text || has_tokens || self.finish_reason.is_some()) {
            return None;
        }
        let turn = Turn::Delta {
            role: is_first.then_some("assistant"),
            content: (is_first || !self.content.is_empty()).then(|| mem::take(&mut self.content)),
            reasoning_content: mem::take(&mut self.reasoning),
            tool_calls: mem::take(&mut self.calls),
        };
        Some(self.take_choice(index, turn))
    }
}

fn logprobs(fields: &mut Fields) -> Result<Option<usize>> {
    match (fields.take("logprobs")?, alternatives(fields, "top_logprobs")?.unwrap_or(0)) {
        (Some(true), count) => Ok(Some(count)),
        (_, 0) => Ok(None),
        _ => Err(ApiError::invalid("top_logprobs", "with `top_logprobs`, `logprobs` must be true")),
    }
}
