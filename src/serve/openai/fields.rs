//! The fields of OpenAI's and vLLM's that chats and completions do not read.

use serde_json::{Value, json};

use crate::serve::unread::Unread;

pub(super) const UNREAD: Unread = Unread {
    harmless: &[
        "user",
        "metadata",
        "store",
        "safety_identifier",
        "service_tier",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "session_id",
        "stream_interval",
        "guided_decoding_backend",
    ],
    neutral_value,
};

fn neutral_value(name: &str) -> Option<Value> {
    Some(match name {
        "audio" | "web_search_options" | "moderation" | "truncate_prompt_tokens" | "prompt_embeds" => Value::Null,
        "allowed_token_ids" | "chat_template" | "thinking_token_budget" | "guided_grammar" => Value::Null,
        "logprob_token_ids" | "kv_transfer_params" | "repetition_detection" => Value::Null,
        "echo" | "use_beam_search" | "include_stop_str_in_output" | "watermarking" => json!(false),
        "return_tokens_as_token_ids" | "add_special_tokens" => json!(false),
        "spaces_between_special_tokens" => json!(true),
        "functions" | "bad_words" | "documents" => json!([]),
        "priority" => json!(0),
        "length_penalty" => json!(1),
        "function_call" => json!("none"),
        "modalities" => json!(["text"]),
        "verbosity" => json!("medium"),
        "suffix" => json!(""),
        _ => return None,
    })
}
