//! Attention over cached latents.
//!
//! A sequence that brings few tokens attends in latent space: the key projection is applied to its queries and the
//! value projection to its results, so the cache is read as it is. That takes several times the arithmetic per score,
//! and the card allows it for 16 tokens at most. For a longer step, the latents are gathered and projected up.

use std::fmt;

use super::{BLOCK_SIZE, Candidate, Kernel, Sequences};
use crate::acl::ops::{self, Attend, AttentionLayout, CausalMask};
use crate::acl::{Result, Tensor};

pub(super) const MAX_LATENT_TOKENS: usize = 16;

/// What turns a latent into each head's plain key and value.
#[derive(Debug)]
pub(in crate::layers) struct UpProjection {
    /// `[heads, plain_dim, kv_rank]`
    pub keys: Tensor,
    /// `[heads, value_dim, kv_rank]`
    pub values: Tensor,
}

/// Causal attention of a flat batch of sequences.
pub(in crate::layers) struct PagedLatents<'a> {
    /// `[tokens, heads, plain_dim]`
    pub plain_query: &'a Tensor,
    /// `[tokens, heads, rotary_dim]`
    pub rotary_query: &'a Tensor,
    /// `[blocks, block size, kv_rank]`
    pub latents: &'a Tensor,
    /// `[blocks, block size, rotary_dim]`
    pub rotary_keys: &'a Tensor,
    pub up: &'a UpProjection,
    pub sequences: Sequences<'a>,
    pub mask: &'a CausalMask,
    pub scale: f64,
}

/// How a longer step hands its rotary parts to the operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LatentKernel {
    /// As tensors of their own, which the card takes beside heads of 128.
    Apart,
    /// Copied to the end of each head.
    Joined,
}

impl Candidate for LatentKernel {
    const KEY: fn(Self) -> Kernel = Kernel::Latent;
    const JOB: &str = "latent attention";
    const CANDIDATES: &[Self] = &[Self::Apart, Self::Joined];
}

impl fmt::Display for LatentKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rotary = if *self == Self::Apart { "with rotary tensors" } else { "with whole heads" };
        write!(f, "aclnnFusedInferAttentionScoreV4, paged BSND in latent space and unpaged TND {rotary}")
    }
}

impl LatentKernel {
    /// The result is `[tokens, heads, value_dim]`.
    pub(in crate::layers) fn run(self, call: &PagedLatents) -> Result<Tensor> {
        let is_short = |length| length <= MAX_LATENT_TOKENS;
        let attend = |run: Sequences| {
            if is_short(run.query_lengths[0]) { call.absorbed(run) } else { call.expanded(self, run) }
        };
        let runs = || call.sequences.runs(|a, b| is_short(a) && is_short(b));
        if runs().count() == 1 {
            return ops::contiguous(&attend(call.sequences)?);
        }
        let ([tokens, heads, _], [_, value_dim, _]) = (call.plain_query.dims()?, call.up.values.dims()?);
        let output = Tensor::empty(call.latents.stream(), &[tokens, heads, value_dim], call.latents.dtype())?;
        runs().try_for_each(|run| ops::copy_into(&run.rows(&output)?, &attend(run)?))?;
        Ok(output)
    }
}

impl PagedLatents<'_> {
    /// BSND, because TND wants 32 heads or more, which few ranks have.
    fn absorbed(&self, short: Sequences) -> Result<Tensor> {
        let by_head = ops::matmul(&short.rows(self.plain_query)?.transpose(0, 1)?, &self.up.keys)?;
        let (query, rotary_query) = (ops::contiguous(&by_head.transpose(0, 1)?)?, short.rows(self.rotary_query)?);
        let attended = Tensor::empty(query.stream(), query.shape(), query.dtype())?;
        for run in short.alone().runs(|a, b| a == b) {
            let (sequences, length, heads) = (run.len(), run.query_lengths[0], query.shape()[1]);
            let rows = |x: &Tensor| run.rows(x)?.reshape(&[sequences, length, heads, x.shape()[2]]);
            Attend::new(AttentionLayout::Bsnd, &rows(&query)?, self.latents, self.latents, heads, self.scale)
                .kv_heads(1)
                .rotary(&rows(&rotary_query)?, self.rotary_keys)
                .lengths(&[], run.kv_lengths)
                .paged(&run.block_table()?)
                .causal(self.mask)
                .output(&rows(&attended)?)
                .launch_v4()?;
        }
        ops::matmul(&attended.transpose(0, 1)?, &self.up.values.transpose(1, 2)?)?.transpose(0, 1)
    }

    /// One sequence at a time, which bounds the memory by the model's context.
    fn expanded(&self, kernel: LatentKernel, one: Sequences) -> Result<Tensor> {
        let (length, [_, heads, rotary_dim]) = (one.kv_lengths[0], self.rotary_query.dims()?);
        let blocks = length.div_ceil(BLOCK_SIZE);
        let table = one.block_table()?.narrow(1, 0, blocks)?.reshape(&[blocks])?;
        let gather = |pages: &Tensor| {
            ops::index_select(pages, 0, &table)?.reshape(&[blocks * BLOCK_SIZE, pages.shape()[2]])?.narrow(0, 0, length)
        };
        let latents = gather(self.latents)?;
        let project = |weight: &Tensor| {
            let [_, dim, rank] = weight.dims()?;
            let flat = weight.reshape(&[heads * dim, rank])?.transpose(0, 1)?;
            ops::matmul(&latents, &flat)?.reshape(&[length, heads, dim])
        };
        let (query, rotary_query) = (one.rows(self.plain_query)?, one.rows(self.rotary_query)?);
        let (key, value) = (project(&self.up.keys)?, project(&self.up.values)?);
        let rotary_key = gather(self.rotary_keys)?.reshape(&[length, 1, rotary_dim])?;
        // This also repeats the one rotary key for every head.
        let join = |parts: &[&Tensor]| ops::side_by_side(&[parts[0].shape()[0], heads], parts);
        let launch = |attend: Attend| {
            Ok(attend.lengths(one.query_lengths, one.kv_lengths).causal(self.mask).launch_v4()?.output)
        };
        match kernel {
            LatentKernel::Apart => {
                let attend = Attend::new(AttentionLayout::Tnd, &query, &key, &value, heads, self.scale);
                launch(attend.rotary(&rotary_query, &join(&[&rotary_key])?))
            }
            LatentKernel::Joined => {
                let (query, key) = (join(&[&query, &rotary_query])?, join(&[&key, &rotary_key])?);
                launch(Attend::new(AttentionLayout::Tnd, &query, &key, &value, heads, self.scale))
            }
        }
    }
}
