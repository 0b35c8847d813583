//! A folder that appears whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::checkpoint::{Error, Result, files};

const NEW_OR_EMPTY: &str = "give a new or empty folder";

/// Files go to a temporary folder, which is removed on drop. It is the sibling of a new folder, and takes its name. It
/// is inside one that exists, which so keeps its owner, its permissions and any shell that is in it.
pub(super) struct Destination {
    target: PathBuf,
    partial: TempDir,
    exists: bool,
}

impl Destination {
    /// `out` must be absent or empty, and not `input` under any name.
    pub fn begin(out: &Path, input: &Path) -> Result<Self> {
        let (refuse, failed) = (|problem, fix| Error::bad_file(out, problem, fix), |cause| Error::write(out, cause));
        let exists = out.symlink_metadata().is_ok();
        let target = match out.canonicalize() {
            Ok(target) => target,
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(failed(cause)),
            Err(_) if exists => return Err(refuse("is a link to nothing", NEW_OR_EMPTY)),
            Err(_) => std::path::absolute(out).map_err(failed)?,
        };
        if input.canonicalize().is_ok_and(|input| input == target) {
            return Err(refuse("is the model being quantised", NEW_OR_EMPTY));
        }
        if target.exists() && !target.is_dir() {
            return Err(refuse("is not a folder", NEW_OR_EMPTY));
        }
        if exists {
            require_empty(&target, None)?;
        }
        let (parent, name) =
            target.parent().zip(target.file_name()).ok_or_else(|| refuse("has no name", NEW_OR_EMPTY))?;
        fs::create_dir_all(parent).map_err(failed)?;
        let prefix = format!("{}.partial-", name.to_string_lossy());
        // The umask decides who can read the result, as for any new folder.
        let permissions = Permissions::from_mode(0o777);
        let home = if exists { &target } else { parent };
        let partial =
            tempfile::Builder::new().prefix(&prefix).permissions(permissions).tempdir_in(home).map_err(failed)?;
        Ok(Self { target, partial, exists })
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
        let failed = |cause| Error::write(&self.target, cause);
        if !self.exists {
            fs::rename(&self.partial, &self.target).map_err(failed)?;
            let _renamed = self.partial.keep();
            return Ok(());
        }
        require_empty(&self.target, Some(self.partial.path()))?;
        // Without its config, a folder is not taken for a model.
        let mut names = Vec::from_iter(files::list(self.partial.path()));
        names.sort_by_key(|name| name == files::CONFIG);
        names
            .iter()
            .try_for_each(|name| fs::rename(self.partial.path().join(name), self.target.join(name)))
            .map_err(failed)
    }
}

fn require_empty(dir: &Path, except: Option<&Path>) -> Result<()> {
    let mut entries = dir.read_dir().map_err(|cause| Error::write(dir, cause))?.flatten();
    match entries.find(|entry| Some(entry.path().as_path()) != except) {
        Some(entry) => {
            Err(Error::bad_file(dir, format!("is not empty: it holds {:?}", entry.file_name()), NEW_OR_EMPTY))
        }
        None => Ok(()),
    }
}
