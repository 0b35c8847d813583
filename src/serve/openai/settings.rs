//! The fields that chats and completions share.

use serde_json::{Value, json};

use crate::engine::request::json::Fields;
use crate::engine::request::{Format, Settings};
use crate::serve::admission::ChoiceSettings;
use crate::serve::error::{ApiError, Result};
use crate::serve::unread::{Unread, allow_only};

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
    let prompt_logprobs = take_alternatives(fields, "prompt_logprobs")?;
    let mut settings = ChoiceSettings::new(n, Settings { logprobs, prompt_logprobs, ..Settings::default() });
    settings.each.read(fields)?;
    let mut structured = fields.take_object("structured_outputs")?;
    let mut formats = Vec::new();
    if let Some(format) = fields.take("response_format")? {
        formats.extend(schema_of(&format)?.map(|schema| (Format::Json(schema), "response_format")));
    }
    if structured.take("structured_outputs.json_object")? == Some(true) {
        formats.push((Format::Json(json!({"type": "object"})), "structured_outputs.json_object"));
    }
    let names = ["structured_outputs.json", "structured_outputs.regex", "structured_outputs.choice"];
    take_formats(&mut structured, names, &mut formats)?;
    take_formats(fields, ["guided_json", "guided_regex", "guided_choice"], &mut formats)?;
    STRUCTURED_UNREAD.settle(structured)?;
    if let [(_, first), (_, second), ..] = formats[..] {
        return Err(ApiError::invalid(second, format!("`{first}` and `{second}` both set a format; send only one")));
    }
    if let Some((format, field)) = formats.pop() {
        settings.hold_to(format, field);
    }
    Ok(settings)
}

const STRUCTURED_UNREAD: Unread = Unread {
    harmless: &[],
    neutral_value: |path| match path.strip_prefix("structured_outputs.")? {
        "grammar" | "structural_tag" | "whitespace_pattern" => Some(Value::Null),
        "disable_any_whitespace" | "disable_additional_properties" => Some(false.into()),
        _ => None,
    },
};

/// vLLM's three kinds of format, which have had two sets of names.
fn take_formats(
    fields: &mut Fields,
    [json, regex, choice]: [&'static str; 3],
    formats: &mut Vec<(Format, &'static str)>,
) -> Result<()> {
    if let Some(schema) = fields.take(json)? {
        let not_json = |cause| ApiError::invalid(json, format!("`{json}` must be a schema or its text: {cause}"));
        let schema = match schema {
            Value::String(text) => serde_json::from_str(&text).map_err(not_json)?,
            other => other,
        };
        formats.push((Format::Json(schema), json));
    }
    formats.extend(fields.take(regex)?.map(|pattern| (Format::Regex(pattern), regex)));
    if let Some(texts) = fields.take::<Vec<String>>(choice)? {
        if texts.is_empty() {
            return Err(ApiError::invalid(choice, format!("`{choice}` must have at least one text")));
        }
        formats.push((Format::Choice(texts), choice));
    }
    Ok(())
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
