//! Joining tensors along an axis, and cutting one apart.

use std::borrow::Borrow;

use super::copy_into;
use crate::acl::error::require;
use crate::acl::launch::{Arg, Role, launch};
use crate::acl::tensor::Dims;
use crate::acl::{Operator, Result, Tensor};

/// `x`'s shape with another length on `axis`.
fn with_axis(x: &Tensor, axis: usize, len: usize) -> Result<Dims> {
    require!(axis < x.shape().len(), "{x} has no axis {axis}");
    let mut shape = Dims::from_slice(x.shape());
    shape[axis] = len;
    Ok(shape)
}

/// `parts` joined along `axis`, in the first one's dtype. Their other axes must be equal.
///
/// ```
/// # use ascend_llm::acl::*;
/// # let stream = Stream::new(&Device::open(DeviceSpec::Cpu)?)?;
/// let matrix = Tensor::from_slice(&stream, &[1, 2, 3, 4, 5, 6], &[2, 3])?;
/// let parts = ops::split(&matrix, &[1, 2], 1)?;
/// assert_eq!(ops::concat(&[&parts[1], &parts[0]], 1)?.to_vec::<i32>()?, [2, 3, 1, 5, 6, 4]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// As [every operator](crate::acl::ops#errors), and if there are no parts.
pub fn concat(parts: &[impl Borrow<Tensor>], axis: usize) -> Result<Tensor> {
    let parts: Vec<Tensor> = parts.iter().map(|part| part.borrow().clone()).collect();
    require!(!parts.is_empty(), "cannot concatenate no tensors");
    let len = parts.iter().filter_map(|part| part.shape().get(axis)).sum();
    let out = parts[0].output(&with_axis(&parts[0], axis, len)?, parts[0].dtype())?;
    launch(
        Operator::Cat,
        &[("tensors", Arg::List(&parts, Role::Input)), ("dim", Arg::size(axis)), ("out", Arg::output(&out))],
    )?;
    Ok(out)
}

/// Contiguous copies of the pieces of `x` that have these `sizes` along `axis`. [`Tensor::narrow`] gives one as a view.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn split(x: &Tensor, sizes: &[usize], axis: usize) -> Result<Vec<Tensor>> {
    let parts =
        sizes.iter().map(|&size| x.output(&with_axis(x, axis, size)?, x.dtype())).collect::<Result<Vec<_>>>()?;
    let sizes: Vec<_> = sizes.iter().map(|&size| size as i64).collect();
    launch(
        Operator::SplitWithSize,
        &[
            ("self", Arg::input(x)),
            ("splitSize", Arg::Ints(&sizes)),
            ("dim", Arg::size(axis)),
            ("out", Arg::List(&parts, Role::Output)),
        ],
    )?;
    Ok(parts)
}

/// `parts` side by side on the last axis, by one copy each. Their other axes are broadcast to `leading`.
pub(crate) fn side_by_side(leading: &[usize], parts: &[impl Borrow<Tensor>]) -> Result<Tensor> {
    let (first, axis) = (parts[0].borrow(), leading.len());
    let width = parts.iter().map(|part| part.borrow().shape()[axis]).sum();
    let (joined, mut start) = (Tensor::empty(first.stream(), &[leading, &[width]].concat(), first.dtype())?, 0);
    for part in parts.iter().map(Borrow::borrow) {
        copy_into(&joined.narrow(axis, start, part.shape()[axis])?, part)?;
        start += part.shape()[axis];
    }
    Ok(joined)
}
