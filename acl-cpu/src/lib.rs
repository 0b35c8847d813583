//! CANN's C ABI implemented on the CPU.

#[doc(hidden)]
pub mod kernels;
