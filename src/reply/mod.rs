//! Splits what a chat model writes into its thinking, its answer and its tool calls, as the text arrives.
//!
//! [`Engine::chat`](crate::Engine::chat) does so for a request. A [`ReplyParser`] takes text from anywhere:
//!
//! ```
//! use ascend_llm::reply::{Part, ReplyParser};
//! use ascend_llm::{ChatOptions, Engine, Message, Request};
//!
//! let engine = Engine::builder("test-data/tiny-qwen3-moe").max_batch(1).build()?;
//! let messages = [Message::user("What is the capital of France?")];
//! let template = engine.chat_template()?;
//! let mut parser = ReplyParser::new(template, &template.render(&messages, &ChatOptions::new())?);
//!
//! let mut parts = Vec::new();
//! for event in engine.submit(Request::chat(messages).temperature(0.0))? {
//!     parts.extend(parser.push(event?.text()));
//! }
//! parts.extend(parser.finish());
//!
//! let (mut thinking, mut answer) = (String::new(), String::new());
//! for part in parts {
//!     match part {
//!         Part::Reasoning(text) => thinking += &text,
//!         Part::Content(text) => answer += &text,
//!         _ => {}
//!     }
//! }
//! assert_eq!((&*thinking, &*answer), ("France: Paris.", "The capital of France is Paris."));
//! # Ok::<(), ascend_llm::Error>(())
//! ```

mod calls;
mod parser;
mod syntax;
#[cfg(feature = "serve")]
mod tools;
#[cfg(feature = "serve")]
mod turn;

use serde_json::{Value, json};

pub use self::parser::ReplyParser;
#[cfg(feature = "serve")]
pub(crate) use self::{
    tools::{ToolChoice, Tools, tool_name},
    turn::{Finish, Turn, TurnEvent},
};
use crate::checkpoint::{ChatTemplate, Message};

pub(crate) const THINK: &str = "<think>";
pub(crate) const END_THINK: &str = "</think>";

/// A piece of a reply. Texts are never empty, and those of one kind add up to the whole.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// More of the model's thinking, without its tags.
    Reasoning(String),
    /// More of the answer.
    Content(String),
    /// A whole call.
    ToolCall(ToolCall),
}

/// A model's request to run a tool.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ToolCall {
    name: String,
    arguments: String,
    /// What ties a result to it. Of the models, only Kimi writes one.
    pub(crate) id: Option<String>,
}

impl ToolCall {
    /// `None` for a call without a name.
    fn new(name: &str, arguments: String) -> Option<Self> {
        (!name.is_empty()).then(|| Self { name: name.into(), arguments, id: None })
    }

    /// The tool's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The text of a JSON object.
    pub fn arguments(&self) -> &str {
        &self.arguments
    }

    /// The message that gives the model this call's result.
    pub fn result(&self, content: impl Into<String>) -> Message {
        message(json!({ "role": "tool", "tool_call_id": self.id, "name": self.name, "content": content.into() }))
    }

    /// The call as a template reads it in a past message.
    pub(crate) fn to_json(&self) -> Value {
        // An object that is nested too deeply to parse stays text.
        let arguments = self.arguments.parse().unwrap_or_else(|_| Value::from(self.arguments.as_str()));
        json!({ "id": self.id, "type": "function", "function": { "name": self.name, "arguments": arguments } })
    }
}

/// A message from fields that are known to make one.
pub(crate) fn message(fields: Value) -> Message {
    serde_json::from_value(fields).expect("it has a role and text")
}

/// Adds a part, and joins it to a text of its kind.
fn append(parts: &mut Vec<Part>, part: Part) {
    match (parts.last_mut(), part) {
        (_, Part::Reasoning(text) | Part::Content(text)) if text.is_empty() => {}
        (Some(Part::Reasoning(last)), Part::Reasoning(text)) | (Some(Part::Content(last)), Part::Content(text)) => {
            *last += &text;
        }
        (_, part) => parts.push(part),
    }
}

/// Whether a token is one of the tags that a parser looks for. A reply keeps those, even if they are special.
pub(crate) fn is_tag(token: &[u8]) -> bool {
    syntax::tags().chain([THINK, END_THINK]).any(|tag| tag.as_bytes() == token)
}

/// How a reply came to its end, which decides whether a call that is still open counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// By a limit, a cancellation or a stop of the request's own.
    Cut,
    /// By a stop of the request's own that [closes a call](closes_call).
    AtClosingTag,
    /// The model ended its turn.
    Whole,
}

/// Whether a text starts with a tag that ends a call. A reply that is stopped there has the whole of that call.
pub(crate) fn closes_call(text: &[u8]) -> bool {
    syntax::closings().any(|tag| text.trim_ascii_start().starts_with(tag.as_bytes()))
}

/// What this template's models start a call with: the template's own tag, and then any looser ways.
#[cfg(feature = "serve")]
pub(crate) fn call_openings(template: &ChatTemplate) -> Option<&'static [&'static str]> {
    syntax::of(template).map(|syntax| syntax.openings())
}

/// Qwen3's Instruct and Coder models have the thinking tokens too, so only the template tells.
pub(crate) fn thinks(template: &ChatTemplate) -> bool {
    template.mentions(THINK) || template.mentions(END_THINK)
}

/// Templates also take a function without its wrapper.
fn function(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}

fn is_offered(name: &str, tools: &[Value]) -> bool {
    tools.iter().any(|tool| function(tool)["name"] == name)
}
