//! Chooses the kernels for one model on one device.
//!
//! Neither a symbol nor a version number tells whether a release takes a given mode, and phase one can hide a refusal.
//! So each candidate, best first, is launched on a few tokens of the model's shapes and held to the known answer.

use std::cell::OnceCell;
use std::fmt;

use super::trials::Trials;
use super::tuning::{DECODE_KERNELS, DecodeKernels, Tuning};
use super::{
    AttentionKernel, CacheWriteKernel, Candidate, GatingKernel, Kernel, Kernels, LatentKernel, RecurrentKernel,
    RopeKernel, RoutingKernel, SplitKernel,
};
use crate::acl::ops::GroupedMatmulVersion;
use crate::acl::{self, DType, Stream, Workspaces};
use crate::checkpoint::{Config, Router};
use crate::difference::PROBE_LIMIT;
use crate::tuner::Tuner;
use crate::weights::Shares;
use crate::{Error, Result};

const DECODE_JOB: &str = "attention of a few long sequences";
const CHUNK_JOB: &str = "gated delta rule of prompts";

/// Why a candidate is not used.
#[derive(Debug)]
pub(crate) enum Rejection {
    /// It was not put to the device. A call that tiling refuses stays in CANN's plan cache, which then never evicts.
    KnownLimit(&'static str),
    Refused(acl::Error),
    /// With its relative L2 error.
    Wrong(f64),
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::KnownLimit(limit) => write!(f, "not tried, since it takes {limit}"),
            Self::Refused(error) => error.fmt(f),
            Self::Wrong(error) => {
                write!(f, "a wrong result, off by {error:.1e} in relative L2 where {PROBE_LIMIT:.0e} is allowed")
            }
        }
    }
}

/// How one job's kernel was chosen.
#[derive(Debug)]
pub(crate) struct Decision {
    pub(crate) job: &'static str,
    pub(crate) chosen: Option<Kernel>,
    /// The better candidates.
    pub(crate) rejected: Vec<(Kernel, Rejection)>,
}

impl Decision {
    pub(crate) fn wrong_results(&self) -> impl Iterator<Item = String> {
        let wrong = self.rejected.iter().filter(|(_, why)| matches!(why, Rejection::Wrong(_)));
        wrong.map(|(kernel, why)| format!("{} by {kernel} gave {why}", self.job))
    }
}

/// One of a model's jobs, with its candidates, best first.
pub(crate) struct Job {
    pub(crate) name: &'static str,
    pub(crate) candidates: Vec<Kernel>,
}

impl Job {
    fn among<K: Candidate>(candidates: &[K]) -> Self {
        Self { name: K::JOB, candidates: candidates.iter().copied().map(K::KEY).collect() }
    }
}

/// Tries kernels with one model's shapes, on streams of its own.
pub(crate) struct Probe<'a> {
    launched: Trials<'a>,
    keeps_wrong: bool,
}

impl<'a> Probe<'a> {
    /// For a model that will run on `model_stream`.
    pub(crate) fn new(model_stream: &Stream, config: &'a Config, shares: Shares, dtype: DType) -> Result<Self> {
        let device = model_stream.device();
        let compares = device.computes() && !model_stream.has_checking_hook();
        Ok(Self {
            launched: Trials { stream: Stream::new(device)?, config, shares, dtype, compares, mask: OnceCell::new() },
            keeps_wrong: false,
        })
    }

    /// Whether a kernel that gives a wrong result is chosen all the same. It is still among the rejected.
    pub(crate) fn keeping_wrong(self, keeps_wrong: bool) -> Self {
        Self { keeps_wrong, ..self }
    }

    pub(crate) fn jobs(config: &Config) -> Vec<Job> {
        let attention = match config.latent {
            Some(_) => Job::among(LatentKernel::CANDIDATES),
            None => Job::among(AttentionKernel::CANDIDATES),
        };
        let mut jobs = vec![Job::among(RopeKernel::CANDIDATES), attention];
        if config.linear.is_some() {
            jobs.extend([
                Job::among(RecurrentKernel::CANDIDATES),
                Job { name: CHUNK_JOB, candidates: vec![Kernel::Chunked] },
            ]);
        }
        if let Some(moe) = &config.moe {
            jobs.extend([
                Job::among(if moe.router == Router::Softmax {
                    GatingKernel::CANDIDATES
                } else {
                    &[GatingKernel::Grouped]
                }),
                Job::among(RoutingKernel::CANDIDATES),
                Job::among(GroupedMatmulVersion::CANDIDATES),
            ]);
        }
        jobs.push(Job::among(SplitKernel::CANDIDATES));
        if config.latent.is_none() {
            let decode = Job { name: DECODE_JOB, candidates: DECODE_KERNELS.map(Kernel::Decode).into() };
            jobs.extend([Job::among(CacheWriteKernel::CANDIDATES), decode]);
        }
        jobs
    }

    /// Adds each decision to `log`, even one that leaves no candidate.
    pub(crate) fn choose(&self, tuner: &Tuner, log: &mut Vec<Decision>) -> Result<Kernels> {
        let mut kernels = Kernels {
            rope: RopeKernel::CANDIDATES[0],
            split: SplitKernel::CANDIDATES[0],
            short_write: CacheWriteKernel::Separate,
            middling_write: CacheWriteKernel::Separate,
            attention: AttentionKernel::CANDIDATES[0],
            decode: DecodeKernels::all(AttentionKernel::CANDIDATES[0]),
            latent: LatentKernel::CANDIDATES[0],
            recurrent: RecurrentKernel::CANDIDATES[0],
            can_chunk: false,
            gating: GatingKernel::CANDIDATES[0],
            routing: RoutingKernel::CANDIDATES[0],
            routes_to_int8: false,
            grouped_matmul: GroupedMatmulVersion::CANDIDATES[0],
            workspaces: Workspaces::default(),
        };
        let config = self.launched.config;
        for job in Self::jobs(config) {
            if job.name == DECODE_JOB {
                self.tune(tuner, &mut kernels, log)?;
                continue;
            }
            let decision = self.decide(&job)?;
            if job.name == CHUNK_JOB && decision.chosen.is_none() {
                log.push(decision);
                continue;
            }
            let chosen = decision.chosen.ok_or_else(|| self.nothing_left(&decision));
            log.push(decision);
            let chosen = chosen?;
            // No other float operator wants as large a workspace as these, but for a matmul's outputs.
            if matches!(chosen, Kernel::Attention(_) | Kernel::Latent(_) | Kernel::Chunked) {
                kernels.workspaces = kernels.workspaces.max(self.workspaces(chosen)?);
            }
            match chosen {
                Kernel::Rope(kernel) => kernels.rope = kernel,
                Kernel::Split(kernel) => kernels.split = kernel,
                Kernel::CacheWrite(kernel) => kernels.short_write = kernel,
                Kernel::Attention(kernel) => kernels.attention = kernel,
                Kernel::Latent(kernel) => kernels.latent = kernel,
                Kernel::Recurrent(kernel) => kernels.recurrent = kernel,
                Kernel::Chunked => kernels.can_chunk = true,
                Kernel::Gating(kernel) => kernels.gating = kernel,
                Kernel::Routing(kernel) => kernels.routing = kernel,
                Kernel::GroupedMatmul(kernel) => kernels.grouped_matmul = kernel,
                Kernel::Decode(_) | Kernel::Int8Routing => {}
            }
        }
        if config.quantization.is_some() && config.moe.is_some() && kernels.routing == RoutingKernel::V3 {
            let decision = self.decide(&Job { name: "int8 routing", candidates: vec![Kernel::Int8Routing] })?;
            kernels.routes_to_int8 = decision.chosen.is_some();
            log.push(decision);
        }
        Ok(kernels)
    }

    /// Chooses the kernels that depend on a step's sizes, once the general ones are known.
    fn tune(&self, tuner: &Tuner, kernels: &mut Kernels, log: &mut Vec<Decision>) -> Result<()> {
        let (mut usable, mut rejected) = (DECODE_KERNELS.map(|_| None), Vec::new());
        // The others are variations on TND, and are held to its result.
        if kernels.attention == AttentionKernel::Tnd {
            for (usable, kernel) in usable.iter_mut().zip(DECODE_KERNELS) {
                let decision = self.decide(&Job { name: DECODE_JOB, candidates: vec![Kernel::Decode(kernel)] })?;
                rejected.extend(decision.rejected);
                if let Some(chosen) = decision.chosen {
                    *usable = Some(kernel);
                    kernels.workspaces = kernels.workspaces.max(self.workspaces(chosen)?);
                }
            }
        }
        let Trials { config, shares, dtype, .. } = self.launched;
        let (heads, kv_heads) = (shares.heads.len, shares.kv_heads.len);
        let tuning = Tuning { tuner, heads, kv_heads, head_dim: config.head_dim, dtype };
        kernels.middling_write = tuning.middling_write(kernels.short_write)?;
        kernels.decode = tuning.decode(usable, kernels.attention)?;
        let DecodeKernels { usual, few: [few, ..], .. } = kernels.decode;
        log.push(Decision {
            job: "attention when decoding",
            chosen: Some(Kernel::Decode(usual)),
            rejected: Vec::new(),
        });
        log.push(Decision { job: DECODE_JOB, chosen: Some(Kernel::Decode(few)), rejected });
        Ok(())
    }

    fn workspaces(&self, kernel: Kernel) -> Result<Workspaces> {
        let stream = Stream::for_probing(self.launched.stream.device())?;
        let planned = Trials { stream, compares: false, mask: OnceCell::new(), ..self.launched };
        planned.run(kernel)?;
        Ok(planned.stream.planned_workspaces())
    }

    /// The relative L2 error of a kernel that can be used. It fails only if the device does.
    pub(crate) fn attempt(&self, kernel: Kernel) -> acl::Result<std::result::Result<f64, Rejection>> {
        if let Some(limit) = self.known_limit(kernel)? {
            return Ok(Err(Rejection::KnownLimit(limit)));
        }
        match self.launched.run(kernel) {
            Ok(error) if error <= PROBE_LIMIT => Ok(Ok(error)),
            Ok(error) => Ok(Err(Rejection::Wrong(error))),
            Err(error @ (acl::Error::Operator { .. } | acl::Error::Missing { .. })) => {
                Ok(Err(Rejection::Refused(error)))
            }
            Err(error) => Err(error),
        }
    }

    fn decide(&self, job: &Job) -> Result<Decision> {
        let mut decision = Decision { job: job.name, chosen: None, rejected: Vec::new() };
        for &candidate in &job.candidates {
            let Err(why) = self.attempt(candidate)? else {
                decision.chosen = Some(candidate);
                break;
            };
            match why {
                Rejection::Wrong(_) if self.keeps_wrong => decision.chosen = Some(candidate),
                Rejection::Wrong(_) => tracing::warn!("{}: not using {candidate}, which gave {why}", job.name),
                _ => tracing::debug!("{}: not using {candidate}: {why}", job.name),
            }
            decision.rejected.push((candidate, why));
            if decision.chosen.is_some() {
                break;
            }
        }
        Ok(decision)
    }

    /// What a kernel takes, if by Huawei's sources that rules out this model.
    fn known_limit(&self, kernel: Kernel) -> acl::Result<Option<&'static str>> {
        let Trials { stream, config, shares, dtype, .. } = &self.launched;
        let (dim, heads) = (config.rotary_dim(), shares.heads.len + shares.kv_heads.len);
        // A vector core's 192 KiB must hold five copies of a token's heads, and its tables. bf16 is computed in f32.
        let on_chip = dim * if *dtype == DType::Bf16 { 20 * heads + 16 } else { 10 * heads + 8 };
        Ok(match kernel {
            Kernel::Rope(RopeKernel::Fused)
                if !(dim == 128 || dim == 64 && stream.device().major_release()? >= Some(9)) =>
            {
                Some("heads of 128, or from CANN 9.0 on of 64")
            }
            Kernel::Rope(RopeKernel::Fused) if heads > 255 || on_chip > 192 << 10 => {
                Some("no more heads than fit a core's buffer")
            }
            Kernel::Attention(AttentionKernel::Tnd) | Kernel::Decode(_) if config.head_dim > 256 => {
                Some("heads of at most 256")
            }
            Kernel::Chunked if self.launched.exceeds_chunk_limits() => {
                Some("at most 64 heads of at most 128 on a card")
            }
            Kernel::Latent(LatentKernel::Apart)
                if config.latent.is_some_and(|latent| (latent.plain_dim, latent.value_dim) != (128, 128)) =>
            {
                Some("heads of 128")
            }
            _ => None,
        })
    }

    fn nothing_left(&self, decision: &Decision) -> Error {
        let reasons: String = decision.rejected.iter().map(|(kernel, why)| format!("\n  {kernel}: {why}")).collect();
        let problem = format!("the device {} cannot run this model's {}", self.launched.stream.device(), decision.job);
        match decision.wrong_results().next() {
            Some(_) => Error::WrongResult(format!("{problem}; report it with `doctor --full`. It gave:{reasons}")),
            None => Error::Unsupported(format!("{problem}. It refused:{reasons}")),
        }
    }
}
