use super::*;

/// A call on `tokens` tokens of `heads` value heads, without its state.
fn tokens(operator: Operator, tokens: usize, heads: usize) -> Case {
    case!(Case::new(operator);
        query: &zeros(BF16, &[tokens, 1, 16]), key: &zeros(BF16, &[tokens, 1, 16]),
        value: &zeros(BF16, &[tokens, heads, 8]), beta: &zeros(BF16, &[tokens, heads]),
        actualSeqLengths: &tensor(I32, &[1], &[tokens as i32]), out: &zeros(BF16, &[tokens, heads, 8]),
    )
}

fn recurrent(count: usize, slots: usize) -> Case {
    case!(tokens(Operator::RecurrentGatedDeltaRule, count, 2);
        stateRef: &zeros(BF16, &[slots, 2, 8, 16]), ssmStateIndices: &zeros(I32, &[count]))
}

fn chunk(heads: usize) -> Case {
    let state = || zeros(BF16, &[1, heads, 8, 16]);
    case!(tokens(Operator::ChunkGatedDeltaRule, 9, heads); initialState: &state(), finalState: &state())
}

#[test]
fn the_recurrent_rule_faults_where_a_card_would_read_out_of_bounds() {
    recurrent(8, 8).run();
    recurrent(9, 9).assert_faults("must be in 1..=8");
    case!(recurrent(2, 2); ssmStateIndices: &tensor(I32, &[2], &[0, -1])).assert_faults("ssmStateIndices[1] is -1");
    case!(recurrent(2, 2); numAcceptedTokens: &tensor(I32, &[1], &[3])).assert_faults("numAcceptedTokens[0] is 3");
    case!(recurrent(2, 2); actualSeqLengths: &tensor(I32, &[2], &[2, 0])).assert_faults("actualSeqLengths[1] is 0");
    case!(recurrent(2, 2); actualSeqLengths: &tensor(I32, &[1], &[1])).assert_faults("add up to 1");
}

#[test]
fn each_release_has_its_own_limits_on_the_delta_rule() {
    let on = |profile, case: &Case| Case { profile, ..case.clone() };
    let wide = case!(recurrent(2, 2); stateRef: &zeros(F32, &[2, 2, 8, 16]));
    wide.run();
    on(Profile::Cann9_1, &wide).assert_refused(INVALID, "stateRef is");
    on(Profile::Cann9_0, &recurrent(3, 2)).run();
    on(Profile::Cann9_1, &recurrent(3, 2)).assert_refused(TILING, "2 slots");

    on(Profile::Cann9_1, &chunk(64)).run();
    on(Profile::Cann9_0, &chunk(2)).assert_refused(NOT_IMPLEMENTED, "profile 9.0");
    chunk(65).assert_refused(TILING, "at most 64");
    let wide = case!(chunk(2); initialState: &zeros(F32, &[1, 2, 8, 16]));
    wide.assert_refused(TILING, "Ascend 950");
}
