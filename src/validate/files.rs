//! Opening inputs without blocking, and writing outputs whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use tempfile::TempPath;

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

/// Whether writing to `output` would replace `input`, or a file in that folder other than a web page.
pub(super) fn would_replace(output: &Path, input: &Path) -> bool {
    let output = resolve(output);
    // A hub cache's files are links out of the model's folder.
    let mut children = input.read_dir().into_iter().flatten().flatten();
    let is_inside = output.starts_with(resolve(input)) || children.any(|child| resolve(&child.path()) == output);
    output == resolve(input) || (is_inside && output.exists() && output.extension().is_none_or(|kind| kind != "html"))
}

/// A file that has no name until [`commit`](Self::commit), so that nothing is left of it however the process ends.
pub(super) struct PendingFile {
    file: File,
    path: PathBuf,
}

impl PendingFile {
    pub(super) fn create(path: &Path) -> Result<Self> {
        let failed = |cause| Error::Write { path: path.into(), cause };
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(failed(io::Error::other("it exists and is not a regular file")));
        }
        let path = resolve(path);
        let folder = folder_of(&path);
        let file = unnamed::create(folder).or_else(|_| tempfile::tempfile_in(folder)).map_err(failed)?;
        Ok(Self { file, path })
    }

    pub(super) fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let written = self.file.seek(SeekFrom::Start(offset as u64)).and_then(|_| self.file.write_all(bytes));
        written.map_err(|cause| Error::Write { path: self.path.clone(), cause })
    }

    /// Replaces any file of its name, and takes on that one's permissions.
    pub(super) fn commit(self) -> Result<()> {
        let permissions = self.path.metadata().ok().map(|existing| existing.permissions());
        let committed = if permissions.is_none() && self.link(&self.path, None).is_ok() {
            Ok(())
        } else {
            self.beside(permissions.as_ref()).and_then(|temporary| Ok(temporary.persist(&self.path)?))
        };
        committed.map_err(|cause| Error::Write { path: self.path, cause })
    }

    /// Replaces nothing: if its name is taken, it gets the first of `name-2.ext`, `name-3.ext` and so on that is free.
    pub(super) fn commit_as_new(self) -> Result<PathBuf> {
        let mut path = self.path.clone();
        for number in 2.. {
            let named = self.link(&path, None).or_else(|error| match error.kind() {
                io::ErrorKind::AlreadyExists => Err(error),
                _ => Ok(self.beside(None)?.persist_noclobber(&path)?),
            });
            match named {
                Ok(()) => break,
                Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => return Err(Error::Write { path, cause }),
                Err(_) => {}
            }
            let mut name = self.path.file_stem().unwrap_or_default().to_owned();
            name.push(format!("-{number}"));
            name.extend(self.path.extension().into_iter().flat_map(|extension| [".".as_ref(), extension]));
            path.set_file_name(name);
        }
        Ok(path)
    }

    fn link(&self, path: &Path, permissions: Option<&Permissions>) -> io::Result<()> {
        permissions.map_or(Ok(()), |permissions| self.file.set_permissions(permissions.clone()))?;
        self.file.sync_all()?;
        unnamed::link(&self.file, path)
    }

    /// Its contents under a temporary name. They are copied where the file system cannot name a file, as on NFS.
    fn beside(&self, permissions: Option<&Permissions>) -> io::Result<TempPath> {
        let (mut builder, folder) = (tempfile::Builder::new(), folder_of(&self.path));
        let builder = builder.suffix(".partial");
        if let Ok(linked) = builder.make_in(folder, |path| self.link(path, permissions)) {
            return Ok(linked.into_temp_path());
        }
        // `tempfile` would make it private.
        let (mut copy, path) = builder.make_in(folder, |path| File::create_new(path))?.into_parts();
        permissions.map_or(Ok(()), |permissions| copy.set_permissions(permissions.clone()))?;
        (&self.file).rewind()?;
        io::copy(&mut &self.file, &mut copy)?;
        copy.sync_all()?;
        Ok(path)
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsRawFd;
    use std::path::Path;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    pub(super) fn create(folder: &Path) -> io::Result<File> {
        Ok(rustix::fs::open(folder, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::from(0o666))?.into())
    }

    pub(super) fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use std::fs::File;
    use std::io;
    use std::path::Path;

    pub(super) fn create(_: &Path) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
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
        let pending = PendingFile::create(&path).unwrap();
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        drop(pending);

        File::create(&ordinary).unwrap();
        PendingFile::create(&path).unwrap().commit().unwrap();
        assert_eq!(mode(&path), mode(&ordinary));

        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
        PendingFile::create(&path).unwrap().commit().unwrap();
        assert_eq!((mode(&path), folder.path().read_dir().unwrap().count()), (0o640, 2));
    }

    #[test]
    fn a_new_file_takes_the_next_free_name_also_where_it_must_be_copied() {
        let folder = tempfile::tempdir().unwrap();
        let names = ["case.bin", "case-2.bin", "case-3.bin"];
        for (index, name) in names.into_iter().enumerate() {
            let mut pending = PendingFile::create(&folder.path().join(names[0])).unwrap();
            if index == 1 {
                // One that has been unlinked cannot be named again.
                pending.file = tempfile::NamedTempFile::new().unwrap().into_file();
            }
            pending.write_at(0, name.as_bytes()).unwrap();
            assert!(pending.commit_as_new().unwrap().ends_with(name));
        }
        assert_eq!(names.map(|name| fs::read_to_string(folder.path().join(name)).unwrap()), names);
        assert_eq!(folder.path().read_dir().unwrap().count(), names.len());
    }
}
