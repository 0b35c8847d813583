//! From the name that a user gives a model to the folder that holds it.

mod cache;
#[cfg(feature = "hub")]
mod hub;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::{env, fmt};

use self::cache::Caches;
use super::{Error, Result, files, weights};

/// The folder of a model that is named by a path or by a hub id such as `Qwen/Qwen3-30B-A3B`.
///
/// A path is a model's folder, or a cache's folder for one model. An id is looked up in the Hugging Face and
/// ModelScope caches. If neither has the model, it is downloaded, unless `HF_HUB_OFFLINE` is set or the `hub`
/// feature is off. The call blocks until then, and may be made inside an async runtime.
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
    Sources::from_env().locate(model.as_ref(), &mut progress)
}

/// The places where a model can be.
struct Sources {
    caches: Caches,
    offline: bool,
    #[cfg(feature = "hub")]
    hub: hub::Hub,
}

impl Sources {
    fn from_env() -> Self {
        let path = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let offline = variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE"));
        Self {
            caches: Caches::new(path, &env::home_dir().unwrap_or_default()),
            offline: offline.is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on")),
            #[cfg(feature = "hub")]
            hub: hub::Hub::from_env(),
        }
    }

    fn locate(&self, model: &Path, progress: &mut dyn FnMut(u64, u64)) -> Result<PathBuf> {
        let not_found =
            |reason: &str| Error::ModelNotFound { model: model.display().to_string(), reason: reason.into() };
        match model.metadata() {
            Ok(found) if found.is_dir() => {
                if files::is_present(&model.join(files::CONFIG)) || !model.join("snapshots").is_dir() {
                    return Ok(model.into());
                }
                let reason = "this cache folder has no main revision; give one of the folders in its `snapshots`";
                return cache::snapshot(model).ok_or_else(|| not_found(reason));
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

        let copies = self.caches.copies(&id);
        let mut usable = copies.iter().filter(|dir| cache::has_model(dir));
        if let Some(whole) = usable.clone().find(|dir| cache::has_tokenizer(dir)) {
            return Ok(whole.clone());
        }
        if let Some(dir) = usable.next() {
            // transformers fetches a tokenizer only when asked for one. The weights are of use without it.
            if self.caches.hugging_face_copy(&id).as_ref() == Some(dir)
                && let Some(commit) = dir.file_name()
                && let Some(Err(error)) = self.download(&id, &commit.to_string_lossy(), progress)
            {
                tracing::warn!("the cached model has no complete tokenizer: {error}");
            }
            return Ok(dir.clone());
        }
        if copies.is_empty() && Path::new(&id.owner).is_dir() {
            let hint = "if a hub id was meant, run this from another folder";
            return Err(not_found(&format!("the folder {} has no {}; {hint}", id.owner, id.name)));
        }
        self.download(&id, "main", progress).unwrap_or_else(|| {
            let Caches { hugging_face, modelscope } = &self.caches;
            let state = match copies.first() {
                Some(partial) => format!("its download in {} is incomplete", partial.display()),
                None => {
                    format!("it is not a folder, nor cached in {} or {}", hugging_face.display(), modelscope.display())
                }
            };
            let fix = if cfg!(feature = "hub") { "unset HF_HUB_OFFLINE" } else { "build with the `hub` feature" };
            Err(not_found(&format!("{state}; {fix} to download it, or give its folder")))
        })
    }

    /// `None` if downloads are off.
    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    fn download(&self, id: &HubId, revision: &str, progress: &mut dyn FnMut(u64, u64)) -> Option<Result<PathBuf>> {
        if !self.offline {
            #[cfg(feature = "hub")]
            return Some(self.hub.download(id, revision, &self.caches.hugging_face, progress));
        }
        None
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

/// An environment variable, unless it is unset or empty.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
