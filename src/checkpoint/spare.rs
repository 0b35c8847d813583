//! Tensors that are known to play no part in the model's logits. Any other that the model does not use is refused.

use super::{Config, Weights};

/// Outputs beside the language model's: of reinforcement learning, of classifiers and of speculative decoding.
const SIDE_HEADS: [&str; 6] = ["v_head", "value_head", "score", "classifier", "medusa_head", "mtp"];
/// Old versions of transformers saved these, which follow from the config.
const ROPE_TABLES: [&str; 4] = ["inv_freq", "original_inv_freq", "cos_cached", "sin_cached"];

#[derive(Clone, Copy, PartialEq)]
enum Spare {
    RopeTable,
    PredictionLayer,
    SideHead,
    VisionTower,
    /// For rounding keys, values or queries, which stay floats here.
    CacheScale,
}

impl Spare {
    fn of(name: &str, config: &Config, prediction_layers: &[String]) -> Option<Self> {
        let (module, part) = name.rsplit_once('.')?;
        let owner = name.split('.').next()?;
        let is_cache_scale = || match module.rsplit('.').next() {
            Some("fa_q" | "fa_k" | "fa_v") => matches!(part, "scale" | "offset"),
            _ => {
                matches!(
                    part.rsplit_once('_'),
                    Some(("q" | "k" | "v" | "kv" | "kv_cache" | "prob", "scale" | "offset"))
                ) || matches!(part, "q_zero_point" | "k_zero_point" | "v_zero_point")
            }
        };
        if module.ends_with(".rotary_emb") && ROPE_TABLES.contains(&part) {
            Some(Self::RopeTable)
        } else if prediction_layers.iter().any(|layer| name.starts_with(layer)) {
            Some(Self::PredictionLayer)
        } else if name.strip_prefix("model.").unwrap_or(name).starts_with("visual.") {
            Some(Self::VisionTower)
        } else if SIDE_HEADS.contains(&owner) && !(owner == "mtp" && config.architecture.is_hybrid()) {
            Some(Self::SideHead)
        } else {
            (module.contains(".self_attn") && is_cache_scale()).then_some(Self::CacheScale)
        }
    }
}

/// Hides the spare tensors, with a warning for each kind that a user may have expected to count.
pub(super) fn remove(config: &Config, weights: &mut Weights) {
    let prediction_layers = config.unused_mtp_tensors();
    let spare =
        weights.names().filter_map(|name| Some((Spare::of(name, config, &prediction_layers)?, name.to_owned())));
    let spare: Vec<_> = spare.collect();
    for (kind, why) in [
        (Spare::SideHead, "only the language model's head is run"),
        (Spare::CacheScale, "attention and the KV cache are not quantised"),
    ] {
        let mut names = spare.iter().filter(|(other, _)| *other == kind).map(|(_, name)| name.escape_debug());
        if let Some(first) = names.next() {
            tracing::warn!("{why}, so {first} is skipped (tensors of its kind: {})", 1 + names.count());
        }
    }
    spare.iter().for_each(|(_, name)| weights.remove(name));
}
