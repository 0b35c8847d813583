//! One turn of a conversation, in the shape of OpenAI's chat API.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Map, Value};

const TEXT_ONLY: &str = "images, audio and files are not supported with any model";

/// One turn of a conversation.
///
/// It reads and writes OpenAI's JSON and keeps every field, such as `tool_calls` and `reasoning_content`, for the
/// chat template. `content` is a string, null, or a list of text parts, which are joined with newlines.
///
/// ```
/// use ascend_llm::checkpoint::Message;
///
/// let message: Message = serde_json::from_str(r#"{"role": "user", "content": "Hello!"}"#)?;
/// assert_eq!(message, Message::user("Hello!"));
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Message(Map<String, Value>);

/// The two points on which templates differ in what they take.
#[derive(Debug, Clone, Copy)]
pub(super) struct Dialect {
    /// A tool call's arguments are an object, where the API has a string of JSON.
    pub object_arguments: bool,
    /// A turn without text has an empty string, where the API has null.
    pub empty_content: bool,
}

impl Message {
    /// Instructions that open a conversation.
    pub fn system(text: impl Into<String>) -> Self {
        Self::new("system", text.into())
    }

    /// What the user says.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new("user", text.into())
    }

    /// What the model said earlier.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new("assistant", text.into())
    }

    /// What a tool returned.
    pub fn tool(text: impl Into<String>) -> Self {
        Self::new("tool", text.into())
    }

    fn new(role: &str, text: String) -> Self {
        Self(Map::from_iter([("role".into(), role.into()), ("content".into(), text.into())]))
    }

    /// Who speaks.
    pub fn role(&self) -> &str {
        self.0.get("role").and_then(Value::as_str).unwrap_or_default()
    }

    /// The text, if the turn has any.
    pub fn content(&self) -> Option<Cow<'_, str>> {
        match self.0.get("content")? {
            Value::Array(parts) => Some(parts.iter().filter_map(text_of).collect::<Vec<_>>().join("\n").into()),
            other => other.as_str().map(Cow::from),
        }
    }

    pub(super) fn with_content(&self, text: String) -> Self {
        let mut fields = self.0.clone();
        fields.insert("content".into(), text.into());
        Self(fields)
    }

    /// Edits every text that a template could write but the role, with the content's parts joined first.
    pub(super) fn edit_texts(&mut self, edit: &impl Fn(&mut String)) {
        if self.0.get("content").is_some_and(Value::is_array) {
            self.0["content"] = self.content().map(Cow::into_owned).into();
        }
        edit_fields(&mut self.0, Some("role"), edit);
    }

    /// The message as a template sees it.
    pub(super) fn in_dialect(&self, dialect: Dialect) -> Value {
        let mut fields = self.0.clone();
        let content = self.content().or(dialect.empty_content.then_some("".into()));
        // Clients write `"tool_calls": null`, which a template's `'tool_calls' in message` would take for calls.
        fields.retain(|key, value| key == "content" || !value.is_null());
        fields.insert("content".into(), content.into());
        if dialect.object_arguments
            && let Some(Value::Array(calls)) = fields.get_mut("tool_calls")
        {
            calls.iter_mut().for_each(parse_arguments);
        }
        fields.into()
    }

    fn check(fields: &Map<String, Value>) -> Result<(), String> {
        let field = |key| fields.get(key).filter(|value: &&Value| !value.is_null());
        let role = field("role").and_then(Value::as_str).filter(|role| !role.is_empty());
        let role = role.ok_or("a message needs a `role`, such as \"user\"")?;
        match field("content") {
            Some(Value::String(_)) => {}
            None if role == "assistant" => {}
            None => return Err(format!("a message with the role {role:?} needs `content`")),
            Some(Value::Array(parts)) => {
                if let Some(other) = parts.iter().find(|part| text_of(part).is_none()) {
                    let expected = r#"each must be {"type": "text", "text": "..."}"#;
                    return Err(format!("`content` has a part of type {}, but {expected}; {TEXT_ONLY}", other["type"]));
                }
            }
            Some(_) => return Err("`content` must be a string or a list of text parts".into()),
        }
        if field("tool_calls").is_some_and(|calls| !calls.as_array().is_some_and(|c| c.iter().all(Value::is_object))) {
            return Err("`tool_calls` must be a list of objects".into());
        }
        Ok(())
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = Map::deserialize(deserializer)?;
        Self::check(&fields).map_err(de::Error::custom)?;
        Ok(Self(fields))
    }
}

fn edit_fields(fields: &mut Map<String, Value>, kept: Option<&str>, edit: &impl Fn(&mut String)) {
    for (mut key, mut value) in std::mem::take(fields) {
        if Some(key.as_str()) != kept {
            edit(&mut key);
            edit_value(&mut value, edit);
        }
        fields.insert(key, value);
    }
}

fn edit_value(value: &mut Value, edit: &impl Fn(&mut String)) {
    match value {
        Value::String(text) => edit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| edit_value(item, edit)),
        Value::Object(fields) => edit_fields(fields, None, edit),
        _ => {}
    }
}

fn text_of(part: &Value) -> Option<&str> {
    match part["type"].as_str() {
        Some(kind @ ("text" | "refusal")) => part[kind].as_str(),
        _ => part.as_str(),
    }
}

/// Replaces a string of JSON arguments with its object. Any other string is left for the template to judge.
fn parse_arguments(call: &mut Value) {
    let pointer = if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
    if let Some(arguments) = call.pointer_mut(pointer)
        && let Some(text) = arguments.as_str()
        && let Ok(object) = serde_json::from_str(if text.trim().is_empty() { "{}" } else { text })
    {
        *arguments = Value::Object(object);
    }
}
