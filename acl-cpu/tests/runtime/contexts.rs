//! Instances, devices, contexts and what each thread keeps.

use std::ptr::{null, null_mut};

use acl_cpu::{Instance, Profile};
use acl_sys::*;

use crate::card::*;

#[test]
fn the_table_lacks_only_the_operators_that_the_profile_does() {
    for &profile in Profile::ALL {
        let mut expected = Vec::new();
        for operator in Operator::ALL.iter().filter(|&&operator| !profile.offers(operator)) {
            expected.extend([operator.to_string(), format!("{operator}GetWorkspaceSize")]);
        }
        if !profile.offers(Operator::FusedInferAttentionScoreV4) {
            expected.push("aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize".into());
        }
        let mut missing = Instance::new(options().profile(profile)).api().missing();
        missing.sort();
        expected.sort();
        assert_eq!(missing, expected);
    }
}

#[test]
fn init_comes_first_and_a_repeat_has_its_own_status() {
    let card = Card::strict();
    fails!(card, ACL_ERROR_REPEAT_INITIALIZE, "aclInit", aclInit(null()));
    fails!(card, ACL_ERROR_RT_INVALID_DEVICEID, "no device 1", aclrtSetDevice(1));
    assert!(card.instance.violations().is_empty());
    Instance::new(options()).select();
    fails!(card, ACL_ERROR_UNINITIALIZE, "aclInit has not been called", aclrtSetDevice(0));
}

#[test]
fn a_thread_without_a_context_is_refused_and_the_owner_hears_of_it() {
    let card = Card::strict();
    let buffer = card.malloc(BYTES).expose_provenance();
    on_new_thread(|| {
        let (card, buffer) = (&card, std::ptr::with_exposed_provenance_mut(buffer));
        caught!(card, ACL_ERROR_RT_CONTEXT_NULL, "aclrtFree: this thread has no context", aclrtFree(buffer));
        caught!(card, ACL_ERROR_RT_CONTEXT_NULL, "aclrtSynchronizeStream", aclrtSynchronizeStream(card.stream));
        ok!(card, aclrtSetCurrentContext(card.context));
        ok!(card, aclrtFree(buffer));
    });
    assert_eq!(card.instance.violations().len(), 2);
}

#[test]
fn a_context_alone_leads_to_its_instance() {
    let (strict, relaxed) = (Card::strict(), Card::relaxed());
    ok!(strict, aclrtSetCurrentContext(strict.context));
    strict.malloc(100);
    assert_eq!([&strict, &relaxed].map(|card| card.instance.counters().device_allocations), [1, 0]);
    caught!(strict, ACL_ERROR_RT_INVALID_HANDLE, "another instance", aclrtSynchronizeStream(relaxed.stream));
}

#[test]
fn a_stream_belongs_to_its_context() {
    let card = Card::strict();
    let mut other = null_mut();
    ok!(card, aclrtCreateContext(&mut other, 0));
    caught!(card, ACL_ERROR_RT_STREAM_CONTEXT, "another context", aclrtSynchronizeStream(card.stream));
    ok!(card, aclrtDestroyContext(other));
    fails!(card, ACL_ERROR_RT_CONTEXT_NULL, "already destroyed", aclrtSetCurrentContext(other));
}

#[test]
fn set_and_reset_are_counted_and_the_last_reset_reaches_every_thread() {
    let card = Card::strict();
    ok!(card, aclrtSetDevice(0));
    ok!(card, aclrtResetDevice(0));
    card.sync();
    on_new_thread(|| {
        let card = &card;
        ok!(card, aclrtSetCurrentContext(card.context));
        ok!(card, aclrtResetDevice(0));
    });
    caught!(card, ACL_ERROR_RT_CONTEXT_NULL, "context was destroyed", aclrtSynchronizeDevice());
    caught!(card, ACL_ERROR_RT_CONTEXT_NULL, "reset more often", aclrtResetDevice(0));
}

#[test]
fn error_text_is_per_thread_and_cleared_by_reading() {
    let card = Card::relaxed();
    assert_ne!(call!(card, aclrtFree(null_mut())), 0);
    on_new_thread(|| assert_eq!(card.message(), ""));
    assert_eq!(card.message(), "aclrtFree: the address is NULL");
    assert_eq!(card.message(), "");
}

#[test]
fn null_results_and_wrong_handles_are_errors() {
    let card = Card::strict();
    caught!(card, ACL_ERROR_INVALID_PARAM, "NULL", aclrtCreateStream(null_mut()));
    caught!(card, ACL_ERROR_RT_INVALID_HANDLE, "is not an aclrtStream", aclrtSynchronizeStream(card.event()));
    let stale = card.new_stream();
    ok!(card, aclrtDestroyStream(stale));
    card.new_stream();
    caught!(card, ACL_ERROR_RT_INVALID_HANDLE, "already destroyed", aclrtDestroyStream(stale));
}

#[test]
fn leaks_are_listed_before_and_after_a_reset() {
    let card = Card::strict();
    let (x, out) = (card.tensor(card.vector(1.0)), card.tensor(card.malloc(BYTES)));
    card.pinned(0.0);
    card.plan_neg(x, out);
    card.event();
    card.capture(|| {});
    call!(card, aclCreateTensorList(&out.cast_const(), 1));
    call!(card, aclCreateIntArray(&7, 1));
    let expected = [
        "a graph on device 0",
        "a pinned allocation of 64 bytes",
        "a stream on device 0",
        "an aclIntArray of length 1",
        "an aclOpExecutor of aclnnNeg",
        "an aclTensor of shape [16]",
        "an aclTensorList of length 1",
        "an allocation of 64 bytes on device 0",
        "an event on device 0",
    ];
    let leaks = || card.instance.leaks().into_iter().collect::<std::collections::BTreeSet<_>>();
    assert_eq!(Vec::from_iter(leaks()), expected);
    ok!(card, aclrtResetDevice(0));
    assert_eq!(Vec::from_iter(leaks()), expected);
    assert_eq!(card.instance.counters().bytes_in_use, 0);
}

#[test]
fn a_tidy_program_leaks_nothing_and_is_counted() {
    in_both_modes(|card| {
        let (x, out) = (card.vector(1.0), card.malloc(100));
        let graph = card.capture(|| card.neg(x, out, card.stream));
        ok!(card, aclmdlRIExecuteAsync(graph, card.stream));
        card.add(x, 1.0, card.stream);
        card.sync();
        ok!(card, aclmdlRIDestroy(graph));
        ok!(card, aclrtFree(x));
        ok!(card, aclrtFree(out));
        ok!(card, aclrtDestroyStream(card.stream));
        assert_eq!(card.instance.leaks(), [""; 0]);
        let counters = card.instance.counters();
        assert_eq!((counters.operator_launches, counters.graph_replays, counters.synchronizations), (2, 1, 1));
        assert_eq!((counters.device_allocations, counters.bytes_in_use, counters.peak_bytes), (2, 0, 96 + 160));
    });
}
