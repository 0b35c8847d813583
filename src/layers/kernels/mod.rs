//! The operator sequences that differ between CANN releases, and the choice among them.
//!
//! Neither a symbol nor a version number tells whether a release takes a given mode, so each candidate is put to the
//! device's own `GetWorkspaceSize` with the model's shapes, best first.

mod attention;
mod latent;
mod moe;
mod sequences;

use std::cell::RefCell;
use std::fmt;

pub(super) use attention::PagedAttention;
use attention::{AttentionSequence, RopeSequence};
use latent::{LatentSequence, MAX_LATENT_TOKENS};
pub(super) use latent::{PagedLatents, UpProjection};
pub(super) use moe::Routing;
use moe::{GatingSequence, RoutingSequence};
pub(super) use sequences::Sequences;

use super::rope::Angles;
use super::step::BLOCK_SIZE;
use crate::acl::ops::{self, CausalMask, GroupedMatmulVersion, RowForm};
use crate::acl::{self, DType, Device, Stream, Tensor};
use crate::checkpoint::{Config, LatentConfig, MoeConfig, Router};
use crate::weights::Shares;
use crate::{Error, Result};

/// One of several ways to compute the same thing.
trait Sequence: Copy + fmt::Display + 'static {
    /// What it computes.
    const JOB: &str;
    /// Best first.
    const CANDIDATES: &[Self];
}

/// The sequences that one device accepts for one model. For a job that the model lacks, it holds the first candidate.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernels {
    pub(super) rope: RopeSequence,
    pub(super) attention: AttentionSequence,
    pub(super) latent: LatentSequence,
    pub(super) gating: GatingSequence,
    pub(super) routing: RoutingSequence,
    /// Whether routing can quantise the rows that it sorts.
    pub(super) routes_to_int8: bool,
    pub(super) grouped_matmul: GroupedMatmulVersion,
}

/// How one job's sequence was chosen.
#[derive(Debug)]
pub(crate) struct Decision {
    pub(crate) job: &'static str,
    pub(crate) chosen: Option<String>,
    /// The better candidates, each with the device's answer.
    pub(crate) refused: Vec<(String, acl::Error)>,
}

impl Kernels {
    pub(crate) fn probe(device: &Device, config: &Config, shares: &Shares, dtype: DType) -> Result<Self> {
        Self::probe_logged(device, config, shares, dtype, &mut Vec::new())
    }

    /// Adds each decision to `log`, even one that leaves no candidate.
    pub(crate) fn probe_logged(
        device: &Device,
        config: &Config,
        shares: &Shares,
        dtype: DType,
        log: &mut Vec<Decision>,
    ) -> Result<Self> {
        let probe = Probe { stream: Stream::for_probing(device)?, shares: *shares, dtype, log: RefCell::new(log) };
        let mut kernels = Self {
            rope: probe.rope(config)?,
            attention: AttentionSequence::CANDIDATES[0],
            latent: LatentSequence::CANDIDATES[0],
            gating: GatingSequence::CANDIDATES[0],
            routing: RoutingSequence::CANDIDATES[0],
            routes_to_int8: false,
            grouped_matmul: GroupedMatmulVersion::CANDIDATES[0],
        };
        match config.latent {
            Some(latent) => kernels.latent = probe.latent(latent)?,
            None => kernels.attention = probe.attention(config)?,
        }
        if let Some(moe) = &config.moe {
            (kernels.gating, kernels.routing, kernels.grouped_matmul) = probe.moe(moe, config.hidden_size)?;
            kernels.routes_to_int8 =
                config.quantization.is_some() && probe.routes_to_int8(kernels.routing, moe, config.hidden_size)?;
        }
        Ok(kernels)
    }
}

struct Probe<'a> {
    stream: Stream,
    shares: Shares,
    dtype: DType,
    log: RefCell<&'a mut Vec<Decision>>,
}

impl Probe<'_> {
    /// A mixed batch: two sequences that decode and one in mid-prefill.
    const QUERY_LENGTHS: [usize; 3] = [1, 1, 3];
    const KV_LENGTHS: [usize; 3] = [7, 2, 5];
    const TOKENS: usize = 5;

    fn floats(&self, shape: &[usize]) -> acl::Result<Tensor> {
        Tensor::empty(&self.stream, shape, self.dtype)
    }

    fn first_accepted<S: Sequence, T>(&self, call: impl Fn(S) -> acl::Result<T>) -> Result<S> {
        self.first_among(S::CANDIDATES, call)
    }

    fn first_among<S: Sequence, T>(&self, candidates: &[S], call: impl Fn(S) -> acl::Result<T>) -> Result<S> {
        let (mut refusals, mut refused) = (String::new(), Vec::new());
        let log = |chosen, refused| self.log.borrow_mut().push(Decision { job: S::JOB, chosen, refused });
        for &candidate in candidates {
            match call(candidate) {
                Ok(_) => {
                    log(Some(candidate.to_string()), refused);
                    return Ok(candidate);
                }
                Err(error @ (acl::Error::Operator { .. } | acl::Error::Missing { .. })) => {
                    tracing::debug!("{}: not using {candidate}: {error}", S::JOB);
                    refusals += &format!("\n  {candidate}: {error}");
                    refused.push((candidate.to_string(), error));
                }
                Err(error) => return Err(error.into()),
            }
        }
        log(None, refused);
        let device = self.stream.device();
        Err(Error::Unsupported(format!(
            "the device {device} cannot run this model's {}. It refused:{refusals}",
            S::JOB
        )))
    }

    fn rope(&self, config: &Config) -> Result<RopeSequence> {
        let heads = |count| self.floats(&[Self::TOKENS, count, config.head_dim]);
        let table = || self.floats(&[Self::TOKENS, config.head_dim]);
        let angles = Angles { cos: table()?, sin: table()? };
        self.first_accepted(|rope: RopeSequence| {
            rope.run(heads(self.shares.heads.len)?, heads(self.shares.kv_heads.len)?, &angles)
        })
    }

    fn attention(&self, config: &Config) -> Result<AttentionSequence> {
        let sequences = Self::QUERY_LENGTHS.len();
        let cache = || self.floats(&[sequences, BLOCK_SIZE, self.shares.kv_heads.len * config.head_dim]);
        let table = Tensor::empty(&self.stream, &[sequences, 1], DType::I32)?;
        let call = PagedAttention {
            query: &self.floats(&[Self::TOKENS, self.shares.heads.len, config.head_dim])?,
            keys: &cache()?,
            values: &cache()?,
            sequences: Sequences::new(&Self::QUERY_LENGTHS, &Self::KV_LENGTHS, &table),
            mask: &CausalMask::new(&self.stream)?,
            scale: 1.0,
        };
        self.first_accepted(|attention: AttentionSequence| attention.run(&call))
    }

    fn routes_to_int8(&self, sequence: RoutingSequence, moe: &MoeConfig, hidden: usize) -> Result<bool> {
        let routing = Routing::new(&self.stream, sequence, self.shares.experts, self.dtype)?;
        let ids = Tensor::empty(&self.stream, &[Self::TOKENS, moe.top_k], DType::I32)?;
        match routing.dispatch(&self.floats(&[Self::TOKENS, hidden])?, &ids, self.floats(ids.shape())?, RowForm::Int8) {
            Ok((routed, _)) => Ok(routed.scales.is_some()),
            Err(refusal @ acl::Error::Operator { .. }) => {
                tracing::debug!("expert routing: not quantising rows: {refusal}");
                Ok(false)
            }
            Err(error) => Err(error.into()),
        }
    }

    fn latent(&self, config: LatentConfig) -> Result<LatentSequence> {
        let LatentConfig { kv_rank, plain_dim, rotary_dim, value_dim, .. } = config;
        let query_lengths = [1, 1, MAX_LATENT_TOKENS, MAX_LATENT_TOKENS + 1];
        let (sequences, tokens, heads) = (query_lengths.len(), query_lengths.iter().sum(), self.shares.heads.len);
        let (kv_lengths, table) =
            (query_lengths.map(|new| new + 5), Tensor::empty(&self.stream, &[sequences, 1], DType::I32)?);
        let call = PagedLatents {
            plain_query: &self.floats(&[tokens, heads, plain_dim])?,
            rotary_query: &self.floats(&[tokens, heads, rotary_dim])?,
            latents: &self.floats(&[sequences, BLOCK_SIZE, kv_rank])?,
            rotary_keys: &self.floats(&[sequences, BLOCK_SIZE, rotary_dim])?,
            up: &UpProjection {
                keys: self.floats(&[heads, plain_dim, kv_rank])?,
                values: self.floats(&[heads, value_dim, kv_rank])?,
            },
            sequences: Sequences::new(&query_lengths, &kv_lengths, &table),
            mask: &CausalMask::new(&self.stream)?,
            scale: 1.0,
        };
        self.first_accepted(|latent: LatentSequence| latent.run(&call))
    }

    fn gating(&self, moe: &MoeConfig) -> Result<GatingSequence> {
        let (candidates, dtype) = match moe.router {
            Router::Softmax => (GatingSequence::CANDIDATES, self.dtype),
            Router::GroupedSigmoid { .. } => (&[GatingSequence::Grouped][..], DType::F32),
        };
        let logits = Tensor::empty(&self.stream, &[Self::TOKENS, moe.num_experts], dtype)?;
        let bias = Tensor::empty(&self.stream, &[moe.num_experts], dtype)?;
        self.first_among(candidates, |gating| gating.run(&logits, Some(&bias), moe))
    }

    fn moe(&self, moe: &MoeConfig, hidden: usize) -> Result<(GatingSequence, RoutingSequence, GroupedMatmulVersion)> {
        let x = self.floats(&[Self::TOKENS, hidden])?;
        let ids = Tensor::empty(&self.stream, &[Self::TOKENS, moe.top_k], DType::I32)?;
        // Two experts stand for all, whose weights would be gigabytes.
        let weights = self.floats(&[2, 2 * self.shares.expert_width.len, hidden])?.transpose(1, 2)?;
        let counts = Tensor::empty(&self.stream, &[2], DType::I64)?;
        Ok((
            self.gating(moe)?,
            self.first_accepted(|sequence: RoutingSequence| {
                let routing = Routing::new(&self.stream, sequence, self.shares.experts, self.dtype)?;
                let (routed, weights) = routing.dispatch(&x, &ids, self.floats(ids.shape())?, RowForm::Float)?;
                routing.combine(&routed.rows, &routed, &weights)
            })?,
            self.first_accepted(|version| ops::grouped_matmul(&x, &weights, &counts, version))?,
        ))
    }
}
