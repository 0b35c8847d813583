//! Qwen3 with experts in some or all layers.

use serde_json::Value;

use super::{Defaults, Family, qwen3};
use crate::checkpoint::config::{MAX_LAYERS, MAX_WIDTH, expert_count, top_k};
use crate::checkpoint::json::{Object, as_count};
use crate::checkpoint::{Architecture, Config, MoeConfig, Result, Router};

pub(super) const FAMILY: Family = Family {
    architecture: Architecture::Qwen3Moe,
    model_types: &["qwen3_moe"],
    class: "Qwen3MoeForCausalLM",
    defaults: Defaults {
        hidden_size: 2048,
        intermediate_size: 6144,
        num_layers: 24,
        num_kv_heads: Some(4),
        head_dim: None,
        ..qwen3::FAMILY.defaults
    },
    read_own_keys: |json, config| {
        read_experts(json, config, ExpertDefaults { count: 128, top_k: 8, width: 768, norm_topk_prob: false })
    },
    window_switch: |json, _| Ok((json.flag("use_sliding_window")? == Some(true)).then_some("use_sliding_window")),
    ..qwen3::FAMILY
};

/// What transformers takes for absent keys.
#[derive(Clone, Copy)]
pub(super) struct ExpertDefaults {
    pub count: usize,
    pub top_k: usize,
    pub width: usize,
    pub norm_topk_prob: bool,
}

pub(super) fn read_experts(json: &Object, config: &mut Config, default: ExpertDefaults) -> Result<()> {
    let (key, num_experts) = expert_count(json, "num_experts", default.count)?;
    let step = json.count("decoder_sparse_step", 1..=MAX_LAYERS)?.unwrap_or(1);
    let layer_list = |value: &Value| value.as_array()?.iter().map(as_count).collect::<Option<Vec<_>>>();
    let dense = json.parse("mlp_only_layers", "a list of layer numbers", layer_list)?.unwrap_or_default();
    let sparse_layers: Vec<_> =
        (0..config.num_layers).map(|layer| (layer + 1).is_multiple_of(step) && !dense.contains(&layer)).collect();
    if num_experts == 0 || !sparse_layers.contains(&true) {
        return Ok(());
    }
    config.moe = Some(MoeConfig {
        num_experts,
        top_k: top_k(json, default.top_k, num_experts, &format!("`{key}`"))?,
        expert_width: json.count("moe_intermediate_size", 1..=MAX_WIDTH)?.unwrap_or(default.width),
        shared_width: 0,
        router: Router::Softmax,
        norm_topk_prob: json.flag("norm_topk_prob")?.unwrap_or(default.norm_topk_prob),
        sparse_layers,
    });
    Ok(())
}

impl Config {
    /// The shapes to ask a device about when no model is named.
    pub(crate) fn qwen3_30b_a3b() -> Self {
        let dimensions = [
            ("hidden_size", 2048),
            ("num_hidden_layers", 48),
            ("num_attention_heads", 32),
            ("num_key_value_heads", 4),
            ("head_dim", 128),
            ("num_experts", 128),
            ("num_experts_per_tok", 8),
            ("moe_intermediate_size", 768),
        ];
        let entries = dimensions.map(|(key, value)| (key, value.into()));
        let json = Object::built_in(entries.into_iter().chain([("norm_topk_prob", true.into())]));
        FAMILY.parse(&json, None).expect("the dimensions are valid")
    }
}
