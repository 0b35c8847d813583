//! The two-phase operator call.

use std::ffi::CStr;

use acl_sys::*;
use smallvec::SmallVec;

use super::descriptor::Descriptor;
use super::kernel_type::KernelType;
use super::memory::{Memory, Place};
use super::options::Plant;
use super::task::{Action, Use, Work};
use super::thread::{self, Caller};
use super::{Error, Handle, Result, determinism, fault, plan_cache, process, stream};
use crate::ops::{self, Access, Arg, Plan};

/// What a tensor's data pointer and a workspace must be aligned to.
const DATA_ALIGNMENT: usize = 32;

/// Which form of phase one was called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// `…GetWorkspaceSize`
    Launch,
    /// `…GetMaxWorkspaceSize`, which looks only at how long its int arrays are.
    Sizing,
}

pub(super) struct Executor {
    plan: Plan,
    purpose: Purpose,
    kernel_type: KernelType,
    is_repeatable: bool,
    /// By parameter name. CANN's executor points into these, so they must outlive phase two.
    descriptors: SmallVec<[(&'static str, Descriptor); 8]>,
    /// Each tensor's data pointer, by parameter name.
    bases: SmallVec<[(&'static str, usize); 8]>,
}

impl Executor {
    pub fn operator(&self) -> Operator {
        self.plan.operator()
    }

    /// Checks that `access` lies in the allocation that its tensor's data pointer points into.
    fn claim(&self, memory: &Memory, device: usize, access: Access) -> Result<Use> {
        // Of a list's members, the access belongs to the one that starts closest below it.
        let bases = self.bases.iter().filter(|&&(name, base)| name == access.name && base <= access.bytes.start);
        let base = bases.map(|&(_, base)| base).max().unwrap_or(access.bytes.start);
        let claimed = memory.claim(base, access.bytes, access.writes).and_then(|used| {
            if used.block.place != Place::Device(device) {
                return Err(Error::invalid(format!("it is not in the memory of device {device}")));
            }
            if !base.is_multiple_of(DATA_ALIGNMENT) {
                return Err(Error::invalid("its address is not aligned to 32 bytes; slice with the tensor's offset"));
            }
            Ok(used)
        });
        claimed.map_err(|error| error.within(access.name).with_status(ACLNN_ERR_PARAM_INVALID))
    }
}

/// Phase one: returns the workspace size and the executor.
///
/// # Safety
/// Each string in `raw_args` must be NULL or a C string.
pub(crate) unsafe fn plan(operator: Operator, purpose: Purpose, raw_args: &[RawArg]) -> Result<(u64, Handle)> {
    let caller = Caller::get()?;
    process::check_kernels(&caller)?;
    let (shared, is_repeatable) = (&caller.shared, determinism::is_repeatable(&caller, operator));
    let mut args = Vec::with_capacity(raw_args.len());
    let (mut descriptors, mut bases) = (SmallVec::new(), SmallVec::new());
    let mut table = shared.descriptors();
    for (&Param { name, .. }, &raw) in operator.params().iter().zip(raw_args) {
        let mut snapshot = |descriptor: Descriptor| {
            if descriptor.handle().is_null() {
                return Ok(Arg::Null);
            }
            descriptors.push((name, descriptor));
            table.snapshot(descriptor).map_err(|error| error.within(name))
        };
        let mut arg = match raw {
            RawArg::Tensor(tensor) => snapshot(Descriptor::Tensor(Handle::of(tensor)))?,
            RawArg::TensorList(list) => snapshot(Descriptor::TensorList(Handle::of(list)))?,
            RawArg::IntArray(array) => snapshot(Descriptor::IntArray(Handle::of(array)))?,
            RawArg::Scalar(scalar) => snapshot(Descriptor::Scalar(Handle::of(scalar)))?,
            // SAFETY: the caller's promise.
            RawArg::Str(text) if !text.is_null() => Arg::Str(unsafe { CStr::from_ptr(text) }.to_string_lossy().into()),
            RawArg::Int(value) => Arg::Int(value),
            RawArg::Float(value) => Arg::Float(value),
            RawArg::Bool(value) => Arg::Bool(value),
            _ => Arg::Null,
        };
        match &mut arg {
            Arg::IntArray(values) if purpose == Purpose::Sizing => values.fill(0),
            Arg::Tensor(tensor) => bases.push((name, tensor.data)),
            Arg::TensorList(members) => bases.extend(members.iter().flatten().map(|tensor| (name, tensor.data))),
            _ => {}
        }
        args.push(arg);
    }
    if let (Operator::GroupedMatmulV4 | Operator::GroupedMatmulV5, &[_, RawArg::TensorList(weight), ..]) =
        (operator, raw_args)
    {
        table.rewrite_members(Handle::of(weight), ops::rewrite_carrier);
    }
    drop(table);

    let plan = ops::plan(operator, &args, shared.options.profile).or_else(|refusal| Plan::hiding(operator, refusal));
    match &plan {
        Ok(_) if shared.is_strict() && ops::is_generated(operator) => {
            shared.plans().keep(plan_cache::key(operator, &args));
        }
        Err(refusal) if refusal.status == ACLNN_ERR_INNER_TILING_ERROR => shared.plans().pin(),
        _ => {}
    }
    let plan = plan.map_err(|refusal| {
        // The entry point adds its own name.
        let reason = refusal.message.strip_prefix(operator.name()).and_then(|rest| rest.strip_prefix(": "));
        Error::new(refusal.status, reason.unwrap_or(&refusal.message))
    })?;
    let workspace_size = shared.workspaces.size(&plan, purpose) as u64;
    let kernel_type = KernelType::of(operator, &args);
    let executor = Box::new(Executor { plan, purpose, kernel_type, is_repeatable, descriptors, bases });
    let executor = shared.descriptors().executors.insert(executor)?;
    Ok((workspace_size, executor))
}

/// Phase two. It consumes the executor even if it fails, unless the thread has no context.
pub(crate) fn launch(operator: Operator, workspace: usize, size: u64, executor: Handle, stream: Handle) -> Result {
    let caller = Caller::using(executor)?;
    let executor = take_executor(&caller, operator, executor)?;
    fault::in_call(operator.name())?;
    if let Some(reason) = executor.plan.hidden_refusal() {
        return Err(Error::new(ACLNN_ERR_INNER_NULLPTR, reason));
    }
    match caller.shared.options.planted.iter().find(|(_, planted)| *planted == operator) {
        Some((Plant::Crash, _)) => std::process::abort(),
        Some((Plant::Hang, _)) => loop {
            std::thread::park();
        },
        Some((Plant::Wrong, _)) => return Ok(()),
        None => {}
    }

    let memory = caller.shared.memory();
    let mut uses = SmallVec::<[Use; 6]>::new();
    for access in executor.plan.accesses() {
        uses.push(executor.claim(&memory, caller.device, access)?);
    }
    let needed = caller.shared.workspaces.size(&executor.plan, Purpose::Launch);
    if needed > 0 {
        if workspace == 0 {
            return Err(Error::misuse(
                ACLNN_ERR_PARAM_NULLPTR,
                format!("the workspace is NULL; {needed} bytes are needed"),
            ));
        }
        if size < needed as u64 {
            let message = format!("the workspace has {size} bytes; {needed} are needed");
            return Err(Error::misuse(ACLNN_ERR_PARAM_INVALID, message));
        }
        let bytes = workspace..workspace.saturating_add(needed);
        if uses.iter().any(|used| used.overlaps(&bytes)) {
            return Err(Error::misuse(ACLNN_ERR_PARAM_INVALID, "the workspace overlaps one of the tensors"));
        }
        uses.push(executor.claim(&memory, caller.device, Access { name: "workspace", bytes, writes: true })?);
    }
    drop(memory);

    let hidden_copies = executor.plan.hidden_copies();
    let action = Action::Operator {
        plan: executor.plan,
        kernel_type: executor.kernel_type,
        workspace: if needed > 0 { workspace } else { 0 },
    };
    stream::submit_work(&caller, stream, Work { action, uses })?;
    caller.shared.tally.operator_launches.add(1);
    caller.shared.tally.hidden_copies.add(hidden_copies);
    caller.shared.tally.unrepeatable_calls.add(usize::from(!executor.is_repeatable));
    Ok(())
}

fn take_executor(caller: &Caller, operator: Operator, handle: Handle) -> Result<Box<Executor>> {
    if handle.is_null() {
        return Err(Error::misuse(ACLNN_ERR_PARAM_NULLPTR, "the aclOpExecutor is NULL"));
    }
    let mut table = caller.shared.descriptors();
    let executor = table.executors.remove(handle)?;
    if executor.operator() != operator {
        let message = format!("the aclOpExecutor was planned for {}", executor.operator());
        return Err(Error::misuse(ACLNN_ERR_PARAM_INVALID, message));
    }
    if executor.purpose == Purpose::Sizing {
        let message = "an aclOpExecutor from GetMaxWorkspaceSize can only be destroyed";
        return Err(Error::misuse(ACLNN_ERR_PARAM_INVALID, message));
    }
    if let Some((name, _)) = executor.descriptors.iter().find(|&&(_, descriptor)| !table.is_live(descriptor)) {
        let message = format!("the descriptor of {name} was destroyed between the phases; keep it until this returns");
        return Err(Error::misuse(ACLNN_ERR_PARAM_INVALID, message));
    }
    Ok(executor)
}

/// `aclDestroyAclOpExecutor`
pub(crate) fn destroy_executor(executor: Handle) -> Result {
    if executor.is_null() {
        return Err(Error::misuse(ACLNN_ERR_PARAM_NULLPTR, "the aclOpExecutor is NULL"));
    }
    thread::owner(executor)?.descriptors().executors.remove(executor).map(drop)
}
