//! Qwen3-Coder's calls. Their values are bare text, so only the tool's schema tells the number 1 from the string "1".

use std::collections::HashSet;

use serde_json::Value;

pub(super) const FUNCTION: &str = "<function=";
pub(super) const END_FUNCTION: &str = "</function>";
pub(super) const PARAMETER: &str = "<parameter=";
pub(super) const END_PARAMETER: &str = "</parameter>";

/// How many subschemas are searched for a parameter's types. References may form a loop.
const MAX_SUBSCHEMAS: usize = 64;

/// The function's name, and its arguments as JSON.
pub(super) fn parse(body: &str, tools: &[Value]) -> Option<(String, String)> {
    let (function, rest) = named_tag(body.strip_suffix(END_FUNCTION)?, FUNCTION)?;
    let mut functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool));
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
    Some((function.into(), format!("{{{}}}", fields.join(", "))))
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
