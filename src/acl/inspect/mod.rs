//! Instruments: what counts, times, records and replays a device's calls. No result depends on them.

pub(super) mod case;
pub(super) mod counters;
#[cfg(test)]
pub(crate) mod faulty;
mod inventory;
pub(super) mod noop;
#[allow(dead_code, reason = "the cost model is its reader")]
pub(super) mod tape;
pub(super) mod timeline;
