//! Matrix products. A weight stored `[out, in]` is passed as its transposed view, which costs no copy.

use std::fmt;

use smallvec::SmallVec;

use super::broadcast;
use crate::acl::error::require;
use crate::acl::launch::{Arg, Role, launch};
use crate::acl::{DType, Device, Operator, Result, Tensor};

/// The default, 1, would run f32 products at reduced precision.
const KEEP_DTYPE: i64 = 0;

/// `[.., m, k] @ [.., k, n]`, with leading axes broadcast.
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let x = Tensor::from_slice(&stream, &[1.0f32, 2.0], &[1, 2])?;
/// let weight = Tensor::from_slice(&stream, &[1.0f32, 0.0, 0.0, 1.0, 1.0, 1.0], &[3, 2])?;
/// assert_eq!(ops::matmul(&x, &weight.transpose(0, 1)?)?.to_f32()?, [1.0, 2.0, 3.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn matmul(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    product(if y.is_nz { Operator::MatmulWeightNz } else { Operator::Matmul }, x, y)
}

/// `[batch, m, k] @ [batch, k, n]`: `torch.bmm`. Either batch may be 1.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn batch_matmul(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    product(Operator::BatchMatMul, x, y)
}

fn product(operator: Operator, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let (left, right) = (x.shape(), y.shape());
    require!(left.len() >= 2 && right.len() >= 2, "matmul needs two axes or more on each side, but got {x} and {y}");
    let mut shape = broadcast(&left[..left.len() - 2], &right[..right.len() - 2]);
    shape.extend([left[left.len() - 2], right[right.len() - 1]]);
    let out = x.output(&shape, x.dtype())?;
    launch(
        operator,
        &[
            ("self", Arg::input(x)),
            ("mat2", Arg::input(y)),
            ("out", Arg::output(&out)),
            ("cubeMathType", Arg::Int(KEEP_DTYPE)),
        ],
    )?;
    Ok(out)
}

/// Which of CANN's entry points runs a grouped product. They compute the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupedMatmulVersion {
    /// In every release so far, but marked for removal.
    V4,
    /// Its successor.
    V5,
}

impl GroupedMatmulVersion {
    /// V4 while `device` has it, else V5.
    pub fn offered_by(device: &Device) -> Self {
        if device.offers(Operator::GroupedMatmulV4) { Self::V4 } else { Self::V5 }
    }

    fn operator(self) -> Operator {
        match self {
            Self::V4 => Operator::GroupedMatmulV4,
            Self::V5 => Operator::GroupedMatmulV5,
        }
    }
}

impl fmt::Display for GroupedMatmulVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "aclnnGroupedMatmul{self:?}")
    }
}

/// Multiplies the next `counts[g]` rows of `x` (`[m, k]`) by `weights[g]` (`[groups, k, n]`). `counts` is i64 and stays
/// on the device. Rows of the result past its total are unspecified.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn grouped_matmul(x: &Tensor, weights: &Tensor, counts: &Tensor, version: GroupedMatmulVersion) -> Result<Tensor> {
    grouped(version, x, weights, &[], counts, x.dtype())
}

/// `scaling` names the tensors of a quantised mode, in the order of the parameters.
pub(super) fn grouped(
    version: GroupedMatmulVersion,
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
    launch(if weights.is_nz { Operator::GroupedMatmulWeightNz } else { version.operator() }, &args)?;
    drop(args);
    Ok(out)
}
