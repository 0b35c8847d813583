//! Choosing a provider, and opening its devices.

use std::ffi::CStr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use acl_sys::{Api, LoadError};

use super::{ContextState, Device, DeviceSpec, Handle, Inner, Provider};
use crate::acl::error::{Error, Result, require};
use crate::acl::inspect::counters::Tally;
use crate::acl::inspect::noop::with_noops;
use crate::acl::process::{self, Lease, installed_cann};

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
    pub(in crate::acl) fn spoiled(instance: &acl_cpu::Instance, index: usize, spoil: impl FnOnce(&mut Api)) -> Self {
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
