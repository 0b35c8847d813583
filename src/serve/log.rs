//! A request's id, and its one line in the log. The line holds no text of a prompt, an answer or an error.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use super::choices::Usage;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_ID_BYTES: usize = 128;
/// nginx's status for a client that left before its answer began.
const CLIENT_LEFT: u16 = 499;

/// Written when its last holder drops it, which for a stream is long after the response began.
pub(super) struct Line {
    id: String,
    method: Method,
    path: String,
    arrived: Instant,
    facts: Mutex<Facts>,
}

#[derive(Default)]
pub(super) struct Facts {
    status: Option<u16>,
    pub usage: Option<Usage>,
    pub first_token: Option<Instant>,
    /// How its last choice ended.
    pub outcome: Option<&'static str>,
}

impl Line {
    pub fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let Facts { status, usage, first_token, outcome } = *self.facts();
        let milliseconds = |time: Duration| time.as_millis() as u64;
        tracing::info!(
            id = %self.id,
            method = %self.method,
            path = ?self.path,
            status = status.unwrap_or(CLIENT_LEFT),
            prompt_tokens = usage.map(|usage| usage.prompt),
            cached_tokens = usage.map(|usage| usage.cached),
            output_tokens = usage.map(|usage| usage.generated),
            finish = outcome.map(tracing::field::display),
            first_token_ms = first_token.map(|time| milliseconds(time - self.arrived)),
            total_ms = milliseconds(self.arrived.elapsed()),
            "request"
        );
    }
}

/// Starts the request's line, and answers with its id: the client's own if that is a plain word, else a new one.
pub(super) async fn record(mut request: Request, next: Next) -> Response {
    let is_plain = |id: &&str| {
        (1..=MAX_ID_BYTES).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/+=@".contains(&byte))
    };
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_plain);
    let id = given.map_or_else(|| format!("{:032x}", rand::make_rng::<ChaCha8Rng>().random::<u128>()), String::from);
    let (method, path) = (request.method().clone(), format!("{:.128}", request.uri().path()));
    let line = Arc::new(Line { id, method, path, arrived: Instant::now(), facts: Mutex::default() });
    request.extensions_mut().insert(line.clone());

    let mut response = next.run(request).await;
    line.facts().status = Some(response.status().as_u16());
    response.headers_mut().extend(HeaderValue::from_str(&line.id).ok().map(|id| (REQUEST_ID, id)));
    response
}
