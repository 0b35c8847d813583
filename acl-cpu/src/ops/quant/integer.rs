//! Int8 activations times int8 weights: `(x @ weight + bias) * scale * perTokenScale`.

use bytemuck::Pod;

use super::forbid;
use super::weight::Weight;
use crate::kernels::{Bits, Element, IntegerWeights, Outputs, WeightLayout};
use crate::ops::matmul::{GroupList, MAX_ROW};
use crate::ops::prelude::*;
use Dtype::{BF16, F16, F32, I8, I32, I64};

pub(in crate::ops) fn quant_matmul(call: &mut Call) -> Result<Kernel> {
    let (x, w) = (call.tensor("x1")?.typed(&[I8])?, call.tensor("x2")?.typed(&[I8])?);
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
    require!(!call.is_given("offset"), "offset is for INT8 output only, and is no zero point of the weight");
    let token_scales = call.optional("pertokenScale", |scales| scales.is(F32, &[m]))?;
    let (scale_types, bias_types): (&[Dtype], &[Dtype]) = match (out.typed(&[F16, BF16])?.dtype, token_scales) {
        (BF16, _) => (&[F32, BF16], &[I32, BF16, F32]),
        (_, Some(_)) => (&[F32], &[I32, F16, F32]),
        (_, None) => (&[I64], &[I32]),
    };
    let (name, described) = call.descriptor("scale")?;
    let dtype = if described.dtype == acl_sys::ACL_UINT64 { acl_sys::ACL_INT64 } else { described.dtype };
    let scales = Operand::new(name, &crate::ops::Tensor { dtype, ..described.clone() })?.typed(scale_types)?;
    require!(
        *scales.shape == [1] || *scales.shape == [n],
        "scale has shape {:?}, but must have [1] or [{n}]",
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
        let (x, weights) = (run.read(x), IntegerWeights { data: run.read(data), layout, n, k });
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
