//! Element-wise operators and copies. Operands broadcast as in PyTorch, and results have the first one's dtype.

use super::{broadcast, last_dim, with_last};
use crate::acl::launch::{Arg, launch};
use crate::acl::{DType, Operator, Result, Tensor};

fn unary(operator: Operator, x: &Tensor) -> Result<Tensor> {
    let out = x.output_like()?;
    launch(operator, &[("self", Arg::input(x)), ("out", Arg::output(&out))])?;
    Ok(out)
}

fn binary(operator: Operator, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    binary_as(operator, x, y, x.dtype())
}

fn binary_as(operator: Operator, x: &Tensor, y: &Tensor, dtype: DType) -> Result<Tensor> {
    let out = x.output(&broadcast(x.shape(), y.shape()), dtype)?;
    launch(operator, &[("self", Arg::input(x)), ("other", Arg::input(y)), ("out", Arg::output(&out))])?;
    Ok(out)
}

/// A scalar of `x`'s kind, so that it does not promote an integer result to a float.
fn scalar(value: f64, x: &Tensor) -> Arg<'static> {
    let whole = !x.dtype().is_float() && value.fract() == 0.0;
    Arg::Scalar(value, if whole { DType::I64 } else { DType::F32 })
}

/// `-x`
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn neg(x: &Tensor) -> Result<Tensor> {
    unary(Operator::Neg, x)
}

/// `x * sigmoid(x)`
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn silu(x: &Tensor) -> Result<Tensor> {
    unary(Operator::Silu, x)
}

/// `1 / (1 + exp(-x))`
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn sigmoid(x: &Tensor) -> Result<Tensor> {
    unary(Operator::Sigmoid, x)
}

/// `ln(1 + exp(x))`, or `x` itself above 20.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn softplus(x: &Tensor) -> Result<Tensor> {
    let out = x.output_like()?;
    launch(
        Operator::Softplus,
        &[
            ("self", Arg::input(x)),
            ("beta", scalar(1.0, x)),
            ("threshold", scalar(20.0, x)),
            ("out", Arg::output(&out)),
        ],
    )?;
    Ok(out)
}

/// `e` to the power of `x`.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn exp(x: &Tensor) -> Result<Tensor> {
    unary(Operator::Exp, x)
}

/// `x` times the normal distribution's cumulative probability of `x`: transformers' `gelu`.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn gelu(x: &Tensor) -> Result<Tensor> {
    gelu_v2(x, 0)
}

/// [`gelu`] approximated with `tanh`: transformers' `gelu_pytorch_tanh` and `gelu_new`.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn gelu_tanh(x: &Tensor) -> Result<Tensor> {
    gelu_v2(x, 1)
}

/// The older `aclnnGelu` does not let the caller choose the form.
fn gelu_v2(x: &Tensor, approximate: i64) -> Result<Tensor> {
    let y = x.output_like()?;
    launch(Operator::GeluV2, &[("x", Arg::input(x)), ("approximate", Arg::Int(approximate)), ("y", Arg::output(&y))])?;
    Ok(y)
}

/// `x` where `condition`, of bool or u8, is not zero, and `y` elsewhere: `torch.where`. The result has `x`'s dtype.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn where_cond(condition: &Tensor, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let out = x.output(&broadcast(&broadcast(condition.shape(), x.shape()), y.shape()), x.dtype())?;
    launch(
        Operator::SWhere,
        &[
            ("condition", Arg::input(condition)),
            ("self", Arg::input(x)),
            ("other", Arg::input(y)),
            ("out", Arg::output(&out)),
        ],
    )?;
    Ok(out)
}

/// `x >= y`, as bool. It is false where either is NaN.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn at_least(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    binary_as(Operator::GeTensor, x, y, DType::Bool)
}

/// `x * y`
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn mul(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    binary(Operator::Mul, x, y)
}

/// `x / y`
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn div(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    binary(Operator::Div, x, y)
}

/// `x + y`
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let matrix = Tensor::from_slice(&stream, &[1, 2, 3, 4], &[2, 2])?;
/// let row = Tensor::from_slice(&stream, &[10, 20], &[2])?;
/// assert_eq!(ops::add(&matrix, &row)?.to_vec::<i32>()?, [11, 22, 13, 24]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn add(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    binary_with_alpha(Operator::Add, x, y)
}

/// `x - y`
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn sub(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    binary_with_alpha(Operator::Sub, x, y)
}

fn binary_with_alpha(operator: Operator, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let out = x.output(&broadcast(x.shape(), y.shape()), x.dtype())?;
    launch(
        operator,
        &[("self", Arg::input(x)), ("other", Arg::input(y)), ("alpha", scalar(1.0, x)), ("out", Arg::output(&out))],
    )?;
    Ok(out)
}

/// `x += value`
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn add_scalar_in_place(x: &Tensor, value: f64) -> Result<()> {
    launch(
        Operator::InplaceAdds,
        &[("selfRef", Arg::in_place(x)), ("other", scalar(value, x)), ("alpha", scalar(1.0, x))],
    )
}

/// `x + factor * y * z`
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn addcmul(x: &Tensor, y: &Tensor, z: &Tensor, factor: f64) -> Result<Tensor> {
    let out = x.output(&broadcast(&broadcast(x.shape(), y.shape()), z.shape()), x.dtype())?;
    launch(
        Operator::Addcmul,
        &[
            ("self", Arg::input(x)),
            ("tensor1", Arg::input(y)),
            ("tensor2", Arg::input(z)),
            ("value", scalar(factor, x)),
            ("out", Arg::output(&out)),
        ],
    )?;
    Ok(out)
}

/// `silu(gate) * up`, where the last axis of `gate_up` holds all of `gate` and then all of `up`.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn swiglu(gate_up: &Tensor) -> Result<Tensor> {
    let out = gate_up.output(&with_last(gate_up, last_dim(gate_up)? / 2)?, gate_up.dtype())?;
    launch(Operator::SwiGlu, &[("x", Arg::input(gate_up)), ("dim", Arg::Int(-1)), ("out", Arg::output(&out))])?;
    Ok(out)
}

/// A copy of `x` in another dtype.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn cast(x: &Tensor, dtype: DType) -> Result<Tensor> {
    let out = x.output(x.shape(), dtype)?;
    launch(
        Operator::Cast,
        &[("self", Arg::input(x)), ("dtype", Arg::Int(dtype.to_acl().into())), ("out", Arg::output(&out))],
    )?;
    Ok(out)
}

/// Overwrites `target` with `source`, broadcast and converted. Either may be strided, but they may not overlap.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn copy_into(target: &Tensor, source: &Tensor) -> Result<()> {
    launch(Operator::InplaceCopy, &[("selfRef", Arg::in_place(target)), ("src", Arg::input(source))])
}

/// `x` itself if it is contiguous, else a packed copy.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn contiguous(x: &Tensor) -> Result<Tensor> {
    if x.is_contiguous() {
        return Ok(x.clone());
    }
    let out = x.output_like()?;
    copy_into(&out, x)?;
    Ok(out)
}
