//! Runs the ranks of a validation, a thread for each.

use std::sync::Arc;

use crate::Result;
use crate::acl::{Communicator, Device, Stream};
use crate::group::{Group, run_ranks};

/// As [`run_ranks`], with each rank connected. A rank that is alone gets no communicator.
pub(super) fn run<T: Send>(
    devices: &[Device],
    first: impl FnOnce(&Stream, Option<Communicator>) -> Result<T>,
    other: impl Fn(&Stream, Option<Communicator>) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    run_ranks(
        devices,
        |stream, group: &Arc<Group>| first(stream, group.connect(stream)?),
        |stream, group| other(stream, group.connect(stream)?),
    )
}
