//! The text models of Qwen3.5 to 3.8, dense and with experts: Qwen3-Next with separate input projections.

use super::qwen3_next::{self, read_layers, read_shared_expert};
use super::{Defaults, Family, Hybrid};
use crate::checkpoint::config::{MAX_EXPERTS, MAX_WIDTH, expert_count, top_k};
use crate::checkpoint::json::Object;
use crate::checkpoint::{Architecture, Config, MoeConfig, Result, Router};

pub(super) const DENSE: Family = Family {
    architecture: Architecture::Qwen35,
    model_types: &["qwen3_5", "qwen3_5_text"],
    class: "Qwen3_5ForConditionalGeneration",
    defaults: Defaults {
        vocab_size: 248_320,
        hidden_size: 4096,
        intermediate_size: 12_288,
        num_layers: 32,
        num_kv_heads: Some(4),
        ..qwen3_next::FAMILY.defaults
    },
    hybrid: Some(Hybrid::Separate),
    read_own_keys: read_layers,
    ..qwen3_next::FAMILY
};

pub(super) const MOE: Family = Family {
    architecture: Architecture::Qwen35Moe,
    model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
    class: "Qwen3_5MoeForConditionalGeneration",
    defaults: Defaults {
        hidden_size: 2048,
        intermediate_size: 0,
        num_layers: 40,
        num_kv_heads: Some(2),
        ..DENSE.defaults
    },
    read_own_keys: |json, config| {
        read_experts(json, config)?;
        read_layers(json, config)
    },
    ..DENSE
};

/// Every layer has experts, and their weights always sum to one.
fn read_experts(json: &Object, config: &mut Config) -> Result<()> {
    let (key, num_experts) = expert_count(json, "num_experts", 256)?;
    json.count(key, 1..=MAX_EXPERTS)?;
    config.moe = Some(MoeConfig {
        num_experts,
        top_k: top_k(json, 8, num_experts, &format!("`{key}`"))?,
        expert_width: json.count("moe_intermediate_size", 1..=MAX_WIDTH)?.unwrap_or(512),
        shared_width: 0,
        router: Router::Softmax,
        norm_topk_prob: true,
        sparse_layers: vec![true; config.num_layers],
    });
    read_shared_expert(json, config)
}
