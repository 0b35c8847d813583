//! A small call of each kernel with a model's shapes, and how far its result is from the known answer.

use std::cell::OnceCell;

use super::answers::{self, add_scaled, dot, normalised, softmax};
use super::latent::MAX_LATENT_TOKENS;
use super::tuning::LONG;
use super::{
    AttentionKernel, BLOCK_SIZE, CacheWriteKernel, GatingKernel, Kernel, LatentKernel, PagedAttention, PagedLatents,
    RopeKernel, Routing, RoutingKernel, Sequences, SplitKernel, UpProjection,
};
use crate::acl::ops::{self, CausalMask, GroupedMatmulVersion, RowForm};
use crate::acl::{DType, Error, Result, Stream, Tensor};
use crate::checkpoint::{Config, LatentConfig, MoeConfig, Router};
use crate::difference::{Difference, scattered, worst};
use crate::layers::rope::Angles;
use crate::weights::Shares;

const TOKENS: usize = 5;

pub(super) struct Trials<'a> {
    pub stream: Stream,
    pub config: &'a Config,
    pub shares: Shares,
    pub dtype: DType,
    /// If not, the calls are made on anything, and every error is 0.
    pub compares: bool,
    pub mask: OnceCell<CausalMask>,
}

/// An input, on the device and on the host.
struct Input {
    tensor: Tensor,
    values: Vec<f32>,
}

impl Input {
    /// Run `index` of those of `width` values.
    fn row(&self, index: usize, width: usize) -> &[f32] {
        &self.values[index * width..][..width]
    }
}

impl Trials<'_> {
    /// The result's relative L2 error.
    pub fn run(&self, kernel: Kernel) -> Result<f64> {
        let unused = || Error::Invalid(format!("the model has no use for {kernel}"));
        let linear = || self.config.linear.ok_or_else(unused);
        match (kernel, self.config.latent, &self.config.moe) {
            (Kernel::Rope(kernel), ..) => self.rope(kernel),
            (Kernel::Split(kernel), ..) => self.split(kernel),
            (Kernel::CacheWrite(kernel), ..) => self.cache_write(kernel),
            (Kernel::Attention(kernel), ..) => self.attention(kernel),
            (Kernel::Decode(kernel), ..) => self.decode(kernel),
            (Kernel::Latent(kernel), Some(latent), _) => self.latent(kernel, latent),
            (Kernel::Recurrent(kernel), ..) => self.recurrent(kernel, linear()?),
            (Kernel::Chunked, ..) => self.chunked(linear()?),
            (Kernel::Gating(kernel), _, Some(moe)) => self.gating(kernel, moe),
            (Kernel::Routing(kernel), _, Some(moe)) => self.routing(kernel, RowForm::Float, moe),
            (Kernel::Int8Routing, _, Some(moe)) => self.routing(RoutingKernel::V3, RowForm::Int8, moe),
            (Kernel::GroupedMatmul(version), ..) => self.grouped_matmul(version),
            _ => Err(unused()),
        }
    }

    fn mask(&self) -> Result<&CausalMask> {
        match self.mask.get() {
            Some(mask) => Ok(mask),
            None => CausalMask::new(&self.stream).map(|mask| self.mask.get_or_init(|| mask)),
        }
    }

    fn upload(&self, values: Vec<f32>, shape: &[usize], dtype: DType) -> Result<Input> {
        Ok(Input { tensor: Tensor::from_f32(&self.stream, &values, shape, dtype)?, values })
    }

    /// Values within 1 of 0. Inputs of one shape differ by their `seed`.
    fn input(&self, shape: &[usize], seed: usize) -> Result<Input> {
        if !self.compares {
            return Ok(Input { tensor: Tensor::empty(&self.stream, shape, self.dtype)?, values: Vec::new() });
        }
        let mut values = scattered(shape.iter().product::<usize>() + seed, -15.0 / 16.0, 0.125);
        values.truncate(values.len() - seed);
        self.upload(values, shape, self.dtype)
    }

    /// Zeros, but for the runs of values that `parts` puts at their offsets.
    fn sparse<'v>(&self, shape: &[usize], parts: impl Iterator<Item = (usize, &'v [f32])>) -> Result<Tensor> {
        if !self.compares {
            return Tensor::empty(&self.stream, shape, self.dtype);
        }
        let mut bytes = vec![0; shape.iter().product::<usize>() * self.dtype.size()];
        for (offset, values) in parts {
            let values = self.dtype.encode(values);
            bytes[offset * self.dtype.size()..][..values.len()].copy_from_slice(&values);
        }
        Tensor::from_bytes(&self.stream, &bytes, shape, self.dtype)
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

    /// The largest error of the results that `results` gives beside their answers.
    pub fn error<const N: usize>(&self, results: impl FnOnce() -> Result<[(Vec<f32>, Vec<f32>); N]>) -> Result<f64> {
        if !self.compares {
            return Ok(0.0);
        }
        let errors = results()?.map(|(got, expected)| Difference::between(&got, &expected).relative_l2());
        Ok(errors[worst(errors)])
    }

    fn split(&self, kernel: SplitKernel) -> Result<f64> {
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

    fn cache_write(&self, kernel: CacheWriteKernel) -> Result<f64> {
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

    fn rope(&self, kernel: RopeKernel) -> Result<f64> {
        let dim = self.config.rotary_dim();
        let query = self.input(&[TOKENS, self.shares.heads.len, dim], 0)?;
        let key = self.input(&[TOKENS, self.shares.kv_heads.len, dim], 1)?;
        let (cos, sin) = (self.input(&[TOKENS, dim], 2)?, self.input(&[TOKENS, dim], 3)?);
        let (got_query, got_key) =
            kernel.run(query.tensor, key.tensor, &Angles { cos: cos.tensor, sin: sin.tensor })?;
        let rotated = |x: &[f32]| answers::rotated(x, &cos.values, &sin.values, dim);
        self.error(|| Ok([(got_query.to_f32()?, rotated(&query.values)), (got_key.to_f32()?, rotated(&key.values))]))
    }

    fn attention(&self, kernel: AttentionKernel) -> Result<f64> {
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
    fn decode(&self, kernel: AttentionKernel) -> Result<f64> {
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

    fn latent(&self, kernel: LatentKernel, config: LatentConfig) -> Result<f64> {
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

    /// The inputs leave no near tie, which a sound kernel could break either way.
    fn gating(&self, kernel: GatingKernel, moe: &MoeConfig) -> Result<f64> {
        let (experts, top_k) = (moe.num_experts, moe.top_k);
        let (groups, kept_groups, dtype) = match moe.router {
            Router::Softmax => (1, 1, self.dtype),
            Router::GroupedSigmoid { groups, kept_groups, .. } => (groups, kept_groups, DType::F32),
        };
        // Each token has its own order of experts. Far down it, their weights are too small to matter.
        let logit = |at: usize| 2.0 - 0.25 * ((at % experts + 3 * (at / experts) + 1) % experts).min(64) as f32;
        let logits = self.upload((0..TOKENS * experts).map(logit).collect(), &[TOKENS, experts], dtype)?;
        // A grouped router's bias outweighs any score. It favours later groups, and far more a group's later experts.
        let size = experts / groups;
        let bias = (0..experts).map(|expert| 2.0 * (expert % size * groups + expert / size) as f32).collect();
        let bias = self.upload(bias, &[experts], DType::F32)?;
        let choice = kernel.run(&logits.tensor, Some(&bias.tensor), moe)?;
        self.error(|| {
            // A weight for every token and expert, since the order of a token's choices is free.
            let (mut got, mut expected) = (vec![0.0; TOKENS * experts], vec![0.0; TOKENS * experts]);
            for (slot, (id, weight)) in
                choice.ids.to_vec::<i32>()?.into_iter().zip(choice.weights.to_f32()?).enumerate()
            {
                match usize::try_from(id) {
                    Ok(id) if id < experts => got[slot / top_k * experts + id] += weight,
                    _ => got[0] = f32::NAN,
                }
            }
            for (logits, expected) in logits.values.chunks(experts).zip(expected.chunks_mut(experts)) {
                let (merits, scores, total) = match moe.router {
                    Router::Softmax => (logits, softmax(logits.iter().copied()), moe.norm_topk_prob.then_some(1.0)),
                    Router::GroupedSigmoid { scale, .. } => (
                        &bias.values[..],
                        logits.iter().map(|x| 1.0 / (1.0 + (-x).exp())).collect(),
                        Some(scale as f32),
                    ),
                };
                let mut chosen = Vec::from_iter((groups - kept_groups) * size..experts);
                chosen.sort_by(|&a, &b| merits[b].total_cmp(&merits[a]));
                chosen.truncate(top_k);
                let mut weights: Vec<f32> = chosen.iter().map(|&expert| scores[expert]).collect();
                if let Some(total) = total {
                    weights = normalised(weights, total);
                }
                chosen.into_iter().zip(weights).for_each(|(expert, weight)| expected[expert] = weight);
            }
            Ok([(got, expected)])
        })
    }

    fn routing(&self, kernel: RoutingKernel, form: RowForm, moe: &MoeConfig) -> Result<f64> {
        let (held, top_k, hidden) = (self.shares.experts, moe.top_k, self.config.hidden_size);
        let (x, weights) = (self.input(&[TOKENS, hidden], 0)?, self.input(&[TOKENS, top_k], 1)?);
        // Neighbouring tokens share their experts, which are spread over all ranks.
        let expert = |slot: usize| (held.start + slot / top_k / 2 + slot % top_k * (held.whole / top_k)) % held.whole;
        let ids = Vec::from_iter((0..TOKENS * top_k).map(|slot| expert(slot) as i32));
        let routing = Routing::new(&self.stream, kernel, held, self.dtype)?;
        let ids = Tensor::from_slice(&self.stream, &ids, &[TOKENS, top_k])?;
        let (routed, routed_weights) = routing.dispatch(&x.tensor, &ids, weights.tensor.clone(), form)?;
        let combined =
            (form == RowForm::Float).then(|| routing.combine(&routed.rows, &routed, &routed_weights)).transpose()?;
        self.error(|| {
            let mut slots = Vec::from_iter((0..TOKENS * top_k).filter(|&slot| held.range().contains(&expert(slot))));
            slots.sort_by_key(|&slot| expert(slot));
            let (rows, scales) = (routed.rows.to_f32()?, routed.scales.as_ref().map(Tensor::to_f32).transpose()?);
            let (mut counts, mut sums) = (vec![0.0; held.len], vec![0.0; TOKENS * hidden]);
            // An expert's rows may come in any order, so they are summed onto its first.
            let (mut got_rows, mut expected_rows) = (vec![0.0; slots.len() * hidden], vec![0.0; slots.len() * hidden]);
            for (position, &slot) in slots.iter().enumerate() {
                let (row, count) = (x.row(slot / top_k, hidden), &mut counts[expert(slot) - held.start]);
                let (first, scale) =
                    (position - *count as usize, scales.as_ref().map_or(1.0, |scales| scales[position]));
                add_scaled(&mut got_rows[first * hidden..], scale, &rows[position * hidden..][..hidden]);
                add_scaled(&mut expected_rows[first * hidden..], 1.0, row);
                add_scaled(&mut sums[slot / top_k * hidden..], weights.values[slot], row);
                *count += 1.0;
            }
            let combined = combined.as_ref().map_or_else(|| Ok(sums.clone()), Tensor::to_f32)?;
            Ok([(routed.counts.to_f32()?, counts), (got_rows, expected_rows), (combined, sums)])
        })
    }

    /// The model's own weights would take long to make up, so their shapes are only planned.
    fn grouped_matmul(&self, version: GroupedMatmulVersion) -> Result<f64> {
        let planning = Stream::for_probing(self.stream.device())?;
        let (hidden, empty) =
            (self.config.hidden_size, |shape: &[usize], dtype| Tensor::empty(&planning, shape, dtype));
        let weights = empty(&[2, 2 * self.shares.expert_width.len, hidden], self.dtype)?.transpose(1, 2)?;
        ops::grouped_matmul(&empty(&[TOKENS, hidden], self.dtype)?, &weights, &empty(&[2], DType::I64)?, version)?;

        let (expert_of_rows, outputs, inputs) = ([0, 0, 2, 2, 2], 32, 128);
        let (x, weights) = (self.input(&[TOKENS, inputs], 0)?, self.input(&[3, outputs, inputs], 1)?);
        let counts = Tensor::from_slice(&self.stream, &[2i64, 0, 3], &[3])?;
        let got = ops::grouped_matmul(&x.tensor, &weights.tensor.transpose(1, 2)?, &counts, version)?;
        let output = |at: usize| {
            dot(x.row(at / outputs, inputs), weights.row(expert_of_rows[at / outputs] * outputs + at % outputs, inputs))
        };
        self.error(|| Ok([(got.to_f32()?, (0..TOKENS * outputs).map(output).collect())]))
    }
}

/// Spreads the scores of [`Trials::input`]s enough that a wrong key shows, and too little for their rounding to.
fn telling_scale(dim: usize) -> f32 {
    3.0 / (dim as f32).sqrt()
}
