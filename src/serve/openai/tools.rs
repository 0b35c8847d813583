//! A chat's `tools`, `tool_choice` and `parallel_tool_calls`.

use serde_json::{Value, json};

use crate::engine::request::json::Fields;
use crate::reply::{ToolChoice, Tools, tool_name};
use crate::serve::error::{ApiError, Result};

pub(super) fn take_tools(fields: &mut Fields) -> Result<Tools> {
    let given: Option<Vec<Value>> = fields.take("tools")?;
    let tools = given.as_deref().unwrap_or_default();
    let is_function =
        |tool: &Value| tool_name(tool).is_some() && tool.get("type").is_none_or(|kind| kind == "function");
    if let Some(index) = tools.iter().position(|tool| !is_function(tool)) {
        let message = r#"a tool must be {"type": "function", "function": {"name": "...", "parameters": {...}}}"#;
        return Err(ApiError::invalid(format!("tools[{index}]"), message));
    }
    let invalid = |message: &str| ApiError::invalid("tool_choice", message);
    let asked = fields.take("tool_choice")?.unwrap_or_else(|| json!("auto"));
    let choice = match asked.as_str() {
        Some("none") => ToolChoice::None,
        Some("auto") => ToolChoice::Auto,
        Some("required") if tools.is_empty() => {
            return Err(invalid("`tool_choice` requires a call, but there are no `tools`"));
        }
        Some("required") => ToolChoice::Required,
        None if asked["type"] == "function" => {
            let index = tools.iter().position(|tool| tool_name(tool) == tool_name(&asked));
            ToolChoice::Named(index.ok_or_else(|| invalid("`tool_choice` must name a function that is in `tools`"))?)
        }
        _ => return Err(invalid("`tool_choice` must be \"none\", \"auto\", \"required\" or a function")),
    };
    Ok(Tools { given, choice, may_be_parallel: fields.take("parallel_tool_calls")?.unwrap_or(true) })
}
