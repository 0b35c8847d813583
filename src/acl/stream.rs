//! A queue of device work, with the memory that is ordered by it.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::abort::{AbortSignal, Watch};
use super::comm::Communicator;
use super::device::{Device, Handle};
use super::error::{Error, Result, log_failure, require};
use super::event::Event;
use super::graph::Recording;
use super::health::Health;
use super::launch::Hook;
use super::pool::{Block, Lifetime, Pool};
use super::staging::{Staging, Ticket};
use super::workspaces::Workspaces;

/// A stream that can be aborted holds at most twice this many calls. A card's queue takes about 2,000 tasks, and a call
/// can be several.
const CALLS_BETWEEN_MILESTONES: Ticket = 256;

/// An ordered queue of work on one device. Clones share it, and every tensor keeps its stream alive.
///
/// ```
/// # use ascend_llm::acl::*;
/// let stream = Stream::new(&Device::open(DeviceSpec::Cpu)?)?;
/// let counts = Tensor::empty(&stream, &[4], DType::I32)?;
/// counts.zero()?; // Only queued.
/// stream.synchronize()?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    raw: Handle,
    plans_only: bool,
    hook: Option<Arc<dyn Hook>>,
    watch: OnceLock<Watch>,
    health: Health,
    /// Locked before `pool` when both are needed.
    queue: Mutex<Queue>,
    pool: Mutex<Pool>,
    device: Device,
}

/// Held while queueing, since CANN leaves the order of two threads' calls on one stream to the caller.
#[derive(Default)]
pub(super) struct Queue {
    pub(super) queued: Ticket,
    /// How far the stream is known to have run without a fault.
    pub(super) synchronized: Ticket,
    pub(super) last_replay: Ticket,
    /// The latest record of [`Stream::make_room`], and how far the stream had been queued by then.
    milestone: Option<Event>,
    milestone_at: Ticket,
    /// Events that nothing on the host waits for any more.
    pub(super) spare_events: Vec<Event>,
    pub(super) staging: Staging,
    /// Those that queued work may use.
    pub(super) communicators: Vec<Communicator>,
    /// The capture under way.
    pub(super) recording: Option<Recording>,
    /// Where this stream's graphs are updated.
    pub(super) update_stream: Option<Stream>,
    /// Tasks on one stream never overlap, so they all share one workspace.
    workspace: Option<Block>,
    /// Kept by a stream for probing only.
    pub(super) planned_workspaces: Workspaces,
}

impl Queue {
    pub(super) fn forbid_in_capture(&self, action: &str) -> Result<()> {
        require!(self.recording.is_none(), "cannot {action} while the stream is being captured into a graph");
        Ok(())
    }
}

impl Stream {
    /// Creates a stream.
    ///
    /// # Errors
    /// If the device has no stream left.
    pub fn new(device: &Device) -> Result<Self> {
        Self::create(device, false, None)
    }

    /// A stream whose operator calls all go through `hook`.
    pub(crate) fn with_hook(device: &Device, hook: Arc<dyn Hook>) -> Result<Self> {
        Self::create(device, false, Some(hook))
    }

    /// A stream on which operators go through phase one and are then discarded: the way to ask whether this chip and
    /// release accept a call. Its tensors hold nothing.
    pub(crate) fn for_probing(device: &Device) -> Result<Self> {
        Self::create(device, true, None)
    }

    /// The largest workspaces that the calls on this [probing](Self::for_probing) stream have asked for.
    pub(crate) fn planned_workspaces(&self) -> Workspaces {
        self.queue().planned_workspaces
    }

    fn create(device: &Device, plans_only: bool, hook: Option<Arc<dyn Hook>>) -> Result<Self> {
        let api = device.bind()?;
        let mut raw = Handle::NULL;
        // SAFETY: the pointer is to a local.
        unsafe { call!(api, aclrtCreateStream(&mut raw.0)) }?;
        let pool = Mutex::new(Pool::new());
        Ok(Self(Arc::new(Inner {
            raw,
            plans_only,
            hook,
            watch: OnceLock::new(),
            health: Health::default(),
            queue: Mutex::default(),
            pool,
            device: device.clone(),
        })))
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Its `aclrtStream`, on which other code can queue work in order with this crate's. It is valid while a clone of
    /// the stream or one of its tensors lives.
    ///
    /// Call [`Device::bind_to_thread`] first. Do not destroy or capture the stream, or queue on it while another thread
    /// does.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.raw()
    }

    /// Blocks until everything queued has run, and reports a kernel's fault.
    ///
    /// # Errors
    /// If any work on this stream has ever faulted, or any wait for it has failed: its tensors then hold nothing to
    /// rely on, so go on with a new stream. Also if it is being captured or its abort signal is raised.
    pub fn synchronize(&self) -> Result<()> {
        self.drain(&mut self.queue())
    }

    /// Makes this stream's waits end with [`Error::Aborted`] once `signal` is raised. A stream takes one signal.
    ///
    /// A launch then also waits, in the same way, while some 500 calls are unfinished.
    ///
    /// Dropping the stream, its graphs and its tensors then no longer blocks either. If work is still unfinished by
    /// then, the stream and all that the work may use are leaked, and the device stays open.
    ///
    /// # Errors
    /// If it already has one.
    pub fn set_abort_signal(&self, signal: &AbortSignal) -> Result<()> {
        require!(self.0.watch.set(Watch::new(signal)).is_ok(), "the stream already has an abort signal");
        Ok(())
    }

    /// Makes a kernel's fault stop all work in the device's context, as torch_npu does for its streams. Otherwise the
    /// stream carries on: its collectives hand garbage to ranks that have seen no fault, and a wait for a
    /// [`Mark`](super::Mark) can succeed.
    pub(crate) fn stop_on_fault(&self) -> Result<()> {
        let api = self.device().bind()?;
        // SAFETY: the stream is live.
        unsafe { call!(api, aclrtSetStreamFailureMode(self.raw(), acl_sys::ACL_STOP_ON_FAILURE)) }
    }

    /// For long work that never has to wait, and so would not notice the abort signal.
    pub(crate) fn check_abort(&self) -> Result<()> {
        if self.0.watch.get().is_some_and(Watch::is_aborted) { Err(Error::Aborted) } else { Ok(()) }
    }

    /// Keeps the device's queue from filling, before a launch. On a full queue a launch blocks inside CANN, where no
    /// abort signal reaches. The wait here is for work well behind the queue's end, so the device never runs dry.
    pub(super) fn make_room(&self, queue: &mut Queue) -> Result<()> {
        let since = queue.queued - queue.milestone_at.max(queue.synchronized);
        if since < CALLS_BETWEEN_MILESTONES || self.0.watch.get().is_none() || queue.recording.is_some() {
            return Ok(());
        }
        let event = queue.milestone.take().map_or_else(|| Event::new(self.device()), Ok)?;
        let passed = if queue.milestone_at > queue.synchronized { self.wait_until(&event) } else { Ok(()) };
        let recorded = passed.and_then(|()| self.record_locked(queue, &event));
        queue.milestone = Some(event);
        recorded.map(|()| queue.milestone_at = queue.queued)
    }

    /// Blocks until this stream has passed `event`.
    pub(super) fn wait_until(&self, event: &Event) -> Result<()> {
        self.health().check()?;
        let Some(watch) = self.0.watch.get() else { return self.health().after_wait(event.synchronize()) };
        let api = self.device().bind()?;
        // SAFETY: the event is live.
        let wait = |millis| unsafe { call!(api, aclrtSynchronizeEventWithTimeout(event.raw.0, millis)) };
        let outcome = self.device().tally().waiting(|| watch.wait(acl_sys::ACL_ERROR_RT_EVENT_SYNC_TIMEOUT, wait));
        self.health().after_wait(outcome)
    }

    /// Synchronises, then returns to the driver the device and pinned memory that is only kept for reuse.
    ///
    /// # Errors
    /// As [`synchronize`](Self::synchronize).
    pub fn release_cached_memory(&self) -> Result<()> {
        let mut queue = self.queue();
        self.release_blocks(&mut queue)?;
        queue.staging.release_idle();
        Ok(())
    }

    /// Sets `event` to the current end of the queue.
    ///
    /// # Errors
    /// If the stream is being captured, or the event belongs to another device.
    pub fn record(&self, event: &Event) -> Result<()> {
        self.record_locked(&mut *self.idle_queue("record an event")?, event)
    }

    /// Holds back work queued from now on until `event`'s latest record has been passed. The host does not wait.
    ///
    /// # Errors
    /// As [`record`](Self::record).
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        require!(event.device.is(self.device()), "the event belongs to another device than the stream");
        let _queue = self.idle_queue("wait for an event")?;
        let api = self.device().bind()?;
        // SAFETY: both are live on this device.
        unsafe { call!(api, aclrtStreamWaitEvent(self.raw(), event.raw.0)) }
    }

    pub(super) fn record_locked(&self, _queue: &mut Queue, event: &Event) -> Result<()> {
        require!(event.device.is(self.device()), "the event belongs to another device than the stream");
        let api = self.device().bind()?;
        // SAFETY: both are live on this device.
        unsafe { call!(api, aclrtRecordEvent(event.raw.0, self.raw())) }
    }

    /// An event at the end of the queue. It goes back to [`Queue::spare_events`] after use.
    pub(super) fn record_spare_event(&self, queue: &mut Queue) -> Result<Event> {
        let event = queue.spare_events.pop().map_or_else(|| Event::new(self.device()), Ok)?;
        self.record_locked(queue, &event).map(|()| event)
    }

    pub(super) fn drain(&self, queue: &mut Queue) -> Result<()> {
        queue.forbid_in_capture("wait for the stream")?;
        self.health().after_wait(self.device().tally().waiting(|| self.0.wait()))?;
        queue.communicators.clear();
        queue.synchronized = queue.queued;
        queue.staging.passed(queue.queued);
        // Nothing can be queued while `queue` is held, so no task uses these.
        let retired = self.pool().take_retired();
        drop(retired);
        Ok(())
    }

    fn release_blocks(&self, queue: &mut Queue) -> Result<()> {
        queue.forbid_in_capture("release memory")?;
        self.set_workspace_aside(queue);
        self.pool().retire_all();
        self.drain(queue)
    }

    pub(super) fn allocate(&self, bytes: usize, lifetime: Lifetime) -> Result<Block> {
        let reused = if lifetime == Lifetime::Brief { self.pool().take(bytes) } else { None };
        reused.map_or_else(|| self.allocate_fresh(&mut self.queue(), bytes, lifetime), Ok)
    }

    fn allocate_fresh(&self, queue: &mut Queue, bytes: usize, lifetime: Lifetime) -> Result<Block> {
        let block = match Block::allocate(self.device(), bytes, lifetime) {
            Err(Error::OutOfMemory { .. }) if queue.recording.is_none() => {
                self.release_blocks(queue)?;
                Block::allocate(self.device(), bytes, lifetime)
            }
            Err(error @ Error::OutOfMemory { .. }) if lifetime == Lifetime::Brief => {
                self.pool().take_from_eager(bytes).ok_or(error)
            }
            result => result,
        }?;
        Ok(self.pool().hand_out(block))
    }

    pub(super) fn give_back(&self, block: Block) {
        self.pool().give_back(block);
    }

    /// Scratch memory for the next task.
    pub(super) fn workspace(&self, queue: &mut Queue, bytes: usize) -> Result<Handle> {
        match &queue.workspace {
            _ if bytes == 0 => return Ok(Handle::NULL),
            Some(block) if block.capacity >= bytes => return Ok(block.address),
            _ => self.set_workspace_aside(queue),
        }
        let reused = self.pool().take(bytes);
        let block = reused.map_or_else(|| self.allocate_fresh(queue, bytes, Lifetime::Brief), Ok)?;
        Ok(queue.workspace.insert(block).address)
    }

    /// Returns the workspace to the pool, so that the next task takes one afresh.
    pub(super) fn set_workspace_aside(&self, queue: &mut Queue) {
        queue.workspace.take().into_iter().for_each(|block| self.give_back(block));
    }

    /// The queue, for an `action` that a graph cannot hold.
    pub(super) fn idle_queue(&self, action: &str) -> Result<MutexGuard<'_, Queue>> {
        let queue = self.queue();
        queue.forbid_in_capture(action)?;
        Ok(queue)
    }

    pub(super) fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn pool(&self) -> MutexGuard<'_, Pool> {
        self.0.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn health(&self) -> &Health {
        &self.0.health
    }

    pub(super) fn raw(&self) -> acl_sys::aclrtStream {
        self.0.raw.0
    }

    pub(crate) fn has_hook(&self) -> bool {
        self.0.hook.is_some()
    }

    pub(crate) fn has_checking_hook(&self) -> bool {
        self.hook().is_some_and(Hook::checks_results)
    }

    pub(super) fn hook(&self) -> Option<&dyn Hook> {
        self.0.hook.as_deref()
    }

    pub(super) fn plans_only(&self) -> bool {
        self.0.plans_only
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Inner {
    fn wait(&self) -> Result<()> {
        if self.health.is_stuck() {
            return self.health.check();
        }
        let api = self.device.bind_for_cleanup()?;
        // SAFETY: the stream is live.
        unsafe {
            let Some(watch) = self.watch.get() else { return call!(api, aclrtSynchronizeStream(self.raw.0)) };
            let wait = |millis| call!(api, aclrtSynchronizeStreamWithTimeout(self.raw.0, millis));
            watch.wait(acl_sys::ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, wait)
        }
    }

    /// Keeps for ever all that unfinished work may use, and the device, whose reset would wait for that work.
    fn leak(&mut self) {
        let pool = std::mem::replace(&mut self.pool, Mutex::new(Pool::new()));
        std::mem::forget((std::mem::take(&mut self.queue), pool, self.device.clone()));
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let waited = self.wait();
        if waited.is_err() || self.health.check().is_err() {
            self.device.note_fault();
        }
        if matches!(waited, Err(Error::Aborted)) || self.health.is_stuck() {
            return self.leak();
        }
        // SAFETY: the stream is live, and this is its last owner. Its memory is freed after this, as fields.
        let destroyed =
            self.device.bind_for_cleanup().and_then(|api| unsafe { call!(api, aclrtDestroyStream(self.raw.0)) });
        // Destroying waits too, so either success shows that the work is over.
        if waited.is_err() && destroyed.is_err() {
            self.leak();
        }
        // A failure on record has been reported.
        if self.health.check().is_ok() {
            log_failure(waited.and(destroyed));
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({})", self.device())
    }
}
