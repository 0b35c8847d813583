//! Sorting and the filters of sampling.

use super::plan::Output;
use super::prelude::*;
use crate::kernels::dtype::Lane;
use crate::kernels::sort::{Order, Sorter, first_of_rows, keep_top_k_top_p, pick_from_rows};

/// Gives `self` and the axis `dim`. A card sorts only the last axis, and transposes `tensors` tensors for any other.
fn sorted_axis(call: &mut Call, tensors: usize) -> Result<(Operand, usize)> {
    let x = call.tensor("self")?.at_least_1d();
    let axis = x.axis(call.int("dim"))?;
    call.hidden_copies += if axis + 1 == x.rank() { 0 } else { tensors };
    call.reserve(size_of::<f32>() * x.shape[axis]);
    Ok((x, axis))
}

pub(super) fn argsort(call: &mut Call) -> Result<Kernel> {
    let (x, axis) = sorted_axis(call, 2)?;
    require!(x.dtype != Dtype::Bool, "self may not be Bool");
    let descending = call.flag("descending");
    let out = call.tensor("out")?.at_least_1d().is(Dtype::I64, &x.shape)?;
    let (dtype, width) = (x.dtype, x.shape[axis]);
    require!(dtype != Dtype::BF16 || width != 1, "BF16 cannot be sorted along an axis of length 1");

    let (x, out) = (call.read(x.with_last(axis)), call.write(out.with_last(axis)));
    Ok(Box::new(move |run| {
        // A card's sort is not stable, so strict mode turns ties around.
        let order = Order { descending, later_first: run.strict };
        first_of_rows(run.pool, dtype, run.read(x), [width, width], order, run.write(out));
        Ok(())
    }))
}

/// The first `k` elements of each `width`-long row, and their positions.
struct Ranking {
    dtype: Dtype,
    width: usize,
    k: usize,
    x: Input,
    values: Output,
    indices: Output,
}

impl Ranking {
    fn run(&self, run: &Run, order: Order, is_reversed: bool) {
        let (x, indices, sizes) = (run.read::<u8>(self.x), run.write::<i64>(self.indices), [self.width, self.k]);
        first_of_rows(run.pool, self.dtype, x, sizes, order, indices);
        if is_reversed {
            indices.chunks_exact_mut(self.k).for_each(<[i64]>::reverse);
        }
        pick_from_rows(run.pool, self.dtype, x, sizes, indices, run.write(self.values));
    }
}

pub(super) fn sort(call: &mut Call) -> Result<Kernel> {
    let (x, axis) = sorted_axis(call, 3)?;
    require!(x.dtype != Dtype::F64, "self may not be F64");
    let (stable, descending) = (call.flag("stable"), call.flag("descending"));
    let values = call.tensor("valuesOut")?.at_least_1d().shaped(&x.shape)?;
    let indices = call.tensor("indicesOut")?.at_least_1d().is(Dtype::I64, &x.shape)?;
    // A card's kernel gives positions in i32, which are then cast.
    call.reserve(size_of::<i32>() * x.count());

    let (dtype, width) = (x.dtype, x.shape[axis]);
    let (x, values) = (call.read(x.with_last(axis)), call.write_as(values.with_last(axis), dtype));
    let ranking = Ranking { dtype, width, k: width, x, values, indices: call.write(indices.with_last(axis)) };
    Ok(Box::new(move |run| {
        ranking.run(run, Order { descending, later_first: run.strict && !stable }, false);
        Ok(())
    }))
}

pub(super) fn topk(call: &mut Call) -> Result<Kernel> {
    let (x, axis) = sorted_axis(call, 3)?;
    require!(x.dtype != Dtype::Bool, "self may not be Bool");
    let (dtype, width, k) = (x.dtype, x.shape[axis], call.int("k"));
    require!((0..=width as i64).contains(&k), "k is {k}, but axis {axis} of self has {width} elements");
    let k = k as usize;
    let (order, sorted) = (Order { descending: call.flag("largest"), later_first: false }, call.flag("sorted"));
    let values = call.tensor("valuesOut")?.at_least_1d().is(dtype, &x.shape.with(axis, k))?;
    let indices = call.tensor("indicesOut")?.at_least_1d().is(Dtype::I64, &values.shape)?;

    let (x, values) = (call.read(x.with_last(axis)), call.write(values.with_last(axis)));
    let ranking = Ranking { dtype, width, k, x, values, indices: call.write(indices.with_last(axis)) };
    Ok(Box::new(move |run| {
        // Without `sorted` no order is promised, so strict mode gives the reverse.
        ranking.run(run, order, run.strict && !sorted);
        Ok(())
    }))
}

/// The largest `k` that every release with ApplyTopKTopP documents.
const MAX_TOP_K: usize = 1024;

pub(super) fn apply_top_k_top_p(call: &mut Call) -> Result<Kernel> {
    let logits = call.tensor("logits")?.typed(FLOATS)?;
    let [rows, width] = logits.dims("[batch, vocabulary]")?;
    let p = call.optional("p", |p| p.is(logits.dtype, &[rows]))?;
    let k = call.optional("k", |k| k.is(Dtype::I32, &[rows]))?;
    if p.is_none() && k.is_none() {
        refuse!(Null, "p and k are both NULL");
    }
    let out = call.tensor("out")?.like(&logits)?;
    call.reserve(size_of::<f32>() * width);

    let (dtype, most) = (logits.dtype, width.min(MAX_TOP_K) as i64);
    let (logits, p, k, out) = (call.read(logits), p.map(|p| call.read(p)), k.map(|k| call.read(k)), call.write(out));
    Ok(Box::new(move |run| {
        let (p, k) = (p.map(|p| run.floats(p)), k.map(|k| run.ints(k)));
        let (mut sorter, mut row) = (Sorter::default(), vec![0.0; width]);
        let outputs = run.write(out).chunks_exact_mut(width * dtype.size());
        for (i, (logits, out)) in run.read(logits).chunks_exact(width * dtype.size()).zip(outputs).enumerate() {
            let (p, k) = (p.as_ref().map(|p| p[i]), k.as_ref().map(|k| k[i]));
            verify!(p.is_none_or(|p| (0.0..=1.0).contains(&p)), "p[{i}] is {}, but must be in 0..=1", p.unwrap_or(0.0));
            verify!(
                k.is_none_or(|k| (1..=most).contains(&k)),
                "k[{i}] is {}, but must be in 1..={most}",
                k.unwrap_or(0)
            );
            f32::load(dtype, logits, &mut row);
            keep_top_k_top_p(&mut sorter, &mut row, k.map(|k| k as usize), p);
            f32::store(dtype, &row, out);
        }
        Ok(())
    }))
}
