//! Tells a reply's thinking from its answer, a character at a time, and passes both to the finder of calls.

use std::mem;
use std::sync::Arc;

use serde_json::Value;

use super::calls::CallFinder;
use super::{END_THINK, Ending, Part, THINK, append, syntax, thinks};
use crate::checkpoint::ChatTemplate;

/// Parses one reply, in time linear in its length. The result is the same wherever the text is split.
///
/// Only tags, and the whitespace that the template writes around them, are dropped. A call that is malformed or cut
/// off comes back as content. [`Engine::chat`](crate::Engine::chat) runs one for you.
#[derive(Debug, Clone)]
pub struct ReplyParser {
    state: State,
    /// Whitespace that is held back, because a thinking tag may follow it.
    blank: String,
    /// How many bytes of the awaited tag have followed `blank`.
    matched: usize,
    /// Whether a thinking tag has been followed only by newlines.
    skips_newlines: bool,
    calls: CallFinder,
    /// The thinking from where a call may start. A call in it was only a draft if the thinking is closed after all.
    draft: String,
    parts: Vec<Part>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    /// The model may yet open a thinking block.
    Start,
    Reasoning,
    Content,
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
            state,
            blank: String::new(),
            matched: 0,
            skips_newlines: state == State::Reasoning,
            calls: CallFinder::new(syntax::of(template), Arc::default()),
            draft: String::new(),
            parts: Vec::new(),
        }
    }

    /// Whether this template's models write calls in a known syntax: Qwen3's, Qwen3-Coder's, DeepSeek's or Kimi's. If
    /// not, their calls stay in the content.
    pub fn supports_tools(template: &ChatTemplate) -> bool {
        syntax::of(template).is_some()
    }

    /// The tools that the model was offered, each in OpenAI's shape. Without any, nothing is taken for a call.
    ///
    /// Their schemas give Qwen3-Coder's arguments their types. Calls are not checked against them: a model may name
    /// a tool that does not exist, or leave out an argument.
    #[must_use]
    pub fn tools(mut self, tools: &[Value]) -> Self {
        self.calls = self.calls.with_tools(tools.into());
        self
    }

    /// The parts that this text settles. What may be the start of a tag, and a call that is not whole, is held back.
    #[must_use]
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        text.chars().for_each(|symbol| self.read(symbol));
        mem::take(&mut self.parts)
    }

    /// Ends a reply that may have been cut off, and gives what was held back as text.
    #[must_use]
    pub fn finish(self) -> Vec<Part> {
        self.end(Ending::Cut)
    }

    /// Ends a reply that the model ended itself: with [`FinishReason::Stop`](crate::FinishReason::Stop), and not at a
    /// stop string of yours. Unlike [`finish`](Self::finish), it takes a last call that lacks its closing tag, and
    /// calls in thinking that was never closed.
    #[must_use]
    pub fn finish_whole(self) -> Vec<Part> {
        self.end(Ending::Whole)
    }

    pub(crate) fn end(mut self, ending: Ending) -> Vec<Part> {
        // A call in the thinking is only a draft, unless the model itself ends its turn there.
        let is_whole = ending == Ending::Whole || (ending == Ending::AtClosingTag && self.state != State::Reasoning);
        let tag = if self.state == State::Start { THINK } else { END_THINK };
        self.release(tag);
        self.calls.finish(is_whole);
        if self.state == State::Reasoning && !(is_whole && self.calls.has_called) {
            self.pass_thinking_tag(State::Content);
        }
        for (index, part) in mem::take(&mut self.calls.parts).into_iter().enumerate() {
            match part {
                // The first call has ended the thinking.
                Part::Content(text) if index == 0 && self.state == State::Reasoning => {
                    append(&mut self.parts, Part::Reasoning(text.trim_end_matches('\n').into()));
                }
                part => append(&mut self.parts, part),
            }
        }
        self.parts
    }

    fn read(&mut self, symbol: char) {
        if self.skips_newlines && symbol == '\n' {
            return;
        }
        self.skips_newlines = false;
        let (tag, next, is_blank) = match self.state {
            State::Start => (THINK, State::Reasoning, symbol.is_whitespace()),
            State::Reasoning => (END_THINK, State::Content, symbol == '\n'),
            State::Content => return self.pass_on(symbol.encode_utf8(&mut [0; 4])),
        };
        if tag[self.matched..].starts_with(symbol) {
            self.matched += 1;
            if self.matched == tag.len() {
                self.pass_thinking_tag(next);
            }
        } else if self.matched == 0 && is_blank {
            self.blank.push(symbol);
        } else if self.matched == 0 && self.state == State::Reasoning {
            self.blank.push(symbol);
            self.release(tag);
        } else {
            if self.state == State::Start {
                self.state = State::Content;
            }
            // A tag's first character does not come again in it, so a failed match hides no other.
            self.release(tag);
            self.read(symbol);
        }
    }

    fn pass_thinking_tag(&mut self, next: State) {
        append(&mut self.parts, Part::Reasoning(mem::take(&mut self.draft)));
        self.calls.restart();
        self.blank.clear();
        (self.state, self.matched, self.skips_newlines) = (next, 0, true);
    }

    /// Passes on what was held back for a `tag` that did not come.
    fn release(&mut self, tag: &str) {
        let text = mem::take(&mut self.blank) + &tag[..mem::take(&mut self.matched)];
        self.pass_on(&text);
    }

    fn pass_on(&mut self, text: &str) {
        self.calls.push(text);
        if self.state != State::Reasoning {
            return self.calls.parts.drain(..).for_each(|part| append(&mut self.parts, part));
        }
        self.draft += text;
        if !self.calls.has_called
            && let Some(Part::Content(thought)) = self.calls.parts.pop()
        {
            self.draft.drain(..thought.len());
            append(&mut self.parts, Part::Reasoning(thought));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_at_a_closing_tag_runs_no_call_that_the_thinking_drafted() {
        let template = ChatTemplate::from_dir("test-data/tiny-qwen3-moe").unwrap();
        let calls = |start: &str, ending| {
            let mut parser = ReplyParser::new(&template, "").tools(&[serde_json::json!({ "name": "f" })]);
            let mut parts = parser.push(&format!("{start}<tool_call>\n{{\"name\": \"f\", \"arguments\": {{}}}}\n"));
            parts.extend(parser.end(ending));
            parts.iter().filter(|part| matches!(part, Part::ToolCall(_))).count()
        };
        let endings = [Ending::Cut, Ending::AtClosingTag, Ending::Whole];
        assert_eq!(endings.map(|ending| calls("<think>\nI might use ", ending)), [0, 0, 1]);
        assert_eq!(endings.map(|ending| calls("<think>\nYes.\n</think>\n\n", ending)), [0, 1, 1]);
    }
}
