//! The two ways in which an operator fails: on the host in phase one, or on the device when it runs.

use acl_sys::aclnnStatus;

/// A required pointer is NULL.
pub(super) const NULL_POINTER: aclnnStatus = 161001;
/// The operator's entry point rejects a dtype, shape or value.
pub(super) const INVALID: aclnnStatus = 161002;
/// The operator's tiling rejects the call.
pub(super) const TILING: aclnnStatus = 561002;
/// There is no kernel for the call. Also given for what a card accepts and this device does not implement.
pub(super) const NO_KERNEL: aclnnStatus = 561003;

/// A fault in an operator that runs on the cube cores.
pub(super) const AI_CORE: i32 = 507015;
/// A fault in an operator that runs on the vector cores.
pub(super) const VECTOR_CORE: i32 = 507035;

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
