//! Attention that is wrong only in some of its calls.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::c_char;

use acl_sys::{aclError, aclIntArray, aclOpExecutor, aclTensor, aclTensorList, aclnnStatus, aclrtStream, aclrtTaskGrp};

use super::{SOUND, spoiled};
use crate::acl::Device;

/// What a card knows of a call in the TND layout.
pub(crate) struct AttentionCall {
    /// Running sums.
    pub query_lengths: Vec<i64>,
    pub kv_lengths: Vec<i64>,
    /// Whether it rewrites a graph's call, for a replay.
    pub is_update: bool,
}

thread_local! {
    static IS_WRONG: Cell<fn(&AttentionCall) -> bool> = const { Cell::new(|_| false) };
    static IS_UPDATE: Cell<bool> = const { Cell::new(false) };
    /// The ABI has no way to read an array back.
    static ARRAYS: RefCell<HashMap<*const aclIntArray, Vec<i64>>> = RefCell::default();
}

/// FusedInferAttentionScoreV4 takes a scale that is a fifth too small in those calls from this thread that are wrong.
pub(crate) fn wrong_attention(is_wrong: fn(&AttentionCall) -> bool) -> Device {
    IS_WRONG.set(is_wrong);
    spoiled(|api| {
        api.aclCreateIntArray = Some(create_array);
        api.aclmdlRICaptureTaskUpdateBegin = Some(begin_update);
        api.aclmdlRICaptureTaskUpdateEnd = Some(end_update);
        api.aclnnFusedInferAttentionScoreV4GetWorkspaceSize = Some(plan);
    })
}

unsafe extern "C" fn create_array(values: *const i64, len: u64) -> *mut aclIntArray {
    // SAFETY: the caller's arguments are passed on, and they describe a slice.
    let (array, values) =
        unsafe { (SOUND.aclCreateIntArray.unwrap()(values, len), std::slice::from_raw_parts(values, len as usize)) };
    ARRAYS.with_borrow_mut(|arrays| arrays.insert(array.cast_const(), values.to_vec()));
    array
}

unsafe extern "C" fn begin_update(stream: aclrtStream, group: aclrtTaskGrp) -> aclError {
    IS_UPDATE.set(true);
    // SAFETY: the caller's arguments are passed on.
    unsafe { SOUND.aclmdlRICaptureTaskUpdateBegin.unwrap()(stream, group) }
}

unsafe extern "C" fn end_update(stream: aclrtStream) -> aclError {
    IS_UPDATE.set(false);
    // SAFETY: the caller's argument is passed on.
    unsafe { SOUND.aclmdlRICaptureTaskUpdateEnd.unwrap()(stream) }
}

type T = *const aclTensor;
type Ints = *const aclIntArray;

#[rustfmt::skip]
unsafe extern "C" fn plan(
    query: T, key: *const aclTensorList, value: *const aclTensorList, pse: T, mask: T, queries: Ints, kvs: Ints,
    t0: T, t1: T, t2: T, t3: T, t4: T, t5: T, t6: T, t7: T, t8: T, t9: T, t10: T, t11: T, t12: T, t13: T, t14: T, t15: T,
    prefix: Ints, t16: T, t17: T, t18: T, t19: T, t20: T, heads: i64, scale: f64, before: i64, after: i64,
    layout: *mut c_char, i0: i64, i1: i64, i2: i64, i3: i64, i4: i64, wants_lse: bool, i5: i64, i6: i64, i7: i64,
    out: T, lse: T, workspace: *mut u64, executor: *mut *mut aclOpExecutor,
) -> aclnnStatus {
    let [query_lengths, kv_lengths] =
        [queries, kvs].map(|array| ARRAYS.with_borrow(|arrays| arrays.get(&array).cloned().unwrap_or_default()));
    let call = AttentionCall { query_lengths, kv_lengths, is_update: IS_UPDATE.get() };
    let scale = if IS_WRONG.get()(&call) { 0.8 * scale } else { scale };
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        SOUND.aclnnFusedInferAttentionScoreV4GetWorkspaceSize.unwrap()(
            query, key, value, pse, mask, queries, kvs, t0, t1, t2, t3, t4, t5, t6, t7, t8, t9, t10, t11, t12, t13, t14,
            t15, prefix, t16, t17, t18, t19, t20, heads, scale, before, after, layout, i0, i1, i2, i3, i4, wants_lse, i5,
            i6, i7, out, lse, workspace, executor,
        )
    }
}
