//! A device against the CPU device, operator by operator, on a real model's tensors.

mod referee;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use referee::{CallSite, Referee};

use super::drive::{self, Route, Stage, Visitor};
use super::prompt::{self, Prompt};
use super::report::Agreement;
use crate::acl::{DType, Device, Stream, Tensor, ops};
use crate::checkpoint::{Checkpoint, Config};
use crate::error::ensure;
use crate::weights::Loader;
use crate::{Error, Result};

const DEFAULT_PROMPT: &str =
    "The capital of France is Paris. In 1889 a tower of 300 metres was built there, beside the";
/// The length of the default prompt of a model that has no tokenizer.
const DEFAULT_TOKENS: usize = 24;
const SAMPLED_TOP_K: usize = 20;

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

    /// Saves the first call that disagrees as a [`Case`](crate::acl::Case) in this file. It replaces none: if the name
    /// is taken, `-2`, `-3` and so on are added to it.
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

        let end = if last + 1 == count { Stage::Head } else { Stage::Layer(last) };
        let steps = if tokens.len() > 1 { &[tokens.len() - 1, 1][..] } else { &[1] };
        let decode_step = steps.len() - 1;
        let route = Route {
            token_ids: &tokens,
            steps,
            stages: Stage::all(count).filter(|&stage| stage <= end).collect(),
            isolated: BTreeSet::new(),
            // A W8A8 layer's first norm has a kernel of its own, which includes the addition before it.
            fuses_stages: checkpoint.config().quantization.is_some(),
            logits_from: decode_step,
        };
        let referee = Arc::new(Referee::new(device, self.case_path.clone())?);
        let stream = Stream::with_hook(device, referee.clone())?;
        let mut visitor = Refereed { referee: &referee, layers: &layers, decode_step };
        let result = drive::walk(&Loader::new(&stream, checkpoint)?, &route, &mut visitor);
        referee.conclude(tokens, result)
    }

    fn tokens(&self, checkpoint: &Checkpoint) -> Result<Vec<u32>> {
        let Config { vocab_size, max_context, .. } = *checkpoint.config();
        let mut tokens = match &self.prompt {
            Some(prompt) => prompt.token_ids(checkpoint)?,
            None if checkpoint.has_tokenizer() => checkpoint.tokenizer()?.encode(DEFAULT_PROMPT)?,
            None => (0..DEFAULT_TOKENS).map(|index| (index * vocab_size / DEFAULT_TOKENS) as u32).collect(),
        };
        if self.prompt.is_none() {
            tokens.truncate(max_context);
        }
        prompt::checked(tokens, checkpoint.config())
    }
}

/// Tells the referee whose calls it sees.
struct Refereed<'a> {
    referee: &'a Referee,
    /// Those that are compared.
    layers: &'a [usize],
    decode_step: usize,
}

impl Visitor for Refereed<'_> {
    fn enter(&mut self, stage: Stage, module: &str, step: usize) {
        let is_skipped = matches!(stage, Stage::Layer(index) if !self.layers.contains(&index));
        let step = if step == self.decode_step { "decode" } else { "prefill" };
        self.referee.watch((!is_skipped).then(|| CallSite { module: module.into(), step }));
    }

    /// Adds the calls that sampling and scoring make on the logits.
    fn logits(&mut self, logits: &Tensor) -> Result<()> {
        let [_, vocab_size] = logits.dims()?;
        ops::arg_max(logits)?;
        ops::top_k(logits, SAMPLED_TOP_K.min(vocab_size))?;
        ops::log_softmax(&ops::cast(logits, DType::F32)?)?;
        Ok(())
    }
}
