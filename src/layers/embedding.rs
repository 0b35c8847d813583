//! The token embedding and the output head, of which a rank holds the rows for its share of the vocabulary.

use super::linear::Linear;
use super::step::Step;
use crate::Result;
use crate::acl::{Communicator, Tensor, ops};
use crate::weights::{EMBEDDING as PATH, Loader, Part, Share};

/// One row per token id.
#[derive(Debug)]
pub struct Embedding {
    table: Tensor,
}

impl Embedding {
    /// Loads `model.embed_tokens`.
    pub fn load(loader: &Loader) -> Result<Self> {
        let (vocab, hidden) = (loader.shares().vocab, loader.config().hidden_size);
        let (rows, slice) = (Self::rows(vocab), (format!("{PATH}.weight"), vec![vocab, Share::all(hidden)]));
        Ok(Self { table: loader.padded(&[rows, hidden], [slice], rows - vocab.range().len())? })
    }

    /// A share of the table ends in a row of zeros, which stands for every other rank's tokens.
    fn rows(vocab: Share) -> usize {
        vocab.len + usize::from(!vocab.is_all())
    }

    /// The step's tokens as `[tokens, hidden]`.
    pub fn forward(&self, step: &Step) -> Result<Tensor> {
        let partial = ops::index_select(&self.table, 0, &step.embedding_rows)?;
        step.tap(PATH, "", step.sum_over_ranks(partial)?)
    }
}

/// Turns hidden states into logits.
#[derive(Debug)]
pub(crate) struct Head {
    linear: Linear,
    vocab_size: usize,
    communicator: Option<Communicator>,
}

impl Head {
    /// Loads `lm_head`. A model that ties it to the embedding shares the memory of `embedding`, if one is loaded.
    pub(crate) fn load(loader: &Loader, embedding: Option<&Embedding>) -> Result<Self> {
        let (config, vocab) = (loader.config(), loader.shares().vocab);
        let path = if config.tie_word_embeddings { PATH } else { "lm_head" };
        let linear = match embedding.filter(|_| config.tie_word_embeddings) {
            Some(embedding) => Linear::from_weight(&embedding.table.narrow(0, 0, vocab.len)?)?,
            None => Linear::load_parts(loader, &[Part::new(path, vocab)], Share::all(config.hidden_size))?,
        };
        Ok(Self { linear, vocab_size: vocab.whole, communicator: loader.communicator().cloned() })
    }

    /// `[rows, hidden]` to a contiguous `[rows, vocabulary]`, the same on every rank.
    pub(crate) fn forward(&self, hidden: &Tensor) -> Result<Tensor> {
        let own = self.linear.forward(hidden)?;
        let Some(communicator) = &self.communicator else { return Ok(own) };
        let [rows, width] = own.dims()?;
        // One row needs neither copy, and a vocabulary that divides not the second.
        let by_row = ops::contiguous(&communicator.all_gather(&own)?.transpose(0, 1)?)?;
        let padded = by_row.reshape(&[rows, communicator.ranks() * width])?;
        Ok(ops::contiguous(&padded.narrow(1, 0, self.vocab_size)?)?)
    }
}
