//! A chat's tools, and the schema that forces a call to one.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::error::{ApiError, Result};
use super::fields::Fields;
use super::settings::Schema;

enum Choice {
    None,
    Auto,
    Required,
    /// The tool at this index.
    Named(usize),
}

pub(super) struct Tools {
    /// As they were sent: a template tells an empty list from none, and writes the keys in their order.
    given: Option<Vec<Value>>,
    choice: Choice,
    may_be_parallel: bool,
}

impl Tools {
    pub fn take(fields: &mut Fields) -> Result<Self> {
        let given: Option<Vec<Value>> = fields.take("tools")?;
        let tools = given.as_deref().unwrap_or_default();
        let is_function = |tool: &Value| name(tool).is_some() && tool.get("type").is_none_or(|kind| kind == "function");
        if let Some(index) = tools.iter().position(|tool| !is_function(tool)) {
            let message = r#"a tool must be {"type": "function", "function": {"name": "...", "parameters": {...}}}"#;
            return Err(ApiError::invalid(format!("tools[{index}]"), message));
        }
        let invalid = |message: &str| ApiError::invalid("tool_choice", message);
        let asked = fields.take("tool_choice")?.unwrap_or_else(|| json!("auto"));
        let choice = match asked.as_str() {
            Some("none") => Choice::None,
            Some("auto") => Choice::Auto,
            Some("required") if tools.is_empty() => {
                return Err(invalid("`tool_choice` requires a call, but there are no `tools`"));
            }
            Some("required") => Choice::Required,
            None if asked["type"] == "function" => {
                let index = tools.iter().position(|tool| name(tool) == name(&asked));
                Choice::Named(index.ok_or_else(|| invalid("`tool_choice` must name a function that is in `tools`"))?)
            }
            _ => return Err(invalid("`tool_choice` must be \"none\", \"auto\", \"required\" or a function")),
        };
        Ok(Self { given, choice, may_be_parallel: fields.take("parallel_tool_calls")?.unwrap_or(true) })
    }

    /// Those that the prompt describes. A model that may not call them is not tempted with them.
    pub fn to_show(&self) -> Option<Vec<Value>> {
        if matches!(self.choice, Choice::None) { None } else { self.given.clone() }
    }

    /// Those that the model may call in its own syntax.
    pub fn to_parse(&self) -> &[Value] {
        if matches!(self.choice, Choice::Auto) { self.all() } else { &[] }
    }

    /// Whether the output is for [`forced_calls`].
    pub fn are_forced(&self) -> bool {
        matches!(self.choice, Choice::Required | Choice::Named(_))
    }

    pub fn may_be_parallel(&self) -> bool {
        self.may_be_parallel
    }

    /// The schema of the output, given the one for its content. A forced call has no content.
    pub fn schema(&self, content: Option<Schema>) -> Result<Option<Schema>> {
        let value = match self.choice {
            Choice::Named(index) => calls_schema(&self.all()[index..=index], false),
            Choice::Required => calls_schema(self.all(), self.may_be_parallel),
            Choice::Auto if content.is_some() && !self.all().is_empty() => {
                let message = "`response_format` would keep the model from calling `tools`; send only one of them, or \
                               set `tool_choice` to \"none\", \"required\" or a function";
                return Err(ApiError::unsupported("response_format", message));
            }
            Choice::Auto | Choice::None => return Ok(content),
        };
        Ok(Some(Schema { value, param: "tools" }))
    }

    fn all(&self) -> &[Value] {
        self.given.as_deref().unwrap_or_default()
    }
}

/// Templates also take a function without its wrapper.
fn function(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}

fn name(tool: &Value) -> Option<&str> {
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
            "properties": {"name": {"const": name(tool)}, "arguments": {"$ref": root}},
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

/// The names and arguments in a whole output that was held to [`Tools::schema`].
pub(super) fn forced_calls(output: &str) -> Option<Vec<(String, String)>> {
    #[derive(Deserialize)]
    struct Call {
        name: String,
        arguments: Box<RawValue>,
    }
    let calls =
        serde_json::from_str::<Vec<Call>>(output).or_else(|_| serde_json::from_str(output).map(|one| vec![one]));
    Some(calls.ok()?.into_iter().map(|call| (call.name, call.arguments.get().into())).collect())
}
