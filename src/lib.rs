//! An inference engine for Qwen3-MoE on Huawei Ascend NPUs. It calls CANN's C API, which a built-in CPU device also
//! implements, so the same code runs without a card. **It has not yet run on one.**
//!
//! ```
//! use ascend_llm::{Engine, Message, Request};
//!
//! let engine = Engine::builder("test-data/tiny-qwen3-moe").max_batch(4).build()?;
//! let request = Request::chat([Message::user("What is the capital of France?")]).max_tokens(64).temperature(0.0);
//! let mut answer = String::new();
//! for event in engine.submit(request)? {
//!     answer += event?.text();
//! }
//! assert!(answer.contains("Paris"));
//! # Ok::<(), ascend_llm::Error>(())
//! ```
//!
//! Each level can be used without those above it:
//!
//! | To | Use |
//! |---|---|
//! | Answer OpenAI's API over HTTP | `serve` |
//! | Generate text, from many threads or tasks at once | [`Engine`], [`Request`], and [`reply`] for thinking and tool calls |
//! | Run forward passes with a scheduler of your own | [`model`] |
//! | Run or watch one layer | [`layers`] |
//! | Call CANN's operators safely, for a model of your own | [`acl`] |
//! | Read configs, weights, tokenizers and chat templates | [`checkpoint`] |
//! | Check a device, or size and time a deployment | [`doctor`], [`validate`], [`plan`], [`bench`](mod@bench) |
//!
//! # Features
//!
//! All are on by default. With none, the crate has no HTTP, async runtime or command-line dependency.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cli` | The `ascend-llm` command, and `tensor-files` |
//! | `hub` | Downloads from Hugging Face. Cached models are found without it |
//! | `json-schema` | `Request::json_schema` |
//! | `serve` | The `serve` module, and `json-schema` |
//! | `tensor-files` | PyTorch files, `.npy` files and msprobe dumps as golden values |

pub mod acl;
pub mod bench;
pub mod checkpoint;
mod difference;
pub mod doctor;
mod engine;
mod error;
mod executor;
mod group;
pub mod layers;
pub mod model;
pub mod plan;
pub mod reply;
#[cfg(feature = "serve")]
pub mod serve;
mod tuner;
pub mod validate;
mod weights;

pub use acl::DeviceSpec;
pub use checkpoint::{ChatOptions, DraftMethod, Message};
pub use engine::{
    CancelHandle, ChatGeneration, Completion, Engine, EngineBuilder, Event, FinishReason, Generation, GenerationStream,
    Replicas, Reply, Request, Score, Shutdown, Stats, TokenLogprobs,
};
pub use error::{Error, Result};
pub use group::Launch;
