//! Rotary position embedding.

use super::prelude::*;

/// The size of a vector core's buffer, which must hold all the heads of one token.
const UNIFIED_BUFFER: usize = 192 * 1024;
/// A vector instruction repeats once for each head, and counts its repeats in a byte.
const MAX_HEADS: usize = 255;

pub(super) fn apply_rotary_pos_emb(call: &mut Call) -> Result<Kernel> {
    let query = call.tensor("queryRef")?.typed(FLOATS)?.not_empty()?;
    let key = call.tensor("keyRef")?.typed(&[query.dtype])?.not_empty()?;
    let (cos, sin) = (call.tensor("cos")?, call.tensor("sin")?);
    let head_axis = match call.int("layout") {
        1 => query
            .dims::<4>("[batch, tokens, heads, dim]")
            .and(key.dims::<4>("[batch, tokens, heads, dim]"))
            .map(|_| 2)?,
        4 if !call.is_8_1() => {
            query.dims::<3>("[tokens, heads, dim]").and(key.dims::<3>("[tokens, heads, dim]")).map(|_| 1)?
        }
        other => refuse!(Rule, "layout is {other}; use 1 (BSND), and pass packed tokens as [1, tokens, heads, dim]"),
    };
    key.shaped(&query.shape.with(head_axis, key.shape[head_axis]))?;
    // The tables are full width, and do not broadcast over the batch.
    cos.is(query.dtype, &query.shape.with(head_axis, 1))?;
    sin.like(&cos)?;

    let (dtype, dim) = (query.dtype, query.shape[head_axis + 1]);
    require!(
        dim == 128 || (dim == 64 && !call.is_8_1()),
        "the head dim is {dim}, but must be 128 or, after CANN 8.1, 64"
    );
    let heads = query.shape[head_axis] + key.shape[head_axis];
    require!(
        heads <= MAX_HEADS,
        "queryRef and keyRef have {heads} heads together, and at most {MAX_HEADS} are allowed"
    );
    let (computed_size, widened_tables) = if dtype == Dtype::BF16 { (4, 8) } else { (dtype.size(), 0) };
    let needed = dim * (5 * heads * computed_size + 4 * dtype.size() + widened_tables);
    require!(
        needed <= UNIFIED_BUFFER,
        "one token's {heads} heads need {needed} bytes on chip, and there are {UNIFIED_BUFFER}; rotate fewer at a time"
    );

    let (rotated, cos, sin) = ([call.update(query), call.update(key)], call.read(cos), call.read(sin));
    Ok(Box::new(move |run| {
        for x in rotated {
            with_float!(dtype, T => kernels::rope::<T>(run.pool, run.write(x), run.read(cos), run.read(sin), dim));
        }
        Ok(())
    }))
}
