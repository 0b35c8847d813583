//! The keys of `config.json` that all families share, as transformers 4 and 5 write them.

use std::path::Path;

use serde_json::Value;

use super::keys::{DUAL_CHUNK, dual_chunk_limit};
use super::{Defaults, Family, Hybrid};
use crate::checkpoint::config::{
    MAX_CONTEXT, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH, Multipliers, stop_tokens,
};
use crate::checkpoint::draft::Eagle3Config;
use crate::checkpoint::json::Object;
use crate::checkpoint::quant::Scheme;
use crate::checkpoint::{
    Architecture, Config, DraftMethod, Error, FloatType, LatentConfig, Overrides, Result, RopeConfig,
};

/// In a matrix, or in one projection of all a layer's experts. Kimi K2's is a twelfth of it.
const MAX_WEIGHTS: u64 = 1 << 36;

const TEXT_CONFIG: &str = "text_config";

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
        let outer = Object::read(path)?;
        if Eagle3Config::is_described_by(&outer) {
            return Err(Error::bad_file(
                path,
                "is of a draft head",
                "give it with --draft-model, and its model with --model",
            ));
        }
        let family = Family::named_in(&outer)?;
        let is_nested = family.hybrid == Some(Hybrid::Separate) && outer.get(TEXT_CONFIG).is_some();
        let text = is_nested.then(|| outer.object(TEXT_CONFIG)).transpose()?;
        let json = text.as_ref().unwrap_or(&outer);
        let mut config = family.parse(json, overrides.rope_scaling.as_ref())?;
        let quantised = if json.is_set("quantization_config") { json } else { &outer };
        config.quantization = Scheme::find(quantised, overrides.quantize)?;
        if is_nested {
            config.nest_in(&outer)?;
        }
        if let Some(limit) = dual_chunk_limit(json)?.filter(|&limit| limit < config.max_context) {
            match overrides.max_context {
                Some(asked) if asked > limit => {
                    let fix = format!("it changes attention past {limit} tokens, so lower --max-model-len to that");
                    return Err(json.unsupported(DUAL_CHUNK, fix));
                }
                Some(_) => {}
                None => tracing::warn!(
                    "`{DUAL_CHUNK}` in {} is not applied, so the context is the {limit} tokens that it leaves unchanged",
                    path.display()
                ),
            }
            config.max_context = limit;
        }
        if let Some(asked) = overrides.max_context {
            if !(1..=config.max_context).contains(&asked) {
                let problem = format!("allows a context of {} tokens, not {asked}", config.max_context);
                return Err(Error::bad_file(path, problem, EXTEND_CONTEXT));
            }
            config.max_context = asked;
        }
        config.refuse_absurd_size(path)?;
        config.settle_other_keys(json)?;
        config.draft = config.choose_draft(path, overrides.draft.as_ref().unwrap_or(&DraftMethod::Lookup))?;
        Ok(config)
    }

    /// The one layer of an EAGLE3 head. Its own `max_position_embeddings` may be only how far it was trained.
    pub(in crate::checkpoint) fn of_draft_layer(json: &Object, max_context: usize) -> Result<Self> {
        let family = Family::named_in(json).ok();
        let family = family.filter(|family| matches!(family.architecture, Architecture::Llama | Architecture::Qwen3));
        let family = family.ok_or_else(|| json.unsupported("model_type", "a head's layer must be llama or qwen3"))?;
        let config = Self { max_context, ..family.parse(json, None)? };
        if config.num_layers != 1 {
            return Err(json.unsupported("num_hidden_layers", "use a head of one layer"));
        }
        config.refuse_absurd_size(json.path())?;
        config.settle_other_keys(json)?;
        Ok(config)
    }

    /// Takes what bears on the text model from the config of a model that also sees images.
    fn nest_in(&mut self, outer: &Object) -> Result<()> {
        self.is_nested = true;
        self.tie_word_embeddings |= outer.flag("tie_word_embeddings")?.unwrap_or(false);
        self.stop_tokens.extend(stop_tokens(outer)?.into_iter().flatten());
        if let Some(dtype) = float_type(outer)?.filter(|_| !self.declares_dtype) {
            (self.dtype, self.declares_dtype) = (dtype, true);
        }
        self.settle_outer_keys(outer);
        Ok(())
    }

    /// Refuses dimensions that are each in range, but together make a tensor that no device holds.
    fn refuse_absurd_size(&self, path: &Path) -> Result<()> {
        let experts = self.moe.as_ref().map_or(0, |moe| moe.num_experts * moe.expert_width);
        let heights = [
            ("`vocab_size`", self.vocab_size),
            ("`intermediate_size`", self.intermediate_size),
            ("`num_attention_heads` × `head_dim`", self.num_heads * self.head_dim),
            ("the experts × their width", experts),
            ("linear attention's heads × their width", self.linear.map_or(0, |linear| linear.channels().iter().sum())),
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
        let rope = RopeConfig::parse(json, rope_scaling, head_dim, self.hybrid.map(|_| 0.25), max_positions)?;
        let default_stop = default.stop_token.filter(|_| !json.is_null("eos_token_id")).into_iter().collect();
        let prediction_layers =
            json.count(json.spelling("num_nextn_predict_layers", "num_mtp_layers"), 0..=MAX_LAYERS)?;
        let dtype = float_type(json)?;
        let mut config = Config {
            architecture: self.architecture,
            dtype: dtype.unwrap_or(FloatType::Bf16),
            declares_dtype: dtype.is_some(),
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
            linear: None,
            linear_layers: Vec::new(),
            is_nested: false,
            moe: None,
            rope,
            multipliers: Multipliers::NONE,
            moe_names: self.moe_names[0],
            quantization: None,
            stop_tokens: stop_tokens(json)?.unwrap_or(default_stop),
            prediction_layers: prediction_layers.unwrap_or(default.prediction_layers),
            draft: None,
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

fn float_type(json: &Object) -> Result<Option<FloatType>> {
    let key = json.spelling("dtype", "torch_dtype");
    match json.text(key)?.map(|name| name.trim_start_matches("torch.")) {
        None | Some("auto") => Ok(None),
        Some("bfloat16") => Ok(Some(FloatType::Bf16)),
        Some("float16" | "half") => Ok(Some(FloatType::F16)),
        Some("float32" | "float") => Ok(Some(FloatType::F32)),
        Some(_) => Err(json.unsupported(key, "use a bfloat16, float16 or float32 checkpoint")),
    }
}
