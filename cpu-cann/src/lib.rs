//! The CPU device under CANN's symbol names, for `scripts/install-cpu-cann`.
//!
//! The names are exported here and not in `acl-cpu`, which is linked into programs that also load a real CANN. Calls
//! reach the process-wide instance, which takes its settings from the `ACL_CPU_*` environment variables.

#![allow(non_snake_case, non_upper_case_globals, clippy::too_many_arguments)]

use std::sync::LazyLock;

use acl_sys::*;

static API: LazyLock<Api> = LazyLock::new(acl_cpu::all_entry_points);

/// Tells `acl_sys::Cann`, or any program that looks it up, that this is no card.
#[unsafe(no_mangle)]
static aclCpuDeviceMarker: u8 = 1;

macro_rules! export {
    ($(fn $name:ident($($param:ident: $type:ty),*) -> $returns:ty;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($param: $type),*) -> $returns {
            let function = API.$name.expect("the CPU device implements every declared function");
            // SAFETY: the caller keeps CANN's contract, which is this function's too.
            unsafe { function($($param),*) }
        }
    )*};
}
for_each_function!(export);

#[cfg(test)]
mod tests {
    #[test]
    fn every_exported_name_has_a_function_behind_it() {
        assert_eq!(super::API.missing(), [""; 0]);
    }
}
