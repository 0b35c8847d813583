//! Records the commit and any CANN seen at build time. Neither is needed to build.

use std::path::Path;
use std::process::Command;

fn git(args: &[&str]) -> Option<String> {
    let output = Command::new("git").args(args).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}

fn commit() -> Option<String> {
    // A packaged crate may be unpacked inside someone else's repository, so `git` alone would mislead.
    if let Ok(info) = std::fs::read_to_string(".cargo_vcs_info.json") {
        return Some(info.split("\"sha1\"").nth(1)?.split('"').nth(1)?.get(..12)?.to_owned());
    }
    Path::new(".git").exists().then_some(())?;
    let log = git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|log| Path::new(log).exists());
    if let Some(log) = log {
        println!("cargo::rerun-if-changed={log}");
    }
    git(&["rev-parse", "--short=12", "HEAD"])
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=ASCEND_HOME_PATH");
    println!("cargo::rustc-env=ASCEND_LLM_COMMIT={}", commit().as_deref().unwrap_or("unknown"));
    if let Some(home) = std::env::var("ASCEND_HOME_PATH").ok().filter(|home| Path::new(home).join("lib64").is_dir()) {
        println!("cargo::rustc-env=ASCEND_LLM_BUILD_CANN={home}");
    }
}
