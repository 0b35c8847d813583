//! The choice of each token's experts.

use super::linear::Linear;
use super::step::Step;
use crate::Result;
use crate::acl::ops::{self, Choice};
use crate::acl::{DType, Tensor};
use crate::checkpoint::{MoeConfig, Router};
use crate::weights::Loader;

#[derive(Debug)]
pub(super) struct Gate {
    path: String,
    config: MoeConfig,
    linear: Linear,
    /// What the scores are computed in.
    dtype: DType,
    /// Added to the scores for the choice alone.
    bias: Option<Tensor>,
}

impl Gate {
    /// Loads the module at `path`, such as `model.layers.0.mlp.gate`.
    pub fn load(loader: &Loader, path: String, config: &MoeConfig) -> Result<Self> {
        let (hidden, experts) = (loader.config().hidden_size, config.num_experts);
        let (linear, dtype, bias) = match config.router {
            Router::Softmax => (Linear::load(loader, &path, hidden, experts)?, loader.dtype(), None),
            // The biases are large beside the differences that decide, so 16 bits would choose other experts.
            Router::GroupedSigmoid { .. } => {
                let weight = loader.tensor_as(&format!("{path}.weight"), &[experts, hidden], DType::F32)?;
                let bias = loader.tensor_as(&format!("{path}.e_score_correction_bias"), &[experts], DType::F32)?;
                (Linear::from_weight(&weight)?, DType::F32, Some(bias))
            }
        };
        Ok(Self { path, config: config.clone(), linear, dtype, bias })
    }

    /// `x` is `[tokens, hidden]`, and the weights have its dtype.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Choice> {
        let cast = |x: &Tensor, dtype| if x.dtype() == dtype { Ok(x.clone()) } else { ops::cast(x, dtype) };
        let logits = step.tap(&self.path, "", self.linear.forward(&cast(x, self.dtype)?)?)?;
        let mut choice = step.kernels().gating.run(&logits, self.bias.as_ref(), &self.config)?;
        choice.weights = cast(&choice.weights, x.dtype())?;
        Ok(choice)
    }
}
