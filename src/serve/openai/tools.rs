//! A chat's `tools`, `tool_choice` and `parallel_tool_calls`.

use serde_json::Value;

use crate::engine::request::json::Fields;
use crate::reply::{Tools, tool_name};
use crate::serve::error::{ApiError, Result};
use crate::serve::tools::Choice;

pub(super) fn take_tools(fields: &mut Fields) -> Result<Tools> {
    let given: Option<Vec<Value>> = fields.take("tools")?;
    let is_function =
        |tool: &Value| tool_name(tool).is_some() && tool.get("type").is_none_or(|kind| kind == "function");
    if let Some(index) = given.iter().flatten().position(|tool| !is_function(tool)) {
        let message = r#"a tool must be {"type": "function", "function": {"name": "...", "parameters": {...}}}"#;
        return Err(ApiError::invalid(format!("tools[{index}]"), message));
    }
    let choice = fields.take("tool_choice")?.map_or(Ok(Choice::Auto), |asked| Choice::from_openai(&asked))?;
    choice.among(given, fields.take("parallel_tool_calls")?.unwrap_or(true))
}
