//! From a request to its answer, whole or as server-sent events.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;

use super::admit::{self, Entry};
use super::choices::Choices;
use super::error::Result;
use super::fields::Fields;
use super::settings::Delivery;
use super::wire::{Envelope, Usage, random_id};
use super::{Shared, body, models, unix_time};
use crate::{Event, GenerationStream};

/// What a choice has produced and its client has not been sent, in the form of one route.
pub(super) trait Draft: Sized + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    type Choice: Serialize;

    /// Reads the route's fields and submits its choices. It may block.
    fn start(fields: Fields, entry: &mut Entry) -> Result<Started<Self>>;

    fn push(&mut self, event: &Event);

    /// Everything, after the last event.
    fn into_whole(self, index: usize) -> Self::Choice;

    /// What is new since the last call, if anything is.
    fn take_delta(&mut self, index: usize) -> Option<Self::Choice>;
}

/// A draft for each generation, with `n` in a row for each prompt.
pub(super) struct Started<D> {
    pub drafts: Vec<D>,
    pub generations: Vec<GenerationStream>,
    pub n: usize,
    /// To send beside the choices.
    pub prompt_token_ids: Option<Vec<u32>>,
}

/// The server drops this future, or the stream that it returns, when the client disconnects. That cancels the choices.
pub(super) async fn handle<D: Draft>(State(shared): State<Arc<Shared>>, request: Request) -> Result<Response> {
    let body = body::read(request, &shared.server).await?;
    let arrived = Instant::now();
    let start = move |entry: &mut Entry| {
        let mut fields = Fields::parse(&body)?;
        let model = models::resolve(entry.shared(), fields.take("model")?)?;
        Ok((model, Delivery::take(&mut fields)?, D::start(fields, entry)?))
    };
    let ((model, delivery, started), places) = admit::enter(shared.clone(), start).await?;
    let Started { drafts, generations, n, prompt_token_ids } = started;
    let answer = Answer {
        heading: Heading { id: random_id(D::ID_PREFIX), created: unix_time(), model, prompt_token_ids },
        drafts,
        choices: Choices::new(shared, generations, n, places, arrived),
    };
    match delivery {
        Delivery::Whole => answer.whole().await,
        Delivery::Streamed { final_usage, running_usage } => Ok(answer.streamed(final_usage, running_usage)),
    }
}

struct Heading {
    id: String,
    created: u64,
    model: String,
    prompt_token_ids: Option<Vec<u32>>,
}

impl Heading {
    /// Only the first envelope has the prompt's ids.
    fn envelope<C>(&mut self, object: &'static str, choices: Vec<C>, usage: Option<Usage>) -> Envelope<'_, C> {
        let prompt_token_ids = self.prompt_token_ids.take();
        Envelope { id: &self.id, object, created: self.created, model: &self.model, choices, usage, prompt_token_ids }
    }
}

struct Answer<D> {
    heading: Heading,
    drafts: Vec<D>,
    choices: Choices,
}

impl<D: Draft> Answer<D> {
    async fn whole(mut self) -> Result<Response> {
        while let Some((index, event)) = self.choices.next().await? {
            self.drafts[index].push(&event);
        }
        let choices = self.drafts.into_iter().enumerate().map(|(index, draft)| draft.into_whole(index)).collect();
        Ok(Json(self.heading.envelope(D::OBJECT, choices, Some(self.choices.usage()))).into_response())
    }

    fn streamed(mut self, final_usage: bool, running_usage: bool) -> Response {
        let ready = (0..self.drafts.len()).filter_map(|index| self.delta(index, running_usage)).collect();
        let chunks = Chunks { answer: Some(self), ready, final_usage, running_usage };
        let events = stream::unfold(chunks, |mut chunks| async move {
            chunks.next().await.map(|event| (Ok::<_, Infallible>(event), chunks))
        });
        // Comments keep proxies from closing a stream that waits in the queue, and the header keeps nginx from
        // holding pieces back.
        ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())).into_response()
    }

    fn delta(&mut self, index: usize, with_usage: bool) -> Option<sse::Event> {
        let choice = self.drafts[index].take_delta(index)?;
        Some(self.chunk(vec![choice], with_usage))
    }

    fn chunk(&mut self, choices: Vec<D::Choice>, with_usage: bool) -> sse::Event {
        data(&self.heading.envelope(D::CHUNK_OBJECT, choices, with_usage.then(|| self.choices.usage())))
    }
}

struct Chunks<D> {
    /// `None` once it has ended.
    answer: Option<Answer<D>>,
    ready: VecDeque<sse::Event>,
    final_usage: bool,
    running_usage: bool,
}

impl<D: Draft> Chunks<D> {
    async fn next(&mut self) -> Option<sse::Event> {
        while self.ready.is_empty() {
            let answer = self.answer.as_mut()?;
            let last = match answer.choices.next().await {
                Ok(Some((index, event))) => {
                    answer.drafts[index].push(&event);
                    self.ready.extend(answer.delta(index, self.running_usage));
                    continue;
                }
                Ok(None) => self.final_usage.then(|| answer.chunk(Vec::new(), true)),
                Err(error) => Some(data(&error.body())),
            };
            self.ready.extend(last.into_iter().chain([sse::Event::default().data("[DONE]")]));
            self.answer = None;
        }
        self.ready.pop_front()
    }
}

fn data(value: &impl Serialize) -> sse::Event {
    sse::Event::default().data(serde_json::to_string(value).expect("the wire types have only strings as keys"))
}
