//! Reading a golden dump, as `docs/reference/golden-format.md` describes it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::routing::{self, GroupedRouting};
use super::{Floors, Reference};
use crate::acl::DType;
use crate::checkpoint::{self, Config, Router};
use crate::validate::files;
use crate::validate::tap::{PROBE_TENSORS, PROBE_WEIGHTS, ROUTER_LOGITS, STATE, block_of_ids, split_name, state_steps};
use crate::{Error, Result};

pub(super) const FORMAT: &str = "ascend-llm-golden";
/// The newest that is read. Version 1 has no probes.
const VERSION: u32 = 2;
pub(super) const PROBES: &str = "probes";
pub(super) const STATES: &str = "states";
pub(super) const TOKEN_IDS: &str = "token_ids";
const DUMP_AGAIN: &str = "make it again with scripts/dump_golden.py";

pub(super) struct Stored {
    pub(super) dtype: DType,
    /// The tokens, a probe's experts or a state's steps.
    pub(super) rows: usize,
    /// Without that axis.
    pub(super) shape: Vec<usize>,
    start: usize,
}

impl Stored {
    fn width(&self) -> usize {
        self.shape.iter().product()
    }

    /// Where the values of `token` start, from the tensor's first byte.
    pub(super) fn offset(&self, token: usize) -> usize {
        token * self.width() * self.dtype.size()
    }
}

pub(crate) struct Dump {
    path: PathBuf,
    pub(super) metadata: HashMap<String, String>,
    token_ids: Vec<u32>,
    steps: Vec<usize>,
    /// Those that it holds in full.
    pub(crate) layers: BTreeSet<usize>,
    taps: Vec<Floors>,
    states: Vec<Floors>,
    /// The floor of each probed block of experts.
    pub(super) probes: BTreeMap<String, f64>,
    noise_dtype: DType,
    routing: Option<GroupedRouting>,
    model: Map<String, Value>,
    tensors: HashMap<String, Stored>,
    map: Mmap,
}

impl Dump {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::parse(path, files::map(path)?).map_err(|problem| files::refusal(path, problem))
    }

    /// Whether a safetensors file with this `metadata` is meant to be a dump.
    pub(crate) fn is_described_by(metadata: &HashMap<String, String>) -> bool {
        metadata.get("format").is_some_and(|format| format == FORMAT)
    }

    pub(super) fn parse(path: &Path, map: Mmap) -> std::result::Result<Self, String> {
        let damaged = |problem: String| format!("{problem}; {DUMP_AGAIN}");
        let (data_start, header) = checkpoint::read_header(&map).map_err(damaged)?;
        let metadata = header.metadata().clone().unwrap_or_default();
        if !Self::is_described_by(&metadata) {
            return Err("is a safetensors file, but no golden dump; make one with scripts/dump_golden.py".into());
        }
        let version: u32 = field(&metadata, "version")?;
        if !(1..=VERSION).contains(&version) {
            return Err(format!(
                "has format version {version}, but this release reads 1 to {VERSION}; upgrade ascend-llm, or \
                 {DUMP_AGAIN} of this release"
            ));
        }
        let noise_dtype = match metadata.get("noise_dtype").map(String::as_str) {
            Some("bf16") => DType::Bf16,
            Some("fp16") => DType::F16,
            _ => return Err(damaged("has a `noise_dtype` that is neither bf16 nor fp16".into())),
        };
        let (steps, taps): (Vec<usize>, Vec<Floors>) = (field(&metadata, "steps")?, field(&metadata, "taps")?);
        if steps.is_empty() || steps.contains(&0) {
            return Err(damaged("has a step without tokens, or no step".into()));
        }
        let probes: BTreeMap<String, f64> = if version == 1 { BTreeMap::new() } else { field(&metadata, PROBES)? };
        let states: Vec<Floors> = if metadata.contains_key(STATES) { field(&metadata, STATES)? } else { Vec::new() };
        let negative = probes.iter().find(|(_, floor)| **floor < 0.0).map(|(block, _)| block);
        if let Some(name) = taps.iter().chain(&states).find(|tap| !tap.are_valid()).map(|tap| &tap.name).or(negative) {
            return Err(damaged(format!("has a negative noise floor for {name}")));
        }

        let tokens = steps.iter().fold(0, |sum: usize, &len| sum.saturating_add(len));
        let mut tensors = HashMap::new();
        let model: Map<String, Value> = field(&metadata, "model")?;
        let experts = model.get("num_experts").and_then(Value::as_u64).unwrap_or(0) as usize;
        let probe_names: Vec<_> = probe_tensors(&probes).collect();
        let of_tokens =
            taps.iter().map(|tap| tap.name.as_str()).chain([TOKEN_IDS]).map(|name| (name, tokens, "tokens"));
        let of_experts = probe_names.iter().map(|name| (name.as_str(), experts, "experts"));
        let of_steps = states.iter().map(|state| (state.name.as_str(), state_steps(steps.len()).len(), "steps"));
        for (name, rows, unit) in of_tokens.chain(of_experts).chain(of_steps) {
            let info = header.info(name).ok_or_else(|| damaged(format!("lacks the tensor {name}")))?;
            let dtype = if name == TOKEN_IDS || block_of_ids(name).is_some() { DType::I32 } else { DType::F32 };
            let rank_fits = (info.shape.len() == 1) == (name == TOKEN_IDS || name.ends_with(PROBE_WEIGHTS));
            if info.dtype != dtype.to_stored()
                || info.shape.first() != Some(&rows)
                || info.shape.contains(&0)
                || !rank_fits
            {
                let (stored, shape) = (info.dtype, &info.shape);
                return Err(damaged(format!("holds {name} as {stored:?} {shape:?}, not {dtype} for {rows} {unit}")));
            }
            let stored =
                Stored { dtype, rows, shape: info.shape[1..].to_vec(), start: data_start + info.data_offsets.0 };
            if tensors.insert(name.to_owned(), stored).is_some() {
                return Err(damaged(format!("lists {name} twice")));
            }
        }
        let ids = map[tensors[TOKEN_IDS].start..].as_chunks().0;
        Ok(Self {
            path: path.into(),
            token_ids: ids[..tokens].iter().copied().map(u32::from_le_bytes).collect(),
            layers: field(&metadata, "layers")?,
            routing: metadata.contains_key(routing::KEY).then(|| field(&metadata, routing::KEY)).transpose()?,
            metadata,
            steps,
            taps,
            states,
            probes,
            model,
            noise_dtype,
            tensors,
            map,
        })
    }

    /// Refuses a dump of another architecture or shape, and any index in it that a card would follow unchecked.
    pub(crate) fn check_model(&self, config: &Config) -> Result<()> {
        let differences: Vec<_> = shape_of(config)
            .into_iter()
            .filter_map(|(key, ours)| {
                let theirs = self.model.get(key).unwrap_or(&Value::Null);
                (*theirs != ours).then(|| format!("{key} is {theirs} in the dump and {ours} in the model"))
            })
            .collect();
        if !differences.is_empty() {
            let differences = differences.join(", ");
            return Err(self.refusal(format!("is of another architecture or shape: {differences}; dump this model")));
        }
        let out_of_range = |what: String| Err(self.refusal(format!("has {what} outside the model; {DUMP_AGAIN}")));
        if let Some(layer) = self.layers.range(config.num_layers..).next() {
            return out_of_range(format!("layer {layer}"));
        }
        if let Some(&id) = self.token_ids.iter().find(|&&id| id as usize >= config.vocab_size) {
            return out_of_range(format!("token id {}", id as i32));
        }
        let experts = 0.0..config.moe.as_ref().map_or(0, |moe| moe.num_experts) as f32;
        for tap in self.taps.iter().filter(|tap| block_of_ids(&tap.name).is_some()) {
            let ids = self.rows(&tap.name, 0..self.token_ids.len());
            if let Some(id) = ids.into_iter().flatten().find(|id| !experts.contains(id)) {
                return out_of_range(format!("expert {id} of {}", tap.name));
            }
        }
        for name in probe_tensors(&self.probes).filter(|name| !name.ends_with(PROBE_WEIGHTS)) {
            if self.tensors[&name].shape != [config.hidden_size] {
                return Err(
                    self.refusal(format!("holds {name} with rows that are not of the hidden size; {DUMP_AGAIN}"))
                );
            }
        }
        let is_of_the_model = |state: &&Floors| {
            let layer = split_name(&state.name).filter(|(_, rest)| rest.strip_suffix(STATE) == Some("linear_attn"));
            layer.is_some_and(|(layer, _)| config.is_linear(layer))
        };
        if let Some(state) = self.states.iter().find(|state| !is_of_the_model(state)) {
            return out_of_range(format!("the state {}", state.name));
        }
        self.check_routing(config)
    }

    fn check_routing(&self, config: &Config) -> Result<()> {
        let is_grouped = config.moe.as_ref().is_some_and(|moe| moe.router != Router::Softmax);
        for (name, logits) in &self.tensors {
            let Some(block) = name.strip_suffix(ROUTER_LOGITS) else { continue };
            if !self.routing.as_ref().map_or(!is_grouped, |routing| is_grouped && routing.covers(block, logits.width()))
            {
                return Err(self.refusal(format!("has no `{}` that fits {block}; {DUMP_AGAIN}", routing::KEY)));
            }
        }
        Ok(())
    }

    /// What made it, such as a release of transformers.
    pub(crate) fn producer(&self) -> &str {
        self.metadata.get("producer").map_or("", String::as_str)
    }

    pub(super) fn stored(&self, name: &str) -> Option<&Stored> {
        self.tensors.get(name)
    }
}

impl Reference for Dump {
    fn token_ids(&self) -> &[u32] {
        &self.token_ids
    }

    fn steps(&self) -> &[usize] {
        &self.steps
    }

    fn taps(&self) -> &[Floors] {
        &self.taps
    }

    fn noise_dtype(&self) -> DType {
        self.noise_dtype
    }

    fn grouped_routing(&self) -> Option<&GroupedRouting> {
        self.routing.as_ref()
    }

    fn probe_floor(&self, block: &str) -> Option<f64> {
        self.probes.get(block).copied()
    }

    fn states(&self) -> &[Floors] {
        &self.states
    }

    fn shape(&self, tap: &str) -> Option<&[usize]> {
        Some(&self.stored(tap)?.shape)
    }

    fn rows(&self, tap: &str, tokens: Range<usize>) -> Option<Vec<f32>> {
        let stored = self.stored(tap)?;
        Some(stored.dtype.decode(&self.map[stored.start..][stored.offset(tokens.start)..stored.offset(tokens.end)]))
    }

    fn refusal(&self, problem: String) -> Error {
        files::refusal(&self.path, problem)
    }
}

pub(super) fn probe_tensors(probes: &BTreeMap<String, f64>) -> impl Iterator<Item = String> {
    probes.keys().flat_map(|block| PROBE_TENSORS.map(|part| format!("{block}{part}")))
}

fn field<T: DeserializeOwned>(metadata: &HashMap<String, String>, key: &str) -> std::result::Result<T, String> {
    let text = metadata.get(key).ok_or_else(|| format!("has no `{key}` in its metadata; {DUMP_AGAIN}"))?;
    serde_json::from_str(text).map_err(|cause| format!("has a damaged `{key}` in its metadata ({cause}); {DUMP_AGAIN}"))
}

/// The dump's `model` object for `config`, with null for the keys that it would not have.
pub(super) fn shape_of(config: &Config) -> [(&'static str, Value); 21] {
    let (moe, latent) = (config.moe.as_ref(), config.latent.as_ref());
    let sparse_layers: Vec<_> = (0..config.num_layers).filter(|&layer| config.is_sparse(layer)).collect();
    let (linear, linear_layers) =
        (config.linear, Vec::from_iter((0..config.num_layers).filter(|&layer| config.is_linear(layer))));
    [
        ("architecture", json!(config.architecture.name())),
        ("vocab_size", json!(config.vocab_size)),
        ("hidden_size", json!(config.hidden_size)),
        ("intermediate_size", json!(config.intermediate_size)),
        ("num_layers", json!(config.num_layers)),
        ("num_heads", json!(config.num_heads)),
        ("num_kv_heads", json!(config.num_kv_heads)),
        ("head_dim", json!(config.head_dim)),
        ("q_lora_rank", json!(latent.map(|latent| latent.query_rank))),
        ("kv_lora_rank", json!(latent.map(|latent| latent.kv_rank))),
        ("qk_nope_head_dim", json!(latent.map(|latent| latent.plain_dim))),
        ("v_head_dim", json!(latent.map(|latent| latent.value_dim))),
        ("linear_num_key_heads", json!(linear.map(|linear| linear.key_heads))),
        ("linear_num_value_heads", json!(linear.map(|linear| linear.value_heads))),
        ("linear_key_head_dim", json!(linear.map(|linear| linear.key_dim))),
        ("linear_value_head_dim", json!(linear.map(|linear| linear.value_dim))),
        ("linear_layers", json!(linear.map(|_| linear_layers))),
        ("num_experts", json!(moe.map(|moe| moe.num_experts))),
        ("top_k", json!(moe.map(|moe| moe.top_k))),
        ("expert_width", json!(moe.map(|moe| moe.expert_width))),
        ("sparse_layers", json!(moe.map(|_| sparse_layers))),
    ]
}
