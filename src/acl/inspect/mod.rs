//! Instruments: what counts, times, records and replays a device's calls. No result depends on them.

pub(super) mod case;
pub(super) mod counters;
#[cfg(test)]
pub(crate) mod faulty;
mod inventory;
pub(super) mod noop;
pub(super) mod tape;
pub(super) mod timeline;
