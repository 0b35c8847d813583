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

mod call;
mod parameters;

use std::mem;

use serde_json::Value;

pub use self::call::ToolCall;
use self::call::{CALL, OpenCall, Progress, Syntax};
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

/// Parses one reply, in time linear in its length. The result is the same wherever the text is split.
///
/// Only tags, and the whitespace that the template writes around them, are dropped. A call that is malformed or cut
/// off comes back as content.
#[derive(Debug, Clone)]
pub struct ReplyParser {
    syntax: Option<Syntax>,
    tools: Vec<Value>,
    state: State,
    /// Whitespace that is held back, because a tag may follow it.
    blank: String,
    /// How many bytes of the awaited tag have followed `blank`.
    matched: usize,
    /// Whether a thinking tag has been followed only by newlines.
    skips_newlines: bool,
    /// Whether any content has come since the start, or the latest call.
    has_content: bool,
    has_called: bool,
    parts: Vec<Part>,
}

#[derive(Debug, Clone)]
enum State {
    /// The model may yet open a thinking block.
    Start,
    Reasoning,
    Content,
    Call(OpenCall),
}

impl ReplyParser {
    /// A parser for the reply to `prompt`, which `template` rendered.
    ///
    /// The template shows whether the model thinks and how it writes calls. The prompt's end shows whether the
    /// thinking block is already open, as for Qwen3's Thinking models, or closed, as with `enable_thinking` false.
    pub fn new(template: &ChatTemplate, prompt: &str) -> Self {
        let state = match prompt.trim_end() {
            prompt if !thinks(template) || prompt.ends_with(END_THINK) => State::Content,
            prompt if prompt.ends_with(THINK) => State::Reasoning,
            _ => State::Start,
        };
        Self {
            syntax: Syntax::of(template),
            tools: Vec::new(),
            skips_newlines: matches!(state, State::Reasoning),
            state,
            blank: String::new(),
            matched: 0,
            has_content: false,
            has_called: false,
            parts: Vec::new(),
        }
    }

    /// Whether this template's models write calls in a known syntax: Qwen3's JSON, or Qwen3-Coder's tags. If not,
    /// their calls stay in the content.
    pub fn supports_tools(template: &ChatTemplate) -> bool {
        Syntax::of(template).is_some()
    }

    /// The tools that the model was offered, each in OpenAI's shape. Without any, nothing is taken for a call.
    ///
    /// Their schemas give Qwen3-Coder's arguments their types. Calls are not checked against them: a model may name
    /// a tool that does not exist, or leave out an argument.
    #[must_use]
    pub fn tools(mut self, tools: &[Value]) -> Self {
        self.tools = tools.to_vec();
        self
    }

    /// The parts that this text settles. What may be the start of a tag, and a call that is not whole, is held back.
    #[must_use]
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        text.chars().for_each(|symbol| self.read(symbol));
        mem::take(&mut self.parts)
    }

    /// Ends the reply, and gives what was held back.
    #[must_use]
    pub fn finish(mut self) -> Vec<Part> {
        match &mut self.state {
            State::Start => self.release(THINK),
            State::Reasoning => self.release(END_THINK),
            State::Content if self.has_called && !self.has_content && self.matched == 0 => {}
            State::Content => self.release(CALL),
            State::Call(call) => {
                let text = mem::take(&mut call.text);
                self.emit_after_blank(&text);
            }
        }
        self.parts
    }

    fn read(&mut self, symbol: char) {
        if self.skips_newlines && symbol == '\n' {
            return;
        }
        self.skips_newlines = false;
        match &mut self.state {
            State::Start => self.read_start(symbol),
            State::Reasoning => {
                if self.completes(END_THINK, symbol, symbol == '\n') {
                    self.pass_thinking_tag(State::Content);
                }
            }
            State::Content => match self.syntax.filter(|_| !self.tools.is_empty()) {
                Some(syntax) => {
                    if self.completes(CALL, symbol, symbol.is_whitespace()) {
                        self.state = State::Call(OpenCall::new(syntax));
                    }
                }
                None => self.emit_after_blank(symbol.encode_utf8(&mut [0; 4])),
            },
            State::Call(call) => match call.push(symbol) {
                Progress::Open => {}
                Progress::Closed => match call.parse(&self.tools) {
                    Some(call) => self.emit_call(call),
                    None => self.abandon_call(),
                },
                Progress::Broken => self.abandon_call(),
            },
        }
    }

    fn read_start(&mut self, symbol: char) {
        if THINK[self.matched..].starts_with(symbol) {
            self.matched += 1;
            if self.matched == THINK.len() {
                self.pass_thinking_tag(State::Reasoning);
            }
        } else if self.matched == 0 && symbol.is_whitespace() {
            self.blank.push(symbol);
        } else {
            self.state = State::Content;
            let held = &THINK[..mem::take(&mut self.matched)];
            held.chars().chain([symbol]).for_each(|symbol| self.read(symbol));
        }
    }

    fn pass_thinking_tag(&mut self, next: State) {
        self.blank.clear();
        (self.state, self.matched, self.skips_newlines) = (next, 0, true);
    }

    /// Whether `symbol` completes `tag`. Text that can be neither the tag nor whitespace before it is emitted.
    fn completes(&mut self, tag: &str, symbol: char, is_blank: bool) -> bool {
        // A tag has one `<`, so a failed match hides no other.
        if self.matched > 0 && !tag[self.matched..].starts_with(symbol) {
            self.release(tag);
        }
        if tag[self.matched..].starts_with(symbol) {
            self.matched = (self.matched + 1) % tag.len();
            return self.matched == 0;
        }
        if is_blank {
            self.blank.push(symbol);
        } else {
            self.emit_after_blank(symbol.encode_utf8(&mut [0; 4]));
        }
        false
    }

    fn emit_call(&mut self, call: ToolCall) {
        // Qwen3's template puts one newline between text and a call. Coder's trims the text.
        let blank = mem::take(&mut self.blank);
        if self.has_content && self.syntax == Some(Syntax::Json) {
            self.emit(blank.strip_suffix('\n').unwrap_or(&blank));
        }
        self.parts.push(Part::ToolCall(call));
        (self.state, self.has_content, self.has_called) = (State::Content, false, true);
    }

    /// Turns the open call into content. Its last few characters may be the start of a real one.
    fn abandon_call(&mut self) {
        let State::Call(OpenCall { text, .. }) = mem::replace(&mut self.state, State::Content) else { return };
        let last_tag = text.rfind('<').filter(|&start| start > 0 && CALL.starts_with(&text[start..]));
        let (content, rest) = text.split_at(last_tag.unwrap_or(text.len()));
        self.emit_after_blank(content);
        rest.chars().for_each(|symbol| self.read(symbol));
    }

    /// Emits what was held back for a `tag` that did not come.
    fn release(&mut self, tag: &str) {
        let matched = mem::take(&mut self.matched);
        self.emit_after_blank(&tag[..matched]);
    }

    fn emit_after_blank(&mut self, text: &str) {
        let blank = mem::take(&mut self.blank);
        self.emit(&blank);
        self.emit(text);
    }

    fn emit(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        let is_reasoning = matches!(self.state, State::Reasoning);
        self.has_content |= !is_reasoning;
        match (self.parts.last_mut(), is_reasoning) {
            (Some(Part::Reasoning(last)), true) | (Some(Part::Content(last)), false) => last.push_str(text),
            (_, true) => self.parts.push(Part::Reasoning(text.into())),
            (_, false) => self.parts.push(Part::Content(text.into())),
        }
    }
}

/// Qwen3's Instruct and Coder models have the thinking tokens too, so only the template tells.
pub(crate) fn thinks(template: &ChatTemplate) -> bool {
    template.mentions(THINK) || template.mentions(END_THINK)
}
