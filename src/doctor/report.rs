//! The findings. Their field names are those of `doctor --json`.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::layers::Decision;

/// All that a bug report needs. It prints as text and serialises.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether no check [`Failed`](Outcome::Failed).
    pub passed: bool,
    /// This crate's version.
    pub version: String,
    /// The commit that it was built from.
    pub commit: String,
    /// System, kernel, architecture and cores.
    pub host: String,
    /// The variables that steer CANN or the CPU device. Values that may be secrets are left out.
    pub environment: BTreeMap<String, String>,
    /// The CANN on this host.
    pub cann: Installation,
    /// `None` if it could not be opened.
    pub device: Option<DeviceFacts>,
    /// The model and dtype whose shapes chose the sequences.
    pub probed_with: Option<String>,
    /// Its sizes.
    pub shapes: BTreeMap<String, usize>,
    /// The operators that will do each job that differs between releases.
    pub sequences: Vec<Sequence>,
    /// In the order run.
    pub checks: Vec<Check>,
    /// The parts of a [full](super::Doctor::run_full) examination that were run.
    pub parts: Vec<Part>,
    /// Its times and sizes.
    pub measurements: Vec<Measurement>,
}

/// Some checks that ran apart from the others.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Part {
    /// Such as `graphs`.
    pub name: String,
    /// Whether none of them failed.
    pub passed: bool,
    /// How long it took.
    pub seconds: f64,
}

/// A time or a size on the device.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Measurement {
    /// What was measured, and at what size.
    pub name: String,
    /// In `unit`.
    pub value: f64,
    /// `microseconds` or `bytes`.
    pub unit: String,
}

impl Report {
    pub(super) fn concluded(self) -> Self {
        Self { passed: self.checks.iter().all(|check| check.outcome != Outcome::Failed), ..self }
    }
}

/// The result of looking for CANN.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Installation {
    /// Its folder, if it loaded.
    pub root: Option<String>,
    /// The files that were loaded.
    pub libraries: Vec<String>,
    /// If there is none: the folders that were tried.
    pub searched: Vec<String>,
    /// If there is one that does not load: why.
    pub error: Option<String>,
}

/// The device that was examined.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceFacts {
    /// As logs name it.
    pub name: String,
    /// False for the CPU device, also when it is installed as CANN's libraries.
    pub is_card: bool,
    /// The chip, or the one whose rules the CPU device follows.
    pub chip: String,
    /// How many devices the process can see.
    pub visible_devices: Option<u32>,
    /// Bytes of memory that no process has allocated.
    pub free_memory: Option<usize>,
    /// Bytes of memory in all.
    pub total_memory: Option<usize>,
    /// The version of each CANN package that gives one.
    pub versions: BTreeMap<String, String>,
    /// Whether the release has each operator that this crate declares.
    pub operators: BTreeMap<String, bool>,
    /// The other declared functions that it lacks.
    pub missing_functions: Vec<String>,
}

/// The operators chosen for one job.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sequence {
    /// Such as `attention`.
    pub job: String,
    /// `None` if the device refused every candidate.
    pub chosen: Option<String>,
    /// The candidates that we would have preferred.
    pub refused: Vec<Refusal>,
}

impl Sequence {
    pub(super) fn of(decision: Decision) -> Self {
        let refused = decision.rejected.into_iter();
        let refused = refused
            .map(|(candidate, error)| Refusal { candidate: candidate.to_string(), reason: error.to_string() })
            .collect();
        Self { job: decision.job.into(), chosen: decision.chosen.map(|kernel| kernel.to_string()), refused }
    }
}

/// A candidate that the device would not run, or ran wrongly.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Refusal {
    /// Its operators.
    pub candidate: String,
    /// The device's answer.
    pub reason: String,
}

/// One test and its result.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Check {
    /// For a case, its operator and what it covers.
    pub name: String,
    /// How it went.
    pub outcome: Outcome,
    /// Whether it is a built-in case that the chosen sequences rely on.
    pub needed: bool,
    /// The relative L2 error of a case that passed.
    pub rel_l2: Option<f64>,
    /// Why it did not pass.
    pub detail: Option<String>,
}

impl Check {
    pub(super) fn of(name: impl Into<String>, result: Result<Option<f64>, impl Display>) -> Self {
        match result {
            Ok(rel_l2) => Self { name: name.into(), outcome: Outcome::Passed, needed: false, rel_l2, detail: None },
            Err(error) => Self::failed(name, error),
        }
    }

    pub(super) fn failed(name: impl Into<String>, why: impl Display) -> Self {
        Self { name: name.into(), outcome: Outcome::Failed, needed: false, rel_l2: None, detail: Some(why.to_string()) }
    }
}

/// How a [`Check`] went. Only `Failed` fails the report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// The device did what was expected.
    Passed,
    /// It did not.
    Failed,
    /// It differs from what we believe of CANN, in a way that the engine does not rely on.
    Note,
    /// The release lacks an operator or mode that is not needed.
    NotOffered,
    /// This crate or its CPU device lacks the operator, dtype or mode.
    NotRun,
}
