//! How a model is divided among ranks.

use std::ops::Range;

use crate::Result;
use crate::acl::Communicator;
use crate::checkpoint::Config;
use crate::error::ensure;

/// One rank's place among the devices that run a model together.
///
/// Attention heads, the widths of MLPs and experts, and the vocabulary are divided evenly. With more ranks than
/// key-value heads, neighbouring ranks hold copies of one, and each holds all of latent attention's cache. Norms and routers are whole on every rank.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sharding {
    communicator: Communicator,
    expert_parallel: bool,
}

impl Sharding {
    /// Tensor parallelism over the ranks of `communicator`.
    pub fn new(communicator: Communicator) -> Self {
        Self { communicator, expert_parallel: false }
    }

    /// Gives each rank some whole experts, instead of a part of every expert. If they do not divide, the first ranks
    /// hold one more. All ranks must choose alike.
    pub fn expert_parallel(self, expert_parallel: bool) -> Self {
        Self { expert_parallel, ..self }
    }

    /// Checks, without a device, that a model can be divided among `ranks`.
    ///
    /// # Errors
    /// If one of its sizes does not divide. The message lists the rank counts that would.
    pub fn check(config: &Config, ranks: usize, expert_parallel: bool) -> Result<()> {
        ensure!(
            config.moe.is_some() || !expert_parallel,
            "expert parallelism needs a model with experts, but this one is dense; turn it off"
        );
        let Some(obstacle) = obstacle(config, ranks, expert_parallel) else { return Ok(()) };
        let possible = (1..=config.num_heads).filter(|&ranks| self::obstacle(config, ranks, expert_parallel).is_none());
        let possible = possible.map(|ranks| ranks.to_string()).collect::<Vec<_>>().join(", ");
        Err(crate::Error::InvalidInput(format!(
            "the model's {obstacle} cannot be divided among {ranks} ranks; use one of these rank counts: {possible}"
        )))
    }
}

/// The first size that `ranks` cannot share.
fn obstacle(config: &Config, ranks: usize, expert_parallel: bool) -> Option<String> {
    let Config { num_heads, num_kv_heads, intermediate_size, .. } = *config;
    let divides = |size: usize| size.is_multiple_of(ranks);
    if !divides(num_heads) {
        return Some(format!("{num_heads} attention heads"));
    }
    if !divides(num_kv_heads) && !ranks.is_multiple_of(num_kv_heads) {
        return Some(format!("{num_kv_heads} key-value heads"));
    }
    if let Some(linear) = config.linear
        && !(divides(linear.value_heads) && (divides(linear.key_heads) || ranks.is_multiple_of(linear.key_heads)))
    {
        return Some(format!("{} key and {} value heads of linear attention", linear.key_heads, linear.value_heads));
    }
    if !divides(intermediate_size) && (0..config.num_layers).any(|layer| !config.is_sparse(layer)) {
        return Some(format!("MLP width of {intermediate_size}"));
    }
    if let Some(size) = config.eagle3().and_then(|head| obstacle(&head.layer, ranks, false)) {
        return Some(format!("draft head's {size}"));
    }
    match &config.moe {
        Some(moe) if !divides(moe.shared_width) => Some(format!("shared experts' width of {}", moe.shared_width)),
        Some(moe) if expert_parallel && moe.num_experts < ranks => Some(format!("{} experts", moe.num_experts)),
        Some(moe) if !expert_parallel && !divides(moe.expert_width) => {
            Some(format!("expert width of {}", moe.expert_width))
        }
        _ => None,
    }
}

/// The `len` entries from `start` that a rank holds of an axis of length `whole`. Any past its end are padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    pub(crate) whole: usize,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Share {
    pub(crate) fn all(whole: usize) -> Self {
        Self { whole, start: 0, len: whole }
    }

    /// Part `index` of `parts` equal ones.
    pub(crate) fn part(whole: usize, index: usize, parts: usize) -> Self {
        let len = whole.div_ceil(parts);
        Self { whole, start: index * len, len }
    }

    /// Part `index` of `parts` without padding, of which the first may be one longer.
    fn uneven_part(whole: usize, index: usize, parts: usize) -> Self {
        let (len, longer) = (whole / parts, whole % parts);
        Self { whole, start: index * len + index.min(longer), len: len + usize::from(index < longer) }
    }

    pub(crate) fn is_all(self) -> bool {
        self == Self::all(self.whole)
    }

    /// The entries that are not padding.
    pub(crate) fn range(self) -> Range<usize> {
        self.start.min(self.whole)..(self.start + self.len).min(self.whole)
    }

    /// The same share of an axis on which each entry has become `width`, as heads become columns.
    pub(crate) fn times(self, width: usize) -> Self {
        Self { whole: self.whole * width, start: self.start * width, len: self.len * width }
    }
}

/// What one rank holds of each of a model's axes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shares {
    pub(crate) heads: Share,
    pub(crate) kv_heads: Share,
    pub(crate) linear_key_heads: Share,
    pub(crate) linear_value_heads: Share,
    pub(crate) mlp_width: Share,
    pub(crate) experts: Share,
    pub(crate) expert_width: Share,
    pub(crate) shared_width: Share,
    pub(crate) vocab: Share,
}

impl Shares {
    pub(crate) fn whole(config: &Config) -> Self {
        Self::of_rank(config, 0, 1, false)
    }

    fn of_rank(config: &Config, rank: usize, ranks: usize, expert_parallel: bool) -> Self {
        let part = |whole| Share::part(whole, rank, ranks);
        let part_or_copy = |heads: usize| {
            let copies = (ranks / heads).max(1);
            Share::part(heads, rank / copies, ranks / copies)
        };
        let (experts, width) = config.moe.as_ref().map_or((0, 0), |moe| (moe.num_experts, moe.expert_width));
        Self {
            heads: part(config.num_heads),
            kv_heads: part_or_copy(config.num_kv_heads),
            linear_key_heads: config.linear.map_or(Share::all(0), |linear| part_or_copy(linear.key_heads)),
            linear_value_heads: part(config.linear.map_or(0, |linear| linear.value_heads)),
            mlp_width: part(config.intermediate_size),
            experts: if expert_parallel { Share::uneven_part(experts, rank, ranks) } else { Share::all(experts) },
            expert_width: if expert_parallel { Share::all(width) } else { part(width) },
            shared_width: part(config.moe.as_ref().map_or(0, |moe| moe.shared_width)),
            vocab: part(config.vocab_size),
        }
    }

    /// The same rank's shares of a draft head of this `config` and `vocabulary`.
    pub(crate) fn of_head(&self, config: &Config, vocabulary: usize) -> Self {
        let (rank, ranks) = (self.heads.start / self.heads.len, self.heads.whole / self.heads.len);
        Self { vocab: Share::part(vocabulary, rank, ranks), ..Self::of_rank(config, rank, ranks, false) }
    }

    /// The rank's shares, and its communicator unless it is alone.
    pub(crate) fn of(config: &Config, sharding: Sharding) -> Result<(Self, Option<Communicator>)> {
        let Sharding { communicator, expert_parallel } = sharding;
        let (rank, ranks) = (communicator.rank(), communicator.ranks());
        Sharding::check(config, ranks, expert_parallel)?;
        Ok((Self::of_rank(config, rank, ranks, expert_parallel), (ranks > 1).then_some(communicator)))
    }
}
