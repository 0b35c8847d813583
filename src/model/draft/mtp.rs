//! A multi-token prediction layer, which shares the model's embedding and output head.

use crate::Result;
use crate::acl::{Tensor, ops};
use crate::checkpoint::draft::MtpSpec;
use crate::layers::{Embedding, LayerCache, Linear, Loader, Residual, RmsNorm, Step};
use crate::model::DecoderLayer;

#[derive(Debug)]
pub(in crate::model) struct Mtp {
    embedding_norm: RmsNorm,
    hidden_norm: RmsNorm,
    projection: Linear,
    layer: DecoderLayer,
    norm: RmsNorm,
}

impl Mtp {
    pub(super) fn load(loader: &Loader, spec: &MtpSpec) -> Result<Self> {
        Ok(Self {
            embedding_norm: RmsNorm::from_spec(loader, &spec.input_norms[0])?,
            hidden_norm: RmsNorm::from_spec(loader, &spec.input_norms[1])?,
            projection: Linear::load_whole(loader, &spec.projection)?,
            layer: DecoderLayer::from_spec(loader, &spec.layer)?,
            norm: RmsNorm::from_spec(loader, &spec.norm)?,
        })
    }

    /// The normed hidden state of the wanted rows, if there are any.
    pub(super) fn forward(
        &self,
        step: &Step,
        embed_tokens: &Embedding,
        features: &Tensor,
        cache: &mut LayerCache,
    ) -> Result<Option<Tensor>> {
        let embedded = embed_tokens.forward(step)?;
        let inputs = [self.embedding_norm.forward(step, &embedded)?, self.hidden_norm.forward(step, features)?];
        let mut hidden = Residual::from_tensor(step, &self.projection.forward(&ops::concat(&inputs, 1)?)?)?;
        self.layer.attend(step, &mut hidden, cache)?;
        if !step.wants_results() {
            return Ok(None);
        }
        hidden.keep_wanted_rows(step)?;
        self.layer.feed_forward(step, &mut hidden)?;
        hidden.normed(step, &self.norm).map(Some)
    }
}
