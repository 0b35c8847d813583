//! Both phases of every operator that `acl-sys` declares.

use std::ffi::c_void;

use acl_sys::*;

use super::guard;
use crate::runtime::{Error, Handle, Result, operator};

macro_rules! operator_entry_points {
    ($($variant:ident $launch:ident $plan:ident($($param:ident: $type:ty),*);)*) => {
        $(
            unsafe extern "C" fn $plan($($param: $type,)* size: *mut u64, executor: *mut *mut aclOpExecutor) -> aclnnStatus {
                // SAFETY: CANN's contract for strings and output pointers.
                guard(stringify!($plan), || unsafe { plan(Operator::$variant, &[$($param.into_raw()),*], size, executor) })
            }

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

        pub(super) fn register(api: &mut Api) {
            $(api.$plan = Some($plan);)*
            $(api.$launch = Some($launch);)*
        }
    };
}
for_each_operator!(operator_entry_points);

/// # Safety
/// Strings must be NULL or C strings, and the output pointers NULL or valid for a write.
unsafe fn plan(operator: Operator, args: &[RawArg], size: *mut u64, executor: *mut *mut aclOpExecutor) -> Result {
    if size.is_null() || executor.is_null() {
        return Err(Error::misuse(ACLNN_ERR_PARAM_NULLPTR, "workspaceSize or executor is NULL"));
    }
    // SAFETY: the caller's promise.
    unsafe {
        let (workspace_size, handle) = operator::plan(operator, args)?;
        size.write(workspace_size);
        executor.write(handle.as_ptr());
    }
    Ok(())
}
