//! The one place where operators are called.

use std::ffi::{CStr, CString};
use std::fmt;

use acl_sys::{Api, LaunchFn, Operator, RawArg, aclOpExecutor};

use super::descriptors::{Descriptors, positions};
use super::device::Handle;
use super::dtype::DType;
use super::error::{Error, Result, log_failure, recent_message, require};
use super::graph;
use super::stream::Stream;
use super::tensor::Tensor;
use super::workspaces::Workspaces;

/// What an operator does with a tensor. CANN's prototypes do not tell: many outputs are `const`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Input,
    Output,
    InPlace,
}

#[derive(Clone, Copy)]
pub(super) enum Arg<'a> {
    None,
    Tensor(&'a Tensor, Role),
    List(&'a [Tensor], Role),
    Ints(&'a [i64]),
    Scalar(f64, DType),
    Str(&'a CStr),
    Int(i64),
    Float(f64),
    Bool(bool),
    /// No operator that we declare takes these three.
    Single(f32),
    Floats(&'a [f32]),
    Bools(&'a [bool]),
}

impl<'a> Arg<'a> {
    pub(super) fn input(tensor: &'a Tensor) -> Self {
        Self::Tensor(tensor, Role::Input)
    }

    pub(super) fn output(tensor: &'a Tensor) -> Self {
        Self::Tensor(tensor, Role::Output)
    }

    pub(super) fn in_place(tensor: &'a Tensor) -> Self {
        Self::Tensor(tensor, Role::InPlace)
    }

    pub(super) fn optional(tensor: Option<&'a Tensor>) -> Self {
        tensor.map_or(Self::None, Self::input)
    }

    pub(super) fn input_list(only: &'a Tensor) -> Self {
        Self::List(std::slice::from_ref(only), Role::Input)
    }

    pub(super) fn size(value: usize) -> Self {
        Self::Int(i64::try_from(value).unwrap_or(i64::MAX))
    }

    pub(super) fn tensors(&self) -> (&'a [Tensor], Role) {
        match *self {
            Self::Tensor(tensor, role) => (std::slice::from_ref(tensor), role),
            Self::List(tensors, role) => (tensors, role),
            _ => (&[], Role::Input),
        }
    }
}

impl fmt::Display for Arg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("NULL"),
            Self::Tensor(tensor, _) => write!(f, "{tensor}"),
            Self::List(tensors, _) => {
                write!(f, "[{}]", tensors.iter().map(Tensor::to_string).collect::<Vec<_>>().join(", "))
            }
            Self::Ints(values) if values.len() > 16 => write!(f, "{:?} and {} more", &values[..16], values.len() - 16),
            Self::Ints(values) => write!(f, "{values:?}"),
            Self::Scalar(value, _) | Self::Float(value) => write!(f, "{value:?}"),
            Self::Str(text) => write!(f, "{text:?}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Single(value) => write!(f, "{value:?}"),
            Self::Floats(values) => write!(f, "{values:?}"),
            Self::Bools(values) => write!(f, "{values:?}"),
        }
    }
}

/// An argument that owns what an [`Arg`] borrows.
pub(super) enum OwnedArg {
    Plain(Arg<'static>),
    Tensor(Tensor, Role),
    List(Vec<Tensor>, Role),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Bools(Vec<bool>),
    Str(CString),
}

impl OwnedArg {
    pub(super) fn new(arg: &Arg, keep: impl Fn(&Tensor) -> Tensor) -> Self {
        match *arg {
            Arg::Tensor(tensor, role) => Self::Tensor(keep(tensor), role),
            Arg::List(tensors, role) => Self::List(tensors.iter().map(keep).collect(), role),
            Arg::Ints(values) => Self::Ints(values.into()),
            Arg::Floats(values) => Self::Floats(values.into()),
            Arg::Bools(values) => Self::Bools(values.into()),
            Arg::Str(text) => Self::Str(text.into()),
            Arg::None => Self::Plain(Arg::None),
            Arg::Scalar(value, dtype) => Self::Plain(Arg::Scalar(value, dtype)),
            Arg::Int(value) => Self::Plain(Arg::Int(value)),
            Arg::Float(value) => Self::Plain(Arg::Float(value)),
            Arg::Bool(value) => Self::Plain(Arg::Bool(value)),
            Arg::Single(value) => Self::Plain(Arg::Single(value)),
        }
    }

    pub(super) fn borrow(&self) -> Arg<'_> {
        match self {
            Self::Plain(arg) => *arg,
            Self::Tensor(tensor, role) => Arg::Tensor(tensor, *role),
            Self::List(tensors, role) => Arg::List(tensors, *role),
            Self::Ints(values) => Arg::Ints(values),
            Self::Floats(values) => Arg::Floats(values),
            Self::Bools(values) => Arg::Bools(values),
            Self::Str(text) => Arg::Str(text),
        }
    }
}

/// What differs between an [`Operator`] that we declare and one that is called by name.
pub(super) trait Callee: Copy + fmt::Display {
    fn declared(self) -> Option<Operator>;

    fn phase_two(self, api: &Api) -> Result<LaunchFn>;

    /// `None` if `args` do not fit.
    ///
    /// # Safety
    /// Every pointer in `args` must be null or a live descriptor (or C string) of this provider.
    unsafe fn phase_one(self, api: &Api, args: &[RawArg], size: &mut u64, executor: &mut Executor) -> Option<i32>;

    fn failure(self, arguments: String, status: i32, message: String) -> Error;
}

pub(super) type Executor = *mut aclOpExecutor;

impl Callee for Operator {
    fn declared(self) -> Option<Operator> {
        Some(self)
    }

    fn phase_two(self, api: &Api) -> Result<LaunchFn> {
        api.launcher(self).ok_or_else(|| Error::Missing { function: self.name() })
    }

    unsafe fn phase_one(self, api: &Api, args: &[RawArg], size: &mut u64, executor: &mut Executor) -> Option<i32> {
        // SAFETY: the caller's promise.
        unsafe { api.plan(self, args, size, executor) }
    }

    fn failure(self, arguments: String, status: i32, message: String) -> Error {
        Error::Operator { operator: self, arguments, status, message }
    }
}

/// One call of an operator, as a record of named arguments in the order of its C parameters.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a, O = Operator> {
    pub(crate) operator: O,
    pub(super) args: &'a [(&'a str, Arg<'a>)],
}

/// Stands around every operator call on a stream made by [`Stream::with_hook`]. No lock is held, so it may copy, wait
/// and record events on that stream.
pub(crate) trait Hook: Send + Sync {
    /// `queue` makes the call.
    fn around(&self, call: &Call, queue: &dyn Fn() -> Result<()>) -> Result<()>;

    /// Whether it looks for wrong results, so that a kernel which gives them must not be passed over.
    fn checks_results(&self) -> bool {
        false
    }
}

/// Queues `operator` on the stream of its tensors.
pub(super) fn launch(operator: Operator, args: &[(&str, Arg)]) -> Result<()> {
    let call = Call { operator, args };
    let stream = call.check_tensors()?;
    match stream.hook() {
        None => call.queue_on(stream),
        Some(hook) => hook.around(&call, &|| call.queue_on(stream)),
    }
}

#[expect(private_bounds, reason = "only hooks are outside this module, and they see declared operators")]
impl<'a, O: Callee> Call<'a, O> {
    pub(super) fn tensors(&self) -> impl Iterator<Item = (&'a str, &'a Tensor, Role)> {
        self.args.iter().flat_map(|(name, arg)| {
            let (tensors, role) = arg.tensors();
            tensors.iter().map(move |tensor| (*name, tensor, role))
        })
    }

    /// The stream that all the tensors share. A card would check neither this nor aliasing.
    pub(super) fn check_tensors(&self) -> Result<&'a Stream> {
        let operator = self.operator;
        let Some((first, tensor, _)) = self.tensors().next() else {
            return Err(Error::Invalid(format!("{operator} was given no tensor")));
        };
        let stream = tensor.stream();
        for (index, (name, tensor, role)) in self.tensors().enumerate() {
            require!(tensor.stream().is(stream), "{operator}: {name} and {first} belong to different streams");
            if role == Role::InPlace {
                require!(!tensor.repeats_elements(), "{operator} overwrites {name}, but elements of {tensor} coincide");
                for (_, (other_name, other, _)) in self.tensors().enumerate().filter(|(other, _)| *other != index) {
                    require!(!tensor.overlaps(other), "{operator} overwrites {name}, which overlaps {other_name}");
                }
            }
        }
        Ok(stream)
    }

    pub(super) fn queue_on(&self, stream: &Stream) -> Result<()> {
        let api = stream.device().bind()?;
        stream.device().note_operator();
        let mut queue = stream.queue();
        stream.make_room(&mut queue)?;
        if queue.recording.is_some() {
            return graph::record(self, stream, &mut queue).map(|()| stream.count_call(&mut queue, self));
        }
        let planned = self.plan(api)?;
        if stream.plans_only() {
            queue.planned_workspaces =
                queue.planned_workspaces.max(Workspaces::of(self, api, planned.workspace_bytes)?);
            return Ok(());
        }
        let workspace = stream.workspace(&mut queue, planned.workspace_bytes as usize)?;
        queue.queued += 1;
        planned.launch(stream, workspace).map(|()| stream.count_call(&mut queue, self))
    }

    /// Phase one.
    pub(super) fn plan(&self, api: &'a Api) -> Result<Planned<'a, O>> {
        let mut descriptors = Descriptors::new(api);
        match self.operator.declared() {
            Some(operator) => descriptors.describe(operator, self.args, &positions(operator, self.args)?)?,
            None => descriptors.describe_in_order(self.args)?,
        }
        self.plan_with(api, descriptors)
    }

    /// Phase one, given this call's `descriptors`.
    pub(super) fn plan_with(&self, api: &'a Api, descriptors: Descriptors<'a>) -> Result<Planned<'a, O>> {
        let operator = self.operator;
        let phase_two = operator.phase_two(api)?;
        let (mut workspace_bytes, mut executor) = (0, std::ptr::null_mut());
        // SAFETY: the descriptors are live and this provider's.
        match unsafe { operator.phase_one(api, descriptors.args(), &mut workspace_bytes, &mut executor) } {
            Some(status) => self.check(api, status)?,
            None => {
                return Err(Error::Invalid(format!(
                    "{operator}({self}): an argument is of the wrong kind, or one too many"
                )));
            }
        }
        Ok(Planned {
            call: *self,
            api,
            phase_two,
            executor: Some(executor),
            workspace_bytes,
            _descriptors: descriptors,
        })
    }

    fn check(&self, api: &Api, status: i32) -> Result<()> {
        if status == acl_sys::ACLNN_SUCCESS {
            return Ok(());
        }
        Err(self.operator.failure(self.to_string(), status, recent_message(api)))
    }
}

/// A call between its two phases.
pub(super) struct Planned<'a, O> {
    call: Call<'a, O>,
    api: &'a Api,
    phase_two: LaunchFn,
    /// `None` once launched.
    executor: Option<Executor>,
    pub(super) workspace_bytes: u64,
    _descriptors: Descriptors<'a>,
}

impl<O: Callee> Planned<'_, O> {
    /// Phase two. `workspace` has `workspace_bytes` bytes and, like the tensors, outlives the task.
    pub(super) fn launch(mut self, stream: &Stream, workspace: Handle) -> Result<()> {
        let executor = self.executor.take().unwrap_or_default();
        stream.device().tally().operator_calls.add_one();
        // SAFETY: the executor is fresh and its descriptors are live. The workspace and every tensor belong to a
        // stream, which frees nothing before the task has run.
        self.call
            .check(self.api, unsafe { (self.phase_two)(workspace.0, self.workspace_bytes, executor, stream.raw()) })
    }
}

impl<O> Drop for Planned<'_, O> {
    fn drop(&mut self) {
        if let Some(executor) = self.executor {
            // SAFETY: the executor was never launched, so it is still ours to destroy.
            log_failure(unsafe { call!(self.api, aclDestroyAclOpExecutor(executor)) });
        }
    }
}

impl<O> fmt::Display for Call<'_, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let given = self.args.iter().filter(|(_, arg)| !matches!(arg, Arg::None));
        f.write_str(&given.map(|(name, arg)| format!("{name}: {arg}")).collect::<Vec<_>>().join(", "))
    }
}
