//! CANN's C ABI implemented on the CPU.
