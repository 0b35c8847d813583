//! What an API such as OpenAI's must supply. Admission, cancelling, metrics and streaming are the same for all.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response, sse};
use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use serde::Serialize;
use serde_json::Value;

use super::admission::{Admitted, Submitted};
use super::choices::Usage;
use super::error::{ApiError, Result};
use crate::Event;
use crate::engine::request::json::Fields;

pub(super) trait Dialect: 'static {
    /// An error's JSON.
    fn error(error: &ApiError) -> Value;

    /// The response to a request that failed before any of its answer was sent.
    fn refuse(error: ApiError) -> Response {
        let mut response = (error.status, Json(Self::error(&error))).into_response();
        let extra = match error.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        response.headers_mut().extend(extra.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

/// The answer to a request on one of a dialect's routes, while it is generated. Whole or streamed, it is built by the
/// same [`push`](Self::push), so the two cannot differ.
pub(super) trait Answer: Sized + Send + 'static {
    /// Reads the request and submits its choices. It may block.
    fn start(fields: Fields, admitted: &mut Admitted) -> Result<(Self, Submitted)>;

    fn is_streamed(&self) -> bool;

    fn push(&mut self, choice: usize, event: &Event);

    /// Everything, after the last event.
    fn into_whole(self, usage: Usage) -> impl Serialize;

    /// What a choice has produced since it was last asked. Nothing is sent before the first event, since benchmarks
    /// take a stream's start for the first token.
    fn continue_stream(&mut self, choice: usize, usage: Usage) -> Vec<sse::Event>;

    /// What a stream ends with, after the last event or a failure.
    fn close_stream(self, outcome: Result<Usage>) -> Vec<sse::Event>;
}

/// A route that generates nothing.
pub(super) trait Query: 'static {
    /// It may block.
    fn answer(fields: Fields, admitted: &Admitted) -> Result<Value>;
}

/// An event that is named after its `type`.
pub(super) fn typed_event(data: &Value) -> sse::Event {
    sse::Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}

/// Unique, but no secret.
pub(super) fn random_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", rand::make_rng::<ChaCha8Rng>().random::<u128>())
}
