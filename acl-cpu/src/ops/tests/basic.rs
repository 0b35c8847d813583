//! Arithmetic, copies, indexing, reductions and sorting.

use super::*;

#[test]
fn mixed_dtypes_are_promoted_at_the_cost_of_casts() {
    let (x, y, out) = (tensor(BF16, &[2], &[1.0, 2.0]), tensor(F16, &[], &[1025.0]), zeros(F32, &[2]));
    assert_eq!(case!(Mul, self: &x, other: &y, out: &out).run().hidden_copies(), 2);
    out.assert_holds(&[1025, 2050]);
    case!(Mul, self: &x, other: &y, out: zeros(I32, &[2])).assert_refused(INVALID, "cannot hold");
    case!(Mul, self: &x, other: zeros(F32, &[3]), out: &out).assert_refused(INVALID, "do not broadcast");

    let ints = tensor(I32, &[2], &[1, 3]);
    case!(Div, self: &ints, other: tensor(I64, &[1], &[2]), out: &out).run();
    out.assert_holds(&[0.5, 1.5]);
    let add = case!(Add, self: &ints, other: &ints, out: zeros(I32, &[2]));
    add.assert_refused(NULL, "alpha");
    case!(add; alpha: Scalar::Float(0.5)).assert_refused(INVALID, "alpha is the float");
}

#[test]
fn large_integers_stay_exact() {
    let x = zeros(I64, &[1]);
    case!(InplaceAdds, selfRef: &x, other: Scalar::Int((1 << 60) + 1), alpha: Scalar::Int(1)).run();
    case!(InplaceAdds, selfRef: &x, other: Scalar::Int(1 << 59), alpha: Scalar::Int(-2)).run();
    x.assert_holds(&[1]);
}

#[test]
fn casts_follow_pytorch() {
    let cast = |x: Buffer, dtype| {
        let out = zeros(dtype, &[x.count]);
        case!(Cast, self: x, dtype: i64::from(out.tensor.dtype), out: &out).run();
        out
    };
    cast(tensor(BF16, &[3], &[-1.5, 0.5, 2.5]), I32).assert_holds(&[-1, 0, 2]);
    cast(tensor(F32, &[3], &[0.0, 0.25, f64::NAN]), Bool).assert_holds(&[0, 1, 1]);
    cast(tensor(I32, &[2], &[257, -1]), U8).assert_holds(&[1, 255]);
    let ramp = |i| (i % 251) as f64;
    cast(from_fn(F16, &[20000], ramp), BF16).assert_holds(&(0..20000).map(ramp).collect::<Vec<_>>());
    case!(Cast, self: zeros(F32, &[1]), dtype: 27, out: zeros(F16, &[1])).assert_refused(INVALID, "must be BF16");
}

#[test]
fn a_copy_broadcasts_and_casts_its_source() {
    let (src, out) = (tensor(I32, &[2, 1], &[7, 8]), zeros(F16, &[2, 3]));
    assert_eq!(case!(InplaceCopy, selfRef: &out, src: &src).run().hidden_copies(), 1);
    out.assert_holds(&[7, 7, 7, 8, 8, 8]);
    case!(InplaceCopy, selfRef: &src, src: &out).assert_refused(INVALID, "the destination comes first");
}

#[test]
fn swiglu_halves_any_axis() {
    let out = zeros(F32, &[1, 2]);
    let swiglu = case!(SwiGlu, x: tensor(F32, &[2, 2], &[0, 40, 5, 2]), dim: 0, out: &out);
    swiglu.run();
    out.assert_holds(&[0, 80]);
    case!(swiglu; x: zeros(F32, &[3, 2])).assert_refused(TILING, "cannot be halved");
}

#[test]
fn index_select_takes_any_axis_and_faults_on_a_bad_index() {
    let out = zeros(I32, &[2, 2]);
    let select =
        case!(IndexSelect, self: counting(I32, &[2, 3]), dim: -1, index: tensor(I64, &[2], &[2, 0]), out: &out);
    select.run();
    out.assert_holds(&[2, 0, 5, 3]);
    case!(select; index: tensor(I32, &[2], &[0, 3])).assert_faults("index[1] is 3");
    case!(select; index: tensor(I32, &[2], &[-1, 0])).assert_faults("index[0] is -1");
    case!(select; index: zeros(I32, &[2, 1])).assert_refused(INVALID, "rank 0 or 1");
}

#[test]
fn scatter_nd_has_no_skip_value_and_no_order() {
    let var = zeros(F32, &[2, 3]);
    let indices = |values: [i32; 4]| tensor(I32, &[2, 2], &values);
    let scatter =
        case!(ScatterNdUpdate, varRef: &var, indices: indices([1, 2, 0, 1]), updates: tensor(F32, &[2], &[7, 8]));
    scatter.run();
    var.assert_holds(&[0, 8, 0, 0, 0, 7]);
    case!(scatter; indices: indices([0, 0, -1, 0])).assert_faults("indices[1, 0] is -1");
    case!(scatter; indices: indices([0, 3, 0, 0])).assert_faults("indices[0, 1] is 3");
    case!(scatter; indices: indices([1, 1, 1, 1])).assert_faults("twice");
    case!(scatter; indices: zeros(I32, &[2])).assert_refused(TILING, "[T, 1]");
    let interleaved = zeros(F32, &[2, 6]).view(&[2, 3], &[6, 1], 0);
    assert_eq!(case!(scatter; varRef: interleaved).run().hidden_copies(), 2);
}

#[test]
fn scatter_pa_skips_negative_slots_and_faults_on_others() {
    let (new, cache) = (|| zeros(BF16, &[2, 1, 16]), || zeros(BF16, &[2, 16, 1, 16]));
    let slots = |values: [i32; 2]| tensor(I32, &[2], &values);
    let scatter = case!(ScatterPaKvCache,
        key: new(), value: new(), keyCacheRef: cache(), valueCacheRef: cache(), slotMapping: slots([-1, -1]));
    scatter.run();
    case!(scatter; slotMapping: slots([0, 32])).assert_faults("has 32 slots");
    case!(scatter; slotMapping: slots([5, 5])).assert_faults("twice");
    case!(scatter; keyCacheRef: zeros(BF16, &[2, 16, 16])).assert_refused(TILING, "rank 4");
    case!(scatter; cacheMode: "PA_NZ").assert_refused(NOT_IMPLEMENTED, "PA_NZ");
    case!(scatter; seqLens: slots([1, 1])).assert_refused(NOT_IMPLEMENTED, "seqLensOptional");
}

#[test]
fn sums_take_any_axes() {
    let out = zeros(I64, &[2]);
    let sum = case!(ReduceSum, self: counting(I32, &[2, 2, 2]), dims: [0, -1], dtype: 9, out: &out);
    sum.run();
    out.assert_holds(&[10, 18]);
    case!(sum; self: zeros(F32, &[2, 0]), dims: [1]).run();
    out.assert_holds(&[0, 0]);
    let total = zeros(I64, &[]);
    case!(sum; dims: [], out: &total).run();
    total.assert_holds(&[28]);
    case!(sum; dims: [2, -1]).assert_refused(INVALID, "twice");
    case!(sum; dims: [3]).assert_refused(INVALID, "no axis");
}

#[test]
fn maxima_and_softmaxes_take_any_axis() {
    for dtype in [F32, I32] {
        let out = zeros(I32, &[1, 3]);
        case!(ArgMax, self: tensor(dtype, &[2, 3], &[1, 5, 2, 4, 5, -3]), dim: 0, keepdim: true, out: &out).run();
        out.assert_holds(&[1, 0, 0]);
    }
    let out = zeros(F32, &[2, 2]);
    case!(Softmax, self: tensor(F32, &[2, 2], &[0.0, 9.0, 3f64.ln(), 9.0]), dim: 0, out: &out).run();
    out.assert_holds(&[0.25, 0.5, 0.75, 0.5]);
}

#[test]
fn argsort_is_not_stable_in_strict_mode() {
    let out = zeros(I64, &[4]);
    let sort = case!(Argsort, self: tensor(I32, &[4], &[1, -2, 1, -2]), out: &out);
    sort.run();
    out.assert_holds(&[3, 1, 2, 0]);
    case!(sort; self: zeros(BF16, &[1]), out: zeros(I64, &[1])).assert_refused(INVALID, "length 1");
}

#[test]
fn topk_orders_few_and_many_alike() {
    // A permutation of -100..100, since 37 and 200 are coprime.
    let x = from_fn(F16, &[200], |i| (i * 37 % 200) as f64 - 100.0);
    for (k, largest) in [(3, true), (3, false), (150, true), (200, false), (0, true)] {
        let (values, indices) = (zeros(F16, &[k]), zeros(I64, &[k]));
        case!(Topk, self: &x, k: k as i64, largest: largest, sorted: true, valuesOut: &values, indicesOut: &indices)
            .run();
        values.assert_holds(&(0..k as i32).map(|i| if largest { 99 - i } else { i - 100 }).collect::<Vec<_>>());
        values.assert_holds(&indices.values().iter().map(|&i| x.values()[i as usize]).collect::<Vec<_>>());
    }
    let values = zeros(F16, &[2]);
    let unsorted = case!(Topk, self: &x, k: 2, largest: true, valuesOut: &values, indicesOut: zeros(I64, &[2]));
    unsorted.run();
    values.assert_holds(&[98, 99]);
    case!(unsorted; k: 201).assert_refused(INVALID, "k is 201");
}

#[test]
fn top_k_top_p_keeps_ties_and_the_largest() {
    let (out, gone) = (zeros(F32, &[1, 4]), f64::NEG_INFINITY);
    let filter = case!(ApplyTopKTopP, logits: tensor(F32, &[1, 4], &[2, 1, 3, 2]), out: &out);
    case!(filter; k: tensor(I32, &[1], &[2])).run();
    out.assert_holds(&[2.0, gone, 3.0, 2.0]);
    case!(filter; p: tensor(F32, &[1], &[0])).run();
    out.assert_holds(&[gone, gone, 3.0, gone]);
    filter.assert_refused(NULL, "both NULL");
    case!(filter; k: tensor(I32, &[1], &[0])).assert_faults("k[0] is 0");
    case!(filter; p: tensor(F32, &[1], &[1.5])).assert_faults("p[0] is 1.5");
}
