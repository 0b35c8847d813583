//! What is installed, which operators we will use on it, and whether they compute the right numbers.
//!
//! ```
//! use ascend_llm::{DeviceSpec, doctor::Doctor};
//!
//! let report = Doctor::new().run(DeviceSpec::Cpu);
//! assert!(report.passed, "{report}");
//! ```

mod built_in;
mod cases;
mod collectives;
mod display;
mod facts;
mod replay;
mod report;
#[cfg(test)]
mod tests;
mod zero_points;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use collectives::Participants;
pub use report::{Check, DeviceFacts, Installation, Outcome, Refusal, Report, Sequence};

use crate::acl::{DType, Device, DeviceSpec, Stream, Tensor};
use crate::checkpoint::{Config, FloatType};
use crate::layers::{Kernel, Kernels};
use crate::weights::Shares;

/// What a group of checks may look at.
struct Subject<'a> {
    device: &'a Device,
    participants: &'a Participants<'a>,
    /// Those that the engine would choose.
    kernels: &'a [Kernel],
}

/// The self-test, in order.
const SELF_TEST: &[fn(&Subject) -> Vec<Check>] =
    &[copies, cases::built_in, zero_points::checks, replay::checks, collectives::checks];

/// An examination of one device. It never fails: whatever is broken is in the [`Report`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Doctor {
    model: Option<(String, Config)>,
    cases: Option<PathBuf>,
}

impl Doctor {
    /// Probes with the shapes of Qwen3-30B-A3B, and runs the built-in self-test.
    pub fn new() -> Self {
        Self::default()
    }

    /// Probes with another model's shapes. `name` only labels them in the report.
    pub fn model(self, name: impl Into<String>, config: Config) -> Self {
        Self { model: Some((name.into(), config)), ..self }
    }

    /// Runs the [`Case`](crate::acl::Case) files in this folder, or this one file, in place of the self-test.
    pub fn cases(self, path: impl Into<PathBuf>) -> Self {
        Self { cases: Some(path.into()), ..self }
    }

    /// Opens a device and examines it. [`Auto`](DeviceSpec::Auto) tests the collectives across all visible NPUs.
    pub fn run(&self, spec: DeviceSpec) -> Report {
        self.run_group(&[spec])
    }

    /// Examines the first of these devices, and tests the collectives across all of them.
    pub fn run_group(&self, specs: &[DeviceSpec]) -> Report {
        let (spec, participants) = match *specs {
            [] | [DeviceSpec::Auto] => (DeviceSpec::Auto, Participants::AllVisible),
            [only] => (only, Participants::Alone),
            [first, ..] => (first, Participants::Listed(specs)),
        };
        let mut report = facts::of_host();
        let has_cann = report.cann.searched.is_empty();
        let first_choice = match spec {
            DeviceSpec::Auto if has_cann => DeviceSpec::Npu(0),
            DeviceSpec::Auto => DeviceSpec::Cpu,
            named => named,
        };
        let mut open = |spec| {
            let failure = |error| Check::failed(format!("opening {spec}"), error);
            Device::open(spec).map_err(|error| report.checks.push(failure(error))).ok()
        };
        // The failure is in the report, and the rest of it can still tell whether the engine works.
        let falls_back = spec == DeviceSpec::Auto && has_cann;
        if let Some(device) = open(first_choice).or_else(|| falls_back.then(|| open(DeviceSpec::Cpu))?) {
            self.examine(&device, &participants, &mut report);
        }
        report.concluded()
    }

    /// Examines a device that is already open.
    pub fn run_on(&self, device: &Device) -> Report {
        let mut report = facts::of_host();
        self.examine(device, &Participants::Alone, &mut report);
        report.concluded()
    }

    fn examine(&self, device: &Device, participants: &Participants, report: &mut Report) {
        report.device = Some(facts::of_device(device, &mut report.checks));

        let (name, config) = self.model.clone().unwrap_or_else(|| ("Qwen3-30B-A3B".into(), Config::qwen3_30b_a3b()));
        let dtype = if config.dtype == FloatType::F16 { DType::F16 } else { DType::Bf16 };
        let mut decisions = Vec::new();
        report.checks.push(guarded("choice of operators", |name| {
            Check::of(
                name,
                Kernels::probe_logged(device, &config, &Shares::whole(&config), dtype, &mut decisions).map(|_| None),
            )
        }));
        report.probed_with = Some(format!("{name} in {dtype}"));
        let kernels: Vec<_> = decisions.iter().filter_map(|decision| decision.chosen).collect();
        report.sequences = decisions.into_iter().map(Sequence::of).collect();

        let subject = Subject { device, participants, kernels: &kernels };
        match &self.cases {
            Some(path) => report.checks.extend(cases::in_path(device, path)),
            None => report.checks.extend(SELF_TEST.iter().flat_map(|checks| checks(&subject))),
        }
    }
}

/// Keeps a panic in one check from costing the report.
fn guarded(name: &str, check: impl FnOnce(&str) -> Check) -> Check {
    catch_unwind(AssertUnwindSafe(|| check(name)))
        .unwrap_or_else(|_| Check::failed(name, "the check panicked, which is a bug in ascend-llm"))
}

/// Every other check stands on this one.
fn copies(subject: &Subject) -> Vec<Check> {
    let round_trip = || -> crate::acl::Result<Option<f64>> {
        let mut sent: Vec<i32> = (0..1 << 19).collect();
        let tensor = Tensor::from_slice(&Stream::new(subject.device)?, &sent, &[sent.len()])?;
        // Enough to be cleared by an operator, as a cache is.
        let kept = sent.len() / 4;
        tensor.narrow(0, kept, sent.len() - kept)?.zero()?;
        sent[kept..].fill(0);
        if tensor.to_vec::<i32>()? == sent {
            return Ok(None);
        }
        Err(crate::acl::Error::Mismatch(
            "other bytes came back than were sent, or than aclnnInplaceZero should leave".into(),
        ))
    };
    vec![guarded("copy to the device and back", |name| Check::of(name, round_trip()))]
}
