//! OpenAI's API, with vLLM's additions: chats, completions, tokenising and the list of models.

mod chat;
mod completions;
mod envelope;
mod fields;
mod models;
mod settings;
mod tokenize;
mod tokens;
mod tools;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{get, post};
use serde_json::{Value, json};

use self::envelope::OpenAiAnswer;
use super::Shared;
use super::dialect::Dialect;
use super::error::{ApiError, Reason};
use super::respond::{handle, handle_query};

pub(super) struct OpenAi;

impl Dialect for OpenAi {
    fn error(error: &ApiError) -> Value {
        let kind = match error.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let code = error.reason.map(|reason| match reason {
            Reason::MissingField => "missing_required_parameter",
            Reason::Unsupported => "unsupported_parameter",
            Reason::TooLong => "context_length_exceeded",
            Reason::QueueFull => "rate_limit_exceeded",
            Reason::WrongKey => "invalid_api_key",
            Reason::UnknownModel => "model_not_found",
        });
        json!({"error": {"message": error.message, "type": kind, "param": error.field, "code": code}})
    }
}

pub(super) fn routes() -> Router<Arc<Shared>> {
    Router::new()
        .route("/v1/chat/completions", post(handle::<OpenAi, OpenAiAnswer<chat::ChatWriter>>))
        .route("/v1/completions", post(handle::<OpenAi, OpenAiAnswer<completions::TextWriter>>))
        .route("/tokenize", post(handle_query::<OpenAi, tokenize::Tokenize>))
        .route("/detokenize", post(handle_query::<OpenAi, tokenize::Detokenize>))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::retrieve))
}
