//! Where Hugging Face's and ModelScope's clients keep models, and how much of one a folder holds.

use std::fs;
use std::path::{Path, PathBuf};

use super::HubId;
use crate::checkpoint::files::{self, Listing};
use crate::checkpoint::weights::Index;

/// The roots of the caches.
#[derive(Debug)]
pub(super) struct Caches {
    pub hugging_face: PathBuf,
    pub modelscope: PathBuf,
}

impl Caches {
    /// Follows the variables that each client follows. `home` is the user's home folder.
    pub fn new(variable: impl Fn(&str) -> Option<PathBuf>, home: &Path) -> Self {
        // The Python clients expand a tilde that the shell has left, as in a Dockerfile.
        let path =
            |name| variable(name).map(|path| path.strip_prefix("~").map_or(path.clone(), |rest| home.join(rest)));
        let hugging_face = path("HF_HUB_CACHE")
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(path("HF_HOME")?.join("hub")))
            .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or_else(|| home.join(".cache")).join("huggingface/hub"));
        Self { hugging_face, modelscope: path("MODELSCOPE_CACHE").unwrap_or_else(|| home.join(".cache/modelscope")) }
    }

    pub fn hugging_face_copy(&self, id: &HubId) -> Option<PathBuf> {
        snapshot(&self.hugging_face.join(format!("models--{}--{}", id.owner, id.name)))
    }

    /// Every folder that holds some of the model, Hugging Face's first.
    pub fn copies(&self, id: &HubId) -> Vec<PathBuf> {
        let mut copies = Vec::from_iter(self.hugging_face_copy(id));
        // ModelScope's layout, and whether `hub` is part of its root, have changed between releases.
        for models in ["models", "hub/models", "hub", ""].map(|level| self.modelscope.join(level)) {
            copies.extend(snapshot(&models.join(format!("{}--{}", id.owner, id.name))));
            for name in [id.name.replace('.', "___"), id.name.clone()] {
                let dir = models.join(&id.owner).join(name);
                copies.extend(snapshot(&dir).or_else(|| dir.is_dir().then_some(dir)));
            }
        }
        copies
    }
}

/// The folder of the main revision in a cache's folder for one model, or of its only revision.
pub(super) fn snapshot(repo: &Path) -> Option<PathBuf> {
    let snapshots: Vec<_> = repo
        .join("snapshots")
        .read_dir()
        .ok()?
        .flatten()
        .map(|entry| entry.path())
        .filter(|dir| dir.is_dir())
        .collect();
    let referenced = |branch: &str| {
        let commit = fs::read_to_string(repo.join("refs").join(branch)).unwrap_or_else(|_| branch.into());
        snapshots.iter().find(|dir| dir.file_name().is_some_and(|name| name == commit.trim()))
    };
    let only = snapshots.first().filter(|_| snapshots.len() == 1);
    referenced("main").or_else(|| referenced("master")).or(only).cloned()
}

/// Whether the config and every weight file are there. Clients give a file its name only once it is whole.
pub(super) fn has_model(dir: &Path) -> bool {
    let has = |name: &str| dir.join(name).is_file();
    let has_weights = match Listing::among(&files::list(dir)) {
        Some(Listing::Single(name)) => has(name),
        Some(Listing::Index(name)) => {
            Index::read(&dir.join(name)).is_ok_and(|index| index.shards().into_iter().all(has))
        }
        None => false,
    };
    has(files::CONFIG) && has_weights
}

pub(super) fn has_tokenizer(dir: &Path) -> bool {
    dir.join(files::TOKENIZER).is_file() && dir.join(files::TOKENIZER_CONFIG).is_file()
}
