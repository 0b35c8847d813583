//! Copies and fills.

use std::ops::Range;
use std::ptr;

use acl_sys::*;
use smallvec::smallvec;

use super::memory::{Memory, Place};
use super::stream::{self, Deadline};
use super::task::{Action, Use, Work};
use super::thread::Caller;
use super::{Error, Handle, Result};
use crate::ops::Profile;

/// The arguments that both kinds of copy take. Addresses have their provenance exposed.
pub(crate) struct Copy {
    pub dst: usize,
    pub dst_len: usize,
    pub src: usize,
    pub len: usize,
    pub kind: aclrtMemcpyKind,
}

/// The arguments that both kinds of fill take.
pub(crate) struct Fill {
    pub dst: usize,
    pub dst_len: usize,
    pub value: u8,
    pub len: usize,
}

/// One end of a copy. `None` is pageable host memory, of which nothing is known.
type End = Option<Use>;

fn span(start: usize, len: usize) -> Range<usize> {
    start..start.saturating_add(len)
}

fn check_fits(len: usize, dst_len: usize) -> Result {
    if len > dst_len {
        return Err(Error::invalid(format!("the count is {len} bytes, but the destination has room for {dst_len}")));
    }
    Ok(())
}

fn is_on_device(end: &End) -> bool {
    end.as_ref().is_some_and(|end| end.block.place != Place::Pinned)
}

impl Copy {
    /// Whether `kind` puts the source and the destination on a device. `None` leaves it to the addresses.
    fn declared(&self) -> Result<Option<(bool, bool)>> {
        Ok(Some(match self.kind {
            ACL_MEMCPY_HOST_TO_HOST => (false, false),
            ACL_MEMCPY_HOST_TO_DEVICE => (false, true),
            ACL_MEMCPY_DEVICE_TO_HOST => (true, false),
            ACL_MEMCPY_DEVICE_TO_DEVICE => (true, true),
            ACL_MEMCPY_DEFAULT => return Ok(None),
            kind => return Err(Error::invalid(format!("{kind} is not a kind of copy"))),
        }))
    }

    /// Checks the arguments, and returns the source and the destination unless there is nothing to copy.
    fn ends(&self, caller: &Caller) -> Result<Option<(End, End)>> {
        let (from_device, to_device) = self.declared()?.unwrap_or_default();
        check_fits(self.len, self.dst_len)?;
        if self.len == 0 {
            if caller.shared.options.profile == Profile::Cann8_1 {
                return Err(Error::invalid("CANN 8.1 is not known to accept a count of 0; skip the call"));
            }
            return Ok(None);
        }
        let memory = caller.shared.memory();
        let src = self.end(&memory, self.src, from_device, false).map_err(|error| error.within("the source"))?;
        let dst = self.end(&memory, self.dst, to_device, true).map_err(|error| error.within("the destination"))?;
        Ok(Some((src, dst)))
    }

    /// A dangling device pointer looks like pageable memory, so the declared kind has a say.
    fn end(&self, memory: &Memory, start: usize, declared_on_device: bool, writes: bool) -> Result<End> {
        let pageable = !declared_on_device && start != 0 && !memory.contains(start) && !memory.was_freed(start);
        if pageable { Ok(None) } else { memory.claim(start, span(start, self.len), writes).map(Some) }
    }

    /// # Safety
    /// Each end must be claimed, or be pageable memory that is valid for `len` bytes.
    unsafe fn run(&self, src: &End, dst: &End) {
        let real = |end: &End, address| end.as_ref().is_none_or(|end| !end.block.hollow).then_some(address);
        // SAFETY: the caller's promise.
        unsafe { move_bytes(real(src, self.src), real(dst, self.dst), self.len) };
    }
}

/// `None` is a dry run's device memory, which reads as zeros and keeps nothing.
///
/// # Safety
/// Each address must be valid for `len` bytes.
pub(super) unsafe fn move_bytes(src: Option<usize>, dst: Option<usize>, len: usize) {
    let Some(dst) = dst.map(ptr::with_exposed_provenance_mut::<u8>) else { return };
    // SAFETY: the caller's promise.
    unsafe {
        match src {
            Some(src) => ptr::copy(ptr::with_exposed_provenance(src), dst, len),
            None => dst.write_bytes(0, len),
        }
    }
}

impl Fill {
    fn target(&self, caller: &Caller) -> Result<Option<Use>> {
        check_fits(self.len, self.dst_len)?;
        (self.len > 0).then(|| caller.shared.memory().claim(self.dst, span(self.dst, self.len), true)).transpose()
    }
}

/// Checks a call that touches `uses` at once, ahead of every stream.
fn check_immediate<'a>(caller: &Caller, uses: impl IntoIterator<Item = &'a Use>) -> Result {
    let mut state = caller.shared.state();
    state.forbid_by_capture_mode(ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT)?;
    for used in uses.into_iter().filter(|_| caller.shared.is_strict()) {
        if let Some(task) = state.queued_conflict(&used.bytes, used.writes) {
            let (verb, clash) = if used.writes { ("overwrites", "still uses") } else { ("reads", "has yet to write") };
            return Err(Error::invalid(format!(
                "it {verb} memory that queued work ({task}) {clash}; it waits for no stream, so synchronise first"
            )));
        }
    }
    Ok(())
}

/// `aclrtMemcpy`
///
/// # Safety
/// An end in pageable memory must be valid for `len` bytes.
pub(crate) unsafe fn copy(copy: Copy) -> Result {
    let caller = Caller::touching(&[copy.dst, copy.src])?;
    let Some((src, dst)) = copy.ends(&caller)? else { return Ok(()) };
    check_immediate(&caller, src.iter().chain(&dst))?;
    // SAFETY: `src` and `dst` hold the claims, and the caller vouches for the rest.
    unsafe { copy.run(&src, &dst) };
    Ok(())
}

/// `aclrtMemcpyAsync`
///
/// # Safety
/// As for [`copy`].
pub(crate) unsafe fn copy_async(copy: Copy, stream: Handle) -> Result {
    let caller = Caller::touching(&[copy.dst, copy.src])?;
    let Some((src, dst)) = copy.ends(&caller)? else { return Ok(()) };
    let sides = (is_on_device(&src), is_on_device(&dst));
    if copy.declared()?.is_some_and(|declared| declared != sides) {
        let side = |on_device| if on_device { "device" } else { "host" };
        let (from, to) = (side(sides.0), side(sides.1));
        return Err(Error::invalid(format!(
            "kind {} does not match the addresses, which go {from} to {to}",
            copy.kind
        )));
    }
    if sides == (false, false) {
        return Err(Error::misuse(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "a stream cannot copy from host to host"));
    }
    if sides == (true, true) && !(copy.src | copy.dst).is_multiple_of(64) {
        let message = "a device-to-device copy needs both addresses aligned to 64 bytes; use aclnnInplaceCopy";
        return Err(Error::misuse(ACL_ERROR_RT_ADDR_UNALIGNED, message));
    }
    match (src, dst) {
        (Some(src), Some(dst)) => {
            stream::submit_work(&caller, stream, Work { action: Action::Copy, uses: smallvec![src, dst] })
        }
        (src, dst) => {
            check_pageable(&caller, stream)?;
            stream::synchronize(stream, Deadline::NEVER)?;
            // SAFETY: one end is claimed, and the caller vouches for the other.
            unsafe { copy.run(&src, &dst) };
            Ok(())
        }
    }
}

/// With pageable memory an asynchronous copy turns into a synchronous one, where that is allowed.
fn check_pageable(caller: &Caller, stream: Handle) -> Result {
    let mut state = caller.shared.state();
    let stream = state.resolve(caller, stream)?;
    if let Some(capture) = state.capture_of(stream) {
        let message = "a captured copy needs host memory from aclrtMallocHost";
        return Err(capture.invalidate(ACL_ERROR_RT_PARAM_INVALID, message));
    }
    if caller.shared.options.profile == Profile::Cann8_1 {
        return Err(Error::invalid("under CANN 8.1 an asynchronous copy needs host memory from aclrtMallocHost"));
    }
    state.forbid_by_capture_mode(ACL_ERROR_RT_CAPTURE_MODE_BLOCK_ASYNC)
}

/// `aclrtMemset`
pub(crate) fn fill(fill: Fill) -> Result {
    let caller = Caller::touching(&[fill.dst])?;
    let Some(target) = fill.target(&caller)? else { return Ok(()) };
    check_immediate(&caller, [&target])?;
    // SAFETY: the bytes are claimed. As on a card, it is for the caller of the ABI to keep streams off them.
    unsafe { target.block.fill(target.bytes, fill.value) };
    Ok(())
}

/// `aclrtMemsetAsync`
pub(crate) fn fill_async(fill: Fill, stream: Handle) -> Result {
    let caller = Caller::touching(&[fill.dst])?;
    let Some(target) = fill.target(&caller)? else { return Ok(()) };
    const STAGED_AT_MOST: usize = 64 << 20;
    stream::submit_work(&caller, stream, Work { action: Action::Fill(fill.value), uses: smallvec![target] })?;
    caller.shared.tally.staged_fill_bytes.add(fill.len.min(STAGED_AT_MOST));
    Ok(())
}
