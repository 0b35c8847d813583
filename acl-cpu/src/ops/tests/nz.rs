//! Weights in FRACTAL_NZ, and the fused W8A8 operators.

use super::*;

/// `[.., k, n]` whose entry `(a, b)` of matrix `g` is `value(g, a, b)`, placed by the formula in Huawei's guide.
fn tiled(dtype: Dtype, shape: &[usize], value: impl Fn(usize, usize, usize) -> f64) -> Buffer {
    let (&[ref groups @ .., k, n], c) = (shape, 32 / dtype.size()) else { panic!("a weight has two axes or more") };
    let mut values = vec![0.0; shape.iter().product()];
    for at in 0..values.len() {
        let (group, a, b) = (at / (k * n), at / n % k, at % n);
        values[group * k * n + (b / c * k + a) * c + b % c] = value(group, a, b);
    }
    tensor(dtype, shape, &values).with(|tensor| {
        tensor.format = sys::ACL_FORMAT_FRACTAL_NZ;
        tensor.storage_dims = groups.iter().chain(&[n / c, k / 16, 16, c]).map(|&size| size as i64).collect();
    })
}

/// `[rows, k]`, whose row `r` picks the weights' row `3 + r`.
fn picks(dtype: Dtype, rows: usize, k: usize) -> Buffer {
    from_fn(dtype, &[rows, k], |at| f64::from(at % k == 3 + at / k))
}

#[test]
fn a_tiled_weight_must_be_described_as_one() {
    let (weight, out) = (tiled(BF16, &[32, 48], |_, a, b| (a * 48 + b) as f64), zeros(BF16, &[1, 48]));
    let base = case!(MatmulWeightNz, self: picks(BF16, 1, 32), mat2: &weight, out: &out);
    base.run();
    out.assert_holds(&Vec::from_iter(3 * 48..4 * 48));

    case!(base; mat2: zeros(BF16, &[32, 48])).assert_refused(INVALID, "must have ACL_FORMAT_FRACTAL_NZ");
    let flat = weight.with(|tensor| tensor.storage_dims = [32 * 48].into_iter().collect());
    case!(base; mat2: flat).assert_refused(INVALID, "must be [3, 2, 16, 16]");
    case!(base; self: picks(F16, 1, 32)).assert_refused(INVALID, "mat2 is BF16");
    case!(base; self: zeros(BF16, &[1, 1, 32])).assert_refused(INVALID, "rank 2");
    case!(base; mat2: weight.view(&[48, 32], &[1, 48], 0)).assert_refused(NOT_IMPLEMENTED, "transposed");
    case!(Matmul, self: picks(BF16, 1, 32), mat2: &weight, out: &out).assert_refused(NOT_IMPLEMENTED, "aclFormat 29");
    base.on_8_1().assert_refused(NOT_IMPLEMENTED, "profile 8.1");
}

#[test]
fn tiled_experts_are_whole_tiles_and_never_weight_only() {
    let (weights, out) = (tiled(I8, &[3, 16, 64], |g, a, b| (g * 20 + a + b) as f64), zeros(I32, &[2, 64]));
    let base = case!(GroupedMatmulWeightNz, x: picks(I8, 2, 16), weight: &weights, out: &out,
        groupList: tensor(I64, &[3], &[1, 0, 1]), splitItem: 3, groupListType: 1);
    base.run();
    out.assert_holds(&Vec::from_iter((3..67).chain(44..108)));

    case!(base; weight: weights.view(&[3, 64, 16], &[], 0)).assert_refused(INVALID, "n of 32");
    case!(base; x: picks(BF16, 2, 16)).assert_refused(INVALID, "must be I8 with quantised weights");
}

#[test]
fn the_fused_expert_operator_takes_running_sums() {
    // Every gate is 20, which SiLU keeps, and the ups count from 0 or from 96.
    let weights = tiled(I8, &[2, 16, 64], |g, _, b| if b < 32 { 20.0 } else { (g * 96 + b - 32) as f64 });
    let (y, scales) = (zeros(I8, &[3, 32]), zeros(F32, &[3]));
    let base = case!(GroupedMatmulSwigluQuantWeightNZ, x: picks(I8, 3, 16), weight: &weights,
        weightScale: from_fn(F16, &[2, 64], |_| 0.5), xScale: from_fn(F32, &[3], |_| 2.0),
        groupList: tensor(I64, &[2], &[1, 2]), output: &y, outputScale: &scales);
    base.run();
    scales.assert_holds(&[20.0 * 31.0 / 127.0, 20.0, f64::NAN]);
    assert_eq!(y.values()[32..64], Vec::from_iter((96..128).map(f64::from)));

    case!(base; groupList: tensor(I64, &[2], &[2, 1])).assert_faults("leaves the group -1 rows");
    case!(base; groupList: zeros(I64, &[3])).assert_refused(INVALID, "for 2 groups");
    case!(base; weight: tiled(I8, &[2, 16, 10272], |_, _, _| 0.0)).assert_refused(INVALID, "10240");
}

#[test]
fn the_fused_norms_want_their_unused_outputs() {
    let (x, gamma, y) = (tensor(F16, &[1, 2], &[1, -1]), tensor(F16, &[2], &[1, 200]), zeros(I8, &[1, 2]));
    let fixed = case!(AddRmsNormQuantV2, x1: &x, x2: &x, gamma: &gamma, beta: tensor(F16, &[2], &[2, 0]),
        scales1: tensor(F32, &[2], &[0.5, 0.5]), zeroPoints1: tensor(I32, &[2], &[3, 3]), axis: -1, divMode: true,
        y1Out: &y, y2Out: zeros(I8, &[1, 2]), xOut: zeros(F16, &[1, 2]));
    fixed.run();
    y.assert_holds(&[9, -128]);
    case!(fixed; y2Out: Arg::Null).assert_refused(NULL, "y2Out");
    case!(fixed; scales1: zeros(F16, &[2])).assert_refused(INVALID, "scales1 is F16");
    case!(fixed; zeroPoints1: zeros(F32, &[2])).assert_refused(INVALID, "must be I32");

    let dynamic = case!(AddRmsNormDynamicQuant, x1: &x, x2: &x, gamma: &gamma, y1Out: &y, y2Out: zeros(I8, &[1]),
        xOut: zeros(F16, &[1, 2]), scale1Out: zeros(F32, &[1]), scale2Out: zeros(F32, &[1]));
    dynamic.run();
    y.assert_holds(&[1, -127]);
    case!(dynamic; y2Out: zeros(I8, &[1, 2])).assert_refused(TILING, "must have [1]");
    case!(dynamic; scale2Out: Arg::Null).assert_refused(NULL, "scale2Out");
}
