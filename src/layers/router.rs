//! The choice of each token's experts.

use super::linear::Linear;
use super::step::Step;
use crate::Result;
use crate::acl::ops::{self, Choice};
use crate::acl::{DType, Tensor};
use crate::checkpoint::MoeConfig;
use crate::checkpoint::spec::SparseSpec;
use crate::weights::Loader;

#[derive(Debug)]
pub(super) struct Gate {
    /// Of the layer that it routes for.
    path: String,
    config: MoeConfig,
    linear: Linear,
    /// What the scores are computed in.
    dtype: DType,
    /// Added to the scores for the choice alone.
    bias: Option<Tensor>,
}

impl Gate {
    pub fn load(loader: &Loader, spec: &SparseSpec) -> Result<Self> {
        let (linear, dtype, bias) = match &spec.choice_bias {
            None => (Linear::load_whole(loader, &spec.router)?, loader.dtype(), None),
            // The biases are large beside the differences that decide, so 16 bits would choose other experts.
            Some(bias) => {
                let weight = loader.tensor_as(&spec.router.weight_name(), &spec.router.shape, DType::F32)?;
                let bias = loader.tensor_as(bias, &[spec.config.num_experts], DType::F32)?;
                (Linear::from_weight(&weight)?, DType::F32, Some(bias))
            }
        };
        Ok(Self { path: spec.path.clone(), config: spec.config.clone(), linear, dtype, bias })
    }

    /// `x` is `[tokens, hidden]`, and the weights have its dtype.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Choice> {
        let cast = |x: &Tensor, dtype| if x.dtype() == dtype { Ok(x.clone()) } else { ops::cast(x, dtype) };
        let logits = step.tap(&self.path, "gate", self.linear.forward(&cast(x, self.dtype)?)?)?;
        let mut choice = step.kernels().gating.run(&logits, self.bias.as_ref(), &self.config)?;
        choice.weights = cast(&choice.weights, x.dtype())?;
        Ok(choice)
    }
}
