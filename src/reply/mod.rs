//! Splits what a chat model writes into its thinking, its answer and its tool calls, as the text arrives.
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

mod parser;
mod syntax;
#[cfg(feature = "serve")]
mod tools;
#[cfg(feature = "serve")]
mod turn;

use serde_json::Value;

pub use self::parser::ReplyParser;
#[cfg(feature = "serve")]
pub(crate) use self::{
    tools::{ToolChoice, Tools, tool_name},
    turn::{Finish, Turn, TurnEvent},
};
use crate::checkpoint::ChatTemplate;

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
}

impl ToolCall {
    /// The tool's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The text of a JSON object.
    pub fn arguments(&self) -> &str {
        &self.arguments
    }
}

/// Qwen3's Instruct and Coder models have the thinking tokens too, so only the template tells.
pub(crate) fn thinks(template: &ChatTemplate) -> bool {
    template.mentions(THINK) || template.mentions(END_THINK)
}

/// Templates also take a function without its wrapper.
fn function(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}
