//! The crate's error.

use crate::{acl, checkpoint};

/// The result of anything in this crate that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// Any failure. Its text names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device failed, or refused a call.
    #[error(transparent)]
    Device(#[from] acl::Error),
    /// The model's files are missing, damaged or not supported.
    #[error(transparent)]
    Checkpoint(#[from] checkpoint::Error),
    /// The model is valid, but this device cannot run it.
    #[error("{0}")]
    Unsupported(String),
    /// The caller's input cannot be used.
    #[error("{0}")]
    InvalidInput(String),
}

/// Returns [`Error::InvalidInput`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::Error::InvalidInput(format!($($message)*)));
        }
    };
}
pub(crate) use ensure;
