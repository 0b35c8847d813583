//! Graph capture, update and replay.

use acl_sys::*;

use super::store;
use crate::runtime::{Handle, capture, graph};

entry_points! {
    fn aclmdlRICaptureBegin(stream: aclrtStream, mode: aclmdlRICaptureMode) -> aclError {
        capture::begin(Handle::of(stream), mode)
    }

    fn aclmdlRICaptureEnd(stream: aclrtStream, created: *mut aclmdlRI) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(created, || capture::end(Handle::of(stream)).map(Handle::as_ptr)) }
    }

    fn aclmdlRICaptureThreadExchangeMode(mode: *mut aclmdlRICaptureMode) -> aclError {
        // SAFETY: CANN's contract for output pointers, and `store` has ruled out NULL before the read.
        unsafe { store(mode, || capture::exchange_thread_mode(*mode)) }
    }

    fn aclmdlRICaptureTaskGrpBegin(stream: aclrtStream) -> aclError {
        capture::begin_group(Handle::of(stream))
    }

    fn aclmdlRICaptureTaskGrpEnd(stream: aclrtStream, created: *mut aclrtTaskGrp) -> aclError {
        // SAFETY: CANN's contract for output pointers.
        unsafe { store(created, || capture::end_group(Handle::of(stream)).map(Handle::as_ptr)) }
    }

    fn aclmdlRICaptureTaskUpdateBegin(stream: aclrtStream, group: aclrtTaskGrp) -> aclError {
        graph::begin_update(Handle::of(stream), Handle::of(group))
    }

    fn aclmdlRICaptureTaskUpdateEnd(stream: aclrtStream) -> aclError {
        graph::end_update(Handle::of(stream))
    }

    fn aclmdlRIExecuteAsync(handle: aclmdlRI, stream: aclrtStream) -> aclError {
        graph::replay(Handle::of(handle), Handle::of(stream))
    }

    fn aclmdlRIDestroy(handle: aclmdlRI) -> aclError {
        graph::destroy(Handle::of(handle))
    }
}
