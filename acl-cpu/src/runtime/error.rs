//! A failed call or task.

use std::any::Any;

use acl_sys::{ACL_ERROR_RT_INTERNAL_ERROR, ACL_ERROR_RT_PARAM_INVALID};

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Clone, Debug)]
pub(crate) struct Error {
    /// CANN's status code.
    pub status: i32,
    pub message: String,
    /// The caller broke a rule, and strict mode has yet to list it.
    pub is_misuse: bool,
}

impl Error {
    /// A failure that a correct program can meet, such as a refused mode or full memory.
    #[cold]
    pub fn new(status: i32, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), is_misuse: false }
    }

    /// A bug in the caller.
    #[cold]
    pub fn misuse(status: i32, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), is_misuse: true }
    }

    /// A bug in the caller for which CANN has no status of its own.
    #[cold]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::misuse(ACL_ERROR_RT_PARAM_INVALID, message)
    }

    #[cold]
    pub fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Self::new(ACL_ERROR_RT_INTERNAL_ERROR, format!("a bug in the CPU device: {}", text.unwrap_or("it panicked")))
    }

    /// Names the call, task or argument that failed.
    #[cold]
    pub fn within(mut self, name: &str) -> Self {
        self.message = format!("{name}: {}", self.message);
        self
    }

    pub fn with_status(self, status: i32) -> Self {
        Self { status, ..self }
    }
}
