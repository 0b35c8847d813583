//! The kernels that depend on a step's sizes, and their choice by timing.
//!
//! The general attention call gives a core to each pair of sequence and KV head, which leaves most cores idle for a few
//! long sequences. CANN 9.0 splits their keys over the cores, but only if none is short; the BSH layout always can. And
//! 9.0 has a kernel for 20 decoding sequences or more, which any mask rules out.

use super::{AttentionKernel, BLOCK_SIZE, CacheWriteKernel, Kernels, PagedAttention, Sequences};
use crate::Result;
use crate::acl::ops::CausalMask;
use crate::acl::{DType, Operator, Stream, Tensor};
use crate::tuner::Tuner;

/// A step has few sequences up to this many pairs of sequence and KV head. A chip has 20 or 24 cube cores.
const FEW_PAIRS: usize = 16;
/// A sequence is long from this many keys. Below it, a card may pick another type of kernel for BSH, and a graph's
/// update must keep the type.
pub(super) const LONG: usize = 1025;
/// One for each power of two up to [`FEW_PAIRS`].
const SIZES_OF_FEW: usize = FEW_PAIRS.ilog2() as usize + 1;

/// Published timings favour the fused cache write for decode steps, and separate ones for long prefills. Between these
/// numbers of tokens nobody has said.
const UNKNOWN_WRITES: std::ops::RangeInclusive<usize> = 257..=1024;

/// The ways to attend when every sequence brings one token, best first for a few long sequences.
pub(super) const DECODE_KERNELS: [AttentionKernel; 3] =
    [AttentionKernel::Bsh(Operator::FusedInferAttentionScoreV4), AttentionKernel::UnmaskedTnd, AttentionKernel::Tnd];

/// How a step's attention is called. A graph can be replayed only for steps of the form that it was captured with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AttentionForm {
    kernel: AttentionKernel,
    /// In every step of this form, the longest sequence has at least this many keys.
    pub(crate) least_keys: usize,
}

impl AttentionForm {
    /// The result is shaped like the query.
    pub(in crate::layers) fn run(self, call: &PagedAttention) -> crate::acl::Result<Tensor> {
        // Unlike TND, BSH counts a shared block once for each sequence, and refuses more than the cache has.
        let blocks = || call.sequences.kv_lengths.iter().map(|keys| keys.div_ceil(BLOCK_SIZE)).sum::<usize>();
        let is_refused = self.least_keys == LONG && blocks() > call.keys.shape()[0];
        if is_refused { AttentionKernel::Tnd } else { self.kernel }.run(call)
    }
}

/// The attention of steps in which every sequence brings one token.
#[derive(Clone, Copy, Debug)]
pub(super) struct DecodeKernels {
    pub usual: AttentionKernel,
    /// For 1, 2, up to 4, 8 and 16 sequences, of which one is long.
    pub few: [AttentionKernel; SIZES_OF_FEW],
    most_few: usize,
}

impl DecodeKernels {
    pub fn all(kernel: AttentionKernel) -> Self {
        Self { usual: kernel, few: [kernel; _], most_few: 0 }
    }
}

impl Kernels {
    pub(in crate::layers) fn attention_form(&self, query_lengths: &[usize], kv_lengths: &[usize]) -> AttentionForm {
        let DecodeKernels { usual, few, most_few } = self.decode;
        if query_lengths.iter().any(|&tokens| tokens != 1) {
            return AttentionForm { kernel: self.attention, least_keys: 1 };
        }
        let is_few_and_long = kv_lengths.len() <= most_few && kv_lengths.iter().any(|&keys| keys >= LONG);
        let kernel = if is_few_and_long { few[kv_lengths.len().next_power_of_two().ilog2() as usize] } else { usual };
        AttentionForm { kernel, least_keys: if kernel == usual { 1 } else { LONG } }
    }

    pub(in crate::layers) fn cache_write(&self, tokens: usize) -> CacheWriteKernel {
        match tokens {
            _ if tokens < *UNKNOWN_WRITES.start() => self.short_write,
            _ if UNKNOWN_WRITES.contains(&tokens) => self.middling_write,
            _ => CacheWriteKernel::Separate,
        }
    }
}

/// Times kernels on zeros, with one rank's heads.
pub(super) struct Tuning<'a> {
    pub tuner: &'a Tuner,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub dtype: DType,
}

impl Tuning<'_> {
    /// `usable` holds those of [`DECODE_KERNELS`] that this rank can use. If the ranks share none, `general` stays.
    pub fn decode(&self, usable: [Option<AttentionKernel>; 3], general: AttentionKernel) -> Result<DecodeKernels> {
        let fastest = |candidates: &[Option<AttentionKernel>], sequences: usize, keys: usize| {
            let job = format!("attention of {sequences} sequence(s) of {keys} keys, in {}", self.heads());
            let prepare = |stream: &Stream, kernel| self.attention(stream, kernel, sequences, keys);
            Result::Ok(self.tuner.fastest(&job, candidates, prepare)?.unwrap_or(general))
        };
        let mut kernels = DecodeKernels::all(fastest(&usable[1..], 32, 1024)?);
        kernels.most_few = FEW_PAIRS / self.kv_heads;
        for (size, kernel) in kernels.few.iter_mut().enumerate() {
            if (1 << size) / 2 < kernels.most_few {
                *kernel = fastest(&usable, 1 << size, 4096)?;
            }
        }
        Ok(kernels)
    }

    /// For [`UNKNOWN_WRITES`], given the kernel for fewer tokens.
    pub fn middling_write(&self, short: CacheWriteKernel) -> Result<CacheWriteKernel> {
        const TOKENS: usize = 512;
        let prepare = |stream: &Stream, kernel: CacheWriteKernel| {
            let zeros = || self.zeros(stream, &[TOKENS, self.kv_heads, self.head_dim]);
            let (caches, rows) = ([zeros()?, zeros()?], [zeros()?, zeros()?]);
            let slots = counting(stream, &[TOKENS])?;
            Ok(move || Ok(kernel.run(caches.each_ref(), &slots, rows.each_ref())?))
        };
        let candidates = [(short == CacheWriteKernel::Fused).then_some(short), Some(CacheWriteKernel::Separate)];
        let job = format!("writing {TOKENS} tokens to the cache, in {}", self.heads());
        Ok(self.tuner.fastest(&job, &candidates, prepare)?.unwrap_or(CacheWriteKernel::Separate))
    }

    fn attention(
        &self,
        stream: &Stream,
        kernel: AttentionKernel,
        sequences: usize,
        keys: usize,
    ) -> Result<impl Fn() -> Result<()> + use<>> {
        let (query_lengths, kv_lengths) = (vec![1; sequences], vec![keys; sequences]);
        let table = counting(stream, &[sequences, keys / BLOCK_SIZE])?;
        let cache = || self.zeros(stream, &[table.len(), BLOCK_SIZE, self.kv_heads * self.head_dim]);
        let (keys, values, mask) = (cache()?, cache()?, CausalMask::new(stream)?);
        let query = self.zeros(stream, &[sequences, self.heads, self.head_dim])?;
        Ok(move || {
            let sequences = Sequences::new(&query_lengths, &kv_lengths, &table);
            let call =
                PagedAttention { query: &query, keys: &keys, values: &values, sequences, mask: &mask, scale: 1.0 };
            Ok(kernel.run(&call).map(drop)?)
        })
    }

    fn heads(&self) -> String {
        format!("{} and {} heads of {}", self.heads, self.kv_heads, self.head_dim)
    }

    fn zeros(&self, stream: &Stream, shape: &[usize]) -> Result<Tensor> {
        let tensor = Tensor::empty(stream, shape, self.dtype)?;
        tensor.zero()?;
        Ok(tensor)
    }
}

/// 0, 1, 2 and so on, in i32.
fn counting(stream: &Stream, shape: &[usize]) -> Result<Tensor> {
    Ok(Tensor::from_slice(stream, &Vec::from_iter(0..shape.iter().product::<usize>() as i32), shape)?)
}
