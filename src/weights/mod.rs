//! Brings one rank's share of a checkpoint's weights to the device. Only this module knows how they are held there.
//!
//! Floats and integers, single matrices and experts, all take one route, along which the [`Loader`] moves them:
//!
//! | Stage | Is |
//! |---|---|
//! | [`Part`] | The rows that a layer wants of a module |
//! | `Piece` | A part that has been looked up in the files |
//! | `Stack` | Pieces that one product can serve, and how the device will hold them |
//! | [`Weight`] | A stack that has been uploaded, in tiles if `fast` has found that the device takes them |

mod fast;
mod footprint;
mod input;
mod int_format;
mod int_weight;
mod loader;
mod lookup;
mod piece;
mod probe;
mod rows;
mod sharding;
mod slots;
mod stack;
#[cfg(test)]
mod tests;
mod upload;
mod weight;

pub(crate) use fast::FastPath;
pub(crate) use footprint::Footprint;
pub(crate) use input::{Input, Quantiser};
pub use loader::Loader;
pub(crate) use piece::Part;
pub use rows::PackedRows;
pub use sharding::Sharding;
pub(crate) use sharding::{Share, Shares};
pub(crate) use slots::{Slot, Slots};
pub(crate) use weight::Weight;
