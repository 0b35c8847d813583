//! Joining tensors along an axis, and cutting one apart.

use std::ops::Range;

use super::prelude::*;

/// Where each run of a part lies in the whole and in the part. Runs are `run` bytes long, and begin `start` bytes into
/// each `stride` of the whole.
fn runs(part: &[u8], run: usize, start: usize, stride: usize) -> impl Iterator<Item = [Range<usize>; 2]> + use<> {
    let count = part.len().checked_div(run).unwrap_or(0);
    (0..count).map(move |row| [row * stride + start, row * run].map(|first| first..first + run))
}

/// The bytes of `operand` from `axis` inwards, as `dtype`.
fn run_bytes(operand: &Operand, axis: usize, dtype: Dtype) -> usize {
    operand.shape[axis..].iter().product::<usize>() * dtype.size()
}

pub(super) fn cat(call: &mut Call) -> Result<Kernel> {
    let (mut parts, dim) = (call.tensors("tensors")?, call.int("dim"));
    // As in PyTorch, a tensor of shape [0] joins anything.
    parts.retain(|part| *part.shape != [0]);
    let Some(first) = parts.first().copied() else {
        call.ignore("out");
        return Ok(Box::new(|_| Ok(())));
    };
    require!(first.rank() > 0, "the tensors have no axis to be joined along");
    let axis = first.axis(dim)?;
    for part in &parts {
        require!(
            part.rank() == first.rank() && part.shape.with(axis, 0) == first.shape.with(axis, 0),
            "tensors of shapes {:?} and {:?} cannot be joined along axis {axis}",
            first.shape,
            part.shape
        );
    }
    let dtype = parts.iter().fold(first.dtype, |dtype, part| dtype.promote(part.dtype));
    let shape = first.shape.with(axis, parts.iter().map(|part| part.shape[axis]).sum());
    let out = call.tensor("out")?.holding(dtype)?.shaped(&shape)?;

    let stride = run_bytes(&out, axis, dtype);
    let parts: Vec<_> = parts.iter().map(|part| (call.read_as(*part, dtype), run_bytes(part, axis, dtype))).collect();
    let out = call.write_as(out, dtype);
    Ok(Box::new(move |run| {
        let (out, mut start) = (run.write::<u8>(out), 0);
        for &(part, bytes) in &parts {
            let part = run.read::<u8>(part);
            runs(part, bytes, start, stride).for_each(|[to, from]| out[to].copy_from_slice(&part[from]));
            start += bytes;
        }
        Ok(())
    }))
}

pub(super) fn split_with_size(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("self")?;
    let Some(sizes) = call.ints("splitSize") else { refuse!(Null, "splitSize is NULL") };
    let (dim, parts) = (call.int("dim"), call.tensors("out")?);
    require!(x.rank() > 0, "self has no axis to be split along");
    let axis = x.axis(dim)?;
    let total = sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size.try_into().ok()?));
    require!(total == Some(x.shape[axis]), "splitSize, {sizes:?}, does not add up to axis {axis} of {:?}", x.shape);
    require!(sizes.len() == parts.len(), "splitSize has {} entries, but out has {}", sizes.len(), parts.len());

    let (dtype, stride) = (x.dtype, run_bytes(&x, axis, x.dtype));
    let mut outputs = Vec::new();
    for (part, &size) in parts.into_iter().zip(sizes) {
        let part = part.shaped(&x.shape.with(axis, size as usize))?;
        outputs.push((call.write_as(part, dtype), run_bytes(&part, axis, dtype)));
    }
    let x = call.read(x);
    Ok(Box::new(move |run| {
        let (x, mut start) = (run.read::<u8>(x), 0);
        for &(part, bytes) in &outputs {
            let part = run.write::<u8>(part);
            runs(part, bytes, start, stride).for_each(|[from, to]| part[to].copy_from_slice(&x[from]));
            start += bytes;
        }
        Ok(())
    }))
}
