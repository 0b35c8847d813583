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
mod fast_paths;
mod full;
mod log;
mod replay;
mod report;
#[cfg(test)]
mod tests;
mod timed;
mod timing;
mod zero_points;

use std::path::{Path, PathBuf};

use collectives::Participants;
use log::{Log, Progress};
pub use report::{Check, DeviceFacts, Installation, Measurement, Outcome, Part, Refusal, Report, Sequence};
pub(crate) use timed::Timed;

use crate::acl::{DType, Device, DeviceSpec, Stream, Tensor};
use crate::checkpoint::{Config, FloatType};
use crate::executor::Chooser;
use crate::layers::{Decision, Kernel, Probe};
use crate::tuner::Tuner;
use crate::weights::Shares;

/// What a group of checks may look at, and where it writes.
struct Subject<'a> {
    device: &'a Device,
    participants: &'a Participants<'a>,
    /// Whose shapes are used, with its name.
    model: (String, Config),
    /// In place of the built-in ones.
    cases: Option<&'a Path>,
    log: &'a Log,
}

impl Subject<'_> {
    fn config(&self) -> &Config {
        &self.model.1
    }

    fn dtype(&self) -> DType {
        if self.config().dtype == FloatType::F16 { DType::F16 } else { DType::Bf16 }
    }

    /// By the report, since another process may have made the choice.
    fn has_chosen(&self, kernel: Kernel) -> bool {
        self.log.read(|report| report.sequences.iter().any(|job| job.chosen == Some(kernel.to_string())))
    }

    fn probe(&self) -> crate::Result<Probe<'_>> {
        Probe::new(&Stream::new(self.device)?, self.config(), Shares::whole(self.config()), self.dtype())
    }
}

/// The self-test, in order.
const SELF_TEST: &[fn(&Subject)] =
    &[copies, cases::checks, zero_points::checks, fast_paths::checks, sampler, replay::checks, collectives::checks];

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
        let log = Log::new(Progress::new(facts::of_host()), None);
        if let Some((device, participants)) = open(specs, &log, true) {
            self.examine(&device, &participants, &log);
        }
        log.finish()
    }

    /// Examines a device that is already open.
    pub fn run_on(&self, device: &Device) -> Report {
        let log = Log::new(Progress::new(Report { cann: facts::installation(), ..facts::of_host() }), None);
        self.examine(device, &Participants::Alone, &log);
        log.finish()
    }

    fn subject<'a>(&'a self, device: &'a Device, participants: &'a Participants<'a>, log: &'a Log) -> Subject<'a> {
        let model = self.model.clone().unwrap_or_else(|| ("Qwen3-30B-A3B".into(), Config::qwen3_30b_a3b()));
        Subject { device, participants, model, cases: self.cases.as_deref(), log }
    }

    fn examine(&self, device: &Device, participants: &Participants, log: &Log) {
        let subject = self.subject(device, participants, log);
        facts::describe_device(&subject);
        choice_of_operators(&subject);
        match self.cases {
            Some(_) => cases::checks(&subject),
            None => SELF_TEST.iter().for_each(|checks| checks(&subject)),
        }
    }
}

/// Loads CANN and opens the first of `specs`. If that was left to us and fails, one that `falls_back` gives the CPU.
fn open<'a>(specs: &'a [DeviceSpec], log: &Log, falls_back: bool) -> Option<(Device, Participants<'a>)> {
    let (spec, participants) = match *specs {
        [] | [DeviceSpec::Auto] => (DeviceSpec::Auto, Participants::AllVisible),
        [only] => (only, Participants::Alone),
        [first, ..] => (first, Participants::Listed(specs)),
    };
    log.doing("loading CANN");
    let cann = facts::installation();
    let has_cann = cann.searched.is_empty();
    log.edit(|report| report.cann = cann);
    let first_choice = match spec {
        DeviceSpec::Auto if has_cann => DeviceSpec::Npu(0),
        DeviceSpec::Auto => DeviceSpec::Cpu,
        named => named,
    };
    let open = |spec| {
        let name = format!("opening {spec}");
        log.doing(&name);
        Device::open(spec).map_err(|error| log.edit(|report| report.checks.push(Check::failed(name, error)))).ok()
    };
    let falls_back = falls_back && spec == DeviceSpec::Auto && has_cann;
    Some((open(first_choice).or_else(|| falls_back.then(|| open(DeviceSpec::Cpu))?)?, participants))
}

/// The engine would do without a kernel that computes wrongly, but a card's owner wants to hear of it.
fn choice_of_operators(subject: &Subject) {
    subject.log.check("choice of operators", |name| {
        let mut decisions = Vec::new();
        let chosen = subject.probe().and_then(|probe| probe.choose(&Tuner::default(), &mut decisions));
        let wrong = Vec::from_iter(decisions.iter().flat_map(Decision::wrong_results));
        subject.log.edit(|report| {
            report.probed_with = Some(format!("{} in {}", subject.model.0, subject.dtype()));
            report.shapes = facts::shapes(subject.config());
            report.sequences = decisions.into_iter().map(Sequence::of).collect();
        });
        match chosen {
            Ok(_) if !wrong.is_empty() => Check::failed(name, wrong.join("\n")),
            chosen => Check::of(name, chosen.map(|_| None)),
        }
    });
}

/// A release that refuses the sampler's calls is slower but right, since the host then chooses.
fn sampler(subject: &Subject) {
    use crate::acl::Error::{Missing, Operator};
    subject.log.check("sampler against the host's", |name| {
        match Chooser::try_alone(subject.device, subject.config().vocab_size, subject.dtype()) {
            Ok(Some(difference)) => Check::failed(name, difference),
            Err(crate::Error::Device(error @ (Missing { .. } | Operator { .. }))) => {
                Check { outcome: Outcome::NotOffered, ..Check::failed(name, error) }
            }
            result => Check::of(name, result.map(|_| None)),
        }
    });
}

/// Every other check stands on this one.
fn copies(subject: &Subject) {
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
    subject.log.check("copy to the device and back", |name| Check::of(name, round_trip()));
}
