//! SIGTERM and Ctrl-C, handled from the start: a container's first process gets only the signals that it handles.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{io, thread};

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::exit;
use crate::output::note;

/// What a process has, after the drain, to free its devices.
const TIME_TO_EXIT: Duration = Duration::from_secs(15);

/// The first signal ends the process, unless it has work to finish. A second always does.
pub struct Signals(Arc<Mutex<Option<Graceful>>>);

struct Graceful {
    notice: &'static str,
    drain: Duration,
    signalled: oneshot::Sender<()>,
}

impl Signals {
    /// They get a thread of their own, so that nothing else can hold them up.
    pub fn watch() -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (mut terminate, mut interrupt) = {
            let _context = runtime.enter();
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?)
        };
        let stage = Arc::new(Mutex::new(None));
        let signals = Self(stage.clone());
        let watching = async move {
            let number = tokio::select! {
                _ = terminate.recv() => libc::SIGTERM,
                _ = interrupt.recv() => libc::SIGINT,
            };
            let graceful = stage.lock().unwrap_or_else(PoisonError::into_inner).take();
            let Some(Graceful { notice, drain, signalled }) = graceful else { exit::at_once(128 + number) };
            let _ = signalled.send(());
            // Not on this thread, since a log that nobody reads would block it.
            tokio::task::spawn_blocking(move || note(format_args!("{notice}; signal again to stop at once")));
            let again = async {
                tokio::select! {
                    _ = terminate.recv() => {}
                    _ = interrupt.recv() => {}
                }
            };
            let _ = timeout(drain.saturating_add(TIME_TO_EXIT), again).await;
            exit::at_once(1)
        };
        thread::Builder::new().name("ascend-llm-signals".into()).spawn(move || -> () { runtime.block_on(watching) })?;
        Ok(signals)
    }

    /// From now on the first signal logs `notice`, completes the result, and leaves the process `drain` to finish its work.
    pub fn defer(&self, notice: &'static str, drain: Duration) -> oneshot::Receiver<()> {
        let (signalled, receiver) = oneshot::channel();
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(Graceful { notice, drain, signalled });
        receiver
    }
}
