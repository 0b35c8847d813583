//! RMS normalisation.

use super::loader::Loader;
use super::step::Step;
use crate::Result;
use crate::acl::{Tensor, ops};

/// `x / rms(x) * weight` over the last axis.
#[derive(Debug)]
pub struct RmsNorm {
    path: String,
    weight: Tensor,
    epsilon: f64,
}

impl RmsNorm {
    /// Loads the module at `path`, such as `model.layers.0.input_layernorm`.
    pub fn load(loader: &Loader, path: &str, width: usize) -> Result<Self> {
        let weight = loader.tensor(&format!("{path}.weight"), &[width])?;
        Ok(Self { path: path.into(), weight, epsilon: loader.config().rms_norm_eps })
    }

    /// Normalises `x`, whose last axis has the module's width.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        step.tap(&self.path, "", ops::rms_norm(x, &self.weight, self.epsilon)?)
    }

    /// Returns `(norm(x + y), x + y)` from one kernel, and taps the sum as `sum_name`.
    pub(super) fn forward_sum(&self, step: &Step, x: &Tensor, y: &Tensor, sum_name: &str) -> Result<(Tensor, Tensor)> {
        let (normed, sum) = ops::add_rms_norm(x, y, &self.weight, self.epsilon)?;
        let sum = step.tap(sum_name, "", sum)?;
        Ok((step.tap(&self.path, "", normed)?, sum))
    }
}
