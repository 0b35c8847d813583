//! AddRmsNorm with its result in int8.

use super::HALVES;
use super::activations::rows_of;
use crate::kernels::quantise::{self, Norm, Scale};
use crate::ops::prelude::*;
use Dtype::{BF16, F16, F32, I8, I32};

/// `[x1, x2, gamma, y1Out, xOut]` and epsilon, which all these operators have.
fn operands(call: &mut Call) -> Result<([Operand; 5], f32)> {
    let x1 = call.tensor("x1")?.typed(HALVES)?;
    let x2 = call.tensor("x2")?.like(&x1)?;
    let gamma = call.tensor("gamma")?.is(x1.dtype, &[rows_of(x1)?.0])?;
    let epsilon = call.float("epsilon") as f32;
    require!(epsilon >= 0.0, "epsilon is {epsilon}, but may not be negative");
    Ok(([x1, x2, gamma, call.tensor("y1Out")?.is(I8, &x1.shape)?, call.tensor("xOut")?.like(&x1)?], epsilon))
}

/// The first version, and V2, which adds a bias.
pub(in crate::ops) fn add_rms_norm_quant(call: &mut Call) -> Result<Kernel> {
    let ([x1, x2, gamma, y, sum], epsilon) = operands(call)?;
    let dtype = x1.dtype;
    let scale_types: &[Dtype] = if dtype == BF16 && call.is_8_1() { &[BF16] } else { &[F32, dtype] };
    let scales = call.tensor("scales1")?.typed(&[F32, BF16])?.typed(scale_types)?.shaped(&gamma.shape)?;
    let zero_type = if scales.dtype == BF16 { BF16 } else { I32 };
    let zero_points = call.optional("zeroPoints1", |zero_points| zero_points.is(zero_type, &gamma.shape))?;
    let beta = if call.declares("beta") { call.optional("beta", |beta| beta.like(&gamma))? } else { None };
    require!(call.int("axis") == -1, "axis must be -1");
    if !call.flag("divMode") {
        require!(!call.is_8_1(), "divMode must be true in CANN 8.1");
        refuse!(NotImplemented, "a divMode of false");
    }
    call.tensor("y2Out")?.like(&y)?;
    call.clobber("y2Out")?;

    let width = gamma.count();
    let [x1, x2, gamma, scales] = [x1, x2, gamma, scales].map(|view| call.read(view));
    let [zero_points, beta] = [zero_points, beta].map(|view| view.map(|view| call.read(view)));
    let (y, sum) = (call.write(y), call.write(sum));
    Ok(Box::new(move |run| {
        let (scales, zero_points) = (run.floats(scales), zero_points.map_or(vec![0.0; width], |at| run.floats(at)));
        let scale = Scale::Fixed { scales: &scales, zero_points: &zero_points };
        with_float!(dtype, T => {
            let norm = Norm::<T> {
                x: [run.read(x1), run.read(x2)],
                gamma: run.read(gamma),
                beta: beta.map(|beta| run.read(beta)),
                epsilon,
                rounds_sum: dtype == F16 || beta.is_some(),
                rounds_products: dtype == F16,
            };
            quantise::add_rms_norm(run.pool, norm, scale, run.write(sum), run.write(y));
        });
        Ok(())
    }))
}

pub(in crate::ops) fn add_rms_norm_dynamic_quant(call: &mut Call) -> Result<Kernel> {
    let ([x1, x2, gamma, y, sum], epsilon) = operands(call)?;
    let (dtype, scales) = (x1.dtype, call.tensor("scale1Out")?.is(F32, &rows_of(x1)?.1)?.contiguous()?);
    // Without a second smoothing, a card copies a stand-in of one element there.
    call.tensor("y2Out")?.is(I8, &[1])?;
    call.tensor("scale2Out")?.like(&scales)?;
    call.clobber("y2Out")?;
    call.clobber("scale2Out")?;

    let [x1, x2, gamma] = [x1, x2, gamma].map(|view| call.read(view));
    let [y, sum, scales] = [y, sum, scales].map(|view| call.write(view));
    Ok(Box::new(move |run| {
        with_float!(dtype, T => {
            let (x, gamma) = ([run.read(x1), run.read(x2)], run.read(gamma));
            let norm = Norm::<T> { x, gamma, beta: None, epsilon, rounds_sum: false, rounds_products: false };
            quantise::add_rms_norm(run.pool, norm, Scale::PerRow(run.write(scales)), run.write(sum), run.write(y));
        });
        Ok(())
    }))
}
