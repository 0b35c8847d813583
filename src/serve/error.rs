//! Why a request failed, in no API's terms. A dialect gives it a shape.

use axum::http::StatusCode;

use crate::engine::request::json::FieldError;
use crate::{Error, checkpoint};

pub(super) type Result<T> = std::result::Result<T, ApiError>;

/// Its message may quote the request, so it goes to the client and never to a log.
#[derive(Debug)]
pub(super) struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The path to the field that is to blame.
    pub field: Option<String>,
    pub reason: Option<Reason>,
}

/// A cause that clients act on, and that APIs therefore have a code for.
#[derive(Debug, Clone, Copy)]
pub(super) enum Reason {
    MissingField,
    Unsupported,
    TooLong,
    QueueFull,
    WrongKey,
    UnknownModel,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), field: None, reason: None }
    }

    pub fn invalid(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message).field(field)
    }

    pub fn unsupported(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self::invalid(field, message).reason(Reason::Unsupported)
    }

    pub fn missing(field: &str) -> Self {
        Self::invalid(field, format!("`{field}` is required")).reason(Reason::MissingField)
    }

    pub fn queue_full(capacity: usize) -> Self {
        let message = format!("the queue is full: the server takes {capacity} requests at once; try again later");
        Self::new(StatusCode::TOO_MANY_REQUESTS, message).reason(Reason::QueueFull)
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
            Error::BadSetting { name, .. } => Self::invalid(name, message),
            Error::PromptTooLong { tokens: None, max_context, .. } => {
                let message = format!("the prompt is over the model's context of {max_context} tokens; shorten it");
                Self::invalid(prompt, message).reason(Reason::TooLong)
            }
            Error::PromptTooLong { .. } | Error::CacheTooSmall { .. } => {
                Self::invalid(prompt, message).reason(Reason::TooLong)
            }
            Error::EmptyPrompt | Error::TokenOutOfRange { .. } => Self::invalid(prompt, message),
            Error::InvalidInput(_) | Error::Unsupported(_) => Self::invalid(schema.unwrap_or(prompt), message),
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

    pub fn field(mut self, field: impl Into<String>) -> Self {
        self.field = Some(field.into());
        self
    }

    pub fn reason(mut self, reason: Reason) -> Self {
        self.reason = Some(reason);
        self
    }
}

/// A failure that is no field's fault.
impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::EngineStopped { .. } | Error::StepFailed { .. } => Self::unavailable(error.to_string()),
            Error::QueueFull { max_batch, max_queue } => Self::queue_full(max_batch.saturating_add(max_queue)),
            // A schema can prove too hard only on the way, and sending it again will not help.
            Error::InvalidInput(message) => Self::new(StatusCode::BAD_REQUEST, message),
            _ => Self::internal(error.to_string()),
        }
    }
}

impl From<FieldError> for ApiError {
    fn from(FieldError { path, message, is_unsupported }: FieldError) -> Self {
        Self { reason: is_unsupported.then_some(Reason::Unsupported), ..Self::invalid(path, message) }
    }
}
