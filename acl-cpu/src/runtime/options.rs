//! An instance's settings.

use std::time::Duration;
use std::{env, fmt};

use acl_sys::Operator;

use super::chip::Chip;
use crate::kernels::InstructionSet;
use crate::ops::Profile;

/// The settings of an [`Instance`](crate::Instance).
///
/// The default is one device of the current profile, not strict, with all the host's cores and available memory.
///
/// ```
/// use acl_cpu::{Instance, Options};
///
/// let instance = Instance::new(Options::default().dry_run(true).chip("910B4")?.devices(16));
/// assert_eq!(instance.memory_use().len(), 16);
/// # Ok::<(), acl_cpu::OptionsError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) strict: bool,
    pub(super) checks_exit: bool,
    pub(super) profile: Profile,
    pub(super) threads: Option<usize>,
    pub(super) memory: Option<usize>,
    pub(super) devices: usize,
    pub(super) deadlock_timeout: Duration,
    pub(super) collective_timeout: Option<Duration>,
    pub(super) dry_run: bool,
    pub(super) prefers_nz: bool,
    pub(super) chip: Chip,
    pub(super) planted: Vec<(Plant, Operator)>,
}

/// What every launch of an operator does in place of its work, to test a program from outside its process.
#[derive(Clone, Copy, Debug)]
pub(super) enum Plant {
    Crash,
    Hang,
    /// It succeeds and writes nothing.
    Wrong,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            strict: false,
            checks_exit: true,
            profile: Profile::default(),
            threads: None,
            memory: None,
            devices: 1,
            deadlock_timeout: Duration::from_secs(30),
            collective_timeout: None,
            dry_run: false,
            prefers_nz: false,
            chip: Chip::DEFAULT,
            planted: Vec::new(),
        }
    }
}

impl Options {
    /// The default, changed by whichever of these variables are set and not empty.
    ///
    /// | variable | value |
    /// |---|---|
    /// | `ACL_CPU_STRICT` | `1` or `0` |
    /// | `ACL_CPU_CHECK_EXIT` | `0` lets a strict process-wide instance exit without `aclFinalize` |
    /// | `ACL_CPU_PROFILE` | `8.1`, `9.0`, `9.1`, `current` or `next` |
    /// | `ACL_CPU_PREFERS_NZ` | `1` or `0` |
    /// | `ACL_CPU_THREADS` | a number from 1 to 1024 |
    /// | `ACL_CPU_SIMD` | `avx512`, `avx2`, `neon` or `portable`, if the processor has it |
    /// | `ACL_CPU_MEMORY` | bytes, or a size such as `512M` or `1.5GiB` |
    /// | `ACL_CPU_DEVICES` | a number from 1 to 1024 |
    /// | `ACL_CPU_PLANT` | faults such as `crash:aclnnSwiGlu,hang:aclnnTopk,wrong:aclnnAdd` |
    ///
    /// # Errors
    /// If a variable has any other value.
    pub fn from_env() -> Result<Self, OptionsError> {
        Self::from_variables(|name| env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, OptionsError> {
        type Apply = fn(Options, &str) -> Option<Options>;
        let variables: [(&str, &str, Apply); 9] = [
            ("ACL_CPU_STRICT", "1 or 0", |options, text| Some(options.strict(parse_switch(text)?))),
            ("ACL_CPU_CHECK_EXIT", "1 or 0", |options, text| {
                Some(Options { checks_exit: parse_switch(text)?, ..options })
            }),
            ("ACL_CPU_PROFILE", "8.1, current or next", |options, text| Some(options.profile(text.parse().ok()?))),
            ("ACL_CPU_PREFERS_NZ", "1 or 0", |options, text| Some(options.prefers_nz(parse_switch(text)?))),
            ("ACL_CPU_THREADS", "a number from 1 to 1024", |options, text| {
                Some(options.threads(text.parse().ok().filter(|threads| (1..=MAX_THREADS).contains(threads))?))
            }),
            ("ACL_CPU_SIMD", "one of avx512, avx2, neon and portable that this processor has", |options, text| {
                // The kernels read it for themselves, since it holds for the whole process.
                InstructionSet::named(text).map(|_| options)
            }),
            ("ACL_CPU_MEMORY", "a size such as 512M or 16G", |options, text| Some(options.memory(parse_size(text)?))),
            ("ACL_CPU_DEVICES", "a number from 1 to 1024", |options, text| {
                Some(options.devices(text.parse().ok().filter(|devices| (1..=MAX_DEVICES).contains(devices))?))
            }),
            ("ACL_CPU_PLANT", "a list such as crash:aclnnSwiGlu,hang:aclnnTopk,wrong:aclnnAdd", |options, text| {
                Some(Options { planted: text.split(',').map(parse_plant).collect::<Option<_>>()?, ..options })
            }),
        ];
        variables.into_iter().try_fold(Self::default(), |options, (variable, expected, apply)| {
            match lookup(variable).filter(|value| !value.trim().is_empty()) {
                Some(value) => {
                    apply(options, value.trim()).ok_or_else(|| OptionsError::variable(variable, &value, expected))
                }
                None => Ok(options),
            }
        })
    }

    /// Defers work until something waits for it, fills fresh memory with NaNs, and reports hazards that a card would
    /// let pass in silence. See [`Instance::violations`](crate::Instance::violations).
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// Which CANN release's operators and limits the devices have.
    pub fn profile(self, profile: Profile) -> Self {
        Self { profile, ..self }
    }

    /// Asks programs to tile their weights into FRACTAL_NZ, as they would for a card. The devices take such weights
    /// either way, but multiply by them several times more slowly, so this is for tests.
    pub fn prefers_nz(self, prefers_nz: bool) -> Self {
        Self { prefers_nz, ..self }
    }

    /// How many threads compute an operator, at most 1024. Zero means one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: (threads > 0).then_some(threads.min(MAX_THREADS)), ..self }
    }

    /// The memory of all devices together. Each gets an equal share.
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// How many devices there are, at most 1024.
    pub fn devices(self, devices: usize) -> Self {
        Self { devices: devices.min(MAX_DEVICES), ..self }
    }

    /// How long the host may wait, with nothing running, on a stream that is blocked by an external event, before
    /// the stream fails. The default is 30 seconds.
    pub fn deadlock_timeout(self, deadlock_timeout: Duration) -> Self {
        Self { deadlock_timeout, ..self }
    }

    /// How long a rank waits for the others, in place of `HCCL_CONNECT_TIMEOUT` and `HCCL_EXEC_TIMEOUT`.
    pub fn collective_timeout(self, timeout: Duration) -> Self {
        Self { collective_timeout: Some(timeout), ..self }
    }

    /// Checks and counts every call, but holds no data and computes nothing: downloads give zeros, and one rank can
    /// create a communicator alone. Unless [`memory`](Self::memory) is given, each device has its chip's.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// The chip that the devices report, such as `Ascend910B3` (the default) or `910B4`. The operators' contracts stay
    /// those of Atlas A2.
    ///
    /// # Errors
    /// If the chip is unknown or has no bf16.
    pub fn chip(self, name: &str) -> Result<Self, OptionsError> {
        Ok(Self { chip: Chip::named(name).map_err(OptionsError)?, ..self })
    }

    /// Keeps the devices that `ASCEND_RT_VISIBLE_DEVICES` lists. CANN stops reading at the first id that is not valid.
    pub(super) fn visible(self, list: &str) -> Result<Self, OptionsError> {
        let ids = list.split(',').map_while(|id| id.parse::<usize>().ok().filter(|&id| id < self.devices));
        let ids: Vec<_> = ids.collect();
        if !ids.is_sorted_by(|a, b| a < b) {
            return Err(OptionsError::variable("ASCEND_RT_VISIBLE_DEVICES", list, "ids in ascending order"));
        }
        Ok(self.devices(ids.len()))
    }
}

const MAX_THREADS: usize = 1024;
const MAX_DEVICES: usize = 1024;

fn parse_switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Some(true),
        "0" | "false" | "off" | "no" => Some(false),
        _ => None,
    }
}

fn parse_plant(text: &str) -> Option<(Plant, Operator)> {
    let (kind, operator) = text.trim().split_once(':')?;
    let plant = match kind {
        "crash" => Plant::Crash,
        "hang" => Plant::Hang,
        "wrong" => Plant::Wrong,
        _ => return None,
    };
    Some((plant, Operator::from_name(operator)?))
}

/// Every unit is a power of 1024.
fn parse_size(text: &str) -> Option<usize> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let power = match unit.to_ascii_uppercase().as_str() {
        "" | "B" => 0,
        "K" | "KB" | "KIB" => 1,
        "M" | "MB" | "MIB" => 2,
        "G" | "GB" | "GIB" => 3,
        "T" | "TB" | "TIB" => 4,
        _ => return None,
    };
    let bytes = number.trim().parse::<f64>().ok()? * 1024f64.powi(power);
    (1.0..isize::MAX as f64).contains(&bytes).then_some(bytes as usize)
}

/// A chip's name, an environment variable's value or a [`Fault`](crate::Fault) that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OptionsError(pub(super) String);

impl OptionsError {
    fn variable(name: &str, value: &str, expected: &str) -> Self {
        Self(format!("{name} is {value:?}; set it to {expected}, or unset it"))
    }
}

impl fmt::Display for OptionsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for OptionsError {}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Options, OptionsError> {
        Options::from_variables(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, text)| text.to_string()))
    }

    #[test]
    fn variables_set_each_option() {
        let options = read(&[
            ("ACL_CPU_STRICT", "1"),
            ("ACL_CPU_PROFILE", "8.1"),
            ("ACL_CPU_THREADS", " 3 "),
            ("ACL_CPU_SIMD", "Portable"),
            ("ACL_CPU_MEMORY", "1.5GiB"),
        ])
        .unwrap();
        assert!(options.strict);
        assert_eq!((options.profile, options.threads, options.memory), (Profile::Cann8_1, Some(3), Some(3 << 29)));
        assert!(!read(&[("ACL_CPU_STRICT", "")]).unwrap().strict);
    }

    #[test]
    fn the_visible_devices_end_at_the_first_bad_id() {
        let count = |list| read(&[("ACL_CPU_DEVICES", "8")]).unwrap().visible(list).map(|options| options.devices);
        assert_eq!(["4,5,6,7", "1,3,8,4", "1, 2", "9"].map(count), [Ok(4), Ok(2), Ok(1), Ok(0)]);
        assert!(count("2,1").unwrap_err().to_string().contains("ascending"));
    }

    #[test]
    fn a_bad_value_is_named_with_its_variable() {
        for (variable, value) in [
            ("ACL_CPU_STRICT", "maybe"),
            ("ACL_CPU_PROFILE", "7"),
            ("ACL_CPU_THREADS", "0"),
            ("ACL_CPU_THREADS", "99999"),
            ("ACL_CPU_SIMD", "avx"),
            ("ACL_CPU_SIMD", if cfg!(target_arch = "aarch64") { "avx2" } else { "neon" }),
            ("ACL_CPU_MEMORY", "-1G"),
            ("ACL_CPU_MEMORY", "lots"),
            ("ACL_CPU_DEVICES", "0"),
            ("ACL_CPU_PLANT", "crash:aclnnNothing"),
        ] {
            let message = read(&[(variable, value)]).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{variable} is {value:?}")), "{message}");
        }
    }
}
