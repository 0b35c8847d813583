//! Ways to choose experts, sort rows by them and multiply.

use std::fmt;

use super::{Candidate, Kernel};
use crate::acl::ops::{self, Choice, GroupedGating, GroupedMatmulVersion, Routed, RowForm, TopKWeights};
use crate::acl::{DType, Result, Stream, Tensor};
use crate::checkpoint::{MoeConfig, Router};
use crate::weights::Share;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GatingKernel {
    V2,
    /// The first version, with the renormalisation as two more calls.
    V1,
    /// The only one for a grouped router, and no candidate for any other.
    Grouped,
}

impl Candidate for GatingKernel {
    const KEY: fn(Self) -> Kernel = Kernel::Gating;
    const JOB: &str = "expert choice";
    const CANDIDATES: &[Self] = &[Self::V2, Self::V1];
}

impl fmt::Display for GatingKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V2 => "aclnnMoeGatingTopKSoftmaxV2",
            Self::V1 => "aclnnMoeGatingTopKSoftmax, aclnnReduceSum and aclnnDiv",
            Self::Grouped => "aclnnMoeGatingTopK",
        })
    }
}

impl GatingKernel {
    pub(in crate::layers) fn run(self, logits: &Tensor, bias: Option<&Tensor>, config: &MoeConfig) -> Result<Choice> {
        if let Router::GroupedSigmoid { groups, kept_groups, scale } = config.router {
            let mut gating = GroupedGating::new(config.top_k).groups(groups, kept_groups).scale(scale);
            if let Some(bias) = bias {
                gating = gating.bias(bias);
            }
            return gating.launch(logits);
        }
        self.top_k(
            logits,
            config.top_k,
            if config.norm_topk_prob { TopKWeights::Renormalised } else { TopKWeights::AsScored },
        )
    }

    fn top_k(self, logits: &Tensor, k: usize, weights: TopKWeights) -> Result<Choice> {
        if self == Self::V2 {
            return ops::moe_gating_v2(logits, k, weights);
        }
        let mut choice = ops::moe_gating(logits, k)?;
        if weights == TopKWeights::Renormalised {
            choice.weights = ops::div(&choice.weights, &ops::reduce_sum(&choice.weights)?)?;
        }
        Ok(choice)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RoutingKernel {
    V3,
    V2,
}

impl Candidate for RoutingKernel {
    const KEY: fn(Self) -> Kernel = Kernel::Routing;
    const JOB: &str = "expert routing";
    const CANDIDATES: &[Self] = &[Self::V3, Self::V2];
}

impl fmt::Display for RoutingKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V3 => "aclnnMoeInitRoutingV3",
            Self::V2 => "aclnnMoeInitRoutingV2 and aclnnCast",
        })
    }
}

/// Takes tokens' rows to the experts that a rank holds, and their results back.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has one")]
pub(in crate::layers) enum Routing {
    All(RoutingKernel, usize),
    /// V3 leaves out other ranks' experts by itself.
    Range(Share),
    /// V2 cannot, so the rank's experts are renumbered to sort first, and the others' weights set to 0.
    Renumbered {
        experts: Share,
        /// `[E]`, i32: each expert's new id.
        ids: Tensor,
        /// `[E]`: 1 for the rank's experts, else 0.
        mask: Tensor,
    },
}

impl Routing {
    pub(in crate::layers) fn new(stream: &Stream, kernel: RoutingKernel, experts: Share, dtype: DType) -> Result<Self> {
        let count = experts.whole;
        Ok(match kernel {
            _ if experts.is_all() => Self::All(kernel, count),
            RoutingKernel::V3 => Self::Range(experts),
            RoutingKernel::V2 => {
                let ids: Vec<_> = (0..count).map(|id| ((id + count - experts.start) % count) as i32).collect();
                let mask: Vec<_> = (0..count).map(|id| f32::from(experts.range().contains(&id))).collect();
                Self::Renumbered {
                    experts,
                    ids: Tensor::from_slice(stream, &ids, &[count])?,
                    mask: Tensor::from_f32(stream, &mask, &[count], dtype)?,
                }
            }
        })
    }

    /// Sorts the rows of `x` by the experts in `ids`, and returns the `weights` to [`combine`](Self::combine) with.
    /// Rows past the counts' total belong to other ranks, and may hold anything from here on. They come in `form`,
    /// except from V2, which gives only floats.
    pub(in crate::layers) fn dispatch(
        &self,
        x: &Tensor,
        ids: &Tensor,
        weights: Tensor,
        form: RowForm,
    ) -> Result<(Routed, Tensor)> {
        let v3 = |experts, held| ops::moe_init_routing_v3_for(x, ids, experts, held, form);
        Ok(match self {
            Self::All(RoutingKernel::V3, experts) => (v3(*experts, 0..*experts)?, weights),
            Self::All(RoutingKernel::V2, experts) => (ops::moe_init_routing_v2(x, ids, *experts)?, weights),
            Self::Range(experts) => (v3(experts.whole, experts.range())?, weights),
            Self::Renumbered { experts, ids: new_ids, mask } => {
                let slots = ids.reshape(&[ids.len()])?;
                let look_up = |table| ops::index_select(table, 0, &slots)?.reshape(ids.shape());
                let routed = ops::moe_init_routing_v2_for_first(x, &look_up(new_ids)?, experts.whole, experts.len)?;
                (routed, ops::mul(&weights, &look_up(mask)?)?)
            }
        })
    }

    /// Each token's weighted sum of its `rows`. Other ranks' rows are skipped: a product with 0 would keep a NaN.
    pub(in crate::layers) fn combine(&self, rows: &Tensor, routed: &Routed, weights: &Tensor) -> Result<Tensor> {
        match self {
            Self::All(..) => ops::moe_finalize_routing(rows, &routed.positions, weights),
            Self::Range(_) => ops::moe_finalize_partial_routing(rows, &routed.positions, weights),
            Self::Renumbered { .. } => ops::moe_token_unpermute(rows, &routed.positions, weights),
        }
    }
}

impl Candidate for GroupedMatmulVersion {
    const KEY: fn(Self) -> Kernel = Kernel::GroupedMatmul;
    const JOB: &str = "expert matmul";
    const CANDIDATES: &[Self] = &[Self::V4, Self::V5];
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::*;
    use crate::acl::{Device, DeviceSpec, Stream};

    /// No profile of the CPU device refuses V2, so the model tests never reach V1.
    #[test]
    fn both_gating_kernels_give_the_softmax_of_the_best() {
        let stream = Stream::new(&Device::open(DeviceSpec::Cpu).unwrap()).unwrap();
        let logits = Tensor::from_slice(&stream, &[1.0, 4.0, 2.0, 3.0f32].map(f32::ln), &[1, 4]).unwrap();
        for kernel in GatingKernel::CANDIDATES {
            for (weights, total) in [(TopKWeights::AsScored, 10.0), (TopKWeights::Renormalised, 7.0)] {
                let choice = kernel.top_k(&logits, 2, weights).unwrap();
                assert_eq!(choice.ids.to_vec::<i32>().unwrap(), [1, 3]);
                assert_relative_eq!(choice.weights.to_f32().unwrap()[..], [4.0 / total, 3.0 / total], epsilon = 1e-6);
            }
        }
    }
}
