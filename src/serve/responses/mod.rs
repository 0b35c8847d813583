//! OpenAI's Responses API. No response is stored, so each request brings its whole conversation.

mod answer;
mod input;
mod request;
mod tools;

use std::sync::Arc;

use axum::Router;
use axum::routing::post;

use super::Shared;
use super::openai::OpenAi;
use super::respond::handle;

pub(super) fn routes() -> Router<Arc<Shared>> {
    Router::new().route("/v1/responses", post(handle::<OpenAi, answer::ResponseAnswer>))
}
