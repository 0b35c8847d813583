//! Changing an engine's weights, and ending it.

use std::path::PathBuf;
use std::sync::mpsc;

use super::Engine;
use super::handle::{Command, Work};
use crate::checkpoint::{self, Checkpoint};
use crate::{Error, Result};

/// What [`Engine::shutdown`] does with the requests that are open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shutdown {
    /// They run to their ends, waiting ones too.
    Drain,
    /// They end after the current step, with [`Error::ShutDown`] as the cause.
    Abort,
}

impl Engine {
    /// Ends the engine for all its clones. It refuses new requests at once, and blocks until the open ones have ended
    /// and the device's memory is free, on every rank of this process. Events that were not yet read still can be.
    ///
    /// It may be called again, and from several threads. To limit a drain's time, abort from another thread.
    ///
    /// ```
    /// use ascend_llm::{Engine, Request, Shutdown};
    ///
    /// let engine = Engine::builder("test-data/tiny-qwen3-moe").max_batch(1).build()?;
    /// let open = engine.submit(Request::text("The capital of France is").max_tokens(8).temperature(0.0))?;
    /// engine.shutdown(Shutdown::Drain)?;
    /// assert!(open.wait()?.text.contains("Paris"));
    /// assert!(engine.submit(Request::text("Hello")).is_err());
    /// # Ok::<(), ascend_llm::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the engine had failed, or fails meanwhile. It has ended all the same.
    pub fn shutdown(&self, open_requests: Shutdown) -> Result<()> {
        let worker = &self.shared.worker;
        worker.shut_down(if open_requests == Shutdown::Drain { Command::Drain } else { Command::Stop });
        worker.status.failure.get().map_or(Ok(()), |cause| Err(Error::EngineStopped { cause: cause.clone() }))
    }

    /// Replaces the weights with those of `model`, a folder or a hub id, and blocks until every rank has them.
    ///
    /// Requests submitted before the call end with the old weights, and those submitted after it use the new ones.
    /// The weights are overwritten in place, so there is no second copy on the device and the graphs are kept. The
    /// prefix cache is cleared. The tokenizer, the chat template and the defaults for sampling and stopping stay, so
    /// `model` needs only a config and weights. The builder's settings, such as `quantize`, apply to it.
    ///
    /// # Errors
    /// If the checkpoint cannot be opened, or differs from the running one in anything but the weights' values. No
    /// weight has then changed, and the engine goes on. If the device fails meanwhile, the engine stops.
    pub fn reload(&self, model: impl Into<PathBuf>) -> Result<()> {
        let (worker, model) = (&self.shared.worker, model.into());
        worker.health()?;
        let checkpoint = Box::new(Checkpoint::open_with(checkpoint::locate(&model)?, &self.shared.overrides)?);
        let (outcome, receiver) = mpsc::channel();
        worker.queue(Work::Reload { model, checkpoint, outcome })?;
        receiver.recv().unwrap_or_else(|_| Err(worker.failure()))
    }
}
