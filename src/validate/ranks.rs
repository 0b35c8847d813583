//! Runs the ranks of a validation, a thread for each.

use std::sync::OnceLock;
use std::{panic, thread};

use crate::acl::{self, AbortSignal, Communicator, Device, RootInfo, Stream};
use crate::{Error, Result};

type Work<'a, T> = Box<dyn FnOnce(&Stream, Option<Communicator>) -> Result<T> + 'a>;

/// Ends the other ranks' waits when dropped, as it is by an error or a panic.
struct Alarm<'a> {
    rank: usize,
    first_to_fail: &'a OnceLock<usize>,
    abort: &'a AbortSignal,
}

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        self.first_to_fail.get_or_init(|| self.rank);
        self.abort.abort();
    }
}

/// Runs `first` as rank 0 on this thread, and `other` for each further device. A rank that is alone gets no
/// communicator. The first to fail ends all, and its error is returned.
pub(super) fn run<T: Send>(
    devices: &[Device],
    first: impl FnOnce(&Stream, Option<Communicator>) -> Result<T>,
    other: impl Fn(&Stream, Option<Communicator>) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    // What can fail before the ranks meet is done here, since joining waits for all of them.
    let streams = devices.iter().map(Stream::new).collect::<acl::Result<Vec<_>>>()?;
    if let [stream] = &streams[..] {
        return Ok(vec![first(stream, None)?]);
    }
    let (root, abort, first_to_fail) = (RootInfo::new(&devices[0])?, AbortSignal::new(), OnceLock::new());
    streams.iter().try_for_each(|stream| stream.set_abort_signal(&abort))?;

    let as_rank = |rank: usize, work: Work<T>| {
        // It outlives the alarm, or a rank that saw this one leave could be taken for the first to fail.
        let communicator;
        let alarm = Alarm { rank, first_to_fail: &first_to_fail, abort: &abort };
        communicator = Communicator::new(&devices[rank], &root, rank, devices.len())?;
        let result = work(&streams[rank], Some(communicator.clone()))?;
        streams[rank].synchronize()?;
        std::mem::forget(alarm);
        Ok(result)
    };
    let mut outcomes: Vec<Result<T>> = thread::scope(|scope| {
        let (as_rank, other) = (&as_rank, &other);
        let spawn = |rank| {
            let builder = thread::Builder::new().name(format!("rank {rank}"));
            builder.spawn_scoped(scope, move || as_rank(rank, Box::new(other))).map_err(|cause| Error::Thread { cause })
        };
        let threads = (1..devices.len()).map(spawn).collect::<Result<Vec<_>>>()?;
        let own = as_rank(0, Box::new(first));
        let others =
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
        Result::Ok([own].into_iter().chain(others).collect())
    })?;

    let Some(&rank) = first_to_fail.get() else { return outcomes.into_iter().collect() };
    let named = |error| match error {
        Error::Device(_) | Error::Unsupported(_) => Error::RankFailed { rank, cause: error.to_string() },
        // The files are at fault, for every rank alike.
        _ => error,
    };
    outcomes.swap(0, rank);
    outcomes.into_iter().collect::<Result<_>>().map_err(named)
}
