//! Whether a card would use its repeatable kernels for a call. This device's own kernels repeat either way.
//!
//! Generated operators take the flag of the context that makes the process's first call of one, and keep it. The others
//! read the context's flag in CANN 8.5 and the process's in 9.0, so both are demanded.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use acl_sys::Operator;

use super::Result;
use super::thread::{self, Caller};
use crate::ops;

#[derive(Default)]
pub(super) struct Determinism {
    of_process: AtomicBool,
    of_generated: OnceLock<bool>,
    /// A communicator takes it when it is created.
    pub of_collectives: AtomicBool,
}

/// `aclrtSetSysParamOpt`
pub(crate) fn set_for_process(is_on: bool) -> Result {
    thread::selected()?.determinism.of_process.store(is_on, Relaxed);
    Ok(())
}

/// `aclrtCtxSetSysParamOpt`
pub(crate) fn set_for_context(is_on: bool) -> Result {
    let caller = Caller::get()?;
    caller.shared.state().contexts.get_mut(caller.context)?.is_deterministic = is_on;
    Ok(())
}

/// `HcclSetConfig`
pub(crate) fn set_for_collectives(is_on: bool) -> Result {
    thread::selected()?.determinism.of_collectives.store(is_on, Relaxed);
    Ok(())
}

/// For phase one of `operator`.
pub(super) fn is_repeatable(caller: &Caller, operator: Operator) -> bool {
    let flags = &caller.shared.determinism;
    let of_context = || caller.shared.state().contexts.find(caller.context).is_some_and(|own| own.is_deterministic);
    let of_generated = ops::is_generated(operator).then(|| *flags.of_generated.get_or_init(of_context));
    flags.of_process.load(Relaxed) && of_generated.unwrap_or_else(of_context)
}
