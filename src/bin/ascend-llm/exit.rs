//! The two ways in which the command ends. `process::exit` alone would run CANN's destructors, whatever is inside it.

use std::io::{self, Write};
use std::time::{Duration, Instant};
use std::{process, thread};

use ascend_llm::acl;

use crate::output::note;

/// How long threads that have given their results may take to drop their devices.
const TIME_TO_CLOSE: Duration = Duration::from_secs(2);

/// Finalises CANN and exits. Every engine and device must have been dropped.
pub fn finish(status: i32) -> ! {
    let start = Instant::now();
    let error = loop {
        match acl::finalize() {
            Ok(()) => process::exit(status),
            Err(acl::Error::Invalid(_)) if start.elapsed() < TIME_TO_CLOSE => thread::sleep(Duration::from_millis(10)),
            Err(error) => break error,
        }
    };
    // After a failure that is expected: a card may still be in a collective.
    if status == 0 {
        note(format_args!("warning: {error}"));
    }
    let _ = io::stdout().flush();
    at_once(status)
}

/// Exits while other threads may be inside CANN, or hold stdout.
pub fn at_once(status: i32) -> ! {
    // SAFETY: it runs nothing more in this process.
    unsafe { libc::_exit(status) }
}
