//! The trials of an attention block's kernels.

use super::{Input, TOKENS, Trials};
use crate::acl::{Result, Tensor};
use crate::checkpoint::LatentConfig;
use crate::layers::kernels::answers::{self, add_scaled};
use crate::layers::kernels::latent::MAX_LATENT_TOKENS;
use crate::layers::kernels::tuning::LONG;
use crate::layers::kernels::{
    AttentionKernel, BLOCK_SIZE, CacheWriteKernel, LatentKernel, PagedAttention, PagedLatents, RopeKernel, Sequences,
    SplitKernel, UpProjection,
};
use crate::layers::rope::Angles;

impl Trials<'_> {
    pub(super) fn split(&self, kernel: SplitKernel) -> Result<f64> {
        let widths = [self.shares.heads, self.shares.kv_heads, self.shares.kv_heads]
            .map(|heads| heads.len * self.config.head_dim);
        let width = widths.iter().sum();
        let x = self.input(&[TOKENS, width], 0)?;
        let parts = kernel.run(&x.tensor, &widths)?;
        self.error(|| {
            let part = |index: usize| {
                let start: usize = widths[..index].iter().sum();
                let columns = x.values.chunks(width).flat_map(|row| &row[start..][..widths[index]]);
                Result::Ok((parts[index].to_f32()?, columns.copied().collect()))
            };
            Ok([part(0)?, part(1)?, part(2)?])
        })
    }

    pub(super) fn cache_write(&self, kernel: CacheWriteKernel) -> Result<f64> {
        // Both sides of a block's end, out of order. They and their neighbours are read back.
        let (slots, first, read) = ([129, 126, 131, 128, 127], 124, 10);
        let (heads, dim) = (self.shares.kv_heads.len, self.config.head_dim);
        let rows = [self.input(&[TOKENS, heads, dim], 0)?, self.input(&[TOKENS, heads, dim], 1)?];
        let cache = || self.sparse(&[2 * BLOCK_SIZE, heads, dim], std::iter::empty());
        let (caches, on_device) = ([cache()?, cache()?], Tensor::from_slice(&self.stream, &slots, &[TOKENS])?);
        kernel.run(caches.each_ref(), &on_device, rows.each_ref().map(|rows| &rows.tensor))?;
        self.error(|| {
            let part = |index: usize| {
                let mut expected = vec![0.0; read * heads * dim];
                for (token, slot) in slots.into_iter().enumerate() {
                    let start = (slot as usize - first) * heads * dim;
                    add_scaled(&mut expected[start..], 1.0, rows[index].row(token, heads * dim));
                }
                Result::Ok((caches[index].narrow(0, first, read)?.to_f32()?, expected))
            };
            Ok([part(0)?, part(1)?])
        })
    }

    pub(super) fn rope(&self, kernel: RopeKernel) -> Result<f64> {
        let dim = self.config.rotary_dim();
        let query = self.input(&[TOKENS, self.shares.heads.len, dim], 0)?;
        let key = self.input(&[TOKENS, self.shares.kv_heads.len, dim], 1)?;
        let (cos, sin) = (self.input(&[TOKENS, dim], 2)?, self.input(&[TOKENS, dim], 3)?);
        let (got_query, got_key) =
            kernel.run(query.tensor, key.tensor, &Angles { cos: cos.tensor, sin: sin.tensor })?;
        let rotated = |x: &[f32]| answers::rotated(x, &cos.values, &sin.values, dim);
        self.error(|| Ok([(got_query.to_f32()?, rotated(&query.values)), (got_key.to_f32()?, rotated(&key.values))]))
    }

    pub(super) fn attention(&self, kernel: AttentionKernel) -> Result<f64> {
        // A mixed batch: two sequences that decode and one in mid-prefill.
        let (query_lengths, kv_lengths, rows) = ([1, 1, 3], [7, 2, 5], 8);
        let (heads, kv_heads, dim) = (self.shares.heads.len, self.shares.kv_heads.len, self.config.head_dim);
        let query = self.input(&[TOKENS, heads, dim], 0)?;
        let cache = |seed| self.cache([kv_lengths.len(), rows, kv_heads * dim], seed);
        let (keys, values, scale) = (cache(1)?, cache(2)?, telling_scale(dim));
        let got = kernel.run(&PagedAttention {
            query: &query.tensor,
            keys: &keys.tensor,
            values: &values.tensor,
            sequences: Sequences::new(&query_lengths, &kv_lengths, &self.block_table(kv_lengths.len())?),
            mask: self.mask()?,
            scale: scale.into(),
        })?;
        self.error(|| {
            let query = |token: usize, head: usize| query.row(token * heads + head, dim).to_vec();
            let cached = |sequence: usize, position: usize, head: usize| {
                let index = (sequence * rows + position) * kv_heads + head / (heads / kv_heads);
                [&keys, &values].map(|cache| cache.row(index, dim).to_vec())
            };
            Ok([(
                got.to_f32()?,
                answers::attention(query_lengths.into_iter().zip(kv_lengths), heads, scale, query, cached),
            )])
        })
    }

    /// Against the general call, since the host would take long over keys enough for a card to split them.
    pub(super) fn decode(&self, kernel: AttentionKernel) -> Result<f64> {
        const FILLED: usize = 2;
        let (heads, kv_heads, dim) = (self.shares.heads.len, self.shares.kv_heads.len, self.config.head_dim);
        let (kv_lengths, long_blocks, width) = ([LONG, FILLED], LONG.div_ceil(BLOCK_SIZE), kv_heads * dim);
        let query = self.input(&[2, heads, dim], 0)?;
        // Each block starts with values of its own, so that none can be left out unseen.
        let cache = |seed| self.cache([long_blocks + 1, FILLED, width], seed);
        let (keys, values) = (cache(1)?, cache(2)?);
        let mut table = Vec::from_iter((0..=long_blocks as i32).rev());
        table.resize(2 * long_blocks, 0);
        let table = Tensor::from_slice(&self.stream, &table, &[2, long_blocks])?;
        let call = PagedAttention {
            query: &query.tensor,
            keys: &keys.tensor,
            values: &values.tensor,
            sequences: Sequences::new(&[1, 1], &kv_lengths, &table),
            mask: self.mask()?,
            scale: telling_scale(dim).into(),
        };
        let got = kernel.run(&call)?;
        self.error(|| {
            let (got, expected) = (got.to_f32()?, AttentionKernel::Tnd.run(&call)?.to_f32()?);
            // The long sequence's result is far smaller than the other's, so each is judged alone.
            Ok([0, 1].map(|row| [&got, &expected].map(|all| all[row * heads * dim..][..heads * dim].to_vec()).into()))
        })
    }

    pub(super) fn latent(&self, kernel: LatentKernel, config: LatentConfig) -> Result<f64> {
        let LatentConfig { kv_rank, plain_dim, rotary_dim, value_dim, .. } = config;
        let query_lengths = [1, 1, MAX_LATENT_TOKENS, MAX_LATENT_TOKENS + 1];
        let (kv_lengths, rows) = (query_lengths.map(|new| new + 2), MAX_LATENT_TOKENS + 4);
        let (sequences, tokens, heads) = (query_lengths.len(), query_lengths.iter().sum(), self.shares.heads.len);
        let (plain, rotary) =
            (self.input(&[tokens, heads, plain_dim], 0)?, self.input(&[tokens, heads, rotary_dim], 1)?);
        let (latents, rotary_keys) =
            (self.cache([sequences, rows, kv_rank], 2)?, self.cache([sequences, rows, rotary_dim], 3)?);
        // Each row of a projection picks one value of the latent, so the answer takes no matmul on the host.
        let picked = |row: usize, first: usize| (first + 3 * row) % kv_rank;
        let projection = |dim: usize, first| {
            let ones = (0..heads * dim).map(|row| (row * kv_rank + picked(row, first), &[1.0f32][..]));
            self.sparse(&[heads, dim, kv_rank], ones)
        };
        let scale = telling_scale(plain_dim + rotary_dim);
        let got = kernel.run(&PagedLatents {
            plain_query: &plain.tensor,
            rotary_query: &rotary.tensor,
            latents: &latents.tensor,
            rotary_keys: &rotary_keys.tensor,
            up: &UpProjection { keys: projection(plain_dim, 0)?, values: projection(value_dim, 1)? },
            sequences: Sequences::new(&query_lengths, &kv_lengths, &self.block_table(sequences)?),
            mask: self.mask()?,
            scale: scale.into(),
        })?;
        self.error(|| {
            let query = |token: usize, head: usize| {
                [plain.row(token * heads + head, plain_dim), rotary.row(token * heads + head, rotary_dim)].concat()
            };
            let cached = |sequence: usize, position: usize, head: usize| {
                let (index, latent) = (sequence * rows + position, latents.row(sequence * rows + position, kv_rank));
                let project =
                    |dim: usize, first| (head * dim..(head + 1) * dim).map(move |row| latent[picked(row, first)]);
                let key = project(plain_dim, 0).chain(rotary_keys.row(index, rotary_dim).iter().copied());
                [key.collect(), project(value_dim, 1).collect()]
            };
            Ok([(
                got.to_f32()?,
                answers::attention(query_lengths.into_iter().zip(kv_lengths), heads, scale, query, cached),
            )])
        })
    }

    /// A cache in which each of some sequences has a block of which it fills `rows`, and its values by sequence.
    fn cache(&self, [sequences, rows, width]: [usize; 3], seed: usize) -> Result<Input> {
        let filled = self.input(&[sequences, rows, width], seed)?;
        let block = |sequence| ((sequences - 1 - sequence) * BLOCK_SIZE * width, filled.row(sequence, rows * width));
        Ok(Input { tensor: self.sparse(&[sequences, BLOCK_SIZE, width], (0..sequences).map(block))?, ..filled })
    }

    /// For a [`cache`](Self::cache), whose blocks are in the reverse order.
    fn block_table(&self, sequences: usize) -> Result<Tensor> {
        Tensor::from_slice(&self.stream, &Vec::from_iter((0..sequences as i32).rev()), &[sequences, 1])
    }
}

/// Spreads the scores of [`Trials::input`]s enough that a wrong key shows, and too little for their rounding to.
fn telling_scale(dim: usize) -> f32 {
    3.0 / (dim as f32).sqrt()
}
