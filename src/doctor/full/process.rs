//! Runs one process of the full examination, and sees how it ends.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use crate::doctor::log::Progress;
use crate::{Error, Result};

const POLL: Duration = Duration::from_millis(20);
/// A process that is stuck in a driver may not die even when killed.
const TIME_TO_DIE: Duration = Duration::from_secs(5);
const KEPT_OUTPUT: u64 = 2000;

pub(super) struct Ending {
    /// `Err` with the limit, if it was killed.
    status: std::result::Result<ExitStatus, Duration>,
    last_output: String,
}

impl Ending {
    pub fn is_clean(&self) -> bool {
        self.status.is_ok_and(|status| status.success())
    }

    pub fn is_hang(&self) -> bool {
        self.status.is_err()
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.status {
            Ok(status) => write!(f, "a crash: the process ended with {status}")?,
            Err(limit) => write!(f, "a hang: the process made no progress in {limit:?}, and was killed")?,
        }
        if self.last_output.is_empty() { Ok(()) } else { write!(f, ". Its last output:\n{}", self.last_output) }
    }
}

/// Hands `progress` to `command` through `file`, and takes it back.
pub(super) fn run(
    mut command: Command,
    progress: Progress,
    file: &Path,
    limit: Duration,
) -> Result<(Progress, Ending)> {
    let folder = file.parent().unwrap_or(file);
    let run = |command: &mut Command| -> io::Result<_> {
        progress.save(file)?;
        let mut output = tempfile::tempfile_in(folder)?;
        // Its temporary files go where they are removed even if it crashes.
        command.env("TMPDIR", folder).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
        let status = watch(&mut command.spawn()?, file, limit)?.ok_or(limit);
        Ok((Progress::read(file)?, Ending { status, last_output: tail(&mut output)? }))
    };
    run(&mut command).map_err(|cause| {
        let (program, folder) = (command.get_program().display(), folder.display());
        Error::Unsupported(format!("cannot run {program} with its files in {folder}: {cause}"))
    })
}

/// `None` if `file` stayed the same for `limit`, and the process was killed.
fn watch(child: &mut Child, file: &Path, limit: Duration) -> io::Result<Option<ExitStatus>> {
    let (mut seen, mut since) = (Vec::new(), Instant::now());
    while since.elapsed() < limit {
        thread::sleep(POLL);
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        if let Some(changed) = fs::read(file).ok().filter(|now| *now != seen) {
            (seen, since) = (changed, Instant::now());
        }
    }
    child.kill()?;
    let killed = Instant::now();
    while child.try_wait()?.is_none() && killed.elapsed() < TIME_TO_DIE {
        thread::sleep(POLL);
    }
    Ok(None)
}

fn tail(output: &mut File) -> io::Result<String> {
    output.seek(SeekFrom::Start(output.metadata()?.len().saturating_sub(KEPT_OUTPUT)))?;
    let mut bytes = Vec::new();
    output.take(KEPT_OUTPUT).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).trim().into())
}
