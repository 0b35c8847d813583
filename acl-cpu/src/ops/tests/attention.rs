//! FusedInferAttentionScore. Queries are zero, so each output is the mean of the values that its query sees.

use super::*;

const DIM: usize = 128;
const NAN: f64 = f64::NAN;

/// A tensor whose `i`-th head holds `i` throughout.
fn numbered(shape: &[usize]) -> Buffer {
    from_fn(BF16, shape, |i| (i / DIM) as f64)
}

fn triangle(hidden: impl Fn(usize, usize) -> bool) -> Buffer {
    let mask = zeros(Bool, &[2048, 2048]);
    mask.with_bytes(|bytes| {
        bytes.iter_mut().enumerate().for_each(|(i, byte)| *byte = hidden(i / 2048, i % 2048).into())
    });
    mask
}

fn causal() -> Buffer {
    triangle(|i, j| j > i)
}

/// Runs `call` and checks the value of each head of its output, which has `shape`.
#[track_caller]
fn assert_means(call: &Case, shape: &[usize], means: &[f64]) {
    let out = zeros(BF16, shape);
    case!(call; attentionOut: &out).run();
    out.assert_holds(&means.iter().flat_map(|&mean| [mean; DIM]).collect::<Vec<_>>());
}

fn attention(operator: Operator, layout: &str, query: &[usize], cache: &[usize]) -> Case {
    case!(Case::new(operator);
        query: zeros(BF16, query), key: zeros(BF16, cache), value: numbered(cache), attentionOut: zeros(BF16, query),
        inputLayout: layout, numHeads: 1, scaleValue: 1.0, preTokens: i64::from(i32::MAX), nextTokens: i64::from(i32::MAX))
}

/// One request with `queries` queries, and the values 0 to 4.
fn bsh(queries: usize) -> Case {
    attention(Operator::FusedInferAttentionScore, "BSH", &[1, queries, DIM], &[1, 5, DIM])
}

/// Requests of 1 and 2 queries, which share the only block.
fn paged_tnd(operator: Operator, block_size: usize) -> Case {
    case!(attention(operator, "TND", &[3, 1, DIM], &[1, block_size, DIM]);
        blockTable: zeros(I32, &[2, 1]), blockSize: block_size as i64, actualSeqLengths: [1, 3], actualSeqLengthsKv: [5, 3])
}

#[test]
fn sparse_modes_differ_when_there_is_a_past() {
    let (call, shape) = (case!(bsh(2); attenMask: causal()), [1, 2, DIM]);
    assert_means(&bsh(2), &shape, &[2.0, 2.0]);
    for (mode, means) in [(0, [0.0, 0.5]), (1, [0.0, 0.5]), (2, [0.0, 0.5]), (3, [1.5, 2.0])] {
        assert_means(&case!(call; sparseMode: mode), &shape, &means);
    }
    assert_means(&case!(call; sparseMode: 4, preTokens: 1, nextTokens: 0), &shape, &[2.5, 3.5]);
    case!(bsh(2); sparseMode: 3).assert_refused(TILING, "needs attenMask");
    case!(bsh(2); attenMask: zeros(Bool, &[2, 4])).assert_refused(TILING, "at least [2, 5]");
    case!(bsh(2); attenMask: zeros(Bool, &[2, 5]), nextTokens: 0).assert_faults("beyond preTokens");
}

#[test]
fn strict_mode_reads_the_compressed_mask() {
    let wrong: [fn(usize, usize) -> bool; 4] = [|i, j| j <= i, |i, j| j >= i, |_, _| false, |i, j| j > i && i < 1024];
    for hidden in wrong {
        let fault = case!(bsh(2); sparseMode: 3, attenMask: triangle(hidden)).try_run(true).err().unwrap();
        assert!(fault.message.contains("of attenMask"), "{fault:?}");
    }
    let one_flaw = triangle(|i, j| j > i || (i, j) == (1000, 7));
    assert!(case!(bsh(256); sparseMode: 2, attenMask: one_flaw).try_run(true).is_err());
}

#[test]
fn one_query_with_the_triangle_is_refused_or_wrong() {
    let call = case!(bsh(1); sparseMode: 3, attenMask: causal());
    call.assert_refused(TILING, "pass 0 and no mask");
    assert_means(&call.on_8_1(), &[1, 1, DIM], &[0.0]);
    assert_means(&case!(bsh(1); attenMask: tensor(Bool, &[1, 1, 1, 5], &[1, 0, 1, 1, 0])), &[1, 1, DIM], &[2.5]);
}

#[test]
fn rows_without_a_result_are_nan() {
    let shape = [1, 3, DIM];
    assert_means(&case!(bsh(3); actualSeqLengths: [2]), &shape, &[2.0, 2.0, NAN]);
    let blind = case!(bsh(3); sparseMode: 3, attenMask: causal(), actualSeqLengthsKv: [2]);
    assert_means(&blind, &shape, &[NAN, 0.0, 0.5]);
    assert_means(&case!(blind; innerPrecise: 2), &shape, &[0.0, 0.0, 0.5]);

    let lse = zeros(F32, &[1, 1, 1, 1]);
    assert_means(&case!(bsh(1); actualSeqLengthsKv: [0], softmaxLseFlag: true, softmaxLse: &lse), &[1, 1, DIM], &[0.0]);
    lse.assert_holds(&[f64::INFINITY]);
}

#[test]
fn heads_come_before_tokens_in_bnsd_and_in_a_rank_4_cache() {
    let shape = [1, 2, 2, DIM];
    let call = case!(attention(Operator::FusedInferAttentionScore, "BNSD", &shape, &[1, 2, 16, DIM]);
        numHeads: 2, actualSeqLengthsKv: [3], sparseMode: 3, attenMask: causal());
    assert_means(&call, &shape, &[0.5, 1.0, 16.5, 17.0]);
    let paged = case!(call; blockTable: zeros(I32, &[1, 1]), blockSize: 16);
    assert_means(&paged, &shape, &[0.5, 1.0, 16.5, 17.0]);
    case!(paged; inputLayout: "BSND").assert_refused(TILING, "a paged cache must be");
    paged.on_8_1().assert_refused(TILING, "multiple of 128");
}

#[test]
fn tnd_lengths_are_cumulative_and_block_ids_are_checked() {
    let call = paged_tnd(Operator::FusedInferAttentionScoreV4, 16);
    assert_means(&call, &[3, 1, DIM], &[2.0, 1.0, 1.0]);
    assert_means(&case!(call; actualSeqLengths: [1, 2]), &[3, 1, DIM], &[2.0, 1.0, NAN]);
    case!(call; actualSeqLengths: [2, 1]).assert_refused(TILING, "cumulative");
    case!(call; actualSeqLengthsKv: [5, 17]).assert_refused(TILING, "room for 0..=16");
    case!(call; actualSeqLengthsKv: Arg::Null).assert_refused(TILING, "required");
    case!(call; blockTable: zeros(I32, &[3, 1])).assert_refused(TILING, "must have [2, 1]");
    case!(call; blockSize: 128).assert_refused(TILING, "blocks of 16");
    case!(call; blockTable: tensor(I32, &[2, 1], &[0, 1])).assert_faults("blockTable[1, 0] is 1");
    case!(call; blockTable: tensor(I32, &[2, 2], &[0, -1, 0, 9])).run();
}

#[test]
fn cann_8_1_has_narrower_limits() {
    let v1 = Operator::FusedInferAttentionScore;
    let tnd = case!(paged_tnd(v1, 128); key: zeros(BF16, &[2, 128, DIM]), value: zeros(BF16, &[2, 128, DIM]));
    tnd.run();
    tnd.on_8_1().assert_refused(TILING, "no paged attention in TND");

    let unpaged =
        |dim| case!(attention(v1, "TND", &[3, 1, dim], &[3, 1, dim]); actualSeqLengths: [3], actualSeqLengthsKv: [3]);
    unpaged(128).on_8_1().run();
    unpaged(64).run();
    unpaged(64).on_8_1().assert_refused(TILING, "128 or 192");
    case!(unpaged(128); actualSeqLengths: [2]).on_8_1().assert_refused(TILING, "must end at");

    let shared_block = case!(attention(v1, "BSH", &[2, 1, DIM], &[1, 16, DIM]);
        blockTable: zeros(I32, &[2, 1]), blockSize: 16, actualSeqLengthsKv: [4]);
    shared_block.on_8_1().assert_refused(TILING, "use 2 blocks");
}

#[test]
fn what_is_not_implemented_says_so() {
    case!(bsh(2); pseShift: zeros(BF16, &[1, 1, 2, 5])).assert_refused(NOT_IMPLEMENTED, "pseShift");
    case!(bsh(2); antiquantMode: 1).assert_refused(NOT_IMPLEMENTED, "antiquantMode");
    case!(bsh(2); inputLayout: "BSH_NBSD").assert_refused(NOT_IMPLEMENTED, "BSH_NBSD");
    case!(bsh(2); key: zeros(I8, &[1, 5, DIM])).assert_refused(NOT_IMPLEMENTED, "quantised");
    case!(bsh(2); query: zeros(F32, &[1, 2, DIM])).assert_refused(INVALID, "F16, BF16");
}

#[test]
fn a_strided_cache_is_copied_and_strided_unpaged_keys_or_output_refused() {
    let both = zeros(BF16, &[16, 2, DIM]);
    let half = |tokens, offset| both.view(&[1, tokens, 128], &[4096, 256, 1], offset);
    let strided = case!(bsh(2); key: half(16, 0), value: half(16, 128), actualSeqLengthsKv: [5]);
    assert_eq!(case!(strided; blockTable: zeros(I32, &[1, 1]), blockSize: 16).run().hidden_copies(), 2);
    assert_eq!(strided.on_8_1().run().hidden_copies(), 2);
    strided.assert_refused(TILING, "key is strided");
    case!(bsh(2); value: half(5, 128)).assert_refused(TILING, "value is strided");
    case!(bsh(2); attentionOut: half(2, 0)).assert_refused(INVALID, "must be contiguous");
}

#[test]
fn latent_attention_has_its_own_limits() {
    let (query, latent) = ([1, 2, 128, 512], zeros(BF16, &[1, 16, 512]));
    let call = case!(attention(Operator::FusedInferAttentionScoreV4, "BSND", &query, &[1, 16, 512]);
        key: &latent, value: &latent, queryRope: zeros(BF16, &[1, 2, 128, 64]), keyRope: zeros(BF16, &[1, 16, 64]),
        numHeads: 128, numKeyValueHeads: 1, blockTable: zeros(I32, &[1, 1]), blockSize: 16, actualSeqLengthsKv: [9],
        sparseMode: 3, attenMask: causal());
    call.run();
    case!(call; keyRope: Arg::Null).assert_refused(TILING, "both or neither");
    case!(call; blockTable: Arg::Null, inputLayout: "BSND").assert_refused(TILING, "key has shape");
    case!(call; softmaxLseFlag: true).assert_refused(TILING, "no softmaxLse");
    case!(call; actualSeqLengths: [2]).assert_refused(TILING, "only in TND");
    case!(call; innerPrecise: 2).assert_refused(TILING, "MLA takes 0 or 1");
    case!(call; sparseMode: 0, attenMask: Arg::Null).assert_refused(TILING, "takes 3");
    assert!(case!(call; value: numbered(&[1, 16, 512])).try_run(true).is_err());
}

#[test]
fn mla_prefill_adds_the_rotary_scores() {
    // Only the last of three keys has a rotary part, and its score of 64 leaves the others no weight.
    let call = case!(attention(Operator::FusedInferAttentionScoreV4, "TND", &[1, 1, DIM], &[3, 1, DIM]);
        actualSeqLengths: [1], actualSeqLengthsKv: [3], queryRope: from_fn(BF16, &[1, 1, 64], |_| 1.0),
        keyRope: from_fn(BF16, &[3, 1, 64], |i| f64::from(i >= 128)));
    assert_means(&call, &[1, 1, DIM], &[2.0]);
}

/// Two queries over three unpaged keys, with two heads.
fn unpaged_prefill(dim: usize, value_dim: usize) -> Case {
    case!(attention(Operator::FusedInferAttentionScoreV4, "TND", &[2, 2, dim], &[3, 2, dim]);
        value: zeros(BF16, &[3, 2, value_dim]), attentionOut: zeros(BF16, &[2, 2, value_dim]), numHeads: 2,
        actualSeqLengths: [2], actualSeqLengthsKv: [3], sparseMode: 3, attenMask: causal())
}

#[test]
fn unpaged_tnd_takes_few_head_dims_and_no_spare_tokens() {
    for (dim, value_dim) in [(128, 128), (192, 128), (192, 192), (256, 256)] {
        let call = unpaged_prefill(dim, value_dim);
        call.run();
        case!(call; actualSeqLengths: [1]).assert_refused(TILING, "must end at query's 2");
        case!(call; actualSeqLengthsKv: [2]).assert_refused(TILING, "must end at key's 3");
    }
    unpaged_prefill(256, 128).assert_refused(TILING, "value has heads of 128");
    unpaged_prefill(192, 256).assert_refused(TILING, "value has heads of 256");
}

#[test]
fn mla_prefill_wants_a_copy_of_the_rotary_key_for_each_head() {
    let shared = zeros(BF16, &[3, 1, 64]);
    let call = case!(unpaged_prefill(DIM, DIM); queryRope: zeros(BF16, &[2, 2, 64]), keyRope: zeros(BF16, &[3, 2, 64]));
    call.run();
    case!(call; keyRope: &shared).assert_refused(TILING, "with 2 heads");
    case!(call; keyRope: shared.view(&[3, 2, 64], &[64, 0, 1], 0)).assert_refused(TILING, "is strided");
    case!(call; actualSeqLengthsKv: [2]).assert_refused(TILING, "must end at key's 3");
}
