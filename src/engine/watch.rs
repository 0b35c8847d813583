//! Lets a benchmark start a batch of requests together and see each of their steps.

use std::ops::ControlFlow;
use std::sync::mpsc;

use super::scheduler::Chunk;

/// Called on the engine's thread with no chunks at the start, then after each step. Breaking drops every request.
pub(super) type OnStep = Box<dyn FnMut(&[Chunk]) -> ControlFlow<()> + Send>;

/// The engine thread's end. It lasts until `on_step` breaks, or the engine is idle or fails.
pub(super) struct Watch {
    pub on_step: OnStep,
    released: mpsc::Receiver<()>,
    _ended: mpsc::Sender<()>,
}

/// Keeps the engine from stepping. Dropping it lets the engine go, and waits for the end of the [`Watch`].
pub(super) struct Hold {
    release: mpsc::Sender<()>,
    ended: mpsc::Receiver<()>,
}

impl Watch {
    pub fn new(on_step: OnStep) -> (Self, Hold) {
        let ((release, released), (_ended, ended)) = (mpsc::channel(), mpsc::channel());
        (Self { on_step, released, _ended }, Hold { release, ended })
    }

    /// Blocks until the [`Hold`] is dropped.
    pub fn start(mut self) -> Self {
        let _ = self.released.recv();
        let _ = (self.on_step)(&[]);
        self
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // Either fails only if the watch has ended.
        let _ = self.release.send(());
        let _ = self.ended.recv();
    }
}
