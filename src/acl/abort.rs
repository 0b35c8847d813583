//! Giving up on a stream that waits for a rank which will never answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::error::{Error, Result};

/// How soon a wait notices the signal. CANN logs every time-out, so it is no shorter.
const SLICE_MILLIS: i32 = 250;

/// Lets any thread end the waits of the streams that were given it by
/// [`Stream::set_abort_signal`](super::Stream::set_abort_signal). Clones share it.
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let signal = AbortSignal::new();
/// stream.set_abort_signal(&signal)?;
/// signal.abort();
/// stream.synchronize()?; // It has no unfinished work.
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct AbortSignal(Arc<AtomicBool>);

impl AbortSignal {
    /// A signal that has not been raised.
    pub fn new() -> Self {
        Self::default()
    }

    /// Raises it for good. Within a quarter of a second, waits for unfinished work return [`Error::Aborted`].
    pub fn abort(&self) {
        self.0.store(true, Ordering::Release);
    }

    /// Whether it has been raised. What the aborting thread wrote before then is visible.
    pub fn is_aborted(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

/// One stream's watch on a signal.
#[derive(Debug)]
pub(super) struct Watch {
    signal: AbortSignal,
    has_given_up: AtomicBool,
}

impl Watch {
    pub(super) fn new(signal: &AbortSignal) -> Self {
        Self { signal: signal.clone(), has_given_up: AtomicBool::new(false) }
    }

    pub(super) fn is_aborted(&self) -> bool {
        self.signal.is_aborted()
    }

    /// Repeats `wait_for_millis` while it fails with `timed_out`. Work gets one slice to finish even after the signal,
    /// so that a healthy stream is not leaked.
    pub(super) fn wait(&self, timed_out: i32, wait_for_millis: impl Fn(i32) -> Result<()>) -> Result<()> {
        let slice = if self.has_given_up.load(Ordering::Relaxed) { 1 } else { SLICE_MILLIS };
        loop {
            match wait_for_millis(slice) {
                Err(error) if error.status() == Some(timed_out) => {}
                outcome => return outcome,
            }
            if self.signal.is_aborted() {
                self.has_given_up.store(true, Ordering::Relaxed);
                return Err(Error::Aborted);
            }
        }
    }
}
