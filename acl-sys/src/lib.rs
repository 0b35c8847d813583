//! CANN's C ABI as a table of function pointers.
