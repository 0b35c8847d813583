//! The device memory that a rank's share of a model will take, known before anything is loaded.

use super::backdrop::Backdrop;
use super::embedding::Embedding;
use super::linear::{ExpertLinear, Footprint, Linear, QkvLinear};
use super::loader::Loader;
use super::sharding::{Layout, Share};
use crate::Result;

impl Footprint {
    /// Asks the device whether it takes each quantised form, and gives the largest workspace that it wants for one.
    pub(crate) fn probe(&self, backdrop: &Backdrop) -> Result<usize> {
        self.specimens.probe(backdrop.stream().device(), backdrop.dtype(), backdrop.recipe.grouped_matmul)
    }
}

impl Loader<'_> {
    /// The device memory that this rank's share of the whole model's weights takes. The first rank also warns of any
    /// that the card cannot hold as compactly as the checkpoint does.
    pub(crate) fn footprint(&self) -> Result<Footprint> {
        let total = self.count_model()?;
        // A rehearsal loads several cut-down models, whose figures would mislead.
        let speaks = !self.is_weightless() && self.communicator().is_none_or(|all| all.rank() == 0);
        if speaks && !total.widened.is_empty() {
            let costs = total.widened.iter().map(|(reason, bytes)| {
                let [stored, held] = bytes.map(|bytes| bytes as f64 / 1e9);
                format!("{} and take {held:.3} GB in place of {stored:.3} GB", reason.describe(self.dtype()))
            });
            let share = if self.communicator().is_some() { " on each rank" } else { "" };
            let costs = costs.collect::<Vec<_>>().join("; ");
            tracing::warn!("the card has no operator for some weights as they are stored, so{share} {costs}");
        }
        Ok(total)
    }

    fn count_model(&self) -> Result<Footprint> {
        let (config, vocab, mut total) = (self.config(), self.layout().vocab, Footprint::default());
        total.add(Embedding::rows(vocab) * config.hidden_size * self.dtype().size());
        (0..config.num_layers).try_for_each(|layer| self.count_layer(layer, &mut total))?;
        self.count_norm("model.norm", config.hidden_size, &mut total);
        if !config.tie_word_embeddings {
            Linear::count(self, &[("lm_head", vocab)], Share::all(config.hidden_size), &mut total)?;
        }
        Ok(total)
    }

    fn count_layer(&self, layer: usize, total: &mut Footprint) -> Result<()> {
        let Layout { heads, kv_heads, mlp_width, experts, expert_width, .. } = *self.layout();
        let (config, hidden) = (self.config(), Share::all(self.config().hidden_size));
        let path = |name: &str| format!("model.layers.{layer}.{name}");
        for name in ["input_layernorm", "post_attention_layernorm"] {
            self.count_norm(&path(name), hidden.whole, total);
        }
        for name in ["self_attn.q_norm", "self_attn.k_norm"].into_iter().filter(|_| config.qk_norm) {
            self.count_norm(&path(name), config.head_dim, total);
        }
        let (q_width, kv_width) = (heads.times(config.head_dim), kv_heads.times(config.head_dim));
        let [q, k, v, o] = ["q", "k", "v", "o"].map(|name| path(&format!("self_attn.{name}_proj")));
        QkvLinear::count(self, [(&q, q_width), (&k, kv_width), (&v, kv_width)], hidden, total)?;
        Linear::count(self, &[(&o, hidden)], q_width, total)?;
        if config.is_sparse(layer) {
            Linear::count(self, &[(&path("mlp.gate"), Share::all(experts.whole))], hidden, total)?;
            let path = path("mlp.experts");
            ExpertLinear::count(self, &path, &["gate_proj", "up_proj"], [experts, expert_width, hidden], total)?;
            return ExpertLinear::count(self, &path, &["down_proj"], [experts, hidden, expert_width], total);
        }
        let [gate, up, down] = ["gate", "up", "down"].map(|name| path(&format!("mlp.{name}_proj")));
        Linear::count(self, &[(&gate, mlp_width), (&up, mlp_width)], hidden, total)?;
        Linear::count(self, &[(&down, hidden)], mlp_width, total)
    }

    fn count_norm(&self, path: &str, width: usize, total: &mut Footprint) {
        total.add((1 + usize::from(self.has(&format!("{path}.bias")))) * width * self.dtype().size());
    }
}
