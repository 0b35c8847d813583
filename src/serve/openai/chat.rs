//! `/v1/chat/completions`.

use std::mem;

use serde::Serialize;
use serde_json::Value;

use super::envelope::{ChoiceWriter, Started};
use super::fields::UNREAD;
use super::settings::{take_alternatives, take_settings};
use super::tokens::{PromptLogprobs, finite, token_name};
use super::tools::take_tools;
use crate::checkpoint::Tokenizer;
use crate::engine::request::json::{Fields, take_chat_options, take_messages};
use crate::reply::{Finish, Turn, TurnEvent};
use crate::serve::admission::Admitted;
use crate::serve::chat::{Chat, thinking_at};
use crate::serve::dialect::random_id;
use crate::serve::error::{ApiError, Result};
use crate::{ChatOptions, Event, FinishReason};

#[derive(Serialize)]
pub(super) struct ChatChoice {
    index: usize,
    #[serde(flatten)]
    body: Body,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Body {
    Message {
        role: &'static str,
        content: Option<String>,
        #[serde(flatten)]
        reasoning: Option<Reasoning>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<Call>,
    },
    Delta {
        #[serde(skip_serializing_if = "Option::is_none")]
        role: Option<&'static str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        content: Option<String>,
        #[serde(flatten)]
        reasoning: Option<Reasoning>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<Call>,
    },
}

/// vLLM has renamed it, and clients read one name or the other.
#[derive(Serialize)]
struct Reasoning {
    reasoning: String,
    reasoning_content: String,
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
pub(super) struct ChatWriter {
    /// `None` after the last event.
    turn: Option<Turn>,
    tokenizer: Option<Tokenizer>,
    calls_made: usize,
    has_sent_role: bool,
    content: String,
    reasoning: String,
    calls: Vec<Call>,
    logprobs: Vec<GeneratedToken>,
    token_ids: Option<Vec<u32>>,
    finish_reason: Option<&'static str>,
    hides_reasoning: bool,
    has_thought: bool,
    /// The prompt and the count of alternatives, until the first event brings their log-probabilities.
    to_score: Option<(Vec<u32>, usize)>,
    prompt_logprobs: Option<PromptLogprobs>,
}

impl ChatWriter {
    fn write(&mut self, events: Vec<TurnEvent>) {
        for event in events {
            match event {
                TurnEvent::Reasoning(text) => {
                    self.has_thought = true;
                    if !self.hides_reasoning {
                        self.reasoning += &text;
                    }
                }
                TurnEvent::Text(text) => self.content += &text,
                TurnEvent::Call(call) => {
                    let function = Function { name: call.name().into(), arguments: call.arguments().into() };
                    let index = Some(self.calls_made);
                    let id = call.id.unwrap_or_else(|| random_id("call_"));
                    self.calls.push(Call { index, id, r#type: "function", function });
                    self.calls_made += 1;
                }
                TurnEvent::End(Finish::Stop) => self.finish_reason = Some("stop"),
                TurnEvent::End(Finish::ToolCalls) => self.finish_reason = Some("tool_calls"),
                TurnEvent::End(Finish::Length) => self.finish_reason = Some("length"),
            }
        }
    }

    fn take_reasoning(&mut self) -> Option<Reasoning> {
        let text = mem::take(&mut self.reasoning);
        (!text.is_empty()).then(|| Reasoning { reasoning: text.clone(), reasoning_content: text })
    }

    fn token(&self, id: u32, logprob: f32) -> Token {
        let tokenizer = self.tokenizer.as_ref();
        let bytes = tokenizer.map(|tokenizer| tokenizer.token_bytes(id).into()).unwrap_or_default();
        Token { token: token_name(tokenizer, id), logprob: finite(logprob), bytes }
    }

    fn take_choice(&mut self, index: usize, body: Body) -> ChatChoice {
        ChatChoice {
            index,
            body,
            logprobs: (!self.logprobs.is_empty()).then(|| Logprobs { content: mem::take(&mut self.logprobs) }),
            finish_reason: self.finish_reason,
            token_ids: self.token_ids.as_mut().map(mem::take),
        }
    }
}

impl ChoiceWriter for ChatWriter {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Choice = ChatChoice;

    fn start(mut fields: Fields, admitted: &mut Admitted) -> Result<Started<Self>> {
        let chat = take_chat(&mut fields)?;
        let returns_token_ids = fields.take("return_token_ids")?.unwrap_or(false);
        let hides_reasoning = fields.take("include_reasoning")? == Some(false);
        UNREAD.settle(fields)?;

        let alternatives = chat.settings.each.prompt_logprobs;
        let (turn, submitted) = chat.submit(admitted, "messages")?;
        let prompt = submitted.generations[0].prompt_ids();
        let writer = |index| Self {
            turn: Some(turn.clone()),
            tokenizer: admitted.engine().tokenizer().cloned(),
            token_ids: returns_token_ids.then(Vec::new),
            hides_reasoning,
            to_score: alternatives.filter(|_| index == 0).map(|count| (prompt.into(), count)),
            ..Self::default()
        };
        let writers = (0..submitted.generations.len()).map(writer).collect();
        let prompt_token_ids = returns_token_ids.then(|| prompt.into());
        Ok(Started { writers, submitted, prompt_token_ids })
    }

    fn take_prompt_logprobs(&mut self) -> Option<PromptLogprobs> {
        self.prompt_logprobs.take()
    }

    fn push(&mut self, event: &Event) {
        let Some(mut turn) = self.turn.take() else { return };
        if let Some((prompt, count)) = self.to_score.take() {
            let scores = event.prompt_logprobs();
            self.prompt_logprobs = Some(PromptLogprobs::new(self.tokenizer.as_ref(), &prompt, scores, count));
        }
        self.write(turn.push(event.text()));
        match event.finish_reason() {
            Some(reason) => self.write(turn.finish(reason == FinishReason::Length, event.ending())),
            None => self.turn = Some(turn),
        }
        if let Some(ids) = &mut self.token_ids {
            ids.extend(event.token_id());
        }
        if let Some((id, logprobs)) = event.token_id().zip(event.logprobs()) {
            let top_logprobs = logprobs.top.iter().map(|&(id, logprob)| self.token(id, logprob)).collect();
            self.logprobs.push(GeneratedToken { token: self.token(id, logprobs.logprob), top_logprobs });
        }
    }

    fn into_whole(mut self, index: usize) -> ChatChoice {
        let has_content = !self.content.is_empty() || (self.calls.is_empty() && !self.has_thought);
        let body = Body::Message {
            role: "assistant",
            content: has_content.then(|| mem::take(&mut self.content)),
            reasoning: self.take_reasoning(),
            tool_calls: self.calls.drain(..).map(|call| Call { index: None, ..call }).collect(),
        };
        self.take_choice(index, body)
    }

    fn take_delta(&mut self, index: usize) -> Option<ChatChoice> {
        let is_first = !mem::replace(&mut self.has_sent_role, true);
        let has_text = !self.content.is_empty() || !self.reasoning.is_empty() || !self.calls.is_empty();
        let has_tokens = !self.logprobs.is_empty() || self.token_ids.as_ref().is_some_and(|ids| !ids.is_empty());
        if !(is_first || has_text || has_tokens || self.finish_reason.is_some()) {
            return None;
        }
        let body = Body::Delta {
            role: is_first.then_some("assistant"),
            content: (is_first || !self.content.is_empty()).then(|| mem::take(&mut self.content)),
            reasoning: self.take_reasoning(),
            tool_calls: mem::take(&mut self.calls),
        };
        Some(self.take_choice(index, body))
    }
}

pub(super) fn take_chat(fields: &mut Fields) -> Result<Chat> {
    let tools = take_tools(fields)?;
    let messages = take_messages(fields)?.ok_or_else(|| ApiError::missing("messages"))?;
    let options = take_thinking(fields)?;
    let options = take_chat_options(fields, options)?;
    let logprobs = take_logprobs(fields)?;
    Ok(Chat { messages, options, tools, settings: take_settings(fields, logprobs)? })
}

/// Some clients send the Responses API's `reasoning` here too, or a flag under that name.
fn take_thinking(fields: &mut Fields) -> Result<ChatOptions> {
    let reasoning: Value = fields.take("reasoning")?.unwrap_or_default();
    match (fields.take("reasoning_effort")?, reasoning.get("enabled").unwrap_or(&reasoning)) {
        (Some(level), _) => thinking_at(&level, "reasoning_effort"),
        (None, Value::Bool(thinks)) => Ok(ChatOptions::new().variable("enable_thinking", *thinks)),
        (None, _) => thinking_at(&reasoning["effort"], "reasoning.effort"),
    }
}

fn take_logprobs(fields: &mut Fields) -> Result<Option<usize>> {
    match (fields.take("logprobs")?, take_alternatives(fields, "top_logprobs")?.unwrap_or(0)) {
        (Some(true), count) => Ok(Some(count)),
        (_, 0) => Ok(None),
        _ => Err(ApiError::invalid("top_logprobs", "with `top_logprobs`, `logprobs` must be true")),
    }
}
