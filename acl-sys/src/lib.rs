//! Huawei CANN's C ABI as a table of function pointers.
//!
//! Nothing links against CANN. An [`Api`] is filled at run time, from an installed release by [`Cann::load`] or by
//! another provider such as the `acl-cpu` crate. A function that the provider lacks is `None`.
//!
//! ```
//! match acl_sys::Cann::load(None) {
//!     Ok(cann) => println!("attention V4: {}", cann.api().offers(acl_sys::Operator::FusedInferAttentionScoreV4)),
//!     Err(error) => println!("{error}"),
//! }
//! ```
//!
//! Types, constants and the table's entries have CANN's names and CANN's meaning.
//!
//! # Stability
//! Any release can add entries, operators and constants. Items that these pages do not show serve this project's other
//! crates, and can change in any release.

#[allow(missing_docs, non_camel_case_types, non_snake_case)]
mod types {
    include!("generated/types.rs");
}
include!("generated/functions.rs");

mod api;
mod load;
mod operator;
mod undeclared;

pub use api::Api;
pub use load::{Cann, LoadError};
pub use operator::{LaunchFn, Operator, Param, ParamKind, ParamType, RawArg};
pub use types::*;
#[doc(hidden)]
pub use undeclared::Undeclared;
