//! `config.json`: a model's dimensions and options, as transformers 4 and 5 write them.

mod architecture;
mod latent;
mod moe;
mod overrides;

use std::path::Path;

pub use architecture::Architecture;
use architecture::Facts;
pub use latent::LatentConfig;
pub use moe::{MoeConfig, Router};
pub use overrides::Overrides;
use serde_json::Value;

use super::json::{Object, as_count};
use super::quant::{Quantizer, Scheme};
use super::{Error, Result, RopeConfig};

// Far above any released model, and low enough that no product of dimensions overflows.
pub(super) const MAX_VOCAB: usize = 1 << 24;
const MAX_WIDTH: usize = 1 << 20;
const MAX_LAYERS: usize = 1 << 12;
const MAX_HEADS: usize = 1 << 12;
const MAX_HEAD_DIM: usize = 1 << 12;
/// In a matrix, or in one projection of all a layer's experts. Kimi K2's is a twelfth of it.
const MAX_WEIGHTS: u64 = 1 << 36;
/// RoPE angles are computed from positions held in f32, which is exact up to here.
pub(super) const MAX_CONTEXT: usize = 1 << 24;

const EXTEND_CONTEXT: &str = "lower --max-model-len, or extend the context with --rope-scaling \
    '{\"rope_type\": \"yarn\", \"factor\": F, \"original_max_position_embeddings\": N}', which gives F times N tokens";

/// A floating-point type that weights are stored in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FloatType {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
}

impl FloatType {
    fn parse(json: &Object) -> Result<Self> {
        let key = json.spelling("dtype", "torch_dtype");
        match json.text(key)?.map(|name| name.trim_start_matches("torch.")) {
            None | Some("bfloat16" | "auto") => Ok(Self::Bf16),
            Some("float16" | "half") => Ok(Self::F16),
            Some("float32" | "float") => Ok(Self::F32),
            Some(_) => Err(json.unsupported(key, "use a bfloat16, float16 or float32 checkpoint")),
        }
    }
}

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
    /// The experts, if any layer has them.
    pub moe: Option<MoeConfig>,
    /// The rotary position embedding.
    pub rope: RopeConfig,
    pub(crate) quantization: Option<Scheme>,
    pub(super) stop_tokens: Vec<u32>,
    /// Layers stored after the last one, which predict further tokens and are not run.
    pub(super) prediction_layers: usize,
}

impl Config {
    /// Reads a `config.json`. It needs no weights beside it.
    ///
    /// # Errors
    /// If the file is missing or malformed, a dimension is impossible, or an option is not supported.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(path.as_ref(), &Overrides::default())
    }

    pub(crate) fn read(path: &Path, overrides: &Overrides) -> Result<Self> {
        let json = Object::read(path)?;
        let architecture = Architecture::parse(&json)?;
        let mut config = Self::parse(&json, architecture, overrides.rope_scaling.as_ref())?;
        config.quantization = Scheme::find(&json)?;
        if let Some(int) = overrides.quantize {
            Quantizer::check(path, &config, int)?;
            config.quantization = Some(Scheme::quantizing_to(int));
        }
        if let Some(asked) = overrides.max_context {
            if !(1..=config.max_context).contains(&asked) {
                let problem = format!("allows a context of {} tokens, not {asked}", config.max_context);
                return Err(Error::bad_file(path, problem, EXTEND_CONTEXT));
            }
            config.max_context = asked;
        }
        config.refuse_absurd_size(path)?;
        config.refuse_other_maths(&json)?;
        config.refuse_sliding_window(&json)?;
        Ok(config)
    }

    /// The shapes to ask a device about when no model is named.
    pub(crate) fn qwen3_30b_a3b() -> Self {
        let dimensions = [
            ("hidden_size", 2048),
            ("num_hidden_layers", 48),
            ("num_attention_heads", 32),
            ("num_key_value_heads", 4),
            ("head_dim", 128),
            ("num_experts", 128),
            ("num_experts_per_tok", 8),
            ("moe_intermediate_size", 768),
        ];
        let entries = dimensions.map(|(key, value)| (key, value.into()));
        let json = Object::built_in(entries.into_iter().chain([("norm_topk_prob", true.into())]));
        Self::parse(&json, Architecture::Qwen3Moe, None).expect("the dimensions are valid")
    }

    /// Whether a layer has experts in place of a dense MLP.
    pub fn is_sparse(&self, layer: usize) -> bool {
        self.moe.as_ref().is_some_and(|moe| moe.is_sparse(layer))
    }

    /// Whether the attention projection called `name`, such as `o_proj`, has a bias.
    pub(crate) fn has_attention_bias(&self, name: &str) -> bool {
        self.attention_bias && (self.latent.is_none() || matches!(name, "q_a_proj" | "kv_a_proj_with_mqa" | "o_proj"))
    }

    fn parse(json: &Object, architecture: Architecture, rope_scaling: Option<&Value>) -> Result<Self> {
        let default = architecture.facts();
        let is_llama = architecture == Architecture::Llama;
        let hidden_size = json.count("hidden_size", 1..=MAX_WIDTH)?.unwrap_or(default.hidden_size);
        let num_layers = json.count("num_hidden_layers", 1..=MAX_LAYERS)?.unwrap_or(default.num_layers);
        let num_heads = json.count("num_attention_heads", 1..=MAX_HEADS)?.unwrap_or(default.num_heads);

        let latent = default.is_latent.then(|| LatentConfig::parse(json, num_heads)).transpose()?;
        let (num_kv_heads, head_dim) = match &latent {
            Some(latent) => (1, latent.rotary_dim),
            None => grouped_heads(json, &default, num_heads, hidden_size)?,
        };
        let max_positions = json.count("max_position_embeddings", 1..=MAX_CONTEXT)?.unwrap_or(default.max_positions);
        let rope = RopeConfig::parse(json, rope_scaling, head_dim, max_positions)?;
        let moe = (default.experts)(json, num_layers)?;

        // A model with experts in every layer has no use for a dense width, and may give it as zero.
        let all_sparse = moe.as_ref().is_some_and(|moe| (0..num_layers).all(|layer| moe.is_sparse(layer)));
        let dense_widths = usize::from(!all_sparse)..=MAX_WIDTH;

        let default_stop = default.stop_token.filter(|_| !json.is_null("eos_token_id")).into_iter().collect();
        let prediction_layers =
            json.count(json.spelling("num_nextn_predict_layers", "num_mtp_layers"), 0..=MAX_LAYERS)?;
        Ok(Self {
            architecture,
            dtype: FloatType::parse(json)?,
            vocab_size: json.count("vocab_size", 1..=MAX_VOCAB)?.unwrap_or(default.vocab_size),
            hidden_size,
            intermediate_size: json.count("intermediate_size", dense_widths)?.unwrap_or(default.intermediate_size),
            num_layers,
            num_heads,
            num_kv_heads,
            head_dim,
            rms_norm_eps: json.number("rms_norm_eps", 1e-30..=1.0)?.unwrap_or(1e-6),
            qk_norm: default.qk_norm,
            attention_bias: json.flag("attention_bias")?.unwrap_or(false),
            mlp_bias: is_llama && json.flag("mlp_bias")?.unwrap_or(false),
            tie_word_embeddings: json.flag("tie_word_embeddings")?.unwrap_or(false),
            max_context: max_positions.max(rope.extended_context()).min(MAX_CONTEXT),
            latent,
            moe,
            rope,
            quantization: None,
            stop_tokens: stop_tokens(json)?.unwrap_or(default_stop),
            prediction_layers: prediction_layers.unwrap_or(default.prediction_layers),
        })
    }

    /// Refuses dimensions that are each in range, but together make a tensor that no device holds.
    fn refuse_absurd_size(&self, path: &Path) -> Result<()> {
        let experts = self.moe.as_ref().map_or(0, |moe| moe.num_experts * moe.expert_width);
        let heights = [
            ("`vocab_size`", self.vocab_size),
            ("`intermediate_size`", self.intermediate_size),
            ("`num_attention_heads` × `head_dim`", self.num_heads * self.head_dim),
            ("the experts × `moe_intermediate_size`", experts),
        ];
        for (keys, rows) in heights {
            let weights = rows as u64 * self.hidden_size as u64;
            if weights > MAX_WEIGHTS {
                let problem = format!("has {keys} × `hidden_size` = {weights}, over the limit of {MAX_WEIGHTS}");
                return Err(Error::bad_file(path, problem, "correct these keys"));
            }
        }
        Ok(())
    }

    /// Refuses keys that ask for a computation other than the one that this config describes.
    fn refuse_other_maths(&self, json: &Object) -> Result<()> {
        if !matches!(json.text("hidden_act")?, None | Some("silu" | "swish")) {
            return Err(json.unsupported("hidden_act", "the activation must be silu"));
        }
        let fixed_flags = [
            ("is_causal", true, "attention must be causal"),
            ("rope_interleaved", false, "RoPE must pair element j with j + head_dim / 2"),
            ("use_qk_norm", self.qk_norm, "Qwen3 always normalises queries and keys, and the other models never do"),
            ("mlp_bias", self.mlp_bias, "only a llama model can have MLP biases"),
        ];
        for (key, fixed, fix) in fixed_flags {
            if json.flag(key)?.is_some_and(|value| value != fixed) {
                return Err(json.unsupported(key, fix));
            }
        }
        if json.flag("qkv_bias")? == Some(true) && !self.attention_bias {
            return Err(json.unsupported("qkv_bias", "`attention_bias` is the key for attention biases"));
        }
        let must_be_unset = [
            ("shared_expert_intermediate_size", "use a model without a gated shared expert"),
            ("attention_chunk_size", "use a model that attends to its whole context"),
            ("per_layer_config", "use a model whose layers share one config"),
        ];
        for (key, fix) in must_be_unset {
            if json.get(key).is_some_and(|value| as_count(value) != Some(0) && !is_empty_object(value)) {
                return Err(json.unsupported(key, fix));
            }
        }
        Ok(())
    }

    /// Refuses a window only if some layer would use it: released configs name one and leave it off.
    fn refuse_sliding_window(&self, json: &Object) -> Result<()> {
        let fix = "use a model whose layers all attend to the whole context";
        let layer_types = json.parse("layer_types", "a list", Value::as_array)?;
        if let Some(other) = layer_types.into_iter().flatten().find(|kind| *kind != "full_attention") {
            return Err(Error::unsupported(json.path(), format!("{other} in `layer_types`"), fix));
        }
        let enabled = json.flag("use_sliding_window")?.unwrap_or(false);
        let (key, applies) = match self.architecture {
            Architecture::Qwen3Moe => ("use_sliding_window", enabled),
            Architecture::Qwen3 if enabled && layer_types.is_none() => {
                ("use_sliding_window", json.count("max_window_layers", 0..=MAX_LAYERS)?.unwrap_or(28) < self.num_layers)
            }
            Architecture::Qwen3 => return Ok(()),
            Architecture::Llama | Architecture::DeepseekV3 => ("sliding_window", json.get("sliding_window").is_some()),
        };
        if applies
            && !json.is_null("sliding_window")
            && json.count("sliding_window", 1..=u32::MAX as usize)?.unwrap_or(4096) < self.max_context
        {
            return Err(json.unsupported(key, fix));
        }
        Ok(())
    }
}

/// The number of key-value heads of grouped-query attention, and the width of a head.
fn grouped_heads(json: &Object, default: &Facts, num_heads: usize, hidden_size: usize) -> Result<(usize, usize)> {
    let key = "num_key_value_heads";
    let default_kv_heads = default.num_kv_heads.filter(|_| !json.is_null(key));
    let num_kv_heads = json.count(key, 1..=MAX_HEADS)?.or(default_kv_heads).unwrap_or(num_heads);
    if !num_heads.is_multiple_of(num_kv_heads) {
        return Err(json.bad_value(key, format!("a divisor of `num_attention_heads` ({num_heads})")));
    }
    let head_dim = json.count("head_dim", 2..=MAX_HEAD_DIM)?.or(default.head_dim).unwrap_or(hidden_size / num_heads);
    if !(2..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(2) {
        return Err(json.bad_value("head_dim", format!("even and from 2 to {MAX_HEAD_DIM} (it comes to {head_dim})")));
    }
    Ok((num_kv_heads, head_dim))
}

/// `eos_token_id`, which is one id or a list of them.
pub(super) fn stop_tokens(json: &Object) -> Result<Option<Vec<u32>>> {
    let id = |value: &Value| u32::try_from(as_count(value)?).ok();
    json.parse("eos_token_id", "a token id or a list of them", |value| match value {
        Value::Array(ids) => ids.iter().map(id).collect(),
        one => Some(vec![id(one)?]),
    })
}

fn is_empty_object(value: &Value) -> bool {
    value.as_object().is_some_and(|object| object.is_empty())
}
