//! DeepSeek-V3 and Kimi K2: latent attention, a few dense layers, then grouped and shared experts.

use super::{Defaults, Family, llama};
use crate::checkpoint::config::{MAX_EXPERTS, MAX_LAYERS, MAX_WIDTH, expert_count, top_k};
use crate::checkpoint::json::Object;
use crate::checkpoint::{Architecture, Config, MoeConfig, Result, Router};

pub(super) const FAMILY: Family = Family {
    architecture: Architecture::DeepseekV3,
    model_types: &["deepseek_v3", "kimi_k2"],
    class: "DeepseekV3ForCausalLM",
    defaults: Defaults {
        vocab_size: 129_280,
        hidden_size: 7168,
        intermediate_size: 18_432,
        num_layers: 61,
        num_heads: 128,
        num_kv_heads: None,
        head_dim: None,
        max_positions: 4096,
        stop_token: Some(1),
        prediction_layers: 1,
    },
    is_latent: true,
    read_own_keys: read_experts,
    ..llama::FAMILY
};

fn read_experts(json: &Object, config: &mut Config) -> Result<()> {
    let first_sparse = json.count("first_k_dense_replace", 0..=MAX_LAYERS)?.unwrap_or(3);
    if first_sparse >= config.num_layers {
        return Ok(());
    }
    refuse_other_routing(json)?;
    let (key, num_experts) = expert_count(json, "n_routed_experts", 256)?;
    let groups = json.count("n_group", 1..=MAX_EXPERTS)?.unwrap_or(8);
    if !num_experts.is_multiple_of(groups) || num_experts < 2 * groups {
        let expected = format!("a divisor of `{key}` ({num_experts}) that leaves two experts or more in a group");
        return Err(json.bad_value("n_group", expected));
    }
    let kept_groups = json.count("topk_group", 1..=MAX_EXPERTS)?.unwrap_or(4);
    if kept_groups > groups {
        return Err(json.bad_value("topk_group", format!("at most `n_group` ({groups})")));
    }
    let expert_width = json.count("moe_intermediate_size", 1..=MAX_WIDTH)?.unwrap_or(2048);
    let scale = json.number("routed_scaling_factor", 1e-3..=1e3)?.unwrap_or(2.5);
    config.moe = Some(MoeConfig {
        num_experts,
        top_k: top_k(json, 8, num_experts / groups * kept_groups, "the experts in `topk_group` groups")?,
        expert_width,
        shared_width: expert_width * json.count("n_shared_experts", 0..=MAX_WIDTH / expert_width)?.unwrap_or(1),
        router: Router::GroupedSigmoid { groups, kept_groups, scale },
        norm_topk_prob: true,
        sparse_layers: (0..config.num_layers).map(|layer| layer >= first_sparse).collect(),
    });
    Ok(())
}

/// transformers ignores the first three of these keys, but DeepSeek's own code obeys them.
fn refuse_other_routing(json: &Object) -> Result<()> {
    let fix = "use a model that routes as DeepSeek-V3 does";
    for (key, fixed) in [("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")] {
        if json.text(key)?.is_some_and(|value| value != fixed) {
            return Err(json.unsupported(key, fix));
        }
    }
    if json.count("moe_layer_freq", 0..=MAX_LAYERS)?.is_some_and(|step| step != 1) {
        return Err(json.unsupported("moe_layer_freq", fix));
    }
    if json.is_null("norm_topk_prob") || json.flag("norm_topk_prob")? == Some(false) {
        return Err(
            json.unsupported("norm_topk_prob", "the card's sigmoid router always normalises, so it must be true")
        );
    }
    Ok(())
}
