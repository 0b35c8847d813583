//! The API key.

use std::fmt;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use hmac_sha256::Hash;
use subtle::ConstantTimeEq;

use super::body;
use crate::serve::Shared;
use crate::serve::dialect::Dialect;
use crate::serve::error::{ApiError, Reason};

/// A key's hash. Comparing hashes takes the same time whatever the key's length.
#[derive(Clone)]
pub(in crate::serve) struct ApiKey([u8; 32]);

impl ApiKey {
    pub fn new(key: &str) -> Self {
        Self(Hash::hash(key.as_bytes()))
    }

    fn accepts(&self, headers: &HeaderMap) -> bool {
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
            let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"Bearer ").then_some(key)
        });
        // Anthropic's clients send either, or both.
        let keys = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        keys.map(<[u8]>::trim_ascii).any(|key| !key.is_empty() && Hash::hash(key).ct_eq(&self.0).into())
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("<hidden>")
    }
}

pub(in crate::serve) async fn check<D: Dialect>(
    State(shared): State<Arc<Shared>>,
    request: Request,
    next: Next,
) -> Response {
    if shared.server.api_key.as_ref().is_none_or(|key| key.accepts(request.headers())) {
        return next.run(request).await;
    }
    body::discard(request);
    let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
    D::refuse(ApiError::new(StatusCode::UNAUTHORIZED, message).reason(Reason::WrongKey))
}
