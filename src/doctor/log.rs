//! A report in the making. In a process of its own it is saved at every change, so that it outlasts a crash.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::{Check, Measurement, Report};

/// All that one process hands to the next.
#[derive(Serialize, Deserialize)]
pub(super) struct Progress {
    pub report: Report,
    /// Which part of the full examination is to run.
    pub part: usize,
    /// How many of its checks earlier processes have begun.
    pub skipped: usize,
    /// How many this one has come to.
    pub reached: usize,
    pub doing: String,
    /// Whether that is a check, which the rest can do without.
    pub is_in_check: bool,
}

impl Progress {
    pub fn new(report: Report) -> Self {
        Self { report, part: 0, skipped: 0, reached: 0, doing: String::new(), is_in_check: false }
    }

    pub fn read(file: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(file)?)?)
    }

    /// Whole or not at all, since the process may die at any moment.
    pub fn save(&self, file: &Path) -> io::Result<()> {
        let partial = file.with_extension("partial");
        fs::write(&partial, serde_json::to_vec(self)?)?;
        fs::rename(partial, file)
    }
}

pub(super) struct Log {
    progress: RefCell<Progress>,
    file: Option<PathBuf>,
}

impl Log {
    pub fn new(progress: Progress, file: Option<&Path>) -> Self {
        Self { progress: RefCell::new(progress), file: file.map(Into::into) }
    }

    /// Runs a check, unless an earlier process has. A panic in it does not cost the report.
    pub fn check(&self, name: &str, check: impl FnOnce(&str) -> Check) {
        {
            let mut progress = self.progress.borrow_mut();
            progress.reached += 1;
            if progress.reached <= progress.skipped {
                return;
            }
        }
        self.change(|progress| (progress.doing, progress.is_in_check) = (name.into(), true));
        let check = catch_unwind(AssertUnwindSafe(|| check(name)))
            .unwrap_or_else(|_| Check::failed(name, "the check panicked, which is a bug in ascend-llm"));
        self.change(|progress| {
            progress.report.checks.push(check);
            (progress.doing, progress.is_in_check) = (format!("what follows {name}"), false);
        });
    }

    /// Names what comes next, outside any check.
    pub fn doing(&self, what: impl Into<String>) {
        self.change(|progress| progress.doing = what.into());
    }

    pub fn measure(&self, name: impl Into<String>, value: f64, unit: &str) {
        self.edit(|report| report.measurements.push(Measurement { name: name.into(), value, unit: unit.into() }));
    }

    pub fn edit(&self, edit: impl FnOnce(&mut Report)) {
        self.change(|progress| edit(&mut progress.report));
    }

    pub fn read<T>(&self, read: impl FnOnce(&Report) -> T) -> T {
        read(&self.progress.borrow().report)
    }

    pub fn finish(self) -> Report {
        self.progress.into_inner().report.concluded()
    }

    fn change(&self, change: impl FnOnce(&mut Progress)) {
        let mut progress = self.progress.borrow_mut();
        change(&mut progress);
        if let Some(Err(error)) = self.file.as_deref().map(|file| progress.save(file)) {
            tracing::warn!("cannot save the progress of the examination: {error}");
        }
    }
}
