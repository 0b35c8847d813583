//! HCCL's environment variables. As in HCCL, only its own calls read them.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::time::Duration;
use std::{env, ptr};

use acl_sys::HCCL_E_PARA;

use super::error;
use crate::runtime::{Options, Result};

pub(super) const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

fn variable(name: &str) -> Option<String> {
    env::var_os(name).map(|value| value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

fn number(name: &str, allowed: RangeInclusive<u64>, default: u64) -> Result<u64> {
    let Some(text) = variable(name) else { return Ok(default) };
    text.parse().ok().filter(|number| allowed.contains(number)).ok_or_else(|| {
        let (least, most) = allowed.into_inner();
        error(HCCL_E_PARA, format!("{name} is {text:?}; set it to a number from {least} to {most}, or unset it"))
    })
}

pub(super) fn connect_timeout(options: &Options) -> Result<Duration> {
    let from_env = || number("HCCL_CONNECT_TIMEOUT", 120..=7200, 120).map(Duration::from_secs);
    options.collective_timeout.map_or_else(from_env, Ok)
}

pub(super) fn exec_timeout(options: &Options) -> Result<Duration> {
    // A test should not take half an hour to say that a rank skipped a collective.
    let default = if options.strict { 120 } else { 1836 };
    let duration = |seconds| if seconds == 0 { Duration::MAX } else { Duration::from_secs(seconds) };
    let from_env = || number("HCCL_EXEC_TIMEOUT", 0..=i32::MAX as u64, default).map(duration);
    options.collective_timeout.map_or_else(from_env, Ok)
}

/// The device memory that a communicator takes on a card.
pub(super) fn buffer_bytes() -> Result<usize> {
    Ok((2 * number("HCCL_BUFFSIZE", 1..=1 << 20, 200)? as usize) << 20)
}

/// Whether collectives are to run on the vector cores.
pub(super) fn uses_aiv() -> Result<bool> {
    match variable("HCCL_OP_EXPANSION_MODE").as_deref() {
        Some("AIV") => Ok(true),
        None | Some("HOST" | "HOST_TS" | "AI_CPU" | "AICPU_CacheDisable") => Ok(false),
        Some(other) => {
            let message = format!("HCCL_OP_EXPANSION_MODE is {other:?}; set it to HOST, AI_CPU or AIV, or unset it");
            Err(error(HCCL_E_PARA, message))
        }
    }
}

/// Where the root listens. HCCL's default is the first network card; ours opens no port to other hosts unasked.
pub(super) fn host_address() -> Result<IpAddr> {
    if let Some(text) = variable("HCCL_IF_IP") {
        let address = text.parse::<IpAddr>().ok().filter(|address| !address.is_unspecified());
        let wrong = || error(HCCL_E_PARA, format!("HCCL_IF_IP is {text:?}; set it to an IP address of this host"));
        return address.ok_or_else(wrong);
    }
    let Some(filter) = variable("HCCL_SOCKET_IFNAME") else { return Ok(LOOPBACK) };
    let interfaces = interfaces();
    interfaces.iter().find(|(name, _)| selects(&filter, name)).map(|&(_, address)| address.into()).ok_or_else(|| {
        let names: Vec<_> = interfaces.iter().map(|(name, _)| name).collect();
        error(HCCL_E_PARA, format!("HCCL_SOCKET_IFNAME is {filter:?}, which selects none of {names:?}"))
    })
}

/// A list of prefixes. A leading `^` excludes them, and a `=` after that makes them whole names.
fn selects(filter: &str, name: &str) -> bool {
    let (excludes, list) = filter.strip_prefix('^').map_or((false, filter), |list| (true, list));
    let (exact, list) = list.strip_prefix('=').map_or((false, list), |list| (true, list));
    let mut entries = list.split(',').filter(|entry| !entry.is_empty());
    entries.any(|entry| if exact { name == entry } else { name.starts_with(entry) }) != excludes
}

/// Those with an IPv4 address, by name, loopback last.
fn interfaces() -> Vec<(String, Ipv4Addr)> {
    let (mut found, mut first) = (Vec::new(), ptr::null_mut());
    // SAFETY: the list is read as getifaddrs(3) describes it, and freed once.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return found;
        }
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            if entry.ifa_addr.as_ref().is_some_and(|address| i32::from(address.sa_family) == libc::AF_INET) {
                let address = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr;
                found.push((CStr::from_ptr(entry.ifa_name).to_string_lossy().into(), address.to_ne_bytes().into()));
            }
        }
        libc::freeifaddrs(first);
    }
    found.sort_by_key(|(name, address)| (address.is_loopback(), name.clone()));
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_filter_has_prefixes_exact_names_and_exclusions() {
        let chosen = |filter| ["eth0", "eth01", "enp1", "lo"].map(|name| selects(filter, name));
        assert_eq!(chosen("eth,enp"), [true, true, true, false]);
        assert_eq!(chosen("=eth0"), [true, false, false, false]);
        assert_eq!(chosen("^eth"), [false, false, true, true]);
        assert_eq!(chosen("^=eth0,lo"), [false, true, true, false]);
        assert!(interfaces().iter().any(|(_, address)| address.is_loopback()));
    }
}
