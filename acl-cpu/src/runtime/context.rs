//! Devices and contexts.

use std::ffi::CStr;
use std::sync::Arc;

use acl_sys::*;

use super::instance::Shared;
use super::process::initialized;
use super::state::State;
use super::stream::{self, Stream};
use super::thread::{self, Caller};
use super::{Error, Handle, Result};
use crate::ops::Profile;

pub(super) struct Context {
    pub device: usize,
    pub default_stream: Handle,
    /// The fault that stopped a stream in `ACL_STOP_ON_FAILURE` mode, and with it the whole context.
    pub stopped_by: Option<Error>,
    pub is_deterministic: bool,
    /// A context keeps its instance alive. Destroying it breaks the cycle.
    _instance: Arc<Shared>,
}

#[derive(Clone, Default)]
pub(super) struct Device {
    /// The default context, and how many `aclrtSetDevice` calls await their reset.
    default_context: Option<(Handle, usize)>,
    /// Streams and graphs, which draw on one supply.
    pub streams: usize,
    pub events: usize,
    /// How often its last context has ended, and its kernels with it.
    pub resets: u64,
}

pub(crate) fn profile() -> Result<Profile> {
    Ok(thread::selected()?.options.profile)
}

/// `aclrtGetSocName`
pub(crate) fn chip_name() -> Result<&'static CStr> {
    Ok(thread::selected()?.options.chip.name)
}

/// `aclrtGetDeviceCount`
pub(crate) fn device_count() -> Result<u32> {
    Ok(thread::selected()?.options.devices as u32)
}

fn device_index(shared: &Shared, id: i32) -> Result<usize> {
    let count = shared.options.devices;
    usize::try_from(id).ok().filter(|&index| index < count).ok_or_else(|| {
        Error::new(ACL_ERROR_RT_INVALID_DEVICEID, format!("there is no device {id}; the device count is {count}"))
    })
}

fn add_context(shared: &Arc<Shared>, state: &mut State, device: usize) -> Result<Handle> {
    let context = Context {
        device,
        default_stream: Handle::NULL,
        stopped_by: None,
        is_deterministic: false,
        _instance: shared.clone(),
    };
    let context = state.contexts.insert(context)?;
    let default_stream = state.streams.insert(Stream::new(context, device, shared.is_strict()))?;
    state.contexts.get_mut(context)?.default_stream = default_stream;
    Ok(context)
}

/// `aclrtSetDevice`
pub(crate) fn set_device(id: i32) -> Result {
    let shared = initialized()?;
    let device = device_index(&shared, id)?;
    let mut state = shared.state();
    let (context, users) = match state.devices[device].default_context {
        Some(default) => default,
        None => (add_context(&shared, &mut state, device)?, 0),
    };
    state.devices[device].default_context = Some((context, users + 1));
    drop(state);
    thread::set_context(context)
}

/// `aclrtResetDevice`
pub(crate) fn reset_device(id: i32) -> Result {
    let shared = thread::selected()?;
    let device = device_index(&shared, id)?;
    let mut state = shared.state();
    let Some((context, users)) = state.devices[device].default_context else {
        let message = format!("device {id} has been reset more often than it was set");
        return Err(Error::misuse(ACL_ERROR_RT_CONTEXT_NULL, message));
    };
    state.devices[device].default_context = (users > 1).then_some((context, users - 1));
    drop(state);
    if users > 1 { Ok(()) } else { remove_context(&shared, context) }
}

/// `aclrtCreateContext`
pub(crate) fn create(id: i32) -> Result<Handle> {
    let shared = initialized()?;
    let device = device_index(&shared, id)?;
    let context = add_context(&shared, &mut shared.state(), device)?;
    thread::set_context(context)?;
    Ok(context)
}

/// `aclrtDestroyContext`
pub(crate) fn destroy(context: Handle) -> Result {
    let shared = thread::owner(context)?;
    let state = shared.state();
    let device = &state.devices[state.contexts.get(context)?.device];
    if device.default_context.is_some_and(|(default, _)| default == context) {
        return Err(Error::invalid("the default context ends with aclrtResetDevice"));
    }
    drop(state);
    remove_context(&shared, context)
}

/// Finishes the context's work and releases what it still owns. The device's last context takes its memory along.
fn remove_context(shared: &Shared, context: Handle) -> Result {
    let mut state = shared.state();
    state.abandon(context);
    let streams = state.streams.handles_where(|stream| stream.context == context);
    let communicators = state.communicators.handles_where(|communicator| communicator.context == context);
    let communicators: Vec<_> =
        communicators.into_iter().flat_map(|handle| state.communicators.remove(handle)).collect();
    drop(state);
    // First, so that no stream waits for another rank.
    communicators.iter().for_each(|communicator| communicator.leave());
    for stream in streams {
        stream::remove(shared, stream)?;
    }
    let mut state = shared.state();
    let device = state.contexts.remove(context)?.device;
    let was_last = state.contexts.values().all(|other| other.device != device);
    state.devices[device].resets += u64::from(was_last);
    drop(state);
    thread::context_destroyed(context);
    if was_last {
        shared.memory().abandon(device);
    }
    Ok(())
}

/// `aclrtGetCurrentContext`
pub(crate) fn current() -> Result<Handle> {
    Ok(ask()?.context)
}

/// `aclrtGetDevice`
pub(crate) fn current_device() -> Result<i32> {
    Ok(ask()?.device as i32)
}

/// Asking is how a program learns that it has no context, so the answer is no misuse.
fn ask() -> Result<Caller> {
    Caller::get().map_err(|error| Error { is_misuse: false, ..error })
}
