//! A request's settings.

use serde_json::{Value, json};

use super::input::messages;
use super::tools::Toolbox;
use crate::engine::request::json::{Fields, convert, take_chat_options};
use crate::engine::request::{Format, Settings};
use crate::serve::admission::ChoiceSettings;
use crate::serve::chat::{Chat, thinking_at};
use crate::serve::error::{ApiError, Result};
use crate::serve::tools::Choice;
use crate::serve::unread::Unread;

const UNREAD: Unread = Unread {
    harmless: &[
        "store",
        "user",
        "client_metadata",
        "safety_identifier",
        "service_tier",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "stream_options",
        "max_tool_calls",
        "truncation",
        "context_management",
        "request_id",
    ],
    neutral_value: |name| match name {
        "prompt" | "moderation" => Some(Value::Null),
        "background" => Some(false.into()),
        "top_logprobs" | "priority" => Some(0.into()),
        _ => None,
    },
};

pub(super) struct Read {
    pub chat: Chat,
    pub toolbox: Toolbox,
    /// The settings that a response repeats.
    pub repeated: Value,
}

/// Reads all but `model` and `stream`.
pub(super) fn read(mut fields: Fields) -> Result<Read> {
    refuse_what_is_not_kept(&mut fields)?;
    let instructions: Option<String> = fields.take("instructions")?;
    let input = fields.take("input")?.ok_or_else(|| ApiError::missing("input"))?;
    let messages = messages(instructions.as_deref(), &input)?;

    let given: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    let (toolbox, functions) = Toolbox::new(&given)?;
    let tool_choice = fields.take("tool_choice")?.unwrap_or_else(|| json!("auto"));
    let may_be_parallel = fields.take("parallel_tool_calls")?.unwrap_or(true);
    let functions = (!functions.is_empty()).then_some(functions);
    let tools = Choice::from_openai(&tool_choice)?.among(functions, may_be_parallel)?;

    let reasoning: Value = fields.take("reasoning")?.unwrap_or_default();
    let options = take_chat_options(&mut fields, thinking_at(&reasoning["effort"], "reasoning.effort")?)?;
    let max_tokens = fields.take_whole("max_output_tokens")?;
    let [temperature, top_p] = [fields.take::<Value>("temperature")?, fields.take("top_p")?];
    let mut settings = ChoiceSettings::new(1, Settings { max_tokens, ..Settings::default() });
    settings.each.temperature = convert("temperature", temperature.clone().into())?;
    settings.each.top_p = convert("top_p", top_p.clone().into())?;
    settings.each.read(&mut fields)?;
    let text: Value = fields.take("text")?.unwrap_or_else(|| json!({"format": {"type": "text"}}));
    if let Some(schema) = schema_of(&text["format"])? {
        settings.hold_to(Format::Json(schema), "text.format");
    }
    let repeated = json!({
        "instructions": instructions, "max_output_tokens": max_tokens, "temperature": temperature, "top_p": top_p,
        "tools": given, "tool_choice": tool_choice, "parallel_tool_calls": may_be_parallel, "reasoning": reasoning,
        "text": text, "metadata": fields.take::<Value>("metadata")?, "store": false,
    });
    UNREAD.settle(fields)?;
    Ok(Read { chat: Chat { messages, options, tools, settings }, toolbox, repeated })
}

fn refuse_what_is_not_kept(fields: &mut Fields) -> Result<()> {
    for name in ["previous_response_id", "conversation"] {
        if fields.take::<Value>(name)?.is_some() {
            let message =
                format!("this server stores no responses; leave `{name}` out, and send every item as `input`");
            return Err(ApiError::unsupported(name, message));
        }
    }
    let included: Vec<String> = fields.take("include")?.unwrap_or_default();
    if included.iter().any(|name| name == "message.output_text.logprobs") {
        return Err(ApiError::unsupported("include", "a response has no log-probabilities; ask a chat for them"));
    }
    Ok(())
}

fn schema_of(format: &Value) -> Result<Option<Value>> {
    match (format["type"].as_str(), &format["schema"]) {
        _ if format.is_null() => Ok(None),
        (Some("text"), _) => Ok(None),
        (Some("json_object"), _) => Ok(Some(json!({"type": "object"}))),
        (Some("json_schema"), schema) if !schema.is_null() => Ok(Some(schema.clone())),
        _ => {
            let message = "the `type` of `text.format` must be text, json_object, or json_schema with a `schema`";
            Err(ApiError::invalid("text.format", message))
        }
    }
}
