//! HCCL between threads.

use std::ptr::null_mut;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use acl_cpu::Options;
use acl_sys::*;

use crate::card::{Card, LEN, Ptr, options};

const SUM: HcclReduceOp = HCCL_REDUCE_SUM;
const F32: HcclDataType = HCCL_DATA_TYPE_FP32;
const COUNT: u64 = LEN as u64;

impl Card {
    pub fn root_info(&self) -> HcclRootInfo {
        let mut root = HcclRootInfo { internal: [0; _] };
        ok!(self, HcclGetRootInfo(&mut root));
        root
    }

    pub fn join(&self, root: &HcclRootInfo, rank: usize, ranks: u32) -> Result<HcclComm, (HcclResult, String)> {
        let mut comm = null_mut();
        let status = call!(self, HcclCommInitRootInfo(ranks, root, rank as u32, &mut comm));
        if status == HCCL_SUCCESS { Ok(comm) } else { Err((status, self.message())) }
    }

    #[track_caller]
    fn assert_refused(&self, status: HcclResult, expected: HcclResult, text: &str) {
        self.assert_failed(status as i32, expected as i32, text);
    }
}

/// Runs `test` with its rank on a thread for each entry of `devices`.
fn on_devices(options: Options, devices: &[i32], test: impl Fn(&Card, &HcclRootInfo, usize) + Sync) -> Card {
    let first = Card::new(options.devices(devices.len()));
    let (root, test, shared) = (&first.root_info(), &test, &first);
    thread::scope(|scope| {
        for (rank, &device) in devices.iter().enumerate() {
            scope.spawn(move || test(&Card::on_device(shared.instance.clone(), device), root, rank));
        }
    });
    first
}

fn on_pair(options: Options, test: impl Fn(&Card, HcclComm, usize) + Sync) -> Card {
    on_devices(options, &[0, 1], |card, root, rank| test(card, card.join(root, rank, 2).unwrap(), rank))
}

#[test]
fn every_rank_gets_the_reduction_in_rank_order() {
    // In f32, only this order loses the 1.
    let values = [1e8, 1.0, -1e8, 3.0];
    for strict in [true, false] {
        let first = on_devices(options().strict(strict), &[0, 1, 2, 3], |card, root, rank| {
            let (comm, part, out) = (card.join(root, rank, 4).unwrap(), card.vector(values[rank]), card.vector(0.0));
            for (op, expected) in [(SUM, 3.0), (HCCL_REDUCE_MAX, 1e8), (HCCL_REDUCE_MIN, -1e8)] {
                ok!(card, HcclAllReduce(part, out, COUNT, F32, op, comm, card.stream));
                card.sync();
                assert_eq!((card.read(out), card.read(part)), (expected, values[rank]));
            }
            ok!(card, HcclCommDestroy(comm));
        });
        let counters = first.instance.counters();
        assert_eq!((counters.collective_calls, counters.collective_bytes), (12, 12 * 4 * COUNT));
        assert_eq!(first.instance.violations(), [""; 0]);
    }
}

#[test]
fn a_mismatch_in_count_dtype_or_order_fails_every_rank() {
    for (count, dtype, gathers, text) in [
        (4, F32, false, "HcclAllReduce(sum of 4 fp32)"),
        (8, HCCL_DATA_TYPE_INT32, false, "HcclAllReduce(sum of 8 int32)"),
        (8, F32, true, "HcclAllGather(8 fp32)"),
    ] {
        let first = on_pair(options().strict(true), |card, comm, rank| {
            let (x, out) = (card.vector(1.0), card.vector(0.0));
            match (rank, gathers) {
                (0, _) => ok!(card, HcclAllReduce(x, x, 8, F32, SUM, comm, card.stream)),
                (_, false) => ok!(card, HcclAllReduce(x, x, count, dtype, SUM, comm, card.stream)),
                (_, true) => ok!(card, HcclAllGather(x, out, count, dtype, comm, card.stream)),
            }
            fails!(card, ACL_ERROR_RT_INTERNAL_ERROR, text, aclrtSynchronizeStream(card.stream));
        });
        assert!(first.instance.violations()[0].contains("mismatched collectives"));
    }
}

#[test]
fn a_rank_that_has_gone_or_is_silent_is_named() {
    let sum_fails = |card: &Card, comm, status, text| {
        let x = card.vector(1.0);
        // The communicator stays broken.
        for _ in 0..2 {
            ok!(card, HcclAllReduce(x, x, COUNT, F32, SUM, comm, card.stream));
            fails!(card, status, text, aclrtSynchronizeStream(card.stream));
        }
    };
    on_pair(options(), |card, comm, rank| match rank {
        0 => sum_fails(card, comm, ACL_ERROR_RT_INTERNAL_ERROR, "rank 1 has gone"),
        _ => ok!(card, HcclCommDestroy(comm)),
    });
    let timed_out = Barrier::new(2);
    on_pair(options().collective_timeout(Duration::from_secs(1)), |card, comm, rank| {
        if rank == 0 {
            sum_fails(card, comm, ACL_ERROR_RT_WAIT_TIMEOUT, "for rank 1 to call it");
        }
        timed_out.wait();
    });
}

#[test]
fn ranks_that_disagree_about_the_group_are_all_refused() {
    for (devices, rank_and_count, text) in [
        ([0, 0], [(0, 2), (1, 2)], "both on device 0"),
        ([0, 1], [(1, 2), (1, 2)], "two callers claim to be rank 1"),
        ([0, 1], [(0, 2), (1, 3)], "but another counts"),
    ] {
        on_devices(options(), &devices, |card, root, thread| {
            let (status, message) = card.join(root, rank_and_count[thread].0, rank_and_count[thread].1).unwrap_err();
            assert!(status == HCCL_E_PARA && message.contains(text), "{message}");
        });
    }
}

#[test]
fn joining_waits_for_every_rank_and_spends_the_root_info() {
    let card = Card::new(options().collective_timeout(Duration::from_secs(1)));
    let (status, message) = card.join(&card.root_info(), 0, 3).unwrap_err();
    assert!(status == HCCL_E_TIMEOUT && message.contains("rank 1, 2 to join"), "{message}");
    let root = card.root_info();
    card.join(&root, 0, 1).unwrap();
    assert!(card.join(&root, 0, 1).unwrap_err().1.contains("make a new one"));
    assert!(card.join(&HcclRootInfo { internal: [1; _] }, 0, 1).unwrap_err().1.contains("not from this version"));
    assert!(card.instance.leaks().contains(&"a communicator on device 0".into()));
}

#[test]
fn bad_buffers_and_types_are_refused_at_the_call() {
    let card = Card::strict();
    let (comm, x) = (card.join(&card.root_info(), 0, 1).unwrap(), card.vector(1.0));
    let reduce =
        |buffer: Ptr, count, dtype| call!(card, HcclAllReduce(buffer, buffer, count, dtype, SUM, comm, card.stream));
    card.assert_refused(reduce(x, COUNT + 1, F32), HCCL_E_PARA, "out of range");
    card.assert_refused(reduce(x.wrapping_byte_add(2), 1, F32), HCCL_E_PARA, "not aligned");
    card.assert_refused(reduce(card.pinned(0.0), 1, F32), HCCL_E_PARA, "not in the memory of device 0");
    card.assert_refused(reduce(x, 1, HCCL_DATA_TYPE_UINT8), HCCL_E_NOT_SUPPORT, "uint8");
    card.assert_refused(reduce(x, 1, ACL_BF16 as u32), HCCL_E_PARA, "not an HcclDataType");
    card.assert_refused(call!(card, HcclAllGather(x, x, 1, F32, comm, card.stream)), HCCL_E_PARA, "overlap");
}

#[test]
fn a_communicator_cannot_be_destroyed_under_queued_work_or_a_graph() {
    let card = Card::strict();
    let (comm, x) = (card.join(&card.root_info(), 0, 1).unwrap(), card.vector(1.0));
    let sum = || ok!(card, HcclAllReduce(x, x, COUNT, F32, SUM, comm, card.stream));
    let gate = card.gate(card.stream);
    sum();
    card.assert_refused(call!(card, HcclCommDestroy(comm)), HCCL_E_AGAIN, "queued work");
    card.open(gate);
    card.sync();
    let graph = card.capture(sum);
    card.assert_refused(call!(card, HcclCommDestroy(comm)), HCCL_E_AGAIN, "a graph");
    ok!(card, aclmdlRIDestroy(graph));
    ok!(card, HcclCommDestroy(comm));
    card.assert_refused(call!(card, HcclCommDestroy(comm)), HCCL_E_PARA, "already destroyed");
}

#[test]
fn capturing_a_collective_needs_every_rank() {
    let timed_out = Barrier::new(2);
    on_pair(options().collective_timeout(Duration::from_secs(1)), |card, comm, rank| {
        let x = card.vector(1.0);
        let sum = || call!(card, HcclAllReduce(x, x, COUNT, F32, SUM, comm, card.stream));
        if rank == 0 {
            card.capture(|| card.assert_refused(sum(), HCCL_E_TIMEOUT, "for rank 1 to call it"));
        }
        timed_out.wait();
    });
}

#[test]
fn aiv_mode_takes_one_communicator_a_device_and_no_int64() {
    let card = Card::new(options());
    let join = |magic: u32, mode: u32| {
        let config = HcclCommConfig {
            reserved: bytemuck::cast([300, 0, magic, 5, 0, 0]),
            hcclBufferSize: u32::MAX,
            hcclDeterministic: u32::MAX,
            hcclCommName: [0; _],
            hcclUdi: [0; _],
            hcclOpExpansionMode: mode,
            hcclRdmaTrafficClass: u32::MAX,
            hcclRdmaServiceLevel: u32::MAX,
        };
        let (root, mut comm) = (card.root_info(), null_mut());
        (call!(card, HcclCommInitRootInfoConfig(1, &root, 0, &config, &mut comm)), comm)
    };
    card.assert_refused(join(0, 3).0, HCCL_E_PARA, "magic word");
    let [(aiv_status, aiv), (host_status, host)] = [3, 1].map(|mode| join(0xf0f0_f0f0, mode));
    assert_eq!([aiv_status, host_status], [HCCL_SUCCESS; 2]);
    card.assert_refused(join(0xf0f0_f0f0, 3).0, HCCL_E_NOT_SUPPORT, "already has");

    let part = card.vector(0.0);
    let sum = |dtype, comm| call!(card, HcclAllReduce(part, part, 1, dtype, SUM, comm, card.stream));
    card.assert_refused(sum(HCCL_DATA_TYPE_INT64, aiv), HCCL_E_NOT_SUPPORT, "int64");
    assert_eq!([sum(HCCL_DATA_TYPE_INT64, host), sum(F32, aiv)], [HCCL_SUCCESS; 2]);
    assert_eq!(card.instance.counters().aiv_collective_calls, 1);
}
