//! Allocations, copies and fills.

use std::ptr::null_mut;

use acl_cpu::{Options, Profile};
use acl_sys::*;

use crate::card::*;

const INVALID: i32 = ACL_ERROR_RT_PARAM_INVALID;
const TO_DEVICE: aclrtMemcpyKind = ACL_MEMCPY_HOST_TO_DEVICE;
const TO_HOST: aclrtMemcpyKind = ACL_MEMCPY_DEVICE_TO_HOST;
const ON_DEVICE: aclrtMemcpyKind = ACL_MEMCPY_DEVICE_TO_DEVICE;

fn free_and_total(card: &Card) -> (usize, usize) {
    let (mut free, mut total) = (0, 0);
    ok!(card, aclrtGetMemInfo(ACL_HBM_MEM, &mut free, &mut total));
    (free, total)
}

#[test]
fn devices_share_the_budget_and_running_out_is_no_violation() {
    let card = Card::new(options().strict(true).memory(2048).devices(2));
    let buffer = card.malloc(900);
    assert_eq!((buffer.addr() % 64, free_and_total(&card)), (0, (1024 - 928 - 32, 1024)));
    for size in [33, usize::MAX] {
        fails!(card, ACL_ERROR_RT_MEMORY_ALLOCATION, "64 of 1024 free", aclrtMalloc(&mut null_mut(), size, 0));
    }
    ok!(card, aclrtFree(buffer));
    assert_eq!(free_and_total(&card), (1024, 1024));
    assert!(card.instance.violations().is_empty());
}

#[test]
fn the_default_budget_is_within_the_hosts_memory() {
    // SAFETY: `sysconf` has no preconditions.
    let installed = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) * libc::sysconf(libc::_SC_PAGESIZE) };
    assert!((1 << 20..installed as usize).contains(&free_and_total(&Card::new(Options::default())).1));
}

#[test]
fn fresh_memory_holds_nans_in_strict_mode() {
    let card = Card::strict();
    for bytes in [BYTES, 1 << 20, (40 << 20) + 100] {
        let buffer = card.malloc(bytes);
        assert!(card.read(buffer).is_nan() && card.read(buffer.wrapping_byte_add(bytes - BYTES)).is_nan());
    }
}

#[cfg(target_os = "linux")]
#[test]
fn zeroing_a_large_allocation_commits_no_pages() {
    const SIZE: usize = 1 << 30;
    for strict in [true, false] {
        let card = Card::new(options().strict(strict).memory(2 * SIZE));
        let buffer = card.malloc(SIZE);
        let at = |offset| buffer.wrapping_byte_add(offset);
        for offset in [0, SIZE / 2, SIZE - 2 * BYTES] {
            ok!(card, aclrtMemset(at(offset), 2 * BYTES, 0x40, 2 * BYTES));
        }
        ok!(card, aclrtMemsetAsync(at(BYTES), SIZE, 0, SIZE - 2 * BYTES, card.stream));
        card.sync();

        // SAFETY: `sysconf` has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let mut resident = vec![0u8; SIZE / page];
        // SAFETY: `resident` has a byte for each page of the mapping.
        assert_eq!(unsafe { libc::mincore(buffer, SIZE, resident.as_mut_ptr()) }, 0);
        assert!(resident.iter().filter(|&&flags| flags & 1 == 1).count() * page < SIZE / 100);
        let kept = f32::from_bits(0x4040_4040);
        let values = [0, BYTES, SIZE / 2, SIZE - 2 * BYTES, SIZE - BYTES].map(|offset| card.read(at(offset)));
        assert_eq!(values, [kept, 0.0, 0.0, 0.0, kept]);
    }
}

#[test]
fn a_large_upload_at_an_odd_offset_leaves_its_neighbours_alone() {
    const SIZE: usize = (40 << 20) + 100;
    let card = Card::new(options().strict(true).threads(3).memory(2 * SIZE));
    let data = Vec::from_iter((0..251).cycle().take((3 << 20) + 77));
    let mut pinned = null_mut();
    ok!(card, aclrtMallocHost(&mut pinned, data.len()));
    // SAFETY: that many bytes were just allocated.
    unsafe { pinned.cast::<u8>().copy_from(data.as_ptr(), data.len()) };
    // Three threads commit 24 MiB at a time.
    for offset in [1, (23 << 20) + 3, SIZE - data.len() - 1] {
        let (buffer, mut back) = (card.malloc(SIZE), vec![0u8; data.len() + 2]);
        let at = buffer.wrapping_byte_add(offset);
        ok!(card, aclrtMemcpyAsync(at, data.len(), pinned, data.len(), TO_DEVICE, card.stream));
        card.sync();
        ok!(card, aclrtMemcpy(back.as_mut_ptr().cast(), back.len(), at.wrapping_byte_sub(1), back.len(), TO_HOST));
        assert!(back == [&[0xff], &data[..], &[0xff]].concat(), "at {offset}");
        ok!(card, aclrtFree(buffer));
    }
}

#[test]
fn data_makes_a_round_trip_through_a_stream() {
    in_both_modes(|card| {
        let (staging, a, b) = (card.pinned(3.0), card.malloc(BYTES), card.malloc(BYTES));
        let back = card.pinned(0.0);
        card.upload(a, staging);
        ok!(card, aclrtMemcpyAsync(b, BYTES, a, BYTES, ON_DEVICE, card.stream));
        card.add(b, 1.0, card.stream);
        ok!(card, aclrtMemcpyAsync(back, BYTES, b, BYTES, TO_HOST, card.stream));
        // The stream changes this source itself, which is no overwrite by the host.
        card.upload(a, back);
        card.sync();
        assert_eq!((card.read(back), card.read(a)), (4.0, 4.0));
    });
}

#[test]
fn copies_and_fills_are_bounds_checked_in_every_mode() {
    for card in [Card::relaxed, Card::strict].map(|new| new()) {
        ok!(card, aclrtSetCurrentContext(card.context));
        let (small, large, host) = (card.malloc(BYTES), card.malloc(2 * BYTES), [0u8; 2 * BYTES]);
        let (host, over) = (host.as_ptr().cast(), BYTES + 1);
        fails!(card, INVALID, "bytes 0..65 are out of range", aclrtMemcpy(small, over, host, over, TO_DEVICE));
        fails!(card, INVALID, "the source", aclrtMemcpyAsync(large, over, small, over, ON_DEVICE, card.stream));
        fails!(card, INVALID, "room for 64", aclrtMemcpy(large, BYTES, host, over, TO_DEVICE));
        fails!(card, INVALID, "out of range", aclrtMemset(small, usize::MAX, 0, usize::MAX));
        fails!(card, INVALID, "out of range", aclrtMemsetAsync(small, over, 0, over, card.stream));
        ok!(card, aclrtFree(small));
        fails!(card, INVALID, "freed", aclrtMemcpy(small, BYTES, host, BYTES, TO_DEVICE));
    }
}

#[test]
fn bad_allocations_and_frees_are_caught() {
    let card = Card::strict();
    let (buffer, pinned) = (card.malloc(BYTES), card.pinned(0.0));
    caught!(card, INVALID, "the size is 0", aclrtMalloc(&mut null_mut(), 0, ACL_MEM_MALLOC_HUGE_FIRST));
    caught!(card, INVALID, "not at its start", aclrtFree(buffer.wrapping_byte_add(32)));
    caught!(card, INVALID, "needs aclrtFreeHost", aclrtFree(pinned));
    ok!(card, aclrtFree(buffer));
    // The allocator would like to hand the same address out again.
    card.malloc(BYTES);
    caught!(card, INVALID, "already freed", aclrtFree(buffer));
}

#[test]
fn a_free_under_queued_work_is_refused_in_strict_mode() {
    let card = Card::strict();
    let (buffer, staging) = (card.malloc(BYTES), card.pinned(1.0));
    card.upload(buffer, staging);
    caught!(card, INVALID, "aclrtFree: queued work (aclrtMemcpyAsync)", aclrtFree(buffer));
    caught!(card, INVALID, "aclrtFreeHost: queued work", aclrtFreeHost(staging));
    card.sync();
    ok!(card, aclrtFree(buffer));
}

#[test]
fn a_free_under_queued_work_otherwise_fails_the_task() {
    let card = Card::relaxed();
    let (buffer, gate) = (card.malloc(8 << 20), card.gate(card.stream));
    ok!(card, aclrtMemsetAsync(buffer, 8 << 20, 1, 8 << 20, card.stream));
    ok!(card, aclrtFree(buffer));
    card.open(gate);
    fails!(card, ACL_ERROR_RT_AICORE_EXCEPTION, "freed before it ran", aclrtSynchronizeStream(card.stream));
}

#[test]
fn synchronous_calls_that_race_with_queued_work_are_caught() {
    let card = Card::strict();
    let (x, out, host) = (card.vector(1.0), card.vector(0.0), card.pinned(0.0));
    card.neg(x, out, card.stream);
    caught!(card, INVALID, "(aclnnNeg) has yet to write", aclrtMemcpy(host, BYTES, out, BYTES, TO_HOST));
    caught!(card, INVALID, "aclrtMemcpy: it overwrites", aclrtMemcpy(x, BYTES, host, BYTES, TO_DEVICE));
    caught!(card, INVALID, "aclrtMemset: it overwrites", aclrtMemset(x, BYTES, 0, BYTES));
    assert_eq!(card.read(x), 1.0, "two readers do not race");
}

#[test]
fn a_synchronous_copy_waits_for_no_stream() {
    let card = Card::relaxed();
    let (x, gate) = (card.vector(1.0), card.gate(card.stream));
    card.add(x, 1.0, card.stream);
    assert_eq!(card.read(x), 1.0);
    card.open(gate);
}

#[test]
fn a_staging_buffer_refilled_before_its_copy_ran_is_caught() {
    let card = Card::strict();
    let (buffer, staging) = (card.malloc(BYTES), card.pinned(1.0));
    card.upload(buffer, staging);
    refill(staging, 2.0);
    caught!(card, INVALID, "the host overwrote 64 bytes", aclrtSynchronizeStream(card.stream));
    assert_eq!(card.read(buffer), 2.0);
    assert_eq!(card.instance.violations().len(), 1);
}

#[test]
fn asynchronous_copies_keep_the_cards_rules() {
    let card = Card::strict();
    let (a, b, pinned, stream) = (card.malloc(BYTES), card.malloc(BYTES), card.pinned(0.0), card.stream);
    let odd = a.wrapping_byte_add(32);
    caught!(card, ACL_ERROR_RT_ADDR_UNALIGNED, "aligned to 64", aclrtMemcpyAsync(b, 32, odd, 32, ON_DEVICE, stream));
    caught!(card, INVALID, "does not match", aclrtMemcpyAsync(a, 32, pinned, 32, TO_HOST, stream));
    let unsupported = ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
    caught!(card, unsupported, "host to host", aclrtMemcpyAsync(pinned, 4, pinned, 4, ACL_MEMCPY_HOST_TO_HOST, stream));
    ok!(card, aclrtMemcpyAsync(a, BYTES, pinned, 0, TO_DEVICE, stream));
}

#[test]
fn an_asynchronous_copy_of_pageable_memory_synchronises() {
    in_both_modes(|card| {
        let (x, mut host) = (card.vector(1.0), [0f32; LEN]);
        card.add(x, 1.0, card.stream);
        ok!(card, aclrtMemcpyAsync(host.as_mut_ptr().cast(), BYTES, x, BYTES, TO_HOST, card.stream));
        assert_eq!((host, card.instance.counters().synchronizations), ([2.0; LEN], 1));
    });
}

#[test]
fn profile_8_1_refuses_the_copies_that_it_does_not_promise() {
    let card = Card::new(options().strict(true).profile(Profile::Cann8_1));
    let (x, host) = (card.malloc(BYTES), [0f32; LEN]);
    let host = host.as_ptr().cast();
    caught!(card, INVALID, "aclrtMallocHost", aclrtMemcpyAsync(x, BYTES, host, BYTES, TO_DEVICE, card.stream));
    caught!(card, INVALID, "a count of 0", aclrtMemcpy(x, BYTES, host, 0, TO_DEVICE));
}

#[test]
fn an_allocation_over_a_mebibyte_with_its_padding_takes_whole_pages() {
    const MIB: usize = 1 << 20;
    let card = Card::new(Options::default().memory(64 * MIB));
    for (asked, taken) in [(MIB - 32, MIB), (MIB, 2 * MIB), (2 * MIB - 32, 2 * MIB), (2 * MIB, 4 * MIB)] {
        let (free, _) = free_and_total(&card);
        let address = card.malloc(asked);
        assert_eq!(free - free_and_total(&card).0, taken, "{asked}");
        assert_eq!(card.instance.memory_use()[0].padding_bytes, taken - asked);
        ok!(card, aclrtFree(address));
    }
}
