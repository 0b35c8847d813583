//! An EAGLE3 head's `config.json`, in both published formats, and the modules that it implies.
//!
//! The flat format is a Llama config with a few more keys. That of the `speculators` package holds the layer's config
//! under a key of its own.

use std::path::Path;

use serde_json::Value;

use crate::checkpoint::config::{MAX_CONTEXT, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH};
use crate::checkpoint::json::{Object, as_count};
use crate::checkpoint::spec::{MixerSpec, ModelSpec, Module, NormSpec, Role};
use crate::checkpoint::{Architecture, Config, Error, Result};

const ALGORITHM: &str = "speculators_model_type";
const LAYER_CONFIG: &str = "transformer_layer_config";
const TAP_LIST: &str = "eagle_aux_hidden_state_layer_ids";
const DRAFT_VOCAB: &str = "draft_vocab_size";
const MAX_TAPS: usize = 16;
const ONLY_EAGLE3: &str = "the draft model must be an EAGLE3 head";
const OTHER_TARGET: &str = "use a head that was trained for this model";

/// Each is set by a head that drafts in parallel, or is quantised.
const MUST_BE_UNSET: [(&str, &str); 6] = [
    ("dflash_config", ONLY_EAGLE3),
    ("parallel_drafting", ONLY_EAGLE3),
    ("pard_token", ONLY_EAGLE3),
    ("ptd_token_id", ONLY_EAGLE3),
    ("quantization_config", "use the head's bf16 or fp16 release, which also serves a quantised model"),
    ("compression_config", "use the head's bf16 or fp16 release, which also serves a quantised model"),
];

/// The switches of NVIDIA's `eagle_config`, as EAGLE3 has them.
const FIXED_SWITCHES: [(&str, bool); 4] = [
    ("use_aux_hidden_state", true),
    ("use_input_layernorm_in_first_layer", true),
    ("use_last_layernorm", true),
    ("use_mtp_layernorm", false),
];

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Eagle3Config {
    /// Its one layer, as a model with the target's vocabulary and context.
    pub layer: Config,
    pub draft_vocab_size: usize,
    /// The target's layers whose inputs it reads, ascending. One past the last stands for that layer's output.
    pub taps: Vec<usize>,
    /// Whether the residual stream starts from the normed hidden state.
    pub norm_before_residual: bool,
    /// Whether the next draft's hidden state is taken after the last norm.
    pub norm_output: bool,
    norm_before_fc: bool,
    fc_norm: bool,
    /// Whether the target holds its residual stream multiplied by a rotation.
    is_rotated: bool,
    /// Until the files are read, it is what is usual.
    pub contents: Contents,
}

/// What only a head's files tell.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Contents {
    pub(super) layer_path: &'static str,
    /// If not, the target's serves.
    pub has_embedding: bool,
    /// If not, the target's serves.
    pub has_lm_head: bool,
    /// Whether its token ids differ from the target's.
    pub maps_tokens: bool,
}

/// `features = fc(input_norm(tap_norms(rotation(taps))))`, which the layer reads beside a token's embedding.
#[derive(Clone, Debug)]
pub(crate) struct Eagle3Spec {
    /// Turns what a rotated target holds back into what the head was trained on.
    pub rotation: Option<Module>,
    /// One for each tap, or none.
    pub tap_norms: Vec<NormSpec>,
    pub input_norm: Option<NormSpec>,
    pub fc: Module,
    pub hidden_norm: NormSpec,
    /// The queries, keys and values of its one layer read rows of twice the hidden size.
    pub model: ModelSpec,
}

impl Eagle3Config {
    pub(in crate::checkpoint) fn is_described_by(json: &Object) -> bool {
        let class = json.get("architectures").and_then(|classes| classes.get(0)?.as_str()).unwrap_or_default();
        match json.get(ALGORITHM) {
            Some(algorithm) => algorithm == "eagle3",
            None => {
                class.to_lowercase().contains("eagle3") || (class == "LlamaForCausalLM" && json.is_set(DRAFT_VOCAB))
            }
        }
    }

    /// Refuses a config that is no EAGLE3 head's, so that no weights are downloaded for it.
    pub(in crate::checkpoint) fn recognise(path: &Path) -> Result<Object> {
        let json = Object::read(path)?;
        if !Self::is_described_by(&json) {
            return Err(json.unsupported(json.spelling(ALGORITHM, "architectures"), ONLY_EAGLE3));
        }
        if let Some((key, fix)) = MUST_BE_UNSET.into_iter().find(|(key, _)| json.is_set(key)) {
            return Err(json.unsupported(key, fix));
        }
        let switches = json.object("eagle_config")?;
        for (key, fixed) in FIXED_SWITCHES {
            if switches.flag(key)?.is_some_and(|value| value != fixed) {
                return Err(switches.unsupported(key, ONLY_EAGLE3));
            }
        }
        if switches.count("parallel_draft_step", 0..=MAX_CONTEXT)?.is_some_and(|tokens| tokens > 1) {
            return Err(switches.unsupported("parallel_draft_step", ONLY_EAGLE3));
        }
        Ok(json)
    }

    pub(super) fn read(path: &Path, target: &Config) -> Result<Self> {
        let json = Self::recognise(path)?;
        let nested = json.get(LAYER_CONFIG).map(|_| json.object(LAYER_CONFIG)).transpose()?;
        let flag = |key| Ok::<_, Error>(json.flag(key)?.unwrap_or(false));
        let (norm_output, norm_before_fc, fc_norm) = (flag("norm_output")?, flag("norm_before_fc")?, flag("fc_norm")?);
        if norm_before_fc && fc_norm {
            return Err(json.bad_value("fc_norm", "false where `norm_before_fc` is true"));
        }
        // As in vLLM. The package itself always writes the key.
        let norm_before_residual = json.flag("norm_before_residual")?.unwrap_or(nested.is_some());
        let draft_vocab_size = json.count(DRAFT_VOCAB, 1..=MAX_VOCAB)?;
        let target_hidden_size = json.count("target_hidden_size", 1..=MAX_WIDTH)?;
        let taps = taps(&json, target)?;
        check_verifier(&json, target)?;

        let layer = Config::of_draft_layer(nested.as_ref().unwrap_or(&json), target.max_context)?;
        let hidden_size = target_hidden_size.unwrap_or(layer.hidden_size);
        for (key, own, targets) in
            [("hidden_size", hidden_size, target.hidden_size), ("vocab_size", layer.vocab_size, target.vocab_size)]
        {
            if own != targets {
                let problem = format!("is of a head for a model whose `{key}` is {own}, but this one's is {targets}");
                return Err(Error::bad_file(path, problem, OTHER_TARGET));
            }
        }
        if layer.hidden_size != hidden_size {
            return Err(json.unsupported("target_hidden_size", "use a head that is as wide as its target"));
        }
        let draft_vocab_size = draft_vocab_size.unwrap_or(layer.vocab_size);
        if draft_vocab_size > layer.vocab_size {
            return Err(json.bad_value(DRAFT_VOCAB, format!("at most `vocab_size` ({})", layer.vocab_size)));
        }
        let maps_tokens = draft_vocab_size < layer.vocab_size;
        Ok(Self {
            layer,
            draft_vocab_size,
            taps,
            norm_before_residual,
            norm_output,
            norm_before_fc,
            fc_norm,
            is_rotated: target.rotation_file().is_some(),
            contents: Contents { layer_path: "midlayer", has_embedding: false, has_lm_head: true, maps_tokens },
        })
    }

    pub fn spec(&self) -> Eagle3Spec {
        let (config, taps, path) = (&self.layer, self.taps.len(), self.contents.layer_path);
        let hidden = config.hidden_size;
        let mut layer = config.layer_at(path.into(), false, false);
        if let MixerSpec::Grouped(attention) = &mut layer.mixer {
            for module in &mut attention.qkv {
                (module.shape[1], module.input_norm) = (2 * hidden, None);
            }
        }
        let tap_norms = (0..taps).filter(|_| self.fc_norm).map(|tap| config.norm(format!("fc_norm.{tap}"), hidden));
        Eagle3Spec {
            rotation: self.is_rotated.then(|| Module::new("global_rotation", [hidden, hidden], Role::Projection)),
            tap_norms: tap_norms.collect(),
            input_norm: self.norm_before_fc.then(|| config.norm("input_norm".into(), taps * hidden)),
            fc: Module::new("fc", [hidden, taps * hidden], Role::Projection),
            hidden_norm: config.norm(format!("{path}.hidden_norm"), hidden),
            model: ModelSpec {
                embedding: Module::new("embed_tokens", [config.vocab_size, hidden], Role::Embedding),
                layers: vec![layer],
                norm: config.norm("norm".into(), hidden),
                head: Module::new("lm_head", [self.draft_vocab_size, hidden], Role::Head),
                is_tied: false,
                ..config.spec()
            },
        }
    }
}

/// The list inside `eagle_config` counts layers' outputs, and the one outside it their inputs.
fn taps(json: &Object, target: &Config) -> Result<Vec<usize>> {
    let list = |json: &Object, offset: usize| {
        json.parse(TAP_LIST, &format!("a list of at most {MAX_TAPS} layer numbers"), |list| {
            let layer = |id: &Value| Some(as_count(id).filter(|&id| id <= MAX_LAYERS)? + offset);
            list.as_array().filter(|ids| ids.len() <= MAX_TAPS)?.iter().map(layer).collect::<Option<Vec<_>>>()
        })
    };
    let listed = [list(&json.object("eagle_config")?, 1)?, list(json, 0)?];
    let (listed, layers) = (listed.into_iter().flatten().find(|taps| !taps.is_empty()), target.num_layers);
    let mut taps = listed.unwrap_or_else(|| vec![layers.min(2), layers / 2, layers.saturating_sub(3)]);
    // NVIDIA's list is out of order, and vLLM and SGLang join the taps as the layers run.
    taps.sort_unstable();
    if let Some(last) = taps.last().filter(|&&last| last > layers) {
        let problem = format!("has `{TAP_LIST}` that needs {last} layers, but the model has {layers}");
        return Err(Error::bad_file(json.path(), problem, OTHER_TARGET));
    }
    Ok(taps)
}

/// Sizes do not tell all models apart: Qwen3-8B is as wide as Qwen3-235B-A22B.
fn check_verifier(json: &Object, target: &Config) -> Result<()> {
    let verifier = json.object("speculators_config")?.object("verifier")?;
    let class = verifier.get("architectures").and_then(|classes| classes.get(0)?.as_str());
    // Converted heads may name Llama whatever their target is.
    match class.zip(class.and_then(Architecture::of_class).filter(|&named| named != Architecture::Llama)) {
        Some((class, architecture)) if architecture != target.architecture => {
            let problem = format!("is of a head for a {class}, but the model is a {}", target.architecture.name());
            Err(Error::bad_file(json.path(), problem, OTHER_TARGET))
        }
        _ => Ok(()),
    }
}
