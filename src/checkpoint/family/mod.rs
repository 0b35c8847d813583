//! The families of models, one file each. [`read`] turns a `config.json` into a [`Config`] with a family's help, and
//! [`decoder`] turns that into the model's modules.

mod decoder;
mod deepseek_v3;
mod granitemoe;
mod keys;
mod llama;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod read;

pub(super) use decoder::layer_path;

use super::config::MoeNames;
use super::json::Object;
use super::{Architecture, Config, Result};

const FAMILIES: &[&Family] = &[
    &qwen3_moe::FAMILY,
    &qwen3::FAMILY,
    &llama::FAMILY,
    &deepseek_v3::FAMILY,
    &granitemoe::FAMILY,
    &qwen3_next::FAMILY,
    &qwen3_5::MOE,
    &qwen3_5::DENSE,
];

/// What sets a family apart.
struct Family {
    architecture: Architecture,
    /// The values of `model_type`, the usual one first.
    model_types: &'static [&'static str],
    /// The first of `architectures`.
    class: &'static str,
    defaults: Defaults,
    qk_norm: bool,
    is_latent: bool,
    hybrid: Option<Hybrid>,
    /// The names that its files may give to the experts, the released ones first.
    moe_names: &'static [MoeNames],
    /// Reads the keys that not every family has, into a config that holds the others.
    read_own_keys: fn(&Object, &mut Config) -> Result<()>,
    /// The key that turns `sliding_window` on for some layer, if one does.
    window_switch: fn(&Object, &Config) -> Result<Option<&'static str>>,
}

/// Qwen's hybrids, by how they store the input projections of linear attention. All of them also have zero-centred norms,
/// partial rotation, and gates on attention's output and on the shared expert.
#[derive(Clone, Copy, PartialEq)]
enum Hybrid {
    /// In two modules, whose rows go key head by key head.
    Interleaved,
    /// In four. Such a model may be the text part of one that also sees images.
    Separate,
}

/// What transformers takes for absent keys. `None` is derived from other keys.
struct Defaults {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_layers: usize,
    num_heads: usize,
    num_kv_heads: Option<usize>,
    head_dim: Option<usize>,
    max_positions: usize,
    stop_token: Option<u32>,
    prediction_layers: usize,
}

impl Family {
    fn named_in(json: &Object) -> Result<&'static Self> {
        let names = FAMILIES.iter().map(|family| family.model_types[0]).collect::<Vec<_>>().join(", ");
        let unsupported = |key| json.unsupported(key, format!("the supported model types are {names}"));
        let mut families = FAMILIES.iter().copied();
        // msModelSlim's exports for MindIE give DeepSeek-V2 and V3 this one type, so only the class tells them apart.
        if let Some(name) = json.text("model_type")?.filter(|&name| name != "deepseekv2") {
            return families.find(|family| family.model_types.contains(&name)).ok_or_else(|| unsupported("model_type"));
        }
        let class = json.get("architectures").and_then(|classes| classes.get(0)?.as_str());
        let class = class.ok_or_else(|| json.bad_value("model_type", format!("one of {names}")))?;
        families.find(|family| family.class == class).ok_or_else(|| unsupported("architectures"))
    }
}

impl Architecture {
    /// The `model_type` of `config.json`.
    pub fn name(self) -> &'static str {
        self.family().model_types[0]
    }

    /// Whether it is one of Qwen's hybrids, whose norms multiply by one more than their weights.
    pub(super) fn is_hybrid(self) -> bool {
        self.family().hybrid.is_some()
    }

    /// The one that transformers implements with this class.
    pub(super) fn of_class(class: &str) -> Option<Self> {
        FAMILIES.iter().find(|family| family.class == class).map(|family| family.architecture)
    }

    pub(super) fn moe_names(self) -> &'static [MoeNames] {
        self.family().moe_names
    }

    fn family(self) -> &'static Family {
        FAMILIES.iter().find(|family| family.architecture == self).expect("every architecture is among the families")
    }
}
