//! Int8 activations times int8 weights: `(x @ weight + bias) * scale * perTokenScale`.

use bytemuck::Pod;

use super::activations::quantise_used_rows;
use super::forbid;
use super::weight::Weight;
use crate::kernels::{Bits, Element, IntegerWeights, Outputs, WeightLayout, quantise};
use crate::ops::matmul::{GroupList, MAX_ROW};
use crate::ops::prelude::*;
use Dtype::{BF16, F16, F32, I8, I32, I64};

/// V4 and WeightNz.
pub(in crate::ops) fn quant_matmul(call: &mut Call) -> Result<Kernel> {
    let (x, w) = (call.tensor("x1")?.typed(&[I8])?, call.weight("x2")?.typed(&[I8])?);
    let [scale_name, offset_name, token_scale_name] =
        if call.takes_nz { ["x2Scale", "x2Offset", "x1Scale"] } else { ["scale", "offset", "pertokenScale"] };
    if call.takes_nz {
        for name in ["yScale", "x1Offset", "yOffset", "groupSize"] {
            require!(!call.is_given(name), "{name} is reserved, and must be NULL or 0");
        }
        if call.flag("transposeX2") {
            refuse!(NotImplemented, "transposeX2 with a weight in FRACTAL_NZ");
        }
    }
    if x.rank() > 2 || w.rank() > 2 {
        refuse!(NotImplemented, "a batch of products");
    }
    let mut matrix = |view: Operand, flag| {
        view.not_empty()?.dims::<2>("a matrix")?;
        Ok(if call.flag(flag) { view.with_last(0) } else { view })
    };
    let (mut x, w) = (matrix(x, "transposeX1")?, matrix(w, "transposeX2")?);
    let (m, k, n) = (x.shape[0], x.shape[1], w.shape[1]);
    require!(w.shape[0] == k, "x1, as {:?}, cannot be multiplied by x2, as {:?}; check transposeX2", x.shape, w.shape);
    x.needs_packing &= x.untransposed().is_none();
    let (stored, layout) = w.untransposed().map_or((w, WeightLayout::Kn), |stored| (stored, WeightLayout::Nk));
    let innermost = stored.shape[1].max(if x.is_contiguous() { k } else { m });
    require!(innermost <= MAX_ROW, "the innermost stored axes of x1 and x2 may be at most {MAX_ROW} long");

    let out = call.tensor("out")?.shaped(&[m, n])?;
    if matches!(out.dtype, I8 | I32) {
        refuse!(NotImplemented, "{} output", out.dtype);
    }
    require!(!call.is_given(offset_name), "{offset_name} is for INT8 output only, and is no zero point of the weight");
    let token_scales = call.optional(token_scale_name, |scales| scales.is(F32, &[m]))?;
    let (scale_types, bias_types): (&[Dtype], &[Dtype]) = match (out.typed(&[F16, BF16])?.dtype, token_scales) {
        (BF16, _) => (&[F32, BF16], &[I32, BF16, F32]),
        (_, Some(_)) => (&[F32], &[I32, F16, F32]),
        (_, None) => (&[I64], &[I32]),
    };
    let (name, described) = call.descriptor(scale_name)?;
    let dtype = if described.dtype == acl_sys::ACL_UINT64 { acl_sys::ACL_INT64 } else { described.dtype };
    let scales = Operand::new(name, &crate::ops::Tensor { dtype, ..described.clone() })?.typed(scale_types)?;
    require!(
        *scales.shape == [1] || *scales.shape == [n],
        "{name} has shape {:?}, but must have [1] or [{n}]",
        scales.shape
    );
    let bias = call.optional("bias", |bias| bias.typed(bias_types)?.shaped(&[n]))?;
    let weight = Weight { stored, bits: Bits::Eight, layout, groups: 1, k, n };
    Ok(product(call, [x, out], weight, [Some(scales), token_scales, bias], GroupList::whole(m)))
}

pub(super) fn grouped(call: &mut Call, x: Operand, out: Operand) -> Result<Kernel> {
    let weight @ Weight { groups, k, n, layout, bits, .. } = Weight::stacked(call)?;
    if bits == Bits::Four || out.dtype == I8 {
        refuse!(NotImplemented, "an INT8 x with an int4 weight or INT8 output");
    }
    let list = GroupList::of(call, x, [groups, k, n], layout)?;
    let m = x.shape[0];
    forbid(call, &["offset", "antiquantScale", "antiquantOffset"], "an INT8 x")?;
    let scales = match out.typed(&[F16, BF16, I32])?.shaped(&[m, n])?.dtype {
        I32 if call.is_8_1() => refuse!(Invalid, "out is I32, which CANN 8.1 does not offer"),
        I32 => forbid(call, &["scale", "perTokenScale"], "INT32 output").map(|()| None)?,
        dtype => {
            require!(call.is_given("scale"), "scaleOptional is required with an INT8 x and {dtype} output");
            Some(call.tensor("scale")?.is(if dtype == BF16 { BF16 } else { F32 }, &[groups, n])?.contiguous()?)
        }
    };
    let token_scales = call.optional("perTokenScale", |scales| scales.is(F32, &[m]))?;
    let bias = call.optional("bias", |bias| bias.is(I32, &[groups, n]))?;
    Ok(product(call, [x, out], weight, [scales, token_scales, bias], list))
}

/// The first expert product, SwiGlu and DynamicQuant, with no rounding in between.
pub(in crate::ops) fn grouped_matmul_swiglu_quant(call: &mut Call) -> Result<Kernel> {
    const MAX_OUTPUTS: usize = 10240;
    let x = call.tensor("x")?.typed(&[I8])?;
    let Weight { stored, layout, groups, k, n, .. } = Weight::stacked(call)?;
    let ([m, _], width) = (x.dims("[rows, k]")?, n / 2);
    x.shaped(&[m, k])?;
    require!(k <= MAX_ROW && n <= MAX_OUTPUTS, "k is {k} and n is {n}, but the most are {MAX_ROW} and {MAX_OUTPUTS}");
    let scales = call.tensor("weightScale")?.typed(FLOATS)?.shaped(&[groups, n])?;
    let (token_scales, list) = (call.tensor("xScale")?.is(F32, &[m])?, call.tensor("groupList")?.typed(&[I64])?);
    require!(list.dims::<1>("[groups]")?[0] <= groups, "groupList has shape {:?}, for {groups} groups", list.shape);
    let (y, y_scales) = (call.tensor("output")?.is(I8, &[m, width])?, call.tensor("outputScale")?.is(F32, &[m])?);
    call.ignore("outputOffset");
    // A card keeps the sums there.
    call.card_workspace.always += (m * n * size_of::<i32>()).min(64 << 20);

    let (scale_type, list) = (scales.dtype, GroupList::ends(call.read(list), m));
    let [x, data, scales, token_scales] = [x, stored, scales, token_scales].map(|view| call.read(view));
    let (y, y_scales) = (call.write(y), call.write(y_scales));
    Ok(Box::new(move |run| {
        let rows = list.rows(run)?;
        let (scales, token_scales) = ((scale_type, run.read(scales)), Some(run.read(token_scales)));
        let scaling = Scaling { n, integer_bias: None, scales, token_scales, float_bias: None };
        let ((data, layout), used) = (run.matrices::<i8>(data, layout, &rows), rows.iter().sum::<usize>());
        let (weights, mut gate_up) = (IntegerWeights { data: &data, layout, n, k }, vec![0.0f32; used * n]);
        kernels::integer_matmul(run.pool, run.read(x), weights, &rows, &mut gate_up, &|outputs| scaling.scale(outputs));

        let fill = |row: usize, values: &mut [f32]| {
            let (gates, ups) = gate_up[row * n..][..n].split_at(width);
            for (value, (&gate, &up)) in values.iter_mut().zip(gates.iter().zip(ups)) {
                *value = quantise::swiglu(gate, up);
            }
        };
        quantise_used_rows(run, [used, width], &fill, [y, y_scales]);
        Ok(())
    }))
}

fn product(
    call: &mut Call,
    [x, out]: [Operand; 2],
    Weight { stored, layout, k, n, .. }: Weight,
    [scales, token_scales, bias]: [Option<Operand>; 3],
    list: GroupList,
) -> Kernel {
    let dtype = out.dtype;
    let (x, data, out) = (call.read(x), call.read(stored), call.write(out));
    let [scales, token_scales, bias] =
        [scales, token_scales, bias].map(|view| view.map(|view| (view.dtype, call.read(view))));
    Box::new(move |run| {
        let rows = list.rows(run)?;
        let scaling = Scaling {
            n,
            integer_bias: bias.filter(|(dtype, _)| *dtype == I32).map(|(_, bias)| run.read(bias)),
            scales: scales.map_or((F32, &[]), |(dtype, scales)| (dtype, run.read(scales))),
            token_scales: token_scales.map(|(_, scales)| run.read(scales)),
            float_bias: bias.filter(|(dtype, _)| *dtype != I32).map(|(_, bias)| run.floats(bias)),
        };
        let (data, layout) = run.matrices::<i8>(data, layout, &rows);
        let (x, weights) = (run.read(x), IntegerWeights { data: &data, layout, n, k });
        let (out, spare) = run.write::<u8>(out).split_at_mut(rows.iter().sum::<usize>() * n * dtype.size());
        run.leave_unspecified(dtype, spare);
        if dtype == I32 {
            kernels::integer_matmul(run.pool, x, weights, &rows, bytemuck::cast_slice_mut(out), &|outputs| {
                scaling.finish(outputs, |sum, _, _| sum);
            });
        } else {
            with_float!(dtype, T => kernels::integer_matmul::<T>(
                run.pool, x, weights, &rows, bytemuck::cast_slice_mut(out), &|outputs| scaling.scale(outputs),
            ));
        }
        Ok(())
    })
}

/// What turns sums into outputs, in the order in which it is applied.
struct Scaling<'a> {
    n: usize,
    integer_bias: Option<&'a [i32]>,
    /// Left as they are stored, since a step meets few of the experts. A single one serves every channel.
    scales: (Dtype, &'a [u8]),
    token_scales: Option<&'a [f32]>,
    float_bias: Option<Vec<f32>>,
}

impl Scaling<'_> {
    /// Writes `output(biased sum, row, channel)`, where channels are counted over all groups.
    fn finish<T>(&self, outputs: Outputs<T>, output: impl Fn(i32, usize, usize) -> T) {
        let Outputs { group, row, columns, sums, out } = outputs;
        for ((out, sum), channel) in out.iter_mut().zip(sums).zip(group * self.n + columns.start..) {
            *out = output(sum.wrapping_add(self.integer_bias.map_or(0, |bias| bias[channel])), row, channel);
        }
    }

    fn scale<T: Element>(&self, outputs: Outputs<T>) {
        match self.scales.0 {
            BF16 => self.scale_by(outputs, half::bf16::to_f32),
            F16 => self.scale_by(outputs, half::f16::to_f32),
            F32 => self.scale_by(outputs, |scale: f32| scale),
            _ => self.scale_by(outputs, |low_word: u64| f32::from_bits(low_word as u32)),
        }
    }

    fn scale_by<T: Element, S: Pod>(&self, outputs: Outputs<T>, decode: impl Fn(S) -> f32) {
        let scales: &[S] = bytemuck::cast_slice(self.scales.1);
        self.finish(outputs, |sum, row, channel| {
            let scaled = sum as f32 * decode(scales[channel.min(scales.len() - 1)]);
            let scaled = self.token_scales.map_or(scaled, |scales| scaled * scales[row]);
            T::from_f32(self.float_bias.as_ref().map_or(scaled, |bias| scaled + bias[channel]))
        });
    }
}
