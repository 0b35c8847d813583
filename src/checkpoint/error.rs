//! What can be wrong with a checkpoint.

use std::io;
use std::path::{Path, PathBuf};

/// The result of finding or reading a checkpoint.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A checkpoint could not be found, read or used. The message says where, what, and what to do.
///
/// ```
/// use ascend_llm::checkpoint::{Checkpoint, Error};
///
/// let error = Checkpoint::open("no/such/folder").unwrap_err();
/// assert!(matches!(error, Error::MissingFile { path, .. } if path.ends_with("config.json")));
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields hold")]
pub enum Error {
    /// The name is neither a model folder nor a model in a cache or on the hub.
    #[error("cannot find model {model}: {reason}")]
    #[non_exhaustive]
    ModelNotFound { model: String, reason: String },

    /// The hub did not deliver a model.
    #[error("cannot download {model}: {reason}")]
    #[non_exhaustive]
    Download { model: String, reason: String },

    /// The operating system refused to read a file.
    #[error("cannot read {path}: {cause}")]
    #[non_exhaustive]
    Io { path: PathBuf, cause: io::Error },

    /// The operating system refused to write a file.
    #[error("cannot write {path}: {cause}")]
    #[non_exhaustive]
    Write { path: PathBuf, cause: io::Error },

    /// A file that is needed is absent.
    #[error("{path} is missing; {fix}")]
    #[non_exhaustive]
    MissingFile { path: PathBuf, fix: String },

    /// A file is damaged, or is not what its name says.
    #[error("{path} {problem}; {fix}")]
    #[non_exhaustive]
    BadFile { path: PathBuf, problem: String, fix: String },

    /// A key of a JSON file has a value that no model can have.
    #[error("`{key}` in {path} is {value}, but must be {expected}")]
    #[non_exhaustive]
    BadValue { path: PathBuf, key: String, value: String, expected: String },

    /// The checkpoint may be sound, but needs something that this engine does not do.
    #[error("{path}: {what} is not supported; {fix}")]
    #[non_exhaustive]
    Unsupported { path: PathBuf, what: String, fix: String },

    /// The weights lack a tensor that the model needs.
    #[error("{name} is not in {path}; check that config.json and the weights come from one checkpoint")]
    #[non_exhaustive]
    MissingTensor { name: String, path: PathBuf },

    /// A tensor's shape contradicts the config.
    #[error(
        "{name} in {path} is {found:?}, but config.json implies {expected:?}; check that both come from one checkpoint"
    )]
    #[non_exhaustive]
    WrongShape { name: String, path: PathBuf, found: Vec<usize>, expected: Vec<usize> },

    /// A tensor is stored in a type that the model cannot compute with.
    #[error("{name} in {path} is {dtype}, but must be {expected}; check that the config describes its quantisation")]
    #[non_exhaustive]
    WrongDtype { name: String, path: PathBuf, dtype: String, expected: String },

    /// The weights hold a tensor that the model would ignore, so its output would not be the intended one.
    #[error(
        "{name} in {path} has no place in the model that config.json describes (unused tensors: {count}); \
         check that both come from one checkpoint"
    )]
    #[non_exhaustive]
    UnusedTensor { name: String, path: PathBuf, count: usize },

    /// The tokenizer could not encode a text.
    #[error("{path} cannot encode this text: {reason}")]
    #[non_exhaustive]
    Encode { path: PathBuf, reason: String },

    /// The chat template refused a conversation, failed on it, or went past a limit.
    #[error("the chat template in {path} cannot render these messages: {reason}")]
    #[non_exhaustive]
    Render { path: PathBuf, reason: String },
}

impl Error {
    pub(super) fn io(path: &Path, cause: io::Error) -> Self {
        Self::Io { path: path.into(), cause }
    }

    pub(super) fn write(path: &Path, cause: io::Error) -> Self {
        Self::Write { path: path.into(), cause }
    }

    pub(super) fn missing_file(path: &Path, fix: impl Into<String>) -> Self {
        Self::MissingFile { path: path.into(), fix: fix.into() }
    }

    pub(super) fn bad_file(path: &Path, problem: impl Into<String>, fix: &'static str) -> Self {
        Self::BadFile { path: path.into(), problem: problem.into(), fix: fix.into() }
    }

    pub(super) fn unsupported(path: &Path, what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Unsupported { path: path.into(), what: what.into(), fix: fix.into() }
    }
}
