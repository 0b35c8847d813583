//! Reductions, sorting and softmax, all along the last axis.

use super::{last_dim, with_last};
use crate::acl::launch::{Arg, launch};
use crate::acl::{DType, Operator, Result, Tensor};

const LAST_AXIS: (&str, Arg) = ("dim", Arg::Int(-1));

/// The direction of a sort.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Smallest first.
    Ascending,
    /// Largest first.
    Descending,
}

/// The sum of each row, keeping the last axis with length 1.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn reduce_sum(x: &Tensor) -> Result<Tensor> {
    sum_along(x, -1, &with_last(x, 1)?)
}

/// The sum of the entries of `x`'s first axis, which is dropped.
pub(crate) fn sum_first_axis(x: &Tensor) -> Result<Tensor> {
    sum_along(x, 0, x.shape().get(1..).unwrap_or_default())
}

fn sum_along(x: &Tensor, axis: i64, shape: &[usize]) -> Result<Tensor> {
    let out = x.output(shape, x.dtype())?;
    launch(
        Operator::ReduceSum,
        &[
            ("self", Arg::input(x)),
            ("dims", Arg::Ints(&[axis])),
            ("keepDims", Arg::Bool(shape.len() == x.shape().len())),
            ("dtype", Arg::Int(x.dtype().to_acl().into())),
            ("out", Arg::output(&out)),
        ],
    )?;
    Ok(out)
}

/// The running sum of each row, in `x`'s dtype. For another axis, pass a [transposed](Tensor::transpose) view.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn cumsum(x: &Tensor) -> Result<Tensor> {
    let (out, dtype) = (x.output_like()?, Arg::Int(x.dtype().to_acl().into()));
    launch(Operator::Cumsum, &[("self", Arg::input(x)), LAST_AXIS, ("dtype", dtype), ("out", Arg::output(&out))])?;
    Ok(out)
}

/// The position (i32) of each row's largest value. Which of several equal ones a card picks is not documented.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn arg_max(x: &Tensor) -> Result<Tensor> {
    last_dim(x)?;
    let out = x.output(&x.shape()[..x.shape().len() - 1], DType::I32)?;
    launch(Operator::ArgMax, &[("self", Arg::input(x)), LAST_AXIS, ("out", Arg::output(&out))])?;
    Ok(out)
}

/// The positions (i64) that sort each row. The sort is not stable.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn argsort(x: &Tensor, order: Order) -> Result<Tensor> {
    let out = x.output(x.shape(), DType::I64)?;
    let descending = Arg::Bool(order == Order::Descending);
    launch(
        Operator::Argsort,
        &[("self", Arg::input(x)), LAST_AXIS, ("descending", descending), ("out", Arg::output(&out))],
    )?;
    Ok(out)
}

/// Each row sorted, and the positions (i64) that its values came from. Equal values keep their order.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn sort(x: &Tensor, order: Order) -> Result<(Tensor, Tensor)> {
    let (values, positions) = (x.output_like()?, x.output(x.shape(), DType::I64)?);
    launch(
        Operator::Sort,
        &[
            ("self", Arg::input(x)),
            ("stable", Arg::Bool(true)),
            LAST_AXIS,
            ("descending", Arg::Bool(order == Order::Descending)),
            ("valuesOut", Arg::output(&values)),
            ("indicesOut", Arg::output(&positions)),
        ],
    )?;
    Ok((values, positions))
}

/// The `k` largest values of each row, largest first, and their positions (i64).
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let logits = Tensor::from_slice(&stream, &[0.5f32, 3.0, -1.0, 2.0], &[1, 4])?;
/// let (values, positions) = ops::top_k(&logits, 2)?;
/// assert_eq!((values.to_f32()?, positions.to_vec::<i64>()?), (vec![3.0, 2.0], vec![1, 3]));
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn top_k(x: &Tensor, k: usize) -> Result<(Tensor, Tensor)> {
    let shape = with_last(x, k)?;
    let (values, positions) = (x.output(&shape, x.dtype())?, x.output(&shape, DType::I64)?);
    launch(
        Operator::Topk,
        &[
            ("self", Arg::input(x)),
            ("k", Arg::size(k)),
            LAST_AXIS,
            ("largest", Arg::Bool(true)),
            ("sorted", Arg::Bool(true)),
            ("valuesOut", Arg::output(&values)),
            ("indicesOut", Arg::output(&positions)),
        ],
    )?;
    Ok((values, positions))
}

/// The softmax of each row, in `x`'s dtype: cast logits to f32 first.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn softmax(x: &Tensor) -> Result<Tensor> {
    row_wise(Operator::Softmax, x)
}

/// The logarithm of [`softmax`].
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn log_softmax(x: &Tensor) -> Result<Tensor> {
    row_wise(Operator::LogSoftmax, x)
}

fn row_wise(operator: Operator, x: &Tensor) -> Result<Tensor> {
    let out = x.output_like()?;
    launch(operator, &[("self", Arg::input(x)), LAST_AXIS, ("out", Arg::output(&out))])?;
    Ok(out)
}
