//! Errors in OpenAI's shape.

use axum::Json;
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::{Error, checkpoint};

pub(super) type Result<T> = std::result::Result<T, ApiError>;

/// Its message may quote the request, so it goes to the client and never to a log.
#[derive(Debug)]
pub(super) struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    pub fn invalid(param: impl Into<String>, message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message).param(param)
    }

    pub fn unsupported(param: impl Into<String>, message: impl Into<String>) -> Self {
        Self::invalid(param, message).code("unsupported_parameter")
    }

    pub fn too_long(param: &str, message: String) -> Self {
        Self::invalid(param, message).code("context_length_exceeded")
    }

    pub fn queue_full(capacity: usize) -> Self {
        let message = format!("the queue is full: the server takes {capacity} requests at once; try again later");
        Self::new(StatusCode::TOO_MANY_REQUESTS, message).code("rate_limit_exceeded")
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// Why the engine refused a request whose prompt, and schema if it has one, came from the fields so named.
    pub fn refused(error: Error, prompt: &str, schema: Option<&str>) -> Self {
        let message = error.to_string();
        match error {
            Error::BadSetting { name, .. } => {
                let param = ["stop", "logit_bias"].into_iter().find(|param| name.contains(param));
                Self::invalid(param.unwrap_or(name), message)
            }
            Error::PromptTooLong { .. } | Error::CacheTooSmall { .. } => Self::too_long(prompt, message),
            Error::EmptyPrompt | Error::TokenOutOfRange { .. } => Self::invalid(prompt, message),
            Error::InvalidInput(_) | Error::Unsupported(_) => Self::invalid(schema.unwrap_or(prompt), message),
            Error::QueueFull { max_batch, max_queue } => Self::queue_full(max_batch.saturating_add(max_queue)),
            // These two name a file of the server's, which is nothing to a client.
            Error::Checkpoint(checkpoint::Error::Render { reason, .. }) => {
                Self::invalid(prompt, format!("the model's chat template cannot render these messages: {reason}"))
            }
            Error::Checkpoint(checkpoint::Error::Encode { reason, .. }) => {
                Self::invalid(prompt, format!("the model's tokenizer cannot encode this text: {reason}"))
            }
            Error::Checkpoint(_) => Self::invalid(prompt, message),
            other => other.into(),
        }
    }

    pub fn param(mut self, param: impl Into<String>) -> Self {
        self.param = Some(param.into());
        self
    }

    pub fn code(mut self, code: &'static str) -> Self {
        self.code = Some(code);
        self
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

/// A failure of a request that was accepted.
impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::EngineStopped { .. } | Error::StepFailed { .. } => Self::unavailable(error.to_string()),
            // A schema can prove too hard only on the way, and sending it again will not help.
            Error::InvalidInput(message) => Self::new(StatusCode::BAD_REQUEST, message),
            _ => Self::internal(error.to_string()),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let extra = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        response.headers_mut().extend(extra.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

pub(super) async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}

pub(super) async fn no_route(uri: Uri) -> ApiError {
    let routes = "/v1/chat/completions, /v1/completions, /v1/models, /health and /metrics";
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no {}; this server has {routes}", uri.path()))
}
