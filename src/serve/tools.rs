//! Tools, and the choice among them, as the dialects have them in common.

use serde_json::{Map, Value, json};

use super::error::{ApiError, Result};
use crate::reply::{ToolChoice, Tools, tool_name};

/// A request's `tool_choice`.
pub(super) enum Choice {
    None,
    Auto,
    Required,
    Named(String),
    /// `Auto` or `Required`, among the tools of these names.
    Among {
        names: Vec<String>,
        is_required: bool,
    },
}

impl Choice {
    /// Reads OpenAI's form. Chats put the details one level deeper than responses do, and either will do.
    pub fn from_openai(asked: &Value) -> Result<Self> {
        let name = |tool: &Value| tool_name(tool).unwrap_or_default().to_owned();
        let allowed = asked.get("allowed_tools").unwrap_or(asked);
        match (asked.as_str(), asked["type"].as_str(), allowed["mode"].as_str(), &allowed["tools"]) {
            (Some("none"), ..) => Ok(Self::None),
            (Some("auto"), ..) => Ok(Self::Auto),
            (Some("required"), ..) => Ok(Self::Required),
            (_, Some("function" | "custom"), ..) => Ok(Self::Named(name(asked))),
            (_, Some("allowed_tools"), Some(mode @ ("auto" | "required")), Value::Array(tools)) => {
                Ok(Self::Among { names: tools.iter().map(name).collect(), is_required: mode == "required" })
            }
            _ => Err(invalid("`tool_choice` must be \"none\", \"auto\", \"required\", a function or `allowed_tools`")),
        }
    }

    /// `given` is in the shape that templates take.
    pub fn among(self, mut given: Option<Vec<Value>>, may_be_parallel: bool) -> Result<Tools> {
        let tools = given.as_deref().unwrap_or_default();
        let unknown = || invalid("`tool_choice` must name a function that is in `tools`");
        let choice = match self {
            Self::None => ToolChoice::None,
            Self::Auto => ToolChoice::Auto,
            Self::Required if tools.is_empty() => {
                return Err(invalid("`tool_choice` requires a call, but there are no `tools`"));
            }
            Self::Required => ToolChoice::Required,
            Self::Named(name) => {
                ToolChoice::Named(tools.iter().position(|tool| tool_name(tool) == Some(&name)).ok_or_else(unknown)?)
            }
            Self::Among { names, is_required } => {
                let names: std::collections::HashSet<_> = names.iter().map(String::as_str).collect();
                let mut tools = given.take().unwrap_or_default();
                tools.retain(|tool| tool_name(tool).is_some_and(|name| names.contains(name)));
                if tools.len() < names.len() {
                    return Err(unknown());
                }
                return if is_required { Self::Required } else { Self::Auto }.among(Some(tools), may_be_parallel);
            }
        };
        Ok(Tools { given, choice, may_be_parallel })
    }
}

/// A tool in the shape that templates take, which is that of OpenAI's chats. `source` has its other details.
pub(super) fn function(name: &str, parameters: Value, source: &Value) -> Value {
    let strict = if source["strict"] == true { true.into() } else { Value::Null };
    let fields = [
        ("name", name.into()),
        ("description", source["description"].clone()),
        ("parameters", parameters),
        ("strict", strict),
    ];
    let given = fields.into_iter().filter(|(_, value)| !value.is_null());
    json!({"type": "function", "function": Map::from_iter(given.map(|(key, value)| (key.into(), value)))})
}

fn invalid(message: &str) -> ApiError {
    ApiError::invalid("tool_choice", message)
}
