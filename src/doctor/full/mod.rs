//! The full examination. Each part runs in a process of its own, since nothing else survives a crash in a driver or
//! ends a call that is stuck in it.

mod kernels;
mod model;
mod process;
mod times;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use super::log::{Log, Progress};
use super::{
    Check, Doctor, Outcome, Part, Report, Subject, cases, collectives, facts, fast_paths, replay, zero_points,
};
use crate::acl::DeviceSpec;
use crate::{Error, Result};

type Checks = &'static [fn(&Subject)];

const PARTS: &[(&str, Checks)] = &[
    ("installation", &[super::copies, facts::describe_device]),
    ("sequences", &[super::choice_of_operators, kernels::checks]),
    ("operator cases", &[cases::checks, zero_points::checks, fast_paths::checks]),
    ("graphs", &[replay::checks]),
    ("collectives", &[collectives::checks, collectives::times]),
    ("validate", &[model::checks]),
    ("times", &[times::checks]),
];

/// After so many, a part's other checks are left out, so that a card on which everything hangs gets its report too.
const MAX_HANGS: usize = 3;

/// The last thing that a part's process notes. One that ends before it, however quietly, has not done its work.
const EXITING: &str = "the exit of the process";

impl Doctor {
    /// The full examination: the self-test, every candidate sequence, a built-in model, and times.
    ///
    /// For each part, `start` gives the command of a process that calls [`run_part`](Self::run_part) with that path. A
    /// check that crashes it or takes longer than `limit` is failed by name, and a new process goes on from there.
    /// `save` is given the report so far and the name of the next part, before each.
    ///
    /// # Errors
    /// If a process or a temporary folder cannot be made, or `save` fails.
    pub fn run_full(
        &self,
        limit: Duration,
        start: impl Fn(&Path) -> Command,
        mut save: impl FnMut(&Report, &str) -> Result<()>,
    ) -> Result<Report> {
        let folder = tempfile::tempdir().map_err(|cause| Error::Write { path: std::env::temp_dir(), cause })?;
        let file = folder.path().join("progress.json");
        let mut progress = Progress::new(facts::of_host());
        for (part, (name, _)) in PARTS.iter().enumerate() {
            save(&progress.report, name)?;
            let (started, earlier, mut hangs) = (Instant::now(), progress.report.checks.len(), 0);
            progress = Progress { part, ..Progress::new(progress.report) };
            loop {
                progress.doing = "the start of the process".into();
                let ending;
                (progress, ending) = process::run(start(&file), progress, &file, limit)?;
                if ending.is_clean() && progress.doing == EXITING {
                    break;
                }
                progress.report.checks.push(Check::failed(&progress.doing, format!("in the part `{name}`, {ending}")));
                hangs += usize::from(ending.is_hang());
                if !progress.is_in_check || hangs == MAX_HANGS {
                    if progress.doing != EXITING {
                        let rest = Check::failed(format!("the rest of `{name}`"), "left out after the failure above");
                        progress.report.checks.push(Check { outcome: Outcome::NotRun, ..rest });
                    }
                    break;
                }
                progress = Progress { part, skipped: progress.reached, ..Progress::new(progress.report) };
            }
            let report = &mut progress.report;
            let passed = report.checks[earlier..].iter().all(|check| check.outcome != Outcome::Failed);
            report.parts.push(Part { name: (*name).into(), passed, seconds: started.elapsed().as_secs_f64() });
            // No check was reached, so the device does not open.
            if part == 0 && progress.reached == 0 {
                break;
            }
        }
        Ok(progress.report.concluded())
    }

    /// The work of a process that [`run_full`](Self::run_full) has started with `path`, on these devices.
    ///
    /// # Errors
    /// If `path` is not such a process's.
    pub fn run_part(&self, specs: &[DeviceSpec], path: &Path) -> Result<()> {
        let progress = Progress::read(path).ok().filter(|progress| progress.part < PARTS.len());
        let progress =
            progress.ok_or_else(|| Error::InvalidInput(format!("{} names no part to run", path.display())))?;
        let (checks, log) = (PARTS[progress.part].1, Log::new(progress, Some(path)));
        if let Some((device, participants)) = super::open(specs, &log, false) {
            let subject = self.subject(&device, &participants, &log);
            checks.iter().for_each(|checks| checks(&subject));
            log.doing("closing the device");
        }
        log.doing(EXITING);
        Ok(())
    }
}
