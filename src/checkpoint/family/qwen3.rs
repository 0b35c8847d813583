//! Dense Qwen3: Llama with a norm on each query and key head.

use super::{Defaults, Family, llama};
use crate::checkpoint::config::MAX_LAYERS;
use crate::checkpoint::json::Object;
use crate::checkpoint::{Architecture, Config, Result};

pub(super) const FAMILY: Family = Family {
    architecture: Architecture::Qwen3,
    model_types: &["qwen3"],
    class: "Qwen3ForCausalLM",
    defaults: Defaults {
        vocab_size: 151_936,
        intermediate_size: 22_016,
        num_kv_heads: Some(32),
        head_dim: Some(128),
        max_positions: 32_768,
        stop_token: None,
        ..llama::FAMILY.defaults
    },
    qk_norm: true,
    read_own_keys: |_, _| Ok(()),
    window_switch,
    ..llama::FAMILY
};

/// The window is for the layers from `max_window_layers` on, unless `layer_types` lists each layer's kind.
fn window_switch(json: &Object, config: &Config) -> Result<Option<&'static str>> {
    let key = "use_sliding_window";
    let applies = json.flag(key)? == Some(true)
        && json.get("layer_types").is_none()
        && json.count("max_window_layers", 0..=MAX_LAYERS)?.unwrap_or(28) < config.num_layers;
    Ok(applies.then_some(key))
}
