//! The options of the mixture-of-experts layers.

use serde_json::Value;

use super::{MAX_LAYERS, MAX_WIDTH};
use crate::checkpoint::Result;
use crate::checkpoint::json::{Object, as_count};

const MAX_EXPERTS: usize = 1 << 14;

/// The mixture-of-experts layers of a model.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct MoeConfig {
    /// Routed experts in each sparse layer.
    pub num_experts: usize,
    /// Experts that each token is sent to.
    pub top_k: usize,
    /// Inner width of an expert.
    pub expert_width: usize,
    /// Inner width of the experts that every token passes through, taken together. It is 0 if there are none.
    pub shared_width: usize,
    /// How experts are scored and chosen.
    pub router: Router,
    /// Whether the chosen experts' weights are rescaled to sum to one.
    pub norm_topk_prob: bool,
    sparse_layers: Vec<bool>,
}

/// How a token's experts and their weights follow from the router's logits.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Router {
    /// The largest of the softmax.
    Softmax,
    /// The largest of the sigmoid plus a bias, within the groups of experts whose two best are best. The bias sways
    /// the choice and not the weights.
    #[non_exhaustive]
    GroupedSigmoid {
        /// How many equal groups the experts form.
        groups: usize,
        /// How many of them a token may use.
        kept_groups: usize,
        /// What the weights are multiplied by in the end.
        scale: f64,
    },
}

impl MoeConfig {
    pub(super) fn is_sparse(&self, layer: usize) -> bool {
        self.sparse_layers.get(layer) == Some(&true)
    }

    /// `None` if the options leave every layer dense.
    pub(super) fn parse_qwen3(json: &Object, num_layers: usize) -> Result<Option<Self>> {
        let (key, num_experts) = expert_count(json, "num_experts", 128)?;
        let step = json.count("decoder_sparse_step", 1..=MAX_LAYERS)?.unwrap_or(1);
        let layer_list = |value: &Value| value.as_array()?.iter().map(as_count).collect::<Option<Vec<_>>>();
        let dense = json.parse("mlp_only_layers", "a list of layer numbers", layer_list)?.unwrap_or_default();
        let sparse_layers: Vec<_> =
            (0..num_layers).map(|layer| (layer + 1).is_multiple_of(step) && !dense.contains(&layer)).collect();
        if num_experts == 0 || !sparse_layers.contains(&true) {
            return Ok(None);
        }
        Ok(Some(Self {
            num_experts,
            top_k: top_k(json, num_experts, &format!("`{key}`"))?,
            expert_width: json.count("moe_intermediate_size", 1..=MAX_WIDTH)?.unwrap_or(768),
            shared_width: 0,
            router: Router::Softmax,
            norm_topk_prob: json.flag("norm_topk_prob")?.unwrap_or(false),
            sparse_layers,
        }))
    }

    /// `None` if the options leave every layer dense.
    pub(super) fn parse_deepseek_v3(json: &Object, num_layers: usize) -> Result<Option<Self>> {
        let first_sparse = json.count("first_k_dense_replace", 0..=MAX_LAYERS)?.unwrap_or(3);
        if first_sparse >= num_layers {
            return Ok(None);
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
        Ok(Some(Self {
            num_experts,
            top_k: top_k(json, num_experts / groups * kept_groups, "the experts in `topk_group` groups")?,
            expert_width,
            shared_width: expert_width * json.count("n_shared_experts", 0..=MAX_WIDTH / expert_width)?.unwrap_or(1),
            router: Router::GroupedSigmoid { groups, kept_groups, scale },
            norm_topk_prob: true,
            sparse_layers: (0..num_layers).map(|layer| layer >= first_sparse).collect(),
        }))
    }
}

/// The number of experts and the key that gave it: the architecture's own, or transformers' alias.
fn expert_count(json: &Object, own_key: &'static str, default: usize) -> Result<(&'static str, usize)> {
    let key = json.spelling("num_local_experts", own_key);
    let count = json.count(key, 0..=MAX_EXPERTS)?.unwrap_or(default);
    if json.count(own_key, 0..=MAX_EXPERTS)?.is_some_and(|other| other != count) {
        return Err(json.bad_value(own_key, format!("the same as `num_local_experts` ({count})")));
    }
    Ok((key, count))
}

fn top_k(json: &Object, candidates: usize, their_name: &str) -> Result<usize> {
    let top_k = json.count("num_experts_per_tok", 1..=MAX_EXPERTS)?.unwrap_or(8);
    if top_k > candidates {
        return Err(json.bad_value("num_experts_per_tok", format!("at most {their_name} ({candidates})")));
    }
    Ok(top_k)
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
