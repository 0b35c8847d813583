//! Both phases of every operator that `acl-sys` declares.

use std::ffi::c_void;

use acl_sys::*;

use super::guard;
use crate::ops::Profile;
use crate::runtime::operator::{self, Purpose};
use crate::runtime::{Error, Handle, Result};

macro_rules! phase_one {
    ($name:ident($($param:ident: $type:ty),*), $variant:ident, $purpose:ident) => {
        unsafe extern "C" fn $name($($param: $type,)* size: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus {
            let args = [$($param.into_raw()),*];
            // SAFETY: CANN's contract for strings and output pointers.
            guard(stringify!($name), || unsafe { plan(Operator::$variant, Purpose::$purpose, &args, size, executor) })
        }
    };
}

/// Only attention has a second form of phase one.
macro_rules! sizing_entry_point {
    (FusedInferAttentionScoreV4 $params:tt) => {
        phase_one!(aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize $params, FusedInferAttentionScoreV4, Sizing);
    };
    ($other:ident $params:tt) => {};
}

macro_rules! operator_entry_points {
    ($($variant:ident $launch:ident $plan:ident $params:tt;)*) => {
        $(
            phase_one!($plan $params, $variant, Launch);
            sizing_entry_point!($variant $params);

            unsafe extern "C" fn $launch(
                workspace: *mut c_void,
                size: u64,
                executor: *mut aclOpExecutor,
                stream: aclrtStream,
            ) -> aclnnStatus {
                let (workspace, executor, stream) = (workspace.addr(), Handle::of(executor), Handle::of(stream));
                guard(stringify!($launch), || operator::launch(Operator::$variant, workspace, size, executor, stream))
            }
        )*

        pub(super) fn register(api: &mut Api, profile: Profile) {
            $(if profile.offers(Operator::$variant) {
                api.$plan = Some($plan);
                api.$launch = Some($launch);
            })*
            if profile.offers(Operator::FusedInferAttentionScoreV4) {
                api.aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize =
                    Some(aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize);
            }
        }
    };
}
for_each_operator!(operator_entry_points);

/// # Safety
/// Strings must be NULL or C strings, and the output pointers NULL or valid for a write.
unsafe fn plan(
    operator: Operator,
    purpose: Purpose,
    args: &[RawArg],
    size: *mut u64,
    executor: *mut *mut aclOpExecutor,
) -> Result {
    if size.is_null() || executor.is_null() {
        return Err(Error::misuse(ACLNN_ERR_PARAM_NULLPTR, "workspaceSize or executor is NULL"));
    }
    // SAFETY: the caller's promise.
    unsafe {
        let (workspace_size, handle) = operator::plan(operator, purpose, args)?;
        size.write(workspace_size);
        executor.write(handle.as_ptr());
    }
    Ok(())
}
