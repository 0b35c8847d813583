//! A table whose functions return at once, for timing our side of the ABI alone.
//!
//! A clock around each call would cost a good part of what it measures, since an operator takes a dozen calls. So the
//! calls that a step makes are emptied instead. Those that allocate, create or free a lasting resource stay real.

use std::ffi::c_void;

use acl_sys::*;

/// A result that means success: status 0, or a descriptor that is not null.
trait Success {
    const VALUE: Self;
}

impl Success for i32 {
    const VALUE: Self = ACL_SUCCESS;
}

impl Success for HcclResult {
    const VALUE: Self = HCCL_SUCCESS;
}

impl<T> Success for *mut T {
    const VALUE: Self = std::ptr::without_provenance_mut(1);
}

/// Replaces a function, if the provider has it, by one with these parameters that only succeeds.
macro_rules! empty {
    ($api:ident.$name:ident($($type:ty),*)) => {{
        extern "C" fn succeed<R: Success>($(_: $type),*) -> R {
            R::VALUE
        }
        $api.$name = $api.$name.and(Some(succeed));
    }};
}

/// `api` with nothing behind the calls of a step. A download gives zeros.
pub(in crate::acl) fn with_noops(mut api: Api) -> Api {
    // Phase one leaves the caller's workspace size at 0 and its executor null.
    macro_rules! empty_operators {
        ($($variant:ident $launch:ident $plan:ident($($param:ident: $type:ty),*);)*) => {$(
            empty!(api.$plan($($type,)* *mut u64, *mut *mut aclOpExecutor));
            empty!(api.$launch(*mut c_void, u64, *mut aclOpExecutor, aclrtStream));
        )*};
    }
    for_each_operator!(empty_operators);
    // It is no operator, but would be handed our empty descriptors.
    api.aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize = None;

    empty!(api.aclCreateTensor(*const i64, u64, aclDataType, *const i64, i64, aclFormat, *const i64, u64, *mut c_void));
    empty!(api.aclCreateScalar(*mut c_void, aclDataType));
    empty!(api.aclCreateIntArray(*const i64, u64));
    empty!(api.aclCreateTensorList(*const *const aclTensor, u64));
    empty!(api.aclDestroyTensor(*const aclTensor));
    empty!(api.aclDestroyScalar(*const aclScalar));
    empty!(api.aclDestroyIntArray(*const aclIntArray));
    empty!(api.aclDestroyTensorList(*const aclTensorList));
    empty!(api.aclDestroyAclOpExecutor(*mut aclOpExecutor));

    empty!(api.aclrtSetCurrentContext(aclrtContext));
    empty!(api.aclrtSynchronizeStream(aclrtStream));
    empty!(api.aclrtSynchronizeStreamWithTimeout(aclrtStream, i32));
    empty!(api.aclrtSynchronizeEvent(aclrtEvent));
    empty!(api.aclrtSynchronizeEventWithTimeout(aclrtEvent, i32));
    empty!(api.aclrtStreamWaitEvent(aclrtStream, aclrtEvent));
    empty!(api.aclrtRecordEvent(aclrtEvent, aclrtStream));
    empty!(api.aclrtMemsetAsync(*mut c_void, usize, i32, usize, aclrtStream));
    empty!(api.aclmdlRIExecuteAsync(aclmdlRI, aclrtStream));
    empty!(api.aclmdlRICaptureTaskUpdateBegin(aclrtStream, aclrtTaskGrp));
    empty!(api.aclmdlRICaptureTaskUpdateEnd(aclrtStream));
    empty!(api.HcclAllReduce(*mut c_void, *mut c_void, u64, HcclDataType, HcclReduceOp, HcclComm, aclrtStream));
    empty!(api.HcclAllGather(*mut c_void, *mut c_void, u64, HcclDataType, HcclComm, aclrtStream));
    api.aclrtMemcpyAsync = Some(copy);
    // A graph captured now would be empty, and stay so.
    api.aclmdlRICaptureBegin = None;
    api
}

unsafe extern "C" fn copy(
    target: *mut c_void,
    _capacity: usize,
    _source: *const c_void,
    count: usize,
    kind: aclrtMemcpyKind,
    _stream: aclrtStream,
) -> aclError {
    if kind == ACL_MEMCPY_DEVICE_TO_HOST {
        // SAFETY: the caller offers `count` bytes of host memory.
        unsafe { target.cast::<u8>().write_bytes(0, count) };
    }
    ACL_SUCCESS
}
