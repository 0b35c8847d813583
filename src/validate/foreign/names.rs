//! From the names under which people save tensors to transformers' module paths, and from those to taps.

use std::collections::BTreeMap;

use crate::Result;
use crate::validate::tap::{EMBEDDING, EXPERT_IDS, LOGITS, NORM, ROUTER_LOGITS};
use crate::validate::tensors::Tensors;

/// The model's own result, which some families scale after `lm_head`.
pub(super) const MODEL_LOGITS: &str = "logits";
pub(super) const TOKEN_IDS: &str = "input_ids";

/// The name in `tensors` of each module's output.
pub(super) fn modules(tensors: &Tensors) -> Result<BTreeMap<String, &str>> {
    let mut modules = BTreeMap::new();
    for (module, name) in tensors.names().filter_map(|name| Some((module_of(name)?, name))) {
        if let Some(other) = modules.insert(module.clone(), name) {
            return Err(tensors.refusal(format!("holds both {other} and {name} for {module}; keep one of them")));
        }
    }
    Ok(modules)
}

/// A wrapper or an outer dict puts a prefix before the path, and a tuple puts an index after it.
fn module_of(name: &str) -> Option<String> {
    let parts: Vec<_> = name.split('.').collect();
    let is_index = |part: &&str| part.parse::<usize>().is_ok();
    // msprobe also saves each call's arguments, the model's `input_ids` among them, and the results of later calls.
    if parts.windows(2).any(|pair| pair[0] == "forward" && is_index(&pair[1])) {
        return None;
    }
    let layer = parts.windows(2).position(|pair| pair[0] == "layers" && is_index(&pair[1]));
    let inner = &parts[layer.map_or(0, |start| start + 2)..];
    let (path, item) = inner.split_at(inner.len() - inner.iter().rev().take_while(|part| is_index(part)).count());
    let is_first = item.iter().all(|&index| index == "0");
    let Some(start) = layer else {
        let module = match *path.last().filter(|_| is_first)? {
            "embed_tokens" => EMBEDDING,
            "norm" => NORM,
            "lm_head" => LOGITS,
            "logits" => MODEL_LOGITS,
            "input_ids" | "token_ids" => TOKEN_IDS,
            _ => return None,
        };
        return Some(module.into());
    };
    let layer = ["model.layers", parts[start + 1]];
    match (path, item) {
        _ if is_first => Some([&layer, path].concat().join(".")),
        // A router returns its logits, the weights and the ids.
        ([_, "gate" | "router"], ["2"]) => Some(format!("{}.mlp{EXPERT_IDS}", layer.join("."))),
        _ => None,
    }
}

/// The sets of modules whose outputs, side by side, are `tap`. The first that is all there counts.
pub(super) fn sources(tap: &str) -> Vec<Vec<String>> {
    let one = |module: String| vec![module];
    if let Some(attention) = tap.strip_suffix(".o_proj").or(tap.strip_suffix(".out_proj")) {
        vec![one(attention.into()), one(tap.into())]
    } else if let Some(mlp) = tap.strip_suffix(".gate_up_proj") {
        vec![one(tap.into()), vec![format!("{mlp}.gate_proj"), format!("{mlp}.up_proj")]]
    } else if let Some(layer) = tap.strip_suffix(".mlp") {
        vec![one(tap.into()), one(format!("{layer}.block_sparse_moe")), one(format!("{tap}.down_proj"))]
    } else if let Some(layer) = tap.strip_suffix(ROUTER_LOGITS).and_then(|block| block.strip_suffix(".mlp")) {
        vec![one(tap.into()), one(format!("{layer}.block_sparse_moe.router"))]
    } else if tap == LOGITS {
        vec![one(tap.into()), one(MODEL_LOGITS.into())]
    } else {
        vec![one(tap.into())]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_and_tuple_indices_are_no_part_of_a_path() {
        for (name, module) in [
            ("model.layers.0", Some("model.layers.0")),
            ("model.layers.1.0", Some("model.layers.1")),
            ("model.layers.0.1", None),
            ("layers.12.self_attn.0", Some("model.layers.12.self_attn")),
            ("outputs._orig_mod.model.layers.3.mlp", Some("model.layers.3.mlp")),
            ("model.layers.3.block_sparse_moe.router.2", Some("model.layers.3.mlp.expert_ids")),
            ("model.layers.3.mlp.gate.1", None),
            ("0.model.norm.0", Some("model.norm")),
            ("model.norm.weight", None),
            ("Module.model.Qwen3MoeModel.forward.0.kwargs.input_ids", None),
            ("0", None),
        ] {
            assert_eq!(module_of(name).as_deref(), module, "{name}");
        }
    }
}
