//! The multi-token prediction layer that DeepSeek-V3 and Qwen's hybrids store beside their own layers.

use super::DraftConfig;
use crate::checkpoint::Config;
use crate::checkpoint::family::layer_path;
use crate::checkpoint::spec::{LayerSpec, Module, NormSpec, Role};

/// `norm(layer(projection(input_norms[0](embedding) | input_norms[1](hidden))))`
#[derive(Clone, Debug)]
pub(crate) struct MtpSpec {
    pub input_norms: [NormSpec; 2],
    pub projection: Module,
    pub layer: LayerSpec,
    pub norm: NormSpec,
}

impl Config {
    /// The MTP layer, if it is loaded. Of several, the first makes every draft.
    pub(crate) fn mtp(&self) -> Option<MtpSpec> {
        if self.draft != Some(DraftConfig::Mtp) {
            return None;
        }
        let layer = self.mtp_layer(0);
        let (owner, [embedding_norm, hidden_norm, projection, norm]) = if self.architecture.is_hybrid() {
            ("mtp", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"])
        } else {
            (layer.as_str(), ["enorm", "hnorm", "eh_proj", "shared_head.norm"])
        };
        let hidden = self.hidden_size;
        let norm_spec = |name| self.norm(format!("{owner}.{name}"), hidden);
        Some(MtpSpec {
            input_norms: [embedding_norm, hidden_norm].map(norm_spec),
            projection: Module::new(format!("{owner}.{projection}"), [hidden, 2 * hidden], Role::Projection),
            norm: norm_spec(norm),
            layer: self.layer_at(layer, false, true),
        })
    }

    /// How the names of those tensors of the MTP layers start that are not loaded.
    pub(in crate::checkpoint) fn unused_mtp_tensors(&self) -> Vec<String> {
        let is_loaded = self.draft == Some(DraftConfig::Mtp);
        if self.architecture.is_hybrid() && !is_loaded {
            return vec!["mtp.".into()];
        }
        let others = (usize::from(is_loaded)..self.prediction_layers).map(|index| self.mtp_layer(index) + ".");
        // DeepSeek repeats the model's own embedding and head.
        let copies = ["embed_tokens", "shared_head.head"].map(|copy| format!("{}.{copy}.", self.mtp_layer(0)));
        others.chain(copies.into_iter().filter(|_| is_loaded && !self.architecture.is_hybrid())).collect()
    }

    fn mtp_layer(&self, index: usize) -> String {
        if self.architecture.is_hybrid() { format!("mtp.layers.{index}") } else { layer_path(self.num_layers + index) }
    }
}
