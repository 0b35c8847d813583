//! Gating, dispatch and combine.

use super::*;

/// What an unspecified `i32` holds in strict mode.
const LARGE: i32 = 0x7f7f_7f7f;
const NAN: f64 = f64::NAN;

/// Three tokens of width 1, each with two of three experts.
fn tokens() -> (Buffer, Buffer) {
    (tensor(F32, &[3, 1], &[10, 11, 12]), tensor(I32, &[3, 2], &[2, 0, 1, 2, 0, 1]))
}

#[test]
fn gating_prefers_the_lower_id_and_marks_finished_rows() {
    let (weights, ids, softmax) = (zeros(F32, &[2, 2]), zeros(I32, &[2, 2]), zeros(F32, &[2, 4]));
    let gating = case!(MoeGatingTopKSoftmaxV2,
        x: zeros(F32, &[2, 4]), finished: tensor(Bool, &[2], &[0, 1]), k: 2, yOut: &weights, expertIdxOut: &ids,
        outputSoftmaxResultFlag: true, softmaxResultOut: &softmax);
    gating.run();
    ids.assert_holds(&[0, 1, 4, 4]);
    weights.assert_holds(&[0.25; 4]);
    softmax.assert_holds(&[0.25; 8]);
    case!(gating; renorm: 1).run();
    weights.assert_holds(&[0.5; 4]);
    softmax.assert_holds(&[NAN; 8]);
    case!(gating; renorm: 2).assert_refused(TILING, "renorm");
    case!(gating; k: 5).assert_refused(TILING, "k is 5");
    case!(gating; x: zeros(F32, &[0, 4])).assert_refused(TILING, "empty");
}

/// One token with four groups of two experts, whose sigmoid scores are these.
const SCORES: [f64; 8] = [0.9, 0.1, 0.6, 0.7, 0.2, 0.3, 0.8, 0.4];

fn grouped_gating() -> Case {
    case!(MoeGatingTopK,
        x: from_fn(F32, &[1, 8], |e| (SCORES[e] / (1.0 - SCORES[e])).ln()), k: 2, kGroup: 2, groupCount: 4,
        groupSelectMode: 1, normType: 1, routedScalingFactor: 3.0, eps: 1e-20, yOut: zeros(F32, &[1, 2]),
        expertIdxOut: zeros(I32, &[1, 2]), outOut: zeros(F32, &[1, 8]))
}

#[test]
fn grouped_gating_chooses_within_the_best_groups_and_keeps_the_bias_out_of_the_weights() {
    let (weights, ids, scores) = (zeros(F32, &[1, 2]), zeros(I32, &[1, 2]), zeros(F32, &[1, 8]));
    let gating = case!(grouped_gating(); yOut: &weights, expertIdxOut: &ids, outOut: &scores);
    gating.run();
    ids.assert_holds(&[6, 3]);
    weights.assert_holds(&[1.6, 1.4]);
    scores.assert_holds(&[NAN; 8]);

    case!(gating; groupSelectMode: 0, eps: 1.3).run();
    ids.assert_holds(&[0, 6]);
    weights.assert_holds(&[0.9, 0.8]);

    case!(gating; bias: tensor(F32, &[8], &[0, 0, 0, 0, 1, 0, 0, 0]), outFlag: true).run();
    ids.assert_holds(&[4, 3]);
    weights.assert_holds(&[0.6 / 0.9, 2.1 / 0.9]);
    scores.assert_holds(&SCORES);

    // An excluded group stays out even when the kept ones' biased scores are negative.
    case!(gating; bias: tensor(F32, &[8], &[-2; 8])).run();
    ids.assert_holds(&[6, 3]);

    // Softmax scores are not renormalised, and the lower id of equals wins.
    case!(gating; x: zeros(F32, &[1, 8]), normType: 0).run();
    ids.assert_holds(&[0, 1]);
    weights.assert_holds(&[0.375; 2]);
}

#[test]
fn grouped_gating_refuses_what_its_tiling_refuses() {
    let gating = grouped_gating();
    gating.on_8_1().assert_refused(NOT_IMPLEMENTED, "profile 8.1");
    case!(gating; x: zeros(F32, &[1, 1, 8])).assert_refused(TILING, "[tokens, experts]");
    case!(gating; x: zeros(F32, &[0, 8])).assert_refused(TILING, "empty");
    case!(gating; x: zeros(F32, &[1, 2052])).assert_refused(TILING, "at most 2048");
    case!(gating; bias: zeros(BF16, &[8])).assert_refused(INVALID, "bias");
    case!(gating; bias: zeros(F32, &[1, 8])).assert_refused(TILING, "bias");
    case!(gating; k: 0).assert_refused(TILING, "k is 0");
    case!(gating; k: 5).assert_refused(TILING, "1..=4");
    case!(gating; kGroup: 0).assert_refused(TILING, "kGroup is 0");
    case!(gating; kGroup: 5).assert_refused(TILING, "kGroup is 5");
    case!(gating; groupCount: 0).assert_refused(TILING, "groupCount is 0");
    case!(gating; groupCount: 3).assert_refused(TILING, "groupCount is 3");
    case!(gating; groupCount: 8).assert_refused(TILING, "each group has one");
    case!(gating; groupSelectMode: 2).assert_refused(TILING, "groupSelectMode");
    case!(gating; renorm: 1).assert_refused(TILING, "renorm");
    case!(gating; normType: 2).assert_refused(TILING, "normType");
    case!(gating; yOut: zeros(BF16, &[1, 2])).assert_refused(INVALID, "yOut");
    case!(gating; expertIdxOut: zeros(I64, &[1, 2])).assert_refused(INVALID, "expertIdxOut");

    // Without the flag only the size of `outOut` is free.
    case!(gating; outOut: Arg::Null).assert_refused(NULL, "outOut");
    case!(gating; outOut: zeros(F32, &[8])).assert_refused(TILING, "outOut");
    case!(gating; outOut: zeros(BF16, &[1, 8])).assert_refused(INVALID, "outOut");
    case!(gating; outOut: zeros(F32, &[1, 1])).run();
    case!(gating; outOut: zeros(F32, &[1, 1]), outFlag: true).assert_refused(TILING, "outOut");

    let many_groups = case!(gating; x: zeros(F32, &[1, 130]), groupCount: 65);
    many_groups.assert_refused(TILING, "hold 2080 experts");
    case!(many_groups; kGroup: 65).run();
    case!(many_groups; groupCount: 130, groupSelectMode: 0).run();
    case!(many_groups; x: zeros(F32, &[1, 128]), groupCount: 64).run();
}

#[test]
fn routing_v3_specifies_only_the_slots_in_its_range() {
    let ((x, ids), rows, index, scales) = (tokens(), zeros(F32, &[6, 1]), zeros(I32, &[6]), zeros(F32, &[6]));
    let routing = case!(MoeInitRoutingV3,
        x: x, expertIdx: ids, activeNum: 6, expertNum: 3, expertTokensNumType: 1, expertTokensNumFlag: true,
        quantMode: -1, activeExpertRange: [1, 3], expandedXOut: &rows, expandedRowIdxOut: &index,
        expertTokensCountOrCumsumOut: zeros(I64, &[2]), expandedScaleOut: &scales);
    routing.run();
    rows.assert_holds(&[11.0, 12.0, 10.0, 11.0, NAN, NAN]);
    index.assert_holds(&[2, -1, 0, 3, -1, 1]);
    scales.assert_holds(&[NAN; 6]);

    let pairs = zeros(I64, &[3, 2]);
    case!(routing; rowIdxType: 1, scale: counting(F32, &[3]), expertTokensNumType: 2, expertTokensCountOrCumsumOut: &pairs)
        .run();
    index.assert_holds(&[2, 5, 0, 3, LARGE, LARGE]);
    scales.assert_holds(&[1.0, 2.0, 0.0, 1.0, NAN, NAN]);
    pairs.assert_holds(&[1, 2, 2, 2, 0, 0]);

    case!(routing; expertIdx: tensor(I32, &[3, 2], &[0, 1, 0, 1, 0, 3])).assert_faults("expertIdx[5] is 3");
    case!(routing; activeExpertRange: Arg::Null).assert_refused(NULL, "activeExpertRange");
    case!(routing; activeExpertRange: [2, 4]).assert_refused(TILING, "activeExpertRange");
    case!(routing; expandedScaleOut: Arg::Null).assert_refused(NULL, "expandedScaleOut");
    case!(routing; quantMode: 0).assert_refused(TILING, "0 does not mean off");
    case!(routing; quantMode: 1).assert_refused(INVALID, "must be I8");
    case!(routing; activeNum: 0).assert_refused(TILING, "activeNum");
    case!(routing; expertTokensNumType: 0).assert_refused(TILING, "expertTokensNumType");
}

#[test]
fn routing_v2_sums_limits_and_pads() {
    let ((x, ids), rows, index) = (tokens(), zeros(F32, &[4, 1]), zeros(I32, &[6]));
    let (counts, before_capacity) = (zeros(I32, &[3]), zeros(I32, &[3]));
    let routing = case!(MoeInitRoutingV2,
        x: x, expertIdx: ids, activeNum: 4, expertNum: 3, expertTokensCountOrCumsumFlag: 1, expandedXOut: &rows,
        expandedRowIdxOut: &index, expertTokensCountOrCumsumOut: &counts, expertTokensBeforeCapacityOut: &before_capacity);
    routing.run();
    rows.assert_holds(&[10, 12, 11, 12]);
    index.assert_holds(&[4, 0, 2, 5, 1, 3]);
    counts.assert_holds(&[2, 4, 6]);
    before_capacity.assert_holds(&[LARGE; 3]);

    let padded = zeros(F32, &[3, 2, 1]);
    case!(routing; expertIdx: tensor(I32, &[3, 2], &[0, 1, 0, 2, 0, 1]), dropPadMode: 1, expertCapacity: 2,
        expertTokensBeforeCapacityFlag: true, expandedXOut: &padded)
    .run();
    padded.assert_holds(&[10, 11, 10, 12, 11, 0]);
    index.assert_holds(&[0, 2, 1, 4, -1, 3]);
    before_capacity.assert_holds(&[3, 2, 1]);

    case!(routing; expertIdx: tensor(I32, &[3, 2], &[-1, 1, 0, 1, 0, 1])).assert_faults("expertIdx[0] is -1");
    case!(routing; expertTokensCountOrCumsumOut: zeros(I64, &[3])).assert_refused(INVALID, "must be I32");
}

#[test]
fn finalize_skips_minus_one_only_in_the_modes_that_drop() {
    let (rows, out) = (tensor(BF16, &[4, 1], &[1.0, 2.0, 4.0, NAN]), zeros(BF16, &[2, 1]));
    let finalize = case!(MoeFinalizeRoutingV2,
        expandedX: &rows, expandedRowIdx: tensor(I32, &[4], &[0, 1, -1, 2]), scales: tensor(BF16, &[2, 2], &[1, 2, 3, 4]),
        dropPadMode: 2, out: &out);
    finalize.assert_faults("use mode 3");
    case!(finalize; dropPadMode: 0).assert_faults("use mode 1");

    let dropping = case!(finalize; expandedX: rows.view(&[4, 1, 1], &[], 0), dropPadMode: 3);
    dropping.run();
    out.assert_holds(&[5, 16]);
    case!(dropping; dropPadMode: 1).run();
    out.assert_holds(&[1, 22]);
    let (bias, ids) = (tensor(BF16, &[2, 1], &[10, 20]), tensor(I32, &[2, 2], &[0, 1, 1, 0]));
    case!(dropping; bias: &bias, expertIdx: ids, x1: counting(BF16, &[2, 1]), x2: &bias).run();
    out.assert_holds(&[5 + 50 + 10, 16 + 40 + 1 + 20]);

    case!(dropping; expandedRowIdx: tensor(I32, &[4], &[0, 1, 2, 4])).assert_faults("expandedRowIdx[3] is 4");
    case!(dropping; bias: &bias, expertIdx: counting(I32, &[2, 2])).assert_faults("expertIdx[2] is 2");
    case!(dropping; bias: &bias).assert_refused(TILING, "needs expertIdx");
    case!(dropping; x2: &bias).assert_refused(TILING, "needs x1");
    let wide_scales = case!(dropping; scales: zeros(F32, &[2, 2]));
    wide_scales.run();
    wide_scales.on_8_1().assert_refused(INVALID, "must be BF16");
}

#[test]
fn unpermute_skips_large_indices_but_not_negative_ones() {
    let out = zeros(F16, &[1, 1]);
    let unpermute = case!(MoeTokenUnpermute,
        permutedTokens: tensor(F16, &[2, 1], &[3, 5]), sortedIndices: tensor(I32, &[3], &[1, 2, -1]),
        probs: tensor(F32, &[1, 3], &[2, 1, 0]), out: &out);
    unpermute.run();
    out.assert_holds(&[10]);
    case!(unpermute; probs: tensor(F32, &[1, 3], &[2, 1, 1])).assert_faults("reads before the buffer");
}
