//! CANN's runtime: contexts, memory, streams, events, graphs, collectives and the two-phase operator call.
//!
//! Each ABI function is a plain function here, which takes handles and returns a [`Result`]. All streams, events and
//! graphs of an instance sit behind one lock ([`state::State`]), which is never held while a task runs. Memory and
//! descriptors have a lock each, and no two of the three are held together.

pub(crate) mod capture;
mod chip;
pub(crate) mod collective;
pub(crate) mod context;
mod counters;
pub(crate) mod descriptor;
pub(crate) mod determinism;
mod error;
pub(crate) mod event;
pub(crate) mod fault;
pub(crate) mod graph;
mod handle;
mod instance;
mod kernel_type;
pub(crate) mod memory;
pub(crate) mod operator;
mod options;
mod plan_cache;
pub(crate) mod process;
mod state;
pub(crate) mod stream;
mod task;
pub(crate) mod thread;
pub(crate) mod transfer;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use counters::{Counters, MemoryUse};
pub(crate) use error::{Error, Result};
pub use fault::{Fault, Injection};
pub(crate) use handle::Handle;
pub use instance::Instance;
pub use options::{Options, OptionsError};

/// A panic is reported by the call that it ends. It must not fail every later call too.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
