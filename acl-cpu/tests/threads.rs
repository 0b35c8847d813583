//! The device's threads sleep when idle and end with their context. Alone in its process, since it counts them.
#![cfg(target_os = "linux")]

#[macro_use]
#[path = "runtime/card.rs"]
#[allow(dead_code, unused_macros)]
mod card;

use std::fs;
use std::time::{Duration, Instant};

/// The scheduler's state letter for each of the device's threads.
fn device_threads() -> String {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let stats = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("stat")).ok());
    stats.filter_map(|stat| stat.split_once("(acl-cpu")?.1.split_once(") ")?.1.chars().next()).collect()
}

#[track_caller]
fn wait_for_threads(expected: &str) {
    let start = Instant::now();
    while device_threads() != expected {
        assert!(start.elapsed() < Duration::from_secs(20), "expected {expected:?}, found {:?}", device_threads());
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn threads_start_with_work_sleep_without_it_and_end_with_the_context() {
    let card = card::Card::new(card::options().threads(3));
    assert_eq!(device_threads(), "");
    card.add(card.vector(0.0), 1.0, card.stream);
    card.sync();
    wait_for_threads("SSS");
    let _instance = card.instance.clone();
    drop(card);
    wait_for_threads("");
}
