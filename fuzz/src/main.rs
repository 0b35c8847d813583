//! One libFuzzer binary for every parser. `FUZZ_TARGET` chooses which.
//!
//! An input is not a file, but a list of choices: which valid file to start from, and how to edit it.

#![no_main]

mod choices;
mod config;
mod dumps;
mod edit;
mod model;
mod quantised;
mod reply;
mod tensors;
mod weights;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use ascend_llm::acl::{Device, DeviceSpec};

use crate::choices::Choices;

/// Runs one input in an empty folder. An error is a refusal, and a panic is a finding.
type Target = fn(&mut Choices, &Path) -> Outcome;
type Outcome = Result<(), Box<dyn std::error::Error>>;

static TARGET: LazyLock<Target> = LazyLock::new(|| match env::var("FUZZ_TARGET").as_deref() {
    Ok("config") => config::run,
    Ok("weights") => weights::run,
    Ok("quantised") => quantised::run,
    Ok("golden") => dumps::golden,
    Ok("case") => dumps::case,
    Ok("reply") => reply::run,
    _ => panic!("set FUZZ_TARGET to config, weights, quantised, golden, case or reply"),
});
static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::open_with(DeviceSpec::Cpu, Some(1)).unwrap());

fn repository_path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(relative)
}

/// The paths in a folder of the repository, sorted so that an input means the same everywhere.
fn listing(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn run(input: &[u8]) -> Outcome {
    let dir = tempfile::tempdir().unwrap();
    let outcome = TARGET(&mut Choices::new(input), dir.path());
    if env::var_os("FUZZ_VERBOSE").is_some() {
        eprintln!("{:?}", outcome.as_ref().map_err(ToString::to_string));
    }
    outcome
}

libfuzzer_sys::fuzz_target!(
    init: run(&[]).expect("the file that a target starts from must be accepted"),
    |input: &[u8]| {
        if let Err(refusal) = run(input).map_err(|error| error.to_string()) {
            assert!(!refusal.is_empty() && !refusal.contains("panicked"), "{refusal}");
        }
    }
);
