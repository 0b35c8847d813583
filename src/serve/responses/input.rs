//! `instructions` and `input`, as a template's messages.

use serde_json::{Value, json};

use super::tools::{CUSTOM_INPUT, function_name};
use crate::Message;
use crate::serve::conversation::{Conversation, UNSEEN, joined, string, unsupported};
use crate::serve::error::{ApiError, Result};

pub(super) fn messages(instructions: Option<&str>, input: &Value) -> Result<Vec<Message>> {
    let mut conversation = Conversation::default();
    conversation.system(instructions.unwrap_or_default());
    match input {
        Value::String(text) => conversation.user(text),
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                add(&mut conversation, item, &format!("input[{index}]"))?;
            }
        }
        _ => return Err(ApiError::invalid("input", "`input` must be a string or a list of items")),
    }
    conversation.into_messages("input")
}

fn add(conversation: &mut Conversation, item: &Value, path: &str) -> Result<()> {
    let string = |key| string(item, path, key);
    let text = |key: &str| joined(&item[key], &format!("{path}.{key}"), text_of);
    let name = || string("name").map(|name| function_name(item["namespace"].as_str(), name));
    match item["type"].as_str().unwrap_or("message") {
        "message" => match string("role")? {
            "system" | "developer" => conversation.system(&text("content")?),
            "user" => conversation.user(&text("content")?),
            "assistant" => conversation.answer(&text("content")?),
            _ => {
                let message = format!("`{path}.role` must be system, developer, user or assistant");
                return Err(ApiError::invalid(format!("{path}.role"), message));
            }
        },
        "reasoning" => {
            let whole = text("content")?;
            conversation.reasoning(&if whole.is_empty() { text("summary")? } else { whole });
        }
        "function_call" => conversation.call(string("call_id")?, &name()?, string("arguments")?),
        "custom_tool_call" => {
            conversation.call(string("call_id")?, &name()?, &json!({CUSTOM_INPUT: string("input")?}).to_string());
        }
        "function_call_output" | "custom_tool_call_output" => {
            conversation.result(string("call_id")?, &joined(&item["output"], &format!("{path}.output"), result_text)?);
        }
        "item_reference" => {
            let message =
                format!("this server stores no items; send `{path}` whole, as clients do with `store: false`");
            return Err(ApiError::unsupported(path, message));
        }
        _ => return Err(unsupported(item, path)),
    }
    Ok(())
}

fn result_text(part: &Value, path: &str) -> Result<String> {
    if matches!(part["type"].as_str(), Some("input_image" | "input_file")) {
        Ok(UNSEEN.into())
    } else {
        text_of(part, path)
    }
}

fn text_of(part: &Value, path: &str) -> Result<String> {
    let key = match string(part, path, "type")? {
        "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => "text",
        "refusal" => "refusal",
        _ => return Err(unsupported(part, path)),
    };
    Ok(string(part, path, key)?.into())
}
