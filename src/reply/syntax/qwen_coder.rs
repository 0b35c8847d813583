//! Qwen3-Coder's calls: `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`. Their values are
//! bare text, so only the tool's schema tells the number 1 from the string "1".

use std::collections::HashSet;

use serde_json::Value;

use super::qwen::{CALL, END_CALL, between_tags};
use super::{CallSyntax, Progress, continue_tag};
use crate::checkpoint::ChatTemplate;
use crate::reply::{self, ToolCall};

const FUNCTION: &str = "<function=";
const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";

/// How many subschemas are searched for a parameter's types. References may form a loop.
const MAX_SUBSCHEMAS: usize = 64;

#[derive(Debug, Clone, Copy)]
pub(super) enum QwenCoder {
    /// This many bytes into the function's tag.
    InFunctionTag(usize),
    BeforeParameters,
    AmongParameters,
}

impl QwenCoder {
    pub const START: Self = Self::InFunctionTag(0);
}

impl CallSyntax for QwenCoder {
    fn is_used_by(&self, template: &ChatTemplate) -> bool {
        [CALL, FUNCTION, PARAMETER].into_iter().all(|tag| template.mentions(tag))
    }

    fn opening(&self) -> &'static str {
        CALL
    }

    /// The template trims the text before a call.
    fn kept_blank<'a>(&self, _: &'a str) -> &'a str {
        ""
    }

    fn advance(&mut self, text: &str, symbol: char) -> Progress {
        *self = match (*self, symbol) {
            (Self::InFunctionTag(0), _) if symbol.is_whitespace() => Self::InFunctionTag(0),
            (Self::InFunctionTag(matched), _) => match continue_tag(FUNCTION, matched, symbol) {
                Some(matched) if matched == FUNCTION.len() => Self::BeforeParameters,
                Some(matched) => Self::InFunctionTag(matched),
                None => return Progress::Broken,
            },
            (Self::BeforeParameters, '=') if text.ends_with(PARAMETER) => Self::AmongParameters,
            (Self::BeforeParameters, '>') if text.ends_with(END_CALL) => return Progress::Closed,
            (Self::AmongParameters, '>') if is_closed_outside_a_value(text) => return Progress::Closed,
            (unchanged, _) => unchanged,
        };
        Progress::Open
    }

    fn parse(&self, text: &str, tools: &[Value]) -> Option<ToolCall> {
        parse_function(between_tags(text)?, tools)
    }

    fn boxed(&self) -> Box<dyn CallSyntax> {
        Box::new(*self)
    }
}

/// Values are not escaped, so a closing tag counts only straight after another.
fn is_closed_outside_a_value(text: &str) -> bool {
    let before = text.strip_suffix(END_CALL).map(str::trim_end);
    before.is_some_and(|text| text.ends_with(END_FUNCTION) || text.ends_with(END_PARAMETER))
}

fn parse_function(body: &str, tools: &[Value]) -> Option<ToolCall> {
    let (function, rest) = named_tag(body.strip_suffix(END_FUNCTION)?, FUNCTION)?;
    let mut functions = tools.iter().map(reply::function);
    let schema = functions.find(|tool| tool["name"] == function).map_or(&Value::Null, |tool| &tool["parameters"]);

    let (mut rest, mut names, mut fields) = (rest.trim_start(), HashSet::new(), Vec::new());
    while !rest.is_empty() {
        let (name, tail) = named_tag(rest, PARAMETER)?;
        let (text, tail) = split_value(tail)?;
        if !names.insert(name) {
            return None;
        }
        fields.push(format!("{}: {}", Value::from(name), to_json(text, &types(&schema["properties"][name], schema))));
        rest = tail;
    }
    Some(ToolCall { name: function.into(), arguments: format!("{{{}}}", fields.join(", ")) })
}

/// The name in the tag that `text` starts with, and what follows the tag.
fn named_tag<'a>(text: &'a str, tag: &str) -> Option<(&'a str, &'a str)> {
    let (name, rest) = text.strip_prefix(tag)?.split_once('>')?;
    (!name.contains(['<', '\n'])).then_some((name.trim(), rest))
}

/// A value ends at the first closing tag that is followed by another parameter, or by nothing.
fn split_value(text: &str) -> Option<(&str, &str)> {
    let mut splits =
        text.match_indices(END_PARAMETER).map(|(at, tag)| (&text[..at], text[at + tag.len()..].trim_start()));
    let (value, rest) = splits.find(|(_, rest)| rest.is_empty() || rest.starts_with(PARAMETER))?;
    // A closing tag was left out, and this value has swallowed the next.
    if value.lines().any(|line| line.starts_with(PARAMETER)) {
        return None;
    }
    let value = value.strip_prefix('\n').unwrap_or(value);
    Some((value.strip_suffix('\n').unwrap_or(value), rest))
}

/// The types that a parameter's schema names, or whose values it lists.
fn types<'a>(parameter: &'a Value, root: &'a Value) -> Vec<&'a str> {
    let list = |value: &'a Value| value.as_array().into_iter().flatten();
    let (mut types, mut pending) = (Vec::new(), vec![parameter]);
    for _ in 0..MAX_SUBSCHEMAS {
        let Some(schema) = pending.pop() else { break };
        types.extend(list(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str));
        for value in list(&schema["enum"]).chain(schema.get("const")) {
            types.push(type_of(value));
        }
        pending.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| list(&schema[key])));
        pending.extend(schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?)));
    }
    types
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// A value of one of the `types` if the text spells one, and otherwise the text as a string.
fn to_json(text: &str, types: &[&str]) -> String {
    let is_wanted = |json: &String| match serde_json::from_str(json).as_ref().map(type_of) {
        Err(_) | Ok("string") => false,
        Ok("null") => types.contains(&"null") || !(types.is_empty() || types.contains(&"string")),
        Ok("number") => types.contains(&"number") || types.contains(&"integer"),
        Ok(other) => types.contains(&other),
    };
    let json = Some(text.trim().to_owned()).filter(is_wanted).or_else(|| from_python(text.trim()).filter(is_wanted));
    json.unwrap_or_else(|| Value::from(text).to_string())
}

/// Respells a Python literal as JSON. The templates write `True` and `None`, and the first one also `['a', 'b']`.
fn from_python(text: &str) -> Option<String> {
    let (mut json, mut rest) = (String::new(), text);
    while let Some((code, _)) = rest.split_once(['\'', '"']) {
        json += &respell_constants(code);
        let mut symbols = rest[code.len()..].chars();
        let quote = symbols.next()?;
        json.push('"');
        loop {
            match symbols.next()? {
                symbol if symbol == quote => break,
                '"' => json += "\\\"",
                '\\' => match symbols.next()? {
                    '\'' => json.push('\''),
                    'x' => json += "\\u00",
                    escaped => json.extend(['\\', escaped]),
                },
                symbol => json.push(symbol),
            }
        }
        json.push('"');
        rest = symbols.as_str();
    }
    Some(json + &respell_constants(rest))
}

fn respell_constants(code: &str) -> String {
    code.replace("True", "true").replace("False", "false").replace("None", "null")
}
