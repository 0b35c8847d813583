//! The two ways in which an operator fails: on the host in phase one, or on the device when it runs.

use acl_sys::aclnnStatus;

/// Why phase one failed. The message starts with the operator's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub status: aclnnStatus,
    pub message: String,
}

/// Why a task failed, to be reported at the next synchronisation. The message starts with the operator's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Fault {
    pub status: i32,
    pub message: String,
}

/// A refusal as a contract words it. Its status depends on the operator too.
#[derive(Debug)]
pub(super) enum Objection {
    /// A required pointer is NULL.
    Null(String),
    /// A dtype or descriptor that the operator's entry point rejects.
    Invalid(String),
    /// A shape or value, which some operators check at their entry point and others in tiling.
    Rule(String),
    /// Something that a card may accept.
    NotImplemented(String),
}

impl Objection {
    /// For an entry point that reports a NULL as any other bad argument.
    pub fn null_as_invalid(self) -> Self {
        if let Self::Null(message) = self { Self::Invalid(message) } else { self }
    }
}

pub(super) type Result<T, E = Objection> = std::result::Result<T, E>;

/// Returns an [`Objection`] of the given kind.
macro_rules! refuse {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::ops::error::Objection::$kind(format!($($message)+)))
    };
}

/// Refuses the call unless a rule holds.
macro_rules! require {
    ($rule:expr, $($message:tt)+) => {
        let holds: bool = $rule;
        if !holds {
            $crate::ops::error::refuse!(Rule, $($message)+);
        }
    };
}

/// In a kernel: faults unless the contents of device memory keep a rule.
macro_rules! verify {
    ($rule:expr, $($message:tt)+) => {
        let holds: bool = $rule;
        if !holds {
            return Err(format!($($message)+));
        }
    };
}

pub(super) use {refuse, require, verify};
