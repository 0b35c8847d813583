//! IBM's GraniteMoe: Llama with experts in every layer, and four constant multipliers.

use super::{Family, llama};
use crate::checkpoint::config::{MAX_EXPERTS, MAX_WIDTH, MoeNames, Multipliers, top_k};
use crate::checkpoint::json::Object;
use crate::checkpoint::{Architecture, Config, MoeConfig, Result, Router};

const BLOCK: &str = "block_sparse_moe";

pub(super) const FAMILY: Family = Family {
    architecture: Architecture::GraniteMoe,
    model_types: &["granitemoe"],
    class: "GraniteMoeForCausalLM",
    moe_names: &[
        MoeNames { block: BLOCK, router: "router.layer", gate_up: "input_linear.weight", down: "output_linear.weight" },
        // transformers 5 saves these if it is told not to keep the original format.
        MoeNames { block: BLOCK, router: "router", ..MoeNames::USUAL },
    ],
    read_own_keys,
    ..llama::FAMILY
};

fn read_own_keys(json: &Object, config: &mut Config) -> Result<()> {
    let multiplier = |key| -> Result<f64> { Ok(json.number(key, 1e-4..=1e4)?.unwrap_or(1.0)) };
    config.multipliers = Multipliers {
        embedding: multiplier("embedding_multiplier")?,
        attention: Some(multiplier("attention_multiplier")?),
        residual: multiplier("residual_multiplier")?,
        logits: 1.0 / multiplier("logits_scaling")?,
    };
    let num_experts = json.count("num_local_experts", 1..=MAX_EXPERTS)?.unwrap_or(8);
    config.moe = Some(MoeConfig {
        num_experts,
        top_k: top_k(json, 2, num_experts, "`num_local_experts`")?,
        expert_width: json.count("intermediate_size", 1..=MAX_WIDTH)?.unwrap_or(config.intermediate_size),
        shared_width: 0,
        // A softmax of the best logits is the best of the softmax, rescaled.
        router: Router::Softmax,
        norm_topk_prob: true,
        sparse_layers: vec![true; config.num_layers],
    });
    Ok(())
}
