//! Finds the thinking and the calls in a reply, a character at a time.

use std::mem;

use serde_json::Value;

use super::syntax::{self, CallSyntax, Progress, continue_tag};
use super::{END_THINK, Part, THINK, ToolCall, thinks};
use crate::checkpoint::ChatTemplate;

/// Parses one reply, in time linear in its length. The result is the same wherever the text is split.
///
/// Only tags, and the whitespace that the template writes around them, are dropped. A call that is malformed or cut
/// off comes back as content.
#[derive(Debug, Clone)]
pub struct ReplyParser {
    syntax: Option<&'static dyn CallSyntax>,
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

/// A call whose closing tag has not come.
#[derive(Debug, Clone)]
struct OpenCall {
    /// From the opening tag on.
    text: String,
    syntax: Box<dyn CallSyntax>,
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
            syntax: syntax::of(template),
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
        syntax::of(template).is_some()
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
            State::Content => self.release(self.syntax.map_or("", CallSyntax::opening)),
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
                    if self.completes(syntax.opening(), symbol, symbol.is_whitespace()) {
                        self.state = State::Call(OpenCall { text: syntax.opening().into(), syntax: syntax.boxed() });
                    }
                }
                None => self.emit_after_blank(symbol.encode_utf8(&mut [0; 4])),
            },
            State::Call(OpenCall { text, syntax }) => {
                text.push(symbol);
                match syntax.advance(text, symbol) {
                    Progress::Open => {}
                    Progress::Closed => match syntax.parse(text, &self.tools).filter(|call| !call.name.is_empty()) {
                        Some(call) => self.emit_call(call),
                        None => self.abandon_call(),
                    },
                    Progress::Broken => self.abandon_call(),
                }
            }
        }
    }

    fn read_start(&mut self, symbol: char) {
        if let Some(matched) = continue_tag(THINK, self.matched, symbol) {
            self.matched = matched;
            if matched == THINK.len() {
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
        // A tag's first character does not come again in it, so a failed match hides no other.
        if self.matched > 0 && continue_tag(tag, self.matched, symbol).is_none() {
            self.release(tag);
        }
        if let Some(matched) = continue_tag(tag, self.matched, symbol) {
            self.matched = matched % tag.len();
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
        let blank = mem::take(&mut self.blank);
        if self.has_content
            && let Some(syntax) = self.syntax
        {
            self.emit(syntax.kept_blank(&blank));
        }
        self.parts.push(Part::ToolCall(call));
        (self.state, self.has_content, self.has_called) = (State::Content, false, true);
    }

    /// Turns the open call into content. Its last few characters may be the start of a real one.
    fn abandon_call(&mut self) {
        let State::Call(OpenCall { text, syntax }) = mem::replace(&mut self.state, State::Content) else { return };
        let opening = syntax.opening();
        let last_tag = text.rfind(|symbol| opening.starts_with(symbol));
        let last_tag = last_tag.filter(|&start| start > 0 && opening.starts_with(&text[start..]));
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

#[cfg(test)]
mod tests {
    use super::*;

    const OPEN: &str = "⟦call▁";

    /// `⟦call▁NAME⟧`, with no ASCII at either end of a tag.
    #[derive(Debug)]
    struct Brackets;

    impl CallSyntax for Brackets {
        fn is_used_by(&self, _: &ChatTemplate) -> bool {
            true
        }

        fn opening(&self) -> &'static str {
            OPEN
        }

        fn kept_blank<'a>(&self, blank: &'a str) -> &'a str {
            blank
        }

        fn advance(&mut self, _: &str, symbol: char) -> Progress {
            match symbol {
                '⟧' => Progress::Closed,
                'a'..='z' => Progress::Open,
                _ => Progress::Broken,
            }
        }

        fn parse(&self, text: &str, _: &[Value]) -> Option<ToolCall> {
            Some(ToolCall { name: text.strip_prefix(OPEN)?.strip_suffix('⟧')?.into(), arguments: "{}".into() })
        }

        fn boxed(&self) -> Box<dyn CallSyntax> {
            Box::new(Self)
        }
    }

    #[test]
    fn tags_need_not_be_ascii() {
        let template = ChatTemplate::from_dir("test-data/tiny-qwen3-moe").unwrap();
        let mut parser =
            ReplyParser { syntax: Some(&Brackets), ..ReplyParser::new(&template, "") }.tools(&[Value::Null]);
        // A tag that is given up, a call that the next one breaks, a whole call, and a tag that is cut off.
        let parts = parser.push("é⟦ca ⟦call▁x⟦call▁f⟧⟦call");
        let call = ToolCall { name: "f".into(), arguments: "{}".into() };
        assert_eq!(parts, [Part::Content("é⟦ca ⟦call▁x".into()), Part::ToolCall(call)]);
        assert_eq!(parser.finish(), [Part::Content("⟦call".into())]);
    }
}
