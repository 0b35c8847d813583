//! The tools that a chat offers, and the schema that forces a call to one.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::{ToolCall, function};

#[derive(Clone, Copy)]
pub(crate) enum ToolChoice {
    None,
    Auto,
    Required,
    /// The tool at this index.
    Named(usize),
}

pub(crate) struct Tools {
    /// Each in the shape that templates take, which is OpenAI's, and as it was sent: a template tells an empty list
    /// from none, and writes the keys in their order.
    pub given: Option<Vec<Value>>,
    pub choice: ToolChoice,
    pub may_be_parallel: bool,
}

impl Tools {
    /// Those that the prompt describes. A model that may not call them is not tempted with them.
    pub fn to_show(&self) -> Option<Vec<Value>> {
        if matches!(self.choice, ToolChoice::None) { None } else { self.given.clone() }
    }

    /// Those that the model may call in its own syntax.
    pub fn to_parse(&self) -> &[Value] {
        if matches!(self.choice, ToolChoice::Auto) { self.all() } else { &[] }
    }

    /// Whether the output is held to [`forcing_schema`](Self::forcing_schema), and so is for [`forced_calls`].
    pub(super) fn are_forced(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// The schema of the whole output, if the model must call a tool.
    pub fn forcing_schema(&self) -> Option<Value> {
        match self.choice {
            ToolChoice::Named(index) => Some(calls_schema(&self.all()[index..=index], false)),
            ToolChoice::Required => Some(calls_schema(self.all(), self.may_be_parallel)),
            ToolChoice::Auto | ToolChoice::None => None,
        }
    }

    fn all(&self) -> &[Value] {
        self.given.as_deref().unwrap_or_default()
    }
}

pub(crate) fn tool_name(tool: &Value) -> Option<&str> {
    function(tool)["name"].as_str().filter(|name| !name.is_empty())
}

/// `{"name": ..., "arguments": ...}` for one of the tools, or a list of such.
fn calls_schema(tools: &[Value], is_list: bool) -> Value {
    let (mut calls, mut definitions) = (Vec::new(), Map::new());
    for (index, tool) in tools.iter().enumerate() {
        let mut parameters = match &function(tool)["parameters"] {
            Value::Object(schema) if !schema.is_empty() => schema.clone(),
            _ => Map::from_iter([("additionalProperties".into(), false.into())]),
        };
        parameters.entry("type").or_insert("object".into());
        parameters.shift_remove("$id");
        parameters.shift_remove("$schema");
        let (mut parameters, root) = (Value::Object(parameters), format!("#/$defs/{index}"));
        move_references(&mut parameters, &root);
        definitions.insert(index.to_string(), parameters);
        calls.push(json!({
            "type": "object",
            "properties": {"name": {"const": tool_name(tool)}, "arguments": {"$ref": root}},
            "required": ["name", "arguments"],
            "additionalProperties": false,
        }));
    }
    if is_list {
        json!({"type": "array", "minItems": 1, "items": {"anyOf": calls}, "$defs": definitions})
    } else {
        json!({"anyOf": calls, "$defs": definitions})
    }
}

/// Points a schema's references to itself at `root`, where it is about to be put.
fn move_references(schema: &mut Value, root: &str) {
    match schema {
        Value::Object(fields) => {
            if let Some(Value::String(target)) = fields.get_mut("$ref")
                && (target == "#" || target.starts_with("#/"))
            {
                target.replace_range(..1, root);
            }
            fields.values_mut().for_each(|value| move_references(value, root));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| move_references(item, root)),
        _ => {}
    }
}

/// The calls in a whole output that was held to [`Tools::forcing_schema`].
pub(super) fn forced_calls(output: &str) -> Option<Vec<ToolCall>> {
    #[derive(Deserialize)]
    struct Call {
        name: String,
        arguments: Box<RawValue>,
    }
    let calls =
        serde_json::from_str::<Vec<Call>>(output).or_else(|_| serde_json::from_str(output).map(|one| vec![one]));
    calls.ok()?.into_iter().map(|call| ToolCall::new(&call.name, call.arguments.get().into())).collect()
}
