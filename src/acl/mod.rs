//! A safe layer over CANN: devices, streams, tensors and operators.
//!
//! ```
//! use ascend_llm::acl::{Device, DeviceSpec, Stream, Tensor, ops};
//!
//! let stream = Stream::new(&Device::open(DeviceSpec::Cpu)?)?;
//! let x = Tensor::from_slice(&stream, &[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
//! let product = ops::matmul(&x, &x.transpose(0, 1)?)?;
//! assert_eq!(product.to_vec::<f32>()?, [5.0, 11.0, 11.0, 25.0]);
//! # Ok::<(), ascend_llm::acl::Error>(())
//! ```
//!
//! An operator returns once it is queued, and only reading a result waits. A [`Tensor`] belongs to one [`Stream`], whose
//! order makes it safe to drop at any time: its memory goes back to the stream's pool, and to the driver only after the
//! stream has passed it. A fault in a kernel surfaces at the next wait, and at every later wait for that stream.
//!
//! Whatever reaches the device can fail with [`Error::Runtime`], or with [`Error::Missing`] on an old release. The
//! sections on errors name only what comes on top of that. If the driver refuses to destroy something, that is logged,
//! and whatever the device may still use is leaked.
//!
//! **A card does not check index tensors** (token ids, cache slots, block tables, routing indices). A bad value reads
//! or overwrites other device memory there, while the CPU device reports a fault. Host memory is safe on both.

#![warn(clippy::missing_errors_doc)]

/// Calls a runtime function that returns a status, with the device's context already bound. Needs `unsafe`.
macro_rules! call {
    ($api:expr, $name:ident($($arg:expr),* $(,)?)) => {
        match $api.$name {
            Some(function) => $crate::acl::error::check($api, stringify!($name), function($($arg),*)),
            None => Err($crate::acl::Error::Missing { function: stringify!($name) }),
        }
    };
}

mod abort;
mod aiv;
mod comm;
mod descriptors;
mod device;
mod dtype;
mod error;
mod event;
mod graph;
mod health;
mod inspect;
mod launch;
mod mark;
mod nz;
pub mod ops;
mod pool;
mod process;
mod staging;
mod stream;
mod tensor;
mod transfer;
mod workspaces;

pub use abort::AbortSignal;
pub use acl_sys::{LoadError, Operator};
pub(crate) use aiv::AivClaim;
pub use comm::{Communicator, RootInfo};
pub use device::{Device, DeviceSpec, MemoryInfo};
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use event::Event;
pub use graph::Graph;
pub(crate) use graph::Lengths;
#[doc(no_inline)]
pub use half::{bf16, f16};
pub use inspect::case::Case;
pub use inspect::counters::Counters;
#[cfg(test)]
pub(crate) use inspect::faulty;
pub(crate) use inspect::tape::{Kernel, Operand, Task};
pub(crate) use inspect::timeline::{Span, Timeline};
pub(crate) use launch::{Call, Hook};
pub(crate) use mark::Mark;
pub(crate) use nz::Layout;
pub(crate) use pool::{allocated_bytes, pooled_bytes};
pub use process::finalize;
pub(crate) use process::installed_cann;
pub use stream::Stream;
pub use tensor::Tensor;
pub use transfer::Download;
pub(crate) use transfer::Writer;
pub(crate) use workspaces::Workspaces;
