use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use crate::kernels::ThreadPool;

fn runs_each_task_once(pool: &ThreadPool, tasks: usize) {
    let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
    pool.run(tasks, |task| _ = counts[task].fetch_add(1, Relaxed));
    assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
}

/// Runs `task` once on every thread of the pool, which hangs unless they all take part.
fn on_every_thread(pool: &ThreadPool, task: impl Fn() + Sync) {
    let barrier = Barrier::new(pool.threads());
    pool.run(pool.threads(), |_| {
        barrier.wait();
        task();
    });
}

#[test]
fn several_callers_share_a_pool() {
    let pool = ThreadPool::new(3);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..2000).for_each(|job| runs_each_task_once(&pool, job % 70)));
        }
    });
}

#[test]
fn a_job_may_start_another() {
    let pool = ThreadPool::new(2);
    on_every_thread(&pool, || runs_each_task_once(&pool, 10));
}

#[test]
fn sleeping_workers_wake() {
    let (pool, calls) = (ThreadPool::new(3), AtomicUsize::new(0));
    for _ in 0..3 {
        thread::sleep(Duration::from_millis(20));
        on_every_thread(&pool, || _ = calls.fetch_add(1, Relaxed));
    }
    assert_eq!(calls.into_inner(), 9);
}

#[test]
fn a_panic_on_either_side_reaches_the_caller_and_spares_the_pool() {
    let (pool, caller) = (ThreadPool::new(2), thread::current().id());
    for on_caller in [false, true] {
        let job = || assert!((thread::current().id() == caller) != on_caller, "broken job");
        let panic = catch_unwind(AssertUnwindSafe(|| on_every_thread(&pool, job))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"broken job"));
    }
    on_every_thread(&pool, || ());
}

#[test]
fn small_jobs_stay_on_the_caller() {
    let mut threads = [None; 64];
    ThreadPool::new(3).for_each_row(&mut threads, 1, |_, row| {
        thread::yield_now();
        row[0] = Some(thread::current().id());
    });
    assert_eq!(threads, [Some(thread::current().id()); 64]);
}

#[test]
fn zero_threads_means_the_caller_alone() {
    let pool = ThreadPool::new(0);
    assert_eq!(pool.threads(), 1);
    runs_each_task_once(&pool, 5);
}
