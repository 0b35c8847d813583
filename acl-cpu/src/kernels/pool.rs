//! Persistent worker threads.
//!
//! A job is one closure that every available thread runs, claiming work from shared counters. The caller opens the
//! job, works on it, closes it, and waits only for the workers that joined: one that is asleep or descheduled delays
//! nobody.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::memory::SharedOutput;
use super::simd::InstructionSet;

/// The least work, in rough processor cycles, that repays handing it to another thread.
pub(super) const MIN_CYCLES: usize = 8192;
/// How long an idle worker stays awake: longer than the gaps between a step's operators.
const STAY_AWAKE: Duration = Duration::from_micros(500);
/// How often a waiting thread polls before it offers its core to others.
const POLLS_PER_YIELD: u32 = 256;

// `Shared::state` is the job's serial number, then an "open" bit, then the number of workers inside the job.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 23;
const SERIAL: u64 = OPEN << 1;

type Job<'a> = &'a (dyn Fn() + Sync);

#[derive(Default)]
struct Shared {
    state: AtomicU64,
    /// Points to the open [`Job`], on its caller's stack.
    job: AtomicPtr<()>,
    busy: AtomicBool,
    stop: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    sleepers: AtomicUsize,
    sleep: Mutex<()>,
    wake: Condvar,
}

/// The threads that kernels share, and the instruction set they use.
///
/// Any thread may call it at any time: a caller that finds it busy runs its job alone. A panic in a job reaches the
/// caller and leaves the pool usable.
pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    instruction_set: InstructionSet,
}

impl ThreadPool {
    /// A pool of `threads` threads, counting the caller, or of as many as the system will start.
    pub fn new(threads: usize) -> Self {
        Self::with_instruction_set(threads, InstructionSet::best())
    }

    /// A pool whose kernels use `instruction_set` and not the best one.
    pub fn with_instruction_set(threads: usize, instruction_set: InstructionSet) -> Self {
        let shared = Arc::new(Shared::default());
        let spawn = |index| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name(format!("acl-cpu-{index}")).spawn(move || shared.work()).ok()
        };
        let workers = (1..threads).map_while(spawn).collect();
        Self { shared, workers, instruction_set }
    }

    /// How many threads work on a job, counting the caller.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// The instruction set that kernels run on this pool use.
    pub fn instruction_set(&self) -> InstructionSet {
        self.instruction_set
    }

    /// Calls `task(i)` for every `i` below `tasks`, and returns when all have finished.
    pub fn run(&self, tasks: usize, task: impl Fn(usize) + Sync) {
        self.share(tasks, 1, &|claims| claims.flatten().for_each(&task));
    }

    /// Calls `task(i, row)` for each `width`-long row of `out`, on several threads if `out` is large.
    pub fn for_each_row<T: Send>(&self, out: &mut [T], width: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        self.for_each_costly_row(out, width, width, task);
    }

    /// [`Self::for_each_row`] for rows that take about `cycles` each.
    pub(super) fn for_each_costly_row<T: Send>(
        &self,
        out: &mut [T],
        width: usize,
        cycles: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let rows = out.len().checked_div(width).unwrap_or(0);
        assert_eq!(rows * width, out.len(), "the output is not a whole number of rows");
        let out = SharedOutput::new(out);
        self.share(rows, MIN_CYCLES.div_ceil(cycles.max(1)), &|claims| {
            for row in claims.flatten() {
                // SAFETY: each row is claimed once.
                task(row, unsafe { out.part(row * width, width) });
            }
        });
    }

    /// Runs `job` on each available thread. Between them, their claims cover `0..total` exactly once, in ranges of at
    /// least `min_claim` (but for the last of each lot). Less work than two such ranges stays on the calling thread.
    pub(super) fn share(&self, total: usize, min_claim: usize, job: &(dyn Fn(Claims) + Sync)) {
        let alone = self.workers.is_empty() || total / 2 < min_claim || self.shared.busy.swap(true, Acquire);
        if alone {
            return job(Claims { lots: &[Lot::new(0..total)], lot: 0, lots_left: 1, min_claim: total });
        }
        let (min_claim, arrivals) = (min_claim.max(1), AtomicUsize::new(0));
        let size = total.div_ceil(self.threads()).max(min_claim);
        let lots: SmallVec<[_; 16]> = (0..total).step_by(size).map(|at| Lot::new(at..total.min(at + size))).collect();
        let panic = self.shared.broadcast(&|| {
            job(Claims { lots: &lots, lot: arrivals.fetch_add(1, Relaxed), lots_left: lots.len(), min_claim });
        });
        self.shared.busy.store(false, Release);
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        self.shared.wake_sleepers();
        for worker in self.workers.drain(..) {
            // Workers catch their jobs' panics, so there is no error to pass on.
            let _ = worker.join();
        }
    }
}

/// The part of a job that one thread starts on, on a cache line of its own.
#[repr(align(64))]
struct Lot {
    next: AtomicUsize,
    end: usize,
}

impl Lot {
    fn new(range: Range<usize>) -> Self {
        Self { next: range.start.into(), end: range.end }
    }

    /// Half of what is left, so that memory is read in long runs and yet the threads finish together.
    fn claim(&self, least: usize) -> Option<Range<usize>> {
        let end = |start: usize| self.end.min(start + least.max((self.end - start) / 2));
        let start = self.next.fetch_update(Relaxed, Relaxed, |start| (start < self.end).then(|| end(start))).ok()?;
        Some(start..end(start))
    }
}

/// One thread's share of a job. It goes through its own lot in order, so that what it prefetches past one claim serves
/// the next, and then helps with the others.
pub(super) struct Claims<'a> {
    lots: &'a [Lot],
    lot: usize,
    lots_left: usize,
    min_claim: usize,
}

impl Iterator for Claims<'_> {
    type Item = Range<usize>;

    fn next(&mut self) -> Option<Range<usize>> {
        while self.lots_left > 0 {
            if let Some(claim) = self.lots[self.lot % self.lots.len()].claim(self.min_claim) {
                return Some(claim);
            }
            (self.lot, self.lots_left) = (self.lot + 1, self.lots_left - 1);
        }
        None
    }
}

impl Shared {
    /// Runs `job` here and on every worker that arrives in time, and returns a panic if there was one.
    /// The caller holds `busy`.
    fn broadcast(&self, job: Job) -> Option<Box<dyn Any + Send>> {
        self.job.store((&raw const job).cast_mut().cast(), Relaxed);
        self.state.fetch_add(SERIAL | OPEN, SeqCst);
        self.wake_sleepers();
        self.run_caught(job);
        self.state.fetch_and(!OPEN, SeqCst);
        while !poll(|| self.state.load(Acquire) & INSIDE == 0) {
            thread::yield_now();
        }
        lock(&self.panic).take()
    }

    fn run_caught(&self, job: Job) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(job)) {
            lock(&self.panic).get_or_insert(panic);
        }
    }

    fn wake_sleepers(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            // A worker holds this lock from its last look at `state` until it waits.
            drop(lock(&self.sleep));
            self.wake.notify_all();
        }
    }

    fn work(&self) {
        let mut last_serial = 0;
        loop {
            self.wait_until(|| self.state.load(SeqCst) / SERIAL != last_serial || self.stop.load(SeqCst));
            if self.stop.load(SeqCst) {
                return;
            }
            let entry = self.state.fetch_update(SeqCst, SeqCst, |state| (state & OPEN != 0).then_some(state + 1));
            last_serial = entry.unwrap_or_else(|closed| closed) / SERIAL;
            if entry.is_ok() {
                // SAFETY: we entered while the job was open, and `broadcast` keeps it alive until we have left.
                self.run_caught(unsafe { *self.job.load(Relaxed).cast::<Job>() });
                self.state.fetch_sub(1, Release);
            }
        }
    }

    fn wait_until(&self, ready: impl Fn() -> bool) {
        let idle_since = Instant::now();
        while idle_since.elapsed() < STAY_AWAKE {
            if poll(&ready) {
                return;
            }
            thread::yield_now();
        }
        let guard = lock(&self.sleep);
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.wake.wait_while(guard, |()| !ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }
}

/// Spins for a few microseconds, or until `ready`.
fn poll(ready: impl Fn() -> bool) -> bool {
    (0..POLLS_PER_YIELD).any(|_| {
        std::hint::spin_loop();
        ready()
    })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
