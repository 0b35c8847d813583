//! The fields that no route reads. None is ignored unless that leaves the answer as it was asked for.

use serde_json::{Value, json};

use crate::engine::request::json::Fields;
use crate::serve::error::{ApiError, Reason, Result};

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
        "allowed_token_ids" | "chat_template" | "thinking_token_budget" => Value::Null,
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

/// Takes a field that is supported only with this value.
pub(super) fn allow_only(fields: &mut Fields, name: &str, allowed: &Value) -> Result<()> {
    fields.take(name)?.map_or(Ok(()), |value| check_value(name, &value, allowed))
}

/// Refuses what nobody took, unless it asks for nothing.
pub(super) fn refuse_rest(fields: Fields) -> Result<()> {
    for (name, value) in fields.into_rest().filter(|(name, _)| !HARMLESS.contains(&name.as_str())) {
        let unknown = || ApiError::invalid(&name, format!("unknown field {name:?}")).reason(Reason::UnknownField);
        check_value(&name, &value, &neutral_value(&name).ok_or_else(unknown)?)?;
    }
    Ok(())
}

fn check_value(name: &str, value: &Value, allowed: &Value) -> Result<()> {
    if value == allowed || value.as_f64().is_some_and(|number| Some(number) == allowed.as_f64()) {
        return Ok(());
    }
    Err(ApiError::unsupported(name, format!("`{name}` is not supported; leave it out, or set it to {allowed}")))
}
