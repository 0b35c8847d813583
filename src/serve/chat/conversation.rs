//! The fields that the chat template reads.

use serde_json::{Map, Value};

use crate::serve::error::{ApiError, Result};
use crate::serve::fields::{Fields, convert};
use crate::serve::tools::Tools;
use crate::{ChatOptions, Message};

pub(super) struct Conversation {
    pub messages: Vec<Message>,
    pub options: ChatOptions,
}

impl Conversation {
    pub fn take(fields: &mut Fields, tools: &Tools) -> Result<Self> {
        let turns: Vec<Map<String, Value>> = fields.require("messages")?;
        let messages =
            turns.into_iter().enumerate().map(|(index, turn)| message(index, turn)).collect::<Result<_>>()?;

        let variables: Map<String, Value> = fields.take("chat_template_kwargs")?.unwrap_or_default();
        let mut reserved = ["messages", "tools", "add_generation_prompt"].into_iter();
        if let Some(name) = reserved.find(|&name| variables.get(name).is_some_and(|value| !value.is_null())) {
            let message = format!("`{name}` belongs beside `chat_template_kwargs`, not in it");
            return Err(ApiError::invalid("chat_template_kwargs", message));
        }
        let options = match fields.take::<String>("reasoning_effort")?.as_deref() {
            None => ChatOptions::new(),
            Some("none") => ChatOptions::new().variable("enable_thinking", false),
            Some(_) => {
                let message =
                    "`reasoning_effort` can only be \"none\", which turns thinking off; leave it out to think";
                return Err(ApiError::unsupported("reasoning_effort", message));
            }
        };
        let options = options.variables(variables);
        let options = options.add_generation_prompt(fields.take("add_generation_prompt")?.unwrap_or(true));
        let options = tools.to_show().into_iter().fold(options, ChatOptions::tools);
        Ok(Self { messages, options })
    }
}

fn message(index: usize, mut turn: Map<String, Value>) -> Result<Message> {
    let param = format!("messages[{index}]");
    match turn.get("role").and_then(Value::as_str) {
        Some("developer") => turn["role"] = "system".into(),
        None | Some("system" | "user" | "assistant" | "tool") => {}
        // Qwen3's template would drop such a message in silence.
        Some(role) => {
            let message = format!("the role is {role:?}, but must be system, developer, user, assistant or tool");
            return Err(ApiError::invalid(format!("{param}.role"), message));
        }
    }
    for name in ["function_call", "audio"] {
        if turn.get(name).is_some_and(|value| !value.is_null()) {
            let message = format!("`{name}` in a message is not supported; use `content` and `tool_calls`");
            return Err(ApiError::unsupported(format!("{param}.{name}"), message));
        }
    }
    // vLLM's other name for it.
    if turn.get("reasoning_content").is_none_or(Value::is_null)
        && let Some(reasoning) = turn.get("reasoning").filter(|value| value.is_string())
    {
        turn.insert("reasoning_content".into(), reasoning.clone());
    }
    convert(&param, turn.into())
}
