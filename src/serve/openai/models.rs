//! `/v1/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use super::OpenAi;
use crate::serve::Shared;
use crate::serve::dialect::Dialect;
use crate::serve::error::{ApiError, Result};

pub(super) async fn list(State(shared): State<Arc<Shared>>) -> Response {
    let cards: Result<Vec<_>> = shared.model_names().map(|name| card(&shared, Some(name.into()))).collect();
    respond(cards.map(|cards| json!({"object": "list", "data": cards})))
}

/// By name, because a service that nests the router may capture more of the path.
#[derive(Deserialize)]
pub(super) struct Captures {
    name: String,
}

pub(super) async fn retrieve(
    State(shared): State<Arc<Shared>>,
    path: std::result::Result<Path<Captures>, PathRejection>,
) -> Response {
    let path = path.map_err(|cause| ApiError::invalid("model", cause.body_text()));
    respond(path.and_then(|Path(Captures { name })| card(&shared, Some(name))))
}

fn respond(answer: Result<Value>) -> Response {
    answer.map_or_else(OpenAi::refuse, |value| Json(value).into_response())
}

fn card(shared: &Shared, asked: Option<String>) -> Result<Value> {
    Ok(json!({
        "id": shared.model_name(asked)?,
        "object": "model",
        "created": shared.started,
        "root": shared.engine().model_dir().to_string_lossy(),
        "owned_by": "ascend-llm",
        "max_model_len": shared.max_model_len(),
    }))
}
