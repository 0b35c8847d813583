//! The function table.

use std::ffi::c_void;

use crate::types::*;

macro_rules! declare_table {
    ($(fn $name:ident($($param:ident: $type:ty),*) -> $returns:ty;)*) => {
        /// One provider's entry points, each under its C name. The default has none, and later versions add more.
        ///
        /// ```
        /// extern "C" fn finalize() -> acl_sys::aclError {
        ///     acl_sys::ACL_SUCCESS
        /// }
        ///
        /// let mut api = acl_sys::Api::default();
        /// api.aclFinalize = Some(finalize);
        /// assert!(api.missing().contains(&"aclInit") && !api.missing().contains(&"aclFinalize"));
        /// ```
        #[derive(Clone, Copy, Debug, Default)]
        #[allow(missing_docs, non_snake_case)]
        #[non_exhaustive]
        pub struct Api {
            $(pub $name: Option<unsafe extern "C" fn($($param: $type),*) -> $returns>,)*
        }

        impl Api {
            /// Fills the table with what `lookup` finds for each symbol name.
            ///
            /// # Safety
            /// An address must be that of a function with CANN's prototype for the name, and stay valid for ever.
            pub(crate) unsafe fn resolve(lookup: impl Fn(&str) -> Option<*const c_void>) -> Self {
                Self {
                    $($name: lookup(stringify!($name)).map(|address| {
                        // SAFETY: the caller vouches for the prototype.
                        unsafe { std::mem::transmute::<*const c_void, unsafe extern "C" fn($($type),*) -> $returns>(address) }
                    }),)*
                }
            }

            /// The names of the functions that this provider lacks.
            pub fn missing(&self) -> Vec<&'static str> {
                let presence = [$((stringify!($name), self.$name.is_some())),*];
                presence.into_iter().filter(|(_, present)| !present).map(|(name, _)| name).collect()
            }
        }
    };
}
for_each_function!(declare_table);
