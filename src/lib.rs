//! An inference engine for Qwen3-MoE on Huawei Ascend NPUs.

pub mod checkpoint;
