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
pub fn neg(x: &Tensor) -> Result<Tensor> {
    unary(Operator::Neg, x)
}

/// `x * sigmoid(x)`
pub fn silu(x: &Tensor) -> Result<Tensor> {
    unary(Operator::Silu, x)
}

/// `x * y`
pub fn mul(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    binary(Operator::Mul, x, y)
}

/// `x / y`
pub fn div(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    binary(Operator::Div, x, y)
}

/// `x + y`
pub fn add(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let out = x.output(&broadcast(x.shape(), y.shape()), x.dtype())?;
    launch(
        Operator::Add,
        &[("self", Arg::input(x)), ("other", Arg::input(y)), ("alpha", scalar(1.0, x)), ("out", Arg::output(&out))],
    )?;
    Ok(out)
}

/// `x += value`
pub fn add_scalar_in_place(x: &Tensor, value: f64) -> Result<()> {
    launch(
        Operator::InplaceAdds,
        &[("selfRef", Arg::in_place(x)), ("other", scalar(value, x)), ("alpha", scalar(1.0, x))],
    )
}

/// `x + factor * y * z`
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
pub fn swiglu(gate_up: &Tensor) -> Result<Tensor> {
    let out = gate_up.output(&with_last(gate_up, last_dim(gate_up)? / 2)?, gate_up.dtype())?;
    launch(Operator::SwiGlu, &[("x", Arg::input(gate_up)), ("dim", Arg::Int(-1)), ("out", Arg::output(&out))])?;
    Ok(out)
}

/// A copy of `x` in another dtype.
pub fn cast(x: &Tensor, dtype: DType) -> Result<Tensor> {
    let out = x.output(x.shape(), dtype)?;
    launch(
        Operator::Cast,
        &[("self", Arg::input(x)), ("dtype", Arg::Int(dtype.to_acl().into())), ("out", Arg::output(&out))],
    )?;
    Ok(out)
}

/// Overwrites `target` with `source`, broadcast and converted. Either may be strided, but they may not overlap.
pub fn copy_into(target: &Tensor, source: &Tensor) -> Result<()> {
    launch(Operator::InplaceCopy, &[("selfRef", Arg::in_place(target)), ("src", Arg::input(source))])
}

/// `x` itself if it is contiguous, else a packed copy.
pub fn contiguous(x: &Tensor) -> Result<Tensor> {
    if x.is_contiguous() {
        return Ok(x.clone());
    }
    let out = x.output_like()?;
    copy_into(&out, x)?;
    Ok(out)
}
