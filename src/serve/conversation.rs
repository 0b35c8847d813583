//! Builds a template's messages from the flat items or blocks that some APIs have in their place.

use serde_json::{Value, json};

use super::error::{ApiError, Result};
use crate::Message;
use crate::engine::request::json::convert;

/// Stands in a tool's result for a picture or a file. A refusal would end an agent's session for good, since the
/// result stays in its history.
pub(super) const UNSEEN: &str = "[An image or file, which this model cannot see.]";

#[derive(Default)]
pub(super) struct Conversation(Vec<Value>);

impl Conversation {
    /// Instructions in a row are one message, since some templates take only one.
    pub fn system(&mut self, text: &str) {
        if !text.is_empty() {
            append(&mut self.turn_of("system")["content"], "\n\n", text);
        }
    }

    pub fn user(&mut self, text: &str) {
        self.0.push(json!({"role": "user", "content": text}));
    }

    pub fn reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            append(&mut self.turn_of("assistant")["reasoning_content"], "\n", text);
        }
    }

    pub fn answer(&mut self, text: &str) {
        append(&mut self.turn_of("assistant")["content"], "\n", text);
    }

    /// `arguments` is the text of a JSON object.
    pub fn call(&mut self, id: &str, name: &str, arguments: &str) {
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        match &mut self.turn_of("assistant")["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
    }

    pub fn result(&mut self, id: &str, text: &str) {
        self.0.push(json!({"role": "tool", "tool_call_id": id, "content": text}));
    }

    /// `field` is where they came from.
    pub fn into_messages(self, field: &str) -> Result<Vec<Message>> {
        Ok(convert(field, self.0.into())?)
    }

    /// The last message, which is a new one unless it has this role.
    fn turn_of(&mut self, role: &str) -> &mut Value {
        if self.0.last().is_none_or(|last| last["role"] != role) {
            self.0.push(json!({"role": role, "content": ""}));
        }
        self.0.last_mut().expect("there is one now")
    }
}

fn append(slot: &mut Value, separator: &str, more: &str) {
    match slot {
        _ if more.is_empty() => {}
        Value::String(text) if !text.is_empty() => text.extend([separator, more]),
        _ => *slot = more.into(),
    }
}

/// The string under `key` of the object at `path`.
pub(super) fn string<'a>(object: &'a Value, path: &str, key: &str) -> Result<&'a str> {
    object[key]
        .as_str()
        .ok_or_else(|| ApiError::invalid(format!("{path}.{key}"), format!("`{path}.{key}` must be a string")))
}

/// The text of the content at `path`, which is absent, a string, or a list of parts that `text_of` reads.
pub(super) fn joined(content: &Value, path: &str, text_of: impl Fn(&Value, &str) -> Result<String>) -> Result<String> {
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => {
            let texts = parts.iter().enumerate().map(|(index, part)| text_of(part, &format!("{path}[{index}]")));
            let mut texts: Vec<_> = texts.collect::<Result<_>>()?;
            texts.retain(|text| !text.is_empty());
            Ok(texts.join("\n"))
        }
        _ => Err(ApiError::invalid(path, format!("`{path}` must be a string or a list"))),
    }
}

/// Refuses the part at `path` for its type.
pub(super) fn unsupported(part: &Value, path: &str) -> ApiError {
    ApiError::unsupported(
        path,
        format!("`{path}` has the type {}, which is not supported there; leave it out", part["type"]),
    )
}
