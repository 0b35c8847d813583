//! RMS normalisation.

use super::step::{Shard, Step};
use crate::Result;
use crate::acl::{Tensor, ops};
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
        let weight = loader.tensor(&format!("{path}.weight"), &[width])?;
        let bias = format!("{path}.bias");
        let bias = loader.has(&bias).then(|| loader.tensor(&bias, &[width])).transpose()?;
        Ok(Self { path: path.into(), weight, bias, epsilon: loader.config().rms_norm_eps, shard: None })
    }

    pub(super) fn with_epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    pub(super) fn over_heads(self, shard: Option<Shard>) -> Self {
        Self { shard, ..self }
    }

    /// Normalises `x`, whose last axis has the module's width.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        self.finish(step, ops::rms_norm(x, &self.weight, self.epsilon)?)
    }

    /// Returns `(norm(x + y), x + y)` from one kernel, and taps the sum as `sum_name`.
    pub(super) fn forward_sum(&self, step: &Step, x: &Tensor, y: &Tensor, sum_name: &str) -> Result<(Tensor, Tensor)> {
        let (normed, sum) = ops::add_rms_norm(x, y, &self.weight, self.epsilon)?;
        let sum = step.tap(sum_name, "", sum)?;
        Ok((self.finish(step, normed)?, sum))
    }

    fn finish(&self, step: &Step, normed: Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => step.tap_shard(&self.path, "", self.shard, ops::add(&normed, bias)?),
            None => step.tap_shard(&self.path, "", self.shard, normed),
        }
    }
}
