//! The heavy numerical kernels: plain slices in, no CANN types.
//!
//! Slices are row-major and contiguous unless strides are given. Lengths that disagree panic: the operator contracts
//! check what callers pass. Sums are kept in `f32`, and no result depends on the number of threads.
//!
//! Each kernel is written once, over the vector operations of `simd`. Matrix products and attention share the
//! register-blocked product of `tile`.

mod attention;
pub(crate) mod broadcast;
pub(crate) mod delta_rule;
pub(crate) mod dtype;
mod element;
pub(crate) mod gather;
mod matmul;
mod memory;
mod pool;
mod prefetch;
pub(crate) mod quantise;
pub(crate) mod routing;
mod rows;
mod simd;
pub(crate) mod sort;
pub(crate) mod strided;
#[cfg(test)]
mod tests;
mod tile;

pub use attention::{Attention, BlockTable, Heads, HeadsMut, Mask, Sequence, Strides, attention};
pub use element::{Element, narrow, widen};
pub use matmul::{Bits, IntegerWeights, Outputs, QuantisedWeights, integer_matmul, quantised_matmul};
pub use matmul::{WeightLayout, Weights, grouped_matmul, matmul};
pub use pool::ThreadPool;
pub use rows::{add_rms_norm, argmax, log_softmax, rms_norm, rope, softmax, swiglu, weighted_row_sum};
pub(crate) use rows::{exp, silu};
pub use simd::InstructionSet;
