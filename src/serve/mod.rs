//! An HTTP server with OpenAI's and Anthropic's APIs, over an [`Engine`].
//!
//! It serves `/v1/chat/completions`, `/v1/completions`, `/v1/responses`, `/v1/messages`, `/v1/models`, `/tokenize`,
//! `/detokenize`, `/health` and `/metrics`. [`Server::run`] serves them alone, and
//! [`Server::router`] gives them to a service of one's own.
//!
//! ```no_run
//! use ascend_llm::Engine;
//! use ascend_llm::serve::Server;
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let engine = Engine::builder("Qwen/Qwen3-30B-A3B").build()?;
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:8000").await?;
//! let shutdown = async { drop(tokio::signal::ctrl_c().await) };
//! Server::new(engine).model_name("qwen3").run(listener, shutdown).await;
//! # Ok(())
//! # }
//! ```

// The `transport` reads a request's body. Once past `admission`, on a blocking thread, a `dialect` such as `openai`
// takes its fields apart and submits its `choices`. Their events go into the dialect's answer, which `respond` empties
// after every event or once at the end.
mod admission;
mod anthropic;
mod blocks;
mod chat;
mod choices;
mod conversation;
mod dialect;
mod error;
mod lanes;
mod log;
mod memory;
mod metrics;
mod openai;
mod respond;
mod responses;
mod tokenize;
mod tools;
mod transport;
mod unread;

use std::sync::{Arc, Once};
use std::time::{Duration, SystemTime};

use axum::extract::State;
use axum::handler::Handler;
use axum::http::{Method, StatusCode, Uri};
use axum::response::Response;
use axum::routing::get;
use axum::{Router, middleware};
use tokio::net::TcpListener;
use tokio::sync::watch;

use self::admission::Admission;
use self::anthropic::Anthropic;
use self::dialect::Dialect;
use self::error::{ApiError, Reason};
use self::metrics::Metrics;
use self::openai::OpenAi;
use self::transport::auth::{self, ApiKey};
use crate::model::BLOCK_SIZE;
use crate::{Engine, Replicas};

/// The default body limit is this, for tools and schemas, and [`BODY_BYTES_PER_TOKEN`] for the context.
const BASE_BODY_BYTES: usize = 4 << 20;
/// A token is about four characters, and JSON may escape each into six bytes.
const BODY_BYTES_PER_TOKEN: usize = 32;

const DEFAULT_MODEL_NAME: &str = "default";

/// Spells the errors of routes that belong to no dialect.
type DefaultDialect = OpenAi;

/// The settings of a server. How many requests it takes at once is the engine's [`capacity`](Engine::capacity).
#[derive(Debug, Clone)]
#[must_use]
pub struct Server {
    replicas: Replicas,
    /// The name, then its aliases.
    model_names: Vec<String>,
    api_key: Option<ApiKey>,
    max_body_bytes: usize,
    client_timeout: Duration,
    drain_timeout: Duration,
}

impl Server {
    /// A server for an [`Engine`] or [`Replicas`], without a key, which answers to any model name.
    pub fn new(engine: impl Into<Replicas>) -> Self {
        let replicas = engine.into();
        Self {
            max_body_bytes: BASE_BODY_BYTES + BODY_BYTES_PER_TOKEN * replicas.smallest().config().max_context,
            replicas,
            model_names: Vec::new(),
            api_key: None,
            client_timeout: Duration::from_secs(60),
            drain_timeout: Duration::from_secs(25),
        }
    }

    /// The name that `/v1/models` lists, in place of `default`. A request for any other gets a 404.
    pub fn model_name(self, name: impl Into<String>) -> Self {
        self.model_names([name])
    }

    /// Like [`model_name`](Self::model_name), with several names for the one model. The metrics have the first.
    pub fn model_names(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.model_names = names.into_iter().map(Into::into).collect();
        self
    }

    /// Requires `Authorization: Bearer KEY` or `x-api-key: KEY`, except at `/health` and `/metrics`.
    /// Only the key's hash is kept. An empty key lets nobody in.
    pub fn api_key(mut self, key: impl AsRef<str>) -> Self {
        self.api_key = Some(ApiKey::new(key.as_ref()));
        self
    }

    /// A larger body gets a 413. The default is 4 MiB and 32 bytes for each token of the context. The memory that
    /// open requests may take together is 128 MiB and 16 times this.
    pub fn max_body_bytes(mut self, bytes: usize) -> Self {
        self.max_body_bytes = bytes;
        self
    }

    /// How long a client has to send a request's body, 60 s by default. Under [`run`](Self::run) it has as long to
    /// send a request's head, and to go on reading an answer.
    pub fn client_timeout(mut self, timeout: Duration) -> Self {
        // hyper adds it to an `Instant`, which `Duration::MAX` would overflow.
        self.client_timeout = timeout.min(Duration::from_secs(u32::MAX.into()));
        self
    }

    /// How long [`run`](Self::run) lets open requests go on after the shutdown, 25 s by default.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.drain_timeout = timeout;
        self
    }

    /// The routes, to nest or merge into an axum 0.8 service. It sets no fallback. Connections, their timeouts and
    /// shutting down are left to that service.
    pub fn router<S: Clone + Send + Sync + 'static>(self) -> Router<S> {
        routes(Shared::new(self))
    }

    /// Serves HTTP/1.1 until `shutdown` completes. Then it closes the listener, and returns once the open requests
    /// have ended. Those that outlast the [`drain_timeout`](Self::drain_timeout) end with an error.
    pub async fn run(self, listener: TcpListener, shutdown: impl Future<Output = ()>) {
        let shared = Shared::new(self);
        transport::run(
            &shared,
            routes(shared.clone()).fallback(no_route.layer(middleware::from_fn(log::record))),
            listener,
            shutdown,
        )
        .await;
    }
}

/// What the handlers share.
struct Shared {
    server: Server,
    admission: Admission,
    metrics: Metrics,
    started: u64,
    /// Set when the drain runs out of time.
    is_overdue: watch::Sender<bool>,
    /// By replica.
    failures_logged: Vec<Once>,
}

impl Shared {
    fn new(server: Server) -> Arc<Self> {
        let name = server.model_names.first().map_or(DEFAULT_MODEL_NAME, String::as_str);
        let shared = Self {
            admission: Admission::new(server.max_body_bytes),
            metrics: Metrics::new(&server.replicas, name),
            failures_logged: server.replicas.engines().iter().map(|_| Once::new()).collect(),
            server,
            started: unix_time(),
            is_overdue: watch::Sender::new(false),
        };
        let (held, context) = (shared.max_model_len(), shared.engine().config().max_context);
        if held < context {
            tracing::warn!(
                "the KV cache holds {held} tokens, less than the context of {context}, so no request can be longer; \
                 give the cache more memory, or set --max-model-len {held}"
            );
        }
        Arc::new(shared)
    }

    /// The engine that reads and checks requests for all replicas.
    fn engine(&self) -> &Engine {
        self.server.replicas.smallest()
    }

    /// A figure summed over the replicas that work.
    fn total(&self, figure: fn(&Engine) -> usize) -> usize {
        let working = self.server.replicas.engines().iter().filter(|engine| engine.health().is_ok());
        working.map(figure).fold(0, usize::saturating_add)
    }

    /// The longest request that both the context and the cache hold.
    fn max_model_len(&self) -> usize {
        self.engine().config().max_context.min(self.engine().kv_blocks() * BLOCK_SIZE)
    }

    /// The names to list.
    fn model_names(&self) -> impl Iterator<Item = &str> {
        let names = &self.server.model_names;
        names.iter().map(String::as_str).chain(names.is_empty().then_some(DEFAULT_MODEL_NAME))
    }

    /// The name to answer under, for a request that `asked` for this one.
    fn model_name(&self, asked: Option<String>) -> error::Result<String> {
        match (self.server.model_names.first(), asked.filter(|name| !name.is_empty())) {
            (Some(served), Some(asked)) if !self.server.model_names.contains(&asked) => {
                let message = format!("the model {asked:?} does not exist; this server has {served:?}");
                Err(ApiError::new(StatusCode::NOT_FOUND, message).field("model").reason(Reason::UnknownModel))
            }
            (served, asked) => Ok(asked.or_else(|| served.cloned()).unwrap_or_else(|| DEFAULT_MODEL_NAME.into())),
        }
    }

    /// Logs each replica's failure the first time that it is seen.
    fn health(&self) -> crate::Result<()> {
        let engines = self.server.replicas.engines();
        for (index, (engine, logged)) in engines.iter().zip(&self.failures_logged).enumerate() {
            if let Err(error) = engine.health() {
                let replica = (engines.len() > 1).then_some(index);
                logged.call_once(|| tracing::error!(replica, "{error}"));
            }
        }
        self.server.replicas.health()
    }
}

fn routes<S: Clone + Send + Sync + 'static>(shared: Arc<Shared>) -> Router<S> {
    openai::routes()
        .merge(responses::routes())
        .route_layer(middleware::from_fn_with_state(shared.clone(), auth::check::<OpenAi>))
        .merge(
            anthropic::routes().route_layer(middleware::from_fn_with_state(shared.clone(), auth::check::<Anthropic>)),
        )
        .route_layer(middleware::map_response_with_state(shared.clone(), metrics::count_response))
        .route_layer(middleware::from_fn(log::record))
        .route("/health", get(health))
        .route("/metrics", get(render_metrics))
        .method_not_allowed_fallback(wrong_method)
        .with_state(shared)
}

async fn health(State(shared): State<Arc<Shared>>) -> Response {
    // This route needs no key, so it keeps the cause to itself.
    match shared.health() {
        Ok(()) if shared.admission.lanes.are_stuck() => {
            DefaultDialect::refuse(ApiError::unavailable("the threads that read requests have been stuck for a minute"))
        }
        Ok(()) => Response::default(),
        Err(_) => DefaultDialect::refuse(ApiError::unavailable("the engine has stopped; the server's log says why")),
    }
}

async fn render_metrics(State(shared): State<Arc<Shared>>) -> Response {
    shared.metrics.render().unwrap_or_else(DefaultDialect::refuse)
}

async fn wrong_method(method: Method, uri: Uri) -> Response {
    let message = format!("{} does not take {method}", uri.path());
    DefaultDialect::refuse(ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message))
}

async fn no_route(uri: Uri) -> Response {
    let routes = "/v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, /v1/messages/count_tokens, \
                  /v1/models, /tokenize, /detokenize, /health and /metrics";
    let message = format!("there is no {}; this server has {routes}", uri.path());
    DefaultDialect::refuse(ApiError::new(StatusCode::NOT_FOUND, message))
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
