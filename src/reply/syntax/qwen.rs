//! Qwen3's calls: `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

use super::scan::{self, Gap, JsonObject};
use super::{CallSyntax, Progress};
use crate::checkpoint::ChatTemplate;
use crate::reply::{self, ToolCall};

pub(super) const CALL: &str = "<tool_call>";
pub(super) const END_CALL: &str = "</tool_call>";
/// How a call without its opening tag starts. Only an offered tool's name and the closing tag tell it from an answer.
const BARE: &str = r#"{"name":"#;

#[derive(Debug, Clone, Copy)]
pub(super) enum Qwen {
    BeforeObject,
    InBareName,
    InObject(JsonObject),
    AfterObject(Gap),
}

impl Qwen {
    pub const START: Self = Self::BeforeObject;
}

impl CallSyntax for Qwen {
    fn is_used_by(&self, template: &ChatTemplate) -> bool {
        template.mentions(CALL) && (template.mentions(r#""arguments":"#) || template.mentions(r#"\"arguments\":"#))
    }

    fn openings(&self) -> &'static [&'static str] {
        &[CALL, BARE]
    }

    fn closing(&self) -> &'static str {
        END_CALL
    }

    /// The template puts one newline between text and a call.
    fn kept_blank<'a>(&self, blank: &'a str) -> &'a str {
        blank.strip_suffix('\n').unwrap_or(blank)
    }

    fn advance(&mut self, text: &str, symbol: char, tools: &[Value]) -> Progress {
        match (&mut *self, symbol) {
            (Self::BeforeObject, _) if symbol.is_whitespace() => {}
            (Self::BeforeObject, '"') if text.starts_with(BARE) => *self = Self::InBareName,
            (Self::BeforeObject, '{') if text.starts_with(CALL) => *self = Self::InObject(JsonObject::START),
            (Self::InBareName, '"') if text.rsplit('"').nth(1).is_some_and(|name| reply::is_offered(name, tools)) => {
                *self = Self::InObject(JsonObject::START);
            }
            (Self::BeforeObject, _) | (Self::InBareName, '"' | '\n' | '<') => return Progress::Broken,
            (Self::InBareName, _) => {}
            (Self::InObject(object), _) => match object.advance(symbol) {
                Some(true) => *self = Self::AfterObject(Gap::at(text.len())),
                Some(false) => {}
                None => return Progress::Broken,
            },
            (Self::AfterObject(gap), _) => return gap.close(text, symbol, &[END_CALL, CALL, BARE]),
        }
        Progress::Open
    }

    fn parse(&self, text: &str, _: &[Value]) -> Option<ToolCall> {
        let object = match text.strip_prefix(CALL) {
            Some(rest) => rest.strip_suffix(END_CALL).unwrap_or(rest),
            None => text.strip_suffix(END_CALL)?,
        };
        let mut fields: BTreeMap<String, &RawValue> = serde_json::from_str(object.trim()).ok()?;
        let name = serde_json::from_str::<String>(fields.remove("name")?.get()).ok()?;
        let written = match fields.get("arguments").or_else(|| fields.get("parameters")) {
            Some(written) => written.get(),
            None if fields.keys().all(|key| key == "id" || key == "type") => "{}",
            // The other keys may be the arguments, and to run the call without them would be wrong.
            None => return None,
        };
        ToolCall::new(&name, scan::arguments(written)?)
    }

    fn boxed(&self) -> Box<dyn CallSyntax> {
        Box::new(*self)
    }
}
