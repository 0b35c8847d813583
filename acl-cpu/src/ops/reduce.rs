//! Sums, maxima and softmaxes along axes.

use super::operand::dtype_of;
use super::prelude::*;
use crate::kernels::broadcast::{running_sums, sum_columns, sum_rows};
use crate::kernels::dtype::{Int, Lane, with_lane};
use crate::kernels::sort::{Order, Sorter};

/// `shape` with the `reduced` axes dropped, or kept with size 1.
fn reduced_shape(shape: Shape, reduced: impl Fn(usize) -> bool, keep: bool) -> Shape {
    let size = |(axis, &size)| if reduced(axis) { keep.then_some(1) } else { Some(size) };
    shape.iter().enumerate().filter_map(size).collect()
}

pub(super) fn reduce_sum(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("self")?;
    let Some(dims) = call.ints("dims") else { refuse!(Null, "dims is NULL; an empty array means every axis") };
    let mut axes = if dims.is_empty() { u32::MAX } else { 0 };
    for &dim in dims {
        let bit = 1 << x.axis(dim)?;
        require!(axes & bit == 0, "dims, {dims:?}, names an axis twice");
        axes |= bit;
    }
    let reduced = move |axis: usize| axes & 1 << axis != 0;
    let shape = reduced_shape(x.shape, reduced, call.flag("keepDims"));
    let dtype = dtype_of("dtype", call.int("dtype"))?;
    let out = call.tensor("out")?.is(dtype, &shape)?;

    // A few long rows are added as they lie, which saves a transpose.
    if axes == 1 && x.rank() > 1 && x.shape[0] < out.count() {
        let (x, out) = (call.read_as(x, dtype), call.write(out));
        return Ok(Box::new(move |run| {
            with_lane!(dtype, L => sum_columns::<L>(run.pool, dtype, run.read(x), run.write(out)));
            Ok(())
        }));
    }
    let (kept, summed) = ((0..x.rank()).filter(|&axis| !reduced(axis)), (0..x.rank()).filter(|&axis| reduced(axis)));
    let width = summed.clone().map(|axis| x.shape[axis]).product();
    let (x, out) = (call.read_as(x.permuted(kept.chain(summed)), dtype), call.write(out));
    Ok(Box::new(move |run| {
        with_lane!(dtype, L => sum_rows::<L>(run.pool, dtype, run.read(x), width, run.write(out)));
        Ok(())
    }))
}

pub(super) fn cumsum(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("self")?;
    let (axis, dtype) = (x.axis(call.int("dim"))?, dtype_of("dtype", call.int("dtype"))?);
    require!(dtype != Dtype::Bool, "dtype may not be Bool");
    let (x, out) = (x.at_least_1d(), call.tensor("out")?.is(dtype, &x.shape)?.at_least_1d());

    let width = x.shape[axis];
    let (x, out) = (call.read_as(x.with_last(axis), dtype), call.write(out.with_last(axis)));
    Ok(Box::new(move |run| {
        with_lane!(dtype, L => running_sums::<L>(run.pool, dtype, run.read(x), width, run.write(out)));
        Ok(())
    }))
}

pub(super) fn arg_max(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("self")?;
    require!(x.dtype != Dtype::Bool, "self may not be Bool");
    let axis = x.axis(call.int("dim"))?;
    let shape = reduced_shape(x.shape, |other| other == axis, call.flag("keepdim"));
    let out = call.tensor("out")?.typed(INDICES)?.shaped(&shape)?;
    let x = x.at_least_1d();
    require!(x.shape[axis] > 0, "axis {axis} of self is empty, so it has no maximum");

    let (dtype, out_dtype, width, rows) = (x.dtype, out.dtype, x.shape[axis], out.count());
    let (x, out) = (call.read(x.with_last(axis)), call.write(out));
    Ok(Box::new(move |run| {
        let mut positions = vec![0; rows];
        if FLOATS.contains(&dtype) {
            with_float!(dtype, T => kernels::argmax::<T>(run.pool, run.read(x), width, &mut positions));
        } else {
            let mut sorter = Sorter::default();
            for (position, row) in positions.iter_mut().zip(run.read(x).chunks_exact(width * dtype.size())) {
                *position = sorter.first(dtype, row, 1, Order::LARGEST)[0] as i64;
            }
        }
        Int::store(out_dtype, bytemuck::cast_slice(&positions), run.write(out));
        Ok(())
    }))
}

pub(super) fn softmax(call: &mut Call) -> Result<Kernel> {
    normalise(call, false)
}

pub(super) fn log_softmax(call: &mut Call) -> Result<Kernel> {
    normalise(call, true)
}

fn normalise(call: &mut Call, log: bool) -> Result<Kernel> {
    let x = call.tensor("self")?.typed(FLOATS)?;
    let axis = x.axis(call.int("dim"))?;
    let out = call.tensor("out")?.typed(FLOATS)?.shaped(&x.shape)?;

    let (x, out) = (x.at_least_1d(), out.at_least_1d());
    let (dtype, width) = (x.dtype, x.shape[axis]);
    // The result is rounded to the input's dtype, even if `out` is wider.
    let (x, out) = (call.read(x.with_last(axis)), call.write_as(out.with_last(axis), dtype));
    Ok(Box::new(move |run| {
        with_float!(dtype, T => match log {
            true => kernels::log_softmax::<T, T>(run.pool, run.read(x), width, run.write(out)),
            false => kernels::softmax::<T, T>(run.pool, run.read(x), width, run.write(out)),
        });
        Ok(())
    }))
}
