//! Ways to rotate queries and keys, and to attend over the paged cache.

use std::fmt;

use super::{Candidate, Kernel, Sequences};
use crate::acl::ops::{self, Attend, AttentionLayout, CausalMask};
use crate::acl::{Operator, Result, Tensor};
use crate::layers::rope::Angles;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RopeKernel {
    Fused,
    /// For what the fused kernel refuses: a head dimension other than 128 before 2026, or very many heads.
    Composed,
}

impl Candidate for RopeKernel {
    const KEY: fn(Self) -> Kernel = Kernel::Rope;
    const JOB: &str = "rotary embedding";
    const CANDIDATES: &[Self] = &[Self::Fused, Self::Composed];
}

impl fmt::Display for RopeKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fused => "aclnnApplyRotaryPosEmb",
            Self::Composed => "aclnnNeg, aclnnInplaceCopy, aclnnMul and aclnnAddcmul",
        })
    }
}

impl RopeKernel {
    /// Rotates `[tokens, heads, head_dim]` queries and keys, in place or not.
    pub(in crate::layers) fn run(self, query: Tensor, key: Tensor, angles: &Angles) -> Result<(Tensor, Tensor)> {
        match self {
            Self::Fused => ops::apply_rotary_pos_emb(&query, &key, &angles.cos, &angles.sin).map(|()| (query, key)),
            Self::Composed => Ok((rotate(&query, angles)?, rotate(&key, angles)?)),
        }
    }

    /// Like [`run`](Self::run), for as many of each head's first elements as the angles cover.
    pub(in crate::layers) fn run_on_start(
        self,
        query: Tensor,
        key: Tensor,
        angles: &Angles,
    ) -> Result<(Tensor, Tensor)> {
        let ([_, _, head_dim], [_, rotary_dim]) = (query.dims()?, angles.cos.dims()?);
        if rotary_dim == head_dim {
            return self.run(query, key, angles);
        }
        let (query_start, key_start) = (query.narrow(2, 0, rotary_dim)?, key.narrow(2, 0, rotary_dim)?);
        let packed = |start: &Tensor| -> Result<Tensor> {
            let copy = Tensor::empty(start.stream(), start.shape(), start.dtype())?;
            ops::copy_into(&copy, start).map(|()| copy)
        };
        let rotated = self.run(packed(&query_start)?, packed(&key_start)?, angles)?;
        ops::copy_into(&query_start, &rotated.0)?;
        ops::copy_into(&key_start, &rotated.1)?;
        Ok((query, key))
    }
}

/// `x * cos + concat(-x[half..], x[..half]) * sin`
fn rotate(x: &Tensor, angles: &Angles) -> Result<Tensor> {
    let [tokens, _, head_dim] = x.dims()?;
    let half = head_dim / 2;
    let turned = Tensor::empty(x.stream(), x.shape(), x.dtype())?;
    ops::copy_into(&turned.narrow(2, 0, half)?, &ops::neg(&x.narrow(2, half, half)?)?)?;
    ops::copy_into(&turned.narrow(2, half, half)?, &x.narrow(2, 0, half)?)?;
    let per_head = |table: &Tensor| table.reshape(&[tokens, 1, head_dim]);
    ops::addcmul(&ops::mul(x, &per_head(&angles.cos)?)?, &turned, &per_head(&angles.sin)?, 1.0)
}

/// Causal attention of a flat batch of sequences.
pub(in crate::layers) struct PagedAttention<'a> {
    /// `[tokens, heads, head_dim]`
    pub query: &'a Tensor,
    /// `[blocks, block size, kv_heads * head_dim]`
    pub keys: &'a Tensor,
    pub values: &'a Tensor,
    pub sequences: Sequences<'a>,
    pub mask: &'a CausalMask,
    pub scale: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum AttentionKernel {
    /// One call for any batch, in the TND layout.
    Tnd,
    /// The same without the mask, for sequences that each bring one token.
    UnmaskedTnd,
    /// One call, in the BSH layout, for each run of sequences that bring equally many tokens.
    Bsh(Operator),
}

impl Candidate for AttentionKernel {
    const KEY: fn(Self) -> Kernel = Kernel::Attention;
    const JOB: &str = "attention";
    const CANDIDATES: &[Self] =
        &[Self::Tnd, Self::Bsh(Operator::FusedInferAttentionScore), Self::Bsh(Operator::FusedInferAttentionScoreV4)];
}

impl fmt::Display for AttentionKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tnd => write!(f, "{}, paged TND", Operator::FusedInferAttentionScoreV4),
            Self::UnmaskedTnd => write!(f, "{} with no mask", Self::Tnd),
            Self::Bsh(operator) => write!(f, "{operator}, paged BSH"),
        }
    }
}

impl AttentionKernel {
    /// Only V4 tells how large a workspace its captured call may come to need.
    pub(in crate::layers) fn is_capturable(self) -> bool {
        self != Self::Bsh(Operator::FusedInferAttentionScore)
    }

    /// The result is shaped like the query.
    pub(in crate::layers) fn run(self, call: &PagedAttention) -> Result<Tensor> {
        let Self::Bsh(operator) = self else {
            let table = call.sequences.block_table()?;
            let attend = call.attend(AttentionLayout::Tnd, call.query, call.sequences)?.paged(&table);
            return Ok(if self == Self::Tnd { attend.causal(call.mask) } else { attend }.launch_v4()?.output);
        };
        let [_, heads, head_dim] = call.query.dims()?;
        let output = Tensor::empty(call.query.stream(), call.query.shape(), call.query.dtype())?;
        for run in call.sequences.runs(|a, b| a == b) {
            let rows = |x: &Tensor| run.rows(x)?.reshape(&[run.len(), run.query_lengths[0], heads * head_dim]);
            call.attend(AttentionLayout::Bsh, &rows(call.query)?, run)?
                .causal(call.mask)
                .paged(&run.block_table()?)
                .output(&rows(&output)?)
                .launch(operator)?;
        }
        Ok(output)
    }
}

impl PagedAttention<'_> {
    fn attend<'a>(&'a self, layout: AttentionLayout, query: &'a Tensor, run: Sequences<'a>) -> Result<Attend<'a>> {
        let ([_, heads, head_dim], [_, _, kv_width]) = (self.query.dims()?, self.keys.dims()?);
        Ok(Attend::new(layout, query, self.keys, self.values, heads, self.scale)
            .kv_heads(kv_width / head_dim)
            .lengths(run.query_lengths, run.kv_lengths))
    }
}
