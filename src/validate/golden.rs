//! One module against a golden dump, for a test of one's own.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::drive::Stage;
use super::foreign::{self, Origin};
use super::judge::{self, Judge, Recorder};
use super::reference::{Dump, Floors, Reference};
use super::report::{Coverage, Report, TapReport};
use super::tap::{
    EXPERT_IDS, LOGITS, Listener, Mode, NORM, ROUTER_LOGITS, Tap, block_of_ids, input_of_layer, split_name,
};
use super::twin::{Anchors, Noise, Twin};
use crate::acl::{Device, DeviceSpec, Stream, Tensor};
use crate::checkpoint::{self, Checkpoint};
use crate::difference::Difference;
use crate::error::ensure;
use crate::layers::{BLOCK_SIZE, Backdrop, Batch, LayerCache, Loader, Step};
use crate::{Error, Result};

const DEVICE_VARIABLE: &str = "ASCEND_LLM_DEVICE";

/// A model, its golden values and a device, to test one layer at a time: one of [`layers`](crate::layers), or your own.
///
/// ```
/// use ascend_llm::{layers::SparseMoe, validate::Golden};
///
/// let golden = Golden::open("test-data/tiny-qwen3-moe", "test-data/golden/tiny-qwen3-moe.safetensors")?;
/// let experts = SparseMoe::load(&golden.loader()?, "model.layers.1.mlp")?;
/// let report = golden.check("model.layers.1.mlp", |step, x| experts.forward(step, x))?;
/// assert!(report.passed(), "{report}");
/// # Ok::<(), ascend_llm::Error>(())
/// ```
pub struct Golden {
    path: PathBuf,
    checkpoint: Checkpoint,
    dump: Dump,
    origin: Option<Origin>,
    backdrop: Backdrop,
}

/// The taps from a module's input to its output.
struct Span<'a> {
    stage: Stage,
    input: String,
    /// In execution order, ending with the output.
    taps: &'a [Floors],
}

/// Tokens whose experts differ by a near-tie, each with its distance from what those experts give.
type Ties = Vec<(usize, Difference)>;

impl Golden {
    /// Opens them on the device that `ASCEND_LLM_DEVICE` names, such as `npu:0` or `cpu`. If that is unset, it is the
    /// first NPU, or else the CPU.
    ///
    /// `model` is a folder or a hub id. `golden` is whatever a [`Validation`](super::Validation) takes, and must not
    /// change while it is open.
    ///
    /// # Errors
    /// If the device or either path cannot be opened, or the golden values are of another model's shape.
    pub fn open(model: impl AsRef<Path>, golden: impl AsRef<Path>) -> Result<Self> {
        let spec = match std::env::var_os(DEVICE_VARIABLE).filter(|value| !value.is_empty()) {
            None => DeviceSpec::Auto,
            Some(value) => value.to_string_lossy().parse().map_err(|_| Error::BadSetting {
                name: DEVICE_VARIABLE,
                value: format!("{value:?}"),
                expected: "cpu, auto, or an NPU such as npu:0",
            })?,
        };
        Self::open_on(&Device::open(spec)?, model, golden)
    }

    /// Like [`open`](Self::open), on this device.
    pub fn open_on(device: &Device, model: impl AsRef<Path>, golden: impl AsRef<Path>) -> Result<Self> {
        let checkpoint = Checkpoint::open(checkpoint::locate(model.as_ref())?)?;
        let (dump, origin) = foreign::open(golden.as_ref(), &checkpoint, None, None)?;
        let backdrop = Backdrop::new(&Loader::new(&Stream::new(device)?, &checkpoint)?)?;
        Ok(Self { path: golden.as_ref().into(), checkpoint, dump, origin, backdrop })
    }

    /// Reads the model's weights onto the device.
    pub fn loader(&self) -> Result<Loader<'_>> {
        Loader::new(self.backdrop.stream(), &self.checkpoint)
    }

    /// An empty cache for one attention layer of any kind, with room for the golden tokens.
    pub fn cache(&self) -> Result<LayerCache> {
        LayerCache::new(&self.backdrop, self.blocks())
    }

    fn blocks(&self) -> usize {
        self.dump.token_ids().len().div_ceil(BLOCK_SIZE)
    }

    /// Feeds `forward` the golden input of `module`, once for each golden step, and holds its result to the limits of
    /// an isolated run. Both are `[tokens, width]`. Wrong numbers are no error, but a report that has not passed.
    ///
    /// `module` is a layer such as `model.layers.1`, its `.input_layernorm`, `.self_attn`, `.linear_attn`,
    /// `.post_attention_layernorm` or `.mlp`, or else `model.norm` or `lm_head`.
    ///
    /// What `forward` [taps](Step::tap) inside the module is checked too, and replaced by the golden value, so that a
    /// fault shows where it is. The floors allow for the taps that it leaves out. Experts that nearly tie pass either way.
    ///
    /// # Errors
    /// If the golden values lack `module`, a tap has another width than the golden one, or `forward` fails.
    pub fn check(&self, module: &str, mut forward: impl FnMut(&Step, &Tensor) -> Result<Tensor>) -> Result<Report> {
        let span = self.span(module)?;
        let (output, inner) = span.taps.split_last().ok_or_else(|| self.lacks(module))?;
        let mut watch = Watch { dump: &self.dump, recorder: Recorder::new(&self.dump), seen: Anchors::new() };
        let (mut unchecked, mut start) = (BTreeSet::new(), 0);
        // Backwards, so that a layer that ignores the block table is caught.
        let blocks: Vec<_> = (0..self.blocks() as u32).rev().collect();
        for &len in self.dump.steps() {
            let (tokens, mut batch) = (start..start + len, Batch::new());
            batch.push(&self.dump.token_ids()[tokens.clone()], start, &blocks, len);
            let input = watch.recorder.input(Mode::Isolated, &span.input, tokens.clone())?;
            let input =
                Tensor::from_f32(self.backdrop.stream(), &input, &[len, input.len() / len], self.backdrop.dtype())?;
            let mut observer = |name: &str, tensor: Tensor| {
                if inner.iter().any(|tap| tap.name == name) {
                    return watch.tap(name, tokens.clone(), &tensor);
                }
                // The output is what `forward` returns, whatever it has tapped under that name on the way.
                if name != output.name {
                    unchecked.insert(name.to_owned());
                }
                Ok(tensor)
            };
            let result = forward(&self.backdrop.step(&batch)?.observed_by(&mut observer), &input)?;
            watch.tap(&output.name, tokens, &result)?;
            start += len;
        }
        let Watch { recorder, seen, .. } = watch;
        let taps = self.verdicts(&span, &seen, recorder)?;
        let mut report = Report {
            taps,
            coverage: Coverage { is_one_module: true, ..Coverage::default() },
            unchecked: unchecked.into_iter().collect(),
            unused: Vec::new(),
            notes: Vec::new(),
            model: self.checkpoint.dir().display().to_string(),
            golden: self.path.display().to_string(),
            producer: self.dump.producer().into(),
            device: self.backdrop.stream().device().to_string(),
            dtype: self.backdrop.dtype(),
            steps: self.dump.steps().to_vec(),
            layers: split_name(module).map(|(layer, _)| layer).into_iter().collect(),
            tolerance: judge::DEFAULT_TOLERANCE,
        };
        report.spell_failing_tokens(&self.checkpoint);
        Ok(report)
    }

    fn lacks(&self, module: &str) -> Error {
        self.dump.refusal(format!("lacks the input or the output of {module}; make one that holds them"))
    }

    fn span(&self, module: &str) -> Result<Span<'_>> {
        let within = |layer: usize, tap: &str| format!("model.layers.{layer}.{tap}");
        let (stage, input, output) = match (split_name(module), module) {
            (Some((layer, "" | "input_layernorm")), _) => (Stage::Layer(layer), input_of_layer(layer), module.into()),
            (Some((layer, "self_attn")), _) => {
                (Stage::Layer(layer), within(layer, "input_layernorm"), within(layer, "self_attn.o_proj"))
            }
            (Some((layer, "linear_attn")), _) => {
                (Stage::Layer(layer), within(layer, "input_layernorm"), within(layer, "linear_attn.out_proj"))
            }
            (Some((layer, "post_attention_layernorm")), _) => {
                (Stage::Layer(layer), within(layer, "attention_residual"), module.into())
            }
            (Some((layer, "mlp")), _) => {
                (Stage::Layer(layer), within(layer, "post_attention_layernorm"), module.into())
            }
            (_, NORM) => (Stage::Head, input_of_layer(self.checkpoint.config().num_layers), module.into()),
            (_, LOGITS) => (Stage::Head, NORM.into(), module.into()),
            _ => {
                return Err(Error::InvalidInput(format!(
                    "{module:?} cannot be checked alone; name a layer such as model.layers.0, its input_layernorm, \
                     self_attn, linear_attn, post_attention_layernorm or mlp, or else model.norm or lm_head"
                )));
            }
        };
        let is_held = self.origin.as_ref().is_none_or(|origin| origin.holds(&output))
            && split_name(module).is_none_or(|(layer, _)| self.dump.layers.contains(&layer));
        let [first, last] = [&input, &output].map(|name| self.dump.taps().iter().position(|tap| tap.name == *name));
        let taps = first.zip(last).filter(|_| is_held).and_then(|(first, last)| self.dump.taps().get(first + 1..=last));
        Ok(Span { stage, input, taps: taps.ok_or_else(|| self.lacks(module))? })
    }

    fn verdicts(&self, span: &Span, seen: &Anchors, recorder: Recorder) -> Result<Vec<TapReport>> {
        let (tokens, records) = (self.dump.token_ids().len(), recorder.finish());
        for (name, values) in seen {
            let width: usize = self.dump.shape(name).unwrap_or_default().iter().product();
            ensure!(
                values.len() == tokens * width,
                "{name} was not tapped once in each step; tap it in all or in none"
            );
        }
        let (gap_floors, witness, ties) = self.bridge(span, seen)?;
        let judge = Judge::new(&self.dump, self.backdrop.dtype(), judge::DEFAULT_TOLERANCE);
        let has_own_logits = !seen.keys().any(|name| name.ends_with(ROUTER_LOGITS));
        let taps = span.taps.iter().filter(|tap| seen.contains_key(&tap.name)).map(|tap| {
            let [all, worst] = gap_floors.get(&tap.name).copied().unwrap_or_default();
            let (isolated, isolated_worst_token) = (tap.isolated.max(all), tap.isolated_worst_token.max(worst));
            let floors = Floors { name: tap.name.clone(), isolated, isolated_worst_token, ..*tap };
            let ties = if witness == Some(&tap.name) { &ties[..] } else { &[] };
            TapReport {
                name: tap.name.clone(),
                layer: split_name(&tap.name).map(|(layer, _)| layer),
                isolated: judge.alone(&floors, &records, ties, has_own_logits),
                accumulated: None,
                conditions: Vec::new(),
            }
        });
        Ok(taps.collect())
    }

    /// Has the twin do what the caller did without tapping it. Gives the floors that follow, and the ties with the tap at
    /// which they show.
    fn bridge<'s>(&self, span: &Span<'s>, seen: &Anchors) -> Result<(Noise, Option<&'s String>, Ties)> {
        let (Stage::Layer(layer), true) = (span.stage, seen.len() < span.taps.len()) else {
            return Ok(Default::default());
        };
        let tokens = 0..self.dump.token_ids().len();
        let golden =
            |name: String| Some((self.dump.rows(&name, tokens.clone())?, name)).map(|(rows, name)| (name, rows));
        let mut anchors: Anchors =
            seen.keys().cloned().chain([input_of_layer(layer), span.input.clone()]).filter_map(golden).collect();
        let twin = Twin::new(&self.checkpoint, self.dump.token_ids(), [span.stage].into())?;
        let plain = twin.run(&anchors)?;
        let floors = twin.floors(&anchors, &plain)?;

        let names = || span.taps.iter().map(|tap| &tap.name);
        let untapped_block = names().filter(|name| !seen.contains_key(*name)).find_map(|name| block_of_ids(name));
        let witness =
            names().skip_while(|name| Some(name.as_str()) != untapped_block).find(|name| seen.contains_key(*name));
        let Some((block, witness)) = untapped_block.zip(witness) else { return Ok((floors, None, Ties::new())) };
        anchors.insert(witness.clone(), seen[witness].clone());
        let (settled, _) = twin.settle_ties(&anchors, plain, &floors)?;
        let (ids, rows) = (format!("{block}{EXPERT_IDS}"), seen[witness].chunks(seen[witness].len() / tokens.len()));
        let differs =
            |token| self.dump.row(&ids, token).into_iter().flatten().any(|id| !settled.row(&ids, token).contains(&id));
        let ties = rows.enumerate().filter(|&(token, _)| differs(token));
        let ties = ties.map(|(token, row)| (token, Difference::between(row, settled.row(witness, token)))).collect();
        Ok((floors, Some(witness), ties))
    }
}

/// Hands a caller's taps to the recorder.
struct Watch<'a> {
    dump: &'a Dump,
    recorder: Recorder<'a>,
    /// What the caller computed at each.
    seen: Anchors,
}

impl Watch<'_> {
    /// Returns the golden value, in the form of `tensor`.
    fn tap(&mut self, name: &str, tokens: Range<usize>, tensor: &Tensor) -> Result<Tensor> {
        let shape = self.dump.shape(name).unwrap_or_default();
        let (rows, width) = (tokens.len(), shape.iter().product::<usize>());
        ensure!(
            tensor.shape().first() == Some(&rows) && tensor.len() == rows * width,
            "{name} is {:?}, but must have a row of {width} values for each of the step's {rows} tokens",
            tensor.shape()
        );
        // The recorder needs logits to weigh the golden experts by.
        let logits = block_of_ids(name).map(|block| format!("{block}{ROUTER_LOGITS}"));
        if let Some(logits) = logits.filter(|logits| !self.seen.contains_key(logits)) {
            let values = self.recorder.input(Mode::Isolated, &logits, tokens.clone())?;
            self.record(&logits, tokens.clone(), values)?;
        }
        let values = tensor.to_f32()?;
        self.seen.entry(name.into()).or_default().extend_from_slice(&values);
        let golden = self.record(name, tokens, values)?.unwrap_or_default();
        Ok(Tensor::from_f32(tensor.stream(), &golden, tensor.shape(), tensor.dtype())?)
    }

    fn record(&mut self, name: &str, tokens: Range<usize>, values: Vec<f32>) -> Result<Option<Vec<f32>>> {
        let shape = self.dump.shape(name).unwrap_or_default();
        self.recorder.tap(Tap { mode: Mode::Isolated, name, tokens, shape, values, shard: None, term: None })
    }
}

impl fmt::Debug for Golden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Golden")
            .field("model", &self.checkpoint.dir())
            .field("golden", &self.path)
            .finish_non_exhaustive()
    }
}
