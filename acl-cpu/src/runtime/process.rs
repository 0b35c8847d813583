//! What CANN sets up once in a process, and wants ended before the process is.

use std::cell::RefCell;
use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use acl_sys::*;

use super::instance::Shared;
use super::thread::{self, Caller};
use super::{Error, Options, Result};
use crate::ops::Profile;

/// `EX_SOFTWARE` of sysexits.h, which no test harness or panic gives.
const NOT_FINALIZED: i32 = 70;

static PROCESS_WIDE: OnceLock<Result<Arc<Shared>>> = OnceLock::new();

/// The instance of threads that have selected none, which is the one that stands in for an installed CANN.
pub(super) fn instance() -> Result<Arc<Shared>> {
    let visible = |options: Options| match std::env::var("ASCEND_RT_VISIBLE_DEVICES") {
        Ok(list) if !list.is_empty() => options.visible(&list),
        _ => Ok(options),
    };
    let from_env = || {
        let options = Options::from_env().and_then(visible);
        let options = options.map_err(|error| Error::new(ACL_ERROR_INVALID_PARAM, error.to_string()))?;
        if options.strict && options.checks_exit {
            // SAFETY: the function takes nothing, and does not unwind.
            unsafe { libc::atexit(demand_finalize) };
        }
        Ok(Shared::new(options))
    };
    PROCESS_WIDE.get_or_init(from_env).clone()
}

fn process_wide() -> Option<&'static Arc<Shared>> {
    PROCESS_WIDE.get()?.as_ref().ok()
}

extern "C" fn demand_finalize() {
    if process_wide().is_some_and(|shared| shared.initialized.load(Relaxed)) {
        let message = "the CPU device: the process is exiting without aclFinalize, which can crash it on a card. Call \
                       that at the end of main, or in a test harness set ACL_CPU_CHECK_EXIT=0\n";
        let _ = io::stderr().write_all(message.as_bytes());
        // SAFETY: NULL flushes all of C's streams, which `_exit` would not.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(NOT_FINALIZED);
        }
    }
}

/// `aclInit`
pub(crate) fn init() -> Result {
    if thread::selected()?.initialized.swap(true, Relaxed) {
        return Err(Error::new(ACL_ERROR_REPEAT_INITIALIZE, "already initialised"));
    }
    Ok(())
}

/// `aclFinalize`, which ends the operator libraries too.
pub(crate) fn finalize() -> Result {
    initialized()?.initialized.store(false, Relaxed);
    set_operators_loaded(false)
}

/// `aclnnInit` and `aclnnFinalize`
pub(crate) fn set_operators_loaded(is_loaded: bool) -> Result {
    thread::selected()?.has_operators.store(is_loaded, Relaxed);
    Ok(())
}

pub(super) fn initialized() -> Result<Arc<Shared>> {
    let shared = thread::selected()?;
    if !shared.initialized.load(Relaxed) {
        return Err(Error::misuse(ACL_ERROR_UNINITIALIZE, "aclInit has not been called"));
    }
    Ok(shared)
}

/// In strict mode, refuses an operator that a card might not find or might not be able to load again.
pub(super) fn check_kernels(caller: &Caller) -> Result {
    thread_local! {
        /// The devices that this thread has called an operator on, and their resets by then.
        static USED: RefCell<Vec<(usize, u64)>> = const { RefCell::new(Vec::new()) };
    }
    let Caller { shared, device, .. } = caller;
    if !shared.is_strict() {
        return Ok(());
    }
    if !shared.has_operators.load(Relaxed) {
        let message = "aclnnInit has not been called, so CANN 8.5 and 9.0 may know only some of their operators";
        return Err(Error::misuse(ACLNN_ERR_INNER_NULLPTR, message));
    }
    // Any other instance ends with its last device, which is how a test gives back its memory and threads.
    if shared.options.profile != Profile::Cann8_1 || process_wide().is_none_or(|own| own.id != shared.id) {
        return Ok(());
    }
    let resets = shared.state().devices[*device].resets;
    let first_seen = USED.try_with(|used| {
        let mut used = used.borrow_mut();
        let known = used.iter().find(|(known, _)| known == device).map(|&(_, resets)| resets);
        used.extend(known.is_none().then_some((*device, resets)));
        known
    });
    if matches!(first_seen, Ok(Some(then)) if then != resets) {
        let message = "the device was reset after this thread had called operators on it, and before CANN 9.1 the \
                       thread's cached launches cannot load their kernels again; keep the device open";
        return Err(Error::misuse(ACLNN_ERR_RUNTIME_ERROR, message));
    }
    Ok(())
}
