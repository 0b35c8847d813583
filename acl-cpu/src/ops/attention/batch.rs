//! The requests of an attention call: their lengths, and the blocks that they own.

use super::layout::{Keys, Layout, Queries};
use crate::kernels::{BlockTable, Sequence};
use crate::ops::prelude::*;

const MAX_PACKED_REQUESTS: usize = 4096;
const MAX_PACKED_TOKENS: usize = 1 << 20;
const MAX_BATCH: usize = 65536;

pub(super) struct Batch {
    pub sequences: Vec<Sequence>,
}

impl Batch {
    pub fn new(call: &mut Call, q: &Queries, k: &Keys, table: Option<Operand>) -> Result<Self> {
        let query_lens = call.ints("actualSeqLengths").unwrap_or_default();
        let kv_lens = call.ints("actualSeqLengthsKv").unwrap_or_default();
        let capacity = match table.zip(k.block_size) {
            Some((table, block_size)) => {
                require!(!kv_lens.is_empty(), "actualSeqLengthsKv is required with a blockTable");
                table.dims::<2>("[requests, blocks per request]")?[1].saturating_mul(block_size)
            }
            None => k.tokens,
        };
        let batch = match q.layout {
            Layout::Tnd => Self::packed(query_lens, kv_lens, q, k, capacity)?,
            _ => Self::padded(query_lens, kv_lens, q, capacity)?,
        };

        if let Some((table, block_size)) = table.zip(k.block_size) {
            table.shaped(&[batch.sequences.len(), table.shape[1]])?;
            // The docs ask this of every layout. Tiling checks it for prefill, but not for MLA or the newer TND kernel.
            if q.layout != Layout::Tnd || call.is_8_1() {
                let needed: usize = batch.sequences.iter().map(|sequence| sequence.kv_len.div_ceil(block_size)).sum();
                require!(
                    needed <= k.outer,
                    "the requests use {needed} blocks, counting a shared block once for each, but the cache has {}",
                    k.outer
                );
            }
        }
        Ok(batch)
    }

    /// Outside TND: a list holds one length for all requests, or one for each.
    fn padded(query_lens: &[i64], kv_lens: &[i64], q: &Queries, capacity: usize) -> Result<Self> {
        require!(q.batch <= MAX_BATCH, "there are {} requests, and at most {MAX_BATCH} are allowed", q.batch);
        let entry = |name: &str, lens: &[i64], b: usize, most: usize| match lens {
            [] => Ok(most),
            [shared] => length(name, 0, *shared, most),
            _ if lens.len() >= q.batch => length(name, b, lens[b], most),
            _ => refuse!(Rule, "{name} has {} entries, but must have 1 or at least {}", lens.len(), q.batch),
        };
        let mut sequences = Vec::with_capacity(q.batch);
        for b in 0..q.batch {
            let query_len = if q.tokens == 1 { 1 } else { entry("actualSeqLengths", query_lens, b, q.tokens)? };
            let kv_len = entry("actualSeqLengthsKv", kv_lens, b, capacity)?;
            sequences.push(Sequence { query_start: 0, query_len, kv_start: 0, kv_len });
        }
        Ok(Self { sequences })
    }

    /// TND: lengths are cumulative, except those of paged keys.
    fn packed(query_ends: &[i64], kv_lens: &[i64], q: &Queries, k: &Keys, capacity: usize) -> Result<Self> {
        let requests = query_ends.len();
        require!(
            requests > 0 && kv_lens.len() == requests,
            "TND needs one entry per request in both actualSeqLengths and actualSeqLengthsKv, which have {requests} and {}",
            kv_lens.len()
        );
        require!(
            requests <= MAX_PACKED_REQUESTS && q.tokens <= MAX_PACKED_TOKENS,
            "TND takes at most {MAX_PACKED_REQUESTS} requests and {MAX_PACKED_TOKENS} tokens"
        );
        let step = |name: &str, b: usize, start: usize, end: i64, most: usize| {
            let end = length(name, b, end, most)?;
            require!(end >= start, "{name}[{b}] is {end}, below the {start} before it, but in TND it is cumulative");
            Ok(end - start)
        };
        let (mut sequences, mut query_start, mut kv_start) = (Vec::with_capacity(requests), 0, 0);
        for (b, (&query_end, &kv)) in query_ends.iter().zip(kv_lens).enumerate() {
            let query_len = step("actualSeqLengths", b, query_start, query_end, q.tokens)?;
            let kv_len = step("actualSeqLengthsKv", b, kv_start, kv, capacity)?;
            sequences.push(Sequence { query_start, query_len, kv_start, kv_len });
            query_start += query_len;
            kv_start += if k.block_size.is_some() { 0 } else { kv_len };
        }
        Ok(Self { sequences })
    }

    /// Refuses packed queries, and packed keys, that belong to no request.
    pub fn covers_every_token(&self, q: &Queries, k: &Keys) -> Result<()> {
        let (queries, keys) = (self.query_count(), self.sequences.iter().map(|s| s.kv_len).sum::<usize>());
        require!(
            queries == q.tokens,
            "actualSeqLengths ends at {queries}, but must end at query's {} tokens",
            q.tokens
        );
        require!(
            k.block_size.is_some() || keys == k.tokens,
            "actualSeqLengthsKv ends at {keys}, but must end at key's {} tokens",
            k.tokens
        );
        Ok(())
    }

    pub fn query_count(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.query_len).sum()
    }

    pub fn longest_query(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.query_len).max().unwrap_or(0)
    }

    pub fn longest_kv(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.kv_len).max().unwrap_or(0)
    }

    /// Faults unless every block that a request's keys are in is one of the cache's `blocks`.
    pub fn verify_blocks(&self, table: &BlockTable, blocks: usize) -> Result<(), String> {
        for (b, (sequence, row)) in self.sequences.iter().zip(table.blocks.chunks_exact(table.row_len)).enumerate() {
            for (i, &id) in row[..sequence.kv_len.div_ceil(table.block_size)].iter().enumerate() {
                verify!(
                    (0..blocks as i64).contains(&id.into()),
                    "blockTable[{b}, {i}] is {id}, but must be in 0..{blocks}"
                );
            }
        }
        Ok(())
    }
}

fn length(name: &str, b: usize, value: i64, most: usize) -> Result<usize> {
    let most = most.min(i32::MAX as usize);
    require!((0..=most as i64).contains(&value), "{name}[{b}] is {value}, but the tensors have room for 0..={most}");
    Ok(value as usize)
}
