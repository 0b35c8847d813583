//! The layers of a decoder, each of which can be loaded and run alone.
//!
//! A [`Loader`] reads one checkpoint's weights onto a stream. A [`Backdrop`] holds what its layers share, and turns a
//! [`Batch`] of tokens into the [`Step`] that their `forward` functions take. Activations are flat, `[tokens, hidden]`,
//! whatever mix of sequences the batch holds, and no layer waits for the device.
//!
//! ```
//! use ascend_llm::acl::{Device, DeviceSpec, Stream, Tensor};
//! use ascend_llm::checkpoint::Checkpoint;
//! use ascend_llm::layers::{Attention, Backdrop, Batch, Embedding, LayerCache, Loader, RmsNorm, SparseMoe};
//!
//! let checkpoint = Checkpoint::open("test-data/tiny-qwen3-moe")?;
//! let hidden = checkpoint.config().hidden_size;
//! let stream = Stream::new(&Device::open(DeviceSpec::Cpu)?)?;
//! let loader = Loader::new(&stream, &checkpoint)?;
//! let backdrop = Backdrop::new(&loader)?;
//! let embedding = Embedding::load(&loader)?;
//! let norm = RmsNorm::load(&loader, "model.layers.0.input_layernorm", hidden)?;
//! let attention = Attention::load(&loader, "model.layers.0.self_attn")?;
//! let experts = SparseMoe::load(&loader, "model.layers.1.mlp")?;
//! let mut cache = LayerCache::new(&backdrop, 1)?;
//!
//! // Three tokens with no past, in cache block 0.
//! let mut batch = Batch::new();
//! batch.push(&[11, 22, 33], 0, &[0], 3);
//! let mut names = Vec::new();
//! let mut observer = |name: &str, tensor: Tensor| {
//!     names.push(name.to_owned());
//!     Ok(tensor)
//! };
//! let step = backdrop.step(&batch)?.observed_by(&mut observer);
//! let x = norm.forward(&step, &embedding.forward(&step)?)?;
//! assert_eq!(attention.forward(&step, &x, &mut cache)?.shape(), [3, hidden]);
//! assert_eq!(experts.forward(&step, &x)?.to_f32()?.len(), 3 * hidden);
//! drop(step);
//! assert!(names.iter().any(|name| name == "model.layers.0.self_attn.q_rope"));
//! # Ok::<(), ascend_llm::Error>(())
//! ```

mod attention;
mod delta_net;
mod embedding;
mod kernels;
mod latent;
mod linear;
mod lookup;
mod mlp;
mod moe;
mod multiplier;
mod norm;
mod residual;
mod rope;
mod router;
mod step;

pub use attention::Attention;
pub use delta_net::GatedDeltaNet;
pub use embedding::Embedding;
pub(crate) use embedding::{Head, joined_rows, whole_rows};
pub use kernels::BLOCK_SIZE;
pub(crate) use kernels::{
    AttentionForm, AttentionKernel, CacheWriteKernel, Decision, GatingKernel, Kernel, Probe, Rejection, RopeKernel,
    RoutingKernel, SplitKernel,
};
pub use latent::LatentAttention;
pub use linear::{ExpertLinear, Linear};
pub use mlp::Mlp;
pub use moe::SparseMoe;
pub use norm::RmsNorm;
pub(crate) use residual::Residual;
pub use step::{Backdrop, Batch, LayerCache, Observer, Shard, Step};
pub(crate) use step::{CacheSize, MAX_STATE_DRAFT, Resume, StateShape, StateSlots};
pub(crate) use step::{IndexMirror, StepIndices};

pub use crate::weights::{Loader, PackedRows, Sharding};
