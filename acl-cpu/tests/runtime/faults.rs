//! Injected faults.

use std::ptr::null_mut;

use acl_cpu::Fault;
use acl_sys::*;

use crate::card::{BYTES, Card, in_both_modes, options};

fn try_malloc(card: &Card) -> aclError {
    let mut buffer = null_mut();
    let status = call!(card, aclrtMalloc(&mut buffer, BYTES, ACL_MEM_MALLOC_HUGE_FIRST));
    assert_eq!(buffer.is_null(), status != ACL_SUCCESS);
    status
}

#[test]
fn a_fault_strikes_once_or_until_it_is_cancelled_and_only_its_instance() {
    const FULL: aclError = ACL_ERROR_RT_MEMORY_ALLOCATION;
    let card = Card::strict();
    card.instance.inject(Fault::call("aclrtMalloc").after(1)).unwrap();
    assert_eq!([(); 3].map(|()| try_malloc(&card)), [0, FULL, 0]);

    let lasting = card.instance.inject(Fault::call("aclrtMall*").after(1).lasting().status(7)).unwrap();
    assert_eq!([(); 3].map(|()| try_malloc(&card)), [0, 7, 7]);
    assert_eq!(card.message(), "aclrtMalloc: an injected fault");
    assert_eq!(try_malloc(&Card::strict()), 0);
    ok!(card, aclrtSetCurrentContext(card.context));
    lasting.cancel();
    assert_eq!((try_malloc(&card), lasting.matches(), lasting.failures()), (0, 3, 2));
    assert_eq!(card.instance.violations(), [""; 0]);
}

#[test]
fn a_fault_can_be_one_devices() {
    let first = Card::new(options().devices(2));
    first.instance.inject(Fault::call("aclrtMalloc").on_device(1)).unwrap();
    assert_eq!(try_malloc(&first), 0);
    assert_ne!(try_malloc(&Card::on_device(first.instance.clone(), 1)), 0);
}

#[test]
fn a_tasks_fault_surfaces_at_the_next_wait() {
    in_both_modes(|card| {
        let mut buffer = null_mut();
        ok!(card, aclrtMalloc(&mut buffer, BYTES, ACL_MEM_MALLOC_HUGE_FIRST));
        card.instance.inject(Fault::task("*")).unwrap();
        ok!(card, aclrtMemsetAsync(buffer, BYTES, 0, BYTES, card.stream));
        let text = "aclrtMemsetAsync: an injected fault";
        fails!(card, ACL_ERROR_RT_AICORE_EXCEPTION, text, aclrtSynchronizeStream(card.stream));
        ok!(card, aclrtSynchronizeStream(card.stream));
    });
}

#[test]
fn a_capture_whose_end_fails_is_over() {
    in_both_modes(|card| {
        card.instance.inject(Fault::call("aclmdlRICaptureEnd")).unwrap();
        ok!(card, aclmdlRICaptureBegin(card.stream, ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL));
        fails!(card, ACL_ERROR_RT_INTERNAL_ERROR, "injected", aclmdlRICaptureEnd(card.stream, &mut null_mut()));
        ok!(card, aclrtSynchronizeStream(card.stream));
        assert_eq!(card.instance.leaks(), ["a stream on device 0"]);
    });
}

#[test]
fn a_fault_that_could_not_strike_or_would_feign_success_is_refused() {
    let card = Card::strict();
    for (fault, reason) in [
        (Fault::call("aclrtMaloc"), "no function's C name"),
        (Fault::task("aclrtMalloc"), "queues a task"),
        (Fault::call("aclrtMallocHost").status(0), "success"),
        (Fault::call("*").on_device(1), "device"),
    ] {
        let error = card.instance.inject(fault).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}
