//! The crate's error.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;

use crate::{acl, checkpoint};

/// The result of anything in this crate that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// Any failure. Its text names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields hold")]
pub enum Error {
    /// The device failed, or refused a call.
    #[error(transparent)]
    Device(#[from] acl::Error),
    /// The model's files are missing, damaged or not supported.
    #[error(transparent)]
    Checkpoint(#[from] checkpoint::Error),
    /// The model is valid, but this device cannot run it.
    #[error("{0}")]
    Unsupported(String),
    /// The device computed a small test wrongly at load, and has no other way to do that job.
    #[error("{0}")]
    WrongResult(String),
    /// The caller's input cannot be used.
    #[error("{0}")]
    InvalidInput(String),
    /// A setting of the engine or of a request is out of range.
    #[error("{name} is {value}, but must be {expected}")]
    #[non_exhaustive]
    BadSetting { name: &'static str, value: String, expected: &'static str },
    /// The prompt has no tokens.
    #[error("the prompt is empty; the model needs at least one token to start from")]
    EmptyPrompt,
    /// A prompt holds an id that the model has no embedding for.
    #[error(
        "token id {id} at position {position} of the prompt is outside the model's vocabulary; \
         ids must be below {vocab_size}"
    )]
    #[non_exhaustive]
    TokenOutOfRange { id: u32, position: usize, vocab_size: usize },
    /// A prompt does not fit the model's context. `tokens` is `None` for a text so long that counting was given up.
    #[error(
        "the prompt has {} tokens, but the model's context of {max_context} allows {limit}; shorten it",
        tokens.map_or_else(|| format!("over {max_context}"), |tokens| tokens.to_string())
    )]
    #[non_exhaustive]
    PromptTooLong { tokens: Option<usize>, limit: usize, max_context: usize },
    /// A request would not fit the KV cache even alone.
    #[error(
        "the request needs {needed} KV cache blocks for {tokens} tokens of prompt and output, but the cache has \
         {blocks}; shorten the prompt, ask for fewer tokens, or give the cache more memory"
    )]
    #[non_exhaustive]
    CacheTooSmall { tokens: usize, needed: usize, blocks: usize },
    /// The engine has as many open requests as it takes. The same request can be submitted again later.
    #[error(
        "the queue is full: the engine takes {max_batch} requests to run and {max_queue} more to wait; try again \
         later, or raise max_queue"
    )]
    #[non_exhaustive]
    QueueFull { max_batch: usize, max_queue: usize },
    /// The weights leave too little of the device's memory.
    #[error(
        "a KV cache of {blocks} blocks ({} MB) and a step's activations ({} MB) do not fit the {} MB that are free on \
         the device after loading; free some memory, or lower kv_blocks, max_batch or max_step_tokens",
        bytes.div_ceil(1_000_000), activations.div_ceil(1_000_000), free / 1_000_000
    )]
    #[non_exhaustive]
    NoRoomForCache { blocks: usize, bytes: u64, activations: u64, free: u64 },
    /// The model's output is no probability distribution. Only the request that met it fails.
    #[error(
        "the model's logits at position {position} are NaN or infinite; its weights are damaged, or its activations \
         overflow fp16 and need a bf16 checkpoint"
    )]
    #[non_exhaustive]
    NonFiniteLogits { position: usize },
    /// A file of golden values is missing, damaged, or not of this model.
    #[error("the golden file {} {problem}", path.display())]
    #[non_exhaustive]
    BadGolden { path: PathBuf, problem: String },
    /// A file that was asked for could not be written. What was there before is untouched.
    #[error("cannot write {}: {cause}", path.display())]
    #[non_exhaustive]
    Write { path: PathBuf, cause: std::io::Error },
    /// The device ran out of memory or refused an operator in a step. Only that step's requests fail, and they can be
    /// submitted again. With several ranks, the engine stops instead.
    #[error("a step of this request failed, though the engine still runs: {cause}")]
    #[non_exhaustive]
    StepFailed { cause: Arc<Error> },
    /// The engine failed or was shut down, for every request. A new one has to be built.
    #[error("the engine has stopped: {cause}")]
    #[non_exhaustive]
    EngineStopped { cause: Arc<Error> },
    /// [`Engine::shutdown`](crate::Engine::shutdown) was called. It is the cause of an
    /// [`EngineStopped`](Self::EngineStopped).
    #[error("it was shut down")]
    ShutDown,
    /// One of several ranks failed or died, which ends the job on all. Once built, it is the cause of an
    /// [`EngineStopped`](Self::EngineStopped).
    #[error("rank {rank} failed: {cause}")]
    #[non_exhaustive]
    RankFailed { rank: usize, cause: String },
    /// This process cannot join its job.
    #[error("{0}")]
    Join(String),
    /// The engine's thread panicked. It is the cause of an [`EngineStopped`](Self::EngineStopped).
    #[error("its thread panicked, which is a bug: {message}")]
    #[non_exhaustive]
    Panic { message: String },
    /// The operating system refused to start the engine's thread.
    #[error("cannot start the engine's thread: {cause}")]
    #[non_exhaustive]
    Thread { cause: std::io::Error },
}

/// Turns a panic in `work` into [`Error::Panic`].
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        Err(Error::Panic { message: text.unwrap_or("no message").into() })
    })
}

/// Returns [`Error::InvalidInput`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::Error::InvalidInput(format!($($message)*)));
        }
    };
}
pub(crate) use ensure;
