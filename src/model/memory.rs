//! The device memory that a model's cache and steps take.

use super::Model;
use crate::acl::{allocated_bytes, pooled_bytes};
use crate::layers::{LayerCache, StateShape};
use crate::weights::Shares;

/// A matmul that splits its inner axis sums the parts in its workspace, in f32, up to this size.
const MAX_PARTIAL_SUMS: usize = 128 << 20;

/// The largest steps that a model is to run.
#[derive(Clone, Copy)]
pub(crate) struct StepSizes {
    pub tokens: usize,
    /// Of those, how many get logits at once.
    pub logit_rows: usize,
    /// The most that is made of those logits at once.
    pub readback_bytes: usize,
    pub sequences: usize,
    /// The tokens of the largest graph.
    pub graph_rows: usize,
}

impl Model {
    /// The device memory that a cache of `blocks` blocks takes, in whole pages.
    pub(crate) fn cache_bytes(&self, blocks: usize) -> usize {
        let parts = LayerCache::part_bytes(&self.backdrop).map(|block| allocated_bytes(block.saturating_mul(blocks)));
        let draft = self.draft_block_parts().map(|block| allocated_bytes(block.saturating_mul(blocks)));
        total(draft.chain([total(parts).saturating_mul(self.paged_layers())]))
    }

    /// The same for so many `slots` of recurrent state.
    pub(crate) fn state_bytes(&self, slots: usize) -> usize {
        let layers = self.layers.len() - self.paged_layers();
        StateShape::of(&self.backdrop).map_or(0, |shape| shape.bytes(slots).saturating_mul(layers))
    }

    pub(super) fn paged_layers(&self) -> usize {
        self.layers.iter().filter(|layer| !layer.is_recurrent()).count()
    }

    /// The device memory to leave free for the stream's pool.
    pub(crate) fn activation_bytes(&self, sizes: StepSizes) -> usize {
        let StepSizes { tokens, logit_rows, readback_bytes, sequences, graph_rows } = sizes;
        let (widths, Shares { vocab, .. }) = (self.row_widths(), *self.backdrop.shares());
        let widest = widths.iter().copied().max().unwrap_or(0);
        let cached = self.pooled(self.config().max_context, &self.cached_widths());
        let states = StateShape::of(&self.backdrop).map_or(0, |shape| shape.moved_bytes(sequences));
        let layers = total([self.pooled(tokens, &widths), cached, states]);
        // As computed, and a copy of the rows that are read alike.
        let logits = total([self.pooled(logit_rows, &[vocab.len; 2]), readback_bytes]);
        // The block that a workspace outgrew in a step's first calls stays in the pool.
        let outgrown = pooled_bytes(self.workspaces.eager / 4);
        let workspace = |planned: usize, outputs: usize| {
            let partial_sums = outputs.saturating_mul(size_of::<f32>()).min(MAX_PARTIAL_SUMS);
            pooled_bytes(planned.saturating_add(partial_sums)).saturating_add(outgrown)
        };
        total([
            // The layers are done with theirs before the logits are made, and a full pool frees what is idle. But a
            // tensor may sit in a larger block than its own.
            layers.max(logits),
            layers.min(logits) / 2,
            workspace(self.workspaces.eager, (tokens * widest).max(logit_rows * vocab.len)),
            // Graphs never give memory back, and the smaller ones' tensors add up to the largest's.
            self.pooled(graph_rows, &widths).saturating_mul(2),
            workspace(self.workspaces.captured, graph_rows * widest),
        ])
    }

    /// The widths of a layer's tensors that have a row for each token.
    fn row_widths(&self) -> Vec<usize> {
        let config = self.config();
        let Shares { heads, kv_heads, mlp_width, expert_width, shared_width, .. } = *self.backdrop.shares();
        let mut widths = vec![config.hidden_size; 6];
        widths.extend(self.draft_widths());
        match config.latent {
            Some(latent) => {
                widths.extend([heads.len * (latent.plain_dim + latent.rotary_dim); 2]);
                widths.extend([heads.len * latent.value_dim; 2]);
                widths.extend([heads.len * latent.kv_rank; 3]);
            }
            None => widths.extend([(heads.len + 2 * kv_heads.len) * config.head_dim; 3]),
        }
        if let Some(shape) = StateShape::of(&self.backdrop) {
            widths.extend(shape.row_widths());
        }
        let mlp = |width: usize| [2 * width, width];
        if (0..config.num_layers).any(|layer| !config.is_sparse(layer)) {
            widths.extend(mlp(mlp_width.len));
        }
        if let Some(moe) = &config.moe {
            widths.extend([moe.top_k * config.hidden_size; 2]);
            widths.extend(mlp(moe.top_k * expert_width.len));
            widths.extend(mlp(shared_width.len));
        }
        widths
    }

    /// Those with a row for each token in a sequence's cache, all of which a long step of latent attention projects up.
    fn cached_widths(&self) -> Vec<usize> {
        let Some(latent) = self.config().latent else { return Vec::new() };
        let heads = self.backdrop.shares().heads.len;
        let per_head =
            [latent.plain_dim, latent.value_dim, latent.plain_dim + latent.rotary_dim].map(|dim| heads * dim);
        [&per_head[..], &[latent.kv_rank, latent.rotary_dim]].concat()
    }

    fn pooled(&self, rows: usize, widths: &[usize]) -> usize {
        total(widths.iter().map(|width| pooled_bytes(rows.saturating_mul(width * self.backdrop.dtype().size()))))
    }
}

fn total(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(0, usize::saturating_add)
}
