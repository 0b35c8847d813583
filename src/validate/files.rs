//! Opening inputs without blocking, and writing outputs whole or not at all.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::Mmap;

use crate::checkpoint::LFS_POINTER_START;
use crate::{Error, Result};

pub(super) fn refusal(path: &Path, problem: impl Into<String>) -> Error {
    Error::BadGolden { path: path.into(), problem: problem.into() }
}

pub(super) fn map(path: &Path) -> Result<Mmap> {
    let unreadable = |cause| refusal(path, format!("cannot be read: {cause}"));
    // Looked at before it is opened, because opening a named pipe blocks.
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        return Err(refusal(path, "is not a regular file"));
    }
    let file = File::open(path).map_err(unreadable)?;
    // SAFETY: the map is read-only, and the callers document that the file must not change while they read it.
    let map = unsafe { Mmap::map(&file) }.map_err(unreadable)?;
    if map.starts_with(LFS_POINTER_START) {
        return Err(refusal(path, "is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"));
    }
    Ok(map)
}

/// `path` with its links followed, whether or not the file exists yet.
pub(super) fn resolve(path: &Path) -> PathBuf {
    let through_folder =
        || Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?));
    path.canonicalize().ok().or_else(through_folder).unwrap_or_else(|| path.into())
}

/// A file that takes its name on [`commit`](Self::commit), and leaves nothing behind if dropped before.
pub(super) struct PendingFile {
    file: File,
    temporary: PathBuf,
    path: PathBuf,
}

impl PendingFile {
    pub(super) fn create(path: &Path) -> Result<Self> {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let failed = |cause| Error::Write { path: path.into(), cause };
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(failed(io::Error::other("it exists and is not a regular file")));
        }
        let path = resolve(path);
        let suffix = format!("{}-{}.partial", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let temporary = path.with_added_extension(suffix);
        Ok(Self { file: File::create(&temporary).map_err(failed)?, temporary, path })
    }

    pub(super) fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let written = self.file.seek(SeekFrom::Start(offset as u64)).and_then(|_| self.file.write_all(bytes));
        written.map_err(|cause| self.failure(cause))
    }

    pub(super) fn commit(self) -> Result<()> {
        self.file.sync_all().and_then(|()| fs::rename(&self.temporary, &self.path)).map_err(|cause| self.failure(cause))
    }

    fn failure(&self, cause: io::Error) -> Error {
        Error::Write { path: self.path.clone(), cause }
    }
}

impl Drop for PendingFile {
    fn drop(&mut self) {
        // After a commit there is nothing to remove.
        let _ = fs::remove_file(&self.temporary);
    }
}
