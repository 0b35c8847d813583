//! Opening inputs without blocking, and writing outputs whole or not at all.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use tempfile::NamedTempFile;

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
    file: NamedTempFile,
    path: PathBuf,
}

impl PendingFile {
    pub(super) fn create(path: &Path) -> Result<Self> {
        let failed = |cause| Error::Write { path: path.into(), cause };
        let existing = path.metadata().ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return Err(failed(io::Error::other("it exists and is not a regular file")));
        }
        let path = resolve(path);
        // `tempfile` would make it private. It gets the permissions of any new file, or of the one that it replaces.
        let create = |temporary: &Path| File::create_new(temporary);
        let folder = path.parent().unwrap_or(&path);
        let file = tempfile::Builder::new().suffix(".partial").make_in(folder, create).map_err(failed)?;
        if let Some(existing) = existing {
            file.as_file().set_permissions(existing.permissions()).map_err(failed)?;
        }
        Ok(Self { file, path })
    }

    pub(super) fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let file = self.file.as_file_mut();
        let written = file.seek(SeekFrom::Start(offset as u64)).and_then(|_| file.write_all(bytes));
        written.map_err(|cause| Error::Write { path: self.path.clone(), cause })
    }

    pub(super) fn commit(self) -> Result<()> {
        let Self { file, path } = self;
        let renamed = file.as_file().sync_all().and_then(|()| Ok(file.persist(&path)?));
        renamed.map(drop).map_err(|cause| Error::Write { path, cause })
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_file_appears_only_when_committed_and_with_ordinary_permissions() {
        let folder = tempfile::tempdir().unwrap();
        let [path, ordinary] = ["report.html", "ordinary"].map(|name| folder.path().join(name));
        let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
        drop(PendingFile::create(&path).unwrap());
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);

        File::create(&ordinary).unwrap();
        PendingFile::create(&path).unwrap().commit().unwrap();
        assert_eq!(mode(&path), mode(&ordinary));

        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
        PendingFile::create(&path).unwrap().commit().unwrap();
        assert_eq!((mode(&path), folder.path().read_dir().unwrap().count()), (0o640, 2));
    }
}
