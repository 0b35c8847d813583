//! Element-wise operators and copies. Operands broadcast as in PyTorch, and results have the first one's dtype.

use std::borrow::Borrow;

use super::{broadcast, last_dim, with_last};
use crate::acl::launch::{Arg, launch};
use crate::acl::{DType, Operator, Result, Tensor};

fn unary(operator: Operator, x: &Tensor) -> Result<Tensor> {
    let out = x.output_like()?;
    launch(operator, &[("self", Arg::input(x)), ("out", Arg::output(&out))])?;
    Ok(out)
}

fn binary(operator: Operator, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let out = x.output(&broadcast(x.shape(), y.shape()), x.dtype())?;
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
    let out = x.output(&broadcast(x.shape(), y.shape()), x.dtype())?;
    launch(
        Operator::Add,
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

/// `parts` side by side on the last axis, by one copy each. Their other axes are broadcast to `leading`.
pub(crate) fn concat(leading: &[usize], parts: &[impl Borrow<Tensor>]) -> Result<Tensor> {
    let (first, axis) = (parts[0].borrow(), leading.len());
    let width = parts.iter().map(|part| part.borrow().shape()[axis]).sum();
    let (joined, mut start) = (Tensor::empty(first.stream(), &[leading, &[width]].concat(), first.dtype())?, 0);
    for part in parts.iter().map(Borrow::borrow) {
        copy_into(&joined.narrow(axis, start, part.shape()[axis])?, part)?;
        start += part.shape()[axis];
    }
    Ok(joined)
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
