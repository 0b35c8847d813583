//! Failures on demand, for testing what a program does about them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use acl_sys::*;

use super::instance::Shared;
use super::{Error, OptionsError, Result, thread};

/// How many rules the process has. While there is none, a call pays one load for this module.
static RULES: AtomicUsize = AtomicUsize::new(0);

/// A failure for [`Instance::inject`](crate::Instance::inject) to cause. By default the next match fails, once.
///
/// A pattern is a C name in which one `*` may stand for any text: `aclrtMalloc`, `Hccl*`, `aclnn*GetWorkspaceSize`.
///
/// ```
/// use acl_cpu::{Fault, Instance, Options};
///
/// let instance = Instance::new(Options::default());
/// let injection = instance.inject(Fault::call("aclrtGetDeviceCount").after(1))?;
/// instance.select();
/// // SAFETY: the pointer is to a temporary.
/// let succeeds = || unsafe { instance.api().aclrtGetDeviceCount.unwrap()(&mut 0) } == acl_sys::ACL_SUCCESS;
/// assert_eq!([succeeds(), succeeds(), succeeds()], [true, false, true]);
/// assert_eq!((injection.matches(), injection.failures()), (3, 1));
/// # Ok::<(), acl_cpu::OptionsError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Fault {
    pattern: String,
    stage: Stage,
    after: u64,
    is_lasting: bool,
    status: Option<i32>,
    device: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Call,
    Task,
}

impl Fault {
    /// A call fails, or returns NULL, and does nothing. Only what a failed call gives up on a card is given up: phase
    /// two consumes its executor, and a capture, task group or task update ends.
    pub fn call(pattern: &str) -> Self {
        Self { pattern: pattern.into(), stage: Stage::Call, after: 0, is_lasting: false, status: None, device: None }
    }

    /// An operator, asynchronous copy, fill or collective is queued, and faults in place of running, in a replay too.
    /// The next wait reports it.
    pub fn task(pattern: &str) -> Self {
        Self { stage: Stage::Task, ..Self::call(pattern) }
    }

    /// Lets this many matches pass first.
    pub fn after(self, matches: u64) -> Self {
        Self { after: matches, ..self }
    }

    /// Fails every later match too.
    pub fn lasting(self) -> Self {
        Self { is_lasting: true, ..self }
    }

    /// Fails with this status. The default suits the function: out of memory for an allocation, a refusal for phase
    /// one, and so on.
    pub fn status(self, status: i32) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Matches only this device's tasks, or the calls of threads whose context is on it.
    pub fn on_device(self, index: usize) -> Self {
        Self { device: Some(index), ..self }
    }

    fn covers(&self, name: &str) -> bool {
        let is_task = || {
            Operator::from_name(name).is_some()
                || matches!(name, "aclrtMemcpyAsync" | "aclrtMemsetAsync" | "HcclAllReduce" | "HcclAllGather")
        };
        let is_named = match self.pattern.split_once('*') {
            Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
            None => name == self.pattern,
        };
        is_named && (self.stage == Stage::Call || is_task())
    }

    fn error(&self, name: &str) -> Error {
        let usual = match name {
            _ if self.stage == Stage::Task => ACL_ERROR_RT_AICORE_EXCEPTION,
            "aclrtMalloc" | "aclrtMallocHost" => ACL_ERROR_RT_MEMORY_ALLOCATION,
            "aclrtCreateStream" | "aclmdlRICaptureBegin" => ACL_ERROR_RT_NO_STREAM_RESOURCE,
            _ if name.starts_with("aclrtCreateEvent") => ACL_ERROR_RT_NO_EVENT_RESOURCE,
            _ if name.ends_with("WorkspaceSize") => ACLNN_ERR_PARAM_INVALID,
            _ if name.starts_with("aclnn") => ACLNN_ERR_RUNTIME_ERROR,
            _ if name.starts_with("Hccl") => HCCL_E_INTERNAL as i32,
            _ => ACL_ERROR_RT_INTERNAL_ERROR,
        };
        Error::new(self.status.unwrap_or(usual), "an injected fault")
    }
}

/// A [`Fault`] that has been injected. Dropping this leaves it in force.
#[derive(Clone, Debug)]
pub struct Injection(Arc<Rule>);

#[derive(Debug)]
struct Rule {
    fault: Fault,
    functions: Vec<&'static str>,
    matches: AtomicU64,
    failures: AtomicU64,
    is_cancelled: AtomicBool,
}

impl Injection {
    pub(super) fn new(fault: Fault, devices: usize) -> std::result::Result<Self, OptionsError> {
        let mut functions = Api::default().missing();
        functions.retain(|name| fault.covers(name));
        let problem = match fault {
            Fault { stage: Stage::Call, .. } if functions.is_empty() => "matches no function's C name",
            _ if functions.is_empty() => "matches no function that queues a task",
            // The caller would trust outputs that nothing wrote.
            Fault { status: Some(ACL_SUCCESS), .. } => "has the status 0, which means success",
            Fault { device: Some(index), .. } if index >= devices => "is on a device that the instance does not have",
            _ => {
                RULES.fetch_add(1, Relaxed);
                let (matches, failures, is_cancelled) = Default::default();
                return Ok(Self(Arc::new(Rule { fault, functions, matches, failures, is_cancelled })));
            }
        };
        Err(OptionsError(format!("the fault {:?} {problem}", fault.pattern)))
    }

    /// How many calls or tasks have matched, failed or not.
    pub fn matches(&self) -> u64 {
        self.0.matches.load(Relaxed)
    }

    /// How many of them it has failed.
    pub fn failures(&self) -> u64 {
        self.0.failures.load(Relaxed)
    }

    /// Ends it.
    pub fn cancel(&self) {
        self.0.is_cancelled.store(true, Relaxed);
    }
}

impl Rule {
    fn meet(&self, stage: Stage, name: &str, device: Option<usize>) -> Result {
        let Self { fault, functions, .. } = self;
        let is_here = fault.device.is_none() || fault.device == device;
        if fault.stage != stage || !is_here || !functions.contains(&name) || self.is_cancelled.load(Relaxed) {
            return Ok(());
        }
        let earlier = self.matches.fetch_add(1, Relaxed);
        if earlier < fault.after || (earlier > fault.after && !fault.is_lasting) {
            return Ok(());
        }
        self.failures.fetch_add(1, Relaxed);
        Err(fault.error(name))
    }
}

impl Drop for Rule {
    fn drop(&mut self) {
        RULES.fetch_sub(1, Relaxed);
    }
}

/// Every rule counts a match, and the first to fail it gives the status.
#[cold]
fn meet(shared: &Shared, stage: Stage, name: &str, device: Option<usize>) -> Result {
    let mut outcome = Ok(());
    for injection in shared.injections().iter() {
        outcome = outcome.and(injection.0.meet(stage, name, device));
    }
    outcome
}

/// Starts every ABI call.
#[inline]
pub(crate) fn at_entry(name: &str) -> Result {
    if RULES.load(Relaxed) == 0 || fails_part_way(name) { Ok(()) } else { in_call(name) }
}

/// These call [`in_call`] themselves: once they have given up what they must, or know whose context it is.
#[cold]
fn fails_part_way(name: &str) -> bool {
    let is_phase_two = Operator::from_name(name).is_some();
    is_phase_two || name.ends_with("End") || name == "aclrtSetCurrentContext"
}

#[inline]
pub(crate) fn in_call(name: &str) -> Result {
    if RULES.load(Relaxed) == 0 {
        return Ok(());
    }
    thread::whereabouts().map_or(Ok(()), |(shared, device)| meet(&shared, Stage::Call, name, device))
}

#[inline]
pub(super) fn in_task(shared: &Shared, device: usize, name: &str) -> Result {
    if RULES.load(Relaxed) == 0 {
        return Ok(());
    }
    meet(shared, Stage::Task, name, Some(device)).map_err(|error| error.within(name))
}
