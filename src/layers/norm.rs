//! RMS normalisation.

use super::step::{Shard, Step};
use crate::Result;
use crate::acl::{Tensor, ops};
use crate::checkpoint::spec::NormSpec;
use crate::weights::Loader;

/// `x / rms(x) * weight` over the last axis, plus the bias that a quantiser's smoothing may have added.
#[derive(Debug)]
pub struct RmsNorm {
    path: String,
    weight: Tensor,
    bias: Option<Tensor>,
    epsilon: f64,
    /// This rank's heads, in a norm of each head.
    shard: Option<Shard>,
}

impl RmsNorm {
    /// Loads the module at `path`, such as `model.layers.0.input_layernorm`.
    pub fn load(loader: &Loader, path: &str, width: usize) -> Result<Self> {
        Self::from_spec(loader, &NormSpec { path: path.into(), width, epsilon: loader.config().rms_norm_eps })
    }

    pub(crate) fn from_spec(loader: &Loader, spec: &NormSpec) -> Result<Self> {
        let weight = loader.tensor(&spec.weight_name(), &[spec.width])?;
        let bias = spec.bias_name();
        let bias = loader.has(&bias).then(|| loader.tensor(&bias, &[spec.width])).transpose()?;
        Ok(Self { path: spec.path.clone(), weight, bias, epsilon: spec.epsilon, shard: None })
    }

    pub(super) fn over_heads(self, shard: Option<Shard>) -> Self {
        Self { shard, ..self }
    }

    /// Normalises `x`, whose last axis has the module's width.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        self.forward_in_units(step, x, 1.0)
    }

    /// `norm(x * unit)`. Only the epsilon sees the scale of a norm's input, so the product is never computed.
    pub(super) fn forward_in_units(&self, step: &Step, x: &Tensor, unit: f64) -> Result<Tensor> {
        self.finish(step, ops::rms_norm(x, &self.weight, self.epsilon / (unit * unit))?)
    }

    /// Returns `(norm((x + y) * unit), tap_sum(x + y))`, with one kernel for both.
    pub(super) fn forward_sum(
        &self,
        step: &Step,
        [x, y]: [&Tensor; 2],
        unit: f64,
        tap_sum: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<(Tensor, Tensor)> {
        let (normed, sum) = ops::add_rms_norm(x, y, &self.weight, self.epsilon / (unit * unit))?;
        let sum = tap_sum(sum)?;
        Ok((self.finish(step, normed)?, sum))
    }

    fn finish(&self, step: &Step, normed: Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => step.tap_shard(&self.path, "", self.shard, ops::add(&normed, bias)?),
            None => step.tap_shard(&self.path, "", self.shard, normed),
        }
    }
}
