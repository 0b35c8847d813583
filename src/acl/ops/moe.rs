//! Mixture-of-experts routing: choose experts, sort rows by expert, and combine the results.
//!
//! The operators have several index conventions, and a wrong pairing gives wrong rows with no error. These wrappers
//! fix the one pairing that agrees: each slot's position among the sorted rows, listed token by token.

use std::ops::Range;

use super::with_last;
use crate::acl::launch::{Arg, launch};
use crate::acl::{DType, Operator, Result, Tensor};

/// Each token's experts, best first.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// `[T, K]`, i32.
    pub ids: Tensor,
    /// `[T, K]`, in the dtype of the logits.
    pub weights: Tensor,
}

/// What the chosen experts' weights are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TopKWeights {
    /// Their share of the softmax over all experts, so they sum to less than 1.
    AsScored,
    /// The same, scaled to sum to 1.
    Renormalised,
}

/// A copy of each token's row for each of its experts, sorted by expert.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Routed {
    /// `[T * K, H]`
    pub rows: Tensor,
    /// `[T * K]`, i32: where each token's `K` copies are in `rows`.
    pub positions: Tensor,
    /// `[E]`, i64: the number of rows for each expert.
    pub counts: Tensor,
    /// `[T * K]`, f32: each row's scale, if the rows are [`RowForm::Int8`].
    pub(crate) scales: Option<Tensor>,
}

/// What routing makes of the rows that it copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowForm {
    Float,
    /// As [`dynamic_quant`](super::dynamic_quant) would, without a call of its own.
    Int8,
}

pub(super) fn choice_for(logits: &Tensor, k: usize) -> Result<Choice> {
    let shape = with_last(logits, k)?;
    Ok(Choice { ids: logits.output(&shape, DType::I32)?, weights: logits.output(&shape, logits.dtype())? })
}

/// The `k` best experts for `logits` (`[T, E]`), weighted [`AsScored`](TopKWeights::AsScored).
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn moe_gating(logits: &Tensor, k: usize) -> Result<Choice> {
    let choice = choice_for(logits, k)?;
    let unused_row_index = choice.ids.output_like()?;
    launch(
        Operator::MoeGatingTopKSoftmax,
        &[
            ("x", Arg::input(logits)),
            ("k", Arg::size(k)),
            ("yOut", Arg::output(&choice.weights)),
            ("expertIdxOut", Arg::output(&choice.ids)),
            ("rowIdxOut", Arg::output(&unused_row_index)),
        ],
    )?;
    Ok(choice)
}

/// [`moe_gating`] that can renormalise in the same kernel.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn moe_gating_v2(logits: &Tensor, k: usize, weights: TopKWeights) -> Result<Choice> {
    let choice = choice_for(logits, k)?;
    // Optional on paper, but torch_npu never passes NULL for it.
    let unused_softmax = logits.output(&[0], DType::F32)?;
    launch(
        Operator::MoeGatingTopKSoftmaxV2,
        &[
            ("x", Arg::input(logits)),
            ("k", Arg::size(k)),
            ("renorm", Arg::Int((weights == TopKWeights::Renormalised).into())),
            ("yOut", Arg::output(&choice.weights)),
            ("expertIdxOut", Arg::output(&choice.ids)),
            ("softmaxResultOut", Arg::output(&unused_softmax)),
        ],
    )?;
    Ok(choice)
}

fn routed_for(x: &Tensor, ids: &Tensor, experts: usize, [row_type, count_type]: [DType; 2]) -> Result<Routed> {
    let [_, hidden] = x.dims()?;
    Ok(Routed {
        rows: x.output(&[ids.len(), hidden], row_type)?,
        positions: x.output(&[ids.len()], DType::I32)?,
        counts: x.output(&[experts], count_type)?,
        scales: None,
    })
}

/// Sorts the rows of `x` (`[T, H]`) by the experts in `ids` (`[T, K]`), of which there are `experts`.
///
/// ```
/// # use ascend_llm::acl::*;
/// # let device = Device::open(DeviceSpec::Cpu)?;
/// # let stream = Stream::new(&device)?;
/// let x = Tensor::from_slice(&stream, &[10.0f32, 20.0], &[2, 1])?;
/// let logits = Tensor::from_slice(&stream, &[0.0f32, 1.0, 1.0, 0.0], &[2, 2])?;
/// let choice = ops::moe_gating_v2(&logits, 1, ops::TopKWeights::Renormalised)?;
/// let routed = ops::moe_init_routing_v3(&x, &choice.ids, 2)?;
/// assert_eq!(routed.rows.to_f32()?, [20.0, 10.0]);
/// // The experts would run here, as a `grouped_matmul` over `routed.counts`.
/// assert_eq!(ops::moe_finalize_routing(&routed.rows, &routed.positions, &choice.weights)?.to_f32()?, [10.0, 20.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn moe_init_routing_v3(x: &Tensor, ids: &Tensor, experts: usize) -> Result<Routed> {
    moe_init_routing_v3_for(x, ids, experts, 0..experts, RowForm::Float)
}

/// [`moe_init_routing_v3`] with rows and counts for only the experts in `held`. Other slots get the position -1, which
/// only [`moe_finalize_partial_routing`] takes.
pub(crate) fn moe_init_routing_v3_for(
    x: &Tensor,
    ids: &Tensor,
    experts: usize,
    held: Range<usize>,
    form: RowForm,
) -> Result<Routed> {
    const COUNTS: i64 = 1;
    const NOT_QUANTISED: i64 = -1;
    const DYNAMIC: i64 = 1;
    const INDEX_HOLDS_POSITIONS: i64 = 0;
    let (mode, row_type) = if form == RowForm::Int8 { (DYNAMIC, DType::I8) } else { (NOT_QUANTISED, x.dtype()) };
    let routed = routed_for(x, ids, held.len(), [row_type, DType::I64])?;
    let scales = x.output(&[ids.len()], DType::F32)?;
    launch(
        Operator::MoeInitRoutingV3,
        &[
            ("x", Arg::input(x)),
            ("expertIdx", Arg::input(ids)),
            ("activeNum", Arg::size(ids.len())),
            ("expertNum", Arg::size(experts)),
            ("expertTokensNumType", Arg::Int(COUNTS)),
            ("expertTokensNumFlag", Arg::Bool(true)),
            ("quantMode", Arg::Int(mode)),
            ("activeExpertRange", Arg::Ints(&[held.start as i64, held.end as i64])),
            ("rowIdxType", Arg::Int(INDEX_HOLDS_POSITIONS)),
            ("expandedXOut", Arg::output(&routed.rows)),
            ("expandedRowIdxOut", Arg::output(&routed.positions)),
            ("expertTokensCountOrCumsumOut", Arg::output(&routed.counts)),
            ("expandedScaleOut", Arg::output(&scales)),
        ],
    )?;
    Ok(Routed { scales: (form == RowForm::Int8).then_some(scales), ..routed })
}

/// [`moe_init_routing_v3`] for CANN 8.1, in two calls: MoeInitRoutingV2 and a cast of its i32 counts.
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn moe_init_routing_v2(x: &Tensor, ids: &Tensor, experts: usize) -> Result<Routed> {
    moe_init_routing_v2_for_first(x, ids, experts, experts)
}

/// [`moe_init_routing_v2`] with counts for only the first `held` experts.
pub(crate) fn moe_init_routing_v2_for_first(x: &Tensor, ids: &Tensor, experts: usize, held: usize) -> Result<Routed> {
    // Not V3's numbering: here 1 means running sums.
    const COUNTS: i64 = 2;
    let routed = routed_for(x, ids, experts, [x.dtype(), DType::I32])?;
    let unused_counts = routed.counts.output_like()?;
    launch(
        Operator::MoeInitRoutingV2,
        &[
            ("x", Arg::input(x)),
            ("expertIdx", Arg::input(ids)),
            ("activeNum", Arg::size(ids.len())),
            ("expertNum", Arg::size(experts)),
            ("expertTokensCountOrCumsumFlag", Arg::Int(COUNTS)),
            ("expandedXOut", Arg::output(&routed.rows)),
            ("expandedRowIdxOut", Arg::output(&routed.positions)),
            ("expertTokensCountOrCumsumOut", Arg::output(&routed.counts)),
            ("expertTokensBeforeCapacityOut", Arg::output(&unused_counts)),
        ],
    )?;
    Ok(Routed { counts: super::cast(&routed.counts.narrow(0, 0, held)?, DType::I64)?, ..routed })
}

/// Each token's sum of its experts' `rows` (`[T * K, H]`), found at [`Routed::positions`] and scaled by `weights`
/// (`[T, K]`).
///
/// # Errors
/// As [every operator](crate::acl::ops#errors).
pub fn moe_finalize_routing(rows: &Tensor, positions: &Tensor, weights: &Tensor) -> Result<Tensor> {
    // Mode 0 reads the index slot by slot, which is the same only for a single token.
    const DROPLESS_TOKEN_MAJOR: i64 = 2;
    finalize(rows, positions, weights, DROPLESS_TOKEN_MAJOR, combined_for(rows, weights)?)
}

/// [`moe_finalize_routing`] in which a slot at position -1 adds nothing.
pub(crate) fn moe_finalize_partial_routing(rows: &Tensor, positions: &Tensor, weights: &Tensor) -> Result<Tensor> {
    // The dropless mode would add stale data for such a slot, with no error. This one wants three axes.
    const DROPPING_TOKEN_MAJOR: i64 = 3;
    let [count, hidden] = rows.dims()?;
    let out = combined_for(rows, weights)?;
    finalize(&rows.reshape(&[count, 1, hidden])?, positions, weights, DROPPING_TOKEN_MAJOR, out)
}

/// [`moe_finalize_routing`] that does not read a row whose weight is 0. No position may be negative.
pub(crate) fn moe_token_unpermute(rows: &Tensor, positions: &Tensor, weights: &Tensor) -> Result<Tensor> {
    let out = combined_for(rows, weights)?;
    launch(
        Operator::MoeTokenUnpermute,
        &[
            ("permutedTokens", Arg::input(rows)),
            ("sortedIndices", Arg::input(positions)),
            ("probs", Arg::input(weights)),
            ("out", Arg::output(&out)),
        ],
    )?;
    Ok(out)
}

fn combined_for(rows: &Tensor, weights: &Tensor) -> Result<Tensor> {
    let ([_, hidden], [tokens, _]) = (rows.dims()?, weights.dims()?);
    rows.output(&[tokens, hidden], rows.dtype())
}

fn finalize(rows: &Tensor, positions: &Tensor, weights: &Tensor, mode: i64, out: Tensor) -> Result<Tensor> {
    launch(
        Operator::MoeFinalizeRoutingV2,
        &[
            ("expandedX", Arg::input(rows)),
            ("expandedRowIdx", Arg::input(positions)),
            ("scales", Arg::input(weights)),
            ("dropPadMode", Arg::Int(mode)),
            ("out", Arg::output(&out)),
        ],
    )?;
    Ok(out)
}
