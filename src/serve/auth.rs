//! The API key.

use std::fmt;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use hmac_sha256::Hash;
use subtle::ConstantTimeEq;

use super::error::{ApiError, Result};
use super::{Shared, body};

/// A key's hash. Comparing hashes takes the same time whatever the key's length.
#[derive(Clone)]
pub(super) struct ApiKey([u8; 32]);

impl ApiKey {
    pub fn new(key: &str) -> Self {
        Self(Hash::hash(key.as_bytes()))
    }

    fn accepts(&self, authorization: &[u8]) -> bool {
        let Some((scheme, key)) = authorization.split_at_checked("Bearer ".len()) else { return false };
        let key = key.trim_ascii();
        scheme.eq_ignore_ascii_case(b"Bearer ") && !key.is_empty() && Hash::hash(key).ct_eq(&self.0).into()
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("<hidden>")
    }
}

pub(super) async fn check(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Result<Response> {
    let given = request.headers().get(header::AUTHORIZATION);
    if shared.server.api_key.as_ref().is_none_or(|key| given.is_some_and(|given| key.accepts(given.as_bytes()))) {
        return Ok(next.run(request).await);
    }
    body::discard(request);
    let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key"))
}
