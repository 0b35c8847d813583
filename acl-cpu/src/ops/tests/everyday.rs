//! The operators that only users' layers call.

use super::*;

#[test]
fn activations_take_the_dtypes_that_a_card_does() {
    let out = zeros(F32, &[2]);
    let sigmoid = case!(Sigmoid, self: tensor(I32, &[2], &[0, 100]), out: &out);
    sigmoid.run();
    out.assert_holds(&[0.5, 1.0]);
    case!(sigmoid; out: zeros(I32, &[2])).assert_refused(INVALID, "out is I32");

    let exp = case!(Exp, self: tensor(I64, &[2], &[0, 1]), out: &out);
    exp.run();
    out.assert_holds(&[1.0, std::f64::consts::E]);
    case!(exp; self: zeros(I32, &[2])).assert_refused(INVALID, "self is I32");
    case!(exp; out: zeros(I64, &[2])).assert_refused(INVALID, "cannot hold");

    let gelu = case!(GeluV2, x: tensor(F32, &[2], &[0, 30]), y: &out);
    gelu.run();
    out.assert_holds(&[0, 30]);
    case!(gelu; y: zeros(F16, &[2])).assert_refused(INVALID, "must be F32");
}

#[test]
fn sub_scales_what_it_takes_away() {
    let out = zeros(I32, &[2]);
    let sub = case!(Sub, self: tensor(I32, &[2], &[1, 9]), other: tensor(I32, &[], &[2]), out: &out);
    case!(sub; alpha: Scalar::Int(3)).run();
    out.assert_holds(&[-5, 3]);
    case!(sub; alpha: Scalar::Float(0.5)).assert_refused(INVALID, "alpha is the float");
}

#[test]
fn where_broadcasts_and_does_not_mix_in_what_it_leaves() {
    let (condition, out) = (tensor(Bool, &[2, 1], &[0, 1]), zeros(F32, &[2, 2]));
    let (x, y) = (tensor(F32, &[2, 2], &[f64::NAN, f64::INFINITY, 3.0, 4.0]), tensor(F32, &[], &[-1]));
    let choice = case!(SWhere, condition: &condition, self: x, other: y, out: &out);
    assert_eq!(choice.run().hidden_copies(), 0);
    out.assert_holds(&[-1, -1, 3, 4]);
    case!(choice; condition: zeros(I32, &[2, 1])).assert_refused(INVALID, "condition is I32");
}

#[test]
fn cat_promotes_and_passes_over_empty_tensors() {
    let parts = [counting(I32, &[2, 1]), zeros(F32, &[0]), zeros(F16, &[2, 0]), tensor(F16, &[2, 2], &[5, 6, 7, 8])];
    let out = zeros(F32, &[2, 3]);
    let cat = case!(Cat, tensors: &parts[..], dim: -1, out: &out);
    cat.run();
    out.assert_holds(&[0, 5, 6, 1, 7, 8]);
    case!(cat; dim: 0).assert_refused(INVALID, "cannot be joined");
    case!(cat; out: zeros(I32, &[2, 3])).assert_refused(INVALID, "cannot hold");
    case!(cat; out: zeros(F32, &[3, 2])).assert_refused(INVALID, "must have [2, 3]");
}

#[test]
fn split_fills_any_number_of_outputs() {
    let parts = [zeros(F16, &[2, 1]), zeros(F16, &[2, 0]), zeros(F32, &[2, 2])];
    let split = case!(SplitWithSize, self: counting(F16, &[2, 3]), splitSize: [1, 0, 2], dim: 1, out: &parts[..]);
    split.run();
    parts[0].assert_holds(&[0, 3]);
    parts[2].assert_holds(&[1, 2, 4, 5]);
    case!(split; splitSize: [1, 1, 2]).assert_refused(INVALID, "does not add up");
    case!(split; splitSize: [1, 2]).assert_refused(INVALID, "but out has 3");

    let parts: Vec<_> = (0..70).map(|_| zeros(I32, &[1])).collect();
    case!(SplitWithSize, self: counting(I32, &[70]), splitSize: [1; 70], out: &parts[..]).try_run(true).unwrap();
    parts[69].assert_holds(&[69]);
}

#[test]
fn gather_takes_a_smaller_index_on_any_axis_but_no_larger_one() {
    let out = zeros(I32, &[3, 1]);
    let gather = case!(Gather, self: counting(I32, &[2, 2]), index: tensor(I64, &[3, 1], &[1, 0, 1]), out: &out);
    gather.run();
    out.assert_holds(&[2, 0, 2]);
    case!(gather; dim: 1).assert_refused(INVALID, "reaches outside");
    case!(gather; self: counting(I32, &[4])).assert_refused(INVALID, "must have the rank");
    case!(gather; self: counting(F32, &[2, 2])).assert_refused(INVALID, "must be F32");
}

#[test]
fn batch_matmul_wants_three_axes_and_one_kind_of_half() {
    let (weight, out) = (tensor(F16, &[1, 2, 1], &[1, 10]), zeros(F16, &[2, 1, 1]));
    let product = case!(BatchMatMul, self: counting(F16, &[2, 1, 2]), mat2: weight, out: &out);
    product.run();
    out.assert_holds(&[10, 32]);
    case!(product; mat2: zeros(F16, &[2, 1])).assert_refused(INVALID, "must have rank 3");
    case!(product; mat2: zeros(BF16, &[1, 2, 1])).assert_refused(INVALID, "cast them first");
}

#[test]
fn layer_norm_gives_its_statistics() {
    let (out, mean, rstd) = (zeros(BF16, &[2, 2]), zeros(F32, &[2, 1]), zeros(F32, &[2, 1]));
    let norm = case!(LayerNorm, input: tensor(BF16, &[2, 2], &[1, 3, 8, 0]), normalizedShape: [2], out: &out);
    case!(norm; weight: tensor(F32, &[2], &[2, 3]), bias: tensor(F32, &[2], &[0, 1]), meanOut: &mean, rstdOut: &rstd)
        .run();
    out.assert_holds(&[-2, 4, 2, -2]);
    mean.assert_holds(&[2, 4]);
    rstd.assert_holds(&[1.0, 0.25]);
    case!(norm; normalizedShape: [4]).assert_refused(INVALID, "last axes of input");
    case!(norm; weight: zeros(F16, &[2])).assert_refused(INVALID, "is F16");
    case!(norm; weight: zeros(BF16, &[2]), bias: zeros(F32, &[2])).assert_refused(INVALID, "must be BF16");
}

#[test]
fn cumsum_casts_first_and_carries_along_long_rows() {
    let out = zeros(I32, &[600, 2]);
    let ones = from_fn(Bool, &[600, 2], |i| (i % 2) as f64);
    let sums = case!(Cumsum, self: ones, dtype: i64::from(sys::ACL_INT32), out: &out);
    sums.run();
    out.assert_holds(&(1..=600).flat_map(|row| [0, row]).collect::<Vec<_>>());
    case!(sums; dtype: i64::from(sys::ACL_INT64)).assert_refused(INVALID, "must be I64");
}
