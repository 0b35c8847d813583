//! Printing lines that a signal does not cut. Even a single `write` stops half way if the process is killed.

use std::sync::Once;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::Value;

use crate::Result;
use crate::output::print;

/// How long a reader that has stopped reading can put off the end.
const GRACE_SECONDS: u32 = 5;
const IDLE: i32 = 0;
const WRITING: i32 = -1;

/// `IDLE`, `WRITING`, or the signal that has come.
static STATE: AtomicI32 = AtomicI32::new(IDLE);

/// Prints a line of JSON. A signal that asks the process to end takes effect before or after it.
pub fn print_line(object: &Value) -> Result {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| [libc::SIGTERM, libc::SIGINT, libc::SIGHUP].into_iter().for_each(handle));
    let line = format!("{object}\n");
    change_state(IDLE, WRITING);
    let result = print(line);
    change_state(WRITING, IDLE);
    result
}

fn handle(signal: i32) {
    // SAFETY: the handler only uses an atomic and async-signal-safe calls.
    unsafe {
        // A signal that is ignored, as under `nohup`, stays so.
        if libc::signal(signal, on_signal as *const () as libc::sighandler_t) == libc::SIG_IGN {
            libc::signal(signal, libc::SIG_IGN);
        }
    }
}

extern "C" fn on_signal(signal: i32) {
    match STATE.swap(signal, SeqCst) {
        IDLE => raise_unhandled(signal),
        WRITING => {
            // SAFETY: `alarm` has no preconditions. Its signal ends the process.
            unsafe { libc::alarm(GRACE_SECONDS) };
        }
        _ => {}
    }
}

fn change_state(from: i32, to: i32) {
    if let Err(signal) = STATE.compare_exchange(from, to, SeqCst, SeqCst) {
        raise_unhandled(signal);
        // The first process of a container outlives that.
        crate::exit::at_once(128 + signal);
    }
}

fn raise_unhandled(signal: i32) {
    // SAFETY: both calls are async-signal-safe, and take no pointers.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
