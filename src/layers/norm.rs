//! RMS normalisation.

use super::step::{Shard, Step};
use crate::Result;
use crate::acl::{DType, Tensor, ops};
use crate::checkpoint::spec::NormSpec;
use crate::weights::{Input, Loader, Quantiser};

/// `x / rms(x) * weight` over the last axis, plus the bias that a quantiser's smoothing may have added. From
/// Qwen3-Next on, most norms multiply by `1 + weight`.
#[derive(Debug)]
pub struct RmsNorm {
    path: String,
    weight: Tensor,
    bias: Option<Tensor>,
    epsilon: f64,
    /// This rank's heads, in a norm of each head.
    shard: Option<Shard>,
    /// That of the W8A8 layer that it feeds, if one kernel does the work of both.
    quantiser: Option<Quantiser>,
}

impl RmsNorm {
    /// Loads the module at `path`, such as `model.layers.0.input_layernorm`.
    pub fn load(loader: &Loader, path: &str, width: usize) -> Result<Self> {
        let known = loader.spec().find_norm(path).map(|spec| NormSpec { width, ..spec.clone() });
        Self::from_spec(loader, &known.unwrap_or_else(|| loader.config().norm(path.into(), width)))
    }

    pub(crate) fn from_spec(loader: &Loader, spec: &NormSpec) -> Result<Self> {
        let (name, shape) = (spec.weight_name(), [spec.width]);
        let weight = if spec.is_zero_centred {
            // In 16 bits the sum would lose most of a small weight.
            loader.filled(&shape, DType::F32, |fill| {
                fill.floats(&Vec::from_iter(fill.stored(&name, &shape)?.iter().map(|weight| 1.0 + weight)))
            })?
        } else {
            loader.tensor(&name, &shape)?
        };
        let bias = spec.bias_name();
        let bias = loader.has(&bias).then(|| loader.tensor(&bias, &[spec.width])).transpose()?;
        Ok(Self { path: spec.path.clone(), weight, bias, epsilon: spec.epsilon, shard: None, quantiser: None })
    }

    pub(super) fn over_heads(self, shard: Option<Shard>) -> Self {
        Self { shard, ..self }
    }

    /// Takes over the work of the `quantiser` of the only layer that reads its result, if the device can.
    pub(crate) fn feeding(self, loader: &Loader, quantiser: Option<&Quantiser>) -> Result<Self> {
        let Some(quantiser) = quantiser else { return Ok(self) };
        let is_fused = loader.fuses_norm(quantiser, &self.weight, self.bias.is_some())?;
        Ok(Self { quantiser: is_fused.then(|| quantiser.clone()), ..self })
    }

    /// Normalises `x`, whose last axis has the module's width.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        self.forward_in_units(step, x, 1.0)
    }

    /// Like [`forward`](Self::forward) outside a step, for a norm without a bias.
    pub(crate) fn apply(&self, x: &Tensor) -> Result<Tensor> {
        Ok(ops::rms_norm(x, &self.weight, self.epsilon)?)
    }

    /// `norm(x * unit)`. Only the epsilon sees the scale of a norm's input, so the product is never computed.
    pub(super) fn forward_in_units(&self, step: &Step, x: &Tensor, unit: f64) -> Result<Tensor> {
        self.finish(step, ops::rms_norm(x, &self.weight, self.epsilon / (unit * unit))?)
    }

    /// Returns `(norm((x + y) * unit), tap_sum(x + y))`, with one kernel for both unless the weight is in f32.
    pub(super) fn forward_sum(
        &self,
        step: &Step,
        [x, y]: [&Tensor; 2],
        unit: f64,
        tap_sum: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<(Tensor, Tensor)> {
        let epsilon = self.epsilon / (unit * unit);
        let (normed, sum) = if self.weight.dtype() == x.dtype() {
            ops::add_rms_norm(x, y, &self.weight, epsilon)?
        } else {
            let sum = ops::add(x, y)?;
            (ops::rms_norm(&sum, &self.weight, epsilon)?, sum)
        };
        let sum = tap_sum(sum)?;
        Ok((self.finish(step, normed)?, sum))
    }

    /// `norm(x) * silu(gate)`, as one tap.
    pub(super) fn forward_gated(&self, step: &Step, x: &Tensor, gate: &Tensor) -> Result<Tensor> {
        let normed = self.biased(ops::rms_norm(x, &self.weight, self.epsilon)?)?;
        step.tap_shard(&self.path, "", self.shard, ops::mul(&normed, &ops::silu(gate)?)?)
    }

    /// Like [`forward_sum`](Self::forward_sum) with no taps and a result in int8, if it is [feeding](Self::feeding).
    pub(super) fn quantised_sum(&self, terms: [&Tensor; 2], unit: f64) -> Result<Option<(Input, Tensor)>> {
        let (bias, epsilon) = (self.bias.as_ref(), self.epsilon / (unit * unit));
        self.quantiser.as_ref().map(|quantiser| quantiser.after_norm(terms, &self.weight, bias, epsilon)).transpose()
    }

    fn finish(&self, step: &Step, normed: Tensor) -> Result<Tensor> {
        step.tap_shard(&self.path, "", self.shard, self.biased(normed)?)
    }

    fn biased(&self, normed: Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => Ok(ops::add(&normed, bias)?),
            None => Ok(normed),
        }
    }
}
