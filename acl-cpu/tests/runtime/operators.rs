//! Descriptors, executors and workspaces.

use std::ptr::{null, null_mut};

use acl_sys::*;

use crate::card::*;

const INVALID: i32 = ACLNN_ERR_PARAM_INVALID;

/// Plans `-x` into the middle of a fresh buffer, where an `x` that overruns its own cannot overlap it.
fn plan_neg_of(card: &Card, x: *mut aclTensor) -> (u64, *mut aclOpExecutor) {
    card.plan_neg(x, card.tensor(card.malloc(4096).wrapping_byte_add(2048)))
}

/// Plans `-x` of every other element, which takes a workspace to gather them in.
fn plan_strided(card: &Card, x: Ptr) -> (u64, *mut aclOpExecutor) {
    let (size, executor) = plan_neg_of(card, card.view(x, ACL_FLOAT, LEN as i64, 2, 0));
    assert!(size >= BYTES as u64);
    (size, executor)
}

#[test]
fn a_refusal_has_its_status_and_text_and_is_no_violation() {
    let card = Card::strict();
    let (x, short) = (card.tensor(card.malloc(BYTES)), card.view(card.malloc(BYTES), ACL_FLOAT, 3, 1, 0));
    let (size, executor) = (&mut 0, &mut null_mut());
    fails!(card, INVALID, "aclnnNegGetWorkspaceSize: ", aclnnNegGetWorkspaceSize(x, short, size, executor));
    fails!(card, ACLNN_ERR_PARAM_NULLPTR, "self", aclnnNegGetWorkspaceSize(null_mut(), x, size, executor));
    assert!(card.instance.violations().is_empty());
    caught!(card, ACLNN_ERR_PARAM_NULLPTR, "workspaceSize", aclnnNegGetWorkspaceSize(x, x, null_mut(), executor));
}

#[test]
fn the_phases_may_run_on_different_threads() {
    in_both_modes(|card| {
        let out = card.malloc(BYTES);
        let executor = card.plan_neg(card.tensor(card.vector(2.0)), card.tensor(out)).1.addr();
        on_new_thread(|| {
            ok!(card, aclrtSetCurrentContext(card.context));
            ok!(card, aclnnNeg(null_mut(), 0, std::ptr::without_provenance_mut(executor), card.stream));
        });
        card.sync();
        assert_eq!(card.read(out), -2.0);
    });
}

#[test]
fn an_executor_serves_one_launch_of_its_own_operator() {
    let card = Card::strict();
    let x = card.tensor(card.vector(1.0));
    let executor = plan_neg_of(&card, x).1;
    ok!(card, aclnnNeg(null_mut(), 0, executor, card.stream));
    let next = plan_neg_of(&card, x).1;
    caught!(card, INVALID, "aclnnNeg: the aclOpExecutor was already", aclnnNeg(null_mut(), 0, executor, card.stream));
    caught!(card, INVALID, "aclDestroyAclOpExecutor", aclDestroyAclOpExecutor(executor));
    caught!(card, INVALID, "planned for aclnnNeg", aclnnSilu(null_mut(), 0, next, card.stream));
}

#[test]
fn a_descriptor_must_outlive_phase_two() {
    let card = Card::strict();
    let x = card.tensor(card.vector(1.0));
    let executor = plan_neg_of(&card, x).1;
    ok!(card, aclDestroyTensor(x));
    let out = card.tensor(null_mut());
    caught!(card, INVALID, "self was destroyed between the phases", aclnnNeg(null_mut(), 0, executor, card.stream));
    caught!(
        card,
        INVALID,
        "self: the aclTensor was already",
        aclnnNegGetWorkspaceSize(x, out, &mut 0, &mut null_mut())
    );
    caught!(card, INVALID, "aclDestroyTensor: the aclTensor was already", aclDestroyTensor(x));
}

#[test]
fn grouped_matmul_turns_its_callers_int32_weight_into_int4() {
    let card = Card::strict();
    let weight = card.view(card.malloc(BYTES), ACL_INT32, 2, 1, 0);
    let list = call!(card, aclCreateTensorList(&weight.cast_const(), 1));
    let (size, executor) = (&mut 0, &mut null_mut());
    let mut args = vec![RawArg::Unset; Operator::GroupedMatmulV4.params().len()];
    args[1] = RawArg::TensorList(list);
    // SAFETY: the only pointer is a live descriptor.
    unsafe { card.api.plan(Operator::GroupedMatmulV4, &args, size, executor) }.unwrap();
    fails!(
        card,
        ACLNN_ERR_INNER_FIND_KERNEL_ERROR,
        "aclDataType 29",
        aclnnNegGetWorkspaceSize(weight, weight, size, executor)
    );
    ok!(card, aclDestroyTensorList(list));
}

#[test]
fn a_list_owns_its_members() {
    let card = Card::strict();
    let member = card.tensor(null_mut()).cast_const();
    assert!(call!(card, aclCreateTensorList([member, member].as_ptr(), 2)).is_null());
    let list = call!(card, aclCreateTensorList(&member, 1));
    assert!(call!(card, aclCreateTensorList(&member, 1)).is_null());
    assert_eq!(card.instance.violations().len(), 2);
    caught!(card, INVALID, "which owns it", aclDestroyTensor(member));
    ok!(card, aclDestroyTensorList(list));
    caught!(card, INVALID, "aclTensor was already destroyed", aclDestroyTensor(member));
    caught!(card, INVALID, "aclTensorList was already destroyed", aclDestroyTensorList(list));
}

#[test]
fn views_are_checked_against_their_allocation_in_every_mode() {
    for new in [Card::relaxed, Card::strict] {
        let card = new();
        let [low, high] = {
            let mut buffers = [card.vector(1.0), card.vector(1.0)];
            buffers.sort();
            buffers
        };
        // An offset or a stride given in bytes, and an offset that lands in a neighbour.
        for (stride, offset) in [(1, 4), (4, 0), (1, (high.addr() - low.addr()) as i64 / 4)] {
            let (size, executor) = plan_neg_of(&card, card.view(low, ACL_FLOAT, LEN as i64, stride, offset));
            let workspace = card.malloc(size as usize + 1);
            fails!(
                card,
                INVALID,
                "out of range for an allocation of 64",
                aclnnNeg(workspace, size, executor, card.stream)
            );
        }
        let executor = plan_neg_of(&card, card.tensor(low)).1;
        ok!(card, aclrtFree(low));
        fails!(card, INVALID, "freed", aclnnNeg(null_mut(), 0, executor, card.stream));
    }
}

#[test]
fn tensors_must_be_in_this_devices_memory() {
    let card = Card::new(options().strict(true).devices(2));
    ok!(card, aclrtSetDevice(1));
    let elsewhere = card.vector(1.0);
    ok!(card, aclrtSetCurrentContext(card.context));
    for data in [elsewhere, card.pinned(1.0)] {
        let executor = plan_neg_of(&card, card.tensor(data)).1;
        caught!(card, INVALID, "not in the memory of device 0", aclnnNeg(null_mut(), 0, executor, card.stream));
    }
    ok!(card, aclrtResetDevice(1));
}

#[test]
fn a_pointer_moved_to_make_a_slice_is_refused_and_an_offset_is_not() {
    let card = Card::strict();
    let (buffer, out) = (card.malloc(2 * BYTES), card.tensor(card.malloc(BYTES)));
    let (mut size, mut executor) = (0, null_mut());
    let moved = card.tensor(buffer.wrapping_byte_add(4));
    fails!(card, INVALID, "32", aclnnNegGetWorkspaceSize(moved, out, &mut size, &mut executor));
    let (size, executor) = card.plan_neg(card.view(buffer, ACL_FLOAT, LEN as i64, 1, 1), out);
    ok!(card, aclnnNeg(card.malloc(size as usize + 1), size, executor, card.stream));
}

#[test]
fn a_workspace_must_be_there_large_enough_and_apart() {
    let card = Card::strict();
    let (x, small, stream) = (card.malloc(1 << 16), card.malloc(32), card.stream);
    let size = plan_strided(&card, x).0;
    let plan = || plan_strided(&card, x).1;
    caught!(card, ACLNN_ERR_PARAM_NULLPTR, "workspace is NULL", aclnnNeg(null_mut(), size, plan(), stream));
    caught!(card, INVALID, "the workspace has 32 bytes", aclnnNeg(small, 32, plan(), stream));
    caught!(card, INVALID, "workspace: bytes 0..", aclnnNeg(small, size, plan(), stream));
    caught!(card, INVALID, "overlaps", aclnnNeg(x, size, plan(), stream));
}

#[test]
fn a_workspace_is_in_use_until_the_task_has_run_and_then_holds_nans() {
    let card = Card::strict();
    let x = card.malloc(2 * BYTES);
    ok!(card, aclrtMemset(x, 2 * BYTES, 0, 2 * BYTES));
    let (size, executor) = plan_strided(&card, x);
    let workspace = card.malloc(size as usize);
    ok!(card, aclrtMemset(workspace, BYTES, 0, BYTES));
    ok!(card, aclnnNeg(workspace, size, executor, card.stream));
    caught!(card, ACL_ERROR_RT_PARAM_INVALID, "queued work (aclnnNeg)", aclrtFree(workspace));
    card.sync();
    assert!(card.read(workspace).is_nan());
    assert_eq!(card.instance.counters().hidden_copies, 1);
}

#[test]
fn attentions_largest_workspace_ignores_the_lengths_and_cannot_be_launched() {
    let card = Card::strict();
    let tensor = |dtype, dims: &[i64]| {
        let (data, rank) = (card.malloc(4 * dims.iter().product::<i64>() as usize), dims.len() as u64);
        call!(card, aclCreateTensor(dims.as_ptr(), rank, dtype, null(), 0, ACL_FORMAT_ND, dims.as_ptr(), rank, data))
    };
    let cache = || call!(card, aclCreateTensorList(&tensor(ACL_BF16, &[2, 128, 128]).cast_const(), 1));
    let (query, out, table) =
        (tensor(ACL_BF16, &[1, 2, 128]), tensor(ACL_BF16, &[1, 2, 128]), tensor(ACL_INT32, &[1, 2]));
    let (key, value, layout, no) = (cache(), cache(), c"TND".as_ptr().cast_mut(), null());
    let (mut size, mut executor, all) = (0, null_mut(), i32::MAX.into());
    macro_rules! plan {
        ($name:ident, $kv_len:expr) => {{
            let [query_lens, kv_lens] = [1, $kv_len].map(|len| call!(card, aclCreateIntArray(&len, 1)));
            ok!(
                card,
                $name(
                    query,
                    key,
                    value,
                    no,
                    no,
                    query_lens,
                    kv_lens,
                    no,
                    no,
                    no,
                    no,
                    no,
                    no,
                    no,
                    table,
                    no,
                    no,
                    no,
                    no,
                    no,
                    no,
                    no,
                    no,
                    null(),
                    no,
                    no,
                    no,
                    no,
                    no,
                    2,
                    1.0,
                    all,
                    all,
                    layout,
                    1,
                    0,
                    0,
                    128,
                    0,
                    false,
                    0,
                    0,
                    0,
                    out,
                    no,
                    &mut size,
                    &mut executor,
                )
            );
            size
        }};
    }
    let needed = plan!(aclnnFusedInferAttentionScoreV4GetWorkspaceSize, 256);
    let largest = plan!(aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize, -1);
    assert!(largest >= needed && needed > 0);
    let workspace = card.malloc(largest as usize);
    caught!(
        card,
        INVALID,
        "only be destroyed",
        aclnnFusedInferAttentionScoreV4(workspace, largest, executor, card.stream)
    );
}
