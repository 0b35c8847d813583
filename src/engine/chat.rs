//! A chat's reply as thinking, text and tool calls, and as a message for the next turn.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;

use futures_core::Stream;
use serde_json::json;

use super::request::Prompt;
use super::{CancelHandle, Engine, FinishReason, GenerationStream, Request};
use crate::checkpoint::Message;
use crate::reply::{self, Part, ReplyParser, ToolCall};
use crate::{Error, Result};

impl Engine {
    /// As [`submit`](Self::submit) for a chat request, with the reply split into thinking, text and calls to the tools
    /// in the request's [`ChatOptions`](crate::ChatOptions).
    ///
    /// ```
    /// use ascend_llm::{Engine, Message, Request};
    ///
    /// let engine = Engine::builder("test-data/tiny-qwen3-moe").max_batch(1).build()?;
    /// let request = Request::chat([Message::user("What is the capital of France?")]).temperature(0.0);
    /// let reply = engine.chat(request)?.wait()?;
    /// assert_eq!((&*reply.reasoning, &*reply.text), ("France: Paris.", "The capital of France is Paris."));
    /// # Ok::<(), ascend_llm::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`submit`](Self::submit); if the request is not a chat; and if it has tools, but the model's template has no
    /// [known syntax](ReplyParser::supports_tools) for calls.
    pub fn chat(&self, request: Request) -> Result<ChatGeneration> {
        let Prompt::Chat(_, options) = &request.prompt else {
            return Err(Error::InvalidInput(
                "this request is no chat; make it with `Request::chat`, or submit it".into(),
            ));
        };
        let (template, tools) = (self.chat_template()?, options.tools.clone().unwrap_or_default());
        if !tools.is_empty() && !ReplyParser::supports_tools(template) {
            let problem = "this model's chat template has no known syntax for tool calls; leave the tools out, or \
                           submit the request and read its text";
            return Err(Error::Unsupported(problem.into()));
        }
        let prepared = self.prepare(request)?;
        let parser = ReplyParser::new(template, prepared.rendered.as_deref().unwrap_or_default()).tools(&tools);
        Ok(ChatGeneration {
            events: self.submit_prepared(prepared)?.into_stream(),
            parser: Some(parser),
            unread: VecDeque::new(),
            reasoning: String::new(),
            text: String::new(),
            calls: Vec::new(),
            finish_reason: None,
        })
    }
}

/// What a model answered in one turn of a chat.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// Its thinking, without the tags.
    pub reasoning: String,
    /// What it said. A call that is malformed or cut off is here, and not in `calls`.
    pub text: String,
    /// The tools that it wants run, in order.
    pub calls: Vec<ToolCall>,
    /// Why it ended.
    pub finish_reason: FinishReason,
}

impl Reply {
    /// The assistant's message for the conversation. The [results](ToolCall::result) of its calls go after it.
    pub fn message(&self) -> Message {
        let mut fields = json!({ "role": "assistant", "content": self.text });
        if !self.reasoning.is_empty() {
            fields["reasoning_content"] = self.reasoning.as_str().into();
        }
        if !self.calls.is_empty() {
            fields["tool_calls"] = self.calls.iter().map(ToolCall::to_json).collect();
        }
        reply::message(fields)
    }
}

/// A running chat request. [`wait`](Self::wait) or `.await` gives the whole [`Reply`]. Before that, its [`Part`]s can
/// be read as they arrive, by iterating or with [`next_part`](Self::next_part).
#[derive(Debug)]
#[must_use = "dropping a generation cancels it"]
pub struct ChatGeneration {
    events: GenerationStream,
    /// `None` after the last event.
    parser: Option<ReplyParser>,
    unread: VecDeque<Part>,
    reasoning: String,
    text: String,
    calls: Vec<ToolCall>,
    finish_reason: Option<FinishReason>,
}

impl ChatGeneration {
    /// Blocks until the end, and gives the whole reply, with any parts that were already read.
    ///
    /// # Errors
    /// If the request or the engine fails.
    pub fn wait(self) -> Result<Reply> {
        pollster::block_on(self.into_reply())
    }

    /// The iterator's `next` for async code. It works with any runtime, and is cancel safe.
    pub async fn next_part(&mut self) -> Option<Result<Part>> {
        while self.unread.is_empty() {
            let event = match poll_fn(|context| Pin::new(&mut self.events).poll_next(context)).await? {
                Ok(event) => event,
                Err(error) => return Some(Err(error)),
            };
            let mut parts = self.parser.as_mut()?.push(event.text());
            self.finish_reason = event.finish_reason();
            if self.finish_reason.is_some() {
                parts.extend(self.parser.take()?.end(event.ending()));
            }
            parts.into_iter().for_each(|part| self.record(part));
        }
        self.unread.pop_front().map(Ok)
    }

    /// As [`Generation::cancel_handle`](crate::Generation::cancel_handle).
    pub fn cancel_handle(&self) -> CancelHandle {
        self.events.cancel_handle()
    }

    fn record(&mut self, mut part: Part) {
        match &mut part {
            Part::Reasoning(text) => self.reasoning += text,
            Part::Content(text) => self.text += text,
            Part::ToolCall(call) => {
                call.id.get_or_insert_with(|| format!("call_{}", self.calls.len()));
                self.calls.push(call.clone());
            }
        }
        self.unread.push_back(part);
    }

    async fn into_reply(mut self) -> Result<Reply> {
        while self.next_part().await.transpose()?.is_some() {}
        let Self { reasoning, text, calls, finish_reason, .. } = self;
        let failed = || Error::InvalidInput("the generation has already ended with an error".into());
        Ok(Reply { reasoning, text, calls, finish_reason: finish_reason.ok_or_else(failed)? })
    }
}

impl Iterator for ChatGeneration {
    type Item = Result<Part>;

    fn next(&mut self) -> Option<Self::Item> {
        pollster::block_on(self.next_part())
    }
}

impl IntoFuture for ChatGeneration {
    type Output = Result<Reply>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.into_reply())
    }
}
