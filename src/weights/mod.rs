//! Brings one rank's share of a checkpoint's weights to the device. Only this module knows how they are held there.

mod footprint;
mod loader;
pub(crate) mod packed;
pub(crate) mod plan;
mod probe;
mod sharding;
pub(crate) mod stack;

pub use loader::Loader;
pub use sharding::Sharding;
pub(crate) use sharding::{Share, Shares};
pub(crate) use stack::{Footprint, Part};
