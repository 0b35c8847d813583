//! Summing each token's rows, weighted by its experts' scores.

use crate::ops::index::verify_indices;
use crate::ops::prelude::*;

/// Gives `[tokens, k]`: the shape of `weights`, or one slot per token without them.
fn slot_grid(index: &Operand, weights: Option<Operand>) -> Result<[usize; 2]> {
    let [slots] = index.typed(&[Dtype::I32])?.not_empty()?.dims("[tokens * k]")?;
    let [tokens, k] = weights.map_or(Ok([slots, 1]), |weights| weights.dims("[tokens, k]"))?;
    index.shaped(&[tokens * k])?;
    Ok([tokens, k])
}

pub(in crate::ops) fn finalize_routing_v2(call: &mut Call) -> Result<Kernel> {
    let (rows, index) = (call.tensor("expandedX")?.typed(FLOATS)?.not_empty()?, call.tensor("expandedRowIdx")?);
    let dtype = rows.dtype;
    let scale_dtypes = if dtype == Dtype::BF16 && !call.is_8_1() { &[dtype, Dtype::F32][..] } else { &[dtype] };
    let scales = call.optional("scales", |scales| scales.typed(scale_dtypes))?;
    let [tokens, k] = slot_grid(&index, scales)?;

    let mode = call.int("dropPadMode");
    require!(matches!(mode, 0..=3), "dropPadMode is {mode}, but must be in 0..=3");
    let (token_major, may_drop) = (mode >= 2, mode % 2 == 1);
    let hidden = if may_drop {
        rows.dims::<3>("[a, b, hidden] in dropPadMode 1 and 3, such as [rows, 1, hidden]")?[2]
    } else {
        let [_, hidden] = rows.dims("[tokens * k, hidden] in dropPadMode 0 and 2")?;
        rows.shaped(&[tokens * k, hidden])?.shape[1]
    };
    let x1 = call.optional("x1", |x1| x1.is(dtype, &[tokens, hidden]))?;
    let x2 = call.optional("x2", |x2| x2.is(dtype, &[tokens, hidden]))?;
    require!(x1.is_some() || x2.is_none(), "x2Optional needs x1Optional");
    let bias =
        call.optional("bias", |bias| bias.is(dtype, &[bias.dims::<2>("[experts, hidden]")?[0], hidden])?.not_empty())?;
    let ids = call.optional("expertIdx", |ids| ids.is(Dtype::I32, &[tokens, k]))?;
    require!(ids.is_some() || bias.is_none(), "biasOptional needs expertIdxOptional");
    let out = call.tensor("out")?.is(dtype, &[tokens, hidden])?.contiguous()?;

    let (row_count, experts) = (rows.count() / hidden, bias.map_or(0, |bias| bias.shape[0]));
    let (rows, index, out) = (call.read(rows), call.read(index), call.write(out));
    let [x1, x2, bias, scales, ids] = [x1, x2, bias, scales, ids].map(|input| input.map(|input| call.read(input)));
    Ok(Box::new(move |run| {
        let index = run.read::<i32>(index);
        for (i, &row) in index.iter().enumerate() {
            verify!(
                row != -1 || may_drop,
                "expandedRowIdx[{i}] is -1, for which a card adds stale data in dropPadMode {mode}; use mode {} and a 3-D \
                 expandedX",
                mode + 1
            );
            verify!(
                (-1..row_count as i64).contains(&row.into()),
                "expandedRowIdx[{i}] is {row}, but must be in 0..{row_count}"
            );
        }
        let ids = bias.and(ids).map_or(&[][..], |ids| run.read::<i32>(ids));
        verify_indices("expertIdx", ids, experts)?;
        let scales = &scales.map_or_else(|| vec![1.0; tokens], |scales| run.floats(scales));

        with_float!(dtype, T => {
            let [rows, x1, x2, bias] = [Some(rows), x1, x2, bias].map(|input| input.map(|input| run.read::<T>(input)));
            let term = |weight: f32, matrix, row: usize| Option::map(matrix, |m: &[T]| (weight, row * hidden, m));
            let terms = |token: usize| {
                let routed = (0..k).flat_map(move |choice| {
                    let slot = token * k + choice;
                    let Ok(row) = usize::try_from(index[if token_major { slot } else { choice * tokens + token }]) else {
                        return [None, None];
                    };
                    let expert = ids.get(slot).map_or(0, |&id| id as usize);
                    [term(scales[slot], rows, row), term(scales[slot], bias, expert)]
                });
                let all = [term(1.0, x1, token), term(1.0, x2, token)].into_iter().chain(routed).flatten();
                all.map(|(weight, start, matrix)| (weight, &matrix[start..][..hidden]))
            };
            kernels::weighted_row_sum(run.pool, terms, hidden, run.write::<T>(out));
        });
        Ok(())
    }))
}

pub(in crate::ops) fn token_unpermute(call: &mut Call) -> Result<Kernel> {
    let (rows, index) = (call.tensor("permutedTokens")?.typed(FLOATS)?, call.tensor("sortedIndices")?);
    let [row_count, hidden] = rows.dims("[rows, hidden]")?;
    let probs = call.optional("probs", |probs| probs.typed(FLOATS))?;
    let [tokens, k] = slot_grid(&index, probs)?;
    require!(!call.flag("paddedMode"), "paddedMode must be false");
    call.ignore("restoreShape");
    let out = call.tensor("out")?.is(rows.dtype, &[tokens, hidden])?.contiguous()?;

    let dtype = rows.dtype;
    let (rows, index, probs, out) = (call.read(rows), call.read(index), probs.map(|p| call.read(p)), call.write(out));
    Ok(Box::new(move |run| {
        let index = run.read::<i32>(index);
        let probs = &probs.map_or_else(|| vec![1.0; tokens], |probs| run.floats(probs));
        for (i, (&row, &prob)) in index.iter().zip(probs).enumerate() {
            verify!(
                row >= 0 || prob == 0.0,
                "sortedIndices[{i}] is {row} with probability {prob}, so a card reads before the buffer; make it 0"
            );
        }
        with_float!(dtype, T => {
            let rows = run.read::<T>(rows);
            let terms = |token: usize| {
                let read = (token * k..(token + 1) * k).filter(|&slot| probs[slot] != 0.0 && (index[slot] as usize) < row_count);
                read.map(|slot| (probs[slot], &rows[index[slot] as usize * hidden..][..hidden]))
            };
            kernels::weighted_row_sum(run.pool, terms, hidden, run.write::<T>(out));
        });
        Ok(())
    }))
}
