//! From a request to its answer, whole or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::sse::{KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use super::choices::Choices;
use super::dialect::{Answer, Dialect, Query};
use super::error::Result;
use super::{Shared, admission};

/// The server drops this future, or the stream that it returns, when the client disconnects. That cancels the choices.
pub(super) async fn handle<D: Dialect, A: Answer>(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    respond::<A>(shared, request).await.unwrap_or_else(D::refuse)
}

pub(super) async fn handle_query<D: Dialect, Q: Query>(
    State(shared): State<Arc<Shared>>,
    request: Request,
) -> Response {
    let answer =
        admission::admit(shared, request, |fields, admitted| Ok(Json(Q::answer(fields, admitted)?).into_response()));
    answer.await.map_or_else(D::refuse, |(response, _)| response)
}

async fn respond<A: Answer>(shared: Arc<Shared>, request: Request) -> Result<Response> {
    let ((answer, submitted), pass) = admission::admit(shared.clone(), request, A::start).await?;
    let choices = Choices::new(shared, submitted, pass);
    if answer.is_streamed() { Ok(streamed(answer, choices)) } else { whole(answer, choices).await }
}

async fn whole(mut answer: impl Answer, mut choices: Choices) -> Result<Response> {
    while let Some((index, event)) = choices.next().await? {
        answer.push(index, &event);
    }
    Ok(Json(answer.into_whole(choices.usage())).into_response())
}

fn streamed(answer: impl Answer, choices: Choices) -> Response {
    let batches = stream::unfold(Some((answer, choices)), |running| async move {
        let (mut answer, mut choices) = running?;
        Some(match choices.next().await {
            Ok(Some((index, event))) => {
                answer.push(index, &event);
                (answer.continue_stream(index, choices.usage()), Some((answer, choices)))
            }
            Ok(None) => (answer.close_stream(Ok(choices.usage())), None),
            Err(error) => (answer.close_stream(Err(error)), None),
        })
    });
    let events = batches.flat_map(stream::iter).map(Ok::<_, Infallible>);
    // Comments keep proxies from closing a stream that waits in the queue, and the header keeps nginx from holding
    // pieces back.
    ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())).into_response()
}
