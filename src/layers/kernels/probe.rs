//! Chooses the kernels for one model on one device.
//!
//! Neither a symbol nor a version number tells whether a release takes a given mode, so each candidate is put to the
//! device's own `GetWorkspaceSize` with the model's shapes, best first.

use std::cell::RefCell;

use super::latent::MAX_LATENT_TOKENS;
use super::{
    AttentionKernel, BLOCK_SIZE, Candidate, GatingKernel, Kernel, Kernels, LatentKernel, PagedAttention, PagedLatents,
    RopeKernel, Routing, RoutingKernel, Sequences, UpProjection,
};
use crate::acl::ops::{self, CausalMask, GroupedMatmulVersion, RowForm};
use crate::acl::{self, DType, Device, Stream, Tensor};
use crate::checkpoint::{Config, LatentConfig, MoeConfig, Router};
use crate::layers::rope::Angles;
use crate::weights::Shares;
use crate::{Error, Result};

/// How one job's kernel was chosen.
#[derive(Debug)]
pub(crate) struct Decision {
    pub(crate) job: &'static str,
    pub(crate) chosen: Option<Kernel>,
    /// The better candidates, each with the device's answer.
    pub(crate) refused: Vec<(Kernel, acl::Error)>,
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
            attention: AttentionKernel::CANDIDATES[0],
            latent: LatentKernel::CANDIDATES[0],
            gating: GatingKernel::CANDIDATES[0],
            routing: RoutingKernel::CANDIDATES[0],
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

    fn first_accepted<K: Candidate, T>(&self, call: impl Fn(K) -> acl::Result<T>) -> Result<K> {
        self.first_among(K::CANDIDATES, call)
    }

    fn first_among<K: Candidate, T>(&self, candidates: &[K], call: impl Fn(K) -> acl::Result<T>) -> Result<K> {
        let (mut refusals, mut refused) = (String::new(), Vec::new());
        let log = |chosen, refused| self.log.borrow_mut().push(Decision { job: K::JOB, chosen, refused });
        for &candidate in candidates {
            match call(candidate) {
                Ok(_) => {
                    log(Some(K::KEY(candidate)), refused);
                    return Ok(candidate);
                }
                Err(error @ (acl::Error::Operator { .. } | acl::Error::Missing { .. })) => {
                    tracing::debug!("{}: not using {candidate}: {error}", K::JOB);
                    refusals += &format!("\n  {candidate}: {error}");
                    refused.push((K::KEY(candidate), error));
                }
                Err(error) => return Err(error.into()),
            }
        }
        log(None, refused);
        let device = self.stream.device();
        Err(Error::Unsupported(format!(
            "the device {device} cannot run this model's {}. It refused:{refusals}",
            K::JOB
        )))
    }

    fn rope(&self, config: &Config) -> Result<RopeKernel> {
        let heads = |count| self.floats(&[Self::TOKENS, count, config.head_dim]);
        let table = || self.floats(&[Self::TOKENS, config.head_dim]);
        let angles = Angles { cos: table()?, sin: table()? };
        self.first_accepted(|rope: RopeKernel| {
            rope.run(heads(self.shares.heads.len)?, heads(self.shares.kv_heads.len)?, &angles)
        })
    }

    fn attention(&self, config: &Config) -> Result<AttentionKernel> {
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
        self.first_accepted(|attention: AttentionKernel| attention.run(&call))
    }

    fn routes_to_int8(&self, kernel: RoutingKernel, moe: &MoeConfig, hidden: usize) -> Result<bool> {
        let routing = Routing::new(&self.stream, kernel, self.shares.experts, self.dtype)?;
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

    fn latent(&self, config: LatentConfig) -> Result<LatentKernel> {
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
        self.first_accepted(|latent: LatentKernel| latent.run(&call))
    }

    fn gating(&self, moe: &MoeConfig) -> Result<GatingKernel> {
        let (candidates, dtype) = match moe.router {
            Router::Softmax => (GatingKernel::CANDIDATES, self.dtype),
            Router::GroupedSigmoid { .. } => (&[GatingKernel::Grouped][..], DType::F32),
        };
        let logits = Tensor::empty(&self.stream, &[Self::TOKENS, moe.num_experts], dtype)?;
        let bias = Tensor::empty(&self.stream, &[moe.num_experts], dtype)?;
        self.first_among(candidates, |gating| gating.run(&logits, Some(&bias), moe))
    }

    fn moe(&self, moe: &MoeConfig, hidden: usize) -> Result<(GatingKernel, RoutingKernel, GroupedMatmulVersion)> {
        let x = self.floats(&[Self::TOKENS, hidden])?;
        let ids = Tensor::empty(&self.stream, &[Self::TOKENS, moe.top_k], DType::I32)?;
        // Two experts stand for all, whose weights would be gigabytes.
        let weights = self.floats(&[2, 2 * self.shares.expert_width.len, hidden])?.transpose(1, 2)?;
        let counts = Tensor::empty(&self.stream, &[2], DType::I64)?;
        Ok((
            self.gating(moe)?,
            self.first_accepted(|kernel: RoutingKernel| {
                let routing = Routing::new(&self.stream, kernel, self.shares.experts, self.dtype)?;
                let (routed, weights) = routing.dispatch(&x, &ids, self.floats(ids.shape())?, RowForm::Float)?;
                routing.combine(&routed.rows, &routed, &weights)
            })?,
            self.first_accepted(|version| ops::grouped_matmul(&x, &weights, &counts, version))?,
        ))
    }
}
