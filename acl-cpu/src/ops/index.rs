//! Gathering and scattering rows. The host never sees an index, so a bad one is a fault.

use super::prelude::*;
use crate::kernels::gather::{gather_rows, scatter_rows};

/// Faults unless every index is below `size` and not negative.
pub(super) fn verify_indices<I: Copy + Into<i64>>(name: &str, indices: &[I], size: usize) -> Result<(), String> {
    for (i, index) in indices.iter().map(|&index| index.into()).enumerate() {
        verify!((0..size as i64).contains(&index), "{name}[{i}] is {index}, but must be in 0..{size}");
    }
    Ok(())
}

/// Faults if two updates go to one row, since a card's cores would race. Negative rows are not written.
fn verify_distinct(name: &str, rows: &[i64]) -> Result<(), String> {
    if !rows.is_sorted_by(|a, b| a < b) {
        let mut rows = rows.to_vec();
        rows.sort_unstable();
        for pair in rows.windows(2) {
            verify!(
                pair[0] != pair[1] || pair[0] < 0,
                "{name} names row {} twice, so either update could win",
                pair[0]
            );
        }
    }
    Ok(())
}

pub(super) fn index_select(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("self")?.at_least_1d();
    let axis = x.axis(call.int("dim"))?;
    let index = call.tensor("index")?.typed(INDICES)?;
    require!(index.rank() <= 1, "index has shape {:?}, but must have rank 0 or 1", index.shape);
    let out = call.tensor("out")?.at_least_1d().is(x.dtype, &x.shape.with(axis, index.count()))?;

    let (size, width) = (x.shape[axis], x.shape[axis + 1..].iter().product::<usize>() * x.dtype.size());
    let (x, index, out) = (call.read(x), call.read(index), call.write(out));
    Ok(Box::new(move |run| {
        let index = run.ints(index);
        verify_indices("index", &index, size)?;
        let source = |row: usize| Some(row / index.len() * size + index[row % index.len()] as usize);
        gather_rows(run.pool, run.read(x), width, run.write(out), source);
        Ok(())
    }))
}

pub(super) fn gather(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("self")?.at_least_1d();
    let axis = x.axis(call.int("dim"))?;
    let index = call.tensor("index")?.typed(INDICES)?;
    let out = call.tensor("out")?.is(x.dtype, &index.shape)?.at_least_1d();
    let index = index.at_least_1d();
    require!(index.rank() == x.rank(), "index has shape {:?}, but must have the rank of {:?}", index.shape, x.shape);
    let (size, picks) = (x.shape[axis], index.shape[axis]);
    let fits = size > 0 && index.shape.with(axis, size).iter().zip(x.shape.iter()).all(|(asked, has)| asked <= has);
    require!(fits || index.count() == 0, "index has shape {:?}, which reaches outside {:?}", index.shape, x.shape);

    let (x, width) = (Operand { shape: index.shape.with(axis, size), ..x }, x.dtype.size());
    let (x, index) = (call.read(x.with_last(axis)), call.read(index.with_last(axis)));
    let out = call.write(out.with_last(axis));
    Ok(Box::new(move |run| {
        let index = run.ints(index);
        verify_indices("index", &index, size)?;
        gather_rows(run.pool, run.read(x), width, run.write(out), |at| Some(at / picks * size + index[at] as usize));
        Ok(())
    }))
}

pub(super) fn scatter_nd_update(call: &mut Call) -> Result<Kernel> {
    use Dtype::*;
    let var = call.tensor("varRef")?.typed(&[F16, BF16, F32, I8, I64, Bool])?.not_empty()?;
    let indices = call.tensor("indices")?.typed(INDICES)?;
    let (list, depth) = match *indices.shape {
        [ref list @ .., depth] if !list.is_empty() && (1..=var.rank()).contains(&depth) => (list, depth),
        _ => {
            refuse!(Rule, "indices has shape {:?}, but must be [updates, axes indexed], such as [T, 1]", indices.shape)
        }
    };
    let (indexed, row) = (Shape::of(&var.shape[..depth]), &var.shape[depth..]);
    let updates = call.tensor("updates")?.typed(&[var.dtype])?;
    require!(
        updates.shape.strip_prefix(list) == Some(row),
        "updates has shape {:?}, but must have {:?}",
        updates.shape,
        [list, row].concat()
    );

    let width = row.iter().product::<usize>() * var.dtype.size();
    let (var, indices, updates) = (call.update(var), call.read(indices), call.read(updates));
    Ok(Box::new(move |run| {
        let mut rows = run.ints(indices);
        let count = rows.len() / depth;
        for update in 0..count {
            let mut row = 0;
            for (axis, &size) in indexed.iter().enumerate() {
                let (index, size) = (rows[update * depth + axis], size as i64);
                verify!(
                    (0..size).contains(&index),
                    "indices[{update}, {axis}] is {index}, but must be in 0..{size}; no value skips an update"
                );
                row = row * size + index;
            }
            rows[update] = row;
        }
        verify_distinct("indices", &rows[..count])?;
        scatter_rows(run.read(updates), width, &rows[..count], run.write(var));
        Ok(())
    }))
}

pub(super) fn scatter_pa_kv_cache(call: &mut Call) -> Result<Kernel> {
    match call.string("cacheMode") {
        None | Some("Norm") => {}
        Some("PA_NZ") => refuse!(NotImplemented, "cacheMode PA_NZ"),
        Some(other) => refuse!(Rule, "cacheMode is {other:?}, but must be \"Norm\" or \"PA_NZ\""),
    }
    if let Some(mode) = call.string("scatterMode").filter(|&mode| mode != "None") {
        refuse!(NotImplemented, "scatterMode {mode:?}");
    }
    if !matches!((call.ints("strides"), call.ints("offsets")), (None | Some([] | [1, 1]), None | Some([] | [0, 0]))) {
        refuse!(NotImplemented, "a call with strides other than [1, 1] or offsets other than [0, 0]");
    }

    let key = call.tensor("key")?.typed(&[Dtype::F16, Dtype::BF16, Dtype::I8])?;
    let [tokens, heads, _] = key.dims("[tokens, heads, dim]")?;
    let [blocks, block_size, _, _] = call.tensor("keyCacheRef")?.dims("[blocks, block size, heads, dim]")?;
    let slots = call.tensor("slotMapping")?.typed(INDICES)?.shaped(&[tokens])?;
    let mut bind = |new: &str, cache: &str| {
        let new = call.tensor(new)?;
        let [_, _, dim] = new.dims("[tokens, heads, dim]")?;
        new.is(key.dtype, &[tokens, heads, dim])?;
        let cache = call.tensor(cache)?.is(key.dtype, &[blocks, block_size, heads, dim])?.not_empty()?;
        Ok((call.read(new), call.update(cache), heads * dim * key.dtype.size()))
    };
    let writes = [bind("key", "keyCacheRef")?, bind("value", "valueCacheRef")?];

    let (slots, capacity) = (call.read(slots), (blocks * block_size) as i64);
    Ok(Box::new(move |run| {
        let slots = run.ints(slots);
        for (token, &slot) in slots.iter().enumerate() {
            verify!(slot < capacity, "slotMapping[{token}] is {slot}, but the cache has {capacity} slots");
        }
        verify_distinct("slotMapping", &slots)?;
        for (new, cache, width) in writes {
            scatter_rows(run.read(new), width, &slots, run.write(cache));
        }
        Ok(())
    }))
}
