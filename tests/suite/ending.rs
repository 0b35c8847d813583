//! Cancelling a request from elsewhere, and shutting an engine down.

use std::thread;

use ascend_llm::{CancelHandle, Engine, Error, FinishReason, Request, Shutdown};

use crate::common::{self, TINY};
use crate::engine::{builder, endless, eventually, greedy, run};

#[track_caller]
fn assert_shut_down<T: std::fmt::Debug>(result: ascend_llm::Result<T>) {
    let error = result.unwrap_err();
    assert!(matches!(&error, Error::EngineStopped { cause, .. } if matches!(**cause, Error::ShutDown)), "{error}");
}

fn cancel_from_another_thread(handle: &CancelHandle) {
    thread::scope(|scope| scope.spawn(|| handle.clone().cancel()).join().unwrap());
}

#[test]
fn a_cancelled_request_keeps_what_it_had_and_frees_its_place() {
    let device = common::device();
    let engine = builder(TINY, &device).kv_blocks(32).max_batch(1).build().unwrap();
    // The stop string never completes, and holds text back each time that it begins.
    let request = Request::text("The capital of France is").temperature(0.0).ignore_eos(true);
    let mut running = engine.submit(request.stop_strings([" Paris. \u{1}"])).unwrap();
    let first = running.next().unwrap().unwrap();
    let waiting = endless(&engine);

    cancel_from_another_thread(&waiting.cancel_handle());
    let never_ran = waiting.wait().unwrap();
    assert_eq!((never_ran.finish_reason, never_ran.token_ids.len()), (FinishReason::Cancelled, 0));

    let handle = running.cancel_handle();
    cancel_from_another_thread(&handle);
    let rest = running.wait().unwrap();
    assert_eq!(rest.finish_reason, FinishReason::Cancelled);
    let ids: Vec<_> = first.token_id().into_iter().chain(rest.token_ids).collect();
    let whole = run(&engine, greedy(Request::text("The capital of France is"), ids.len()));
    assert_eq!((ids, format!("{}{}", first.text(), rest.text)), (whole.token_ids, whole.text));
    eventually(|| engine.stats().used_blocks == 0);

    drop(engine);
    handle.cancel();
}

#[test]
fn cancelling_an_ended_request_touches_no_other() {
    let device = common::device();
    let engine = builder(TINY, &device).build().unwrap();
    let ended = engine.submit(greedy(Request::ids([5]), 1)).unwrap();
    let handle = ended.cancel_handle();
    assert_eq!(ended.wait().unwrap().finish_reason, FinishReason::Length);
    let next = engine.submit(greedy(Request::ids([5]), 20)).unwrap();
    handle.cancel();
    assert_eq!(next.wait().unwrap().token_ids.len(), 20);
}

#[test]
fn a_drain_finishes_waiting_requests_and_frees_every_rank() {
    for ranks in [1, 2] {
        common::with_cpu_devices(common::strict_options(), ranks, |devices, instance| {
            let engine = Engine::builder(TINY).on_devices(devices.to_vec()).kv_blocks(4).max_batch(1).build().unwrap();
            let open: Vec<_> = (0..3).map(|_| engine.submit(greedy(Request::ids([5]), 10)).unwrap()).collect();
            engine.clone().shutdown(Shutdown::Drain).unwrap();

            assert_eq!(instance.counters().bytes_in_use, 0);
            open.into_iter().for_each(|generation| assert_eq!(generation.wait().unwrap().token_ids.len(), 10));
            assert_shut_down(engine.health());
            assert_shut_down(engine.submit(Request::ids([5])));
            assert_shut_down(engine.submit(Request::ids([5]).max_tokens(0)));
            assert_shut_down(engine.score(Request::ids([5, 6])));
            assert_shut_down(engine.reload(TINY));
            engine.shutdown(Shutdown::Abort).unwrap();
        });
    }
}

#[test]
fn an_abort_cuts_a_drain_short_and_releases_whoever_waits() {
    let device = common::cpu_device(common::strict_options());
    let engine = builder(TINY, &device).kv_blocks(32).max_batch(1).max_queue(1).build().unwrap();
    let open = [endless(&engine), endless(&engine)];
    thread::scope(|scope| {
        let blocked = scope.spawn(|| engine.submit_blocking(Request::ids([5])));
        let reload = scope.spawn(|| engine.reload(TINY));
        let drain = scope.spawn(|| engine.shutdown(Shutdown::Drain));
        eventually(|| engine.health().is_err());
        // The queue is full, and will never have room.
        assert_shut_down(engine.submit(Request::ids([5])));
        assert_shut_down(engine.submit_blocking(Request::ids([5])));
        assert_shut_down(engine.score(Request::ids([5, 6])));
        engine.shutdown(Shutdown::Abort).unwrap();
        assert_eq!(device.cpu.as_ref().unwrap().counters().bytes_in_use, 0);
        drain.join().unwrap().unwrap();
        assert_shut_down(blocked.join().unwrap());
        assert_shut_down(reload.join().unwrap());
    });
    open.into_iter().for_each(|generation| assert_shut_down(generation.wait()));
    assert_eq!((engine.stats().running, engine.stats().waiting), (0, 0));
}
