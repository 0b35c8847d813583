//! What CANN keeps for a whole process: its start, the devices that stay open, and its end.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use acl_sys::{Api, Cann};

use super::error::{Result, log_failure, require};

static PROCESS: Mutex<Process> = Mutex::new(Process::NEW);

struct Process {
    /// A process can hold only one CANN, so the first that loads is kept.
    cann: Option<Arc<Cann>>,
    is_started: bool,
    /// Whether our `aclInit` was the first, which makes CANN ours to end.
    is_ours: bool,
    is_finalized: bool,
    leases: usize,
    /// The devices on which we hold one reference more than there are handles.
    kept: Vec<i32>,
}

impl Process {
    const NEW: Self =
        Self { cann: None, is_started: false, is_ours: false, is_finalized: false, leases: 0, kept: Vec::new() };
}

fn process() -> MutexGuard<'static, Process> {
    PROCESS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn installed_cann() -> Result<Arc<Cann>> {
    let mut process = process();
    if let Some(cann) = &process.cann {
        return Ok(cann.clone());
    }
    let cann = Cann::load(option_env!("ASCEND_LLM_BUILD_CANN").map(Path::new))?;
    Ok(process.cann.insert(Arc::new(cann)).clone())
}

/// Starts a provider, and sets `is_ours` unless someone had done so before.
pub(super) fn initialize(api: &Api, is_ours: &mut bool) -> Result<()> {
    // SAFETY: a null path asks for the default configuration.
    match unsafe { call!(api, aclInit(std::ptr::null())) } {
        Ok(()) => *is_ours = true,
        Err(error) if error.status() == Some(acl_sys::ACL_ERROR_REPEAT_INITIALIZE) => {}
        Err(error) => return Err(error),
    }
    // The `aclInit` of libacl_rt.so loads no operator package, and before CANN 9.1 the first operator may load only part.
    // SAFETY: likewise.
    unsafe { call!(api, aclnnInit(std::ptr::null())) }
}

/// A device handle's claim on the installed CANN, which cannot be finalised under it.
pub(super) struct Lease(());

impl Lease {
    pub(super) fn take(api: &Api) -> Result<Self> {
        let mut process = process();
        require!(!process.is_finalized, "CANN has been finalised, so this process can open no NPU any more");
        if !process.is_started {
            initialize(api, &mut process.is_ours)?;
            process.is_started = true;
        }
        process.leases += 1;
        Ok(Self(()))
    }

    /// Keeps a device open past its last handle. A reset is slow, and before CANN 9.1 it leaves a thread's cached
    /// launches with a dangling kernel name.
    pub(super) fn keep_open(&self, api: &Api, index: i32) -> Result<()> {
        let mut process = process();
        if !process.kept.contains(&index) {
            // SAFETY: balanced by `let_close` or `finalize`.
            unsafe { call!(api, aclrtSetDevice(index)) }?;
            process.kept.push(index);
        }
        Ok(())
    }

    /// Lets the device's last handle reset it after all.
    pub(super) fn let_close(&self, api: &Api, index: i32) {
        if process().kept.extract_if(.., |kept| *kept == index).count() > 0 {
            // SAFETY: this is the reference of `keep_open`, and the caller's handle still holds another.
            log_failure(unsafe { call!(api, aclrtResetDevice(index)) });
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        process().leases -= 1;
    }
}

/// Closes the NPUs that this crate has opened and ends CANN, as Huawei asks before a process exits. That also brings
/// the cards' error logs to the host, for which it can wait two seconds.
///
/// Call it at the end of `main`, and never from a library: CANN ends for the whole process, and no NPU can be opened
/// afterwards. If other code, such as torch_npu, started CANN first, ending it is left to that code. With no NPU ever
/// opened it does nothing.
///
/// ```
/// # use ascend_llm::acl::{self, Device, DeviceSpec};
/// let device = Device::open(DeviceSpec::Auto)?;
/// drop(device);
/// acl::finalize()?;
/// # Ok::<(), acl::Error>(())
/// ```
///
/// # Errors
/// If an NPU is still in use, by an engine, a tensor or work that was given up. Nothing has then changed. If that use
/// cannot be ended, leave by `libc::_exit`: a normal exit runs CANN's destructors under the threads inside it.
pub fn finalize() -> Result<()> {
    let mut process = process();
    let Some(cann) = process.cann.clone().filter(|_| !process.is_finalized) else { return Ok(()) };
    require!(
        process.leases == 0,
        "CANN cannot be finalised while an NPU is in use; drop every engine and device first"
    );
    let api = cann.api();
    process.is_finalized = process.is_started || process.is_ours;
    let mut outcome = Ok(());
    // SAFETY: no handle is left, and none can be made.
    unsafe {
        for index in std::mem::take(&mut process.kept) {
            outcome = outcome.and(call!(api, aclrtResetDevice(index)));
        }
        if process.is_ours && process.is_started {
            outcome = outcome.and(call!(api, aclnnFinalize()));
        }
        if process.is_ours {
            outcome = outcome.and(call!(api, aclFinalize()));
        }
    }
    outcome
}
