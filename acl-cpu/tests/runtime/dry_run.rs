//! Checking and counting with no data.

use std::ffi::CStr;
use std::ptr::null_mut;

use acl_cpu::Options;
use acl_sys::*;

use crate::card::{BYTES, Card, LEN};

const GIB: usize = 1 << 30;
const PAGE: usize = 2 << 20;

fn dry() -> Options {
    Options::default().dry_run(true).strict(true)
}

#[test]
fn sixteen_devices_each_hold_their_chips_memory() {
    let first = Card::new(dry().devices(16));
    let others: Vec<_> = (1..16).map(|device| Card::on_device(first.instance.clone(), device)).collect();
    for card in others.iter().chain([&first]) {
        ok!(card, aclrtSetCurrentContext(card.context));
        let weights = card.malloc(60 * GIB);
        ok!(card, aclrtMemsetAsync(weights, 60 * GIB, 1, 60 * GIB, card.stream));
        card.sync();
        let mut more = null_mut();
        fails!(card, ACL_ERROR_RT_MEMORY_ALLOCATION, "out of memory", aclrtMalloc(&mut more, GIB, 0));
        ok!(card, aclrtFree(card.malloc(GIB / 2)));
    }
    let used: Vec<_> = first.instance.memory_use().iter().map(|used| (used.bytes_in_use, used.peak_bytes)).collect();
    assert_eq!(used, [(60 * GIB + PAGE, 60 * GIB + GIB / 2 + 2 * PAGE); 16]);
}

#[test]
fn calls_are_checked_and_counted_and_downloads_give_zeros() {
    let card = Card::new(dry());
    let (x, out, host) = (card.vector(5.0), card.vector(5.0), card.pinned(5.0));
    let comm = card.join(&card.root_info(), 3, 16).unwrap();
    let graph = card.capture(|| {
        card.neg(x, out, card.stream);
        ok!(card, HcclAllReduce(out, out, LEN as u64, HCCL_DATA_TYPE_FP32, HCCL_REDUCE_SUM, comm, card.stream));
        ok!(card, aclrtMemcpyAsync(host, BYTES, out, BYTES, ACL_MEMCPY_DEVICE_TO_HOST, card.stream));
    });
    ok!(card, aclmdlRIExecuteAsync(graph, card.stream));
    card.sync();
    // SAFETY: the copy into it has run.
    assert_eq!((unsafe { host.cast::<[f32; LEN]>().read() }, card.read(x)), ([0.0; LEN], 0.0));
    let counters = card.instance.counters();
    assert_eq!((counters.operator_launches, counters.collective_calls, counters.collective_bytes), (1, 1, 64));
    assert_eq!(card.instance.violations(), [""; 0]);

    let (mut free, mut total) = (0, 0);
    ok!(card, aclrtGetMemInfo(ACL_HBM_MEM, &mut free, &mut total));
    assert_eq!(total - free, (400 << 20) + counters.bytes_in_use);
    assert_eq!(call!(card, HcclAllGather(x, out, 2, HCCL_DATA_TYPE_FP32, comm, card.stream)), HCCL_E_PARA);
    let too_long = card.view(x, ACL_FLOAT, LEN as i64, 2, 0);
    let executor = card.plan_neg(too_long, card.tensor(out)).1;
    caught!(card, ACLNN_ERR_PARAM_INVALID, "out of range", aclnnNeg(null_mut(), 0, executor, card.stream));
}

#[test]
fn a_chip_has_its_name_and_memory_or_is_refused_by_name() {
    let (card, mut free, mut total) = (Card::new(dry().chip("910b4").unwrap()), 0, 0);
    ok!(card, aclrtGetMemInfo(ACL_HBM_MEM, &mut free, &mut total));
    let name = call!(card, aclrtGetSocName());
    // SAFETY: a static C string.
    assert_eq!((unsafe { CStr::from_ptr(name) }, total), (c"Ascend910B4", 29 * GIB + GIB / 2));
    for (name, problem) in [("Ascend910B", "has no bf16"), ("310P3", "has no bf16"), ("H100", "is not known")] {
        let message = dry().chip(name).unwrap_err().to_string();
        assert!(message.contains(&format!("{name:?} {problem}")) && message.contains("910B3"), "{message}");
    }
}
