//! An inference engine for Qwen3-MoE on Huawei Ascend NPUs.

pub mod acl;
pub mod checkpoint;
mod error;
pub mod layers;
pub mod model;

pub use error::{Error, Result};
