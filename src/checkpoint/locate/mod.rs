//! From the name that a user gives a model to the folder that holds it.

mod cache;
#[cfg(feature = "hub")]
mod download;
#[cfg(test)]
mod tests;
mod variables;

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use self::cache::Caches;
use self::variables::Variables;
use super::files::Listing;
use super::{Error, Result, files, weights};

/// The folder of a model that is named by a path or by a hub id such as `Qwen/Qwen3-30B-A3B`.
///
/// A path is a model's folder, or a cache's folder for one model. An id is looked up in the Hugging Face and
/// ModelScope caches. If neither has the model, it is downloaded, unless `HF_HUB_OFFLINE` is set or the `hub`
/// feature is off: from ModelScope if `VLLM_USE_MODELSCOPE` is `true`, and else from Hugging Face. The call blocks until then, and may be made inside an async runtime.
///
/// ```
/// let dir = ascend_llm::checkpoint::locate("test-data/tiny-qwen3-moe")?;
/// assert!(dir.join("config.json").is_file());
/// # Ok::<(), ascend_llm::checkpoint::Error>(())
/// ```
///
/// # Errors
/// If there is no such model, the download fails, or the config on the hub is one that is not supported.
pub fn locate(model: impl AsRef<Path>) -> Result<PathBuf> {
    locate_with_progress(model, |_, _| {})
}

/// [`locate`], which calls `progress(done_bytes, total_bytes)` on this thread while it downloads.
///
/// # Errors
/// Those of [`locate`].
pub fn locate_with_progress(model: impl AsRef<Path>, mut progress: impl FnMut(u64, u64)) -> Result<PathBuf> {
    Sources::new(&Variables::from_env()).locate(model.as_ref(), &mut progress)
}

/// The `config.json` of a model that is named as for [`locate`], or by that file. Only what describes the model is downloaded.
pub(crate) fn locate_config(model: &Path) -> Result<PathBuf> {
    Sources::new(&Variables::from_env()).locate_config(model)
}

/// [`locate_with_progress`] for an EAGLE3 head, whose weights may be in `pytorch_model.bin` and which has no tokenizer.
///
/// # Errors
/// Those of [`locate`], and if the config on the hub is not that of an EAGLE3 head.
pub fn locate_draft_model(head: impl AsRef<Path>, mut progress: impl FnMut(u64, u64)) -> Result<PathBuf> {
    Sources { kind: Kind::DraftHead, ..Sources::new(&Variables::from_env()) }.locate(head.as_ref(), &mut progress)
}

/// What is looked for, which decides the files that make it up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Model,
    DraftHead,
}

impl Kind {
    fn listing(self, names: &BTreeSet<String>) -> Option<Listing<'_>> {
        let is_torch = self == Self::DraftHead && names.contains(files::TORCH_WEIGHTS);
        Listing::among(names).or(is_torch.then_some(Listing::Single(files::TORCH_WEIGHTS)))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Hub {
    HuggingFace,
    ModelScope,
}

impl Hub {
    fn main_branch(self) -> &'static str {
        match self {
            Self::HuggingFace => "main",
            Self::ModelScope => "master",
        }
    }
}

/// The places where a model can be.
struct Sources {
    kind: Kind,
    caches: Caches,
    hub: Hub,
    /// `None` when offline.
    #[cfg(feature = "hub")]
    downloader: Option<download::Downloader>,
}

impl Sources {
    fn new(variables: &Variables) -> Self {
        let hub =
            if variables.switch("VLLM_USE_MODELSCOPE") == Some(true) { Hub::ModelScope } else { Hub::HuggingFace };
        Self {
            kind: Kind::Model,
            caches: Caches::new(variables),
            hub,
            #[cfg(feature = "hub")]
            downloader: download::Downloader::new(hub, variables),
        }
    }

    /// Whether no cache knows the id, and its owner is a folder here.
    fn is_mistyped_path(&self, id: &HubId) -> bool {
        self.caches.copies(self.hub, id).is_empty()
            && !self.caches.repo(self.hub, id).is_dir()
            && Path::new(&id.owner).is_dir()
    }

    fn locate_config(&self, model: &Path) -> Result<PathBuf> {
        if model.is_file() && model.extension().is_none_or(|end| end != "gguf") {
            return Ok(model.into());
        }
        if let Some(id) = model.to_str().and_then(HubId::parse).filter(|_| !model.exists()) {
            let mut configs = self.caches.copies(self.hub, &id).into_iter().map(|dir| dir.join(files::CONFIG));
            if let Some(config) = configs.find(|config| config.is_file()) {
                return Ok(config);
            }
            #[cfg(feature = "hub")]
            if let Some(downloader) = self.downloader.as_ref().filter(|_| !self.is_mistyped_path(&id)) {
                return Ok(downloader.download_settings(&id, &self.caches.repo(self.hub, &id))?.join(files::CONFIG));
            }
        }
        Ok(self.locate(model, &mut |_, _| {})?.join(files::CONFIG))
    }

    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    fn locate(&self, model: &Path, progress: &mut dyn FnMut(u64, u64)) -> Result<PathBuf> {
        let not_found =
            |reason: &str| Error::ModelNotFound { model: model.display().to_string(), reason: reason.into() };
        match model.metadata() {
            Ok(found) if found.is_dir() => {
                if files::is_present(&model.join(files::CONFIG)) || !model.join("snapshots").is_dir() {
                    return Ok(model.into());
                }
                let reason = "this cache folder has no main revision; give one of the folders in its `snapshots`";
                return cache::named_snapshot(model).ok_or_else(|| not_found(reason));
            }
            Ok(_) if model.extension().is_some_and(|end| end == "gguf") => {
                return Err(weights::gguf_unsupported(model));
            }
            Ok(_) => return Err(not_found("it is a file; give the folder that holds config.json and the weights")),
            Err(cause) if cause.kind() == std::io::ErrorKind::PermissionDenied => return Err(Error::io(model, cause)),
            Err(_) => {}
        }
        let Some(id) = model.to_str().and_then(HubId::parse) else {
            return Err(not_found(
                "there is no such folder; give a model's folder, or a hub id such as Qwen/Qwen3-0.6B",
            ));
        };

        let (copies, repo) = (self.caches.copies(self.hub, &id), self.caches.repo(self.hub, &id));
        let mut usable = copies.iter().filter(|dir| cache::has_model(dir, self.kind));
        // The weights are of use without a tokenizer.
        if let Some(dir) = usable.clone().find(|dir| cache::has_tokenizer(dir)).or_else(|| usable.next()) {
            // transformers fetches only the files that it is asked for, so a copy may lack the others.
            #[cfg(feature = "hub")]
            if let Some(downloader) = &self.downloader
                && self.kind == Kind::Model
                && let Ok(revision) = dir.strip_prefix(repo.join("snapshots"))
                && let Err(error) = downloader.complete(&id, &repo, &revision.to_string_lossy(), progress)
            {
                tracing::warn!(
                    "the cached model may lack its tokenizer, chat template or generation config, and is used as it \
                     is (HF_HUB_OFFLINE=1 skips this check): {error}"
                );
            }
            return Ok(dir.clone());
        }
        if self.is_mistyped_path(&id) {
            let hint = "if a hub id was meant, run this from another folder";
            return Err(not_found(&format!("the folder {} has no {}; {hint}", id.owner, id.name)));
        }
        #[cfg(feature = "hub")]
        if let Some(downloader) = &self.downloader {
            return downloader.download(&id, self.kind, &repo, progress);
        }
        let (Caches { hugging_face, modelscope }, snapshots) = (&self.caches, repo.join("snapshots"));
        let state = match copies.first() {
            Some(partial) => format!("its download in {} is incomplete", partial.display()),
            None if snapshots.is_dir() => format!("no revision in {} is its main branch", snapshots.display()),
            None => format!("it is not a folder, nor cached in {} or {}", hugging_face.display(), modelscope.display()),
        };
        let fix = if cfg!(feature = "hub") { "unset HF_HUB_OFFLINE" } else { "build with the `hub` feature" };
        Err(not_found(&format!("{state}; {fix} to download it, or give its folder")))
    }
}

/// `owner/name`.
#[derive(Debug, Clone)]
struct HubId {
    owner: String,
    name: String,
}

impl HubId {
    /// `None` for what the hub would not accept, which covers most paths.
    fn parse(text: &str) -> Option<Self> {
        let is_valid = |part: &str| {
            (1..=96).contains(&part.len())
                && part.chars().all(|symbol| symbol.is_ascii_alphanumeric() || "-_.".contains(symbol))
                && !(part.starts_with(['.', '-']) || part.ends_with(['.', '-']))
                && !(part.contains("--") || part.contains(".."))
        };
        let (owner, name) = text.split_once('/')?;
        (is_valid(owner) && is_valid(name)).then(|| Self { owner: owner.into(), name: name.into() })
    }
}

impl fmt::Display for HubId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)
    }
}
