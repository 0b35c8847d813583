//! Writing one revision of a model into a cache, in the layout of the hub's Python client.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::http::{Client, Failure};
use super::remote::RemoteFile;
use super::transfer;
use crate::checkpoint::locate::Hub;
use crate::checkpoint::{Error, Result};

pub(super) struct Snapshot<'a> {
    pub hub: Hub,
    /// The cache's folder for the model.
    pub repo: &'a Path,
    pub revision: &'a str,
}

impl Snapshot<'_> {
    pub fn dir(&self) -> PathBuf {
        self.repo.join("snapshots").join(self.revision)
    }

    /// Waits until no other process or thread downloads this model. The lock ends with the file, or the process.
    pub fn lock(&self) -> Result<File> {
        let path = self.repo.with_file_name(".locks").join(self.repo.file_name().unwrap_or_default());
        let path = path.join("ascend-llm.lock");
        create_parent(&path)?;
        // In a cache that users share, the file may be another's.
        let file = File::create(&path).or_else(|cause| File::open(&path).map_err(|_| cause));
        let locked = file.and_then(|file| match file.try_lock() {
            Ok(()) => Ok(file),
            Err(TryLockError::WouldBlock) => {
                tracing::warn!("waiting for another download into {}", self.repo.display());
                file.lock().map(|()| file)
            }
            Err(TryLockError::Error(cause)) => Err(cause),
        });
        locked.map_err(|cause| Error::write(&path, cause))
    }

    /// Whether each of these files is there, or is known not to be on the hub.
    pub fn settles(&self, names: &[&str]) -> bool {
        // huggingface_hub notes either single files that it did not find, or a commit's whole listing.
        let tree = fs::read(self.repo.join(format!("trees/{}.json", self.revision))).unwrap_or_default();
        let tree: Value = serde_json::from_slice(&tree).unwrap_or_default();
        let is_unlisted = |name: &str| tree["files"].as_object().is_some_and(|files| !files.contains_key(name));
        names.iter().all(|name| self.dir().join(name).is_file() || self.absence(name).exists() || is_unlisted(name))
    }

    pub fn note_absent(&self, name: &str) -> Result<()> {
        let path = self.absence(name);
        create_parent(&path)?;
        fs::write(&path, "").map_err(|cause| Error::write(&path, cause))
    }

    fn absence(&self, name: &str) -> PathBuf {
        self.repo.join(".no_exist").join(self.revision).join(name)
    }

    /// Records that this revision is the main branch.
    pub fn note_main(&self) -> Result<()> {
        if self.revision == self.hub.main_branch() {
            return Ok(());
        }
        // Readers take no lock, so the file appears whole.
        let (path, draft) = (self.repo.join("refs").join(self.hub.main_branch()), self.repo.join(".ref.incomplete"));
        create_parent(&path)?;
        let written = fs::write(&draft, self.revision).and_then(|()| fs::rename(&draft, &path));
        written.map_err(|cause| Error::write(&path, cause))
    }

    /// Adds a file, unless it is there.
    pub fn add(
        &self,
        client: &Client,
        name: &str,
        remote: &RemoteFile,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(), Failure> {
        let path = self.dir().join(name);
        if path.is_file() {
            return Ok(());
        }
        create_parent(&path)?;
        let Some(checksum) = remote.checksum.as_ref().filter(|_| self.hub == Hub::HuggingFace) else {
            return transfer::fetch(client, name, remote, &path, progress);
        };
        // Revisions share a file's content, and each links to it.
        let blob = Path::new("blobs").join(checksum.hex());
        let stored = self.repo.join(&blob);
        if !transfer::holds(&stored, remote) {
            create_parent(&stored)?;
            transfer::fetch(client, name, remote, &stored, progress)?;
        }
        // A link whose file was deleted.
        fs::remove_file(&path).ok();
        let to_repo = "../".repeat(name.split('/').count() + 1);
        // Some file systems have no links.
        let linked = symlink(Path::new(&to_repo).join(blob), &path).or_else(|_| fs::rename(&stored, &path));
        Ok(linked.map_err(|cause| Error::write(&path, cause))?)
    }
}

fn create_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map_err(|cause| Error::write(parent, cause))
}
