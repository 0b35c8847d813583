//! One contract per operator: what Atlas A2 accepts, and the kernel call that computes it.
//!
//! A contract is a function from a [`Call`] to a [`Kernel`]. It takes its arguments by name, states its rules, binds
//! the tensors, and returns a closure that sees them as contiguous slices. What holds for every operator is written
//! once: descriptors in `operand`, aliasing and unread arguments in `call`, strided tensors in `plan`.

mod args;
mod arithmetic;
mod attention;
mod call;
mod copy;
mod delta_rule;
mod error;
mod index;
mod join;
mod matmul;
mod moe;
mod norm;
mod nz;
mod operand;
mod overlap;
mod plan;
mod profile;
mod quant;
mod reduce;
mod rope;
mod shape;
mod sort;
#[cfg(test)]
mod tests;

use acl_sys::{self as sys, Operator};

pub(crate) use args::{Arg, Args, Dims, Scalar, Tensor};
use call::Call;
pub(crate) use error::Refusal;
use error::{Objection, Result, refuse};
use plan::Kernel;
pub(crate) use plan::{Access, Plan};
pub use profile::{ParseProfileError, Profile};
pub(crate) use quant::rewrite_carrier;

/// What the contracts share.
mod prelude {
    pub(super) use super::call::Call;
    pub(super) use super::error::{Result, refuse, require, verify};
    pub(super) use super::operand::{FLOATS, INDICES, Operand};
    pub(super) use super::plan::{Input, Kernel, Run};
    pub(super) use super::shape::Shape;
    pub(super) use super::with_float;
    pub(super) use crate::kernels;
    pub(super) use crate::kernels::dtype::Dtype;
}

/// Runs `$body` with `$float` naming the Rust type of `$dtype`, which must be one of [`operand::FLOATS`].
macro_rules! with_float {
    ($dtype:expr, $float:ident => $body:expr) => {
        match $dtype {
            Dtype::BF16 => {
                type $float = half::bf16;
                $body
            }
            Dtype::F16 => {
                type $float = half::f16;
                $body
            }
            Dtype::F32 => {
                type $float = f32;
                $body
            }
            other => unreachable!("the contract let {other} through"),
        }
    };
}
use with_float;

/// How an operator is built on a card, which decides its status codes and whether it always wants a workspace.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Build {
    /// Vector kernels behind an entry point that checks everything.
    Basic,
    /// One fused vector kernel, whose tiling checks shapes and values.
    Fused,
    /// A cube kernel behind an entry point that checks everything.
    Cube,
    /// One fused cube kernel, whose tiling checks shapes and values.
    FusedCube,
}

/// What CANN reserves for any fused or cube kernel.
const SYSTEM_WORKSPACE: usize = 16 << 20;
/// How much more every device asks for, however small, and strict mode fills.
const SCRIBBLED_WORKSPACE: usize = 1024;

type Contract = fn(&mut Call) -> Result<Kernel>;

fn contract(operator: Operator) -> (Build, Contract) {
    use Build::*;
    use Operator::*;
    match operator {
        RmsNorm => (Fused, norm::rms_norm),
        AddRmsNorm => (Fused, norm::add_rms_norm),
        LayerNorm => (Basic, norm::layer_norm),
        Matmul => (Cube, matmul::matmul),
        BatchMatMul => (Cube, matmul::batch_matmul),
        MatmulWeightNz => (Cube, matmul::matmul_weight_nz),
        GroupedMatmulV4 | GroupedMatmulV5 | GroupedMatmulWeightNz => (Cube, matmul::grouped_matmul),
        WeightQuantBatchMatmulV2 => (Cube, quant::weight_quant_batch_matmul),
        QuantMatmulV4 | QuantMatmulWeightNz => (Cube, quant::quant_matmul),
        GroupedMatmulSwigluQuantWeightNZ => (Cube, quant::grouped_matmul_swiglu_quant),
        AddRmsNormQuant | AddRmsNormQuantV2 => (Fused, quant::add_rms_norm_quant),
        AddRmsNormDynamicQuant => (Fused, quant::add_rms_norm_dynamic_quant),
        DynamicQuant => (Fused, quant::dynamic_quant),
        AscendQuantV3 => (Basic, quant::ascend_quant),
        DequantSwigluQuant => (Fused, quant::dequant_swiglu_quant),
        FusedInferAttentionScore | FusedInferAttentionScoreV4 => (FusedCube, attention::fused_infer_attention_score),
        RecurrentGatedDeltaRule => (Fused, delta_rule::recurrent),
        ChunkGatedDeltaRule => (FusedCube, delta_rule::chunk),
        ApplyRotaryPosEmb => (Fused, rope::apply_rotary_pos_emb),
        MoeGatingTopKSoftmax => (Fused, moe::gating_top_k_softmax),
        MoeGatingTopKSoftmaxV2 => (Fused, moe::gating_top_k_softmax_v2),
        MoeGatingTopK => (Fused, moe::gating_top_k),
        MoeInitRoutingV2 => (Fused, moe::init_routing_v2),
        MoeInitRoutingV3 => (Fused, moe::init_routing_v3),
        MoeFinalizeRoutingV2 => (Fused, moe::finalize_routing_v2),
        MoeTokenUnpermute => (Fused, moe::token_unpermute),
        SwiGlu => (Fused, arithmetic::swi_glu),
        Silu => (Basic, arithmetic::silu),
        Sigmoid => (Basic, arithmetic::sigmoid),
        Softplus => (Basic, arithmetic::softplus),
        GeluV2 => (Basic, arithmetic::gelu),
        Exp => (Basic, arithmetic::exp),
        Neg => (Basic, arithmetic::neg),
        Add => (Basic, arithmetic::add),
        Sub => (Basic, arithmetic::sub),
        SWhere => (Basic, arithmetic::s_where),
        Mul => (Basic, arithmetic::mul),
        Div => (Basic, arithmetic::div),
        Addcmul => (Basic, arithmetic::addcmul),
        InplaceAdds => (Basic, arithmetic::inplace_adds),
        Cast => (Basic, copy::cast),
        InplaceCopy => (Basic, copy::inplace_copy),
        InplaceZero => (Basic, copy::inplace_zero),
        Cat => (Basic, join::cat),
        SplitWithSize => (Basic, join::split_with_size),
        IndexSelect => (Basic, index::index_select),
        ScatterNdUpdate => (Fused, index::scatter_nd_update),
        ScatterPaKvCache => (Fused, index::scatter_pa_kv_cache),
        ReduceSum => (Basic, reduce::reduce_sum),
        Cumsum => (Basic, reduce::cumsum),
        ArgMax => (Basic, reduce::arg_max),
        Softmax => (Basic, reduce::softmax),
        LogSoftmax => (Basic, reduce::log_softmax),
        GeTensor => (Basic, arithmetic::ge_tensor),
        Gather => (Basic, index::gather),
        Sort => (Basic, sort::sort),
        Argsort => (Basic, sort::argsort),
        Topk => (Basic, sort::topk),
        ApplyTopKTopP => (Basic, sort::apply_top_k_top_p),
        _ => (Basic, |_| refuse!(NotImplemented, "this operator")),
    }
}

/// Whether CANN generates `operator`'s entry point, so that it leaves the checks to tiling and has a process-wide cache.
pub(crate) fn is_generated(operator: Operator) -> bool {
    matches!(contract(operator).0, Build::Fused | Build::FusedCube)
}

/// Phase one: checks `args` against the operator's contract. It reads no device memory.
pub(crate) fn plan(operator: Operator, args: &Args, profile: Profile) -> Result<Plan, Refusal> {
    let (build, contract) = contract(operator);
    let refusal = |status, message| Refusal { status, message: format!("{operator}: {message}") };
    let object = |objection| match objection {
        Objection::Null(message) => refusal(sys::ACLNN_ERR_PARAM_NULLPTR, message),
        Objection::Rule(message) if is_generated(operator) => refusal(sys::ACLNN_ERR_INNER_TILING_ERROR, message),
        Objection::Invalid(message) | Objection::Rule(message) => refusal(sys::ACLNN_ERR_PARAM_INVALID, message),
        Objection::NotImplemented(what) => {
            refusal(sys::ACLNN_ERR_INNER_FIND_KERNEL_ERROR, format!("{what} is not implemented by the CPU device"))
        }
    };
    if !profile.offers(operator) {
        return Err(refusal(sys::ACLNN_ERR_INNER_FIND_KERNEL_ERROR, format!("profile {profile} has no such operator")));
    }

    let mut call = Call::new(operator, args, profile);
    if build != Build::Basic {
        call.card_workspace.always = SYSTEM_WORKSPACE;
        call.reserve(SCRIBBLED_WORKSPACE);
    }
    let kernel = contract(&mut call).map_err(object)?;
    let (hidden_copies, card_workspace) = (call.hidden_copies, call.card_workspace);
    let (bindings, workspace_size) = call.finish().map_err(object)?;
    let fault_status = match build {
        Build::Basic | Build::Fused => sys::ACL_ERROR_RT_VECTOR_CORE_EXCEPTION,
        Build::Cube | Build::FusedCube => sys::ACL_ERROR_RT_AICORE_EXCEPTION,
    };
    Ok(Plan {
        operator,
        bindings,
        kernel,
        workspace_size,
        card_workspace,
        hidden_refusal: None,
        hidden_copies,
        fault_status,
    })
}
