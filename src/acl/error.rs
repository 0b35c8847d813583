//! What can go wrong between the caller and CANN.

use std::ffi::CStr;

use acl_sys::{Api, Operator};

/// The result of a call to a device.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure of a device, or a misuse of one that was caught on the host.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// CANN is not installed, or not usable.
    #[error(transparent)]
    Load(#[from] acl_sys::LoadError),
    /// The installed release does not have this function.
    #[error("this CANN release has no {function}; install a newer toolkit and its kernels package")]
    #[non_exhaustive]
    Missing {
        /// Its C name.
        function: &'static str,
    },
    /// A runtime function failed. A wait also reports here the fault of a kernel queued earlier.
    #[error("{function} failed with status {status}{}", explain(*status, message))]
    #[non_exhaustive]
    Runtime {
        /// Its C name.
        function: &'static str,
        /// CANN's status code.
        status: i32,
        /// CANN's own message, which may be empty.
        message: String,
    },
    /// An operator refused its arguments or could not be queued.
    #[error("{operator}({arguments}) failed with status {status}{}", explain(*status, message))]
    #[non_exhaustive]
    Operator {
        /// Which one.
        operator: Operator,
        /// The arguments by name, tensors with dtype and shape.
        arguments: String,
        /// CANN's status code.
        status: i32,
        /// CANN's own message, which may be empty.
        message: String,
    },
    /// The same for an operator that was [called by name](super::ops::call) and that this crate does not declare.
    #[error("{name}({arguments}) failed with status {status}{}", explain(*status, message))]
    #[non_exhaustive]
    NamedOperator {
        /// Its C name.
        name: String,
        /// The arguments by position, tensors with dtype and shape.
        arguments: String,
        /// CANN's status code.
        status: i32,
        /// CANN's own message, which may be empty.
        message: String,
    },
    /// An operator that was [called by name](super::ops::call) was not found.
    #[error("there is no operator {name:?}: {reason}")]
    #[non_exhaustive]
    NoSuchOperator {
        /// The name that was given.
        name: String,
        /// Where it was looked for, and what to do.
        reason: String,
    },
    /// The device has too little memory left.
    #[error("out of device memory: {requested} bytes were asked for, and {free} of {total} are free")]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the allocation, in bytes.
        requested: usize,
        /// Bytes free on the device.
        free: usize,
        /// Bytes in all.
        total: usize,
    },
    /// A wait was given up because the stream's [`AbortSignal`](super::AbortSignal) was raised.
    #[error("the wait for the device was aborted")]
    Aborted,
    /// An argument was refused before it reached the device.
    #[error("{0}")]
    Invalid(String),
    /// A [`Case`](super::Case) needs an operator or dtype that this version of the crate does not have.
    #[error("{0}")]
    Unsupported(String),
    /// An operator's result is not what a [`Case`](super::Case) expects.
    #[error("{0}")]
    Mismatch(String),
}

impl Error {
    /// CANN's status code, if CANN reported this error.
    pub fn status(&self) -> Option<i32> {
        match self {
            Self::Runtime { status, .. } | Self::Operator { status, .. } | Self::NamedOperator { status, .. } => {
                Some(*status)
            }
            _ => None,
        }
    }

    /// Whether a call was turned down for its arguments or for want of memory, which leaves the device as it was.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self, Self::OutOfMemory { .. } | Self::Operator { .. })
            || matches!(self.status(), Some(acl_sys::ACL_ERROR_RT_MEMORY_ALLOCATION | acl_sys::ACLNN_ERR_INNER_NULLPTR))
    }

    /// Whether the gap is ours, in this crate or the CPU device, so that it says nothing about a card.
    pub(crate) fn is_not_implemented(&self) -> bool {
        match self {
            Self::Operator { message, .. } => message.contains("is not implemented by the CPU device"),
            _ => matches!(self, Self::Unsupported(_)),
        }
    }
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::acl::Error::Invalid(format!($($message)*)));
        }
    };
}
pub(super) use require;

fn explain(status: i32, message: &str) -> String {
    let meaning = match status {
        acl_sys::ACLNN_ERR_PARAM_NULLPTR => " (a required argument is missing)",
        acl_sys::ACLNN_ERR_PARAM_INVALID => " (bad dtype, shape or value)",
        acl_sys::ACLNN_ERR_INNER_TILING_ERROR => " (refused by the operator's tiling)",
        acl_sys::ACLNN_ERR_INNER_FIND_KERNEL_ERROR => " (no kernel for this chip or dtype)",
        acl_sys::ACLNN_ERR_INNER_OPP_PATH_NOT_FOUND => " (ASCEND_OPP_PATH is not set: source CANN's set_env.sh)",
        acl_sys::ACLNN_ERR_INNER_OPP_KERNEL_PKG_NOT_FOUND => " (install CANN's kernels package for this chip)",
        acl_sys::ACL_ERROR_RT_AICORE_EXCEPTION
        | acl_sys::ACL_ERROR_RT_VECTOR_CORE_EXCEPTION
        | acl_sys::ACL_ERROR_RT_AICPU_EXCEPTION => " (a kernel queued earlier faulted)",
        _ => "",
    };
    if message.is_empty() { meaning.into() } else { format!("{meaning}: {message}") }
}

/// CANN's text for the call that just failed on this thread. Any further call discards it.
pub(super) fn recent_message(api: &Api) -> String {
    // SAFETY: the function takes no arguments and needs no context.
    let text = api.aclGetRecentErrMsg.map_or(std::ptr::null(), |recent| unsafe { recent() });
    if text.is_null() {
        return String::new();
    }
    // SAFETY: CANN returns a C string that lives until this thread's next call.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().to_owned()
}

#[inline]
pub(super) fn check(api: &Api, function: &'static str, status: i32) -> Result<()> {
    if status == acl_sys::ACL_SUCCESS {
        return Ok(());
    }
    Err(Error::Runtime { function, status, message: recent_message(api) })
}

/// For `Drop`, which has nobody to return an error to.
pub(super) fn log_failure(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("while releasing a device resource: {error}");
    }
}
