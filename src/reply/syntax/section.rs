//! The shape that DeepSeek's and Kimi's calls share: a section of calls, each a head and a JSON object between tags.

use serde_json::Value;

use super::scan::{self, Gap, JsonObject};
use super::{CallSyntax, Progress};
use crate::checkpoint::ChatTemplate;
use crate::reply::ToolCall;

const FENCE: &str = "```";
/// Far more than any name needs. Past it, text that only mentions a tag streams on.
const MAX_HEAD_BYTES: usize = 512;

#[derive(Debug)]
pub(super) struct Tags {
    /// Of the section and of a call.
    pub openings: [&'static str; 2],
    /// The one inside a call, and the one that closes it.
    pub inner: [&'static str; 2],
    pub section_end: &'static str,
    /// The call, given the texts before and after the separator that precede the arguments.
    pub call: fn(before: &str, after: &str, arguments: String) -> Option<ToolCall>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Section {
    tags: &'static Tags,
    position: Position,
}

#[derive(Debug, Clone, Copy)]
enum Position {
    InHead,
    InArguments(JsonObject),
    AfterArguments(Gap),
}

impl Section {
    pub const fn start(tags: &'static Tags) -> Self {
        Self { tags, position: Position::InHead }
    }

    /// What follows the tags that open the call.
    fn body<'a>(&self, text: &'a str) -> &'a str {
        self.tags.openings.iter().fold(text, |text, tag| text.strip_prefix(tag).unwrap_or(text).trim_start())
    }
}

impl CallSyntax for Section {
    fn is_used_by(&self, template: &ChatTemplate) -> bool {
        template.mentions(self.tags.openings[1]) && template.mentions(self.tags.inner[0])
    }

    fn openings(&self) -> &'static [&'static str] {
        &self.tags.openings
    }

    fn closing(&self) -> &'static str {
        self.tags.section_end
    }

    fn inner_tags(&self) -> &'static [&'static str] {
        &self.tags.inner
    }

    fn advance(&mut self, text: &str, symbol: char, _: &[Value]) -> Progress {
        let Tags { openings: [section, call], inner: [_, call_end], section_end, .. } = *self.tags;
        let has_reopened = matches!(self.position, Position::InHead)
            && [section, call].iter().any(|tag| self.body(text).ends_with(tag));
        match &mut self.position {
            Position::InHead if symbol == '{' => self.position = Position::InArguments(JsonObject::START),
            Position::InHead if text.ends_with(call_end) => return Progress::Ended(text.len()),
            Position::InHead if has_reopened || text.len() > MAX_HEAD_BYTES => return Progress::Broken,
            Position::InHead => {}
            Position::InArguments(object) => match object.advance(symbol) {
                Some(true) => self.position = Position::AfterArguments(Gap::at(text.len())),
                Some(false) => {}
                None => return Progress::Broken,
            },
            Position::AfterArguments(gap) if symbol == '`' && text[gap.start..].trim_start() == "`" => {
                *gap = Gap::at(text.len());
            }
            Position::AfterArguments(gap) => return gap.close(text, symbol, &[call_end, section_end, call, section]),
        }
        Progress::Open
    }

    fn parse(&self, text: &str, _: &[Value]) -> Option<ToolCall> {
        let [separator, call_end] = self.tags.inner;
        let closed = self.body(text).strip_suffix(call_end);
        let body = closed.unwrap_or(self.body(text));
        // Only the closing tag shows that a call has no arguments.
        let (head, arguments) = body.split_at(body.find('{').or(closed.map(str::len))?);
        let (before, after) = head.split_once(separator).unwrap_or((head, ""));
        let after = after.split_once(FENCE).map_or(after, |(name, _)| name);
        let arguments = scan::arguments(arguments.trim_end().trim_end_matches('`').trim_end())?;
        let is_word = |text: &str| !text.contains(|symbol: char| symbol.is_whitespace() || symbol == '<');
        let (before, after) = (before.trim(), after.trim());
        (self.tags.call)(before, after, arguments).filter(|_| is_word(before) && is_word(after))
    }

    fn boxed(&self) -> Box<dyn CallSyntax> {
        Box::new(*self)
    }
}
