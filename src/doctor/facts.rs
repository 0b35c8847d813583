//! What can be learnt without running an operator.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

use acl_sys::LoadError;

use super::{Check, DeviceFacts, Installation, Report};
use crate::acl::{self, Device, Operator, installed_cann};

/// A report with no device yet.
pub(super) fn of_host() -> Report {
    Report {
        passed: false,
        version: env!("CARGO_PKG_VERSION").into(),
        commit: env!("ASCEND_LLM_COMMIT").into(),
        host: host(),
        environment: environment(),
        cann: installation(),
        device: None,
        probed_with: None,
        sequences: Vec::new(),
        checks: Vec::new(),
    }
}

fn host() -> String {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or(env::consts::OS);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_else(|_| "unknown".into());
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    format!("{}, kernel {}, {}, {cores} cores", system.trim_matches('"'), kernel.trim(), env::consts::ARCH)
}

fn environment() -> BTreeMap<String, String> {
    const RELEVANT: [&str; 6] = ["ASCEND_", "HCCL_", "ACL_", "ACLNN_", "LD_LIBRARY_PATH", "LD_PRELOAD"];
    // The report is meant to be pasted in public.
    const SECRET: [&str; 5] = ["KEY", "TOKEN", "SECRET", "PASS", "CREDENTIAL"];
    let mut variables = BTreeMap::new();
    for (name, value) in env::vars_os() {
        let name = name.to_string_lossy();
        if RELEVANT.iter().any(|prefix| name.starts_with(prefix)) {
            let is_secret = SECRET.iter().any(|word| name.to_uppercase().contains(word));
            variables.insert(name.into(), if is_secret { "(hidden)".into() } else { value.to_string_lossy().into() });
        }
    }
    variables
}

fn installation() -> Installation {
    let texts = |paths: &[PathBuf]| paths.iter().map(|path| path.display().to_string()).collect();
    let none = Installation::default();
    match installed_cann() {
        Ok(cann) => {
            Installation { root: Some(cann.root().display().to_string()), libraries: texts(cann.libraries()), ..none }
        }
        Err(acl::Error::Load(LoadError::NotFound { searched, .. })) => {
            Installation { searched: texts(&searched), ..none }
        }
        Err(error) => Installation { error: Some(error.to_string()), ..none },
    }
}

/// A question that the device fails to answer is added to `checks`.
pub(super) fn of_device(device: &Device, checks: &mut Vec<Check>) -> DeviceFacts {
    fn asked<T>(checks: &mut Vec<Check>, what: &str, answer: acl::Result<T>) -> Option<T> {
        answer.map_err(|error| checks.push(Check::failed(format!("asking for {what}"), error))).ok()
    }
    let memory = asked(checks, "the memory", device.memory());
    let versions = asked(checks, "the versions", device.versions()).unwrap_or_default();
    let missing = asked(checks, "the functions", device.missing_functions()).unwrap_or_default();
    DeviceFacts {
        name: device.to_string(),
        is_card: device.is_card(),
        chip: device.chip().into(),
        visible_devices: asked(checks, "the number of devices", device.visible_devices()),
        free_memory: memory.map(|memory| memory.free),
        total_memory: memory.map(|memory| memory.total),
        versions: versions.into_iter().map(|(package, version)| (package.into(), version)).collect(),
        operators: Operator::ALL.iter().map(|&operator| (operator.to_string(), device.offers(operator))).collect(),
        missing_functions: missing.into_iter().map(Into::into).collect(),
    }
}
