//! The quantised operators: products with int8 or int4 weights, and the quantising of activations.

mod activations;
mod integer;
mod norm;
mod weight;
mod weight_only;

pub(super) use activations::{ascend_quant, dequant_swiglu_quant, dynamic_quant};
pub(super) use integer::{grouped_matmul_swiglu_quant, quant_matmul};
pub(super) use norm::{add_rms_norm_dynamic_quant, add_rms_norm_quant};
pub(super) use weight::is_quantised;
pub(crate) use weight::rewrite_carrier;
pub(super) use weight_only::weight_quant_batch_matmul;

use super::prelude::*;

/// The dtypes of activations beside quantised weights.
const HALVES: &[Dtype] = &[Dtype::F16, Dtype::BF16];

/// GroupedMatmul with a quantised weight. The dtype of `x` chooses the mode.
pub(super) fn grouped_matmul(call: &mut Call, x: Operand, out: Operand) -> Result<Kernel> {
    match x.typed(&[Dtype::F16, Dtype::BF16, Dtype::I8])?.dtype {
        Dtype::I8 => integer::grouped(call, x, out),
        dtype if call.takes_nz => refuse!(Invalid, "x is {dtype}, but must be I8 with quantised weights in FRACTAL_NZ"),
        _ => weight_only::grouped(call, x, out),
    }
}

/// Refuses the parameters that belong to another mode.
fn forbid(call: &mut Call, names: &[&str], mode: &str) -> Result<()> {
    for name in names {
        require!(!call.is_given(name), "{name}Optional must be NULL with {mode}");
    }
    Ok(())
}

/// `values`, or its only one `len` times.
fn stretched<T: Copy>(values: &[T], len: usize) -> std::borrow::Cow<'_, [T]> {
    if let [only] = values { vec![*only; len].into() } else { values.into() }
}
