//! The options of the mixture-of-experts layers.

use crate::checkpoint::Result;
use crate::checkpoint::json::Object;

pub(in crate::checkpoint) const MAX_EXPERTS: usize = 1 << 14;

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
    pub(in crate::checkpoint) sparse_layers: Vec<bool>,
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

/// What a family's files call the tensors of a sparse layer.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(in crate::checkpoint) struct MoeNames {
    /// The module within a layer that the other names are within.
    pub block: &'static str,
    pub router: &'static str,
    /// The tensor `[experts, 2 * width, hidden]`, where experts are stacked.
    pub gate_up: &'static str,
    /// The tensor `[experts, hidden, width]`, where experts are stacked.
    pub down: &'static str,
}

impl MoeNames {
    pub const USUAL: Self =
        Self { block: "mlp", router: "gate", gate_up: "experts.gate_up_proj", down: "experts.down_proj" };
}

impl MoeConfig {
    pub(super) fn is_sparse(&self, layer: usize) -> bool {
        self.sparse_layers.get(layer) == Some(&true)
    }
}

/// The number of experts and the key that gave it: the architecture's own, or transformers' alias.
pub(in crate::checkpoint) fn expert_count(
    json: &Object,
    own_key: &'static str,
    default: usize,
) -> Result<(&'static str, usize)> {
    let key = json.spelling("num_local_experts", own_key);
    let count = json.count(key, 0..=MAX_EXPERTS)?.unwrap_or(default);
    if json.count(own_key, 0..=MAX_EXPERTS)?.is_some_and(|other| other != count) {
        return Err(json.bad_value(own_key, format!("the same as `num_local_experts` ({count})")));
    }
    Ok((key, count))
}

/// The experts that a token is sent to, which cannot outnumber the `candidates`.
pub(in crate::checkpoint) fn top_k(
    json: &Object,
    default: usize,
    candidates: usize,
    their_name: &str,
) -> Result<usize> {
    let top_k = json.count("num_experts_per_tok", 1..=MAX_EXPERTS)?.unwrap_or(default);
    if top_k > candidates {
        return Err(json.bad_value("num_experts_per_tok", format!("at most {their_name} ({candidates})")));
    }
    Ok(top_k)
}
