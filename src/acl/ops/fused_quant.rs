//! Operators that end by quantising their result to int8, for the W8A8 product that follows.

use super::QuantisedRows;
use crate::acl::launch::{Arg, launch};
use crate::acl::{DType, Operator, Result, Tensor};

/// The most outputs, gate and up together, of [`grouped_matmul_swiglu_quant`].
pub(crate) const MAX_SWIGLU_QUANT_OUTPUTS: usize = 10240;

/// [`grouped_quant_matmul`](super::grouped_quant_matmul) by tiled `weights`, [`swiglu`](super::swiglu) and
/// [`dynamic_quant`](super::dynamic_quant) in one kernel. `ends` holds the running sums of the experts' counts.
pub(crate) fn grouped_matmul_swiglu_quant(
    x: &QuantisedRows,
    weights: &Tensor,
    scales: &Tensor,
    ends: &Tensor,
) -> Result<QuantisedRows> {
    let ([rows, _], [_, both, _]) = (x.values.dims()?, weights.dims()?);
    let (values, row_scales) = (weights.output(&[rows, both / 2], DType::I8)?, weights.output(&[rows], DType::F32)?);
    launch(
        Operator::GroupedMatmulSwigluQuantWeightNZ,
        &[
            ("x", Arg::input(&x.values)),
            ("weight", Arg::input(&weights.transpose(1, 2)?)),
            ("weightScale", Arg::input(scales)),
            ("xScale", Arg::optional(x.scales.as_ref())),
            ("groupList", Arg::input(ends)),
            ("output", Arg::output(&values)),
            ("outputScale", Arg::output(&row_scales)),
            ("outputOffset", Arg::output(&weights.output(&[], DType::F32)?)),
        ],
    )?;
    Ok(QuantisedRows { values, scales: Some(row_scales) })
}

/// [`add_rms_norm`](super::add_rms_norm), then [`dynamic_quant`](super::dynamic_quant) of the first result, in one kernel.
pub(crate) fn add_rms_norm_dynamic_quant(
    [x, y]: [&Tensor; 2],
    weight: &Tensor,
    epsilon: f64,
) -> Result<(QuantisedRows, Tensor)> {
    let [rows, _] = x.dims()?;
    let (values, scales, sum) = (x.output(x.shape(), DType::I8)?, x.output(&[rows], DType::F32)?, x.output_like()?);
    launch(
        Operator::AddRmsNormDynamicQuant,
        &[
            ("x1", Arg::input(x)),
            ("x2", Arg::input(y)),
            ("gamma", Arg::input(weight)),
            ("epsilon", Arg::Float(epsilon)),
            ("y1Out", Arg::output(&values)),
            // The second result is not computed, and must have these shapes.
            ("y2Out", Arg::output(&x.output(&[1], DType::I8)?)),
            ("xOut", Arg::output(&sum)),
            ("scale1Out", Arg::output(&scales)),
            ("scale2Out", Arg::output(&scales.output_like()?)),
        ],
    )?;
    Ok((QuantisedRows { values, scales: Some(scales) }, sum))
}

/// [`add_rms_norm`](super::add_rms_norm) whose first result becomes `round((normed + bias) / scale + zero_point)`,
/// saturating. All four vectors are `[H]`. The last two are bf16 for bf16 rows, and f32 and i32 for f16.
pub(crate) fn add_rms_norm_quant(
    [x, y]: [&Tensor; 2],
    weight: &Tensor,
    bias: Option<&Tensor>,
    epsilon: f64,
    [scale, zero_point]: &[Tensor; 2],
) -> Result<(QuantisedRows, Tensor)> {
    let (values, sum) = (x.output(x.shape(), DType::I8)?, x.output_like()?);
    launch(
        if bias.is_some() { Operator::AddRmsNormQuantV2 } else { Operator::AddRmsNormQuant },
        &[
            ("x1", Arg::input(x)),
            ("x2", Arg::input(y)),
            ("gamma", Arg::input(weight)),
            ("scales1", Arg::input(scale)),
            ("zeroPoints1", Arg::input(zero_point)),
            ("beta", Arg::optional(bias)),
            ("axis", Arg::Int(-1)),
            ("epsilon", Arg::Float(epsilon)),
            ("divMode", Arg::Bool(true)),
            ("y1Out", Arg::output(&values)),
            ("y2Out", Arg::output(&values.output_like()?)),
            ("xOut", Arg::output(&sum)),
        ],
    )?;
    Ok((QuantisedRows { values, scales: None }, sum))
}
