//! `/v1/models`, and the name that a request asks for.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Shared;
use super::error::{ApiError, Result};

const DEFAULT_NAME: &str = "default";

/// The name to answer under.
pub(super) fn resolve(shared: &Shared, asked: Option<String>) -> Result<String> {
    match (&shared.server.model_name, asked.filter(|name| !name.is_empty())) {
        (Some(served), Some(asked)) if *served != asked => {
            let message = format!("the model {asked:?} does not exist; this server has {served:?}");
            Err(ApiError::new(StatusCode::NOT_FOUND, message).param("model").code("model_not_found"))
        }
        (served, asked) => Ok(asked.or_else(|| served.clone()).unwrap_or_else(|| DEFAULT_NAME.into())),
    }
}

pub(super) async fn list(State(shared): State<Arc<Shared>>) -> Result<Json<Value>> {
    Ok(Json(json!({"object": "list", "data": [card(&shared, None)?]})))
}

/// By name, because a service that nests the router may capture more of the path.
#[derive(Deserialize)]
pub(super) struct Captures {
    name: String,
}

pub(super) async fn retrieve(
    State(shared): State<Arc<Shared>>,
    path: std::result::Result<Path<Captures>, PathRejection>,
) -> Result<Json<Value>> {
    let Path(Captures { name }) = path.map_err(|cause| ApiError::invalid("model", cause.body_text()))?;
    card(&shared, Some(name)).map(Json)
}

fn card(shared: &Shared, asked: Option<String>) -> Result<Value> {
    Ok(json!({
        "id": resolve(shared, asked)?,
        "object": "model",
        "created": shared.started,
        "owned_by": "ascend-llm",
        "max_model_len": shared.engine().config().max_context,
    }))
}
