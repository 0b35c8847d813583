//! The ways in which models write tool calls, one in each file.

mod deepseek;
mod kimi;
mod qwen;
mod qwen_coder;
mod scan;
mod section;
mod typed_value;

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};

use serde_json::Value;

use super::ToolCall;
use crate::checkpoint::ChatTemplate;

/// The first that a template uses is its model's.
const SYNTAXES: [&dyn CallSyntax; 4] =
    [&qwen_coder::QwenCoder::START, &qwen::Qwen::START, &deepseek::DEEPSEEK, &kimi::KIMI];

/// One way to write a call. A value is a position within a call, and those in [`SYNTAXES`] are just past an opening.
/// The bounds keep the auto traits of [`ReplyParser`](super::ReplyParser).
pub(super) trait CallSyntax: Debug + Send + Sync + UnwindSafe + RefUnwindSafe {
    fn is_used_by(&self, template: &ChatTemplate) -> bool;

    /// What a call can start with. The template writes the first, and the others are what is left when a model omits
    /// that. None may have the first character of any, other than at its start.
    fn openings(&self) -> &'static [&'static str];

    /// The tag that the template writes after the last call.
    fn closing(&self) -> &'static str;

    /// The tags between an opening and the closing. The last follows a call's arguments.
    fn inner_tags(&self) -> &'static [&'static str] {
        &[]
    }

    /// What belongs to the content of the whitespace between it and a call. The template writes the rest.
    fn kept_blank<'a>(&self, blank: &'a str) -> &'a str {
        blank
    }

    /// Moves past `symbol`, which `text` ends with. `text` starts with an opening.
    fn advance(&mut self, text: &str, symbol: char, tools: &[Value]) -> Progress;

    /// The call in a `text` that has ended, or that the model ended its turn with, unless it is malformed.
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
    /// The call is this many bytes of the text. Any others showed that it had ended.
    Ended(usize),
    /// No text that follows could make it a call.
    Broken,
}

pub(super) fn of(template: &ChatTemplate) -> Option<&'static dyn CallSyntax> {
    SYNTAXES.into_iter().find(|syntax| syntax.is_used_by(template))
}

/// The tags of every syntax that follow all of a call's arguments.
pub(super) fn closings() -> impl Iterator<Item = &'static str> {
    SYNTAXES.into_iter().flat_map(|it| it.inner_tags().last().copied().into_iter().chain([it.closing()]))
}

/// The tags of every syntax.
pub(super) fn tags() -> impl Iterator<Item = &'static str> {
    SYNTAXES.into_iter().flat_map(|it| it.openings().iter().chain(it.inner_tags()).copied().chain([it.closing()]))
}
