//! Writing a float checkpoint out again as compressed-tensors.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use serde_json::{Map, Value, json};

use super::Quantizer;
use super::destination::Destination;
use super::shard::{self, Entry, Item};
use crate::checkpoint::draft::MtpSpec;
use crate::checkpoint::json::Object;
use crate::checkpoint::module::{Module, Role};
use crate::checkpoint::quant::{Form, INT4_GROUP, IntType};
use crate::checkpoint::{Checkpoint, Config, DraftMethod, Error, Overrides, Result, Weights, files};

/// What a model needs beside its config and weights, here or in transformers.
const COMPANIONS: [&str; 12] = [
    files::GENERATION_CONFIG,
    files::TOKENIZER,
    files::TOKENIZER_CONFIG,
    files::SPECIAL_TOKENS,
    files::CHAT_TEMPLATE,
    "additional_chat_templates",
    "added_tokens.json",
    "chat_template.json",
    "merges.txt",
    "tiktoken.model",
    "tokenizer.model",
    "vocab.json",
];

/// What the names of a hybrid's vision tower and draft layer start with. The text model runs without them, so they are
/// copied as they are, for other engines and for speculation.
const OTHER_MODELS: [&str; 3] = ["model.visual.", "visual.", "mtp."];

/// Writes a float checkpoint as a quantised one in compressed-tensors' `pack-quantized` format, with the integers that
/// [`Overrides::quantize`] gives while loading.
///
/// ```
/// use ascend_llm::checkpoint::{Checkpoint, IntType, Quantization};
///
/// # let scratch = tempfile::tempdir().unwrap();
/// # let out = scratch.path().join("tiny-int4");
/// Quantization::new("test-data/tiny-qwen3-moe", IntType::Int4).write(&out)?;
/// assert!(Checkpoint::open(&out)?.weights().contains("lm_head.weight_packed"));
/// # Ok::<(), ascend_llm::checkpoint::Error>(())
/// ```
#[must_use]
pub struct Quantization<'a> {
    model: PathBuf,
    int: IntType,
    max_shard_bytes: u64,
    on_progress: Box<dyn FnMut(u64, u64) + Send + 'a>,
}

impl<'a> Quantization<'a> {
    /// Prepares to quantise the model in the folder `model` to int8 or int4.
    pub fn new(model: impl Into<PathBuf>, int: IntType) -> Self {
        Self { model: model.into(), int, max_shard_bytes: 4_000_000_000, on_progress: Box::new(|_, _| {}) }
    }

    /// The most bytes of tensors in a file, 4 GB by default. A larger module gets a file to itself.
    pub fn max_shard_bytes(self, max_shard_bytes: u64) -> Self {
        Self { max_shard_bytes, ..self }
    }

    /// Calls `callback(done, total)`, in bytes, as the tensors are written.
    pub fn on_progress(self, callback: impl FnMut(u64, u64) + Send + 'a) -> Self {
        Self { on_progress: Box::new(callback), ..self }
    }

    /// Writes the weights, config, tokenizer, chat template and licence to the folder `out`, and gives the bytes of the
    /// weights.
    ///
    /// One module is in memory at a time. The files appear in `out` at the end. If it exists, it keeps its permissions.
    ///
    /// # Errors
    /// If the model cannot be opened, is already quantised or has a weight that is not finite; if the type is int2; if
    /// `out` is anything but absent or an empty folder; or if writing fails. `out` is then as it was.
    pub fn write(mut self, out: impl AsRef<Path>) -> Result<u64> {
        let overrides = Overrides::new().quantize(self.int).draft_method(DraftMethod::Auto);
        let checkpoint = Checkpoint::open_with(&self.model, &overrides)?;
        let quantizer = Quantizer::new(&checkpoint, self.int);
        let stored = Weights::open(&self.model)?;
        let items = items(&checkpoint, &stored, self.int)?;
        let companions = companions(&self.model);
        let destination = Destination::begin(out.as_ref(), &self.model)?;
        companions.iter().try_for_each(|name| self.copy(name, &destination))?;

        let size = |item: &Item| item.entries(quantizer.float).iter().map(Entry::bytes).sum::<u64>();
        let (total, mut done) = (items.iter().map(size).sum(), 0);
        let shards = split(&items, self.max_shard_bytes, size);
        let mut weight_map = Map::new();
        for (index, items) in shards.iter().enumerate() {
            let name = match shards.len() {
                1 => files::WEIGHTS.into(),
                count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
            };
            let mut advance = |bytes| {
                done += bytes;
                (self.on_progress)(done, total);
            };
            destination.create(&name, |file, path| shard::write(file, path, items, &quantizer, &mut advance))?;
            let entries = items.iter().flat_map(|item| item.entries(quantizer.float));
            weight_map.extend(entries.map(|entry| (entry.name, name.as_str().into())));
        }
        if shards.len() > 1 {
            let index = json!({"metadata": {"total_size": total}, "weight_map": weight_map});
            destination.write_json(files::WEIGHTS_INDEX, &index)?;
        }
        // The config comes last, so that what a killed process leaves behind is not a model.
        destination.write_json(files::CONFIG, &config(&checkpoint, &items, self.int)?)?;
        destination.finish()?;
        Ok(total)
    }

    fn copy(&self, name: &str, destination: &Destination) -> Result<()> {
        let (mut source, _) = files::open(&self.model.join(name))?;
        destination
            .create(name, |file, path| io::copy(&mut source, file).map(drop).map_err(|cause| Error::write(path, cause)))
    }
}

impl fmt::Debug for Quantization<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Quantization").field("model", &self.model).field("int", &self.int).finish_non_exhaustive()
    }
}

/// The files to copy from `model`: its companions and licences, and the files anywhere under a folder of those.
fn companions(model: &Path) -> Vec<String> {
    let is_wanted = |name: &String| COMPANIONS.contains(&name.as_str()) || files::is_licence(name);
    let (mut pending, mut found) = (Vec::from_iter(files::list(model).into_iter().filter(is_wanted)), Vec::new());
    while let Some(name) = pending.pop() {
        let path = model.join(&name);
        if !path.is_dir() {
            found.push(name);
        } else if !(name.contains('/') && path.is_symlink()) {
            // A link inside a folder could lead back to it.
            pending.extend(files::list(&path).into_iter().map(|inner| format!("{name}/{inner}")));
        }
    }
    found
}

/// DeepSeek's MTP layer, which is stored as one more of the model's layers and is quantised like them.
fn own_mtp(config: &Config) -> Option<MtpSpec> {
    config.mtp().filter(|_| !config.architecture.is_hybrid())
}

/// The modules that are quantised if their role and shape allow.
fn modules(config: &Config) -> Vec<Module> {
    config.spec().modules().chain(own_mtp(config).into_iter().flat_map(|mtp| mtp.layer.modules())).collect()
}

/// Everything to be written. Stacked experts are taken apart, as the format has no stacked form.
fn items<'a>(checkpoint: &'a Checkpoint, stored: &'a Weights, int: IntType) -> Result<Vec<Item<'a>>> {
    let weights = checkpoint.weights();
    let (mut items, mut copied) = (Vec::new(), weights.names().collect::<BTreeSet<_>>());
    for module in modules(checkpoint.config()) {
        if let Some(form) = Form::quantizing(&module, int) {
            copied.remove(weights.matrix(&module)?.tensor.name());
            items.push(Item::Quantized { module, form });
        }
    }
    for name in copied {
        items.push(Item::Copied(weights.get(name)?));
    }
    let is_other = |name: &&str| OTHER_MODELS.iter().any(|start| name.starts_with(start)) && !weights.contains(name);
    for name in stored.names().filter(is_other).filter(|_| checkpoint.config().architecture.is_hybrid()) {
        items.push(Item::Copied(stored.get(name)?));
    }
    // A layer's tensors then share a file.
    items.sort_by(|a, b| a.name().cmp(b.name()));
    Ok(items)
}

/// Runs of `items` whose sizes sum to at most `limit`, or that are one item long.
fn split<T>(items: &[T], limit: u64, size: impl Fn(&T) -> u64) -> Vec<&[T]> {
    let (mut runs, mut start, mut filled) = (Vec::new(), 0, 0);
    for (index, size) in items.iter().map(size).enumerate() {
        if index > start && filled + size > limit {
            runs.push(&items[start..index]);
            (start, filled) = (index, 0);
        }
        filled += size;
    }
    runs.push(&items[start..]);
    runs
}

/// The model's own `config.json`, with a `quantization_config` that describes `items`.
fn config(checkpoint: &Checkpoint, items: &[Item], int: IntType) -> Result<Value> {
    let group = |int: IntType, targets: Vec<&str>| {
        let (strategy, size) = if int == IntType::Int4 { ("group", Some(INT4_GROUP)) } else { ("channel", None) };
        let weights = json!({
            "num_bits": int.bits(), "type": "int", "symmetric": true, "strategy": strategy, "group_size": size, "dynamic": false,
        });
        json!({"targets": targets, "weights": weights, "format": "pack-quantized"})
    };
    // The head is named even where `Linear` would do, because not every engine counts it as one.
    let named = items.iter().filter_map(|item| match item {
        Item::Quantized { module, form } if form.int != int || module.role == Role::Head => Some(module.path.as_str()),
        _ => None,
    });
    let named: Vec<_> = named.collect();
    let mut groups = json!({"group_0": group(int, vec!["Linear"])});
    if !named.is_empty() {
        groups["group_1"] = group(IntType::Int8, named);
    }
    let spec = checkpoint.config().spec();
    let floats = modules(checkpoint.config())
        .into_iter()
        .filter(|module| module.role != Role::Embedding && Form::quantizing(module, int).is_none());
    // vLLM reads this projection only in float.
    let floats = floats.chain(own_mtp(checkpoint.config()).map(|mtp| mtp.projection));
    let tied_head = spec.is_tied.then(|| checkpoint.config().untied_head());
    let others = OTHER_MODELS.iter().filter(|start| items.iter().any(|item| item.name().starts_with(*start)));
    let others = others.map(|start| format!("re:{}", fancy_regex::escape(start)));
    let ignored: Vec<_> = floats.chain(tied_head).map(|module| module.path).chain(others).collect();

    let mut config = Object::read(&checkpoint.dir().join(files::CONFIG))?.into_map();
    config.insert("tie_word_embeddings".into(), spec.is_tied.into());
    let quantization = json!({
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored,
    });
    config.insert("quantization_config".into(), quantization);
    Ok(config.into())
}
