//! A response's tools, as the functions that templates know.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::serve::conversation::string;
use crate::serve::error::{ApiError, Result};
use crate::serve::tools::function;
use crate::serve::unread::warn_once;

/// The one parameter of the function that stands for a custom tool, which takes free text.
pub(super) const CUSTOM_INPUT: &str = "input";

/// The tool that a function stands for.
#[derive(Clone)]
pub(super) struct Tool {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// By the names that the model sees.
#[derive(Default)]
pub(super) struct Toolbox(HashMap<String, Tool>);

impl Toolbox {
    /// Also gives the functions. Tools that only OpenAI can run are left out, since Codex offers one by default.
    pub fn new(given: &[Value]) -> Result<(Self, Vec<Value>)> {
        let (mut toolbox, mut functions, mut hosted) = (Self::default(), Vec::new(), Vec::new());
        for (index, tool) in given.iter().enumerate() {
            let path = format!("tools[{index}]");
            match (string(tool, &path, "type")?, &tool["tools"]) {
                ("function" | "custom", _) => functions.push(toolbox.add(tool, None, &path)?),
                ("namespace", Value::Array(members)) => {
                    let namespace = string(tool, &path, "name")?;
                    // It is repeated for each member.
                    if namespace.len() > 256 {
                        return Err(ApiError::invalid(&path, format!("`{path}.name` must have at most 256 bytes")));
                    }
                    for (index, member) in members.iter().enumerate() {
                        functions.push(toolbox.add(member, Some(namespace), &format!("{path}.tools[{index}]"))?);
                    }
                }
                (kind, _) => hosted.push(kind),
            }
        }
        warn_once("types of tool that this server cannot run", hosted);
        Ok((toolbox, functions))
    }

    fn add(&mut self, tool: &Value, namespace: Option<&str>, path: &str) -> Result<Value> {
        let (name, is_custom) = (string(tool, path, "name")?, tool["type"] == "custom");
        let parameters = if is_custom { custom_parameters(&tool["format"]) } else { tool["parameters"].clone() };
        let shown = function_name(namespace, name);
        let function = function(&shown, parameters, tool);
        self.0.insert(shown, Tool { name: name.into(), namespace: namespace.map(Into::into), is_custom });
        Ok(function)
    }

    /// A name that the model made up is a plain function's, for the client to refuse.
    pub fn find(&self, shown: &str) -> Tool {
        self.0.get(shown).cloned().unwrap_or_else(|| Tool { name: shown.into(), namespace: None, is_custom: false })
    }
}

pub(super) fn function_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

fn custom_parameters(format: &Value) -> Value {
    let description = match format["definition"].as_str() {
        Some(grammar) => format!("The tool's whole input, which must follow this grammar:\n{grammar}"),
        None => "The tool's whole input.".into(),
    };
    let input = json!({"type": "string", "description": description});
    json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]})
}
