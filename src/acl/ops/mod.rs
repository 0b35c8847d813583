//! Typed wrappers, one per CANN operator. Each allocates its results on its inputs' stream and returns at once.
//! [`call`] reaches any other operator by its name.
//!
//! Shapes are written with `T` for tokens, `H` for the hidden size, `N` for heads, `D` for the head dimension, `E` for
//! experts and `K` for experts per token. What an operator accepts is decided by the device.
//!
//! # Errors
//! Every operator fails in the same ways, before anything is queued:
//!
//! | error | cause |
//! |---|---|
//! | [`Error::Invalid`] | A tensor has the wrong number of axes, is on another stream than the rest, or is overwritten while it overlaps itself or another. |
//! | [`Error::Operator`] | The device refuses the shapes, dtypes or values. |
//! | [`Error::Missing`] | The installed release lacks the operator. |
//! | [`Error::OutOfMemory`] | There is no room for a result or the workspace. |
//!
//! What goes wrong while it runs, such as an index out of range, is reported by the stream's next wait.

mod attention;
mod by_name;
mod delta_rule;
mod elementwise;
mod fused_quant;
mod gating;
mod index;
mod join;
mod matmul;
mod moe;
mod norm;
mod quant;
mod reduce;

pub(super) use attention::length_list;
pub use attention::{Attend, Attended, AttentionLayout, CausalMask, apply_rotary_pos_emb};
pub use by_name::{CallBuilder, call};
pub(crate) use delta_rule::{DeltaRule, MAX_RECURRENT_TOKENS};
pub use elementwise::{
    add, add_scalar_in_place, addcmul, at_least, cast, contiguous, copy_into, div, exp, gelu, gelu_tanh, mul, neg,
    sigmoid, silu, softplus, sub, swiglu, where_cond,
};
pub(crate) use fused_quant::{
    MAX_SWIGLU_QUANT_OUTPUTS, add_rms_norm_dynamic_quant, add_rms_norm_quant, grouped_matmul_swiglu_quant,
};
pub use gating::GroupedGating;
pub(crate) use index::scatter_paged;
pub use index::{gather, index_select, scatter_rows};
pub(crate) use join::side_by_side;
pub use join::{concat, split};
pub use matmul::{GroupedMatmulVersion, batch_matmul, grouped_matmul, matmul};
pub use moe::{
    Choice, Routed, TopKWeights, moe_finalize_routing, moe_gating, moe_gating_v2, moe_init_routing_v2,
    moe_init_routing_v3,
};
pub(crate) use moe::{
    RowForm, moe_finalize_partial_routing, moe_init_routing_v2_for_first, moe_init_routing_v3_for, moe_token_unpermute,
};
pub use norm::{add_rms_norm, layer_norm, rms_norm};
pub use quant::{
    QuantisedRows, QuantisedWeight, dynamic_quant, grouped_quant_matmul, grouped_weight_quant_matmul, quant_matmul,
    static_quant, weight_quant_matmul,
};
pub(crate) use reduce::sum_first_axis;
pub use reduce::{Order, arg_max, argsort, cumsum, log_softmax, reduce_sum, softmax, sort, top_k};

use super::error::{Error, Result};
use super::tensor::{Dims, Tensor};

/// `x`'s shape with another length on the last axis.
fn with_last(x: &Tensor, len: usize) -> Result<Dims> {
    last_dim(x)?;
    let mut shape = Dims::from_slice(x.shape());
    shape[x.shape().len() - 1] = len;
    Ok(shape)
}

fn last_dim(x: &Tensor) -> Result<usize> {
    x.shape().last().copied().ok_or_else(|| Error::Invalid(format!("expected at least one axis, but got {x}")))
}

/// The shape that two others broadcast to. If they do not, the operator refuses the call and says so.
fn broadcast(left: &[usize], right: &[usize]) -> Dims {
    let (long, short) = if left.len() >= right.len() { (left, right) } else { (right, left) };
    let mut shape = Dims::from_slice(long);
    for (dim, &other) in shape.iter_mut().rev().zip(short.iter().rev()).filter(|(dim, _)| **dim == 1) {
        *dim = other;
    }
    shape
}
