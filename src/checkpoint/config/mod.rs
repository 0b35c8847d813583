//! A model's dimensions and options. `family` reads them from `config.json`.

mod architecture;
mod latent;
mod linear;
mod moe;
mod overrides;

pub use architecture::Architecture;
pub use latent::LatentConfig;
pub use linear::LinearConfig;
pub(super) use moe::{MAX_EXPERTS, MoeNames, expert_count, top_k};
pub use moe::{MoeConfig, Router};
pub use overrides::Overrides;
use serde_json::Value;

use super::draft::DraftConfig;
use super::json::{Object, as_count};
use super::quant::Scheme;
use super::{FloatType, Result, RopeConfig};

// Far above any released model, and low enough that no product of dimensions overflows.
pub(super) const MAX_VOCAB: usize = 1 << 24;
pub(super) const MAX_WIDTH: usize = 1 << 20;
pub(super) const MAX_LAYERS: usize = 1 << 12;
pub(super) const MAX_HEADS: usize = 1 << 12;
pub(super) const MAX_HEAD_DIM: usize = 1 << 12;
/// RoPE angles are computed from positions held in f32, which is exact up to here.
pub(super) const MAX_CONTEXT: usize = 1 << 24;

/// A model's dimensions, and every option that changes its maths.
///
/// ```
/// use ascend_llm::checkpoint::{Architecture, Config};
///
/// let config = Config::from_file("test-data/tiny-qwen3-moe/config.json")?;
/// assert_eq!(config.architecture, Architecture::Qwen3Moe);
/// assert_eq!(config.moe.map(|moe| (moe.top_k, moe.num_experts)), Some((2, 8)));
/// # Ok::<(), ascend_llm::checkpoint::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The model's family.
    pub architecture: Architecture,
    /// The type that the config declares, or bf16. A tensor may be stored in another.
    pub dtype: FloatType,
    /// Rows of the embedding, which can outnumber the tokenizer's tokens.
    pub vocab_size: usize,
    /// Width of the residual stream.
    pub hidden_size: usize,
    /// Inner width of a dense MLP.
    pub intermediate_size: usize,
    /// Decoder layers.
    pub num_layers: usize,
    /// Query heads, a multiple of `num_kv_heads`.
    pub num_heads: usize,
    /// Key and value heads. Latent attention has one.
    pub num_kv_heads: usize,
    /// Width of a head. It is even, and need not be `hidden_size / num_heads`. With latent attention it is the width
    /// of the rotary part alone, as in transformers.
    pub head_dim: usize,
    /// Added to the mean square in every norm.
    pub rms_norm_eps: f64,
    /// Whether each query and key head is normalised before RoPE.
    pub qk_norm: bool,
    /// Whether the query, key, value and output projections have a bias. With latent attention it is the two down
    /// projections and the output one.
    pub attention_bias: bool,
    /// Whether a dense MLP's three projections have a bias.
    pub mlp_bias: bool,
    /// Whether the embedding is also the output head.
    pub tie_word_embeddings: bool,
    /// The most tokens in a sequence, with YaRN's extension if that is on.
    pub max_context: usize,
    /// Present if attention is latent, and not grouped-query.
    pub latent: Option<LatentConfig>,
    /// Present if some layers have linear attention. [`is_linear`](Self::is_linear) says which.
    pub linear: Option<LinearConfig>,
    /// The experts, if any layer has them.
    pub moe: Option<MoeConfig>,
    /// The rotary position embedding.
    pub rope: RopeConfig,
    pub(super) declares_dtype: bool,
    pub(crate) multipliers: Multipliers,
    pub(super) linear_layers: Vec<bool>,
    pub(super) moe_names: MoeNames,
    /// Whether the files hold the model as the text part of a larger one, under `model.language_model`.
    pub(super) is_nested: bool,
    pub(crate) quantization: Option<Scheme>,
    pub(super) stop_tokens: Vec<u32>,
    /// Layers stored after the last one, which predict further tokens.
    pub(super) prediction_layers: usize,
    pub(crate) draft: Option<DraftConfig>,
}

/// The constant factors that some families are trained with.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Multipliers {
    /// Of the embedding's rows.
    pub embedding: f64,
    /// Of attention's scores, in place of `1 / sqrt(head_dim)`.
    pub attention: Option<f64>,
    /// Of what attention and the MLP add to the residual stream.
    pub residual: f64,
    pub logits: f64,
}

impl Multipliers {
    pub(super) const NONE: Self = Self { embedding: 1.0, attention: None, residual: 1.0, logits: 1.0 };
}

impl Config {
    /// The first setting in which a model of this config would compute otherwise than one of `other`, as each has it. How
    /// the weights are named and stored does not count, nor does a draft head.
    pub(crate) fn first_difference(&self, other: &Self) -> Option<[String; 2]> {
        let Self { dtype, declares_dtype, moe_names, is_nested, stop_tokens, prediction_layers, .. } = self.clone();
        let [ours, theirs] = [self, other].map(|config| Self {
            dtype,
            declares_dtype,
            moe_names,
            is_nested,
            stop_tokens: stop_tokens.clone(),
            prediction_layers,
            quantization: None,
            draft: None,
            ..config.clone()
        });
        if ours == theirs {
            return None;
        }
        // The text only words the difference.
        let [ours, theirs] = [ours, theirs].map(|config| format!("{config:#?}"));
        let lines = ours.lines().zip(theirs.lines()).find(|(ours, theirs)| ours != theirs);
        let (ours, theirs) = lines.unwrap_or(("one config", "another"));
        Some([ours, theirs].map(|line| format!("`{}`", line.trim().trim_end_matches([',', '(', '{', ' ']))))
    }

    /// Whether a layer has experts in place of a dense MLP.
    pub fn is_sparse(&self, layer: usize) -> bool {
        self.moe.as_ref().is_some_and(|moe| moe.is_sparse(layer))
    }

    /// Whether a layer has linear attention, and so a recurrent state in place of keys and values.
    pub fn is_linear(&self, layer: usize) -> bool {
        self.linear_layers.get(layer) == Some(&true)
    }

    /// How many of a head's first elements RoPE rotates.
    pub fn rotary_dim(&self) -> usize {
        self.rope.rotated_of(self.head_dim)
    }

    /// The type to compute in, given that of the stored embedding. It is f16 only if the config agrees, because a
    /// model that was made in a wider type can overflow it, and else bf16: attention has no f32 kernel, and
    /// linear attention no other.
    pub(crate) fn compute_type(&self, stored: FloatType) -> FloatType {
        let allows_f16 = (!self.declares_dtype || self.dtype == FloatType::F16) && self.linear.is_none();
        if stored == FloatType::F16 && allows_f16 { FloatType::F16 } else { FloatType::Bf16 }
    }
}

/// `eos_token_id`, which is one id or a list of them.
pub(super) fn stop_tokens(json: &Object) -> Result<Option<Vec<u32>>> {
    let id = |value: &Value| u32::try_from(as_count(value)?).ok();
    json.parse("eos_token_id", "a token id or a list of them", |value| match value {
        Value::Array(ids) => ids.iter().map(id).collect(),
        one => Some(vec![id(one)?]),
    })
}
