//! What a stream or a graph holds.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Instant;
use std::{ptr, slice};

use acl_sys::{ACL_ERROR_RT_AICORE_EXCEPTION, ACL_ERROR_RT_PARAM_INVALID, Operator};
use smallvec::SmallVec;

use super::collective::{Call, Communicator};
use super::graph::{Graph, Group};
use super::kernel_type::KernelType;
use super::memory::{Block, Place};
use super::state::State;
use super::{Error, Handle, Result, transfer};
use crate::kernels::ThreadPool;
use crate::ops::Plan;

#[derive(Clone)]
pub(super) enum Task {
    Work(Arc<Work>),
    /// Fails if the host has changed pinned memory since the next task, which reads it, was queued.
    Verify(Arc<[Fingerprint]>),
    /// An event's record: notes the time.
    Stamp(Arc<OnceLock<Instant>>),
    /// Waits for another stream to get this far.
    Wait(Position),
    /// An external event's record.
    Set(Flag),
    /// An external event's reset.
    Clear(Flag),
    /// Waits until an external event is set, by a record that may not be queued yet.
    WaitFor(Flag),
    Replay(Arc<Graph>),
    /// In a graph: whatever the group holds when its turn comes.
    Group(Arc<Group>),
    /// Replaces what a group holds.
    Update(Arc<Group>, Arc<[Arc<Work>]>),
}

/// Whether an external event is set. Changes only under the state lock.
pub(super) type Flag = Arc<AtomicBool>;

/// The point at which a stream has finished its first `tasks` tasks.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub stream: Handle,
    pub tasks: u64,
}

impl Task {
    /// The name of work in this task that would race with reading `bytes`, or with writing them.
    pub fn conflict(&self, bytes: &Range<usize>, writes: bool) -> Option<&'static str> {
        let in_work = |work: &Arc<Work>| {
            work.uses.iter().any(|used| (writes || used.writes) && used.overlaps(bytes)).then(|| work.name())
        };
        match self {
            Self::Work(work) => in_work(work),
            Self::Replay(graph) => graph.tasks.iter().find_map(|task| task.conflict(bytes, writes)),
            Self::Group(group) => group.works().iter().find_map(in_work),
            Self::Update(_, works) => works.iter().find_map(in_work),
            _ => None,
        }
    }

    /// Whether this task holds a collective on a communicator that is `wanted`.
    pub fn has_collective(&self, wanted: &impl Fn(&Communicator) -> bool) -> bool {
        match self {
            Self::Work(work) => matches!(&work.action, Action::Collective(communicator, _) if wanted(communicator)),
            Self::Replay(graph) => graph.tasks.iter().any(|task| task.has_collective(wanted)),
            _ => false,
        }
    }

    pub fn waits_for(&self, flag: &Flag) -> bool {
        match self {
            Self::WaitFor(awaited) => Arc::ptr_eq(awaited, flag),
            Self::Replay(graph) => graph.tasks.iter().any(|task| task.waits_for(flag)),
            _ => false,
        }
    }

    /// The check that goes before `tasks` in strict mode, if they read pinned memory that only the host writes.
    /// Tasks behind an external event are left out: the host may fill their memory until it records the event.
    pub fn verifier(state: &State, tasks: &[Task]) -> Option<Self> {
        let ungated = tasks.iter().take_while(|task| !matches!(task, Self::WaitFor(_)));
        let works = ungated.filter_map(|task| if let Self::Work(work) = task { Some(work) } else { None });
        let sources =
            works.flat_map(|work| &work.uses).filter(|used| used.block.place == Place::Pinned && !used.writes);
        let settled = sources.filter(|source| state.queued_conflict(&source.bytes, false).is_none());
        let prints: Arc<[_]> = settled.map(|source| Fingerprint { hash: source.hash(), of: source.clone() }).collect();
        (!prints.is_empty()).then_some(Self::Verify(prints))
    }
}

/// Bytes that are known to lie inside a block, which this keeps mapped.
#[derive(Clone)]
pub(super) struct Use {
    pub block: Arc<Block>,
    pub bytes: Range<usize>,
    pub writes: bool,
}

impl Use {
    pub fn overlaps(&self, bytes: &Range<usize>) -> bool {
        self.bytes.start < bytes.end && bytes.start < self.bytes.end
    }

    pub fn pointer(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.bytes.start)
    }

    fn hash(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        // SAFETY: the bytes are mapped, and the host may not write them while a copy of them is queued.
        hasher.write(unsafe { slice::from_raw_parts(self.pointer(), self.bytes.len()) });
        hasher.finish()
    }
}

pub(super) struct Fingerprint {
    of: Use,
    hash: u64,
}

impl Fingerprint {
    pub fn verify(&self) -> Result {
        if self.of.hash() == self.hash {
            return Ok(());
        }
        let message = format!(
            "the host overwrote {} bytes of pinned memory before their queued copy ran; wait for the copy first",
            self.of.bytes.len()
        );
        Err(Error::misuse(ACL_ERROR_RT_PARAM_INVALID, message).within("aclrtMemcpyAsync"))
    }
}

/// A task that touches memory.
pub(super) struct Work {
    pub action: Action,
    /// All the memory that `action` touches.
    pub uses: SmallVec<[Use; 6]>,
}

#[allow(clippy::large_enum_variant, reason = "most work is an operator, which a box would cost another allocation")]
pub(super) enum Action {
    /// `workspace` is 0 if the plan needs none.
    Operator { plan: Plan, kernel_type: KernelType, workspace: usize },
    /// From the first use to the second.
    Copy,
    /// Of the only use.
    Fill(u8),
    /// From the first use to the second.
    Collective(Arc<Communicator>, Call),
}

impl Work {
    pub fn name(&self) -> &'static str {
        match &self.action {
            Action::Operator { plan, .. } => plan.operator().name(),
            Action::Copy => "aclrtMemcpyAsync",
            Action::Fill(_) => "aclrtMemsetAsync",
            Action::Collective(_, call) => call.name(),
        }
    }

    pub fn run(&self, pool: &ThreadPool, strict: bool) -> Result {
        if self.uses.iter().any(|used| used.block.is_freed()) {
            let message = "its memory was freed before it ran; aclrtFree and aclrtFreeHost wait for no stream";
            return Err(Error::misuse(ACL_ERROR_RT_AICORE_EXCEPTION, message).within(self.name()));
        }
        let is_hollow = self.uses.iter().any(|used| used.block.hollow);
        // SAFETY: `uses` keeps every byte that is touched mapped. As on a card, it is for the caller of the ABI to
        // order tasks and host accesses that share memory.
        unsafe {
            match &self.action {
                Action::Copy if self.uses[0].block.place == Place::Pinned && !is_hollow => {
                    let (src, dst) = (&self.uses[0], &self.uses[1]);
                    dst.block.upload(pool, dst.bytes.start, slice::from_raw_parts(src.pointer(), src.bytes.len()));
                }
                Action::Copy => {
                    let real = |used: &Use| (!used.block.hollow).then_some(used.bytes.start);
                    transfer::move_bytes(real(&self.uses[0]), real(&self.uses[1]), self.uses[0].bytes.len());
                }
                _ if is_hollow => {}
                // As a fill it commits no memory, so that a large cache costs only what is used of it.
                Action::Operator { plan, .. }
                    if plan.operator() == Operator::InplaceZero && plan.hidden_copies() == 0 =>
                {
                    self.uses.iter().take(1).for_each(|used| used.block.fill(used.bytes.clone(), 0));
                }
                Action::Operator { plan, workspace, .. } => {
                    let outcome = plan.run(pool, ptr::with_exposed_provenance_mut(*workspace), strict);
                    outcome.map_err(|fault| Error::new(fault.status, fault.message))?;
                }
                Action::Collective(communicator, call) => communicator.exchange(*call, &self.uses)?,
                Action::Fill(value) => self.uses[0].block.fill(self.uses[0].bytes.clone(), *value),
            }
        }
        Ok(())
    }
}
