//! `system` and `messages`, as a template's messages.

use serde_json::{Value, json};

use crate::Message;
use crate::engine::request::json::Fields;
use crate::serve::conversation::{Conversation, UNSEEN, joined, string, unsupported};
use crate::serve::error::{ApiError, Result};

/// Claude Code opens its instructions with this block. It changes with each request, so no prefix would be cached.
const BILLING_BLOCK: &str = "x-anthropic-billing-header";

/// The messages, and whether the last is the start of the answer.
pub(super) fn take_messages(fields: &mut Fields) -> Result<(Vec<Message>, bool)> {
    let mut conversation = Conversation::default();
    conversation.system(&joined(&fields.take("system")?.unwrap_or_default(), "system", instruction)?);
    let turns: Vec<Value> = fields.take("messages")?.ok_or_else(|| ApiError::missing("messages"))?;
    for (index, turn) in turns.iter().enumerate() {
        let (path, content) = (format!("messages[{index}]"), &turn["content"]);
        let content_path = format!("{path}.content");
        match (string(turn, &path, "role")?, content) {
            ("system", _) => conversation.system(&joined(content, &content_path, instruction)?),
            ("user", Value::String(text)) => conversation.user(text),
            ("user", Value::Array(blocks)) => add_user(&mut conversation, blocks, &content_path)?,
            ("assistant", Value::String(text)) => conversation.answer(text),
            ("assistant", Value::Array(blocks)) => add_assistant(&mut conversation, blocks, &content_path)?,
            ("user" | "assistant", _) => {
                return Err(ApiError::invalid(&content_path, format!("`{content_path}` must be a string or a list")));
            }
            _ => return Err(ApiError::invalid(&path, format!("`{path}.role` must be user, assistant or system"))),
        }
    }
    let mut messages = conversation.into_messages("messages")?;
    // An answer that has not begun is no start of one.
    messages.pop_if(|last| *last == Message::assistant(""));
    // Continuing a turn's text would cut off its calls.
    let is_prefilled =
        messages.last().is_some_and(|last| last.role() == "assistant" && json!(last)["tool_calls"].is_null());
    Ok((messages, is_prefilled))
}

/// Tools' results come first, as they do in the API.
fn add_user(conversation: &mut Conversation, blocks: &[Value], path: &str) -> Result<()> {
    let mut texts = Vec::new();
    for (index, block) in blocks.iter().enumerate() {
        let path = format!("{path}[{index}]");
        if block["type"] == "tool_result" {
            let text = joined(&block["content"], &format!("{path}.content"), result_text)?;
            // No template has a place for the flag.
            let text = if block["is_error"] == true { format!("Error: {text}") } else { text };
            conversation.result(string(block, &path, "tool_use_id")?, &text);
        } else {
            texts.push(text_of(block, &path)?);
        }
    }
    if !texts.is_empty() || blocks.is_empty() {
        conversation.user(&texts.join("\n"));
    }
    Ok(())
}

fn add_assistant(conversation: &mut Conversation, blocks: &[Value], path: &str) -> Result<()> {
    for (index, block) in blocks.iter().enumerate() {
        let path = format!("{path}[{index}]");
        let string = |key| string(block, &path, key);
        match string("type")? {
            "text" => conversation.answer(string("text")?),
            "thinking" => conversation.reasoning(string("thinking")?),
            "redacted_thinking" => {}
            "tool_use" => conversation.call(string("id")?, string("name")?, &block["input"].to_string()),
            _ => return Err(unsupported(block, &path)),
        }
    }
    Ok(())
}

fn instruction(block: &Value, path: &str) -> Result<String> {
    Ok(Some(text_of(block, path)?).filter(|text| !text.starts_with(BILLING_BLOCK)).unwrap_or_default())
}

fn result_text(block: &Value, path: &str) -> Result<String> {
    match (block["type"].as_str(), block["source"]["type"].as_str()) {
        (Some("image"), _) | (Some("document"), Some("base64" | "url" | "file")) => Ok(UNSEEN.into()),
        (Some("tool_reference"), _) => Ok(string(block, path, "tool_name")?.into()),
        _ => text_of(block, path),
    }
}

fn text_of(block: &Value, path: &str) -> Result<String> {
    let (source, source_path) = (&block["source"], format!("{path}.source"));
    let body = match (string(block, path, "type")?, source["type"].as_str()) {
        ("text", _) => return Ok(string(block, path, "text")?.into()),
        ("document", Some("text")) => string(source, &source_path, "data")?.into(),
        ("document", Some("content")) => joined(&source["content"], &format!("{source_path}.content"), text_of)?,
        ("search_result", _) => joined(&block["content"], &format!("{path}.content"), text_of)?,
        _ => return Err(unsupported(block, path)),
    };
    let heading = [&block["title"], &block["context"], source].into_iter().filter_map(Value::as_str);
    Ok(heading.chain([body.as_str()]).collect::<Vec<_>>().join("\n"))
}
