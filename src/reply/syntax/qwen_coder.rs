//! Qwen3-Coder's calls: `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`. Any of the tags
//! without a name may be missing. Values are not escaped, so inside one a closing tag counts only before another tag.

use serde_json::{Map, Value};

use super::qwen::{CALL, END_CALL, Qwen};
use super::scan::{Awaited, Gap, JsonObject};
use super::{CallSyntax, Progress, typed_value};
use crate::checkpoint::ChatTemplate;
use crate::reply::{self, ToolCall};

const FUNCTION: &str = "<function=";
const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";

#[derive(Debug, Clone, Copy)]
pub(super) enum QwenCoder {
    BeforeFunction(Gap),
    InName,
    BeforeParameters(Gap),
    InValue,
    /// After a `</parameter>`, which may yet be part of the value.
    AfterValue(Gap),
    /// After a `</function>`, which may yet be part of a value that was not closed.
    AfterFunction {
        gap: Gap,
        is_in_value: bool,
    },
    /// After a `</tool_call>` in a value that was not closed.
    AfterCall(Gap),
    /// The body is as Qwen3 writes it.
    Json(Qwen),
}

impl QwenCoder {
    pub const START: Self = Self::BeforeFunction(Gap::at(CALL.len()));
}

impl CallSyntax for QwenCoder {
    fn is_used_by(&self, template: &ChatTemplate) -> bool {
        [CALL, FUNCTION, PARAMETER].into_iter().all(|tag| template.mentions(tag))
    }

    fn openings(&self) -> &'static [&'static str] {
        &[CALL, FUNCTION]
    }

    fn closing(&self) -> &'static str {
        END_CALL
    }

    fn inner_tags(&self) -> &'static [&'static str] {
        &[PARAMETER, END_PARAMETER, END_FUNCTION]
    }

    /// The template trims the text before a call.
    fn kept_blank<'a>(&self, _: &'a str) -> &'a str {
        ""
    }

    fn advance(&mut self, text: &str, symbol: char, tools: &[Value]) -> Progress {
        let (here, bare) = (Gap::at(text.len()), text.strip_prefix(FUNCTION));
        if bare.is_some() && matches!(self, Self::BeforeFunction(_)) {
            *self = Self::InName;
        }
        let follows_value = matches!(self, Self::AfterValue(_));
        *self = match self {
            Self::BeforeFunction(gap) => match gap.advance(text, symbol, &[FUNCTION, "{"]) {
                Awaited::Pending => return Progress::Open,
                Awaited::Tag(FUNCTION) => Self::InName,
                Awaited::Tag(_) => Self::Json(Qwen::InObject(JsonObject::START)),
                Awaited::Other => return Progress::Broken,
            },
            Self::InName => match symbol {
                // Without `<tool_call>`, only the name tells a call from text about one.
                '>' if bare.is_none_or(|name| reply::is_offered(name.trim_end_matches('>').trim(), tools)) => {
                    Self::BeforeParameters(here)
                }
                '>' | '<' | '\n' => return Progress::Broken,
                _ => return Progress::Open,
            },
            Self::BeforeParameters(gap) | Self::AfterValue(gap) => {
                match gap.advance(text, symbol, &[PARAMETER, END_FUNCTION, END_CALL, CALL, FUNCTION]) {
                    Awaited::Pending => return Progress::Open,
                    Awaited::Tag(PARAMETER) => Self::InValue,
                    Awaited::Tag(END_FUNCTION) => Self::AfterFunction { gap: here, is_in_value: false },
                    Awaited::Tag(END_CALL) => return Progress::Ended(text.len()),
                    Awaited::Tag(_) => return Progress::Ended(gap.start),
                    Awaited::Other if follows_value => Self::InValue,
                    Awaited::Other => return Progress::Broken,
                }
            }
            Self::InValue if text.ends_with(END_PARAMETER) => Self::AfterValue(here),
            Self::InValue if text.ends_with(END_FUNCTION) => Self::AfterFunction { gap: here, is_in_value: true },
            Self::InValue if text.ends_with(END_CALL) => Self::AfterCall(here),
            Self::InValue => return Progress::Open,
            Self::AfterCall(gap) => match gap.advance(text, symbol, &[CALL, FUNCTION]) {
                Awaited::Pending => return Progress::Open,
                Awaited::Tag(_) => return Progress::Ended(gap.start),
                Awaited::Other => Self::InValue,
            },
            Self::AfterFunction { gap, is_in_value } => match gap.close(text, symbol, &[END_CALL, CALL, FUNCTION]) {
                Progress::Broken if *is_in_value => Self::InValue,
                Progress::Broken => return Progress::Ended(gap.start),
                progress => return progress,
            },
            Self::Json(json) => return json.advance(text, symbol, tools),
        };
        Progress::Open
    }

    fn parse(&self, text: &str, tools: &[Value]) -> Option<ToolCall> {
        if let Self::Json(json) = self {
            return json.parse(text, tools);
        }
        let (function, rest) = named_tag(text.strip_prefix(CALL).unwrap_or(text).trim(), FUNCTION)?;
        // Without any closing tag, nothing shows that the last value is whole.
        if ![END_CALL, END_FUNCTION, END_PARAMETER].iter().any(|tag| rest.ends_with(tag)) {
            return None;
        }
        let body = rest.strip_suffix(END_CALL).unwrap_or(rest);
        let body = body.trim_end().strip_suffix(END_FUNCTION).unwrap_or(body);
        let mut functions = tools.iter().map(reply::function);
        let schema = functions.find(|tool| tool["name"] == function).map_or(&Value::Null, |tool| &tool["parameters"]);

        // Of a parameter that comes twice, the last value counts.
        let (mut rest, mut values) = (body.trim_start(), Map::new());
        while !rest.is_empty() {
            let (name, tail) = named_tag(rest, PARAMETER)?;
            let (text, tail) = split_value(tail, &schema["properties"]);
            let text = text.strip_prefix('\n').unwrap_or(text);
            values.insert(name.into(), text.strip_suffix('\n').unwrap_or(text).into());
            rest = tail;
        }
        let field = |(name, text): (&String, &Value)| {
            let json = typed_value::to_json(text.as_str().unwrap_or_default(), &schema["properties"][name], schema);
            format!("{}: {json}", Value::from(name.as_str()))
        };
        ToolCall::new(function, format!("{{{}}}", values.iter().map(field).collect::<Vec<_>>().join(", ")))
    }

    fn boxed(&self) -> Box<dyn CallSyntax> {
        Box::new(*self)
    }
}

/// The name in the tag that `text` starts with, and what follows the tag.
fn named_tag<'a>(text: &'a str, tag: &str) -> Option<(&'a str, &'a str)> {
    let text = text.strip_prefix(tag)?;
    let (name, rest) = text.split_at(text.find(['>', '<', '\n'])?);
    Some((name.trim(), rest.strip_prefix('>')?))
}

/// A value ends at a closing tag that is followed by another parameter or by nothing. If that was left out, it ends
/// at a parameter that starts a line or is one of the tool's `properties`.
fn split_value<'a>(text: &'a str, properties: &Value) -> (&'a str, &'a str) {
    let split = |(at, _)| {
        let (value, rest) = text.split_at(at);
        if let Some(rest) = rest.strip_prefix(END_PARAMETER).map(str::trim_start) {
            return (rest.is_empty() || rest.starts_with(PARAMETER)).then_some((value, rest));
        }
        let (name, _) = named_tag(rest, PARAMETER)?;
        (value.ends_with('\n') || properties.get(name).is_some()).then_some((value, rest))
    };
    text.match_indices('<').find_map(split).unwrap_or((text, ""))
}
