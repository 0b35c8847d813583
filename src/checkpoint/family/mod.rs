//! The families of models, one file each. [`read`] turns a `config.json` into a [`Config`] with a family's help, and
//! [`decoder`] turns that into the model's modules.

mod decoder;
mod deepseek_v3;
mod granitemoe;
mod keys;
mod llama;
mod qwen3;
mod qwen3_moe;
mod read;

pub(super) use decoder::layer_path;

use super::config::MoeNames;
use super::json::Object;
use super::{Architecture, Config, Result};

const FAMILIES: &[&Family] =
    &[&qwen3_moe::FAMILY, &qwen3::FAMILY, &llama::FAMILY, &deepseek_v3::FAMILY, &granitemoe::FAMILY];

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
    /// The names that its files may give to the experts, the released ones first.
    moe_names: &'static [MoeNames],
    /// Reads the keys that not every family has, into a config that holds the others.
    read_own_keys: fn(&Object, &mut Config) -> Result<()>,
    /// The key that turns `sliding_window` on for some layer, if one does.
    window_switch: fn(&Object, &Config) -> Result<Option<&'static str>>,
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

    pub(super) fn moe_names(self) -> &'static [MoeNames] {
        self.family().moe_names
    }

    fn family(self) -> &'static Family {
        FAMILIES.iter().find(|family| family.architecture == self).expect("every architecture is among the families")
    }
}
