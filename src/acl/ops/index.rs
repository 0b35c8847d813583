//! Gathering and scattering rows. A card does not check that the indices are in range.

use crate::acl::error::require;
use crate::acl::launch::{Arg, launch};
use crate::acl::tensor::Dims;
use crate::acl::{Operator, Result, Tensor};

/// The entries of `x` along `axis` that `index` (`[n]`, i32 or i64) names, in its order.
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let table = Tensor::from_slice(&stream, &[0.0f32, 0.5, 1.0, 1.5], &[2, 2])?;
/// let ids = Tensor::from_slice(&stream, &[1, 0], &[2])?;
/// assert_eq!(ops::index_select(&table, 0, &ids)?.to_f32()?, [1.0, 1.5, 0.0, 0.5]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn index_select(x: &Tensor, axis: usize, index: &Tensor) -> Result<Tensor> {
    require!(axis < x.shape().len(), "{x} has no axis {axis}");
    let mut shape = Dims::from_slice(x.shape());
    shape[axis] = index.len();
    let out = x.output(&shape, x.dtype())?;
    launch(
        Operator::IndexSelect,
        &[("self", Arg::input(x)), ("dim", Arg::size(axis)), ("index", Arg::input(index)), ("out", Arg::output(&out))],
    )?;
    Ok(out)
}

/// From each row of `x`, the entries that the same row of `index` (i32 or i64) names: `torch.gather` on the last axis.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn gather(x: &Tensor, index: &Tensor) -> Result<Tensor> {
    let out = x.output(index.shape(), x.dtype())?;
    launch(
        Operator::Gather,
        &[("self", Arg::input(x)), ("dim", Arg::Int(-1)), ("index", Arg::input(index)), ("out", Arg::output(&out))],
    )?;
    Ok(out)
}

/// `target[index[i]] = rows[i]`, through ScatterNdUpdate. `index` is `[n]`, i32 or i64, without repeats.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn scatter_rows(target: &Tensor, index: &Tensor, rows: &Tensor) -> Result<()> {
    let index = index.reshape(&[index.len(), 1])?;
    launch(
        Operator::ScatterNdUpdate,
        &[("varRef", Arg::in_place(target)), ("indices", Arg::input(&index)), ("updates", Arg::input(rows))],
    )
}

/// Writes keys and values (`[n, heads, width]`) to the same `slots` of their caches (`[blocks, block size, heads,
/// width]`), in one kernel. `slots` is `[n]`, without repeats.
pub(crate) fn scatter_paged(caches: [&Tensor; 2], slots: &Tensor, [keys, values]: [&Tensor; 2]) -> Result<()> {
    launch(
        Operator::ScatterPaKvCache,
        &[
            ("key", Arg::input(keys)),
            ("keyCacheRef", Arg::in_place(caches[0])),
            ("slotMapping", Arg::input(slots)),
            ("value", Arg::input(values)),
            ("valueCacheRef", Arg::in_place(caches[1])),
            // What torch_npu passes for contiguous rows.
            ("cacheMode", Arg::Str(c"Norm")),
            ("scatterMode", Arg::Str(c"None")),
            ("strides", Arg::Ints(&[1, 1])),
            ("offsets", Arg::Ints(&[0, 0])),
        ],
    )
}
