//! A folder that appears whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::checkpoint::{Error, Result};

/// Files go to a temporary sibling of the folder, which is removed on drop unless it has been renamed.
pub(super) struct Destination {
    target: PathBuf,
    partial: TempDir,
}

impl Destination {
    /// `out` must be absent or empty, and not `input` under any name.
    pub fn begin(out: &Path, input: &Path) -> Result<Self> {
        let (refuse, failed) = (|problem, fix| Error::bad_file(out, problem, fix), |cause| Error::write(out, cause));
        let new_or_empty = "give a new or empty folder";
        let exists = out.symlink_metadata().is_ok();
        let target = match out.canonicalize() {
            Ok(target) => target,
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(failed(cause)),
            Err(_) if exists => return Err(refuse("is a link to nothing", new_or_empty)),
            Err(_) => std::path::absolute(out).map_err(failed)?,
        };
        if input.canonicalize().is_ok_and(|input| input == target) {
            return Err(refuse("is the model being quantised", new_or_empty));
        }
        if target.exists() && !target.is_dir() {
            return Err(refuse("is not a folder", new_or_empty));
        }
        if target.exists() && target.read_dir().map_err(failed)?.next().is_some() {
            return Err(refuse("is not empty", new_or_empty));
        }
        let (parent, name) =
            target.parent().zip(target.file_name()).ok_or_else(|| refuse("has no name", new_or_empty))?;
        fs::create_dir_all(parent).map_err(failed)?;
        let prefix = format!("{}.partial-", name.to_string_lossy());
        // The umask decides who can read the result, as for any new folder.
        let permissions = Permissions::from_mode(0o777);
        let partial =
            tempfile::Builder::new().prefix(&prefix).permissions(permissions).tempdir_in(parent).map_err(failed)?;
        let destination = Self { target, partial };
        // A mount point cannot be replaced, which is better found out before the work than after.
        if exists {
            let (partial, target) = (destination.partial.path(), &destination.target);
            fs::rename(target, partial).map_err(|_| refuse("cannot be replaced", "give a new folder inside it"))?;
            fs::rename(partial, target).and_then(|()| fs::create_dir(partial)).map_err(failed)?;
        }
        Ok(destination)
    }

    /// Makes the file called `name`, has `fill` write it, and waits until it is on disk.
    pub fn create(&self, name: &str, fill: impl FnOnce(&mut File, &Path) -> Result<()>) -> Result<()> {
        let (path, shown) = (self.partial.path().join(name), self.target.join(name));
        let failed = |cause| Error::write(&shown, cause);
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
        let mut file = File::create_new(&path).map_err(failed)?;
        fill(&mut file, &shown)?;
        file.sync_all().map_err(failed)
    }

    pub fn write_json(&self, name: &str, value: &serde_json::Value) -> Result<()> {
        let text = format!("{value:#}\n");
        self.create(name, |file, path| file.write_all(text.as_bytes()).map_err(|cause| Error::write(path, cause)))
    }

    /// Fails, and replaces nothing, if the folder has gained a file in the meantime.
    pub fn finish(self) -> Result<()> {
        fs::rename(&self.partial, &self.target).map_err(|cause| Error::write(&self.target, cause))?;
        let _renamed = self.partial.keep();
        Ok(())
    }
}
