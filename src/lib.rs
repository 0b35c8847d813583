//! An inference engine for Qwen3-MoE on Huawei Ascend NPUs.

pub mod acl;
pub mod checkpoint;
pub mod doctor;
mod engine;
mod error;
pub mod layers;
pub mod model;
pub mod reply;
#[cfg(feature = "serve")]
pub mod serve;
pub mod validate;

pub use acl::DeviceSpec;
pub use checkpoint::{ChatOptions, Message};
pub use engine::{
    Completion, Engine, EngineBuilder, Event, FinishReason, Generation, GenerationStream, Launch, Request, Score,
    Stats, TokenLogprobs, bench, plan,
};
pub use error::{Error, Result};
