//! Anthropic's Messages API.

mod answer;
mod messages;
mod request;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::post;
use serde_json::{Value, json};

use super::Shared;
use super::admission::Admitted;
use super::dialect::{Dialect, Query};
use super::error::{ApiError, Reason, Result};
use super::respond::{handle, handle_query};
use crate::engine::request::json::Fields;

pub(super) struct Anthropic;

impl Dialect for Anthropic {
    fn error(error: &ApiError) -> Value {
        let kind = match error.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        // The API has no code for it, so agents look for these words before they shorten their history.
        let opening = if matches!(error.reason, Some(Reason::TooLong)) { "prompt is too long: " } else { "" };
        json!({"type": "error", "error": {"type": kind, "message": format!("{opening}{}", error.message)}})
    }
}

pub(super) fn routes() -> Router<Arc<Shared>> {
    Router::new()
        .route("/v1/messages", post(handle::<Anthropic, answer::MessageAnswer>))
        .route("/v1/messages/count_tokens", post(handle_query::<Anthropic, CountTokens>))
}

struct CountTokens;

impl Query for CountTokens {
    fn answer(mut fields: Fields, admitted: &Admitted) -> Result<Value> {
        admitted.shared().model_name(fields.take("model")?)?;
        Ok(json!({"input_tokens": request::read(fields)?.into_ids(admitted, "messages")?.len()}))
    }
}
