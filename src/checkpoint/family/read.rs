//! The keys of `config.json` that all families share, as transformers 4 and 5 write them.

use std::path::Path;

use serde_json::Value;

use super::{Defaults, Family};
use crate::checkpoint::config::{
    MAX_CONTEXT, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH, Multipliers, stop_tokens,
};
use crate::checkpoint::json::{Object, as_count};
use crate::checkpoint::quant::Scheme;
use crate::checkpoint::{Config, Error, FloatType, LatentConfig, Overrides, Result, RopeConfig};

/// In a matrix, or in one projection of all a layer's experts. Kimi K2's is a twelfth of it.
const MAX_WEIGHTS: u64 = 1 << 36;

const EXTEND_CONTEXT: &str = "lower --max-model-len, or extend the context with --rope-scaling \
    '{\"rope_type\": \"yarn\", \"factor\": F, \"original_max_position_embeddings\": N}', which gives F times N tokens";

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
        let mut config = Family::named_in(&json)?.parse(&json, overrides.rope_scaling.as_ref())?;
        config.quantization = Scheme::find(&json, overrides.quantize)?;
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

    /// Refuses dimensions that are each in range, but together make a tensor that no device holds.
    fn refuse_absurd_size(&self, path: &Path) -> Result<()> {
        let experts = self.moe.as_ref().map_or(0, |moe| moe.num_experts * moe.expert_width);
        let heights = [
            ("`vocab_size`", self.vocab_size),
            ("`intermediate_size`", self.intermediate_size),
            ("`num_attention_heads` × `head_dim`", self.num_heads * self.head_dim),
            ("the experts × their width", experts),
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
        if let Some(key) = (self.architecture.family().window_switch)(json, self)?
            && !json.is_null("sliding_window")
            && json.count("sliding_window", 1..=u32::MAX as usize)?.unwrap_or(4096) < self.max_context
        {
            return Err(json.unsupported(key, fix));
        }
        Ok(())
    }
}

impl Family {
    pub(super) fn parse(&self, json: &Object, rope_scaling: Option<&Value>) -> Result<Config> {
        let default = &self.defaults;
        let hidden_size = json.count("hidden_size", 1..=MAX_WIDTH)?.unwrap_or(default.hidden_size);
        let num_layers = json.count("num_hidden_layers", 1..=MAX_LAYERS)?.unwrap_or(default.num_layers);
        let num_heads = json.count("num_attention_heads", 1..=MAX_HEADS)?.unwrap_or(default.num_heads);

        let latent = self.is_latent.then(|| LatentConfig::parse(json, num_heads)).transpose()?;
        let (num_kv_heads, head_dim) = match &latent {
            Some(latent) => (1, latent.rotary_dim),
            None => grouped_heads(json, default, num_heads, hidden_size)?,
        };
        let max_positions = json.count("max_position_embeddings", 1..=MAX_CONTEXT)?.unwrap_or(default.max_positions);
        let rope = RopeConfig::parse(json, rope_scaling, head_dim, max_positions)?;
        let default_stop = default.stop_token.filter(|_| !json.is_null("eos_token_id")).into_iter().collect();
        let prediction_layers =
            json.count(json.spelling("num_nextn_predict_layers", "num_mtp_layers"), 0..=MAX_LAYERS)?;
        let mut config = Config {
            architecture: self.architecture,
            dtype: float_type(json)?,
            vocab_size: json.count("vocab_size", 1..=MAX_VOCAB)?.unwrap_or(default.vocab_size),
            hidden_size,
            intermediate_size: json.count("intermediate_size", 0..=MAX_WIDTH)?.unwrap_or(default.intermediate_size),
            num_layers,
            num_heads,
            num_kv_heads,
            head_dim,
            rms_norm_eps: json.number("rms_norm_eps", 1e-30..=1.0)?.unwrap_or(1e-6),
            qk_norm: self.qk_norm,
            attention_bias: json.flag("attention_bias")?.unwrap_or(false),
            mlp_bias: false,
            tie_word_embeddings: json.flag("tie_word_embeddings")?.unwrap_or(false),
            max_context: max_positions.max(rope.extended_context()).min(MAX_CONTEXT),
            latent,
            moe: None,
            rope,
            multipliers: Multipliers::NONE,
            moe_names: self.moe_names[0],
            quantization: None,
            stop_tokens: stop_tokens(json)?.unwrap_or(default_stop),
            prediction_layers: prediction_layers.unwrap_or(default.prediction_layers),
        };
        (self.read_own_keys)(json, &mut config)?;
        // Only a model with experts in every layer has no use for a dense width, and may give it as zero.
        if (0..num_layers).any(|layer| !config.is_sparse(layer)) {
            json.count("intermediate_size", 1..=MAX_WIDTH)?;
        }
        Ok(config)
    }
}

/// The number of key-value heads of grouped-query attention, and the width of a head.
fn grouped_heads(json: &Object, default: &Defaults, num_heads: usize, hidden_size: usize) -> Result<(usize, usize)> {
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

fn float_type(json: &Object) -> Result<FloatType> {
    let key = json.spelling("dtype", "torch_dtype");
    match json.text(key)?.map(|name| name.trim_start_matches("torch.")) {
        None | Some("bfloat16" | "auto") => Ok(FloatType::Bf16),
        Some("float16" | "half") => Ok(FloatType::F16),
        Some("float32" | "float") => Ok(FloatType::F32),
        Some(_) => Err(json.unsupported(key, "use a bfloat16, float16 or float32 checkpoint")),
    }
}

fn is_empty_object(value: &Value) -> bool {
    value.as_object().is_some_and(|object| object.is_empty())
}
