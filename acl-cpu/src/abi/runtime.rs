//! Devices, contexts, streams, events and memory.

use std::ffi::{c_char, c_void};
use std::ptr;

use acl_sys::*;

use super::store;
use crate::ops::Profile;
use crate::runtime::event::{self, Style};
use crate::runtime::memory::{self, Side};
use crate::runtime::stream::{self, Deadline};
use crate::runtime::transfer::{self, Copy, Fill};
use crate::runtime::{Error, Handle, Result, context, determinism, fault, process, thread};

entry_points! {
    fn aclInit(_config_path: *const c_char) -> aclError {
        process::init()
    }

    fn aclFinalize() -> aclError {
        process::finalize()
    }

    fn aclnnInit(_config_path: *const c_char) -> aclnnStatus {
        process::set_operators_loaded(true)
    }

    fn aclnnFinalize() -> aclnnStatus {
        process::set_operators_loaded(false)
    }

    fn aclrtGetVersion(major: *mut i32, minor: *mut i32, patch: *mut i32) -> aclError {
        // Of the interface, as the release's headers give it.
        let version = if context::profile()? == Profile::Cann8_1 { [1, 13, 0] } else { [1, 17, 0] };
        // SAFETY: CANN's contract for output pointers.
        [major, minor, patch].into_iter().zip(version).try_for_each(|(out, part)| unsafe { store(out, || Ok(part)) })
    }

    fn aclsysGetCANNVersion(_package: aclCANNPackageName, version: *mut aclCANNPackageVersion) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(version, package_version) }
    }

    fn aclGetRecentErrMsg() -> *const c_char {
        Ok(thread::take_message())
    }

    fn aclrtGetSocName() -> *const c_char {
        Ok(context::chip_name()?.as_ptr())
    }

    fn aclrtGetDeviceCount(count: *mut u32) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(count, context::device_count) }
    }

    fn aclrtSetDevice(device: i32) -> aclError {
        context::set_device(device)
    }

    fn aclrtGetDevice(device: *mut i32) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(device, context::current_device) }
    }

    fn aclrtResetDevice(device: i32) -> aclError {
        context::reset_device(device)
    }

    fn aclrtSynchronizeDevice() -> aclError {
        stream::synchronize_all()
    }

    fn aclrtSetSysParamOpt(option: aclSysParamOpt, value: i64) -> aclError {
        determinism::set_for_process(deterministic(option, value)?)
    }

    fn aclrtCtxSetSysParamOpt(option: aclSysParamOpt, value: i64) -> aclError {
        determinism::set_for_context(deterministic(option, value)?)
    }

    fn aclrtCreateContext(created: *mut aclrtContext, device: i32) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(created, || context::create(device).map(Handle::as_ptr)) }
    }

    fn aclrtDestroyContext(handle: aclrtContext) -> aclError {
        context::destroy(Handle::of(handle))
    }

    fn aclrtSetCurrentContext(handle: aclrtContext) -> aclError {
        thread::set_context(Handle::of(handle))?;
        fault::in_call("aclrtSetCurrentContext")
    }

    fn aclrtGetCurrentContext(current: *mut aclrtContext) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(current, || context::current().map(Handle::as_ptr)) }
    }

    fn aclrtCreateStream(created: *mut aclrtStream) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(created, || stream::create().map(Handle::as_ptr)) }
    }

    fn aclrtDestroyStream(stream: aclrtStream) -> aclError {
        stream::destroy(Handle::of(stream))
    }

    fn aclrtSynchronizeStream(stream: aclrtStream) -> aclError {
        stream::synchronize(Handle::of(stream), Deadline::NEVER)
    }

    fn aclrtSynchronizeStreamWithTimeout(stream: aclrtStream, timeout: i32) -> aclError {
        stream::synchronize(Handle::of(stream), Deadline::after_millis(timeout)?)
    }

    fn aclrtStreamQuery(stream: aclrtStream, status: *mut aclrtStreamStatus) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(status, || stream::query(Handle::of(stream))) }
    }

    fn aclrtStreamWaitEvent(stream: aclrtStream, event: aclrtEvent) -> aclError {
        event::make_stream_wait(Handle::of(stream), Handle::of(event))
    }

    fn aclrtSetStreamFailureMode(stream: aclrtStream, mode: u64) -> aclError {
        stream::set_failure_mode(Handle::of(stream), mode)
    }

    fn aclrtCreateEvent(created: *mut aclrtEvent) -> aclError {
        let flags = ACL_EVENT_SYNC | ACL_EVENT_TIME_LINE;
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(created, || event::create(Style::Classic, flags).map(Handle::as_ptr)) }
    }

    fn aclrtCreateEventWithFlag(created: *mut aclrtEvent, flags: u32) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(created, || event::create(Style::Classic, flags).map(Handle::as_ptr)) }
    }

    fn aclrtCreateEventExWithFlag(created: *mut aclrtEvent, flags: u32) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(created, || event::create(Style::Ex, flags).map(Handle::as_ptr)) }
    }

    fn aclrtDestroyEvent(event: aclrtEvent) -> aclError {
        event::destroy(Handle::of(event))
    }

    fn aclrtRecordEvent(event: aclrtEvent, stream: aclrtStream) -> aclError {
        event::record(Handle::of(event), Handle::of(stream))
    }

    fn aclrtResetEvent(event: aclrtEvent, stream: aclrtStream) -> aclError {
        event::reset(Handle::of(event), Handle::of(stream))
    }

    fn aclrtQueryEventStatus(event: aclrtEvent, status: *mut aclrtEventRecordedStatus) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(status, || event::query(Handle::of(event))) }
    }

    fn aclrtSynchronizeEvent(event: aclrtEvent) -> aclError {
        event::synchronize(Handle::of(event), Deadline::NEVER)
    }

    fn aclrtSynchronizeEventWithTimeout(event: aclrtEvent, timeout: i32) -> aclError {
        event::synchronize(Handle::of(event), Deadline::after_millis(timeout)?)
    }

    fn aclrtEventElapsedTime(millis: *mut f32, start: aclrtEvent, end: aclrtEvent) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(millis, || event::elapsed_millis(Handle::of(start), Handle::of(end))) }
    }

    fn aclrtMalloc(created: *mut *mut c_void, size: usize, _policy: aclrtMemMallocPolicy) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(created, || memory::allocate(Side::Device, size).map(ptr::with_exposed_provenance_mut)) }
    }

    fn aclrtFree(start: *mut c_void) -> aclError {
        memory::free(Side::Device, start.addr())
    }

    fn aclrtMallocHost(created: *mut *mut c_void, size: usize) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(created, || memory::allocate(Side::Host, size).map(ptr::with_exposed_provenance_mut)) }
    }

    fn aclrtFreeHost(start: *mut c_void) -> aclError {
        memory::free(Side::Host, start.addr())
    }

    fn aclrtMemcpy(
        dst: *mut c_void, dst_len: usize, src: *const c_void, len: usize, kind: aclrtMemcpyKind,
    ) -> aclError {
        let (dst, src) = (dst.expose_provenance(), src.expose_provenance());
        // SAFETY: CANN's contract for host memory.
        unsafe { transfer::copy(Copy { dst, dst_len, src, len, kind }) }
    }

    fn aclrtMemcpyAsync(
        dst: *mut c_void, dst_len: usize, src: *const c_void, len: usize, kind: aclrtMemcpyKind, stream: aclrtStream,
    ) -> aclError {
        let (dst, src) = (dst.expose_provenance(), src.expose_provenance());
        // SAFETY: CANN's contract for host memory.
        unsafe { transfer::copy_async(Copy { dst, dst_len, src, len, kind }, Handle::of(stream)) }
    }

    fn aclrtMemset(dst: *mut c_void, dst_len: usize, value: i32, len: usize) -> aclError {
        transfer::fill(Fill { dst: dst.addr(), dst_len, value: value as u8, len })
    }

    fn aclrtMemsetAsync(dst: *mut c_void, dst_len: usize, value: i32, len: usize, stream: aclrtStream) -> aclError {
        transfer::fill_async(Fill { dst: dst.addr(), dst_len, value: value as u8, len }, Handle::of(stream))
    }

    fn aclrtGetMemInfo(attribute: aclrtMemAttr, free: *mut usize, total: *mut usize) -> aclError {
        let (free_bytes, total_bytes) = memory::info()?;
        if ![ACL_HBM_MEM, ACL_DDR_MEM].contains(&attribute) {
            let message = format!("memory attribute {attribute} is not supported; ask for ACL_HBM_MEM");
            return Err(Error::new(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, message));
        }
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(free, || Ok(free_bytes)).and_then(|()| store(total, || Ok(total_bytes))) }
    }
}

fn deterministic(option: aclSysParamOpt, value: i64) -> Result<bool> {
    match (option, value) {
        (ACL_OPT_DETERMINISTIC, 0 | 1) => Ok(value == 1),
        _ => Err(Error::new(ACL_ERROR_RT_PARAM_INVALID, format!("option {option} cannot be set to {value}"))),
    }
}

/// The text names the CPU device, so that no report can be taken for a card's.
fn package_version() -> Result<aclCANNPackageVersion> {
    fn c_array<const N: usize>(text: impl ToString) -> [c_char; N] {
        let mut array = [0; N];
        array[..N - 1].iter_mut().zip(text.to_string().bytes()).for_each(|(out, byte)| *out = byte as c_char);
        array
    }
    let profile = context::profile()?;
    let [major, minor, release] = match profile {
        Profile::Cann8_1 => [8, 1, 0],
        Profile::Cann9_0 => [9, 0, 0],
        _ => [9, 1, 0],
    };
    Ok(aclCANNPackageVersion {
        version: c_array(format!("acl-cpu {} (profile {profile})", env!("CARGO_PKG_VERSION"))),
        majorVersion: c_array(major),
        minorVersion: c_array(minor),
        releaseVersion: c_array(release),
        patchVersion: c_array(0),
        reserved: c_array(""),
    })
}
