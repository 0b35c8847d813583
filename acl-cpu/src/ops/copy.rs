//! Copies and casts.

use super::operand::dtype_of;
use super::overlap;
use super::prelude::*;
use crate::kernels::dtype;
use crate::kernels::strided::{self, Walk};

fn convert(call: &mut Call, src: Operand, out: Operand) -> Kernel {
    let (from, to) = (src.dtype, out.dtype);
    let (src, out) = (call.read(src), call.write(out));
    Box::new(move |run| {
        dtype::cast(run.pool, from, run.read(src), to, run.write(out));
        Ok(())
    })
}

pub(super) fn cast(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("self")?;
    let dtype = dtype_of("dtype", call.int("dtype"))?;
    let out = call.tensor("out")?.is(dtype, &x.shape)?;
    Ok(convert(call, x, out))
}

pub(super) fn inplace_copy(call: &mut Call) -> Result<Kernel> {
    let (out, src) = (call.tensor("selfRef")?, call.tensor("src")?);
    require!(
        src.shape.broadcast(&out.shape)? == out.shape,
        "src, of shape {:?}, does not broadcast to selfRef, of shape {:?}; the destination comes first",
        src.shape,
        out.shape
    );
    if (src.address, src.dtype, src.shape, src.strides) == (out.address, out.dtype, out.shape, out.strides) {
        call.read(src);
        call.hidden_copies = 0;
        return Ok(Box::new(|_| Ok(())));
    }
    let steps = [src.needs_packing, src.count() != out.count(), src.dtype != out.dtype, out.needs_packing];
    let src = Operand { shape: out.shape, strides: src.shape.spread(&src.strides, &out.shape), ..src };

    let strided = !(src.is_contiguous() && out.is_contiguous());
    let kernel: Kernel = if strided && src.dtype == out.dtype && !overlap::ranges_meet(&src, &out) {
        // A card goes through its workspace here, so callers must be ready to give one.
        call.reserve(out.count() * out.dtype.size());
        let (walk, size) = (Walk::new(&out.shape, [&src.strides, &out.strides]), out.dtype.size());
        let (src, out) = call.spans(src, out);
        Box::new(move |run| {
            strided::copy(&walk, size, run.read(src), run.write(out));
            Ok(())
        })
    } else {
        convert(call, src, out)
    };
    // Each step is a kernel on a card, and one of them is the copy that was asked for.
    call.hidden_copies = steps.into_iter().filter(|&step| step).count().saturating_sub(1);
    Ok(kernel)
}

pub(super) fn inplace_zero(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("selfRef")?;
    let x = call.write(x);
    Ok(Box::new(move |run| {
        run.write::<u8>(x).fill(0);
        Ok(())
    }))
}
