//! What CANN keeps for each thread: the current context and the latest error text.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use acl_sys::ACL_ERROR_RT_CONTEXT_NULL;

use super::instance::Shared;
use super::{Error, Handle, Result, process};

/// How many contexts the process has destroyed. While it stands still, a thread's context needs no second look.
static CONTEXTS_DESTROYED: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
struct Current {
    /// Zero if none was selected.
    instance: usize,
    context: Handle,
    device: usize,
    /// [`CONTEXTS_DESTROYED`] when `context` was last known to be live.
    checked_at: u64,
}

impl Current {
    const fn without_context(instance: usize) -> Self {
        Self { instance, context: Handle::NULL, device: 0, checked_at: 0 }
    }
}

thread_local! {
    // No destructor, so that calls still work from the destructors of other thread-locals.
    static CURRENT: Cell<Current> = const { Cell::new(Current::without_context(0)) };
    /// The instance that the latest call's handle or address belongs to, if the thread's own is not that one.
    static OFFENDED: Cell<usize> = const { Cell::new(0) };
    static FAILED_CALLS: Cell<u64> = const { Cell::new(0) };
    /// Keeps the selected instance alive and spares a trip to the registry.
    static SELECTED: RefCell<Option<Arc<Shared>>> = const { RefCell::new(None) };
    static UNREAD_MESSAGE: Cell<Option<CString>> = const { Cell::new(None) };
    static READ_MESSAGE: Cell<Option<CString>> = const { Cell::new(None) };
}

/// A thread with a live context.
pub(super) struct Caller {
    pub shared: Arc<Shared>,
    pub context: Handle,
    pub device: usize,
}

impl Caller {
    pub fn get() -> Result<Self> {
        Self::get_or_blame(|| None)
    }

    /// For a call on `object`, whose instance is the one to hear that there is no context.
    pub fn using(object: Handle) -> Result<Self> {
        Self::get_or_blame(|| Some(object.instance()))
    }

    /// Likewise for a call on device or pinned memory.
    pub fn touching(addresses: &[usize]) -> Result<Self> {
        let owns = |shared: &Arc<Shared>| addresses.iter().any(|&address| shared.memory().contains(address));
        Self::get_or_blame(|| Shared::all().into_iter().find(owns).map(|shared| shared.id))
    }

    fn get_or_blame(owner: impl FnOnce() -> Option<usize>) -> Result<Self> {
        let Current { instance, context, device, .. } = CURRENT.get();
        let problem = if context.is_null() {
            "this thread has no context"
        } else if let (Ok(()), Some(shared)) = (set_context(context), find(instance)) {
            return Ok(Self { shared, context, device });
        } else {
            "this thread's context was destroyed"
        };
        OFFENDED.set(owner().unwrap_or(0));
        let message = format!("{problem}; call aclrtSetDevice or aclrtSetCurrentContext on it first");
        Err(Error::misuse(ACL_ERROR_RT_CONTEXT_NULL, message))
    }
}

fn find(id: usize) -> Option<Arc<Shared>> {
    let selected = SELECTED.try_with(|selected| selected.borrow().as_ref().filter(|shared| shared.id == id).cloned());
    selected.ok().flatten().or_else(|| Shared::with_id(id))
}

/// The thread's instance, and its device if it has a context.
pub(super) fn whereabouts() -> Option<(Arc<Shared>, Option<usize>)> {
    let Current { instance, context, device, .. } = CURRENT.get();
    Some((find(instance)?, (!context.is_null()).then_some(device)))
}

pub(super) fn select(shared: &Arc<Shared>) {
    if CURRENT.get().instance != shared.id {
        CURRENT.set(Current::without_context(shared.id));
        let _ = SELECTED.try_with(|selected| selected.replace(Some(shared.clone())));
    }
}

/// The instance for a call that needs no context.
pub(super) fn selected() -> Result<Arc<Shared>> {
    find(CURRENT.get().instance).map_or_else(process::instance, Ok)
}

/// The instance that made `object`, or failing that one whose tables will say what is wrong with it.
pub(super) fn owner(object: Handle) -> Result<Arc<Shared>> {
    let shared = find(object.instance()).map_or_else(selected, Ok)?;
    OFFENDED.set(shared.id);
    Ok(shared)
}

/// `aclrtSetCurrentContext`
#[inline]
pub(crate) fn set_context(context: Handle) -> Result {
    let (current, checked_at) = (CURRENT.get(), CONTEXTS_DESTROYED.load(Ordering::Acquire));
    if current.context == context && current.checked_at == checked_at && !context.is_null() {
        return Ok(());
    }
    let shared = owner(context)?;
    let device = shared.state().contexts.get(context)?.device;
    select(&shared);
    CURRENT.set(Current { instance: shared.id, context, device, checked_at });
    Ok(())
}

/// Makes every thread check its context again.
pub(super) fn context_destroyed(context: Handle) {
    CONTEXTS_DESTROYED.fetch_add(1, Ordering::Release);
    if CURRENT.get().context == context {
        CURRENT.set(Current::without_context(context.instance()));
    }
}

/// Marks the start of an ABI call.
#[inline]
pub(crate) fn begin_call() {
    OFFENDED.set(0);
}

/// Ends an ABI call with `error`, and returns its status.
#[cold]
pub(crate) fn fail(mut error: Error) -> i32 {
    FAILED_CALLS.set(FAILED_CALLS.get() + 1);
    if let Some(shared) = find(OFFENDED.get()).or_else(|| find(CURRENT.get().instance)) {
        shared.note(&mut error);
    }
    let _ = UNREAD_MESSAGE.try_with(|unread| unread.set(CString::new(error.message.replace('\0', "")).ok()));
    error.status
}

/// How many of this thread's calls have failed.
pub(super) fn failed_calls() -> u64 {
    FAILED_CALLS.get()
}

/// `aclGetRecentErrMsg`: NULL if nothing has failed since the last call, whose text this one frees.
pub(crate) fn take_message() -> *const c_char {
    let message = UNREAD_MESSAGE.try_with(Cell::take).ok().flatten();
    let pointer = message.as_ref().map_or(std::ptr::null(), |message| message.as_ptr());
    READ_MESSAGE.try_with(|read| read.set(message)).map_or(std::ptr::null(), |()| pointer)
}
