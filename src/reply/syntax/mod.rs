//! The ways in which models write tool calls, one in each file.

mod qwen;
mod qwen_coder;

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};

use serde_json::Value;

use super::ToolCall;
use crate::checkpoint::ChatTemplate;

/// The first that a template uses is its model's.
const SYNTAXES: [&dyn CallSyntax; 2] = [&qwen_coder::QwenCoder::START, &qwen::Qwen::START];

/// One way to write a call. A value is a position within a call, and those in [`SYNTAXES`] are just past the opening
/// tag. The bounds keep the auto traits of [`ReplyParser`](super::ReplyParser).
pub(super) trait CallSyntax: Debug + Send + Sync + UnwindSafe + RefUnwindSafe {
    fn is_used_by(&self, template: &ChatTemplate) -> bool;

    /// The tag that opens a call. It need not be ASCII, but its first character must not come again in it.
    fn opening(&self) -> &'static str;

    /// What belongs to the content of the whitespace between it and a call. The template writes the rest.
    fn kept_blank<'a>(&self, blank: &'a str) -> &'a str;

    /// Moves past `symbol`, which `text` ends with. `text` starts with the opening tag.
    fn advance(&mut self, text: &str, symbol: char) -> Progress;

    /// The call in a `text` that was [`Closed`](Progress::Closed), unless it is malformed.
    fn parse(&self, text: &str, tools: &[Value]) -> Option<ToolCall>;

    fn boxed(&self) -> Box<dyn CallSyntax>;
}

impl Clone for Box<dyn CallSyntax> {
    fn clone(&self) -> Self {
        self.boxed()
    }
}

pub(super) enum Progress {
    Open,
    Closed,
    /// No text that follows could make it a call.
    Broken,
}

pub(super) fn of(template: &ChatTemplate) -> Option<&'static dyn CallSyntax> {
    SYNTAXES.into_iter().find(|syntax| syntax.is_used_by(template))
}

/// How many bytes of `tag` are matched once `symbol` follows the first `matched`, unless it does not continue them.
pub(super) fn continue_tag(tag: &str, matched: usize, symbol: char) -> Option<usize> {
    tag[matched..].starts_with(symbol).then(|| matched + symbol.len_utf8())
}
