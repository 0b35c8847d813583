//! The fields that the chat template reads.

use serde_json::{Map, Value};

use super::fields::{FieldError, Fields, Result, convert};
use crate::checkpoint::{ChatOptions, Message};

pub(crate) fn take_messages(fields: &mut Fields) -> Result<Option<Vec<Message>>> {
    let Some(turns) = fields.take::<Vec<Map<String, Value>>>("messages")? else { return Ok(None) };
    turns.into_iter().enumerate().map(|(index, turn)| message(index, turn)).collect::<Result<_>>().map(Some)
}

/// Adds `chat_template_kwargs`, `add_generation_prompt` and `continue_final_message` to `options`.
pub(crate) fn take_chat_options(fields: &mut Fields, mut options: ChatOptions) -> Result<ChatOptions> {
    let variables: Map<String, Value> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    let mut reserved = ["messages", "tools", "add_generation_prompt"].into_iter();
    if let Some(name) = reserved.find(|&name| variables.get(name).is_some_and(|value| !value.is_null())) {
        let message = format!("`{name}` belongs beside `chat_template_kwargs`, not in it");
        return Err(FieldError::invalid("chat_template_kwargs", message));
    }
    let adds = fields.take("add_generation_prompt")?;
    if let Some(adds) = adds {
        options = options.add_generation_prompt(adds);
    }
    if let Some(continues) = fields.take("continue_final_message")? {
        if continues && adds == Some(true) {
            let message = "`continue_final_message` and `add_generation_prompt` cannot both be true; leave one out";
            return Err(FieldError::invalid("continue_final_message", message));
        }
        options = options.continue_final_message(continues);
    }
    Ok(options.variables(variables))
}

fn message(index: usize, mut turn: Map<String, Value>) -> Result<Message> {
    let path = format!("messages[{index}]");
    match turn.get("role").and_then(Value::as_str) {
        Some("developer") => turn["role"] = "system".into(),
        None | Some("system" | "user" | "assistant" | "tool") => {}
        // Qwen3's template would drop such a message in silence.
        Some(role) => {
            let message = format!("`{path}.role` is {role:?}, but must be system, developer, user, assistant or tool");
            return Err(FieldError::invalid(format!("{path}.role"), message));
        }
    }
    for name in ["function_call", "audio"] {
        if turn.get(name).is_some_and(|value| !value.is_null()) {
            let message = format!("`{name}` in a message is not supported; use `content` and `tool_calls`");
            return Err(FieldError::unsupported(format!("{path}.{name}"), message));
        }
    }
    if turn.get("content").is_none_or(Value::is_null)
        && let Some(refusal) = turn.get("refusal").filter(|value| value.is_string())
    {
        turn.insert("content".into(), refusal.clone());
    }
    // vLLM's other name for it.
    if turn.get("reasoning_content").is_none_or(Value::is_null)
        && let Some(reasoning) = turn.get("reasoning").filter(|value| value.is_string())
    {
        turn.insert("reasoning_content".into(), reasoning.clone());
    }
    convert(&path, turn.into())
}
