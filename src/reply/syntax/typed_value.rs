//! Values that are written as bare text, so that only the tool's schema tells the number 1 from the string "1".

use serde_json::Value;

/// How many subschemas are searched for a parameter's types. References may form a loop.
const MAX_SUBSCHEMAS: usize = 64;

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

/// A value of one of the `parameter`'s types if the text spells one, and otherwise the text as a string. `root` is the
/// schema that holds the parameter's.
pub(super) fn to_json(text: &str, parameter: &Value, root: &Value) -> String {
    let types = types(parameter, root);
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
