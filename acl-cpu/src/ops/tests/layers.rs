//! Norms, rotary embedding and matrix products.

use super::*;

#[test]
fn rms_norm_lets_a_short_rstd_through_to_the_kernel() {
    let (x, y) = (tensor(BF16, &[2, 2, 1], &[2, -4, 8, 1]), zeros(BF16, &[2, 2, 1]));
    let norm = case!(RmsNorm, x: &x, gamma: tensor(F32, &[1], &[3]), yOut: &y, rstdOut: zeros(F32, &[2, 2]));
    assert!(norm.run().workspace_size() > 0);
    y.assert_holds(&[3, -3, 3, 3]);
    case!(norm; rstdOut: zeros(F32, &[2, 1])).assert_faults("a card would write 4");
    case!(norm; rstdOut: zeros(F32, &[4])).assert_refused(TILING, "[2, 2, 1]");
    case!(norm; yOut: &x).assert_refused(INVALID, "yOut overlaps x");
    case!(norm; yOut: y.view(&[2, 2, 1], &[1, 2, 1], 0)).assert_refused(INVALID, "must be contiguous");
}

#[test]
fn add_rms_norm_needs_rstd_only_in_8_1() {
    let (x, y) = (tensor(F16, &[1, 2], &[1, -1]), zeros(F16, &[1, 2]));
    let norm =
        case!(AddRmsNorm, x1: &x, x2: &x, gamma: tensor(F16, &[2], &[3, 5]), yOut: &y, xOut: zeros(F16, &[1, 2]));
    norm.run();
    y.assert_holds(&[3, -5]);
    norm.on_8_1().assert_refused(NULL, "rstdOut");
    case!(norm; gamma: zeros(F32, &[2])).assert_refused(INVALID, "must be F16");
    case!(norm; xOut: &x).assert_refused(INVALID, "xOut overlaps x1");
}

fn rope(heads: usize, dim: usize) -> Case {
    let of = |heads| zeros(BF16, &[1, 2, heads, dim]);
    case!(ApplyRotaryPosEmb, queryRef: of(heads), keyRef: of(4), cos: of(1), sin: of(1), layout: 1)
}

#[test]
fn rope_has_the_cards_limits() {
    rope(4, 64).run();
    rope(4, 64).on_8_1().assert_refused(TILING, "head dim is 64");
    rope(4, 32).assert_refused(TILING, "head dim is 32");
    rope(64, 128).on_8_1().run();
    rope(128, 64).run();
    let half = |heads| zeros(F16, &[1, 2, heads, 64]);
    let many = case!(rope(4, 64); queryRef: half(254), keyRef: half(1), cos: half(1), sin: half(1));
    many.run();
    case!(many; keyRef: half(2)).assert_refused(TILING, "256 heads together");
    rope(80, 128).assert_refused(TILING, "on chip");
    case!(rope(4, 128); cos: zeros(BF16, &[1, 2, 1, 64])).assert_refused(TILING, "cos has shape");
    case!(rope(4, 128); cos: zeros(F32, &[1, 2, 1, 128])).assert_refused(INVALID, "must be BF16");
    case!(rope(4, 128); layout: 2).assert_refused(TILING, "layout is 2");
}

#[test]
fn rope_rotates_two_slices_of_a_fused_projection() {
    // Two tokens, each with a query, a key and a value of one head. A quarter turn maps (a, b) to (-b, a).
    let qkv = from_fn(F32, &[2, 3, 2, 32], |i| (i / 32) as f64);
    let slice = |offset| qkv.view(&[2, 1, 64], &[192, 64, 1], offset);
    let (cos, sin) = (zeros(F32, &[2, 1, 64]), from_fn(F32, &[2, 1, 64], |_| 1.0));
    let rope = case!(ApplyRotaryPosEmb, queryRef: slice(0), keyRef: slice(64), cos: cos, sin: sin, layout: 4);
    assert_eq!(rope.run().hidden_copies(), 4);
    qkv.assert_holds([-1, 0, -3, 2, 4, 5, -7, 6, -9, 8, 10, 11].map(|value| [value; 32]).as_flattened());
    rope.on_8_1().assert_refused(TILING, "layout is 4");
}

fn product(x: Buffer, w: Buffer, shape: &[usize]) -> (Buffer, usize) {
    let out = from_fn(F32, shape, |_| f64::NAN);
    let hidden_copies = case!(Matmul, self: x, mat2: w, out: &out).run().hidden_copies();
    (out, hidden_copies)
}

#[test]
fn matmul_follows_torch_for_every_rank() {
    let of = |shape: &[usize]| counting(F32, shape);
    product(of(&[3]), of(&[3]), &[]).0.assert_holds(&[5]);
    product(of(&[2, 3]), of(&[3]), &[2]).0.assert_holds(&[5, 14]);
    product(of(&[2]), of(&[2, 2, 3]), &[2, 3]).0.assert_holds(&[3, 4, 5, 9, 10, 11]);
    product(of(&[2, 1, 2]), of(&[2, 2]), &[2, 1, 2]).0.assert_holds(&[2, 3, 6, 11]);
    product(of(&[2, 1, 1, 2]), of(&[3, 2, 1]), &[2, 3, 1, 1]).0.assert_holds(&[1, 3, 5, 3, 13, 23]);
    product(of(&[2, 0]), zeros(BF16, &[0, 1]), &[2, 1]).0.assert_holds(&[0, 0]);
    case!(Matmul, self: of(&[2, 3]), mat2: of(&[2, 3]), out: of(&[2, 3]))
        .assert_refused(INVALID, "cannot be multiplied");
}

#[test]
fn only_an_exact_transpose_is_free() {
    let (x, stored) = (counting(F32, &[2, 2]), counting(F32, &[3, 2]));
    let (out, copies) = product(x.view(&[2, 2], &[1, 2], 0), stored.view(&[2, 2], &[1, 2], 2), &[2, 2]);
    out.assert_holds(&[6, 10, 11, 19]);
    assert_eq!(copies, 0);
    let (out, copies) = product(x, stored.view(&[2, 2], &[1, 3], 0), &[2, 2]);
    out.assert_holds(&[1, 4, 3, 18]);
    assert_eq!(copies, 1);
}

#[test]
fn cube_math_type_1_loses_precision_in_f32() {
    let (fine, out) = (1.0 + 2f64.powi(-15), zeros(F32, &[]));
    let dot = case!(Matmul, self: tensor(F32, &[1], &[fine]), mat2: tensor(F32, &[1], &[1]), out: &out);
    dot.run();
    out.assert_holds(&[fine]);
    case!(dot; cubeMathType: 1).run();
    out.assert_holds(&[1]);
    case!(dot; self: zeros(BF16, &[1]), mat2: zeros(BF16, &[1]), cubeMathType: 2)
        .assert_refused(INVALID, "cubeMathType 2");
}

fn grouped(operator: Operator, list: [i32; 3], out: &Buffer) -> Case {
    case!(Case::new(operator);
        x: tensor(F16, &[4, 1], &[1, 2, 3, 4]), weight: tensor(F16, &[3, 1, 1], &[10, 20, 30]), out: out,
        groupList: tensor(I64, &[3], &list), splitItem: 3, groupListType: 1)
}

#[test]
fn grouped_matmul_leaves_spare_rows_unspecified() {
    for operator in [Operator::GroupedMatmulV4, Operator::GroupedMatmulV5] {
        let out = zeros(F16, &[4, 1]);
        let bias = tensor(F16, &[3, 1], &[1, 2, 3]);
        case!(grouped(operator, [1, 0, 2], &out); bias: bias, scale: Arg::TensorList(vec![])).run();
        out.assert_holds(&[11.0, 63.0, 93.0, f64::NAN]);
    }
}

#[test]
fn grouped_matmul_checks_its_groups_and_modes() {
    let out = zeros(F16, &[4, 1]);
    let v5 = |list| grouped(Operator::GroupedMatmulV5, list, &out);
    v5([1, 2, 4]).assert_faults("have 7 rows, but x has 4");
    case!(v5([2, 1, 1]); groupListType: 0).assert_faults("-1 rows");

    let call = v5([1, 1, 2]);
    case!(call; tuningConfig: [4]).run();
    case!(call; tuningConfig: [5]).assert_refused(INVALID, "tuningConfig[0]");
    case!(call; splitItem: 0).assert_refused(INVALID, "splitItem");
    case!(call; groupType: -1).assert_refused(INVALID, "groupType");
    case!(call; actType: 5).assert_refused(INVALID, "actType");
    case!(call; groupList: Arg::Null).assert_refused(INVALID, "groupListOptional");
    case!(call; activationFeatureOut: zeros(F16, &[4, 1])).assert_refused(INVALID, "must be NULL");
    case!(call; x: zeros(F16, &[8]).view(&[4, 2], &[1, 4], 0), weight: zeros(F16, &[3, 2, 1]))
        .assert_refused(INVALID, "transposed");
    case!(call; antiquantScale: zeros(F16, &[3, 1])).assert_refused(NOT_IMPLEMENTED, "antiquantScaleOptional");
}
