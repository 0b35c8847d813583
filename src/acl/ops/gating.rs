//! DeepSeek-V3's router: sigmoid scores, a bias that steers the choice, and experts in groups.

use super::moe::{Choice, choice_for};
use crate::acl::launch::{Arg, launch};
use crate::acl::{DType, Operator, Result, Tensor};

const SUM_OF_TOP_TWO: i64 = 1;
const SIGMOID: i64 = 1;
const EPSILON: f64 = 1e-20;

/// A call of MoeGatingTopK, which CANN 8.1 lacks.
///
/// An expert's score is the sigmoid of its logit. The best `top_k` are chosen, and their weights are their scores,
/// scaled to sum to 1.
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let logits = Tensor::from_slice(&stream, &[9.0f32, -9.0, 1.0, 2.0], &[1, 4])?;
/// // The best expert's group is the worse of the two.
/// let choice = ops::GroupedGating::new(2).groups(2, 1).launch(&logits)?;
/// assert_eq!(choice.ids.to_vec::<i32>()?, [3, 2]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupedGating<'a> {
    top_k: usize,
    groups: usize,
    kept_groups: usize,
    bias: Option<&'a Tensor>,
    scale: f64,
}

impl<'a> GroupedGating<'a> {
    /// Chooses `top_k` of all experts for each token.
    pub fn new(top_k: usize) -> Self {
        Self { top_k, groups: 1, kept_groups: 1, bias: None, scale: 1.0 }
    }

    /// Splits the experts into `count` equal runs of at least two, and chooses only within the `kept` runs whose two
    /// best scores have the largest sum.
    pub fn groups(self, count: usize, kept: usize) -> Self {
        Self { groups: count, kept_groups: kept, ..self }
    }

    /// Adds `bias` (`[E]`, in the dtype of the logits) to the scores that rank groups and experts, but not to the weights.
    pub fn bias(self, bias: &'a Tensor) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Makes each token's weights sum to `factor`.
    pub fn scale(self, factor: f64) -> Self {
        Self { scale: factor, ..self }
    }

    /// Queues the call on `logits` (`[T, E]`).
    ///
    /// # Errors
    /// As [every operator](crate::acl::ops#errors).
    pub fn launch(&self, logits: &Tensor) -> Result<Choice> {
        let choice = choice_for(logits, self.top_k)?;
        // Required although `outFlag` is false, and torch_npu gives it its full size.
        let unused_scores = logits.output(logits.shape(), DType::F32)?;
        launch(
            Operator::MoeGatingTopK,
            &[
                ("x", Arg::input(logits)),
                ("bias", Arg::optional(self.bias)),
                ("k", Arg::size(self.top_k)),
                ("kGroup", Arg::size(self.kept_groups)),
                ("groupCount", Arg::size(self.groups)),
                ("groupSelectMode", Arg::Int(SUM_OF_TOP_TWO)),
                // Sigmoid scores are renormalised regardless, and Atlas A2 refuses 1.
                ("renorm", Arg::Int(0)),
                ("normType", Arg::Int(SIGMOID)),
                ("outFlag", Arg::Bool(false)),
                ("routedScalingFactor", Arg::Float(self.scale)),
                ("eps", Arg::Float(EPSILON)),
                ("yOut", Arg::output(&choice.weights)),
                ("expertIdxOut", Arg::output(&choice.ids)),
                ("outOut", Arg::output(&unused_scores)),
            ],
        )?;
        Ok(choice)
    }
}
