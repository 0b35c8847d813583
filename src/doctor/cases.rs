//! Running operator cases, and judging what comes of them.

use std::io;
use std::path::{Path, PathBuf};

use super::built_in::{BUILT_IN, Need};
use super::{Check, Outcome, Subject};
use crate::acl::{self, Case, Error, Operator, Stream};

pub(super) fn checks(subject: &Subject) {
    match subject.cases {
        Some(path) => in_path(subject, path),
        None => built_in(subject),
    }
}

fn built_in(subject: &Subject) {
    for entry in BUILT_IN.iter().copied().flatten() {
        let needed = match entry.need {
            Need::Always => true,
            Need::By(kernel) => subject.has_chosen(kernel),
            Need::Hybrid => subject.config().linear.is_some(),
            Need::Never => false,
        };
        let name = match (entry.version, entry.name.split_once('.')) {
            (Some(operator), Some((_, covers))) => format!("{operator}.{covers}"),
            _ => entry.name.into(),
        };
        let case = Case::from_bytes(entry.bytes).map(|case| match entry.version {
            Some(version) => case.for_version(version),
            None => case,
        });
        let expects_refusal = case.as_ref().is_ok_and(Case::expects_refusal);
        run(subject, &name, needed, case, |error| match error {
            Error::Mismatch(_) if expects_refusal => Outcome::Note,
            Error::Missing { .. } | Error::Operator { .. } if !needed => Outcome::NotOffered,
            _ => Outcome::Failed,
        });
    }
}

fn in_path(subject: &Subject, path: &Path) {
    let (device, log) = (subject.device, subject.log);
    let fail = |why: String| log.check(&format!("cases in {}", path.display()), |name| Check::failed(name, why));
    let files = match case_files(path) {
        Ok(files) => files,
        Err(error) => return fail(error.to_string()),
    };
    for file in &files {
        let case = Case::read(file).map(|case| match case.operator() {
            old @ Operator::GroupedMatmulV4 if !device.offers(old) => case.for_version(Operator::GroupedMatmulV5),
            _ => case,
        });
        run(subject, &name_of(file), false, case, |error| match error {
            Error::Missing { .. } => Outcome::NotOffered,
            _ if error.is_not_implemented() => Outcome::NotRun,
            _ => Outcome::Failed,
        });
    }
    let has_run = |check: &Check| {
        matches!(check.outcome, Outcome::Passed | Outcome::Failed)
            && files.iter().any(|file| name_of(file) == check.name)
    };
    if !log.read(|report| report.checks.iter().any(has_run)) {
        fail(format!("no case was run, of {} .safetensors files", files.len()));
    }
}

fn name_of(file: &Path) -> String {
    file.file_stem().unwrap_or_default().to_string_lossy().into()
}

fn case_files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if path.is_file() {
        return Ok(vec![path.into()]);
    }
    let mut files = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "safetensors"));
    files.sort();
    Ok(files)
}

fn run(subject: &Subject, name: &str, needed: bool, case: acl::Result<Case>, judge: impl FnOnce(&Error) -> Outcome) {
    // A fault ends its stream, so each case has its own.
    let check = |case: Case| Ok(Some(case.check(&Stream::new(subject.device)?)?).filter(|_| !case.expects_refusal()));
    subject.log.check(name, |name| {
        let result: acl::Result<_> = case.and_then(check);
        let outcome = result.as_ref().map_or_else(judge, |_| Outcome::Passed);
        Check { outcome, needed, ..Check::of(name, result) }
    });
}
