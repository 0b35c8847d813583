//! Downloading a model from a hub into that hub's standard cache: which files, and in what order.

mod http;
mod hugging_face;
mod modelscope;
mod remote;
mod snapshot;
mod transfer;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use self::http::{Client, Failure};
use self::remote::{RemoteFile, Revision};
use self::snapshot::Snapshot;
use super::variables::Variables;
use super::{Hub, HubId, Kind, cache};
use crate::checkpoint::draft::Eagle3Config;
use crate::checkpoint::files::{self, Listing};
use crate::checkpoint::weights::{Index, explain_weight_files};
use crate::checkpoint::{Config, Error, Result};

/// The files that are read if a model has them.
const OPTIONAL_FILES: [&str; 7] = [
    files::GPTQ_CONFIG,
    files::GENERATION_CONFIG,
    files::CHAT_TEMPLATE,
    files::TOOL_CHAT_TEMPLATE,
    files::SPECIAL_TOKENS,
    files::TOKENIZER_CONFIG,
    files::TOKENIZER,
];

/// Takes the bytes that are done, and the total.
type Progress<'a> = &'a mut dyn FnMut(u64, u64);

pub(super) struct Downloader {
    hub: Hub,
    client: Client,
}

impl Downloader {
    /// `None` when offline.
    pub fn new(hub: Hub, variables: &Variables) -> Option<Self> {
        let offline = variables.switch("HF_HUB_OFFLINE").or_else(|| variables.switch("TRANSFORMERS_OFFLINE"));
        let client = match hub {
            Hub::HuggingFace => hugging_face::client,
            Hub::ModelScope => modelscope::client,
        };
        (offline != Some(true)).then(|| Self { hub, client: client(variables) })
    }

    /// Fetches what the cache's folder `repo` lacks of the main branch, and gives that revision's folder.
    pub fn download(&self, id: &HubId, kind: Kind, repo: &Path, progress: Progress) -> Result<PathBuf> {
        let listed = self.list(&self.client, id, self.hub.main_branch());
        listed
            .and_then(|revision| self.fetch(id, kind, repo, &revision, progress))
            .map_err(|failure| self.explain(id, failure))
    }

    /// Like [`download`](Self::download), for only the files that describe the model.
    pub fn download_settings(&self, id: &HubId, repo: &Path) -> Result<PathBuf> {
        let fetch = || {
            let revision = self.list(&self.client, id, self.hub.main_branch())?;
            let snapshot = Snapshot { hub: self.hub, repo, revision: &revision.name };
            let (_lock, names) = (snapshot.lock()?, revision.files.keys().cloned().collect());
            // The config comes last, so that a folder that has it has the others.
            for name in settings(&names).into_iter().rev() {
                snapshot.add(&self.client, name, remote(id, &revision, name)?, &mut |_| {})?;
            }
            snapshot.note_main()?;
            Ok(snapshot.dir())
        };
        fetch().map_err(|failure| self.explain(id, failure))
    }

    /// Fetches the files that a cached revision lacks beside its weights. Once that is known to be none, the hub is
    /// not asked again.
    pub fn complete(&self, id: &HubId, repo: &Path, revision: &str, progress: Progress) -> Result<()> {
        if (Snapshot { hub: self.hub, repo, revision }).settles(&OPTIONAL_FILES) {
            return Ok(());
        }
        let listed = self.list(&self.client.hasty(), id, revision).map_err(|failure| self.explain(id, failure))?;
        // A folder that is not named for its commit may be of any, and the whole model would go into another.
        if listed.name != revision {
            return Ok(());
        }
        self.fetch(id, Kind::Model, repo, &listed, progress).map(drop).map_err(|failure| self.explain(id, failure))
    }

    fn list(&self, client: &Client, id: &HubId, revision: &str) -> Result<Revision, Failure> {
        let mut revision = match self.hub {
            Hub::HuggingFace => hugging_face::list(client, id, revision),
            Hub::ModelScope => modelscope::list(client, id, revision),
        }?;
        // No name may lead out of the model's folder.
        revision.files.retain(|name, _| name.split('/').all(|part| !matches!(part, "" | "." | "..")));
        Ok(revision)
    }

    fn fetch(
        &self,
        id: &HubId,
        kind: Kind,
        repo: &Path,
        revision: &Revision,
        progress: Progress,
    ) -> Result<PathBuf, Failure> {
        let (hub_dir, names) = (PathBuf::from(id.to_string()), revision.files.keys().cloned().collect());
        let listing = kind.listing(&names).ok_or_else(|| explain_weight_files(&hub_dir, &names))?;
        let (optional, absent): (Vec<_>, Vec<_>) = OPTIONAL_FILES.into_iter().partition(|name| names.contains(*name));

        let snapshot = Snapshot { hub: self.hub, repo, revision: &revision.name };
        let (_lock, dir) = (snapshot.lock()?, snapshot.dir());
        let has_model = cache::has_model(&dir, kind);
        let add = |wanted: &[&str], progress: Progress| -> Result<(), Failure> {
            let mut remotes = Vec::new();
            for &name in wanted {
                let (remote, path) = (remote(id, revision, name)?, dir.join(name));
                // An unfinished download may be that of a client that checks nothing, or on ModelScope of an older commit.
                if !has_model && path.is_file() && !transfer::holds(&path, remote) {
                    fs::remove_file(&path).map_err(|cause| Error::write(&path, cause))?;
                }
                remotes.push((name, remote));
            }
            let total = remotes.iter().fold(0u64, |sum, (_, remote)| sum.saturating_add(remote.size));
            let mut done = 0;
            for (name, remote) in remotes {
                progress(done, total);
                snapshot.add(&self.client, name, remote, &mut |bytes| progress(done + bytes, total))?;
                done = done.saturating_add(remote.size);
            }
            progress(done, total);
            Ok(())
        };

        let mut wanted = if kind == Kind::Model { optional } else { Vec::new() };
        // A copy that `quantize` makes must carry these.
        wanted.extend(names.iter().map(String::as_str).filter(|name| !name.contains('/') && files::is_licence(name)));
        let index;
        if !has_model {
            // The config comes first, so that an unsupported model costs no weights.
            add(&settings(&names), &mut |_, _| {})?;
            match kind {
                Kind::Model => {
                    let config = Config::from_file(dir.join(files::CONFIG))?;
                    // An EAGLE3 head needs it.
                    wanted.extend(config.rotation_file().and_then(|name| names.get(name)).map(String::as_str));
                }
                Kind::DraftHead => drop(Eagle3Config::recognise(&dir.join(files::CONFIG))?),
            }
            // The weights come last, so that a folder that has them all has everything.
            match listing {
                Listing::Single(name) => wanted.push(name),
                Listing::Index(name) => {
                    add(&[name], &mut |_, _| {})?;
                    index = Index::read(&dir.join(name))?;
                    wanted.extend(index.shards());
                }
            }
        }
        snapshot.note_main()?;
        absent.into_iter().try_for_each(|name| snapshot.note_absent(name))?;
        add(&wanted, progress)?;
        Ok(dir)
    }

    fn explain(&self, id: &HubId, failure: Failure) -> Error {
        let (hub, token, other_source) = match self.hub {
            Hub::HuggingFace => {
                ("the hub", "HF_TOKEN", "set HF_ENDPOINT to a mirror or VLLM_USE_MODELSCOPE=true for ModelScope")
            }
            Hub::ModelScope => ("ModelScope", "MODELSCOPE_API_TOKEN", "check MODELSCOPE_ENDPOINT"),
        };
        let model = id.to_string();
        let reason = match failure {
            Failure::Refused => {
                let reason = format!(
                    "it is not a folder, and {hub} has no such model or does not allow access; check the name, and \
                     for a private or gated model set {token}"
                );
                return Error::ModelNotFound { model, reason };
            }
            Failure::Transient(reason) | Failure::Lasting(reason) => {
                format!("{reason}; try again, {other_source}, or download the model another way and give its folder")
            }
            Failure::Local(error @ Error::Write { .. }) => {
                format!("{error}; check the cache's space and permissions, or set HF_HOME or MODELSCOPE_CACHE")
            }
            Failure::Local(error) => return error,
        };
        Error::Download { model, reason }
    }
}

/// The config, and those of `names` that say how the model is quantised.
fn settings(names: &BTreeSet<String>) -> Vec<&str> {
    let others = [files::modelslim_description(names), names.get(files::GPTQ_CONFIG).map(String::as_str)];
    [files::CONFIG].into_iter().chain(others.into_iter().flatten()).collect()
}

fn remote<'a>(id: &HubId, revision: &'a Revision, name: &str) -> Result<&'a RemoteFile> {
    let absent =
        || Error::missing_file(&Path::new(&id.to_string()).join(name), "the hub's copy of this model is incomplete");
    revision.files.get(name).ok_or_else(absent)
}
