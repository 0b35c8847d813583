//! Runs a model one layer at a time and hands its taps to the host. It knows nothing of dumps or tolerances.

use std::collections::BTreeSet;
use std::ops::Range;

use super::shards::Split;
use crate::Result;
use crate::acl::Tensor;
use crate::layers::{BLOCK_SIZE, Backdrop, Batch, Embedding, LayerCache, Loader, Residual, Step};
use crate::model::{DecoderLayer, load_head};
use crate::weights::Share;

const EMBEDDING: &str = "model.embed_tokens";
pub(super) const LOGITS: &str = "lm_head";
const LAYER_PREFIX: &str = "model.layers.";

/// Splits a tap's name into its layer and the rest, which is empty for the layer's output.
pub(super) fn split_name(tap: &str) -> Option<(usize, &str)> {
    let rest = tap.strip_prefix(LAYER_PREFIX)?;
    let (layer, module) = rest.split_once('.').unwrap_or((rest, ""));
    Some((layer.parse().ok()?, module))
}

/// The tap that is the input of `layer`.
fn input_of(layer: usize) -> String {
    layer.checked_sub(1).map_or(EMBEDDING.into(), |previous| format!("{LAYER_PREFIX}{previous}"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Mode {
    Isolated,
    Accumulated,
}

pub(super) struct Plan<'a> {
    pub(super) token_ids: &'a [u32],
    /// The tokens in each forward pass.
    pub(super) steps: &'a [usize],
    /// The layers that are run in isolation too.
    pub(super) checked: BTreeSet<usize>,
    /// Whether the embedding, the other layers and the head are run.
    pub(super) whole_model: bool,
}

/// One step's share of an intermediate.
pub(super) struct Tap<'a> {
    pub(super) mode: Mode,
    pub(super) name: &'a str,
    pub(super) tokens: Range<usize>,
    /// Without the token axis.
    pub(super) shape: &'a [usize],
    pub(super) values: Vec<f32>,
    /// What this rank computed of the first axis of `shape`, if other ranks computed the rest.
    pub(super) own: Option<Share>,
}

pub(super) trait Listener {
    /// The values of the tap `name`, for a run that starts there.
    fn input(&mut self, mode: Mode, name: &str, tokens: Range<usize>) -> Result<Vec<f32>>;

    /// Returns the values to carry on with, if not the device's own.
    fn tap(&mut self, tap: Tap) -> Result<Option<Vec<f32>>>;
}

pub(super) fn run(
    loader: &Loader,
    plan: &Plan,
    listener: &mut dyn Listener,
    progress: &mut dyn FnMut(usize, usize),
) -> Result<()> {
    let depth = loader.config().num_layers;
    let layers: Vec<_> = (0..depth).filter(|layer| plan.whole_model || plan.checked.contains(layer)).collect();
    let inputs: Vec<_> = (0..=depth).map(input_of).collect();
    let mut runner = Runner { backdrop: &Backdrop::new(loader)?, plan, listener };
    progress(0, layers.len());

    // The accumulated run's residual stream in each step. Its last addition stays pending from one layer to the next,
    // so that it goes through the same fused kernel as in the engine.
    let mut carried = Vec::new();
    if plan.whole_model {
        let embedding = Embedding::load(loader)?;
        runner.pass(Mode::Isolated, |step| embedding.forward(step))?;
        carried = runner.pass(Mode::Accumulated, |step| embedding.start(step))?;
    }
    for (done, &index) in layers.iter().enumerate() {
        loader.stream().release_cached_memory()?;
        let layer = DecoderLayer::load(loader, index)?;
        let (input, output) = (&inputs[index], &inputs[index + 1]);
        if plan.checked.contains(&index) {
            let hidden = runner.start(Mode::Isolated, input)?;
            runner.layer(Mode::Isolated, &layer, hidden, None)?;
        }
        if carried.is_empty() {
            carried = runner.start(Mode::Accumulated, input)?;
        }
        let continues = plan.whole_model || plan.checked.contains(&(index + 1));
        carried = runner.layer(Mode::Accumulated, &layer, carried, continues.then_some(output))?;
        progress(done + 1, layers.len());
    }
    if plan.whole_model {
        loader.stream().release_cached_memory()?;
        let (norm, lm_head) = load_head(loader, None)?;
        for (mode, hidden) in
            [(Mode::Isolated, runner.start(Mode::Isolated, &inputs[depth])?), (Mode::Accumulated, carried)]
        {
            runner.pass_over(mode, hidden, |step, mut hidden| {
                step.tap(LOGITS, "", lm_head.forward(&hidden.normed(step, &norm)?)?).map(drop)
            })?;
        }
    }
    Ok(())
}

struct Runner<'a> {
    backdrop: &'a Backdrop,
    plan: &'a Plan<'a>,
    listener: &'a mut dyn Listener,
}

impl Runner<'_> {
    fn steps(&self) -> Vec<Range<usize>> {
        let starts = self.plan.steps.iter().scan(0, |next, len| Some(std::mem::replace(next, *next + len)));
        starts.zip(self.plan.steps).map(|(start, len)| start..start + len).collect()
    }

    fn cache_blocks(&self) -> usize {
        self.plan.token_ids.len().div_ceil(BLOCK_SIZE)
    }

    /// Each step's residual stream, from the listener's values for the tap `name`.
    fn start(&mut self, mode: Mode, name: &str) -> Result<Vec<Residual<'static>>> {
        let steps = self.steps().into_iter();
        steps.map(|tokens| Residual::from_f32(self.backdrop, &self.listener.input(mode, name, tokens)?)).collect()
    }

    /// Runs every step through `layer`. With a name to `carry` them under, returns the outputs for the next module.
    fn layer<'n>(
        &mut self,
        mode: Mode,
        layer: &DecoderLayer,
        hidden: Vec<Residual>,
        carry: Option<&'n String>,
    ) -> Result<Vec<Residual<'n>>> {
        let mut cache = LayerCache::new(self.backdrop, self.cache_blocks())?;
        let outputs = self.pass_over(mode, hidden, |step, hidden| {
            let mut hidden: Residual = hidden;
            layer.attend(step, &mut hidden, &mut cache)?;
            layer.feed_forward(step, &mut hidden)?;
            match carry {
                Some(name) => Ok(Some(hidden.pending_as(name))),
                None => hidden.settle(step).map(|_| None),
            }
        })?;
        Ok(outputs.into_iter().flatten().collect())
    }

    fn pass<T>(&mut self, mode: Mode, mut forward: impl FnMut(&Step) -> Result<T>) -> Result<Vec<T>> {
        self.pass_over(mode, std::iter::repeat(()), |step, ()| forward(step))
    }

    /// Calls `forward` with each step and its input, with the listener on the taps.
    fn pass_over<I, T>(
        &mut self,
        mode: Mode,
        inputs: impl IntoIterator<Item = I>,
        mut forward: impl FnMut(&Step, I) -> Result<T>,
    ) -> Result<Vec<T>> {
        // Backwards, so that a kernel that ignores the block table is caught.
        let blocks: Vec<_> = (0..self.cache_blocks() as u32).rev().collect();
        let steps = self.steps().into_iter().zip(inputs).map(|(tokens, input)| {
            let mut batch = Batch::new();
            batch.push(&self.plan.token_ids[tokens.clone()], tokens.start, &blocks, tokens.len());
            let mut observer = |name: &str, tensor: Tensor| -> Result<Tensor> {
                let split = Split::of(self.backdrop, name);
                let (shape, values) = match &split {
                    Some(split) => split.gather(&tensor)?,
                    None => (tensor.shape()[1..].to_vec(), tensor.to_f32()?),
                };
                let own = split.as_ref().map(|split| split.share);
                let tap = Tap { mode, name, tokens: tokens.clone(), shape: &shape, values, own };
                let Some(mut values) = self.listener.tap(tap)? else { return Ok(tensor) };
                if let Some(split) = split {
                    values = split.select(&values, &tensor);
                }
                Ok(Tensor::from_f32(tensor.stream(), &values, tensor.shape(), tensor.dtype())?)
            };
            forward(&self.backdrop.step(&batch)?.observed_by(&mut observer), input)
        });
        steps.collect()
    }
}
