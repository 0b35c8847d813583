use super::*;

const NAN: f64 = f64::NAN;

/// Int4 `values`, as they are stored, seen through a view.
pub(super) fn int4(values: &[i8], dims: &[i64], strides: &[i64]) -> Buffer {
    let buffer = zeros(U8, &[values.len() / 2]);
    let pack = |(byte, pair): (&mut u8, &[i8])| *byte = pair[0] as u8 & 0xf | (pair[1] as u8) << 4;
    buffer.with_bytes(|bytes| bytes.iter_mut().zip(values.chunks(2)).for_each(pack));
    buffer.view(dims, strides, 0).with(|tensor| tensor.dtype = sys::ACL_INT4)
}

pub(super) fn grouped(x: &Buffer, weight: &Buffer, counts: &[i32], out: &Buffer) -> Case {
    case!(GroupedMatmulV4,
        x: x, weight: weight, groupList: tensor(I64, &[counts.len()], counts), splitItem: 3, groupListType: 1, out: out)
}

#[test]
fn a_transposed_weight_takes_transposed_scales_and_a_short_last_group() {
    let stored = [[1; 40], [-2; 40]].concat();
    let (weight, y) = (int4(&stored, &[40, 2], &[1, 40]), zeros(F16, &[1, 2]));
    let transposed = |values: [f32; 4]| tensor(F16, &[2, 2], &values).view(&[2, 2], &[1, 2], 0);
    let call = case!(WeightQuantBatchMatmulV2,
        x: from_fn(F16, &[1, 40], |_| 1.0), weight: &weight, antiquantScale: transposed([1.0, 2.0, 3.0, 4.0]),
        antiquantGroupSize: 32, y: &y);
    assert_eq!(call.run().hidden_copies(), 0);
    y.assert_holds(&[48, -256]);
    case!(call; antiquantOffset: transposed([0.0, 1.0, 2.0, 0.0]), bias: tensor(F16, &[2], &[1, 2])).run();
    y.assert_holds(&[65, -62]);

    let per_tensor = case!(call; antiquantScale: tensor(F16, &[1], &[0.5]), antiquantGroupSize: 0);
    let words = weight.view(&[5, 2], &[1, 5], 0).with(|tensor| tensor.dtype = sys::ACL_INT32);
    for weight in [&weight, &words] {
        case!(per_tensor; weight: weight).run();
        y.assert_holds(&[20, -40]);
    }

    case!(call; antiquantScale: zeros(F16, &[2, 2])).assert_refused(INVALID, "must be a transposed view");
    case!(call; antiquantOffset: zeros(F16, &[2, 2])).assert_refused(INVALID, "must be a transposed view");
    case!(call; weight: zeros(I8, &[40, 2])).assert_refused(INVALID, "must be contiguous");
    case!(call; antiquantScale: zeros(F32, &[2, 2])).assert_refused(INVALID, "must be F16");
    case!(call; antiquantGroupSize: 20).assert_refused(INVALID, "multiple of 32");
    case!(call; antiquantGroupSize: 36).assert_refused(INVALID, "multiple of 32");
    case!(call; antiquantGroupSize: 0).assert_refused(INVALID, "antiquantGroupSize is 0");
    case!(call; bias: zeros(F32, &[2])).assert_refused(INVALID, "must be F16");
    case!(call; x: zeros(F32, &[1, 40])).assert_refused(INVALID, "x is F32");
    case!(call; x: zeros(F16, &[1, 1, 40])).assert_refused(INVALID, "rank 2");
    case!(call; weight: weight.view(&[39, 2], &[1, 39], 0)).assert_refused(INVALID, "must be even");
    case!(call; weight: weight.view(&[40, 2], &[1, 40], 1)).assert_refused(INVALID, "must be even");
    case!(call; weight: weight.view(&[40, 2], &[1, 42], 0)).assert_refused(INVALID, "or the transpose");
    case!(call; weight: weight.view(&[40, 65536], &[1, 40], 0)).assert_refused(INVALID, "at most 65535");
}

#[test]
fn experts_keep_contiguous_scales_whatever_the_weights_layout() {
    let weight = int4(&[[0; 8], [1, 2, 3, 4, -5, -6, -7, -8]].concat(), &[2, 4, 2], &[8, 1, 4]);
    let (scales, out) = (counting(BF16, &[2, 2, 2]), zeros(BF16, &[2, 2]));
    let call = case!(grouped(&from_fn(BF16, &[2, 4], |_| 1.0), &weight, &[0, 1], &out);
        antiquantScale: &scales, antiquantOffset: from_fn(BF16, &[2, 2, 2], |_| 1.0));
    call.run();
    out.assert_holds(&[74.0, -136.0, NAN, NAN]);

    case!(call; antiquantScale: scales.view(&[2, 2, 2], &[4, 1, 2], 0)).assert_refused(INVALID, "contiguous");
    case!(call; antiquantScale: zeros(BF16, &[2, 3, 2])).assert_refused(INVALID, "do not divide");
    case!(call; antiquantScale: zeros(BF16, &[2, 4, 2])).assert_refused(INVALID, "even groups");
    case!(call; antiquantOffset: Arg::Null).assert_refused(INVALID, "is required");
    case!(call; scale: zeros(BF16, &[2, 2])).assert_refused(INVALID, "must be NULL");
}

#[test]
fn experts_in_words_are_widened_along_the_last_axis_only() {
    let nibbles = int4(&[[1, 2, 3, 4, -5, -6, -7, -8], [1; 8]].concat(), &[1, 2, 1], &[2, 1, 1]);
    let (mut words, out) = (nibbles.with(|tensor| tensor.dtype = sys::ACL_INT32), zeros(F16, &[1, 8]));
    let call = case!(grouped(&tensor(F16, &[1, 2], &[1, 10]), &words, &[1], &out);
        antiquantScale: from_fn(F16, &[1, 8], |_| 1.0), antiquantOffset: zeros(F16, &[1, 8]));
    case!(call; weight: words.view(&[1, 2, 2], &[4, 1, 2], 0)).assert_refused(INVALID, "describe it as ACL_INT4");
    for _ in 0..2 {
        case!(call; weight: &words).run();
        out.assert_holds(&[11, 12, 13, 14, 5, 4, 3, 2]);
        crate::ops::rewrite_carrier(&mut words.tensor);
        assert_eq!((words.tensor.dtype, &*words.tensor.dims), (sys::ACL_INT4, &[1, 2, 8][..]));
    }
}

#[test]
fn an_integer_bias_is_added_before_the_scales_and_a_float_one_after() {
    let (x, out) = (tensor(I8, &[1, 2], &[1, -2]), zeros(F16, &[1, 2]));
    let call = case!(QuantMatmulV4,
        x1: &x, x2: tensor(I8, &[2, 2], &[3, 4, 5, 6]), scale: tensor(F32, &[2], &[1, 2]),
        pertokenScale: tensor(F32, &[1], &[0.5]), out: &out);
    case!(call; bias: tensor(I32, &[2], &[1, 2])).run();
    out.assert_holds(&[-3, -6]);
    case!(call; bias: tensor(F16, &[2], &[1, 2]), transposeX2: true).run();
    out.assert_holds(&[-1.5, -5.0]);
    let bits = tensor(I64, &[1], &[3f32.to_bits()]).with(|tensor| tensor.dtype = sys::ACL_UINT64);
    case!(call; pertokenScale: Arg::Null, scale: bits, x1: x.view(&[2, 1], &[1, 1], 0), transposeX1: true).run();
    out.assert_holds(&[-21, -24]);

    case!(call; pertokenScale: Arg::Null).assert_refused(INVALID, "must be I64");
    case!(call; scale: zeros(BF16, &[2])).assert_refused(INVALID, "must be F32");
    case!(call; offset: zeros(F32, &[2])).assert_refused(INVALID, "no zero point");
}

#[test]
fn integer_experts_take_scales_that_suit_the_output() {
    let (x, weight, out) = (tensor(I8, &[3, 1], &[1, 2, 3]), counting(I8, &[2, 1, 2]), zeros(F16, &[3, 2]));
    let call = case!(grouped(&x, &weight, &[1, 1], &out);
        scale: counting(F32, &[2, 2]), perTokenScale: tensor(F32, &[3], &[1.0, 0.5, NAN]), bias: counting(I32, &[2, 2]));
    call.run();
    out.assert_holds(&[0.0, 2.0, 6.0, 13.5, NAN, NAN]);

    case!(call; out: zeros(BF16, &[3, 2])).assert_refused(INVALID, "must be BF16");
    case!(call; scale: Arg::Null).assert_refused(INVALID, "is required");
    case!(call; antiquantScale: zeros(F16, &[2, 2])).assert_refused(INVALID, "must be NULL");
    case!(call; out: zeros(I32, &[3, 2])).assert_refused(INVALID, "must be NULL");
    grouped(&x, &weight, &[1, 1], &zeros(I32, &[3, 2])).on_8_1().assert_refused(INVALID, "8.1");
}

#[test]
fn quantising_multiplies_first() {
    let (x, y, scales) = (tensor(F16, &[2, 2], &[127, 10, 0, 0]), zeros(I8, &[2, 2]), zeros(F32, &[2]));
    let dynamic = case!(DynamicQuant, x: &x, smoothScales: tensor(F16, &[2], &[2.0, 0.5]), yOut: &y, scaleOut: &scales);
    dynamic.run();
    y.assert_holds(&[127, 2, 0, 0]);
    scales.assert_holds(&[2, 0]);
    case!(dynamic; x: zeros(F32, &[2, 2])).assert_refused(INVALID, "x is F32");
    case!(dynamic; x: zeros(F16, &[2])).assert_refused(TILING, "2 to 8 axes");
    case!(dynamic; scaleOut: zeros(F32, &[2, 1])).assert_refused(TILING, "scaleOut");

    let fixed = case!(AscendQuantV3,
        x: &x, scale: tensor(F16, &[1], &[2]), offset: tensor(F16, &[1], &[-3]), roundMode: "round", dstType: 2,
        axis: -1, y: &y);
    fixed.run();
    y.assert_holds(&[127, 17, -3, -3]);
    case!(fixed; scale: zeros(F32, &[1])).assert_refused(INVALID, "must be F16");
    case!(fixed; sqrtMode: true).assert_refused(NOT_IMPLEMENTED, "sqrtMode");
}

#[test]
fn routing_smooths_each_experts_rows() {
    let (rows, scales) = (zeros(I8, &[3, 2]), zeros(F32, &[3]));
    case!(MoeInitRoutingV3,
        x: tensor(BF16, &[3, 2], &[1, 127, 5, 5, 127, 3]), expertIdx: tensor(I32, &[3, 1], &[2, 0, 1]),
        scale: tensor(F32, &[2, 2], &[1, 2, 8, 2]), activeNum: 3, expertNum: 3, expertTokensNumType: 1,
        expertTokensNumFlag: true, quantMode: 1, activeExpertRange: [1, 3], expandedXOut: &rows,
        expandedRowIdxOut: zeros(I32, &[3]), expertTokensCountOrCumsumOut: zeros(I64, &[2]), expandedScaleOut: &scales)
    .run();
    assert_eq!(rows.values()[..4], [127.0, 6.0, 4.0, 127.0]);
    scales.assert_holds(&[1.0, 2.0, NAN]);
}

#[test]
fn the_gate_is_the_second_half_unless_the_left_is_activated() {
    // At 32 the sigmoid is 1, and at -32 as good as 0.
    let x = from_fn(I32, &[2, 64], |at| [[32.0, 32.0], [127.0, -32.0]][at % 64 / 32][at % 2]);
    let (y, scales) = (zeros(I8, &[2, 32]), zeros(F32, &[2]));
    let call = case!(DequantSwigluQuant,
        x: x, weightScale: from_fn(F32, &[2, 64], |at| (at / 64) as f64), groupIndex: tensor(I64, &[2], &[0, 1]),
        quantMode: "dynamic", yOut: &y, scaleOut: &scales);
    for (left, expected) in [(true, [127.0, -32.0]), (false, [127.0, 0.0])] {
        case!(call; activateLeft: left).run();
        assert_eq!(y.values()[..2], expected);
        scales.assert_holds(&[32.0, NAN]);
    }
    case!(call; x: zeros(I32, &[2, 32])).assert_refused(TILING, "multiple of 64");
    case!(call; groupIndex: tensor(I64, &[2], &[1, 2])).assert_faults("3 rows");
}
