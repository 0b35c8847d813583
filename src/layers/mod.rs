//! The layers of a decoder, each of which can be loaded and run alone.
//!
//! A [`Loader`] reads one checkpoint's weights onto a stream. A [`Backdrop`] holds what its layers share, and turns a
//! [`Batch`] of tokens into the [`Step`] that their `forward` functions take. Activations are flat, `[tokens, hidden]`,
//! whatever mix of sequences the batch holds, and no layer waits for the device. `examples/attention_layer.rs` shows
//! one layer from load to result.

mod attention;
mod backdrop;
mod batch;
mod cache;
mod embedding;
mod footprint;
mod latent;
mod linear;
mod loader;
mod mlp;
mod moe;
mod norm;
mod recipe;
mod residual;
mod rope;
mod router;
mod sharding;
mod step;

pub use attention::Attention;
pub use backdrop::Backdrop;
pub use batch::Batch;
pub use cache::{BLOCK_SIZE, LayerCache};
pub use embedding::Embedding;
pub(crate) use embedding::Head;
pub use latent::LatentAttention;
pub use linear::{ExpertLinear, Linear, PackedRows};
pub use loader::Loader;
pub use mlp::Mlp;
pub use moe::SparseMoe;
pub use norm::RmsNorm;
pub(crate) use recipe::{Decision, Recipe};
pub(crate) use residual::Residual;
pub use sharding::Sharding;
pub(crate) use sharding::{Layout, Share};
pub use step::{Observer, Step};
