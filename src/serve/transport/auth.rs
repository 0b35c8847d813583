//! The API key.

use std::fmt;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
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

pub(in crate::serve) async fn check<D: Dialect>(
    State(shared): State<Arc<Shared>>,
    request: Request,
    next: Next,
) -> Response {
    let given = request.headers().get(header::AUTHORIZATION);
    if shared.server.api_key.as_ref().is_none_or(|key| given.is_some_and(|given| key.accepts(given.as_bytes()))) {
        return next.run(request).await;
    }
    body::discard(request);
    let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
    D::refuse(ApiError::new(StatusCode::UNAUTHORIZED, message).reason(Reason::WrongKey))
}
