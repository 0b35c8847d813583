//! Reading a request's body within the limits on size, memory and time.

use std::pin::pin;
use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use tokio::time::{sleep, timeout};

use crate::serve::Shared;
use crate::serve::error::{ApiError, Result};
use crate::serve::memory::Lease;

/// How long the rest of a refused body is read for.
const LINGER: Duration = Duration::from_secs(5);
/// An upload that has taken longer than this gives way when memory runs short.
const PATIENCE: Duration = Duration::from_secs(2);

/// A growing buffer leaves its smaller forerunners behind, which the allocator keeps.
pub(in crate::serve) const COST_PER_BYTE: usize = 2;

/// `memory` grows by [`COST_PER_BYTE`] times the body's length.
pub(in crate::serve) async fn read(request: Request, shared: &Shared, memory: &mut Lease) -> Result<Vec<u8>> {
    let server = &shared.server;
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
        let mut crowded_out = pin!(async {
            sleep(PATIENCE).await;
            shared.admission.memory.shortage().await;
        });
        loop {
            let chunk = tokio::select! {
                chunk = chunks.next() => chunk,
                () = &mut crowded_out, if memory.is_pooled() => {
                    linger(chunks);
                    let message = "the request's body arrives too slowly for a server this busy; send it again";
                    return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
                }
            };
            let Some(chunk) = chunk else { return Ok(bytes) };
            let chunk = chunk
                .map_err(|cause| ApiError::new(StatusCode::BAD_REQUEST, format!("cannot read the body: {cause}")))?;
            let room = if bytes.len() + chunk.len() > limit {
                Err(too_large())
            } else {
                memory.grow(COST_PER_BYTE * chunk.len(), "shorten it")
            };
            if let Err(error) = room {
                linger(chunks);
                return Err(error);
            }
            bytes.extend_from_slice(&chunk);
        }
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
