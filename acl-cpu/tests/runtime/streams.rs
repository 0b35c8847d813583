//! Ordering, waiting and faults.

use std::ptr::null_mut;
use std::time::Duration;

use acl_sys::*;

use crate::card::*;

const FAULT: i32 = ACL_ERROR_RT_VECTOR_CORE_EXCEPTION;

fn is_idle(card: &Card) -> bool {
    let mut status = ACL_STREAM_STATUS_RESERVED;
    ok!(card, aclrtStreamQuery(card.stream, &mut status));
    status == ACL_STREAM_STATUS_COMPLETE
}

#[test]
fn tasks_run_in_order() {
    in_both_modes(|card| {
        let (a, b) = (card.vector(0.0), card.malloc(BYTES));
        for round in 1..=500 {
            card.add(a, 3.0, card.stream);
            card.neg(a, b, card.stream);
            card.add(b, 1.0, card.stream);
            card.neg(b, a, card.stream);
            if round % 50 == 0 {
                card.sync();
            }
        }
        assert_eq!(card.read(a), 1000.0);
    });
}

#[test]
fn work_runs_without_being_waited_for() {
    let card = Card::relaxed();
    let x = card.vector(0.0);
    card.add(x, 1.0, card.stream);
    while !is_idle(&card) {
        std::thread::yield_now();
    }
    assert_eq!(card.read(x), 1.0);
}

#[test]
fn strict_mode_defers_work_until_a_query_asks_for_it() {
    let card = Card::strict();
    let x = card.vector(0.0);
    card.add(x, 1.0, card.stream);
    std::thread::sleep(Duration::from_millis(20));
    assert!(!is_idle(&card));
    while !is_idle(&card) {
        std::thread::yield_now();
    }
    assert_eq!(card.read(x), 1.0);
}

#[test]
fn strict_mode_shows_a_missing_event_between_streams() {
    let card = Card::strict();
    let (x, y, z, other) = (card.vector(1.0), card.malloc(BYTES), card.malloc(BYTES), card.new_stream());
    card.neg(x, y, other);
    card.neg(y, z, card.stream);
    card.sync();
    assert!(card.read(z).is_nan());
}

#[test]
fn a_synchronisation_can_time_out_and_be_repeated() {
    in_both_modes(|card| {
        let gate = card.gate(card.stream);
        fails!(card, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, "timed out", aclrtSynchronizeStreamWithTimeout(card.stream, 5));
        card.open(gate);
        ok!(card, aclrtSynchronizeStreamWithTimeout(card.stream, -1));
    });
    let card = Card::strict();
    caught!(card, ACL_ERROR_RT_PARAM_INVALID, "time-out is 0", aclrtSynchronizeStreamWithTimeout(card.stream, 0));
}

#[test]
fn destroying_a_stream_and_synchronising_the_device_wait_for_work() {
    in_both_modes(|card| {
        let (x, y, other) = (card.vector(0.0), card.vector(0.0), card.new_stream());
        card.add(x, 1.0, other);
        ok!(card, aclrtDestroyStream(other));
        card.add(x, 1.0, null_mut());
        card.add(y, 5.0, card.stream);
        ok!(card, aclrtSynchronizeDevice());
        assert_eq!((card.read(x), card.read(y)), (2.0, 5.0));
    });
}

#[test]
fn a_bad_index_surfaces_once_at_the_next_synchronisation_and_the_stream_carries_on() {
    in_both_modes(|card| {
        let x = card.vector(0.0);
        card.gather(card.vector(1.0), card.stream);
        card.add(x, 1.0, card.stream);
        fails!(card, FAULT, "aclnnIndexSelect", aclrtSynchronizeStream(card.stream));
        card.sync();
        assert_eq!(card.read(x), 1.0);
    });
}

#[test]
fn stop_on_failure_stops_the_whole_context() {
    in_both_modes(|card| {
        ok!(card, aclrtSetStreamFailureMode(card.stream, ACL_STOP_ON_FAILURE));
        let (x, bad, gate) = (card.vector(0.0), card.vector(1.0), card.gate(card.stream));
        card.gather(bad, card.stream);
        card.add(x, 1.0, card.stream);
        card.open(gate);
        for _ in 0..2 {
            fails!(card, FAULT, "aclnnIndexSelect", aclrtSynchronizeStream(card.stream));
        }
        assert_eq!(card.read(x), 0.0);
        fails!(card, FAULT, "aclnnIndexSelect", aclrtMemsetAsync(x, BYTES, 0, BYTES, card.new_stream()));
    });
    let card = Card::strict();
    ok!(card, aclrtSetStreamFailureMode(card.stream, ACL_STOP_ON_FAILURE));
    caught!(card, ACL_ERROR_RT_PARAM_INVALID, "only once", aclrtSetStreamFailureMode(card.stream, 0));
}

#[test]
fn streams_and_graphs_draw_on_one_limited_supply() {
    let card = Card::strict();
    let graph = card.capture(|| {});
    for _ in 2..1984 {
        card.new_stream();
    }
    fails!(card, ACL_ERROR_RT_NO_STREAM_RESOURCE, "1984", aclrtCreateStream(&mut null_mut()));
    ok!(card, aclmdlRIDestroy(graph));
    card.new_stream();
}

#[test]
fn each_thread_can_drive_a_device_of_its_own() {
    for strict in [true, false] {
        let card = &Card::new(options().strict(strict).devices(4));
        std::thread::scope(|scope| {
            for device in 0..4 {
                scope.spawn(move || {
                    card.instance.select();
                    ok!(card, aclrtSetDevice(device));
                    let (x, stream) = (card.vector(0.0), card.new_stream());
                    for round in 1..=300 {
                        card.add(x, device as f32, stream);
                        ok!(card, aclrtSynchronizeStream(stream));
                        assert_eq!(card.read(x), (round * device) as f32);
                    }
                    ok!(card, aclrtResetDevice(device));
                });
            }
        });
        assert_eq!(card.instance.violations(), [""; 0]);
    }
}

#[test]
fn a_launch_waits_for_room_once_2013_tasks_are_queued() {
    let card = Card::strict();
    let (x, first) = (card.vector(0.0), card.vector(1.0));
    card.add(first, -2.0, card.stream);
    (1..2013).for_each(|_| card.add(x, 1.0, card.stream));
    caught!(card, ACL_ERROR_RT_PARAM_INVALID, "queued work", aclrtMemset(first, BYTES, 0, BYTES));
    // Strict mode runs only what something waits for.
    card.add(x, 1.0, card.stream);
    assert_eq!(card.read(first), -1.0);
}

#[test]
fn a_long_graph_takes_another_stream_at_its_first_replay() {
    let card = Card::strict();
    let x = card.vector(0.0);
    let graph = card.capture(|| (0..2100).for_each(|_| card.add(x, 1.0, card.stream)));
    let streams: Vec<_> = (2..1984).map(|_| card.new_stream()).collect();
    fails!(card, ACL_ERROR_RT_NO_STREAM_RESOURCE, "1984", aclmdlRIExecuteAsync(graph, card.stream));
    ok!(card, aclrtDestroyStream(streams[0]));
    (0..2).for_each(|_| ok!(card, aclmdlRIExecuteAsync(graph, card.stream)));
    card.sync();
    assert_eq!(card.read(x), 4200.0);
    ok!(card, aclmdlRIDestroy(graph));
    (0..2).for_each(|_| _ = card.new_stream());
}
