//! A device against the CPU device, operator by operator, on a real model's tensors.

mod referee;
mod report;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;

use referee::Referee;
pub use report::{Agreement, Disagreement, OperatorAgreement};

use crate::acl::{DType, Device, Stream, ops};
use crate::checkpoint::{Checkpoint, Config};
use crate::error::ensure;
use crate::layers::{BLOCK_SIZE, Backdrop, Batch, Embedding, LayerCache, Loader, Residual, Step};
use crate::model::{DecoderLayer, load_head};
use crate::{Error, Result};

const DEFAULT_PROMPT: &str =
    "The capital of France is Paris. In 1889 a tower of 300 metres was built there, beside the";
/// The length of the default prompt of a model that has no tokenizer.
const DEFAULT_TOKENS: usize = 24;
const SAMPLED_TOP_K: usize = 20;

#[derive(Clone, Debug)]
enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

/// Runs a model on a device, one layer loaded at a time, and repeats each operator call with the same inputs on the CPU
/// device. The prompt's last token is a decode step, and those before it the prefill.
///
/// ```
/// use ascend_llm::acl::{Device, DeviceSpec};
/// use ascend_llm::{checkpoint::Checkpoint, validate::AgainstCpu};
///
/// let checkpoint = Checkpoint::open("test-data/tiny-qwen3-moe")?;
/// let agreement = AgainstCpu::new().layers([0]).run(&checkpoint, &Device::open(DeviceSpec::Auto)?)?;
/// assert!(agreement.passed, "{agreement}");
/// # Ok::<(), ascend_llm::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AgainstCpu {
    prompt: Option<Prompt>,
    layers: Option<Vec<usize>>,
    case_path: Option<PathBuf>,
}

impl AgainstCpu {
    /// Compares every layer and the head on a short prompt, and saves nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The prompt, taken as it stands.
    pub fn prompt(self, text: impl Into<String>) -> Self {
        Self { prompt: Some(Prompt::Text(text.into())), ..self }
    }

    /// The prompt as token ids.
    pub fn prompt_ids(self, ids: impl Into<Vec<u32>>) -> Self {
        Self { prompt: Some(Prompt::Ids(ids.into())), ..self }
    }

    /// Compares only these layers and the embedding, and the head if the last layer is among them. Layers before them
    /// still run, to give them their real inputs.
    pub fn layers(self, layers: impl IntoIterator<Item = usize>) -> Self {
        Self { layers: Some(layers.into_iter().collect()), ..self }
    }

    /// Saves the first call that disagrees as a [`Case`](crate::acl::Case) in this file.
    pub fn save_case(self, path: impl Into<PathBuf>) -> Self {
        Self { case_path: Some(path.into()), ..self }
    }

    /// A call that is wrong, refused or faults is in the result.
    ///
    /// # Errors
    /// If the prompt or the layers do not fit the model, or the model cannot be loaded.
    pub fn run(&self, checkpoint: &Checkpoint, device: &Device) -> Result<Agreement> {
        let tokens = self.tokens(checkpoint)?;
        let count = checkpoint.config().num_layers;
        let layers = self.layers.clone().unwrap_or_else(|| (0..count).collect());
        let last = *layers.iter().max().ok_or_else(|| Error::InvalidInput("no layer was named".into()))?;
        ensure!(last < count, "there is no layer {last}: the model has layers 0 to {}", count - 1);

        let referee = Arc::new(Referee::new(device, self.case_path.clone())?);
        let stream = Stream::with_hook(device, referee.clone())?;
        let result = run_model(&Loader::new(&stream, checkpoint)?, &referee, &tokens, &layers);
        referee.conclude(tokens, result)
    }

    fn tokens(&self, checkpoint: &Checkpoint) -> Result<Vec<u32>> {
        let Config { vocab_size, max_context, .. } = *checkpoint.config();
        let mut tokens = match &self.prompt {
            Some(Prompt::Ids(ids)) => ids.clone(),
            Some(Prompt::Text(text)) => checkpoint.tokenizer()?.encode(text)?,
            None if checkpoint.has_tokenizer() => checkpoint.tokenizer()?.encode(DEFAULT_PROMPT)?,
            None => (0..DEFAULT_TOKENS).map(|index| (index * vocab_size / DEFAULT_TOKENS) as u32).collect(),
        };
        if self.prompt.is_none() {
            tokens.truncate(max_context);
        }
        if let Some(position) = tokens.iter().position(|&id| id as usize >= vocab_size) {
            return Err(Error::TokenOutOfRange { id: tokens[position], position, vocab_size });
        }
        match tokens.len() {
            0 => Err(Error::EmptyPrompt),
            len if len > max_context => {
                Err(Error::PromptTooLong { tokens: Some(len), limit: max_context, max_context })
            }
            _ => Ok(tokens),
        }
    }
}

/// One step on its way through the layers.
struct Pass<'a> {
    name: &'static str,
    step: Step<'a>,
    hidden: Residual<'static>,
}

fn run_model(loader: &Loader, referee: &Referee, tokens: &[u32], layers: &[usize]) -> Result<()> {
    let backdrop = Backdrop::new(loader)?;
    let blocks: Vec<u32> = (0..tokens.len().div_ceil(BLOCK_SIZE) as u32).collect();
    let (prefill, decode) = tokens.split_at(tokens.len() - 1);

    let embedding = Embedding::load(loader)?;
    let mut passes = Vec::new();
    for (name, new, past) in [("prefill", prefill, 0), ("decode", decode, prefill.len())] {
        if !new.is_empty() {
            let mut batch = Batch::new();
            batch.push(new, past, &blocks, new.len());
            referee.watch(Some(("model.embed_tokens".into(), name)));
            let step = backdrop.step(&batch)?;
            passes.push(Pass { name, hidden: embedding.start(&step)?, step });
        }
    }
    drop(embedding);

    for index in 0..=layers.iter().copied().max().unwrap_or(0) {
        loader.stream().release_cached_memory()?;
        let layer = DecoderLayer::load(loader, index)?;
        let mut cache = LayerCache::new(&backdrop, blocks.len())?;
        for pass in &mut passes {
            let watch = |module| {
                referee.watch(layers.contains(&index).then(|| (format!("model.layers.{index}.{module}"), pass.name)));
            };
            let mut hidden = pass.hidden.clone();
            watch("self_attn");
            layer.attend(&pass.step, &mut hidden, &mut cache)?;
            watch("mlp");
            layer.feed_forward(&pass.step, &mut hidden)?;
            hidden.settle(&pass.step)?;
            pass.hidden = hidden.pending_as("");
        }
    }
    match passes.last() {
        Some(pass) if layers.contains(&(loader.config().num_layers - 1)) => run_head(loader, referee, pass),
        _ => Ok(()),
    }
}

/// The logits, and what sampling and scoring do with them.
fn run_head(loader: &Loader, referee: &Referee, pass: &Pass) -> Result<()> {
    let vocab_size = loader.config().vocab_size;
    loader.stream().release_cached_memory()?;
    let (norm, head) = load_head(loader, None)?;
    referee.watch(Some(("model.norm".into(), pass.name)));
    let hidden = pass.hidden.clone().normed(&pass.step, &norm)?;

    referee.watch(Some(("lm_head".into(), pass.name)));
    let logits = head.forward(&hidden)?;
    ops::arg_max(&logits)?;
    ops::top_k(&logits, SAMPLED_TOP_K.min(vocab_size))?;
    ops::log_softmax(&ops::cast(&logits, DType::F32)?)?;
    Ok(())
}
