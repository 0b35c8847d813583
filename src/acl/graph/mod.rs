//! Recording a stream's work once and replaying it with one call.
//!
//! A replay uses the addresses, shapes and host arguments of capture time, and reads only memory contents afresh.
//! Attention takes its KV lengths as a host array, so each attention call is recorded as a task group behind an
//! external event: a replay stalls there until the host has rewritten the call on a second stream.
//!
//! An update must not overtake an earlier replay, and the host need not wait to ensure that. In CANN's runtime an update
//! is a copy on the second stream, which also frees the call's old arguments once it has run. So it is enough that the
//! second stream waits for the first, as it does in vllm-ascend's newer model runner.

mod attention;

use std::mem::take;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use self::attention::Lengths;
pub(super) use self::attention::largest_workspace;
use self::attention::{AttentionTask, LengthLists};
use super::comm::Communicator;
use super::device::Handle;
use super::error::{Error, Result, log_failure, require};
use super::event::Event;
use super::inspect::tape::Tape;
use super::launch::{Call, Callee};
use super::stream::{Queue, Stream};
use super::tensor::Tensor;

/// Work recorded by [`Graph::capture`].
///
/// It keeps alive every tensor from outside that it uses. Tensors made during a capture come from memory that all the
/// graphs of a stream share and that nothing else uses, so **read a graph's results before replaying another one**.
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let x = Tensor::from_slice(&stream, &[1.0f32, 2.0], &[2])?;
/// let (graph, squares) = Graph::capture(&stream, || ops::mul(&x, &x))?;
/// x.write(&[3.0f32, 4.0])?;
/// graph.replay(&[])?;
/// assert_eq!(squares.to_f32()?, [9.0, 16.0]);
/// # Ok::<(), Error>(())
/// ```
pub struct Graph {
    raw: Handle,
    stream: Stream,
    recording: Recording,
}

/// What a capture has seen so far.
pub(super) struct Recording {
    /// Where attention calls are rewritten. First, so that if it ends here, it does so before what its work uses.
    update_stream: Stream,
    id: u64,
    /// Made before the capture.
    retained: Vec<Tensor>,
    pub(super) communicators: Vec<Communicator>,
    /// Asked before each collective, while the capture lasts.
    pub(super) ranks_are_ready: Option<Box<dyn Fn() -> bool + Send + Sync>>,
    attention: Vec<AttentionTask>,
    pub(super) tape: Tape,
}

impl Graph {
    /// Whether the installed release can capture work that includes attention.
    pub fn is_offered(device: &super::Device) -> bool {
        device.bind().is_ok_and(|api| {
            !api.missing().iter().any(|name| name.starts_with("aclmdlRI") || name.ends_with("GetMaxWorkspaceSize"))
        })
    }

    /// Records, without running it, what `queue_work` queues on `stream`. Returns the graph and the closure's result,
    /// typically the tensor that each replay fills.
    ///
    /// Run the same shapes once beforehand, so that CANN has loaded their kernels. Whatever another thread queues on
    /// `stream` meanwhile is recorded too.
    ///
    /// # Errors
    /// If the closure copies to or from the host, waits, or fails; or if this CANN cannot capture the work or
    /// update it afterwards. The stream stays usable.
    pub fn capture<T, E: From<Error>>(
        stream: &Stream,
        queue_work: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<(Self, T), E> {
        let capture = Capture::begin(stream)?;
        let result = queue_work()?;
        let graph = capture.end()?;
        if let Some(task) = graph.recording.attention.first() {
            graph.try_update(&LengthLists { query_ends: None, kv: task.captured_lengths[..].into() })?;
        }
        Ok((graph, result))
    }

    /// Makes the capture under way on `stream` fail at a collective unless `ask` says that every rank has come to it.
    /// HCCL would wait minutes for one whose capture has failed.
    pub(crate) fn check_ranks_with(stream: &Stream, ask: impl Fn() -> bool + Send + Sync + 'static) {
        if let Some(recording) = &mut stream.queue().recording {
            recording.ranks_are_ready = Some(Box::new(ask));
        }
    }

    /// Fails if a [`replay`](Self::replay) could not be given these lengths. A card refuses an update for which
    /// attention picks another type of kernel.
    pub(crate) fn check_lengths(&self, lengths: Lengths) -> Result<()> {
        self.try_update(&lengths.into())
    }

    /// Rewrites one attention call. A driver that records calls but cannot update them then fails at a time when the
    /// caller can recover, and not in a replay that is already running.
    fn try_update(&self, lengths: &LengthLists) -> Result<()> {
        let Recording { attention, update_stream, .. } = &self.recording;
        let Some(task) = attention.first() else { return Ok(()) };
        let _keeps_replays_out = self.stream.queue();
        task.update(update_stream, lengths).and(update_stream.synchronize())
    }

    /// Queues the recorded work. Every recorded attention call gets `kv_lengths`, one per sequence; with no such call,
    /// pass an empty slice.
    ///
    /// It does not wait, even for a replay that is still running.
    ///
    /// # Errors
    /// If the number of lengths is not the recorded one, the stream is being captured or has faulted, the device
    /// has too few streams for a graph's first replay, or attention refuses the lengths. If a later attention call
    /// refuses what the first took, the work still runs, and its results mean nothing.
    pub fn replay(&self, kv_lengths: &[usize]) -> Result<()> {
        self.prepare(Lengths { query: None, kv: kv_lengths })?.launch()
    }

    /// The first half of a replay, which updates the first attention call and runs nothing. The layers' calls are alike,
    /// so lengths that the device refuses are found here, while the step can still be run in another way.
    pub(crate) fn prepare(&self, lengths: Lengths) -> Result<Prepared<'_>> {
        let Recording { attention, update_stream, .. } = &self.recording;
        for task in attention.iter().filter(|_| lengths.query.is_none()) {
            let (recorded, given) = (task.captured_lengths.len(), lengths.kv.len());
            require!(recorded == given, "the graph attends over {recorded} sequences, but {given} lengths were given");
        }
        let (lengths, mut queue) = (lengths.into(), self.stream.idle_queue("replay a graph")?);
        self.stream.health().check()?;
        if let Some(first) = attention.first() {
            if queue.synchronized < queue.last_replay {
                let event = self.stream.record_spare_event(&mut queue)?;
                let waits = update_stream.wait_for(&event);
                queue.spare_events.push(event);
                waits?;
            }
            first.update(update_stream, &lengths)?;
        }
        Ok(Prepared { graph: self, queue, lengths })
    }
}

/// A replay that the device has accepted. It keeps all other work off the stream, and dropping it runs nothing.
pub(crate) struct Prepared<'a> {
    graph: &'a Graph,
    queue: MutexGuard<'a, Queue>,
    lengths: LengthLists,
}

impl Prepared<'_> {
    pub(crate) fn launch(mut self) -> Result<()> {
        let Graph { raw, stream, recording } = self.graph;
        let api = stream.device().bind()?;
        // SAFETY: the graph is live, and so is all the memory that it uses.
        unsafe { call!(api, aclmdlRIExecuteAsync(raw.0, stream.raw())) }?;
        self.queue.queued += 1;
        self.queue.last_replay = self.queue.queued;
        stream.device().tally().replayed(&recording.tape);

        // The device now waits for each event in turn, so every one is recorded even after an update has failed.
        let mut outcome = Ok(());
        for (index, task) in recording.attention.iter().enumerate() {
            if index > 0 {
                outcome = outcome.and_then(|()| task.update(&recording.update_stream, &self.lengths));
            }
            let record = || recording.update_stream.record(&task.updated);
            match record().or_else(|_| record()) {
                Ok(()) => {}
                // The replay will not run, so it waits for nothing.
                Err(error) if has_stopped(stream) => return stream.health().after_wait(Err(error)),
                Err(error) => return stream.health().mark_stuck(error),
            }
        }
        outcome
    }
}

/// Whether a fault has stopped all work in the stream's context, which even a query then reports.
fn has_stopped(stream: &Stream) -> bool {
    let query = Event::new(stream.device()).and_then(|event| event.is_complete());
    matches!(query, Err(Error::Runtime { function: "aclrtQueryEventStatus", .. }))
}

impl Drop for Graph {
    fn drop(&mut self) {
        // The stream keeps any fault for its next wait.
        let is_aborted = matches!(self.stream.synchronize(), Err(Error::Aborted));
        if !is_aborted && !self.stream.health().is_stuck() {
            if let failed @ Err(_) = self.recording.update_stream.synchronize() {
                log_failure(failed);
                // It then ends with the last graph, which waits for its updates before their memory can be released.
                self.stream.queue().update_stream = None;
            }
            let device = self.stream.device();
            // SAFETY: the graph is live, and CANN waits for a replay that is still running.
            match device.bind_for_cleanup().and_then(|api| unsafe { call!(api, aclmdlRIDestroy(self.raw.0)) }) {
                Ok(()) => return self.stream.pool().graph_destroyed(),
                failed => log_failure(failed),
            }
        }
        // A replay may yet run. The stream's clone keeps the graph's own memory.
        let Recording { retained, communicators, attention, .. } = &mut self.recording;
        std::mem::forget((take(retained), take(communicators), take(attention), self.stream.clone()));
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Graph({} attention calls on {:?})", self.recording.attention.len(), self.stream)
    }
}

/// A capture under way. Dropping it, after an error or a panic, ends it and discards what was recorded.
struct Capture<'a>(&'a Stream);

impl<'a> Capture<'a> {
    fn begin(stream: &'a Stream) -> Result<Self> {
        static CAPTURES: AtomicU64 = AtomicU64::new(1);
        let mut queue = stream.idle_queue("begin a capture")?;
        let update_stream = match &queue.update_stream {
            Some(existing) => existing.clone(),
            None => queue.update_stream.insert(Stream::new(stream.device())?).clone(),
        };
        let api = stream.device().bind()?;
        // SAFETY: the stream is live. The mode leaves other threads, and so other engines, free to copy meanwhile.
        unsafe { call!(api, aclmdlRICaptureBegin(stream.raw(), acl_sys::ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL)) }?;
        let id = CAPTURES.fetch_add(1, Ordering::Relaxed);
        stream.set_workspace_aside(&mut queue);
        stream.pool().begin_capture(id);
        queue.recording = Some(Recording {
            id,
            retained: Vec::new(),
            communicators: Vec::new(),
            ranks_are_ready: None,
            attention: Vec::new(),
            tape: Tape::default(),
            update_stream,
        });
        Ok(Self(stream))
    }

    fn end(self) -> Result<Graph> {
        std::mem::ManuallyDrop::new(self).finish()
    }

    fn finish(&self) -> Result<Graph> {
        let stream = self.0;
        let mut queue = stream.queue();
        let recording = queue.recording.take().map(|recording| Recording { ranks_are_ready: None, ..recording });
        stream.set_workspace_aside(&mut queue);
        stream.pool().end_capture();
        let mut raw = Handle::NULL;
        let ended = match stream.device().bind_for_cleanup() {
            // SAFETY: this thread began the capture, and the pointer is to a local.
            Ok(api) => unsafe { call!(api, aclmdlRICaptureEnd(stream.raw(), &mut raw.0)) },
            // The stream goes on recording, and will run nothing more.
            Err(error) => stream.health().mark_stuck(error),
        };
        drop(queue);
        let recording = ended.and(recording.ok_or_else(|| Error::Invalid("the capture has already ended".into())));
        let recording = recording.inspect_err(|_| stream.pool().graph_destroyed())?;
        Ok(Graph { raw, stream: stream.clone(), recording })
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        // Whatever made the capture fail is the error worth reporting.
        drop(self.finish());
    }
}

impl Recording {
    /// Keeps `tensor`'s memory for as long as the graph lives.
    pub(super) fn retain(&mut self, tensor: &Tensor) {
        if !tensor.was_made_in_capture(self.id) {
            self.retained.push(tensor.clone());
        }
    }
}

/// Records `call` into the capture that `queue` is in.
pub(super) fn record(call: &Call<impl Callee>, stream: &Stream, queue: &mut Queue) -> Result<()> {
    let api = stream.device().bind()?;
    if let Some(recording) = &mut queue.recording {
        call.tensors().for_each(|(_, tensor, _)| recording.retain(tensor));
    }
    let Some(operator) = call.operator.declared().filter(|_| AttentionTask::kv_lengths(call.args).is_some()) else {
        let planned = call.plan(api)?;
        let workspace = stream.workspace(queue, planned.workspace_bytes as usize)?;
        return planned.launch(stream, workspace);
    };
    let mut task = AttentionTask::new(&Call { operator, args: call.args }, stream, queue)?;
    // The capture may hold its event even after a failure.
    let recorded = task.record(stream);
    if let Some(recording) = &mut queue.recording {
        recording.attention.push(task);
    }
    recorded
}
