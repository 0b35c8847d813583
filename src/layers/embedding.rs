//! The token embedding.

use super::linear::Linear;
use super::loader::Loader;
use super::step::Step;
use crate::Result;
use crate::acl::{Tensor, ops};

const PATH: &str = "model.embed_tokens";

/// One row per token id.
#[derive(Debug)]
pub struct Embedding {
    table: Tensor,
}

impl Embedding {
    /// Loads `model.embed_tokens`.
    pub fn load(loader: &Loader) -> Result<Self> {
        let config = loader.config();
        Ok(Self { table: loader.tensor(&format!("{PATH}.weight"), &[config.vocab_size, config.hidden_size])? })
    }

    /// The step's tokens as `[tokens, hidden]`.
    pub fn forward(&self, step: &Step) -> Result<Tensor> {
        step.tap(PATH, "", ops::index_select(&self.table, 0, &step.tokens)?)
    }

    /// The output head of a model that ties it to the embedding.
    pub(crate) fn as_head(&self) -> Result<Linear> {
        Linear::from_weight(&self.table)
    }
}
