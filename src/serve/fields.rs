//! A request's JSON, taken field by field so that each error names its field and none is ignored.

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::error::{ApiError, Result};

/// Fields of OpenAI's and vLLM's that have no bearing on the answer.
const HARMLESS: [&str; 10] = [
    "user",
    "metadata",
    "store",
    "safety_identifier",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "session_id",
];

/// For a field that is known but not supported, the value that asks for nothing.
fn neutral_value(name: &str) -> Option<Value> {
    Some(match name {
        "audio" | "web_search_options" | "moderation" | "prompt_logprobs" | "truncate_prompt_tokens" => Value::Null,
        "allowed_token_ids" | "chat_template" | "cache_salt" | "thinking_token_budget" => Value::Null,
        "structured_outputs" | "guided_json" | "guided_regex" | "guided_choice" | "guided_grammar" => Value::Null,
        "echo" | "use_beam_search" | "include_stop_str_in_output" | "continue_final_message" => json!(false),
        "return_tokens_as_token_ids" | "add_special_tokens" => json!(false),
        "skip_special_tokens" | "spaces_between_special_tokens" | "include_reasoning" => json!(true),
        "functions" | "bad_words" | "documents" => json!([]),
        "min_tokens" | "priority" => json!(0),
        "length_penalty" => json!(1),
        "function_call" => json!("none"),
        "modalities" => json!(["text"]),
        "verbosity" => json!("medium"),
        "suffix" => json!(""),
        _ => return None,
    })
}

/// The fields that have not been read yet. A null one is an absent one.
pub(super) struct Fields(Map<String, Value>);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let mut fields: Map<String, Value> = serde_json::from_slice(body).map_err(|cause| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the body must be a JSON object: {cause}"))
        })?;
        fields.retain(|name, value| !value.is_null() && !HARMLESS.contains(&name.as_str()));
        Ok(Self(fields))
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.0.swap_remove(name).map(|value| convert(name, value)).transpose()
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        let missing = || ApiError::invalid(name, format!("`{name}` is required")).code("missing_required_parameter");
        self.take(name)?.ok_or_else(missing)
    }

    /// Takes a field that is supported only with this value.
    pub fn allow_only(&mut self, name: &str, allowed: &Value) -> Result<()> {
        match self.0.swap_remove(name) {
            Some(value) if value != *allowed && value.as_f64().is_none_or(|n| Some(n) != allowed.as_f64()) => {
                let message = format!("`{name}` is not supported; leave it out, or set it to {allowed}");
                Err(ApiError::unsupported(name, message))
            }
            _ => Ok(()),
        }
    }

    /// Refuses what nobody took, unless it asks for nothing.
    pub fn finish(mut self) -> Result<()> {
        while let Some(name) = self.0.keys().next().cloned() {
            let unknown = || ApiError::invalid(&name, format!("unknown field {name:?}")).code("unknown_parameter");
            self.allow_only(&name, &neutral_value(&name).ok_or_else(unknown)?)?;
        }
        Ok(())
    }
}

/// Reads the value of the field `name`. An error's `param` is the path to what is wrong in it.
pub(super) fn convert<T: DeserializeOwned>(name: &str, value: Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = error.path().to_string();
        let path = path.trim_start_matches(['.', '?']);
        let dot = if path.is_empty() || path.starts_with('[') { "" } else { "." };
        let param = format!("{name}{dot}{path}");
        ApiError::invalid(&param, format!("`{param}`: {}", error.inner()))
    })
}
