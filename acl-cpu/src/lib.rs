//! Huawei CANN's C ABI implemented on the CPU.
//!
//! An [`Instance`] fills the same [`acl_sys::Api`] table as an installed CANN does. Its streams are asynchronous, it
//! refuses what an Atlas A2 card is documented to refuse, and it checks every handle and every access to its memory.
//! With [`Options::strict`] it also reports the hazards that a card lets pass in silence.
//!
//! ```
//! use acl_cpu::{Instance, Options};
//! use acl_sys::{ACL_MEM_MALLOC_HUGE_FIRST, ACL_SUCCESS};
//! use std::ptr::{null, null_mut};
//!
//! let instance = Instance::new(Options::default().strict(true));
//! let api = instance.api();
//! instance.select();
//! let mut buffer = null_mut();
//! // SAFETY: every pointer is NULL where CANN allows that, or valid.
//! unsafe {
//!     api.aclInit.unwrap()(null());
//!     api.aclrtSetDevice.unwrap()(0);
//!     api.aclrtMalloc.unwrap()(&mut buffer, 1024, ACL_MEM_MALLOC_HUGE_FIRST);
//!     api.aclrtMemsetAsync.unwrap()(buffer, 1024, 0, 1024, null_mut());
//!
//!     // The fill has not run yet. A card would free the memory under it.
//!     assert_ne!(api.aclrtFree.unwrap()(buffer), ACL_SUCCESS);
//!     assert!(instance.violations()[0].contains("queued work"));
//!
//!     api.aclrtSynchronizeDevice.unwrap()();
//!     assert_eq!(api.aclrtFree.unwrap()(buffer), ACL_SUCCESS);
//!     api.aclrtResetDevice.unwrap()(0);
//! }
//! assert!(instance.leaks().is_empty());
//! ```
//!
//! # Stability
//! Items that these pages do not show serve this project's benchmarks and `cpu-cann`, and can change in any release. So
//! can the wording of messages, violations and leaks, and a release may check more than the one before it.

mod abi;
#[doc(hidden)]
pub mod kernels;
mod ops;
mod runtime;

#[doc(hidden)]
pub use abi::all_entry_points;
pub use ops::{ParseProfileError, Profile};
pub use runtime::{Counters, Fault, Injection, Instance, MemoryUse, Options, OptionsError};
