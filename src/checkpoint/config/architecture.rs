//! The families of models, as data.

use super::MoeConfig;
use crate::checkpoint::Result;
use crate::checkpoint::json::Object;

/// A family of models.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Architecture {
    /// Qwen3 with mixture-of-experts layers.
    Qwen3Moe,
    /// Dense Qwen3.
    Qwen3,
    /// Llama, and the models that share its layout.
    Llama,
    /// DeepSeek-V3 and R1, Kimi K2 and Moonlight.
    DeepseekV3,
}

impl Architecture {
    const ALL: [Self; 4] = [Self::Qwen3Moe, Self::Qwen3, Self::Llama, Self::DeepseekV3];

    /// The `model_type` of `config.json`.
    pub fn name(self) -> &'static str {
        self.facts().model_type
    }

    pub(super) fn facts(self) -> Facts {
        let qwen3 = Facts {
            model_type: "qwen3",
            class: "Qwen3ForCausalLM",
            vocab_size: 151_936,
            hidden_size: 4096,
            intermediate_size: 22_016,
            num_layers: 32,
            num_heads: 32,
            num_kv_heads: Some(32),
            head_dim: Some(128),
            max_positions: 32_768,
            stop_token: None,
            prediction_layers: 0,
            qk_norm: true,
            is_latent: false,
            experts: |_, _| Ok(None),
        };
        match self {
            Self::Qwen3 => qwen3,
            Self::Qwen3Moe => Facts {
                model_type: "qwen3_moe",
                class: "Qwen3MoeForCausalLM",
                hidden_size: 2048,
                intermediate_size: 6144,
                num_layers: 24,
                num_kv_heads: Some(4),
                head_dim: None,
                experts: MoeConfig::parse_qwen3,
                ..qwen3
            },
            Self::Llama => Facts {
                model_type: "llama",
                class: "LlamaForCausalLM",
                vocab_size: 32_000,
                hidden_size: 4096,
                intermediate_size: 11_008,
                num_layers: 32,
                num_kv_heads: None,
                head_dim: None,
                max_positions: 2048,
                stop_token: Some(2),
                qk_norm: false,
                ..qwen3
            },
            Self::DeepseekV3 => Facts {
                model_type: "deepseek_v3",
                class: "DeepseekV3ForCausalLM",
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
                qk_norm: false,
                is_latent: true,
                experts: MoeConfig::parse_deepseek_v3,
            },
        }
    }

    pub(super) fn parse(json: &Object) -> Result<Self> {
        let supported = "the supported model types are qwen3_moe, qwen3, llama and deepseek_v3";
        // msModelSlim's exports for MindIE give DeepSeek-V2 and V3 this one type, so only the class tells them apart.
        if let Some(name) = json.text("model_type")?.filter(|&name| name != "deepseekv2") {
            // Kimi K2 is DeepSeek-V3 under a name of its own.
            let name = if name == "kimi_k2" { Self::DeepseekV3.name() } else { name };
            let known = Self::ALL.into_iter().find(|known| known.name() == name);
            return known.ok_or_else(|| json.unsupported("model_type", supported));
        }
        let class = json.get("architectures").and_then(|classes| classes.get(0)?.as_str());
        let class = class.ok_or_else(|| json.bad_value("model_type", "qwen3_moe, qwen3, llama or deepseek_v3"))?;
        let known = Self::ALL.into_iter().find(|known| known.facts().class == class);
        known.ok_or_else(|| json.unsupported("architectures", supported))
    }
}

/// An architecture's names, and what transformers takes for absent keys. `None` is derived from other keys.
pub(super) struct Facts {
    model_type: &'static str,
    class: &'static str,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_layers: usize,
    pub num_heads: usize,
    pub num_kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub max_positions: usize,
    pub stop_token: Option<u32>,
    pub prediction_layers: usize,
    pub qk_norm: bool,
    pub is_latent: bool,
    /// Reads the experts' keys, given the number of layers.
    pub experts: fn(&Object, usize) -> Result<Option<MoeConfig>>,
}
