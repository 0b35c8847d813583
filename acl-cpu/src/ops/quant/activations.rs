//! Quantising rows of activations to int8.

use super::{HALVES, stretched};
use crate::kernels::quantise;
use crate::ops::matmul::GroupList;
use crate::ops::plan::Output;
use crate::ops::prelude::*;
use Dtype::{F32, I8, I32, I64};

/// The length of the rows of `x`, and the shape with one entry for each of them.
pub(super) fn rows_of(x: Operand) -> Result<(usize, Shape)> {
    require!(x.rank() >= 2, "{} has shape {:?}, but must have 2 to 8 axes", x.name, x.shape);
    let last = x.not_empty()?.rank() - 1;
    Ok((x.shape[last], Shape::of(&x.shape[..last])))
}

pub(in crate::ops) fn dynamic_quant(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("x")?.typed(HALVES)?;
    let (dtype, (width, rows)) = (x.dtype, rows_of(x)?);
    let smoothing = call.optional("smoothScales", |scales| scales.is(dtype, &[width]))?;
    let (y, scales) = (call.tensor("yOut")?.is(I8, &x.shape)?, call.tensor("scaleOut")?.is(F32, &rows)?);
    let (x, smoothing) = (call.read(x), smoothing.map(|scales| call.read(scales)));
    let (y, scales) = (call.write(y.contiguous()?), call.write(scales.contiguous()?));
    Ok(Box::new(move |run| {
        let smoothing = smoothing.map(|scales| run.floats(scales));
        with_float!(dtype, T => {
            let x = run.read::<T>(x);
            let fill = |row: usize, values: &mut [f32]| {
                kernels::widen(&x[row * width..][..width], values);
                smoothing.iter().for_each(|factors| quantise::multiply(values, factors));
            };
            quantise::dynamic(run.pool, width, &fill, run.write(y), run.write(scales));
        });
        Ok(())
    }))
}

pub(in crate::ops) fn ascend_quant(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("x")?.typed(FLOATS)?.at_least_1d();
    let (dtype, width) = (x.dtype, x.shape[x.rank() - 1]);
    let scales = call.tensor("scale")?.typed(&[dtype])?;
    require!(
        *scales.shape == [1] || *scales.shape == [width],
        "scale has shape {:?}, but must have [1] or [{width}]",
        scales.shape
    );
    let offsets = call.optional("offset", |offsets| offsets.like(&scales))?;
    match call.string("roundMode") {
        Some("round") => {}
        Some(mode @ ("floor" | "ceil" | "trunc")) => refuse!(NotImplemented, "roundMode {mode}"),
        Some(mode) => refuse!(Rule, "roundMode is {mode:?}, but must be round, floor, ceil or trunc"),
        None => refuse!(Null, "roundMode is NULL"),
    }
    let y = call.tensor("y")?.is(I8, &x.shape)?;
    require!(call.int("dstType") == i64::from(acl_sys::ACL_INT8), "dstType must be ACL_INT8, the dtype of y");
    if x.axis(call.int("axis"))? != x.rank() - 1 {
        refuse!(NotImplemented, "an axis other than the last");
    }
    let (x, scales, y) = (call.read(x), call.read(scales), call.write(y));
    let offsets = offsets.map(|offsets| call.read(offsets));
    Ok(Box::new(move |run| {
        let (scales, offsets) = (run.floats(scales), offsets.map_or(vec![0.0], |offsets| run.floats(offsets)));
        let (scales, offsets) = (stretched(&scales, width), stretched(&offsets, width));
        with_float!(dtype, T => quantise::affine::<T>(run.pool, run.read(x), &scales, &offsets, run.write(y)));
        Ok(())
    }))
}

pub(in crate::ops) fn dequant_swiglu_quant(call: &mut Call) -> Result<Kernel> {
    const GROUPED_ALIGNMENT: usize = 64;
    let x = call.tensor("x")?.typed(&[I32, Dtype::F16, Dtype::BF16])?;
    let (both, row_shape) = rows_of(x)?;
    let (rows, width) = (row_shape.count(), both / 2);
    require!(both % 2 == 0, "x has shape {:?}, but its last axis must be even", x.shape);
    match (x.dtype, call.string("quantMode")) {
        (I32, Some("dynamic")) => {}
        (_, None | Some("static" | "dynamic")) => refuse!(NotImplemented, "a float x or static quantisation"),
        (_, Some(mode)) => refuse!(Rule, "quantModeOptional is {mode:?}, but must be static or dynamic"),
    }
    let counts = call.optional("groupIndex", |counts| counts.typed(&[I64])?.not_empty())?;
    let groups = counts.map_or(Ok([1]), |counts| counts.dims("[groups]"))?[0];
    require!(
        counts.is_none() || both % GROUPED_ALIGNMENT == 0,
        "with groupIndexOptional, the last axis of x ({both}) must be a multiple of {GROUPED_ALIGNMENT}"
    );
    require!(call.is_given("weightScale"), "weightScaleOptional is required with an INT32 x");
    let weight_scales = call.tensor("weightScale")?.typed(&[F32])?;
    if counts.is_some() || *weight_scales.shape != [both] {
        weight_scales.shaped(&[groups, both])?;
    }
    let token_scales = call.optional("activationScale", |scales| {
        require!(scales.count() == rows, "{} has shape {:?}, but x has {rows} rows", scales.name, scales.shape);
        scales.typed(&[F32])
    })?;
    let gate_is_first = call.flag("activateLeft");
    let y = call.tensor("yOut")?.is(I8, &x.shape.with(x.rank() - 1, width))?.contiguous()?;
    let scales = call.tensor("scaleOut")?.is(F32, &row_shape)?.contiguous()?;

    let list = counts.map_or(GroupList::whole(rows), |counts| GroupList::counts(call.read(counts), rows));
    let (x, weight_scales, y, scales) = (call.read(x), call.read(weight_scales), call.write(y), call.write(scales));
    let token_scales = token_scales.map(|scales| call.read(scales));
    Ok(Box::new(move |run| {
        let counts = list.rows(run)?.into_iter().enumerate();
        let group_of: Vec<_> = counts.flat_map(|(group, count)| std::iter::repeat_n(group, count)).collect();
        let (x, weight_scales) = (run.read::<i32>(x), run.read::<f32>(weight_scales));
        let token_scales = token_scales.map(|scales| run.read::<f32>(scales));
        let fill = |row: usize, values: &mut [f32]| {
            let (sums, scales) = (&x[row * both..][..both], &weight_scales[group_of[row] * both..][..both]);
            let token_scale = token_scales.map_or(1.0, |scales| scales[row]);
            let dequantised = |at: usize| sums[at] as f32 * scales[at] * token_scale;
            let (gates, ups) = if gate_is_first { (0, width) } else { (width, 0) };
            for (at, value) in values.iter_mut().enumerate() {
                *value = quantise::swiglu(dequantised(gates + at), dequantised(ups + at));
            }
        };
        quantise_used_rows(run, [group_of.len(), width], &fill, [y, scales]);
        Ok(())
    }))
}

/// [`quantise::dynamic`] of the rows that belong to a group. The rest are unspecified.
pub(super) fn quantise_used_rows(
    run: &Run,
    [used, width]: [usize; 2],
    fill: &(dyn Fn(usize, &mut [f32]) + Sync),
    [y, scales]: [Output; 2],
) {
    let ((y, spare), scales) = (run.write::<i8>(y).split_at_mut(used * width), run.write::<f32>(scales));
    run.leave_unspecified(I8, spare);
    run.leave_unspecified(F32, scales);
    quantise::dynamic(run.pool, width, fill, y, scales);
}
