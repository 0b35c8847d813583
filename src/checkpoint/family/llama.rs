//! Llama: grouped-query attention and a dense MLP. Other families are written as changes to it.

use super::{Defaults, Family};
use crate::checkpoint::Architecture;
use crate::checkpoint::config::MoeNames;

pub(super) const FAMILY: Family = Family {
    architecture: Architecture::Llama,
    model_types: &["llama"],
    class: "LlamaForCausalLM",
    defaults: Defaults {
        vocab_size: 32_000,
        hidden_size: 4096,
        intermediate_size: 11_008,
        num_layers: 32,
        num_heads: 32,
        num_kv_heads: None,
        head_dim: None,
        max_positions: 2048,
        stop_token: Some(2),
        prediction_layers: 0,
    },
    qk_norm: false,
    is_latent: false,
    hybrid: None,
    moe_names: &[MoeNames::USUAL],
    read_own_keys: |json, config| {
        config.mlp_bias = json.flag("mlp_bias")?.unwrap_or(false);
        Ok(())
    },
    window_switch: |json, _| Ok(json.get("sliding_window").map(|_| "sliding_window")),
};
