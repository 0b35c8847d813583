//! Ordering between streams, and timing.

use std::ptr::null_mut;
use std::time::Duration;

use acl_sys::*;

use crate::card::*;

fn is_complete(card: &Card, event: aclrtEvent) -> bool {
    let mut status = u32::MAX;
    ok!(card, aclrtQueryEventStatus(event, &mut status));
    status == ACL_EVENT_RECORDED_STATUS_COMPLETE
}

#[test]
fn a_wait_binds_to_the_latest_record_and_outlives_the_event() {
    in_both_modes(|card| {
        let (x, y, other, event) = (card.vector(0.0), card.malloc(BYTES), card.new_stream(), card.event());
        let first_gate = card.gate(other);
        card.add(x, 1.0, other);
        ok!(card, aclrtRecordEvent(event, other));
        ok!(card, aclrtStreamWaitEvent(card.stream, event));
        card.neg(x, y, card.stream);
        let second_gate = card.gate(other);
        ok!(card, aclrtRecordEvent(event, other));
        ok!(card, aclrtDestroyEvent(event));

        fails!(card, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, "timed out", aclrtSynchronizeStreamWithTimeout(card.stream, 5));
        card.open(first_gate);
        card.sync();
        assert_eq!(card.read(y), -1.0);
        card.open(second_gate);
    });
}

#[test]
fn waiting_for_an_event_runs_nothing_behind_it_in_strict_mode() {
    let card = Card::strict();
    let (x, y, event) = (card.vector(0.0), card.vector(0.0), card.event());
    card.add(x, 1.0, card.stream);
    ok!(card, aclrtRecordEvent(event, card.stream));
    card.add(y, 1.0, card.stream);
    ok!(card, aclrtSynchronizeEvent(event));
    ok!(card, aclrtFree(x));
    caught!(card, ACL_ERROR_RT_PARAM_INVALID, "queued work", aclrtFree(y));
}

#[test]
fn an_event_is_pending_until_its_stream_gets_there() {
    in_both_modes(|card| {
        let (event, mut classic) = (card.event(), null_mut());
        ok!(card, aclrtCreateEvent(&mut classic));
        assert!(is_complete(card, event) && !is_complete(card, classic));
        let gate = card.gate(card.stream);
        ok!(card, aclrtRecordEvent(event, card.stream));
        assert!(!is_complete(card, event));
        fails!(card, ACL_ERROR_RT_EVENT_SYNC_TIMEOUT, "timed out", aclrtSynchronizeEventWithTimeout(event, 5));
        card.open(gate);
        ok!(card, aclrtSynchronizeEvent(event));
        assert!(is_complete(card, event));
    });
}

#[test]
fn a_fault_reaches_the_first_event_behind_it() {
    in_both_modes(|card| {
        let (before, after) = (card.event(), card.event());
        ok!(card, aclrtRecordEvent(before, card.stream));
        card.gather(card.vector(1.0), card.stream);
        ok!(card, aclrtRecordEvent(after, card.stream));
        while !is_complete(card, after) {
            std::thread::yield_now();
        }
        ok!(card, aclrtSynchronizeEvent(before));
        fails!(card, ACL_ERROR_RT_VECTOR_CORE_EXCEPTION, "aclnnIndexSelect", aclrtSynchronizeEvent(after));
    });
}

#[test]
fn elapsed_time_is_between_the_records_on_the_stream() {
    in_both_modes(|card| {
        let (start, end, mut millis) = (card.event(), card.event(), 0.0);
        ok!(card, aclrtRecordEvent(start, card.stream));
        let gate = card.gate(card.stream);
        ok!(card, aclrtRecordEvent(end, card.stream));
        ok!(card, aclrtSynchronizeEvent(start));
        std::thread::sleep(Duration::from_millis(10));
        card.open(gate);
        card.sync();
        ok!(card, aclrtEventElapsedTime(&mut millis, start, end));
        assert!(millis >= 10.0, "{millis}");
    });
}

#[test]
fn an_event_does_only_what_its_flags_allow() {
    let card = Card::strict();
    let (event, mut untimed, mut unwaitable) = (card.event(), null_mut(), null_mut());
    ok!(card, aclrtCreateEventExWithFlag(&mut untimed, ACL_EVENT_SYNC));
    ok!(card, aclrtCreateEventExWithFlag(&mut unwaitable, ACL_EVENT_TIME_LINE));
    ok!(card, aclrtRecordEvent(event, card.stream));
    let (no_time, invalid) = (ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID, ACL_ERROR_RT_PARAM_INVALID);
    caught!(card, no_time, "has not completed", aclrtEventElapsedTime(&mut 0.0, event, event));
    caught!(card, no_time, "ACL_EVENT_TIME_LINE", aclrtEventElapsedTime(&mut 0.0, untimed, event));
    caught!(card, invalid, "ACL_EVENT_SYNC", aclrtStreamWaitEvent(card.stream, unwaitable));
    caught!(card, ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "cannot be reset", aclrtResetEvent(event, card.stream));
    caught!(card, invalid, "goes alone", aclrtCreateEventWithFlag(&mut untimed, ACL_EVENT_EXTERNAL | ACL_EVENT_SYNC));
}

#[test]
fn an_external_event_that_nothing_records_is_a_deadlock_not_a_hang() {
    let card = Card::new(options().strict(true).deadlock_timeout(Duration::from_millis(20)));
    card.gate(card.stream);
    caught!(card, ACL_ERROR_RT_WAIT_TIMEOUT, "deadlock", aclrtSynchronizeStream(card.stream));
}

#[test]
fn a_blocked_stream_that_no_host_waits_for_is_no_deadlock() {
    let card = Card::new(options().deadlock_timeout(Duration::from_millis(20)));
    let gate = card.gate(card.stream);
    std::thread::sleep(Duration::from_millis(120));
    // Waiting for the record keeps the next wait from starting the clock.
    card.open(gate);
    ok!(card, aclrtSynchronizeEvent(gate));
    card.sync();
}
