//! The trials of the kernels that choose and run experts.

use super::{TOKENS, Trials};
use crate::acl::ops::{self, GroupedMatmulVersion, RowForm};
use crate::acl::{DType, Result, Stream, Tensor};
use crate::checkpoint::{MoeConfig, Router};
use crate::layers::kernels::answers::{add_scaled, dot, normalised, softmax};
use crate::layers::kernels::{GatingKernel, Routing, RoutingKernel};

impl Trials<'_> {
    /// The inputs leave no near tie, which a sound kernel could break either way.
    pub(super) fn gating(&self, kernel: GatingKernel, moe: &MoeConfig) -> Result<f64> {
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

    pub(super) fn routing(&self, kernel: RoutingKernel, form: RowForm, moe: &MoeConfig) -> Result<f64> {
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
    pub(super) fn grouped_matmul(&self, version: GroupedMatmulVersion) -> Result<f64> {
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
