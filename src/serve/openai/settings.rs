//! The fields that chats and completions share.

use serde_json::{Value, json};

use super::fields::allow_only;
use crate::engine::request::json::Fields;
use crate::engine::request::{Format, Settings};
use crate::serve::admission::ChoiceSettings;
use crate::serve::error::{ApiError, Result};

/// OpenAI's limits.
const MAX_N: usize = 128;
const MAX_LOGPROBS: usize = 20;

/// The two routes ask for `logprobs` in different ways, so each reads that itself.
pub(super) fn take_settings(fields: &mut Fields, logprobs: Option<usize>) -> Result<ChoiceSettings> {
    let n = fields.take_whole("n")?.unwrap_or(1);
    if !(1..=MAX_N).contains(&n) {
        return Err(ApiError::invalid("n", format!("`n` is {n}, but must be from 1 to {MAX_N}")));
    }
    allow_only(fields, "best_of", &n.into())?;
    let mut settings = ChoiceSettings::new(n, Settings { logprobs, ..Settings::default() });
    settings.each.read(fields)?;
    if let Some(format) = fields.take("response_format")?
        && let Some(schema) = schema_of(&format)?
    {
        settings.hold_to(Format::Json(schema), "response_format");
    }
    Ok(settings)
}

/// A count of alternatives to report for each token.
pub(super) fn take_alternatives(fields: &mut Fields, name: &str) -> Result<Option<usize>> {
    match fields.take_whole(name)? {
        Some(count) if count > MAX_LOGPROBS => {
            Err(ApiError::invalid(name, format!("`{name}` is {count}, but must be at most {MAX_LOGPROBS}")))
        }
        count => Ok(count),
    }
}

fn schema_of(format: &Value) -> Result<Option<Value>> {
    let invalid = |message: &str| Err(ApiError::invalid("response_format", message));
    match (format["type"].as_str(), &format["json_schema"]["schema"]) {
        (Some("text"), _) => Ok(None),
        (Some("json_object"), _) if format["schema"].is_null() => Ok(Some(json!({"type": "object"}))),
        (Some("json_schema" | "json_object"), Value::Null) => {
            let shape = r#"{"type": "json_schema", "json_schema": {"name": "...", "schema": {...}}}"#;
            invalid(&format!("a `response_format` with a schema must be {shape}"))
        }
        (Some("json_schema"), schema) => Ok(Some(schema.clone())),
        _ => invalid("the `type` of `response_format` must be text, json_object or json_schema"),
    }
}
