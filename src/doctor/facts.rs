//! What can be learnt without running an operator.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

use acl_sys::LoadError;

use super::{Check, DeviceFacts, Installation, Report, Subject};
use crate::acl::{self, Device, Operator, installed_cann};
use crate::checkpoint::Config;

/// A report for which CANN has not been touched.
pub(super) fn of_host() -> Report {
    Report {
        passed: false,
        version: env!("CARGO_PKG_VERSION").into(),
        commit: env!("ASCEND_LLM_COMMIT").into(),
        host: host(),
        environment: environment(),
        cann: Installation::default(),
        device: None,
        probed_with: None,
        shapes: BTreeMap::new(),
        sequences: Vec::new(),
        checks: Vec::new(),
        parts: Vec::new(),
        measurements: Vec::new(),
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
    const SECRET: [&str; 6] = ["AUTH", "KEY", "TOKEN", "SECRET", "PASS", "CREDENTIAL"];
    let mut variables = BTreeMap::new();
    for (name, value) in env::vars_os() {
        let name = name.to_string_lossy();
        if RELEVANT.iter().any(|prefix| name.starts_with(prefix)) {
            let value = value.to_string_lossy();
            // A URL may hold a password or a token.
            let is_secret = SECRET.iter().any(|word| name.to_uppercase().contains(word)) || value.contains("://");
            variables.insert(name.into(), if is_secret { "(hidden)".into() } else { value.into() });
        }
    }
    variables
}

pub(super) fn installation() -> Installation {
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

/// The sizes that operators see, so that a fault can be repeated without the model.
pub(super) fn shapes(config: &Config) -> BTreeMap<String, usize> {
    let mut shapes = vec![
        ("hidden_size", config.hidden_size),
        ("intermediate_size", config.intermediate_size),
        ("vocab_size", config.vocab_size),
        ("num_layers", config.num_layers),
        ("num_heads", config.num_heads),
        ("num_kv_heads", config.num_kv_heads),
        ("head_dim", config.head_dim),
    ];
    if let Some(moe) = &config.moe {
        shapes.extend([("num_experts", moe.num_experts), ("top_k", moe.top_k), ("expert_width", moe.expert_width)]);
    }
    if let Some(latent) = config.latent {
        shapes.extend([("kv_rank", latent.kv_rank), ("plain_dim", latent.plain_dim), ("value_dim", latent.value_dim)]);
    }
    shapes.into_iter().map(|(name, size)| (name.into(), size)).collect()
}

pub(super) fn describe_device(&Subject { device, log, .. }: &Subject) {
    log.doing("asking the device about itself");
    let mut failures = Vec::new();
    let facts = of_device(device, &mut failures);
    log.edit(|report| {
        report.device = Some(facts);
        report.checks.extend(failures);
    });
}

/// A question that the device fails to answer is added to `checks`.
fn of_device(device: &Device, checks: &mut Vec<Check>) -> DeviceFacts {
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
