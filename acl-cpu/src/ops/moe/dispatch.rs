//! Copying each token's row once per slot, sorted by expert.

use crate::kernels::dtype::Lane;
use crate::kernels::gather::gather_rows;
use crate::kernels::quantise;
use crate::kernels::routing::{groups, sort_by_expert};
use crate::ops::index::verify_indices;
use crate::ops::prelude::*;

/// Gives `x`, `expertIdx`, and the sizes `[tokens, hidden, k]`.
fn inputs(call: &mut Call, dtypes: &[Dtype]) -> Result<(Operand, Operand, [usize; 3])> {
    let (x, ids) = (call.tensor("x")?.typed(dtypes)?, call.tensor("expertIdx")?);
    let ([tokens, hidden], [_, k]) = (x.dims("[tokens, hidden]")?, ids.dims("[tokens, k]")?);
    ids.is(Dtype::I32, &[tokens, k])?;
    require!(ids.count() <= i32::MAX as usize, "expertIdx has more slots than an INT32 index can number");
    // A card sorts in its workspace, with seven words for each slot. Even the smallest device asks for two.
    call.reserve(2 * size_of::<i32>() * ids.count());
    call.card_workspace.always += 5 * size_of::<i32>() * ids.count();
    Ok((x, ids, [tokens, hidden, k]))
}

pub(in crate::ops) fn init_routing_v3(call: &mut Call) -> Result<Kernel> {
    let (x, ids, [tokens, hidden, k]) = inputs(call, &[Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::I8])?;
    let slots = tokens * k;
    let quantises = match call.int("quantMode") {
        -1 => false,
        1 => x.typed(FLOATS).map(|_| true)?,
        other => refuse!(Rule, "quantMode is {other}, but must be -1 (none) or 1 (dynamic); 0 does not mean off"),
    };
    let active = call.int("activeNum");
    require!(active == slots as i64 || active == -1, "activeNum is {active}, but must be tokens * k, which is {slots}");
    call.ignore("expertCapacity");
    let experts = call.int("expertNum");
    require!(call.int("dropPadMode") == 0, "dropPadMode must be 0");
    let (pairs, most_experts) = match call.int("expertTokensNumType") {
        1 => (false, 10240),
        2 => (true, 5120),
        other => {
            refuse!(Rule, "expertTokensNumType is {other}, but must be 1 (counts) or 2 (pairs of expert and count)")
        }
    };
    require!(call.flag("expertTokensNumFlag"), "expertTokensNumFlag must be true");
    let (lo, hi) = match call.ints("activeExpertRange") {
        None => refuse!(Null, "activeExpertRangeOptional is NULL, and a card reads it unchecked; pass [0, expertNum]"),
        Some(&[lo, hi]) if 0 <= lo && lo < hi && hi <= experts.min(most_experts) => (lo, hi),
        Some(range) => refuse!(
            Rule,
            "activeExpertRange is {range:?}, but must be [lo, hi] with 0 <= lo < hi <= expertNum ({experts}) and hi <= \
             {most_experts}"
        ),
    };
    // It smooths the rows of each expert, or of all, before they are quantised. Otherwise it is sorted like them.
    let scale = call.optional("scale", |scale| match (quantises, &*scale.shape) {
        (true, [1, _]) => scale.is(Dtype::F32, &[1, hidden]),
        (true, _) => scale.is(Dtype::F32, &[(hi - lo) as usize, hidden]),
        (false, _) => scale.is(Dtype::F32, &[tokens]),
    })?;
    let index_type = call.int("rowIdxType");
    require!(matches!(index_type, 0 | 1), "rowIdxType is {index_type}, but must be 0 or 1");

    let rows =
        call.tensor("expandedXOut")?.is(if quantises { Dtype::I8 } else { x.dtype }, &[slots, hidden])?.contiguous()?;
    let index = call.tensor("expandedRowIdxOut")?.is(Dtype::I32, &[slots])?.contiguous()?;
    let counts_shape = if pairs { Shape::of(&[experts as usize, 2]) } else { Shape::of(&[(hi - lo) as usize]) };
    let counts = call.tensor("expertTokensCountOrCumsumOut")?.is(Dtype::I64, &counts_shape)?.contiguous()?;
    let scales = call.tensor("expandedScaleOut")?.is(Dtype::F32, &[slots])?.contiguous()?;

    let (x_dtype, dtype, width) = (x.dtype, rows.dtype, hidden * rows.dtype.size());
    let (x, ids, scale) = (call.read(x), call.read(ids), scale.map(|scale| call.read(scale)));
    let (rows, index, counts, scales) = (call.write(rows), call.write(index), call.write(counts), call.write(scales));
    Ok(Box::new(move |run| {
        verify_indices::<i32>("expertIdx", run.read(ids), experts as usize)?;
        let sorted = sort_by_expert(run.read(ids), lo..hi);
        let token_at = |position: usize| sorted[position].1 as usize / k;

        let (rows, spare) = run.write(rows).split_at_mut(sorted.len() * width);
        let (scale, scales) = (scale.map(|scale| run.read::<f32>(scale)), run.write::<f32>(scales));
        run.leave_unspecified(dtype, spare);
        run.leave_unspecified(Dtype::F32, scales);
        if quantises {
            let x = run.read::<u8>(x);
            let fill = |position: usize, values: &mut [f32]| {
                f32::load(x_dtype, &x[token_at(position) * hidden * x_dtype.size()..], values);
                if let Some(scale) = scale {
                    let expert = sorted[position].0 as usize - lo as usize;
                    quantise::multiply(values, &scale[expert * hidden % scale.len()..]);
                }
            };
            quantise::dynamic(run.pool, hidden, &fill, bytemuck::cast_slice_mut(rows), scales);
        } else {
            gather_rows(run.pool, run.read(x), width, rows, |position| Some(token_at(position)));
            if let Some(scale) = scale {
                (0..sorted.len()).for_each(|position| scales[position] = scale[token_at(position)]);
            }
        }

        let index = run.write::<i32>(index);
        if index_type == 0 {
            index.fill(-1);
            sorted.iter().zip(0..).for_each(|(&(_, slot), position)| index[slot as usize] = position);
        } else {
            run.leave_unspecified(Dtype::I32, index);
            index.iter_mut().zip(&sorted).for_each(|(entry, &(_, slot))| *entry = slot as i32);
        }

        let counts = run.write::<i64>(counts);
        if pairs {
            run.leave_unspecified(Dtype::I64, counts);
            let listed = groups(&sorted).flat_map(|(expert, slots)| [expert as i64, slots.len() as i64]).chain([0, 0]);
            counts.iter_mut().zip(listed).for_each(|(entry, value)| *entry = value);
        } else {
            counts.fill(0);
            groups(&sorted).for_each(|(expert, slots)| counts[expert - lo as usize] = slots.len() as i64);
        }
        Ok(())
    }))
}

pub(in crate::ops) fn init_routing_v2(call: &mut Call) -> Result<Kernel> {
    let (x, ids, [tokens, hidden, k]) = inputs(call, FLOATS)?;
    let slots = tokens * k;
    let mut size = |name| match usize::try_from(call.int(name)) {
        Ok(size) => Ok(size),
        Err(_) => refuse!(Rule, "{name} may not be negative"),
    };
    let (active, capacity, experts) = (size("activeNum")?, size("expertCapacity")?, size("expertNum")?);
    let (mode, count_flag) = (call.int("dropPadMode"), call.int("expertTokensCountOrCumsumFlag"));
    require!(matches!(mode, 0 | 1), "dropPadMode is {mode}, but must be 0 or 1");
    require!(
        matches!(count_flag, 0..=2),
        "expertTokensCountOrCumsumFlag is {count_flag}, but must be 0 (none), 1 (running sums) or 2 (counts)"
    );
    let padded = mode == 1;
    require!(experts > 0 || (count_flag == 0 && !padded), "expertNum must be above 0 for counts or padding");
    require!(!padded || (1..=tokens).contains(&capacity), "expertCapacity is {capacity}, but must be in 1..={tokens}");

    let shape = match (padded, active) {
        (true, _) => Shape::of(&[experts, capacity, hidden]),
        (false, 0) => Shape::of(&[slots, hidden]),
        (false, _) => Shape::of(&[active.min(slots), hidden]),
    };
    let rows = call.tensor("expandedXOut")?.is(x.dtype, &shape)?.contiguous()?;
    let index = call.tensor("expandedRowIdxOut")?.is(Dtype::I32, &[slots])?.contiguous()?;
    // Each mode has its own output for counts, and does not look at the other's.
    let before_capacity = call.flag("expertTokensBeforeCapacityFlag");
    let mut counts = None;
    for (name, wanted) in [
        ("expertTokensCountOrCumsumOut", !padded && count_flag != 0),
        ("expertTokensBeforeCapacityOut", padded && before_capacity),
    ] {
        if wanted {
            let out = call.tensor(name)?.is(Dtype::I32, &[experts])?.contiguous()?;
            counts = Some(call.write(out));
        } else {
            call.clobber(name)?;
        }
    }

    let (width, id_limit) = (hidden * x.dtype.size(), if experts == 0 { i32::MAX as usize } else { experts });
    let (x, ids, rows, index) = (call.read(x), call.read(ids), call.write(rows), call.write(index));
    Ok(Box::new(move |run| {
        verify_indices::<i32>("expertIdx", run.read(ids), id_limit)?;
        let sorted = sort_by_expert(run.read(ids), 0..id_limit as i64);

        let (rows, index) = (run.write(rows), run.write::<i32>(index));
        if padded {
            let mut tokens = vec![None; experts * capacity];
            index.fill(-1);
            for (expert, slots) in groups(&sorted) {
                for (&(_, slot), position) in slots.iter().take(capacity).zip(expert * capacity..) {
                    (index[slot as usize], tokens[position]) = (position as i32, Some(slot as usize / k));
                }
            }
            gather_rows(run.pool, run.read(x), width, rows, |position| tokens[position]);
        } else {
            sorted.iter().zip(0..).for_each(|(&(_, slot), position)| index[slot as usize] = position);
            gather_rows(run.pool, run.read(x), width, rows, |position| Some(sorted[position].1 as usize / k));
        }

        if let Some(counts) = counts.map(|counts| run.write::<i32>(counts)) {
            counts.fill(0);
            groups(&sorted).for_each(|(expert, slots)| counts[expert] = slots.len() as i32);
            if !padded && count_flag == 1 {
                (1..experts).for_each(|expert| counts[expert] += counts[expert - 1]);
            }
        }
        Ok(())
    }))
}
