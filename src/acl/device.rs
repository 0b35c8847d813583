//! Choosing and opening a device: the only place that knows there are two providers of the ABI.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use acl_sys::{Api, Cann, LoadError, Operator};

use super::error::{Error, Result, log_failure, require};
use super::inspect::counters::{Counters, Tally};
use super::inspect::noop::with_noops;
use super::process::{self, Lease, installed_cann};

/// Which device to open. Parses from `auto`, `cpu`, `npu` and `npu:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceSpec {
    /// The first NPU if CANN is installed, else the CPU. With CANN, an NPU that does not open is an error.
    #[default]
    Auto,
    /// The CPU device.
    Cpu,
    /// The NPU with this number, counted among those that `ASCEND_RT_VISIBLE_DEVICES` leaves visible.
    Npu(u32),
}

impl FromStr for DeviceSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "npu" => Some(Self::Npu(0)),
            other => other.strip_prefix("npu:").and_then(|index| index.parse().ok()).map(Self::Npu),
        }
        .ok_or_else(|| Error::Invalid(format!("{text:?} is not a device; use cpu, npu:0, npu:1 and so on, or auto")))
    }
}

impl DeviceSpec {
    /// Parses one device, or several NPUs as `npu:4,5,6,7`, for [`Device::open_group`].
    ///
    /// # Errors
    /// If an entry names no device, or a list holds anything but NPUs.
    pub fn parse_list(text: &str) -> Result<Vec<Self>> {
        let Some((first, rest)) = text.split_once(',') else { return Ok(vec![text.parse()?]) };
        let first = first.parse().ok().filter(|_| first.contains(':'));
        let rest = rest.split(',').map(|item| item.trim().trim_start_matches("npu:").parse().ok().map(Self::Npu));
        let specs: Option<Vec<_>> = [first].into_iter().chain(rest).collect();
        specs.ok_or_else(|| Error::Invalid(format!("{text:?} is not a list of devices; write it as npu:4,5,6,7")))
    }
}

impl fmt::Display for DeviceSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Npu(index) => write!(f, "npu:{index}"),
        }
    }
}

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
}

/// Whether determinism was asked of the installed CANN before its first operator, which settles that for most of them.
static IS_DETERMINISTIC: OnceLock<bool> = OnceLock::new();

impl Device {
    /// Opens a device. The CPU device takes its settings from the `ACL_CPU_*` environment variables.
    ///
    /// # Errors
    /// If an NPU is asked for and CANN cannot be loaded or has no such device, if its chip is not of Atlas A2 or A3, or if
    /// a variable has a bad value.
    pub fn open(spec: DeviceSpec) -> Result<Self> {
        Self::open_with(spec, None)
    }

    /// Like [`open`](Self::open), with the number of threads that the CPU device computes on. An NPU ignores it.
    ///
    /// # Errors
    /// As [`open`](Self::open), and if `threads` is not from 1 to 1024.
    pub fn open_with(spec: DeviceSpec, threads: Option<usize>) -> Result<Self> {
        Ok(Self::open_group(&[spec], 1, threads)?.remove(0))
    }

    /// Opens a device for each of `count` ranks in this process.
    ///
    /// `specs` lists that many NPUs, or is one entry: `npu:N` for the NPUs from `N` on, `cpu` for CPU devices that share
    /// the host's memory and `threads`, or `auto` for the NPUs from 0 on if CANN is installed, else the CPU.
    ///
    /// # Errors
    /// As [`open_with`](Self::open_with), and if `specs` does not give `count` different devices.
    pub fn open_group(specs: &[DeviceSpec], count: usize, threads: Option<usize>) -> Result<Vec<Self>> {
        require!(threads.is_none_or(|n| (1..=1024).contains(&n)), "the number of threads must be from 1 to 1024");
        require!((1..=1024).contains(&count), "the number of devices must be from 1 to 1024");
        let npu = |index| Self::start(Provider::Cann(installed_cann()?), index);
        match *specs {
            [DeviceSpec::Npu(first)] => (0..count as u32).map(|rank| npu(first.saturating_add(rank))).collect(),
            [DeviceSpec::Cpu] => {
                let mut options = acl_cpu::Options::from_env().map_err(|error| Error::Invalid(error.to_string()))?;
                if let Some(threads) = threads {
                    options = options.threads(threads);
                }
                let instance = acl_cpu::Instance::new(options.devices(count));
                (0..count).map(|index| Self::on_cpu_index(&instance, index)).collect()
            }
            [DeviceSpec::Auto] => match npu(0) {
                // Too few NPUs is an error: nobody who has one wants the CPU instead.
                Ok(first) => [Ok(first)].into_iter().chain((1..count as u32).map(npu)).collect(),
                Err(Error::Load(LoadError::NotFound { .. })) => Self::open_group(&[DeviceSpec::Cpu], count, threads),
                // A run that was meant for the card must not pass on the CPU.
                Err(error) => Err(Error::Invalid(format!(
                    "CANN is installed, but no NPU opens: {error}. To use the CPU, pass --device cpu or DeviceSpec::Cpu"
                ))),
            },
            _ => {
                let listed = specs.len();
                require!(listed == count, "{listed} devices are listed for {count} rank(s); give one for each rank");
                let mut indices = Vec::new();
                for spec in specs {
                    let DeviceSpec::Npu(index) = *spec else {
                        return Err(Error::Invalid(format!("a list of devices can hold only NPUs, not {spec}")));
                    };
                    require!(!indices.contains(&index), "{spec} is listed twice; each rank needs its own device");
                    indices.push(index);
                }
                indices.into_iter().map(npu).collect()
            }
        }
    }

    /// Opens the first device of a CPU provider that the caller has set up, for instance in strict mode.
    ///
    /// # Errors
    /// If the instance has no device.
    pub fn on_cpu(instance: &acl_cpu::Instance) -> Result<Self> {
        Self::on_cpu_index(instance, 0)
    }

    /// Like [`on_cpu`](Self::on_cpu), for any of the provider's devices.
    ///
    /// # Errors
    /// If the instance has no such device.
    pub fn on_cpu_index(instance: &acl_cpu::Instance, index: usize) -> Result<Self> {
        let count = instance.memory_use().len();
        require!(index < count, "there is no CPU device {index}: the instance has {count}");
        Self::start(Provider::Cpu(instance.clone()), index as u32)
    }

    /// A device that grants any allocation without backing it, and computes nothing.
    pub(crate) fn without_memory() -> Result<Self> {
        Self::on_cpu(&acl_cpu::Instance::new(acl_cpu::Options::default().dry_run(true).memory(1 << 46)))
    }

    /// Another handle to the same device, with counters of its own.
    pub(crate) fn reopen(&self) -> Result<Self> {
        Self::start(self.0.provider.clone(), self.0.index as u32)
    }

    /// The CPU device behind a table that `spoil` has changed.
    #[cfg(test)]
    pub(super) fn spoiled(instance: &acl_cpu::Instance, index: usize, spoil: impl FnOnce(&mut Api)) -> Self {
        let mut device = Self::on_cpu_index(instance, index).unwrap();
        spoil(&mut Arc::get_mut(&mut device.0).unwrap().api);
        device
    }

    fn start(provider: Provider, index: u32) -> Result<Self> {
        Self::start_through(&provider.select(), provider, index)
    }

    fn start_through(api: &Api, provider: Provider, index: u32) -> Result<Self> {
        let lease = match provider {
            Provider::Cann(_) => Some(Lease::take(api)?),
            // An instance has no end but that of its last device.
            Provider::Cpu(_) => process::initialize(api, &mut false).map(|()| None)?,
        };
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(api, aclrtGetDeviceCount(&mut count)) }?;
        require!(
            index < count,
            "there is no npu:{index}: CANN sees {count} device(s); check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES"
        );
        let index = index as i32;
        // SAFETY: balanced by the reset in `Inner::drop`.
        unsafe { call!(api, aclrtSetDevice(index)) }?;
        let mut inner = Inner {
            api: *api,
            noop_api: with_noops(*api),
            skips_calls: false.into(),
            tally: Tally::default(),
            context: Handle::NULL,
            shared: Arc::default(),
            index,
            chip: String::new(),
            provider,
            lease,
        };
        // SAFETY: the pointer is to a field of a local.
        unsafe { call!(api, aclrtGetCurrentContext(&mut inner.context.0)) }?;
        inner.shared = state_of(inner.context);
        // SAFETY: the function takes no arguments.
        let chip = api.aclrtGetSocName.map(|name| unsafe { name() }).filter(|name| !name.is_null());
        // SAFETY: CANN returns a C string that it keeps.
        let chip = chip.map(|name| unsafe { CStr::from_ptr(name) }.to_string_lossy());
        if let Some(chip) = &chip {
            require!(
                is_supported(chip),
                "npu:{index} is an {chip}, which is not supported; the supported chips are those of Atlas A2 \
                 (Ascend910B1 to Ascend910B4) and Atlas A3 (Ascend910_93xx)"
            );
        }
        inner.chip = chip.map_or("unknown chip".into(), Into::into);
        if let Some(lease) = &inner.lease {
            lease.keep_open(api, index)?;
        }
        Ok(Self(Arc::new(inner)))
    }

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

    /// Notes that an operator is about to be called.
    #[inline]
    pub(super) fn note_operator(&self) {
        if self.is_installed_cann() {
            IS_DETERMINISTIC.get_or_init(|| false);
        }
    }

    /// Asks for repeatable kernels. Operators read the context's flag or the process's, depending on the release.
    pub(super) fn use_deterministic_kernels(&self) -> Result<()> {
        let api = self.bind()?;
        // SAFETY: the arguments are plain values.
        unsafe {
            call!(api, aclrtSetSysParamOpt(acl_sys::ACL_OPT_DETERMINISTIC, 1))?;
            call!(api, aclrtCtxSetSysParamOpt(acl_sys::ACL_OPT_DETERMINISTIC, 1))?;
        }
        if self.is_installed_cann() && !IS_DETERMINISTIC.get_or_init(|| true) {
            tracing::warn!(
                "determinism was asked for after this process's first operator, so some kernels may ignore it"
            );
        }
        Ok(())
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

/// `Ascend910B` with no number is a first-generation chip.
fn is_supported(chip: &str) -> bool {
    let is_numbered = |rest: &str| rest.starts_with(|first: char| first.is_ascii_digit());
    ["Ascend910B", "Ascend910_93"].iter().any(|family| chip.strip_prefix(family).is_some_and(is_numbered))
}

fn state_of(context: Handle) -> Arc<ContextState> {
    static STATES: Mutex<Vec<(Handle, Weak<ContextState>)>> = Mutex::new(Vec::new());
    let mut states = STATES.lock().unwrap_or_else(PoisonError::into_inner);
    states.retain(|(_, state)| state.strong_count() > 0);
    let existing = states.iter().filter(|(known, _)| *known == context).find_map(|(_, state)| state.upgrade());
    existing.unwrap_or_else(|| {
        let state = Arc::default();
        states.push((context, Arc::downgrade(&state)));
        state
    })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ffi::c_char;

    use super::*;

    thread_local! {
        static CHIP: Cell<&'static CStr> = const { Cell::new(c"") };
    }

    fn open_as(chip: &'static CStr) -> Result<Device> {
        extern "C" fn name() -> *const c_char {
            CHIP.get().as_ptr()
        }
        CHIP.set(chip);
        let provider = Provider::Cpu(acl_cpu::Instance::new(acl_cpu::Options::default()));
        let mut api = provider.select();
        api.aclrtGetSocName = Some(name);
        Device::start_through(&api, provider, 0)
    }

    #[test]
    fn a_chip_outside_atlas_a2_and_a3_is_named_when_it_is_opened() {
        for chip in [c"Ascend310P3", c"Ascend910B", c"Ascend910ProB", c"Ascend910_9599", c"Ascend950PR"] {
            let message = open_as(chip).unwrap_err().to_string();
            assert!([chip.to_str().unwrap(), "A2", "A3"].iter().all(|word| message.contains(word)), "{message}");
        }
        for chip in [c"Ascend910B1", c"Ascend910B2C", c"Ascend910B4-1", c"Ascend910_9362"] {
            assert_eq!(open_as(chip).unwrap().chip(), chip.to_str().unwrap());
        }
    }
}
