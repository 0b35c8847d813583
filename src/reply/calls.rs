//! Finds the calls in a text, a character at a time.

use std::mem;
use std::sync::Arc;

use serde_json::Value;

use super::syntax::{CallSyntax, Progress};
use super::{Part, append};

/// Gives content and calls. Up to the first call, the content is exactly the text.
#[derive(Debug, Clone)]
pub(super) struct CallFinder {
    syntax: Option<&'static dyn CallSyntax>,
    tools: Arc<[Value]>,
    /// Whitespace that is held back, because a tag may follow it.
    blank: String,
    /// What has followed `blank`: the start of a tag, or the open call.
    held: String,
    /// The position in the open call.
    call: Option<Box<dyn CallSyntax>>,
    /// Whether any content has come since the start, or the latest call.
    has_content: bool,
    pub has_called: bool,
    pub parts: Vec<Part>,
}

impl CallFinder {
    pub fn new(syntax: Option<&'static dyn CallSyntax>, tools: Arc<[Value]>) -> Self {
        let (blank, held, parts) = Default::default();
        Self { syntax, tools, blank, held, call: None, has_content: false, has_called: false, parts }
    }

    pub fn with_tools(&self, tools: Arc<[Value]>) -> Self {
        Self::new(self.syntax, tools)
    }

    /// Forgets all that it has read.
    pub fn restart(&mut self) {
        *self = self.with_tools(self.tools.clone());
    }

    pub fn push(&mut self, text: &str) {
        match self.syntax.filter(|_| !self.tools.is_empty()) {
            Some(syntax) => text.chars().for_each(|symbol| self.read(syntax, symbol)),
            None => self.emit(text),
        }
    }

    /// Ends the text. An open call counts only if the text `is_whole`, since more of it might have come.
    pub fn finish(&mut self, is_whole: bool) {
        if is_whole && self.call.is_some() {
            self.end_call(self.held.len());
        }
        if !(self.follows_call() && self.held.is_empty()) {
            self.release();
        }
    }

    fn follows_call(&self) -> bool {
        self.has_called && !self.has_content
    }

    fn read(&mut self, syntax: &'static dyn CallSyntax, symbol: char) {
        self.held.push(symbol);
        if let Some(call) = &mut self.call {
            return match call.advance(&self.held, symbol, &self.tools) {
                Progress::Open => {}
                Progress::Ended(length) => self.end_call(length),
                Progress::Broken => self.abandon_call(syntax),
            };
        }
        let closing = if self.follows_call() { syntax.closing() } else { "" };
        if syntax.openings().iter().any(|tag| *tag == self.held) {
            self.call = Some(syntax.boxed());
        } else if closing == self.held {
            self.blank.clear();
            self.held.clear();
        } else if closing.starts_with(&self.held) || starts_opening(syntax, &self.held) {
            // The next character decides.
        } else if self.held.len() > symbol.len_utf8() {
            // A tag's first character does not come again in it, so a failed match hides no other.
            self.held.pop();
            self.release();
            self.read(syntax, symbol);
        } else if symbol.is_whitespace() {
            self.blank.extend(self.held.pop());
        } else {
            self.release();
        }
    }

    /// The open call is the first `length` bytes of what is held.
    fn end_call(&mut self, length: usize) {
        let Some(syntax) = self.call.take() else { return };
        let rest = self.held.split_off(length);
        match syntax.parse(&self.held, &self.tools) {
            Some(call) => {
                let blank = mem::take(&mut self.blank);
                if self.has_content {
                    self.emit(syntax.kept_blank(&blank));
                }
                self.held.clear();
                self.parts.push(Part::ToolCall(call));
                (self.has_content, self.has_called) = (false, true);
            }
            None => self.release(),
        }
        self.push(&rest);
    }

    /// Turns the open call into content. Its last few characters may be the start of a real one.
    fn abandon_call(&mut self, syntax: &dyn CallSyntax) {
        let last_tag = self.held.rfind(|symbol| syntax.openings().iter().any(|tag| tag.starts_with(symbol)));
        let last_tag = last_tag.filter(|&start| start > 0 && starts_opening(syntax, &self.held[start..]));
        let rest = self.held.split_off(last_tag.unwrap_or(self.held.len()));
        self.call = None;
        self.release();
        self.push(&rest);
    }

    /// Emits what was held back.
    fn release(&mut self) {
        let text = mem::take(&mut self.blank) + &mem::take(&mut self.held);
        self.emit(&text);
    }

    fn emit(&mut self, text: &str) {
        self.has_content |= !text.is_empty();
        append(&mut self.parts, Part::Content(text.into()));
    }
}

fn starts_opening(syntax: &dyn CallSyntax, text: &str) -> bool {
    syntax.openings().iter().any(|tag| tag.starts_with(text))
}
