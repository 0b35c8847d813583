//! Where Hugging Face's and ModelScope's clients keep models, and how much of one a folder holds.

use std::fs;
use std::path::{Path, PathBuf};

use super::variables::Variables;
use super::{Hub, HubId, Kind};
use crate::checkpoint::files::{self, Listing};
use crate::checkpoint::weights::Index;

/// The roots of the caches.
#[derive(Debug)]
pub(super) struct Caches {
    pub hugging_face: PathBuf,
    pub modelscope: PathBuf,
}

impl Caches {
    pub fn new(variables: &Variables) -> Self {
        let named = variables.path("HF_HUB_CACHE").or_else(|| variables.path("HUGGINGFACE_HUB_CACHE"));
        Self {
            hugging_face: named.unwrap_or_else(|| variables.hugging_face_home().join("hub")),
            modelscope: variables.path("MODELSCOPE_CACHE").unwrap_or_else(|| variables.home.join(".cache/modelscope")),
        }
    }

    /// The folder in which a hub's client keeps all revisions of a model.
    pub fn repo(&self, hub: Hub, id: &HubId) -> PathBuf {
        match hub {
            Hub::HuggingFace => self.hugging_face.join(format!("models--{}--{}", id.owner, id.name)),
            Hub::ModelScope => self.modelscope.join(format!("models/{}--{}", id.owner, id.name)),
        }
    }

    /// Every folder that holds some of the model's main branch, those from the `preferred` hub first.
    pub fn copies(&self, preferred: Hub, id: &HubId) -> Vec<PathBuf> {
        let mut copies = Vec::new();
        // ModelScope's layout, and whether `hub` is part of its root, have changed between releases.
        for models in ["models", "hub/models", "hub", ""].map(|level| self.modelscope.join(level)) {
            copies.extend(snapshot(&models.join(format!("{}--{}", id.owner, id.name)), Hub::ModelScope));
            for name in [id.name.replace('.', "___"), id.name.clone()] {
                let dir = models.join(&id.owner).join(name);
                let is_flat = dir.is_dir() && !dir.join("snapshots").is_dir();
                copies.extend(snapshot(&dir, Hub::ModelScope).or(is_flat.then_some(dir)));
            }
        }
        if let Some(dir) = snapshot(&self.repo(Hub::HuggingFace, id), Hub::HuggingFace) {
            copies.insert(if preferred == Hub::HuggingFace { 0 } else { copies.len() }, dir);
        }
        copies
    }
}

/// The folder of the main branch in a cache's folder for one model.
pub(super) fn snapshot(repo: &Path, hub: Hub) -> Option<PathBuf> {
    let branch = hub.main_branch();
    let revision = fs::read_to_string(repo.join("refs").join(branch)).unwrap_or_else(|_| branch.into());
    let snapshots = repo.join("snapshots");
    let dir = snapshots.join(files::list(&snapshots).get(revision.trim())?);
    dir.is_dir().then_some(dir)
}

/// What a user means who gives a cache's folder for one model: its main branch, or its only revision if that is not
/// known to be of another branch.
pub(super) fn named_snapshot(repo: &Path) -> Option<PathBuf> {
    let only = || {
        let snapshots = repo.join("snapshots");
        let mut dirs = files::list(&snapshots).into_iter().map(|name| snapshots.join(name)).filter(|dir| dir.is_dir());
        dirs.next().filter(|_| dirs.next().is_none() && files::list(&repo.join("refs")).is_empty())
    };
    snapshot(repo, Hub::HuggingFace).or_else(|| snapshot(repo, Hub::ModelScope)).or_else(only)
}

/// Whether the config and every weight file are there. Clients give a file its name only once it is whole.
pub(super) fn has_model(dir: &Path, kind: Kind) -> bool {
    let has = |name: &str| dir.join(name).is_file();
    let has_weights = match kind.listing(&files::list(dir)) {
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
