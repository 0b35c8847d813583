//! Reading a request's body within the limits on size and time.

use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use tokio::time::timeout;

use crate::serve::Server;
use crate::serve::error::{ApiError, Result};

/// How long the rest of a refused body is read for.
const LINGER: Duration = Duration::from_secs(5);

pub(in crate::serve) async fn read(request: Request, server: &Server) -> Result<Vec<u8>> {
    let limit = server.max_body_bytes;
    let too_large = || {
        let message = format!("the request's body is over the limit of {limit} bytes; shorten it");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    if request.body().size_hint().lower() > limit as u64 {
        discard(request);
        return Err(too_large());
    }
    let reading = async {
        let (mut chunks, mut bytes) = (request.into_body().into_data_stream(), Vec::new());
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk
                .map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, format!("cannot read the body: {cause}")))?;
            if bytes.len() + chunk.len() > limit {
                linger(chunks);
                return Err(too_large());
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    };
    timeout(server.client_timeout, reading).await.unwrap_or_else(|_| {
        let message = format!("the request's body did not arrive within {:?}", server.client_timeout);
        Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message))
    })
}

/// Reads a refused request's body in the background. Closing on a client that is still sending would reset the
/// connection, and it would never see why.
pub(super) fn discard(request: Request) {
    // A client that asks first has sent nothing, and reading would tell it to go ahead.
    if !request.headers().contains_key(header::EXPECT) {
        linger(request.into_body().into_data_stream());
    }
}

fn linger(mut chunks: BodyDataStream) {
    tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}
