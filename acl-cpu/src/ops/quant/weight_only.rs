//! Float activations times `(weight + offset) * scale`.

use super::weight::Weight;
use super::{HALVES, forbid, stretched};
use crate::kernels::{Bits, QuantisedWeights, WeightLayout};
use crate::ops::matmul::{GroupList, MAX_ROW, float_bias};
use crate::ops::prelude::*;

/// The dense operator's group sizes are multiples of this.
const GROUP_ALIGNMENT: i64 = 32;

/// Scales and offsets as they are stored.
struct Scales {
    scales: Operand,
    offsets: Option<Operand>,
    layout: WeightLayout,
    /// How many weights along `k` share one.
    span: usize,
}

pub(in crate::ops) fn weight_quant_batch_matmul(call: &mut Call) -> Result<Kernel> {
    let (mut x, weight) = (call.tensor("x")?.typed(HALVES)?, Weight::single(call, "weight")?);
    let (Weight { k, n, layout, .. }, [m, _]) = (weight, x.dims("[m, k]")?);
    x.shaped(&[m, k])?;
    x.needs_packing &= x.untransposed().is_none();
    require!(k.max(n) <= MAX_ROW, "weight is [{k}, {n}], but k and n may be at most {MAX_ROW}; split it");

    let scales = call.tensor("antiquantScale")?.typed(&[x.dtype])?;
    let offsets = call.optional("antiquantOffset", |offsets| offsets.like(&scales))?;
    let span = match call.int("antiquantGroupSize") {
        0 => {
            require!(
                matches!(*scales.shape, [len] | [1, len] if len == 1 || len == n),
                "antiquantScale has shape {:?}, but must have [1], [{n}] or [1, {n}] while antiquantGroupSize is 0",
                scales.shape
            );
            k
        }
        size => {
            require!(
                (GROUP_ALIGNMENT..k as i64).contains(&size) && size % GROUP_ALIGNMENT == 0,
                "antiquantGroupSize is {size}, but must be a multiple of {GROUP_ALIGNMENT} below k ({k}), or 0 for one \
                 scale per channel"
            );
            scales.shaped(&[k.div_ceil(size as usize), n])?;
            size as usize
        }
    };
    // A card takes the scales to be laid out like the weight, whatever their strides.
    let as_stored = |view: Operand| match (layout, view.rank()) {
        (WeightLayout::Nk, 2) => view.untransposed().map_or_else(
            || refuse!(Rule, "{} must be a transposed view, as weight is; a card would misread it", view.name),
            Ok,
        ),
        _ => view.contiguous(),
    };
    let scales = Scales { scales: as_stored(scales)?, offsets: offsets.map(as_stored).transpose()?, layout, span };
    if call.is_given("quantScale") || call.is_given("quantOffset") {
        refuse!(NotImplemented, "INT8 output");
    }
    let bias = float_bias(call, x.dtype, &[n])?;
    let out = call.tensor("y")?.is(x.dtype, &[m, n])?;
    Ok(product(call, [x, out], weight, scales, bias, GroupList::whole(m)))
}

pub(super) fn grouped(call: &mut Call, x: Operand, out: Operand) -> Result<Kernel> {
    let weight @ Weight { groups, k, n, layout, bits, .. } = Weight::stacked(call)?;
    let list = GroupList::of(call, x, [groups, k, n], layout)?;
    out.is(x.dtype, &[x.shape[0], n])?;
    forbid(call, &["scale", "offset", "perTokenScale"], "a float x")?;
    for name in ["antiquantScale", "antiquantOffset"] {
        require!(call.is_given(name), "{name}Optional is required with a quantised weight; offsets may be zeros");
    }
    let scales = call.tensor("antiquantScale")?.typed(&[x.dtype])?;
    let span = match (bits, &*scales.shape) {
        (Bits::Four, &[_, spans, _]) => {
            scales.shaped(&[groups, spans, n])?;
            require!(spans > 0 && k % spans == 0, "antiquantScale has {spans} groups, which do not divide k ({k})");
            let span = k / spans;
            require!(layout == WeightLayout::Kn || span % 2 == 0, "a transposed weight needs even groups, not {span}");
            span
        }
        (Bits::Eight, [_, _, _]) => refuse!(Rule, "scales per group are for int4 weights; int8 takes [{groups}, {n}]"),
        _ => scales.shaped(&[groups, n]).map(|_| k)?,
    };
    let offsets = Some(call.tensor("antiquantOffset")?.like(&scales)?.contiguous()?);
    let scales = Scales { scales: scales.contiguous()?, offsets, layout: WeightLayout::Kn, span };
    let bias = float_bias(call, x.dtype, &[groups, n])?;
    // A card's general kernel expands the weights there, and has room for every expert's whether it has rows or not.
    call.card_workspace.expanded_weights = (groups * k * n).saturating_mul(x.dtype.size());
    Ok(product(call, [x, out], weight, scales, bias, list))
}

fn product(
    call: &mut Call,
    [x, out]: [Operand; 2],
    Weight { stored, bits, layout, groups, k, n }: Weight,
    Scales { scales, offsets, layout: scale_layout, span }: Scales,
    bias: Option<Input>,
    list: GroupList,
) -> Kernel {
    let dtype = x.dtype;
    let (x, data, scales, out) = (call.read(x), call.read(stored), call.read(scales), call.write(out));
    let offsets = offsets.map(|offsets| call.read(offsets));
    Box::new(move |run| {
        let rows = list.rows(run)?;
        let (used, bias) = (rows.iter().sum::<usize>(), bias.map(|bias| run.floats(bias)));
        with_float!(dtype, T => {
            let per_channel = |input| stretched(run.read::<T>(input), groups * n);
            let (scales, offsets) = (&*per_channel(scales), offsets.map(per_channel));
            let (data, offsets, bias) = (run.read(data), offsets.as_deref(), bias.as_deref());
            let weights = QuantisedWeights { data, bits, layout, n, k, span, scales, offsets, scale_layout, bias };
            let (out, spare) = run.write::<T>(out).split_at_mut(used * n);
            kernels::quantised_matmul(run.pool, &run.read(x)[..used * k], weights, &rows, out);
            run.leave_unspecified(dtype, spare);
        });
        Ok(())
    })
}
