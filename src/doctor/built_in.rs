//! The cases that are built into the binary: those of `test-data/vectors` nearest to the engine's own calls.

use Need::{Always, By, Hybrid, Never};

use crate::acl::Operator;
use crate::acl::ops::GroupedMatmulVersion;
use crate::layers::{AttentionKernel, CacheWriteKernel, GatingKernel, Kernel, RopeKernel, RoutingKernel, SplitKernel};

/// When a device must be able to run a case.
#[derive(Clone, Copy)]
pub(super) enum Need {
    Always,
    /// If this kernel is chosen.
    By(Kernel),
    /// If the model has linear attention.
    Hybrid,
    Never,
}

pub(super) struct BuiltIn {
    pub(super) name: &'static str,
    pub(super) bytes: &'static [u8],
    pub(super) need: Need,
    /// Another version of the file's operator to call.
    pub(super) version: Option<Operator>,
}

/// Each file with its need, then any further versions that it serves, each with theirs.
macro_rules! cases {
    ($($name:literal: $need:expr $(, $version:ident: $version_need:expr)*;)*) => {
        &[$(&{
            static BYTES: &[u8] = include_bytes!(concat!("../../test-data/vectors/", $name, ".safetensors"));
            [
                BuiltIn { name: $name, bytes: BYTES, need: $need, version: None },
                $(BuiltIn { name: $name, bytes: BYTES, need: $version_need, version: Some(Operator::$version) },)*
            ]
        }),*]
    };
}

const COMPOSED_ROPE: Need = By(Kernel::Rope(RopeKernel::Composed));
const BSH_V1: Need = By(Kernel::Attention(AttentionKernel::Bsh(Operator::FusedInferAttentionScore)));
const BSH_V4: Need = By(Kernel::Attention(AttentionKernel::Bsh(Operator::FusedInferAttentionScoreV4)));
const GATING_V1: Need = By(Kernel::Gating(GatingKernel::V1));
const GROUPED_GATING: Need = By(Kernel::Gating(GatingKernel::Grouped));
const ROUTING_V2: Need = By(Kernel::Routing(RoutingKernel::V2));
const GROUPED_V4: Need = By(Kernel::GroupedMatmul(GroupedMatmulVersion::V4));
const GROUPED_V5: Need = By(Kernel::GroupedMatmul(GroupedMatmulVersion::V5));

pub(super) static BUILT_IN: &[&[BuiltIn]] = cases! {
    "aclnnIndexSelect.bf16-embedding": Always;
    "aclnnRmsNorm.bf16-rows": Always;
    "aclnnRmsNorm.fp16-key-slice-of-fused-qkv": Always;
    "aclnnAddRmsNorm.bf16-rows": Always;
    "aclnnAdd.bf16-alpha-scales-other": Always;
    "aclnnMatmul.bf16-transposed-weight": Always;
    "aclnnSwiGlu.gate-first": Always;
    "aclnnInplaceCopy.bf16-strided-source": Always;

    "aclnnSplitWithSize.last-axis": By(Kernel::Split(SplitKernel::Fused));
    "aclnnApplyRotaryPosEmb.bf16-gqa": By(Kernel::Rope(RopeKernel::Fused));
    "aclnnNeg.strided-half": COMPOSED_ROPE;
    "aclnnMul.broadcast": COMPOSED_ROPE;
    "aclnnAddcmul.broadcast": COMPOSED_ROPE;
    "aclnnScatterNdUpdate.value-slice-into-cache-rows": Always;
    "aclnnScatterPaKvCache.norm-with-padding-slot": By(Kernel::CacheWrite(CacheWriteKernel::Fused));
    "aclnnFusedInferAttentionScoreV4.tnd-paged-mixed-mqa-bf16": By(Kernel::Attention(AttentionKernel::Tnd));
    "aclnnFusedInferAttentionScore.bsh-paged-chunk-mqa-bf16": BSH_V1, FusedInferAttentionScoreV4: BSH_V4;
    "aclnnFusedInferAttentionScore.bsh-paged-decode-gqa-bf16": BSH_V1, FusedInferAttentionScoreV4: BSH_V4;
    "aclnnFusedInferAttentionScoreV4.mla-paged-decode-bf16": Never;

    "aclnnRecurrentGatedDeltaRule.verify-gqa-bf16": Hybrid;
    "aclnnChunkGatedDeltaRule.ragged-gqa-bf16": By(Kernel::Chunked);
    "aclnnCat.middle-axis": Hybrid;
    "aclnnSilu.bf16": Hybrid;
    "aclnnSigmoid.bf16": Hybrid;
    "aclnnSoftplus.threshold": Hybrid;

    "aclnnMoeGatingTopKSoftmaxV2.renorm": By(Kernel::Gating(GatingKernel::V2));
    "aclnnMoeGatingTopKSoftmax.not-renormalised": GATING_V1;
    "aclnnMoeGatingTopK.sigmoid-8-groups": GROUPED_GATING;
    "aclnnMoeGatingTopK.sigmoid-1-group": GROUPED_GATING;
    "aclnnReduceSum.keep-dims": Always;
    "aclnnDiv.broadcast": GATING_V1;
    "aclnnMoeInitRoutingV3.row-idx-0": By(Kernel::Routing(RoutingKernel::V3));
    "aclnnMoeInitRoutingV2.counts": ROUTING_V2;
    "aclnnCast.moe-counts-to-int64": ROUTING_V2;
    "aclnnGroupedMatmulV4.counts-empty-experts-spare-rows": GROUPED_V4, GroupedMatmulV5: GROUPED_V5;
    "aclnnGroupedMatmulV4.cumsum-transposed-weight": GROUPED_V4, GroupedMatmulV5: GROUPED_V5;
    "aclnnMoeFinalizeRoutingV2.mode2-token-major": Always;

    "aclnnCast.f32-to-bf16-ties": Always;
    "aclnnArgMax.last-axis": Always;
    "aclnnTopk.largest": Always;
    "aclnnLogSoftmax.large-logits": Always;
    "aclnnSort.stable-ties": Never;
    "aclnnGeTensor.broadcast-nan": Never;
    "aclnnGather.last-axis": Never;

    "aclnnWeightQuantBatchMatmulV2.quant-w8-per-channel-transposed": Never;
    "aclnnWeightQuantBatchMatmulV2.quant-w4-per-group-transposed": Never;
    "aclnnGroupedMatmulV4.quant-w8-per-channel": Never, GroupedMatmulV5: Never;
    "aclnnGroupedMatmulV4.quant-w4-per-group": Never, GroupedMatmulV5: Never;
    "aclnnDynamicQuant.quant-per-token": Never;
    "aclnnAscendQuantV3.quant-static": Never;
    "aclnnQuantMatmulV4.quant-dynamic": Never;
    "aclnnQuantMatmulV4.quant-static-bias": Never;
    "aclnnGroupedMatmulV4.quant-w8a8-per-token": Never, GroupedMatmulV5: Never;

    "aclnnMatmulWeightNz.bf16": Never;
    "aclnnGroupedMatmulWeightNz.bf16": Never;
    "aclnnQuantMatmulWeightNz.quant-dynamic": Never;
    "aclnnQuantMatmulWeightNz.quant-static-bias": Never;
    "aclnnGroupedMatmulWeightNz.quant-w8a8-per-token": Never;
    "aclnnGroupedMatmulSwigluQuantWeightNZ.quant-empty-expert-spare-rows": Never;
    "aclnnAddRmsNormQuant.quant-bf16": Never;
    "aclnnAddRmsNormQuantV2.quant-bf16-bias": Never;
    "aclnnAddRmsNormQuantV2.quant-fp16-bias": Never;
    "aclnnAddRmsNormDynamicQuant.quant-bf16": Never;

    "aclnnAddRmsNorm.refuses-rstd-without-last-axis": Never;
    "aclnnGroupedMatmulV4.refuses-int32-group-list": Never;
    "aclnnMoeInitRoutingV3.refuses-counts-sized-for-all-experts": Never;
};
