//! Downloading a model from the Hugging Face hub into its standard cache.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{fs, iter, thread};

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};

use super::{HubId, variable};
use crate::checkpoint::files::Listing;
use crate::checkpoint::weights::{Index, explain_weight_files};
use crate::checkpoint::{Config, Error, Result, files};

const DEFAULT_PATIENCE: Duration = Duration::from_secs(60);
const OTHER_WAYS: &str = "set HF_ENDPOINT to a mirror, or download the model another way and give its folder";
const OPTIONAL_FILES: [&str; 6] = [
    files::GENERATION_CONFIG,
    files::CHAT_TEMPLATE,
    files::TOOL_CHAT_TEMPLATE,
    files::SPECIAL_TOKENS,
    files::TOKENIZER_CONFIG,
    files::TOKENIZER,
];

/// How to reach the hub.
#[derive(Clone)]
pub(super) struct Hub {
    pub endpoint: String,
    /// Without one, the client takes the token that `hf auth login` saved.
    pub token: Option<String>,
    /// How long the hub may stay silent.
    pub patience: Duration,
}

enum Report {
    Bytes { done: u64, total: u64 },
    Alive,
    Finished(Result<PathBuf>),
}

impl Hub {
    pub fn from_env() -> Self {
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: variable("HF_TOKEN"),
            patience: seconds.filter(|&seconds| seconds > 0).map_or(DEFAULT_PATIENCE, Duration::from_secs),
        }
    }

    /// Fetches what `cache` lacks of one revision, and gives that revision's folder.
    pub fn download(
        &self,
        id: &HubId,
        revision: &str,
        cache: &Path,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<PathBuf> {
        // The client has no timeouts, so it runs on a thread that can be given up on, and that stops at its next file.
        let (sender, reports) = mpsc::channel();
        let (hub, model, revision, cache) = (self.clone(), id.clone(), revision.to_owned(), cache.to_owned());
        let work = move || {
            let result = Download::new(&hub, model, cache, sender.clone()).and_then(|download| download.run(&revision));
            sender.send(Report::Finished(result)).ok();
        };
        thread::Builder::new().name("download".into()).spawn(work).map_err(|cause| failed(id, cause.to_string()))?;
        loop {
            match reports.recv_timeout(self.patience) {
                Ok(Report::Bytes { done, total }) => progress(done, total),
                Ok(Report::Alive) => {}
                Ok(Report::Finished(result)) => return result,
                Err(RecvTimeoutError::Timeout) => {
                    let silence = format!("{} sent nothing for {:?}", self.endpoint, self.patience);
                    return Err(failed(id, format!("{silence}; try again, {OTHER_WAYS}")));
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(failed(id, format!("the hub client stopped; try again, {OTHER_WAYS}")));
                }
            }
        }
    }
}

struct Download {
    id: HubId,
    repo: HFRepositorySync<RepoTypeModel>,
    reports: Sender<Report>,
}

impl Download {
    fn new(hub: &Hub, id: HubId, cache: PathBuf, reports: Sender<Report>) -> Result<Self> {
        let mut client = HFClient::builder().endpoint(&hub.endpoint).cache_dir(cache);
        if let Some(token) = &hub.token {
            client = client.token(token);
        }
        let client = client.build_sync().map_err(|cause| explain(&id, &cause))?;
        Ok(Self { repo: client.model(&id.owner, &id.name), id, reports })
    }

    fn run(&self, revision: &str) -> Result<PathBuf> {
        let sizes = self.list(revision)?;
        let has = |name: &str| sizes.contains_key(name);
        let hub_dir = PathBuf::from(self.id.to_string());
        let names = sizes.keys().cloned().collect();
        let listing = Listing::among(&names).ok_or_else(|| explain_weight_files(&hub_dir, &names))?;
        let size = |name: &str| {
            let absent = || Error::missing_file(&hub_dir.join(name), "the hub's copy of this model is incomplete");
            sizes.get(name).copied().ok_or_else(absent)
        };

        // The config comes first, so that an unsupported model costs no weights. It also fixes the commit.
        let config = self.fetch(files::CONFIG, size(files::CONFIG)?, revision, None)?;
        let dir = config.parent().unwrap_or(&config).to_owned();
        let commit = dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
        for name in
            files::modelslim_description(&names).into_iter().chain([files::GPTQ_CONFIG]).filter(|name| has(name))
        {
            self.fetch(name, size(name)?, &commit, None)?;
        }
        Config::from_file(&config)?;

        // The weights come last, so that a folder that has them all has everything.
        let mut wanted: Vec<_> = OPTIONAL_FILES.into_iter().filter(|name| has(name)).map(String::from).collect();
        match listing {
            Listing::Single(name) => wanted.push(name.into()),
            Listing::Index(name) => {
                let index = self.fetch(name, size(name)?, &commit, None)?;
                wanted.extend(Index::read(&index)?.shards().into_iter().map(String::from));
            }
        }
        let total = wanted.iter().try_fold(0u64, |sum, name| size(name).map(|size| sum.saturating_add(size)))?;
        let mut done = 0;
        for name in wanted {
            let size = size(&name)?;
            self.report(Report::Bytes { done, total })?;
            self.fetch(&name, size, &commit, Some(Share { before: done, size, total }))?;
            done += size;
        }
        self.report(Report::Bytes { done, total })?;
        Ok(dir)
    }

    /// Each file's size, by name.
    fn list(&self, revision: &str) -> Result<BTreeMap<String, u64>> {
        let entries = self.repo.list_tree().revision(revision).recursive(true).send();
        let entries = entries.map_err(|cause| explain(&self.id, &cause))?.into_iter();
        Ok(entries
            .filter_map(|entry| match entry {
                RepoTreeEntry::File { path, size, .. } => Some((path, size)),
                _ => None,
            })
            .collect())
    }

    fn fetch(&self, name: &str, size: u64, revision: &str, share: Option<Share>) -> Result<PathBuf> {
        let relay = Progress::new(Relay { reports: self.reports.clone(), share });
        let path = loop {
            self.report(Report::Alive)?;
            match self.repo.download_file().filename(name).revision(revision).progress(relay.clone()).send() {
                // Another process, such as another rank, is fetching this file, and the client waits only briefly.
                Err(HFError::CacheLockTimeout { .. }) => tracing::info!("waiting for another download of {name}"),
                result => break result.map_err(|cause| explain(&self.id, &cause))?,
            }
        };
        // The client stores whatever body it is sent, an error page included, and would serve it for ever.
        let received = fs::metadata(&path).map_err(|cause| Error::io(&path, cause))?.len();
        if received != size {
            let blob = path.canonicalize().map_err(|cause| Error::io(&path, cause))?;
            fs::remove_file(&blob).map_err(|cause| Error::io(&blob, cause))?;
            fs::remove_file(&path).ok();
            return Err(failed(
                &self.id,
                format!("{name} arrived with {received} bytes in place of {size}; try again"),
            ));
        }
        Ok(path)
    }

    fn report(&self, report: Report) -> Result<()> {
        self.reports.send(report).map_err(|_| failed(&self.id, "the caller stopped waiting".into()))
    }
}

/// Where one file's bytes lie in the whole download.
struct Share {
    before: u64,
    size: u64,
    total: u64,
}

struct Relay {
    reports: Sender<Report>,
    share: Option<Share>,
}

impl ProgressHandler for Relay {
    fn on_progress(&self, event: &ProgressEvent) {
        let bytes = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.first().map(|file| file.bytes_completed)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => Some(*bytes_completed),
            _ => None,
        };
        let report = match (&self.share, bytes) {
            (Some(share), Some(bytes)) => {
                Report::Bytes { done: share.before + bytes.min(share.size), total: share.total }
            }
            _ => Report::Alive,
        };
        self.reports.send(report).ok();
    }
}

fn failed(id: &HubId, reason: String) -> Error {
    Error::Download { model: id.to_string(), reason }
}

fn explain(id: &HubId, error: &HFError) -> Error {
    // The hub answers alike for a model that is private and one that does not exist.
    let not_found = || Error::ModelNotFound {
        model: id.to_string(),
        reason: "it is not a folder, and the hub has no such model or does not allow access; check the name, \
                 and for a private or gated model set HF_TOKEN"
            .into(),
    };
    match error {
        HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => not_found(),
        HFError::Http { context } if matches!(context.status.as_u16(), 401 | 403 | 404) => not_found(),
        HFError::Io(cause) => failed(id, format!("{cause}; check the cache's space and permissions, or set HF_HOME")),
        _ => {
            let root = iter::successors(std::error::Error::source(error), |cause| cause.source()).last();
            let detail = root.map(|root| format!(" ({root})")).unwrap_or_default();
            failed(id, format!("{error}{detail}; try again, {OTHER_WAYS}"))
        }
    }
}
