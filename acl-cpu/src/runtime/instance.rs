//! A provider of the ABI: a set of devices with their own settings, objects and counters.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, Weak};

use acl_sys::Api;

use super::counters::{Counters, MemoryUse, Tally};
use super::descriptor::Descriptors;
use super::determinism::Determinism;
use super::fault::{Fault, Injection};
use super::handle::FIELD_MAX;
use super::memory::{self, Memory, Workspaces};
use super::plan_cache::PlanCache;
use super::state::State;
use super::{Error, Options, OptionsError, lock, thread};
use crate::kernels::ThreadPool;

/// A set of CPU devices. Instances share nothing, so that tests with different settings can share a process.
///
/// Clones refer to the same instance. It starts threads when work is first queued, and they end with the last stream.
#[derive(Clone)]
pub struct Instance(Arc<Shared>);

impl Instance {
    /// Creates an instance. Unless `options` states the memory, its devices share what the host has available now.
    pub fn new(options: Options) -> Self {
        Self(Shared::new(options))
    }

    /// The entry points. Operators that the profile lacks are `None`.
    pub fn api(&self) -> Api {
        crate::abi::table(self.0.options.profile)
    }

    /// Directs this thread's calls that need no context, such as `aclInit` and `aclrtSetDevice`, to this instance.
    /// A context of another instance stops being current.
    ///
    /// `aclrtSetCurrentContext` does the same for the context's instance. A thread that has done neither reaches a
    /// process-wide instance made by [`Options::from_env`].
    pub fn select(&self) {
        thread::select(&self.0);
    }

    /// Makes this instance fail as `fault` says, counting from now. Any number can be in force at once.
    ///
    /// # Errors
    /// If its pattern matches no function, its status is 0 or its device does not exist.
    pub fn inject(&self, fault: Fault) -> Result<Injection, OptionsError> {
        let injection = Injection::new(fault, self.0.options.devices)?;
        self.0.injections().push(injection.clone());
        Ok(injection)
    }

    /// Every misuse that strict mode has reported, oldest first, up to a thousand. Each also failed the offending
    /// call or the next synchronisation. Empty unless the instance is strict.
    pub fn violations(&self) -> Vec<String> {
        lock(&self.0.violations).clone()
    }

    /// Every allocation, descriptor, executor, stream, event, graph and communicator that is live, or that was still
    /// live when its device was reset.
    pub fn leaks(&self) -> Vec<String> {
        let mut leaks = self.0.memory().leaks();
        leaks.extend(self.0.descriptors().leaks());
        leaks.extend(self.0.state().leaks());
        leaks
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        let (tally, plans, memory) = (&self.0.tally, self.0.plans(), self.0.memory());
        Counters {
            operator_launches: tally.operator_launches.get(),
            hidden_copies: tally.hidden_copies.get(),
            synchronizations: tally.synchronizations.get(),
            device_allocations: tally.device_allocations.get(),
            graph_replays: tally.graph_replays.get(),
            collective_calls: tally.collective_calls.get(),
            collective_bytes: tally.collective_bytes.get(),
            aiv_collective_calls: tally.aiv_collective_calls.get(),
            unrepeatable_calls: tally.unrepeatable_calls.get(),
            staged_fill_bytes: tally.staged_fill_bytes.get(),
            cached_plans: plans.len(),
            pinned_plans: plans.pinned(),
            bytes_in_use: memory.in_use(),
            peak_bytes: memory.peak(),
        }
    }

    /// Whether it [holds no data and computes nothing](Options::dry_run).
    pub fn is_dry_run(&self) -> bool {
        self.0.options.dry_run
    }

    /// Whether it [asks for weights in FRACTAL_NZ](Options::prefers_nz). A dry run stands for a card, and so always does.
    pub fn prefers_nz(&self) -> bool {
        self.0.options.prefers_nz || self.is_dry_run()
    }

    /// The memory of each device, by index.
    pub fn memory_use(&self) -> Vec<MemoryUse> {
        self.0.memory().by_device().to_vec()
    }
}

impl fmt::Debug for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Instance").field(&self.0.options).finish()
    }
}

const MAX_VIOLATIONS: usize = 1000;

/// Instances by the id in their handles.
static REGISTRY: Mutex<BTreeMap<usize, Weak<Shared>>> = Mutex::new(BTreeMap::new());

pub(super) struct Shared {
    pub id: usize,
    pub options: Options,
    pub initialized: AtomicBool,
    /// Whether `aclnnInit` has been called.
    pub has_operators: AtomicBool,
    pub determinism: Determinism,
    /// The device of the first communicator, on which HCCL has loaded its vector kernels.
    pub aiv_device: OnceLock<usize>,
    pub tally: Tally,
    pub workspaces: Workspaces,
    /// Wakes those who wait for a stream or an external event. Goes with `state`.
    pub progress: Condvar,
    state: Mutex<State>,
    memory: Mutex<Memory>,
    descriptors: Mutex<Descriptors>,
    plans: Mutex<PlanCache>,
    violations: Mutex<Vec<String>>,
    injections: Mutex<Vec<Injection>>,
    /// Owned by the streams' workers.
    pool: Mutex<Weak<ThreadPool>>,
}

impl Shared {
    pub fn new(options: Options) -> Arc<Self> {
        static CREATED: AtomicUsize = AtomicUsize::new(0);
        let of_chips = options.dry_run.then_some(options.chip.memory * options.devices);
        let budget = options.memory.or(of_chips).unwrap_or_else(memory::available_on_host);
        let mut registry = lock(&REGISTRY);
        registry.retain(|_, shared| shared.strong_count() > 0);
        let id = loop {
            let id = CREATED.fetch_add(1, Relaxed) % FIELD_MAX + 1;
            if !registry.contains_key(&id) {
                break id;
            }
        };
        let shared = Arc::new(Self {
            id,
            initialized: AtomicBool::new(false),
            has_operators: AtomicBool::new(false),
            determinism: Determinism::default(),
            aiv_device: OnceLock::new(),
            workspaces: Workspaces::for_device(options.dry_run, budget / options.devices.max(1)),
            tally: Tally::default(),
            progress: Condvar::new(),
            state: Mutex::new(State::new(id, options.devices)),
            memory: Mutex::new(Memory::new(budget, options.devices)),
            descriptors: Mutex::new(Descriptors::new(id)),
            plans: Mutex::default(),
            violations: Mutex::default(),
            injections: Mutex::default(),
            pool: Mutex::default(),
            options,
        });
        registry.insert(id, Arc::downgrade(&shared));
        shared
    }

    pub fn with_id(id: usize) -> Option<Arc<Self>> {
        lock(&REGISTRY).get(&id)?.upgrade()
    }

    pub fn all() -> Vec<Arc<Self>> {
        lock(&REGISTRY).values().filter_map(Weak::upgrade).collect()
    }

    pub fn is_strict(&self) -> bool {
        self.options.strict
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn memory(&self) -> MutexGuard<'_, Memory> {
        lock(&self.memory)
    }

    pub fn descriptors(&self) -> MutexGuard<'_, Descriptors> {
        lock(&self.descriptors)
    }

    pub fn plans(&self) -> MutexGuard<'_, PlanCache> {
        lock(&self.plans)
    }

    pub fn injections(&self) -> MutexGuard<'_, Vec<Injection>> {
        lock(&self.injections)
    }

    pub fn pool(&self) -> Arc<ThreadPool> {
        let mut shared = lock(&self.pool);
        shared.upgrade().unwrap_or_else(|| {
            let cores = || std::thread::available_parallelism().map_or(1, usize::from);
            let threads = if self.options.dry_run { 1 } else { self.options.threads.unwrap_or_else(cores) };
            let pool = Arc::new(ThreadPool::new(threads));
            *shared = Arc::downgrade(&pool);
            pool
        })
    }

    /// Lists `error` among the violations if it is one, and only once however far it travels.
    pub fn note(&self, error: &mut Error) {
        if std::mem::take(&mut error.is_misuse) && self.is_strict() {
            let mut violations = lock(&self.violations);
            if violations.len() < MAX_VIOLATIONS {
                violations.push(error.message.clone());
            }
        }
    }
}
