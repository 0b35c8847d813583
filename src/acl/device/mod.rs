//! An open device. This folder is the only place that knows there are two providers of the ABI.

mod determinism;
mod open;
mod spec;

use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use acl_sys::{Api, Cann, Operator};

pub use self::spec::DeviceSpec;
use super::error::{Error, Result, log_failure};
use super::inspect::counters::{Counters, Tally};
use super::process::Lease;

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// Not allocated by any process.
    pub free: usize,
    /// All that the system leaves to applications.
    pub total: usize,
}

/// An opaque CANN handle or a device address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Handle(pub(super) *mut c_void);

// SAFETY: CANN's handles and addresses are valid on any thread that has bound their context, as `Device::bind` does.
unsafe impl Send for Handle {}
// SAFETY: as above; the value itself is never changed.
unsafe impl Sync for Handle {}

impl Handle {
    pub(super) const NULL: Self = Self(std::ptr::null_mut());
}

#[derive(Clone)]
enum Provider {
    Cpu(acl_cpu::Instance),
    Cann(Arc<Cann>),
}

impl Provider {
    /// The table, with calls that take no context directed to this provider.
    fn select(&self) -> Api {
        match self {
            Self::Cpu(instance) => {
                instance.select();
                instance.api()
            }
            Self::Cann(cann) => *cann.api(),
        }
    }
}

/// An NPU or the CPU device. Clones share it, and any thread may use it.
///
/// An NPU stays open until [`finalize`](super::finalize), though its memory is freed as tensors are dropped. Only after
/// a fault does dropping the last handle reset it.
///
/// ```
/// # use ascend_llm::acl::*;
/// let device = Device::open("cpu".parse()?)?;
/// assert!(!device.is_card() && device.memory()?.free > 0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    api: Api,
    /// Takes the place of `api` while `skips_calls`.
    noop_api: Api,
    skips_calls: AtomicBool,
    tally: Tally,
    context: Handle,
    shared: Arc<ContextState>,
    index: i32,
    chip: String,
    provider: Provider,
    /// Of an installed CANN.
    lease: Option<Lease>,
}

/// What every handle to one context shares.
#[derive(Default)]
struct ContextState {
    updates: Mutex<()>,
    has_faulted: AtomicBool,
    is_deterministic: AtomicBool,
    has_aiv: AtomicBool,
}

impl Device {
    /// The chip's name, such as `Ascend910B3`. The CPU device gives the chip whose rules it follows.
    pub fn chip(&self) -> &str {
        &self.0.chip
    }

    /// Whether this is Ascend hardware. The CPU device is not, even when installed as CANN and opened as `npu:0`.
    pub fn is_card(&self) -> bool {
        matches!(&self.0.provider, Provider::Cann(cann) if !cann.is_cpu_device())
    }

    /// False for a dry run, whose results mean nothing.
    pub(crate) fn computes(&self) -> bool {
        !matches!(&self.0.provider, Provider::Cpu(instance) if instance.is_dry_run())
    }

    /// Whether weights should be tiled into FRACTAL_NZ for it. The CPU device is faster without.
    pub(crate) fn prefers_nz(&self) -> bool {
        self.is_card() || matches!(&self.0.provider, Provider::Cpu(instance) if instance.prefers_nz())
    }

    /// Whether a launch costs the host as much as a small kernel takes, as on a card. A dry run stands for one.
    pub(crate) fn has_costly_launches(&self) -> bool {
        self.is_card() || !self.computes()
    }

    /// Whether the installed release has `operator`. It may still refuse some modes of it.
    pub fn offers(&self, operator: Operator) -> bool {
        self.0.api.offers(operator)
    }

    /// Free and total memory now. What a stream's pool keeps for reuse counts as used.
    ///
    /// # Errors
    /// If the driver does not answer.
    pub fn memory(&self) -> Result<MemoryInfo> {
        let api = self.bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(api, aclrtGetMemInfo(acl_sys::ACL_HBM_MEM, &mut free, &mut total)) }?;
        Ok(MemoryInfo { free, total })
    }

    /// Makes this device's context the calling thread's, as CANN's functions need, and gives their table. Use the table
    /// with [`Stream::as_raw`](super::Stream::as_raw) and [`Tensor::device_ptr`](super::Tensor::device_ptr): the
    /// built-in CPU device's handles mean nothing to an installed CANN.
    ///
    /// Any call on another device, by this crate or another, changes the thread's context again.
    ///
    /// # Errors
    /// If the driver refuses.
    pub fn bind_to_thread(&self) -> Result<&Api> {
        self.bind()
    }

    /// The calls made so far through this handle and its clones.
    pub fn counters(&self) -> Counters {
        self.0.tally.read()
    }

    pub(super) fn tally(&self) -> &Tally {
        &self.0.tally
    }

    /// Runs `work` with a step's calls returning at once, so that its time is ours alone and its results mean nothing.
    ///
    /// Waits are emptied too. So the handle must be one from [`reopen`](Self::reopen) whose streams are all idle, and
    /// no call may be under way when `work` starts or ends.
    pub(crate) fn with_noop_calls<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.skips_calls.store(true, Ordering::Relaxed);
        let result = work();
        self.0.skips_calls.store(false, Ordering::Relaxed);
        result
    }

    /// Makes this device's context the thread's, and gives the table to call. It is done before every call because
    /// other code on the thread, torch_npu for one, may have switched contexts.
    #[inline]
    pub(super) fn bind(&self) -> Result<&Api> {
        let api = if self.0.skips_calls.load(Ordering::Relaxed) { &self.0.noop_api } else { &self.0.api };
        // SAFETY: the context lives until `Inner` is dropped.
        unsafe { call!(api, aclrtSetCurrentContext(self.0.context.0)) }?;
        Ok(api)
    }

    /// [`bind`](Self::bind) with a second try, for a call that releases or ends something and so has no later chance.
    pub(super) fn bind_for_cleanup(&self) -> Result<&Api> {
        self.bind().or_else(|_| self.bind())
    }

    /// Held during a task update: a context takes one at a time, whichever stream and graph it is for.
    pub(super) fn lock_updates(&self) -> MutexGuard<'_, ()> {
        self.0.shared.updates.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the device reset with its last handle, which alone makes a stopped context work again.
    pub(super) fn note_fault(&self) {
        self.0.shared.has_faulted.store(true, Ordering::Relaxed);
    }

    /// Notes whether the device has a communicator in AIV mode, and says whether it had.
    pub(super) fn swap_has_aiv(&self, has_aiv: bool) -> bool {
        self.0.shared.has_aiv.swap(has_aiv, Ordering::AcqRel)
    }

    /// Its number among the visible devices.
    pub(crate) fn index(&self) -> usize {
        self.0.index as usize
    }

    /// The installation, unless this is the built-in CPU device.
    pub(super) fn cann(&self) -> Option<&Cann> {
        match &self.0.provider {
            Provider::Cann(cann) => Some(cann),
            Provider::Cpu(_) => None,
        }
    }

    /// Whether it was opened as an NPU, be that a card or the CPU device under CANN's names.
    pub(crate) fn is_installed_cann(&self) -> bool {
        self.cann().is_some()
    }

    /// Fails, with the reason, if the installation has no usable HCCL.
    pub(crate) fn require_hccl(&self) -> Result<()> {
        let Provider::Cann(cann) = &self.0.provider else { return Ok(()) };
        cann.hccl_problem().map_or(Ok(()), |problem| Err(Error::Invalid(format!("collectives need HCCL: {problem}"))))
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        self.0.context == other.0.context
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let api = &self.provider.select();
        if let Some(lease) = self.lease.as_ref().filter(|_| self.shared.has_faulted.load(Ordering::Relaxed)) {
            lease.let_close(api, self.index);
        }
        // SAFETY: every stream, event and allocation holds a `Device`, so none is left.
        log_failure(unsafe { call!(api, aclrtResetDevice(self.index)) });
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.provider {
            Provider::Cpu(_) => f.write_str("cpu"),
            Provider::Cann(cann) if cann.is_cpu_device() => {
                write!(
                    f,
                    "npu:{} (no card: the CPU device, installed as CANN in {})",
                    self.0.index,
                    cann.root().display()
                )
            }
            Provider::Cann(cann) => {
                write!(f, "npu:{} ({}, CANN in {})", self.0.index, self.0.chip, cann.root().display())
            }
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
