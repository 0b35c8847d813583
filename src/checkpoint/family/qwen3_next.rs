//! Qwen3-Next: gated DeltaNet in most layers and gated attention in the others, with a gated shared expert.

use serde_json::Value;

use super::qwen3_moe::{ExpertDefaults, read_experts};
use super::{Defaults, Family, Hybrid, qwen3};
use crate::checkpoint::config::{MAX_LAYERS, MAX_WIDTH};
use crate::checkpoint::json::Object;
use crate::checkpoint::{Architecture, Config, Error, LinearConfig, Result};

pub(super) const FAMILY: Family = Family {
    architecture: Architecture::Qwen3Next,
    model_types: &["qwen3_next"],
    class: "Qwen3NextForCausalLM",
    defaults: Defaults {
        hidden_size: 2048,
        intermediate_size: 5632,
        num_layers: 48,
        num_heads: 16,
        num_kv_heads: Some(2),
        head_dim: Some(256),
        ..qwen3::FAMILY.defaults
    },
    hybrid: Some(Hybrid::Interleaved),
    read_own_keys: |json, config| {
        read_experts(json, config, ExpertDefaults { count: 512, top_k: 10, width: 512, norm_topk_prob: true })?;
        read_shared_expert(json, config)?;
        read_layers(json, config)
    },
    window_switch: super::qwen3_moe::FAMILY.window_switch,
    ..qwen3::FAMILY
};

pub(super) fn read_shared_expert(json: &Object, config: &mut Config) -> Result<()> {
    if let Some(moe) = &mut config.moe {
        moe.shared_width = json.count("shared_expert_intermediate_size", 1..=MAX_WIDTH)?.unwrap_or(512);
    }
    Ok(())
}

pub(super) fn read_layers(json: &Object, config: &mut Config) -> Result<()> {
    // transformers ignores these two keys, but vLLM obeys them.
    if json.flag("attn_output_gate")? == Some(false) {
        return Err(json.unsupported("attn_output_gate", "use a model with a gate on attention's output"));
    }
    if !matches!(json.text("output_gate_type")?, None | Some("silu" | "swish")) {
        return Err(json.unsupported("output_gate_type", "linear attention's gate must be silu"));
    }
    config.prediction_layers = json.count("mtp_num_hidden_layers", 0..=MAX_LAYERS)?.unwrap_or(1);
    let interval = json.count("full_attention_interval", 1..=MAX_LAYERS)?.unwrap_or(4);
    let is_linear = |kind: &Value| match kind.as_str() {
        Some("linear_attention") => Ok(true),
        Some("full_attention") => Ok(false),
        _ => {
            let fix = "each layer must be linear_attention or full_attention";
            Err(Error::unsupported(json.path(), format!("{kind} in `layer_types`"), fix))
        }
    };
    // A model that is cut down by its number of layers alone lists more.
    let expected = format!("a list with an entry for each of the {} layers", config.num_layers);
    config.linear_layers =
        match json.parse("layer_types", &expected, |list| list.as_array()?.get(..config.num_layers))? {
            Some(kinds) => kinds.iter().map(is_linear).collect::<Result<_>>()?,
            None => (1..=config.num_layers).map(|number| !number.is_multiple_of(interval)).collect(),
        };
    config.linear = Some(LinearConfig::parse(json)?).filter(|_| config.linear_layers.contains(&true));
    Ok(())
}
