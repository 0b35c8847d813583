//! Products with int8 or int4 weights, and the quantising of activations to int8.
//!
//! Weights are given as checkpoints store them, `[n, k]` or `[E, n, k]` with `n` outputs, and int4 is packed along `k`.
//! Float activations are f16 or bf16.

use super::matmul::{GroupedMatmulVersion, grouped};
use super::{copy_into, with_last};
use crate::acl::error::require;
use crate::acl::launch::{Arg, launch};
use crate::acl::{DType, Operator, Result, Tensor};

/// Integers that stand for `(value + offset) * scale`, arranged once as the weight-only operators want them.
///
/// ```
/// use ascend_llm::acl::ops::{self, QuantisedWeight};
/// use ascend_llm::acl::{DType, Device, DeviceSpec, Stream, Tensor};
///
/// let stream = Stream::new(&Device::open(DeviceSpec::Cpu)?)?;
/// let values = Tensor::from_bytes(&stream, &[0x21, 0xf3], &[2, 2], DType::I4)?; // [[1, 2], [3, -1]]
/// let scales = Tensor::from_f32(&stream, &[0.5, 2.0], &[2], DType::Bf16)?;
/// let weight = QuantisedWeight::per_channel(&values, &scales, None)?;
/// let x = Tensor::from_f32(&stream, &[1.0, 4.0], &[1, 2], DType::Bf16)?;
/// assert_eq!(ops::weight_quant_matmul(&x, &weight)?.to_f32()?, [4.5, -2.0]);
/// # Ok::<(), ascend_llm::acl::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct QuantisedWeight {
    /// The view `[.., k, n]`.
    values: Tensor,
    /// The view `[.., n]` or `[.., groups, n]`.
    scales: Tensor,
    offsets: Option<Tensor>,
    /// 0 for one scale per output.
    group_size: usize,
}

impl QuantisedWeight {
    /// `values` is i8 or i4, `[n, k]` or `[E, n, k]`. `scales` and `offsets` are `[n]` or `[E, n]`, in the dtype of the
    /// activations. An offset is added: for `(value - zero) * scale`, pass `-zero`. Experts without offsets get zeros,
    /// because their operator demands them.
    ///
    /// # Errors
    /// If a shape or the dtype of `values` is not as described, or memory runs out.
    pub fn per_channel(values: &Tensor, scales: &Tensor, offsets: Option<&Tensor>) -> Result<Self> {
        let [channels, _] = axes_of(values)?;
        Self::new(values, scales, offsets, &values.shape()[..=channels], 0)
    }

    /// Like [`per_channel`](Self::per_channel), with a scale for every `group_size` values along `k`: `scales` and
    /// `offsets` are `[n, groups]` or `[E, n, groups]`.
    ///
    /// For a single matrix, `group_size` is a multiple of 32 and the last group may be short. Experts must be i4, and
    /// their `group_size` must be even and divide `k`. Their scales and offsets are copied once, here, unless they are
    /// transposed views of `[E, groups, n]`.
    ///
    /// # Errors
    /// As [`per_channel`](Self::per_channel), and if the group size is 0 or leaves experts a short group.
    pub fn per_group(values: &Tensor, scales: &Tensor, offsets: Option<&Tensor>, group_size: usize) -> Result<Self> {
        let k = values.shape()[axes_of(values)?[1]];
        require!(group_size > 0, "the group size of {values} is 0");
        let is_ragged = values.shape().len() == 3 && group_size < k && !k.is_multiple_of(group_size);
        require!(!is_ragged, "the experts {values} cannot be cut into whole groups of {group_size}; pad them");
        Self::new(values, scales, offsets, &with_last(values, k.div_ceil(group_size))?, group_size)
    }

    fn new(
        values: &Tensor,
        scales: &Tensor,
        offsets: Option<&Tensor>,
        shape: &[usize],
        group_size: usize,
    ) -> Result<Self> {
        let (is_stack, [channels, depth]) = (values.shape().len() == 3, axes_of(values)?);
        let has_groups = shape.get(depth).is_some_and(|&groups| groups > 1);
        let arranged = |given: &Tensor| {
            require!(given.shape() == shape, "the scales and offsets of {values} must be {shape:?}, but got {given}");
            match (has_groups, is_stack) {
                (false, _) => packed(given)?.reshape(&shape[..depth]),
                (true, false) => packed(given)?.transpose(channels, depth),
                (true, true) => packed(&given.transpose(channels, depth)?),
            }
        };
        let (scales, mut offsets) = (arranged(scales)?, offsets.map(arranged).transpose()?);
        if is_stack && offsets.is_none() {
            offsets.insert(Tensor::resident(scales.stream(), scales.shape(), scales.dtype())?).zero()?;
        }
        let group_size = if has_groups { group_size } else { 0 };
        Ok(Self { values: values.transpose(channels, depth)?, scales, offsets, group_size })
    }
}

/// Which axes of a weight are `n` and `k`.
fn axes_of(values: &Tensor) -> Result<[usize; 2]> {
    let rank = values.shape().len();
    require!(
        matches!(rank, 2 | 3) && matches!(values.dtype(), DType::I8 | DType::I4),
        "a quantised weight must be i8 or i4, [n, k] or [experts, n, k], but got {values}"
    );
    Ok([rank - 2, rank - 1])
}

/// `tensor`, or a lasting contiguous copy of it.
fn packed(tensor: &Tensor) -> Result<Tensor> {
    if tensor.is_contiguous() {
        return Ok(tensor.clone());
    }
    let copy = Tensor::resident(tensor.stream(), tensor.shape(), tensor.dtype())?;
    copy_into(&copy, tensor)?;
    Ok(copy)
}

/// `x` (`[m, k]`) times a single matrix, whose `k` and `n` are at most 65535.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn weight_quant_matmul(x: &Tensor, weight: &QuantisedWeight) -> Result<Tensor> {
    let ([rows, _], [_, width]) = (x.dims()?, weight.values.dims()?);
    let out = x.output(&[rows, width], x.dtype())?;
    launch(
        Operator::WeightQuantBatchMatmulV2,
        &[
            ("x", Arg::input(x)),
            ("weight", Arg::input(&weight.values)),
            ("antiquantScale", Arg::input(&weight.scales)),
            ("antiquantOffset", Arg::optional(weight.offsets.as_ref())),
            ("antiquantGroupSize", Arg::size(weight.group_size)),
            ("y", Arg::output(&out)),
        ],
    )?;
    Ok(out)
}

/// [`grouped_matmul`](super::grouped_matmul) with quantised experts.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn grouped_weight_quant_matmul(
    x: &Tensor,
    weights: &QuantisedWeight,
    counts: &Tensor,
    version: GroupedMatmulVersion,
) -> Result<Tensor> {
    let scaling = [("antiquantScale", Some(&weights.scales)), ("antiquantOffset", weights.offsets.as_ref())];
    grouped(version, x, &weights.values, &scaling, counts, x.dtype())
}

/// Activations in int8.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QuantisedRows {
    /// `[m, k]`, i8.
    pub values: Tensor,
    /// `[m]`, f32. Statically quantised rows have none: their scale is part of the weight's.
    pub scales: Option<Tensor>,
}

/// Quantises each row of `x` (`[m, k]`) by its own scale, `max|x| / 127`.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn dynamic_quant(x: &Tensor) -> Result<QuantisedRows> {
    let [rows, _] = x.dims()?;
    let (values, scales) = (x.output(x.shape(), DType::I8)?, x.output(&[rows], DType::F32)?);
    launch(
        Operator::DynamicQuant,
        &[("x", Arg::input(x)), ("yOut", Arg::output(&values)), ("scaleOut", Arg::output(&scales))],
    )?;
    Ok(QuantisedRows { values, scales: Some(scales) })
}

/// `round(x * factor + offset)`, saturating. `factor`, the reciprocal of a checkpoint's `input_scale`, and `offset` are
/// both `[k]` or both `[1]`, in the dtype of `x`.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn static_quant(x: &Tensor, factor: &Tensor, offset: Option<&Tensor>) -> Result<QuantisedRows> {
    let values = x.output(x.shape(), DType::I8)?;
    launch(
        Operator::AscendQuantV3,
        &[
            ("x", Arg::input(x)),
            ("scale", Arg::input(factor)),
            ("offset", Arg::optional(offset)),
            ("roundMode", Arg::Str(c"round")),
            ("dstType", Arg::Int(DType::I8.to_acl().into())),
            ("axis", Arg::Int(-1)),
            ("y", Arg::output(&values)),
        ],
    )?;
    Ok(QuantisedRows { values, scales: None })
}

/// `(x @ weight^T + bias) * scales * x.scales` in `dtype`, where `weight` is i8 `[n, k]` and `bias` i32 `[n]`.
///
/// `scales` is `[n]`: f32, or for bf16 output also bf16. For f16 output from statically quantised rows it is i64, with
/// the bits of an f32 in the low word.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn quant_matmul(
    x: &QuantisedRows,
    weight: &Tensor,
    scales: &Tensor,
    bias: Option<&Tensor>,
    dtype: DType,
) -> Result<Tensor> {
    let ([rows, _], [width, _]) = (x.values.dims()?, weight.dims()?);
    let out = weight.output(&[rows, width], dtype)?;
    if weight.is_nz {
        launch(
            Operator::QuantMatmulWeightNz,
            &[
                ("x1", Arg::input(&x.values)),
                ("x2", Arg::input(&weight.transpose(0, 1)?)),
                ("x1Scale", Arg::optional(x.scales.as_ref())),
                ("x2Scale", Arg::input(scales)),
                ("bias", Arg::optional(bias)),
                ("out", Arg::output(&out)),
            ],
        )?;
        return Ok(out);
    }
    launch(
        Operator::QuantMatmulV4,
        &[
            ("x1", Arg::input(&x.values)),
            ("x2", Arg::input(weight)),
            ("scale", Arg::input(scales)),
            ("pertokenScale", Arg::optional(x.scales.as_ref())),
            ("bias", Arg::optional(bias)),
            ("transposeX2", Arg::Bool(true)),
            ("out", Arg::output(&out)),
        ],
    )?;
    Ok(out)
}

/// [`quant_matmul`] of the next `counts[e]` rows by each expert of `weights` (i8 `[E, n, k]`). `scales` is `[E, n]`:
/// bf16 for bf16 output, and f32 for f16. Rows of the result past the total of `counts` are unspecified.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn grouped_quant_matmul(
    x: &QuantisedRows,
    weights: &Tensor,
    scales: &Tensor,
    counts: &Tensor,
    dtype: DType,
    version: GroupedMatmulVersion,
) -> Result<Tensor> {
    let scaling = [("scale", Some(scales)), ("perTokenScale", x.scales.as_ref())];
    grouped(version, &x.values, &weights.transpose(1, 2)?, &scaling, counts, dtype)
}
