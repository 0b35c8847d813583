//! The names by which devices are asked for.

use std::fmt;
use std::str::FromStr;

use crate::acl::error::{Error, Result};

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
    /// Parses one device, or several NPUs as `npu:4,5,6,7`, for [`Device::open_group`](super::Device::open_group).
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
