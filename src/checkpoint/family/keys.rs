//! The keys of `config.json` that no family applies.
//!
//! One that would change the maths is refused by name, and one that is known to play no part is skipped. Any other is
//! skipped as in transformers, with a warning.

use serde_json::Value;

use crate::checkpoint::config::MAX_CONTEXT;
use crate::checkpoint::json::Object;
use crate::checkpoint::{Config, Error, Result};

pub(super) const DUAL_CHUNK: &str = "dual_chunk_attention_config";

/// Each turns on something that the layers do not compute.
const MUST_BE_UNSET: [(&str, &str); 7] = [
    ("attention_chunk_size", "use a model that attends to its whole context"),
    ("per_layer_config", "use a model whose layers share one config"),
    ("attn_logit_softcapping", "use a model that does not cap its attention scores"),
    ("final_logit_softcapping", "use a model that does not cap its logits"),
    ("clip_qkv", "use a model that does not clip its queries, keys and values"),
    ("alibi", "use a model whose positions are given by RoPE alone"),
    ("index_topk", "use a model without sparse attention"),
];

/// The same, but in a hybrid.
const ONLY_IN_HYBRIDS: [(&str, &str); 2] = [
    ("shared_expert_intermediate_size", "use a model without a gated shared expert"),
    ("attn_output_gate", "use a model without a gate on attention's output"),
];

const MUST_BE_ONE: [(&str, &str); 2] =
    [("logit_scale", "use a model that does not scale its logits"), ("rotary_pct", "RoPE must rotate the whole head")];

/// For training, for loading in Python, implied by other keys, or switched off by one that is checked.
const INERT: &[&str] = &[
    "architectures",
    "attention_dropout",
    "auto_map",
    "aux_loss_alpha",
    "bos_token_id",
    "ep_size",
    "gradient_checkpointing",
    "hidden_dropout",
    "id2label",
    "initializer_range",
    "is_llama_config",
    "label2id",
    "max_window_layers",
    "name_or_path",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "pad_token_id",
    "pretraining_tp",
    "qk_head_dim",
    "return_dict",
    "router_aux_loss_coef",
    "sep_token_id",
    "seq_aux",
    "sliding_window",
    "tokenizer_class",
    "transformers.js_config",
    "unsloth_fixed",
    "use_cache",
];

/// A `text_config` repeats the model's type, and the device decides the state's.
const INERT_IN_HYBRIDS: [&str; 3] = ["model_type", "mamba_ssm_dtype", "mtp_use_dedicated_embeddings"];

const VISION: [&str; 5] =
    ["vision_config", "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"];

impl Config {
    /// Accounts for every key that has not been read.
    pub(super) fn settle_other_keys(&self, json: &Object) -> Result<()> {
        self.refuse_other_maths(json)?;
        self.refuse_sliding_window(json)?;
        let latent = self.latent.iter().flat_map(|_| ["head_dim"]);
        self.warn_of_unread(json, latent.chain(INERT_IN_HYBRIDS.into_iter().filter(|_| self.architecture.is_hybrid())));
        Ok(())
    }

    /// The same for the keys around a `text_config`.
    pub(super) fn settle_outer_keys(&self, json: &Object) {
        self.warn_of_unread(json, VISION.into_iter());
    }

    fn warn_of_unread(&self, json: &Object, also_inert: impl Iterator<Item = &'static str>) {
        // msModelSlim's description says what these do.
        let quantised = self.quantization.iter().flat_map(|_| ["quantize", "quantization_config"]);
        json.warn_of_unread(&INERT.iter().copied().chain(also_inert).chain(quantised).collect::<Vec<_>>());
    }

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
        let flags = fixed_flags.map(|(key, fixed, fix)| (key, json.get(key).is_some_and(|value| value != fixed), fix));
        let others = ONLY_IN_HYBRIDS.into_iter().filter(|_| !self.architecture.is_hybrid());
        let unset = others.chain(MUST_BE_UNSET).map(|(key, fix)| (key, json.is_set(key), fix));
        let ones = MUST_BE_ONE.map(|(key, fix)| (key, json.get(key).is_some_and(|value| value != 1.0), fix));
        let has_other_bias = json.is_set("qkv_bias") && !self.attention_bias;
        let bias = ("qkv_bias", has_other_bias, "`attention_bias` is the key for attention biases");
        match flags.into_iter().chain(unset).chain(ones).chain([bias]).find(|&(_, differs, _)| differs) {
            Some((key, _, fix)) => Err(json.unsupported(key, fix)),
            None => Ok(()),
        }
    }

    /// Refuses a window only if some layer would use it: released configs name one and leave it off.
    fn refuse_sliding_window(&self, json: &Object) -> Result<()> {
        let fix = "use a model whose layers all attend to the whole context";
        let layer_types =
            json.parse("layer_types", "a list", Value::as_array)?.filter(|_| !self.architecture.is_hybrid());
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

/// The context within which dual chunk attention is ordinary attention, if the config has it. Past the first chunk it
/// renumbers positions, and past the original context it scales the scores. The defaults are vLLM's.
pub(super) fn dual_chunk_limit(json: &Object) -> Result<Option<usize>> {
    if !json.is_set(DUAL_CHUNK) {
        return Ok(None);
    }
    let block = json.object(DUAL_CHUNK)?;
    let chunk = block.count("chunk_size", 1..=MAX_CONTEXT)?.unwrap_or(8192);
    let local = block.count("local_size", 0..=MAX_CONTEXT)?.unwrap_or(1024);
    if local >= chunk {
        return Err(block.bad_value("local_size", format!("less than `chunk_size` ({chunk})")));
    }
    let original = block.count("original_max_position_embeddings", 0..=MAX_CONTEXT)?.filter(|&tokens| tokens > 0);
    Ok(Some((chunk - local).min(original.unwrap_or(MAX_CONTEXT))))
}
