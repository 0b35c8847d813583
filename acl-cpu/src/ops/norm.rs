//! RMS and layer normalisation.

use super::prelude::*;
use crate::kernels::dtype::Lane;

/// Requires that `gamma` covers trailing axes of `x`. Gives the shape of `x` with those axes set to 1.
fn rstd_shape(x: &Operand, gamma: &Operand) -> Result<Shape> {
    gamma.not_empty()?;
    require!(
        gamma.rank() > 0 && x.shape.ends_with(&gamma.shape),
        "gamma has shape {:?}, but must have that of the last axes of {}, {:?}",
        gamma.shape,
        x.name,
        x.shape
    );
    let mut shape = x.shape;
    shape[x.rank() - gamma.rank()..].fill(1);
    Ok(shape)
}

pub(super) fn rms_norm(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("x")?.typed(FLOATS)?;
    let gamma = call.tensor("gamma")?.typed(&[x.dtype, Dtype::F32])?;
    let epsilon = call.float("epsilon") as f32;
    require!(epsilon >= 0.0, "epsilon is {epsilon}, but may not be negative");
    let y = call.tensor("yOut")?.like(&x)?.contiguous()?;
    let rstd = call.tensor("rstdOut")?.typed(&[Dtype::F32])?.contiguous()?;
    let documented = rstd_shape(&x, &gamma)?;
    // This is all that tiling checks, so a buffer that is too small shows only when the kernel runs.
    require!(
        rstd.rank() <= x.rank() && rstd.shape.iter().zip(x.shape.iter()).all(|(own, of_x)| *own == 1 || own == of_x),
        "rstdOut has shape {:?}, but must have {documented:?}",
        rstd.shape
    );

    let (dtype, wide_gamma, rows) = (x.dtype, gamma.dtype != x.dtype, documented.count());
    let (x, gamma, y, rstd) = (call.read(x), call.read(gamma), call.write(y), call.write(rstd));
    Ok(Box::new(move |run| {
        let rstd = run.write::<f32>(rstd);
        verify!(rstd.len() >= rows, "rstdOut holds {} values, and a card would write {rows}", rstd.len());
        let (rstd, spare) = rstd.split_at_mut(rows);
        run.leave_unspecified(Dtype::F32, spare);
        with_float!(dtype, T => match wide_gamma {
            true => kernels::rms_norm::<T, f32>(run.pool, run.read(x), run.read(gamma), epsilon, run.write(y), rstd),
            false => kernels::rms_norm::<T, T>(run.pool, run.read(x), run.read(gamma), epsilon, run.write(y), rstd),
        });
        Ok(())
    }))
}

pub(super) fn add_rms_norm(call: &mut Call) -> Result<Kernel> {
    let x1 = call.tensor("x1")?.typed(FLOATS)?;
    let x2 = call.tensor("x2")?.like(&x1)?;
    let gamma = call.tensor("gamma")?.typed(&[x1.dtype])?;
    let epsilon = call.float("epsilon") as f32;
    require!(epsilon >= 0.0, "epsilon is {epsilon}, but may not be negative");
    let y = call.tensor("yOut")?.like(&x1)?.contiguous()?;
    let rstd_shape = rstd_shape(&x1, &gamma)?;
    let rstd = call.optional("rstdOut", |rstd| rstd.is(Dtype::F32, &rstd_shape)?.contiguous())?;
    if rstd.is_none() && call.is_8_1() {
        refuse!(Null, "rstdOut is NULL, which CANN allows from 9.0.0");
    }
    let sum = call.tensor("xOut")?.like(&x1)?.contiguous()?;

    let (dtype, rows) = (x1.dtype, rstd_shape.count());
    let (x, gamma) = ([call.read(x1), call.read(x2)], call.read(gamma));
    let (y, rstd, sum) = (call.write(y), rstd.map(|rstd| call.write(rstd)), call.write(sum));
    Ok(Box::new(move |run| {
        let mut unwanted = vec![0.0; if rstd.is_none() { rows } else { 0 }];
        let rstd = rstd.map_or(&mut unwanted[..], |rstd| run.write(rstd));
        with_float!(dtype, T => {
            let x = x.map(|x| run.read::<T>(x));
            kernels::add_rms_norm(run.pool, x, run.read(gamma), epsilon, run.write(y), rstd, run.write(sum));
        });
        Ok(())
    }))
}

pub(super) fn layer_norm(call: &mut Call) -> Result<Kernel> {
    let x = call.tensor("input")?.typed(FLOATS)?;
    let Some(normalised) = call.ints("normalizedShape") else { refuse!(Null, "normalizedShape is NULL") };
    let leading = x.rank().checked_sub(normalised.len()).filter(|&leading| {
        !normalised.is_empty() && x.shape[leading..].iter().map(|&size| size as i64).eq(normalised.iter().copied())
    });
    let Some(leading) = leading else {
        refuse!(Rule, "normalizedShape is {normalised:?}, but must be the last axes of input, {:?}", x.shape)
    };
    let affine = |operand: Operand| operand.typed(&[x.dtype, Dtype::F32])?.shaped(&x.shape[leading..]);
    let (weight, bias) = (call.optional("weight", affine)?, call.optional("bias", affine)?);
    if let (Some(weight), Some(bias)) = (&weight, bias) {
        bias.like(weight)?;
    }
    let epsilon = call.float("eps") as f32;
    let out = call.tensor("out")?.typed(FLOATS)?.shaped(&x.shape)?;
    let mut per_row = x.shape;
    per_row[leading..].fill(1);
    let statistic = |operand: Operand| operand.typed(FLOATS)?.shaped(&per_row);
    let statistics = [call.optional("meanOut", statistic)?, call.optional("rstdOut", statistic)?];

    let (dtype, width) = (x.dtype, x.shape[leading..].iter().product::<usize>());
    if width == 0 {
        refuse!(NotImplemented, "an empty axis in normalizedShape");
    }
    let (x, out) = (call.read(x), call.write_as(out, dtype));
    let [weight, bias] = [weight, bias].map(|operand| operand.map(|operand| call.read(operand)));
    let statistics = statistics.map(|operand| operand.map(|operand| call.write_as(operand, Dtype::F32)));
    Ok(Box::new(move |run| {
        let [weight, bias] = [(weight, 1.0), (bias, 0.0)]
            .map(|(input, absent)| input.map_or_else(|| vec![absent; width], |input| run.floats(input)));
        let mut statistics = statistics.map(|output| output.map(|output| run.write::<f32>(output)));
        let (row_bytes, mut row) = (width * dtype.size(), vec![0.0f32; width]);
        let rows = run.read::<u8>(x).chunks(row_bytes).zip(run.write::<u8>(out).chunks_mut(row_bytes));
        for (index, (x, out)) in rows.enumerate() {
            f32::load(dtype, x, &mut row);
            let mean = row.iter().map(|&x| f64::from(x)).sum::<f64>() / width as f64;
            let variance = row.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum::<f64>() / width as f64;
            let (mean, rstd) = (mean as f32, (variance as f32 + epsilon).sqrt().recip());
            for ((x, weight), bias) in row.iter_mut().zip(&weight).zip(&bias) {
                *x = (*x - mean) * rstd * weight + bias;
            }
            f32::store(dtype, &row, out);
            for (output, value) in statistics.iter_mut().zip([mean, rstd]) {
                if let Some(output) = output {
                    output[index] = value;
                }
            }
        }
        Ok(())
    }))
}
