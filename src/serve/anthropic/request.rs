//! A request's settings and tools.

use serde_json::{Value, json};

use super::messages::take_messages;
use crate::ChatOptions;
use crate::engine::request::json::{Fields, take_chat_options};
use crate::engine::request::{Format, Settings};
use crate::reply::Tools;
use crate::serve::admission::ChoiceSettings;
use crate::serve::chat::{Chat, thinking_at};
use crate::serve::conversation::{string, unsupported};
use crate::serve::error::{ApiError, Result};
use crate::serve::tools::{Choice, function};
use crate::serve::unread::Unread;

const UNREAD: Unread = Unread {
    harmless: &["metadata", "cache_control", "service_tier", "speed", "inference_geo", "context_management"],
    neutral_value: |name| match name {
        "container" => Some(Value::Null),
        "mcp_servers" => Some(json!([])),
        _ => None,
    },
};

/// Reads all but `model` and `stream`.
pub(super) fn read(mut fields: Fields) -> Result<Chat> {
    let (messages, is_prefilled) = take_messages(&mut fields)?;
    let tools = take_tools(&mut fields)?;
    let output: Value = fields.take("output_config")?.unwrap_or_default();
    let options = take_thinking(&mut fields, &output["effort"])?.continue_final_message(is_prefilled);
    let options = take_chat_options(&mut fields, options)?;

    let stop_strings = fields.take("stop_sequences")?.unwrap_or_default();
    let mut settings = ChoiceSettings::new(1, Settings { stop_strings, ..Settings::default() });
    settings.each.read(&mut fields)?;
    // The name that it had in beta.
    let beta_format: Option<Value> = fields.take("output_format")?;
    if let Some(format) = output.get("format").filter(|format| !format.is_null()).or(beta_format.as_ref()) {
        const FIELD: &str = "output_config.format";
        if format["type"] != "json_schema" || format["schema"].is_null() {
            let shape = r#"{"type": "json_schema", "schema": {...}}"#;
            return Err(ApiError::invalid(FIELD, format!("`{FIELD}` must be {shape}")));
        }
        settings.hold_to(Format::Json(format["schema"].clone()), FIELD);
    }
    UNREAD.settle(fields)?;
    Ok(Chat { messages, options, tools, settings })
}

fn take_thinking(fields: &mut Fields, effort: &Value) -> Result<ChatOptions> {
    let options = thinking_at(effort, "output_config.effort")?;
    let Some(thinking) = fields.take::<Value>("thinking")? else { return Ok(options) };
    match string(&thinking, "thinking", "type")? {
        "disabled" => Ok(ChatOptions::new().variable("enable_thinking", false)),
        "enabled" | "adaptive" | "between_tools" => Ok(options.variable("enable_thinking", true)),
        _ => Err(unsupported(&thinking, "thinking")),
    }
}

fn take_tools(fields: &mut Fields) -> Result<Tools> {
    let read = |(index, tool): (usize, &Value)| {
        let path = format!("tools[{index}]");
        // Only Anthropic has the schemas of its other types, or runs them.
        if !tool["type"].is_null() && tool["type"] != "custom" {
            return Err(unsupported(tool, &path));
        }
        Ok(function(string(tool, &path, "name")?, tool["input_schema"].clone(), tool))
    };
    let tools: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    let tools: Vec<_> = tools.iter().enumerate().map(read).collect::<Result<_>>()?;
    let asked = fields.take("tool_choice")?.unwrap_or_else(|| json!({"type": "auto"}));
    let choice = match string(&asked, "tool_choice", "type")? {
        "none" => Choice::None,
        "auto" => Choice::Auto,
        "any" => Choice::Required,
        "tool" => Choice::Named(string(&asked, "tool_choice", "name")?.into()),
        _ => return Err(unsupported(&asked, "tool_choice")),
    };
    choice.among((!tools.is_empty()).then_some(tools), asked["disable_parallel_tool_use"] != true)
}
