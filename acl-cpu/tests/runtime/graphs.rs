//! Capture, replay and task updates.

use std::ptr::null_mut;
use std::time::Duration;

use acl_sys::*;

use crate::card::*;

const INVALID: i32 = ACL_ERROR_RT_PARAM_INVALID;
const INVALIDATED: i32 = ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED;
const GLOBAL: aclmdlRICaptureMode = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;
const THREAD_LOCAL: aclmdlRICaptureMode = ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL;
const RELAXED: aclmdlRICaptureMode = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;

/// A graph in the shape of a decode step: each layer waits for its event, then adds an amount that can be updated.
struct Step<'a> {
    card: &'a Card,
    x: Ptr,
    /// The indices of a gather at the start of the graph.
    index: Ptr,
    graph: aclmdlRI,
    layers: Vec<(aclrtEvent, aclrtTaskGrp)>,
    updates: aclrtStream,
}

impl<'a> Step<'a> {
    fn new(card: &'a Card) -> Self {
        let (x, index, mut layers) = (card.vector(0.0), card.vector(0.0), Vec::new());
        let graph = card.capture(|| {
            card.gather(index, card.stream);
            for _ in 0..3 {
                let gate = card.gate(card.stream);
                layers.push((gate, group(card, || card.add(x, 1000.0, card.stream))));
            }
        });
        Self { card, x, index, graph, layers, updates: card.new_stream() }
    }

    fn launch(&self, amount: f32) {
        ok!(self.card, aclmdlRIExecuteAsync(self.graph, self.card.stream));
        for &(gate, group) in &self.layers {
            update(self.card, self.updates, group, || self.card.add(self.x, amount, self.updates));
            ok!(self.card, aclrtRecordEvent(gate, self.updates));
        }
    }
}

fn group(card: &Card, queue: impl FnOnce()) -> aclrtTaskGrp {
    let mut group = null_mut();
    ok!(card, aclmdlRICaptureTaskGrpBegin(card.stream));
    queue();
    ok!(card, aclmdlRICaptureTaskGrpEnd(card.stream, &mut group));
    group
}

fn update(card: &Card, stream: aclrtStream, group: aclrtTaskGrp, queue: impl FnOnce()) {
    ok!(card, aclmdlRICaptureTaskUpdateBegin(stream, group));
    queue();
    ok!(card, aclmdlRICaptureTaskUpdateEnd(stream));
}

/// Commits `misuse` during a capture, which must then end without a graph and leave the stream usable.
fn dooms_a_capture(card: &Card, mode: aclmdlRICaptureMode, misuse: impl FnOnce()) {
    ok!(card, aclmdlRICaptureBegin(card.stream, mode));
    misuse();
    fails!(card, INVALIDATED, "invalidated", aclmdlRICaptureEnd(card.stream, &mut null_mut()));
    card.sync();
}

#[test]
fn capture_runs_nothing_and_each_replay_reads_memory_afresh() {
    in_both_modes(|card| {
        let (x, staging) = (card.vector(0.0), card.pinned(1.0));
        let graph = card.capture(|| {
            card.upload(x, staging);
            card.add(x, 0.5, card.stream);
        });
        card.sync();
        assert_eq!(card.read(x), 0.0);
        for input in [2.0, 7.0] {
            refill(staging, input);
            ok!(card, aclmdlRIExecuteAsync(graph, card.stream));
            card.sync();
            assert_eq!(card.read(x), input + 0.5);
        }
    });
}

#[test]
fn a_replay_stalls_until_each_layer_is_updated() {
    in_both_modes(|card| {
        let (step, mut expected) = (Step::new(card), 0.0);
        for amount in 1..=200 {
            step.launch(amount as f32);
            card.sync();
            expected += 3.0 * amount as f32;
            assert_eq!(card.read(step.x), expected);
        }
    });
}

#[test]
fn an_event_can_keep_updates_behind_the_last_replay_in_place_of_a_synchronisation() {
    in_both_modes(|card| {
        let (step, replayed) = (Step::new(card), card.event());
        for amount in 1..=100 {
            ok!(card, aclrtStreamWaitEvent(step.updates, replayed));
            step.launch(amount as f32);
            ok!(card, aclrtRecordEvent(replayed, card.stream));
        }
        card.sync();
        assert_eq!(card.read(step.x), 3.0 * 5050.0);
    });
}

#[test]
fn an_update_takes_effect_when_its_stream_gets_to_it() {
    let card = Card::strict();
    let (x, updates, mut handle) = (card.vector(0.0), card.new_stream(), null_mut());
    let graph = card.capture(|| handle = group(&card, || card.add(x, 1.0, card.stream)));
    update(&card, updates, handle, || card.add(x, 10.0, updates));
    for expected in [1.0, 11.0] {
        ok!(card, aclmdlRIExecuteAsync(graph, card.stream));
        card.sync();
        ok!(card, aclrtSynchronizeStream(updates));
        assert_eq!(card.read(x), expected);
    }
}

#[test]
fn a_fault_in_a_replay_leaves_the_graph_usable() {
    in_both_modes(|card| {
        let step = Step::new(card);
        ok!(card, aclrtMemset(step.index, BYTES, 0x7f, BYTES));
        step.launch(1.0);
        fails!(card, ACL_ERROR_RT_MODEL_EXECUTE, "replay: aclnnIndexSelect", aclrtSynchronizeStream(card.stream));
        ok!(card, aclrtMemset(step.index, BYTES, 0, BYTES));
        step.launch(2.0);
        card.sync();
        assert_eq!(card.read(step.x), 6.0);
    });
}

#[test]
fn a_replay_without_its_records_is_a_deadlock_not_a_hang() {
    let card = Card::new(options().strict(true).deadlock_timeout(Duration::from_millis(20)));
    ok!(card, aclmdlRIExecuteAsync(Step::new(&card).graph, card.stream));
    caught!(card, ACL_ERROR_RT_MODEL_EXECUTE, "deadlock", aclrtSynchronizeStream(card.stream));
}

#[test]
fn updates_that_overtake_the_last_replay_are_caught() {
    let card = Card::new(options().strict(true).deadlock_timeout(Duration::from_millis(20)));
    let step = Step::new(&card);
    step.launch(1.0);
    step.launch(2.0);
    caught!(card, INVALID, "one record is lost", aclrtSynchronizeStream(step.updates));
}

#[test]
fn a_staging_buffer_refilled_under_a_queued_replay_is_caught() {
    let card = Card::strict();
    let (x, staging) = (card.vector(0.0), card.pinned(1.0));
    ok!(card, aclmdlRIExecuteAsync(card.capture(|| card.upload(x, staging)), card.stream));
    refill(staging, 2.0);
    caught!(card, INVALID, "the host overwrote", aclrtSynchronizeStream(card.stream));
}

#[test]
fn what_a_graph_uses_must_outlive_it() {
    let card = Card::strict();
    let step = Step::new(&card);
    let (gate, group) = step.layers[0];
    caught!(card, INVALID, "a graph (aclnnInplaceAdds) still uses", aclrtFree(step.x));
    caught!(card, INVALID, "a graph still waits", aclrtDestroyEvent(gate));
    step.launch(1.0);
    ok!(card, aclmdlRIDestroy(step.graph));
    assert_eq!(card.read(step.x), 3.0, "destroying a graph waits for its replays");
    ok!(card, aclrtFree(step.x));
    let stale = ACL_ERROR_RT_INVALID_HANDLE;
    caught!(card, stale, "aclmdlRI was already destroyed", aclmdlRIExecuteAsync(step.graph, card.stream));
    caught!(card, stale, "aclrtTaskGrp was already destroyed", aclmdlRICaptureTaskUpdateBegin(step.updates, group));
}

#[test]
fn a_replay_over_freed_memory_fails_without_strict_mode() {
    let card = Card::relaxed();
    let step = Step::new(&card);
    ok!(card, aclrtFree(step.index));
    step.launch(1.0);
    fails!(card, ACL_ERROR_RT_MODEL_EXECUTE, "freed before it ran", aclrtSynchronizeStream(card.stream));
}

#[test]
fn waiting_and_querying_are_forbidden_during_capture() {
    let card = Card::strict();
    let (stream, event, captured) = (card.stream, card.event(), ACL_ERROR_RT_STREAM_CAPTURED);
    dooms_a_capture(&card, RELAXED, || caught!(card, captured, "SynchronizeStream", aclrtSynchronizeStream(stream)));
    dooms_a_capture(&card, RELAXED, || caught!(card, captured, "StreamQuery", aclrtStreamQuery(stream, &mut 0)));
    dooms_a_capture(&card, RELAXED, || caught!(card, captured, "SynchronizeDevice", aclrtSynchronizeDevice()));
    dooms_a_capture(&card, RELAXED, || {
        ok!(card, aclrtRecordEvent(event, stream));
        caught!(card, ACL_ERROR_RT_EVENT_CAPTURED, "during its capture", aclrtSynchronizeEvent(event));
    });
}

#[test]
fn the_capture_mode_decides_who_may_copy_synchronously() {
    let card = &Card::strict();
    let address = card.vector(0.0).addr();
    let fill = || call!(card, aclrtMemset(std::ptr::without_provenance_mut(address), BYTES, 0, BYTES));
    let fill_elsewhere = |expected| {
        on_new_thread(|| {
            ok!(card, aclrtSetCurrentContext(card.context));
            assert_eq!(fill(), expected);
        })
    };
    let forbidden = ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT;
    dooms_a_capture(card, GLOBAL, || fill_elsewhere(forbidden));
    dooms_a_capture(card, THREAD_LOCAL, || card.assert_failed(fill(), forbidden, "forbidden during a capture"));
    card.capture(|| {
        fill_elsewhere(ACL_SUCCESS);
        let mut mode = RELAXED;
        ok!(card, aclmdlRICaptureThreadExchangeMode(&mut mode));
        assert_eq!((fill(), mode), (ACL_SUCCESS, GLOBAL));
    });
    assert_eq!(card.instance.violations().len(), 2);
}

#[test]
fn pageable_memory_is_refused_during_capture() {
    let card = Card::strict();
    let (x, host, kind) = (card.malloc(BYTES), [0u8; BYTES], ACL_MEMCPY_HOST_TO_DEVICE);
    let blocked = ACL_ERROR_RT_CAPTURE_MODE_BLOCK_ASYNC;
    for (stream, status) in [(card.stream, INVALID), (card.new_stream(), blocked)] {
        dooms_a_capture(&card, THREAD_LOCAL, || {
            caught!(card, status, "capture", aclrtMemcpyAsync(x, BYTES, host.as_ptr().cast(), BYTES, kind, stream));
        });
    }
}

#[test]
fn a_capture_has_one_stream_and_one_thread() {
    let card = &Card::strict();
    caught!(card, ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "NULL stream", aclmdlRICaptureBegin(null_mut(), GLOBAL));
    caught!(card, ACL_ERROR_RT_STREAM_NOT_CAPTURED, "not being", aclmdlRICaptureEnd(card.stream, &mut null_mut()));
    card.capture(|| {
        caught!(card, ACL_ERROR_RT_STREAM_CAPTURED, "already", aclmdlRICaptureBegin(card.stream, GLOBAL));
        on_new_thread(|| {
            ok!(card, aclrtSetCurrentContext(card.context));
            let wrong_thread = ACL_ERROR_RT_STREAM_CAPTURE_WRONG_THREAD;
            caught!(card, wrong_thread, "thread that began", aclmdlRICaptureEnd(card.stream, &mut null_mut()));
        });
    });
}

#[test]
fn a_second_stream_joins_a_capture_by_an_event_and_must_return() {
    let card = Card::strict();
    let (x, y, side, event) = (card.vector(1.0), card.malloc(BYTES), card.new_stream(), card.event());
    let link = |from, to| {
        ok!(card, aclrtRecordEvent(event, from));
        ok!(card, aclrtStreamWaitEvent(to, event));
    };
    let graph = card.capture(|| {
        link(card.stream, side);
        card.add(x, 1.0, side);
        link(side, card.stream);
        card.neg(x, y, card.stream);
    });
    ok!(card, aclmdlRIExecuteAsync(graph, card.stream));
    card.sync();
    assert_eq!(card.read(y), -2.0);

    ok!(card, aclmdlRICaptureBegin(card.stream, THREAD_LOCAL));
    link(card.stream, side);
    link(side, card.stream);
    card.add(x, 1.0, side);
    caught!(card, ACL_ERROR_RT_STREAM_UNJOINED, "has not waited", aclmdlRICaptureEnd(card.stream, &mut null_mut()));

    ok!(card, aclrtRecordEvent(event, side));
    dooms_a_capture(&card, THREAD_LOCAL, || {
        caught!(card, ACL_ERROR_RT_CAPTURE_DEPENDENCY, "outside the capture", aclrtStreamWaitEvent(card.stream, event));
    });
}

#[test]
fn a_task_group_holds_only_operators_and_an_update_must_match_it() {
    let card = Card::strict();
    let Step { x, layers, updates, .. } = Step::new(&card);
    let (y, group) = (card.malloc(BYTES), layers[0].1);
    let mismatches: [&dyn Fn(); 3] =
        [&|| {}, &|| card.neg(x, y, updates), &|| (0..2).for_each(|_| card.add(x, 1.0, updates))];
    for queue in mismatches {
        ok!(card, aclmdlRICaptureTaskUpdateBegin(updates, group));
        queue();
        caught!(card, ACL_ERROR_RT_INTERNAL_ERROR, "holds [aclnnInplaceAdds]", aclmdlRICaptureTaskUpdateEnd(updates));
    }
    caught!(card, ACL_ERROR_STREAM_TASK_GROUP_STATUS, "no task update", aclmdlRICaptureTaskUpdateEnd(updates));
    dooms_a_capture(&card, THREAD_LOCAL, || {
        caught!(
            card,
            ACL_ERROR_RT_STREAM_CAPTURED,
            "not capturing",
            aclmdlRICaptureTaskUpdateBegin(card.stream, group)
        );
        ok!(card, aclmdlRICaptureTaskGrpBegin(card.stream));
        let interrupted = ACL_ERROR_STREAM_TASK_GROUP_INTR;
        caught!(card, interrupted, "only operators", aclrtMemsetAsync(x, BYTES, 0, BYTES, card.stream));
    });
}
