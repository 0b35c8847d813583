//! Running operator cases, and judging what comes of them.

use std::io;
use std::path::{Path, PathBuf};

use super::built_in::{BUILT_IN, Need};
use super::{Check, Outcome, Subject, guarded};
use crate::acl::{self, Case, Device, Error, Operator, Stream};

pub(super) fn built_in(subject: &Subject) -> Vec<Check> {
    let mut checks = Vec::new();
    for entry in BUILT_IN.iter().copied().flatten() {
        let needed = match entry.need {
            Need::Always => true,
            Need::By(kernel) => subject.kernels.contains(&kernel),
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
        let check = run(subject.device, &name, case, |error| match error {
            Error::Mismatch(_) if expects_refusal => Outcome::Note,
            Error::Missing { .. } | Error::Operator { .. } if !needed => Outcome::NotOffered,
            _ => Outcome::Failed,
        });
        checks.push(Check { needed, ..check });
    }
    checks
}

pub(super) fn in_path(device: &Device, path: &Path) -> Vec<Check> {
    let failure = |why: String| Check::failed(format!("cases in {}", path.display()), why);
    let files = match case_files(path) {
        Ok(files) => files,
        Err(error) => return vec![failure(error.to_string())],
    };
    let mut checks = Vec::new();
    for file in &files {
        let case = Case::read(file).map(|case| match case.operator() {
            old @ Operator::GroupedMatmulV4 if !device.offers(old) => case.for_version(Operator::GroupedMatmulV5),
            _ => case,
        });
        checks.push(run(device, &file.file_stem().unwrap_or_default().to_string_lossy(), case, |error| match error {
            Error::Missing { .. } => Outcome::NotOffered,
            _ if error.is_not_implemented() => Outcome::NotRun,
            _ => Outcome::Failed,
        }));
    }
    if !checks.iter().any(|check| matches!(check.outcome, Outcome::Passed | Outcome::Failed)) {
        checks.push(failure(format!("no case was run, of {} .safetensors files", files.len())));
    }
    checks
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

fn run(device: &Device, name: &str, case: acl::Result<Case>, judge: impl FnOnce(&Error) -> Outcome) -> Check {
    // A fault ends its stream, so each case has its own.
    let check = |case: Case| Ok(Some(case.check(&Stream::new(device)?)?).filter(|_| !case.expects_refusal()));
    guarded(name, |name| {
        let result: acl::Result<_> = case.and_then(check);
        let outcome = result.as_ref().map_or_else(judge, |_| Outcome::Passed);
        Check { outcome, ..Check::of(name, result) }
    })
}
