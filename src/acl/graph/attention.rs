//! An attention call in a graph, which is rewritten with new lengths for each replay.

use acl_sys::{Api, Operator};
use smallvec::SmallVec;

use crate::acl::descriptors::{Descriptors, Positions, positions};
use crate::acl::device::Handle;
use crate::acl::error::{Error, Result, require};
use crate::acl::event::Event;
use crate::acl::inspect::tape::Task;
use crate::acl::launch::{Arg, Call, OwnedArg};
use crate::acl::ops::length_list;
use crate::acl::stream::{Queue, Stream};
use crate::acl::tensor::Tensor;

const KV_LENGTHS: &str = "actualSeqLengthsKv";
const QUERY_LENGTHS: &str = "actualSeqLengths";
const BLOCK_TABLE: &str = "blockTable";

/// What a replay's attention calls are given, with an entry for each sequence.
#[derive(Clone, Copy)]
pub(crate) struct Lengths<'a> {
    /// For paged calls in the TND layout whose tokens divide otherwise than when they were captured. There may be fewer
    /// sequences than then, which take the first rows of the block table.
    pub query: Option<&'a [usize]>,
    pub kv: &'a [usize],
}

/// [`Lengths`] as CANN takes them.
pub(super) struct LengthLists {
    pub query_ends: Option<SmallVec<[i64; 32]>>,
    pub kv: SmallVec<[i64; 32]>,
}

impl From<Lengths<'_>> for LengthLists {
    fn from(Lengths { query, kv }: Lengths) -> Self {
        Self { query_ends: query.map(|lengths| length_list(lengths, true)), kv: length_list(kv, false) }
    }
}

/// All that takes a search by name is settled at capture, since a step updates a task for every layer.
pub(super) struct AttentionTask {
    operator: Operator,
    /// Those that are given.
    args: Vec<(String, OwnedArg)>,
    positions: Positions,
    /// The places in `args` of what an update replaces.
    kv_lengths: usize,
    query_lengths: Option<usize>,
    block_table: Option<usize>,
    pub captured_lengths: Vec<i64>,
    group: Handle,
    pub updated: Event,
    workspace: Handle,
    workspace_bytes: u64,
}

impl AttentionTask {
    /// The KV lengths of `args`, if they are those of an attention call that has any.
    pub fn kv_lengths<'a>(args: &[(&str, Arg<'a>)]) -> Option<(usize, &'a [i64])> {
        args.iter().enumerate().find_map(|(place, &(name, arg))| match arg {
            Arg::Ints(lengths) if name.starts_with(KV_LENGTHS) => Some((place, lengths)),
            _ => None,
        })
    }

    /// A task for `call`, which must have [KV lengths](Self::kv_lengths). Nothing is recorded yet.
    pub fn new(call: &Call, stream: &Stream, queue: &mut Queue) -> Result<Self> {
        let given = Vec::from_iter(call.args.iter().copied().filter(|(_, arg)| !matches!(arg, Arg::None)));
        let place = |wanted: &str| given.iter().position(|(name, _)| *name == wanted);
        let (kv_lengths, captured) = Self::kv_lengths(&given).expect("the caller has found them");
        let workspace_bytes = largest_workspace(call, stream.device().bind()?)?;
        Ok(Self {
            operator: call.operator,
            // The graph's memory outlives the task, and owning the tensors would keep later layers from reusing theirs.
            args: given.iter().map(|(name, arg)| (name.to_string(), OwnedArg::new(arg, Tensor::unowned))).collect(),
            positions: positions(call.operator, &given)?,
            kv_lengths,
            query_lengths: place(QUERY_LENGTHS),
            block_table: place(BLOCK_TABLE),
            captured_lengths: captured.to_vec(),
            group: Handle::NULL,
            workspace: stream.workspace(queue, workspace_bytes as usize)?,
            workspace_bytes,
            updated: Event::external(stream.device())?,
        })
    }

    /// Records the call as a task group, behind a wait for its update.
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        let (api, mut group) = (stream.device().bind()?, Handle::NULL);
        // SAFETY: the stream and the event are live.
        unsafe {
            call!(api, aclrtStreamWaitEvent(stream.raw(), self.updated.raw.0))?;
            call!(api, aclrtResetEvent(self.updated.raw.0, stream.raw()))?;
            call!(api, aclmdlRICaptureTaskGrpBegin(stream.raw()))?;
        }
        let launched = self.launch(&self.borrowed_args(), stream, api);
        // SAFETY: ends the group begun above, and the pointer is to a local.
        let ended = unsafe { call!(api, aclmdlRICaptureTaskGrpEnd(stream.raw(), &mut group.0)) };
        self.group = group;
        launched.and(ended)
    }

    /// Rewrites the recorded call with new lengths. It computes nothing.
    pub fn update(&self, stream: &Stream, LengthLists { query_ends, kv }: &LengthLists) -> Result<()> {
        let table;
        let mut args = self.borrowed_args();
        args[self.kv_lengths].1 = Arg::Ints(kv);
        if let Some(ends) = query_ends {
            if let Some(place) = self.query_lengths {
                args[place].1 = Arg::Ints(ends);
            }
            if let Some(place) = self.block_table
                && let Arg::Tensor(whole, _) = args[place].1
            {
                table = whole.narrow(0, 0, kv.len())?;
                args[place].1 = Arg::input(&table);
            }
        }
        stream.device().tally().tape(|| [Task::of(&Call { operator: self.operator, args: &args })]);
        let (api, _one_at_a_time) = (stream.device().bind()?, stream.device().lock_updates());
        // SAFETY: the group belongs to a live graph, and no other update is under way.
        unsafe { call!(api, aclmdlRICaptureTaskUpdateBegin(stream.raw(), self.group.0)) }?;
        let launched = self.launch(&args, stream, api);
        // SAFETY: ends the update begun above.
        launched.and(unsafe { call!(api, aclmdlRICaptureTaskUpdateEnd(stream.raw())) })
    }

    fn borrowed_args(&self) -> Vec<(&str, Arg<'_>)> {
        self.args.iter().map(|(name, arg)| (name.as_str(), arg.borrow())).collect()
    }

    /// Both phases, in the workspace that is already fixed.
    fn launch(&self, args: &[(&str, Arg)], stream: &Stream, api: &Api) -> Result<()> {
        let Self { operator, workspace_bytes: bytes, .. } = *self;
        let mut descriptors = Descriptors::new(api);
        descriptors.describe(operator, args, &self.positions)?;
        let planned = Call { operator, args }.plan_with(api, descriptors)?;
        let needed = planned.workspace_bytes;
        require!(
            needed <= bytes,
            "{operator} needs a workspace of {needed} bytes, but its largest was given as {bytes}"
        );
        planned.launch(stream, self.workspace)
    }
}

/// The workspace that an attention call needs at any lengths. Of the versions that we call, only V4 tells.
pub(in crate::acl) fn largest_workspace(call: &Call, api: &Api) -> Result<u64> {
    require!(call.operator == Operator::FusedInferAttentionScoreV4, "{} cannot be captured; use V4", call.operator);
    let missing = Error::Missing { function: "aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize" };
    let mut sizing = *api;
    sizing.aclnnFusedInferAttentionScoreV4GetWorkspaceSize =
        Some(api.aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize.ok_or(missing)?);
    call.plan(&sizing).map(|planned| planned.workspace_bytes)
}
