//! Letting requests into the engine, and refusing cheaply those that cannot get in.

use std::cell::RefCell;
use std::iter;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use axum::http::StatusCode;
use serde_json::{Map, Value};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, watch};

use super::Shared;
use super::error::{ApiError, Result};
use super::lanes::Lanes;
use super::log::Line;
use super::memory::{Lease, ParsedSize, Pool, embedded_peak};
use super::transport::body;
use crate::engine::request::json::Fields;
use crate::engine::request::{Common, Format, Prepared, Settings};
use crate::{Engine, GenerationStream, Request};

// What a choice holds for each token of its prompt, for each token that its settings name, and for each byte of its
// schema; and what all choices share for each byte of their stop strings.
const BYTES_PER_PROMPT_TOKEN: usize = 8;
const BYTES_PER_NAMED_TOKEN: usize = 48;
const BYTES_PER_SCHEMA_BYTE: usize = 64;
const BYTES_PER_STOP_BYTE: usize = 4;
/// A prompt's token whose log-probability is reported, and each of its alternatives, up to the answer's text.
const BYTES_PER_SCORED_TOKEN: usize = 512;
const BYTES_PER_ALTERNATIVE: usize = 160;

/// For a request's choices after the first. Output is not charged to the pool, since most ends far short of its limit.
const MAX_LOGPROBS: usize = 2_000_000;

pub(super) struct Admission {
    /// Places in the queue that are kept for requests on their way there. So a request gets all that it needs or none,
    /// before any of its text is tokenised.
    promised: Mutex<usize>,
    calls: AtomicU64,
    pub memory: Arc<Pool>,
    pub lanes: Lanes,
}

impl Admission {
    pub fn new(max_body_bytes: usize) -> Self {
        Self { promised: Mutex::new(0), calls: 0.into(), memory: Pool::new(max_body_bytes), lanes: Lanes::new() }
    }
}

/// One request's promised places.
struct Places {
    shared: Arc<Shared>,
    count: usize,
}

impl Places {
    fn take(&mut self, count: usize) -> Result<()> {
        let mut promised = self.shared.admission.promised.lock().unwrap_or_else(PoisonError::into_inner);
        if *promised + count > self.shared.total(Engine::room) {
            return Err(ApiError::queue_full(self.shared.total(Engine::capacity)));
        }
        *promised += count;
        self.count += count;
        Ok(())
    }

    fn give_back(&mut self, count: usize) {
        let count = count.min(self.count);
        *self.shared.admission.promised.lock().unwrap_or_else(PoisonError::into_inner) -= count;
        self.count -= count;
    }
}

impl Drop for Places {
    fn drop(&mut self) {
        self.give_back(self.count);
    }
}

/// How a request's prompts are continued.
pub(super) struct ChoiceSettings {
    /// Choices for each prompt.
    pub n: usize,
    /// The choices differ only in their seeds.
    pub each: Settings,
    /// The field that is to blame if the schema is refused.
    pub schema_field: Option<&'static str>,
}

impl ChoiceSettings {
    pub fn new(n: usize, each: Settings) -> Self {
        Self { n, each, schema_field: None }
    }

    /// Holds the output to the format that `field` asks for.
    pub fn hold_to(&mut self, format: Format, field: &'static str) {
        (self.each.format, self.schema_field) = (Some(format.into()), Some(field));
    }
}

/// A request's choices, with `n` in a row for each prompt.
pub(super) struct Submitted {
    pub generations: Vec<GenerationStream>,
    /// The replica that runs each.
    pub replicas: Vec<usize>,
    pub n: usize,
}

/// What a request keeps from its admission until it ends.
pub(super) struct Pass {
    /// When its body was complete.
    pub arrived: Instant,
    pub line: Option<Arc<Line>>,
    _memory: Lease,
}

/// A request that has a place, on its way into the engine.
pub(super) struct Admitted<'a> {
    shared: &'a Shared,
    /// Closed when the client leaves.
    client: &'a watch::Sender<()>,
    common: Common,
    held: RefCell<Held>,
}

struct Held {
    places: Places,
    memory: Lease,
    turn: Option<OwnedSemaphorePermit>,
    /// What a choice holds whatever its prompt, once the first prompt has been seen.
    choice_bytes: Option<usize>,
}

/// Reads a request's body, takes a place, and runs `work` on the body's fields where it may block.
pub(super) async fn admit<T: Send + 'static>(
    shared: Arc<Shared>,
    mut request: axum::extract::Request,
    work: impl FnOnce(Fields, &mut Admitted) -> Result<T> + Send + 'static,
) -> Result<(T, Pass)> {
    let line = request.extensions_mut().remove::<Arc<Line>>();
    let mut memory = shared.admission.memory.lease();
    let body = body::read(request, &shared, &mut memory).await?;
    let arrived = Instant::now();
    shared.health()?;
    let mut places = Places { shared: shared.clone(), count: 0 };
    places.take(1)?;
    let turn = Some(shared.admission.lanes.for_body(body.len()).enter().await);
    let (client, _is_waiting) = watch::channel(());
    // If the client leaves, the result is dropped, which cancels what was submitted.
    let working = tokio::task::spawn_blocking(move || {
        let size = ParsedSize::of(&body);
        memory.grow(size.peak, "send fewer JSON values")?;
        let fields = parse(&body)?;
        let embedded = embedded_peak(&fields);
        memory.grow(embedded, "send fewer JSON values in arguments and schemas")?;
        let held = RefCell::new(Held { places, memory, turn, choice_bytes: None });
        let mut admitted = Admitted { shared: &shared, client: &client, common: Common::default(), held };
        let value = work(Fields::new(fields), &mut admitted)?;
        let mut memory = admitted.held.into_inner().memory;
        memory.shrink(body::COST_PER_BYTE * body.len() + embedded + size.peak - size.lasting);
        Ok((value, Pass { arrived, line, _memory: memory }))
    });
    working.await.unwrap_or_else(|_| Err(ApiError::internal("reading the request panicked, which is a bug")))
}

fn parse(body: &[u8]) -> Result<Map<String, Value>> {
    let refuse = |cause| ApiError::new(StatusCode::BAD_REQUEST, format!("the body must be a JSON object: {cause}"));
    serde_json::from_slice(body).map_err(refuse)
}

impl Admitted<'_> {
    pub fn shared(&self) -> &Shared {
        self.shared
    }

    pub fn engine(&self) -> &Engine {
        self.shared.engine()
    }

    /// Charges what a dialect keeps until the request ends. `advice` says what to change if that is too much.
    pub fn keep(&self, bytes: usize, advice: &str) -> Result<()> {
        self.held.borrow_mut().memory.grow(bytes, advice)
    }

    /// Takes a place for every choice. `field` is to blame if there could never be room.
    pub fn reserve(&mut self, choices: usize, field: &str) -> Result<()> {
        let capacity = self.shared.total(Engine::capacity);
        if choices > capacity {
            let message = format!("this asks for {choices} choices, but the server takes {capacity} at once");
            return Err(ApiError::invalid(field, message));
        }
        self.held.get_mut().places.take(choices - 1)
    }

    /// Renders, tokenises and checks a prompt, once for all its choices. `field` is where it came from. All prompts of
    /// a request must have the same `settings`.
    pub fn prepare(&self, mut prompt: Request, settings: &ChoiceSettings, field: &str) -> Result<Prepared> {
        const ADVICE: &str = "ask for fewer choices or prompts at once";
        let (each, held) = (&settings.each, &mut *self.held.borrow_mut());
        self.check_client()?;
        each.check_ids(self.engine().config().vocab_size)?;
        let is_first = held.choice_bytes.is_none();
        if is_first {
            held.memory.grow(each.stop_strings.iter().map(String::len).sum::<usize>() * BYTES_PER_STOP_BYTE, ADVICE)?;
            if each.format.is_some() {
                held.turn = None;
                held.turn = Some(self.wait_for_compiler()?);
            }
        }
        let choice_bytes = *held.choice_bytes.get_or_insert_with(|| {
            let schema = each.format.as_deref().map_or(0, Format::bytes);
            (each.logit_bias.len() + each.stop_tokens.len()) * BYTES_PER_NAMED_TOKEN + schema * BYTES_PER_SCHEMA_BYTE
        });
        held.memory.grow(settings.n * choice_bytes, ADVICE)?;

        prompt.settings = each.clone();
        let prepared = self.engine().prepare_with(prompt, &self.common);
        let prepared = prepared.map_err(|error| ApiError::refused(error, field, settings.schema_field))?;
        // One prompt for each request is what the queue's length allows for.
        held.memory.grow((settings.n - usize::from(is_first)) * prepared.ids.len() * BYTES_PER_PROMPT_TOKEN, ADVICE)?;
        if let Some(count) = each.prompt_logprobs {
            let bytes = BYTES_PER_SCORED_TOKEN + count * BYTES_PER_ALTERNATIVE;
            held.memory.grow(settings.n * prepared.ids.len() * bytes, "ask for fewer log-probabilities at once")?;
        }
        Ok(prepared)
    }

    fn wait_for_compiler(&self) -> Result<OwnedSemaphorePermit> {
        let lanes = &self.shared.admission.lanes;
        let _place = lanes.schema_line.try_acquire().map_err(|_| {
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many schemas wait to be compiled; try again later")
        })?;
        Handle::current().block_on(async {
            tokio::select! {
                turn = lanes.schemas.enter() => Ok(turn),
                () = self.client.closed() => Err(client_left()),
            }
        })
    }

    /// Submits `n` choices for each prompt, in order. If one is refused, those before it are cancelled.
    pub fn submit(&self, prompts: Vec<Prepared>, n: usize) -> Result<Submitted> {
        if prompts.iter().flat_map(|prompt| iter::repeat_n(prompt.most_logprobs(), n)).skip(1).sum::<usize>()
            > MAX_LOGPROBS
        {
            let message = format!(
                "these choices could have over {MAX_LOGPROBS} log-probabilities; lower `max_tokens`, or ask for fewer at once"
            );
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let parent = (prompts.len() * n > 1).then(|| self.shared.admission.calls.fetch_add(1, Ordering::Relaxed));
        let submit = |(index, mut choice): (u64, Prepared)| {
            self.check_client()?;
            // A large odd stride, so that the choices of neighbouring seeds do not repeat each other.
            choice.seed = choice.seed.map(|seed| seed.wrapping_add(index.wrapping_mul(0x9E37_79B9_7F4A_7C15)));
            choice.parent = parent;
            let (replica, generation) = self.shared.server.replicas.submit_prepared(choice)?;
            self.held.borrow_mut().places.give_back(1);
            Ok((replica, generation.into_stream()))
        };
        let choices = prompts.into_iter().flat_map(|prompt| iter::repeat_n(prompt, n));
        let (replicas, generations) = (0..).zip(choices).map(submit).collect::<Result<_>>()?;
        Ok(Submitted { generations, replicas, n })
    }

    fn check_client(&self) -> Result<()> {
        if self.client.is_closed() { Err(client_left()) } else { Ok(()) }
    }
}

fn client_left() -> ApiError {
    ApiError::unavailable("the client has left")
}
