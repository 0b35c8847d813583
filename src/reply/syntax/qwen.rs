//! Qwen3's calls: `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{CallSyntax, Progress, continue_tag};
use crate::checkpoint::ChatTemplate;
use crate::reply::ToolCall;

pub(super) const CALL: &str = "<tool_call>";
pub(super) const END_CALL: &str = "</tool_call>";

#[derive(Debug, Clone, Copy)]
pub(super) enum Qwen {
    BeforeObject,
    InObject,
    InString,
    InEscape,
    /// This many bytes into the closing tag.
    InClosingTag(usize),
}

impl Qwen {
    pub const START: Self = Self::BeforeObject;
}

impl CallSyntax for Qwen {
    fn is_used_by(&self, template: &ChatTemplate) -> bool {
        template.mentions(CALL) && (template.mentions(r#""arguments":"#) || template.mentions(r#"\"arguments\":"#))
    }

    fn opening(&self) -> &'static str {
        CALL
    }

    /// The template puts one newline between text and a call.
    fn kept_blank<'a>(&self, blank: &'a str) -> &'a str {
        blank.strip_suffix('\n').unwrap_or(blank)
    }

    fn advance(&mut self, _: &str, symbol: char) -> Progress {
        *self = match (*self, symbol) {
            (Self::BeforeObject, '{') | (Self::InString, '"') => Self::InObject,
            (Self::BeforeObject, _) if !symbol.is_whitespace() => return Progress::Broken,
            (Self::InObject, '"') | (Self::InEscape, _) => Self::InString,
            (Self::InObject, '<') => Self::InClosingTag(1),
            (Self::InString, '\\') => Self::InEscape,
            // JSON forbids it, and a lost quote must not swallow the calls that follow.
            (Self::InString, '\n') => return Progress::Broken,
            (Self::InClosingTag(matched), _) => match continue_tag(END_CALL, matched, symbol) {
                Some(matched) if matched == END_CALL.len() => return Progress::Closed,
                Some(matched) => Self::InClosingTag(matched),
                None => return Progress::Broken,
            },
            (unchanged, _) => unchanged,
        };
        Progress::Open
    }

    /// The arguments stay as they were written, so that a later prompt repeats the model's own text.
    fn parse(&self, text: &str, _: &[Value]) -> Option<ToolCall> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Call<'a> {
            name: String,
            #[serde(borrow)]
            arguments: Option<&'a RawValue>,
        }

        let Call { name, arguments } = serde_json::from_str(between_tags(text)?).ok()?;
        let written = arguments.map_or("{}", RawValue::get);
        // Some models quote the object, as OpenAI's API does.
        let arguments = serde_json::from_str::<String>(written).unwrap_or_else(|_| written.into());
        let is_object = serde_json::from_str::<&RawValue>(&arguments).ok()?.get().starts_with('{');
        is_object.then_some(ToolCall { name, arguments })
    }

    fn boxed(&self) -> Box<dyn CallSyntax> {
        Box::new(*self)
    }
}

pub(super) fn between_tags(text: &str) -> Option<&str> {
    Some(text.strip_prefix(CALL)?.strip_suffix(END_CALL)?.trim())
}
