//! Matrix products. A weight stored `[out, in]` is passed as its transposed view, which costs no copy.

use smallvec::SmallVec;

use super::broadcast;
use crate::acl::error::require;
use crate::acl::launch::{Arg, Role, launch};
use crate::acl::{DType, Operator, Result, Tensor};

/// The default, 1, would run f32 products at reduced precision.
const KEEP_DTYPE: i64 = 0;

/// `[.., m, k] @ [.., k, n]`, with leading axes broadcast.
pub fn matmul(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let (left, right) = (x.shape(), y.shape());
    require!(left.len() >= 2 && right.len() >= 2, "matmul needs two axes or more on each side, but got {x} and {y}");
    let mut shape = broadcast(&left[..left.len() - 2], &right[..right.len() - 2]);
    shape.extend([left[left.len() - 2], right[right.len() - 1]]);
    let out = x.output(&shape, x.dtype())?;
    launch(
        Operator::Matmul,
        &[
            ("self", Arg::input(x)),
            ("mat2", Arg::input(y)),
            ("out", Arg::output(&out)),
            ("cubeMathType", Arg::Int(KEEP_DTYPE)),
        ],
    )?;
    Ok(out)
}

/// Multiplies the next `counts[g]` rows of `x` (`[m, k]`) by `weights[g]` (`[groups, k, n]`), through GroupedMatmulV4.
/// `counts` is i64 and stays on the device. Rows of the result past its total are unspecified.
pub fn grouped_matmul(x: &Tensor, weights: &Tensor, counts: &Tensor) -> Result<Tensor> {
    grouped(Operator::GroupedMatmulV4, x, weights, &[], counts, x.dtype())
}

/// [`grouped_matmul`] through GroupedMatmulV5, for releases that have dropped V4.
pub fn grouped_matmul_v5(x: &Tensor, weights: &Tensor, counts: &Tensor) -> Result<Tensor> {
    grouped(Operator::GroupedMatmulV5, x, weights, &[], counts, x.dtype())
}

/// `scaling` names the tensors of a quantised mode, in the order of the parameters.
pub(super) fn grouped(
    operator: Operator,
    x: &Tensor,
    weights: &Tensor,
    scaling: &[(&str, Option<&Tensor>)],
    counts: &Tensor,
    dtype: DType,
) -> Result<Tensor> {
    const SINGLE_OUTPUT: i64 = 3;
    const SPLIT_ROWS: i64 = 0;
    const LIST_HOLDS_COUNTS: i64 = 1;
    let ([rows, _], [_, _, width]) = (x.dims()?, weights.dims()?);
    let out = x.output(&[rows, width], dtype)?;
    let mut args = SmallVec::<[_; 10]>::from_slice(&[("x", Arg::input_list(x)), ("weight", Arg::input_list(weights))]);
    args.extend(scaling.iter().map(|&(name, tensor)| (name, tensor.map_or(Arg::None, Arg::input_list))));
    args.extend([
        ("groupList", Arg::input(counts)),
        ("splitItem", Arg::Int(SINGLE_OUTPUT)),
        ("groupType", Arg::Int(SPLIT_ROWS)),
        ("groupListType", Arg::Int(LIST_HOLDS_COUNTS)),
        ("out", Arg::List(std::slice::from_ref(&out), Role::Output)),
    ]);
    launch(operator, &args)?;
    drop(args);
    Ok(out)
}
