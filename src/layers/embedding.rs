//! The token embedding and the output head, of which a rank holds the rows for its share of the vocabulary.

use super::linear::Linear;
use super::multiplier::Multiplier;
use super::residual::Residual;
use super::step::Step;
use crate::Result;
use crate::acl::{self, Communicator, Tensor, ops};
use crate::checkpoint::spec::ModelSpec;
use crate::weights::{Loader, Part, Share};

/// One row per token id.
#[derive(Debug)]
pub struct Embedding {
    path: String,
    table: Tensor,
    multiplier: Multiplier,
    /// The same, in the units of a [`Residual`].
    residual_multiplier: Multiplier,
}

impl Embedding {
    /// Loads `model.embed_tokens`.
    pub fn load(loader: &Loader) -> Result<Self> {
        let (module, vocab, multipliers) =
            (&loader.spec().embedding, loader.shares().vocab, loader.config().multipliers);
        let (rows, hidden) = (Self::rows(vocab), module.shape[1]);
        let table = loader.filled(&[rows, hidden], loader.dtype(), |fill| {
            fill.matrix(module, [vocab, Share::all(hidden)], None)?;
            fill.zeros((rows - vocab.range().len()) * hidden)
        })?;
        Ok(Self {
            path: loader.spec().embedding_path.clone(),
            table,
            multiplier: Multiplier::load(loader, multipliers.embedding)?,
            residual_multiplier: Multiplier::load(loader, multipliers.embedding / multipliers.residual)?,
        })
    }

    /// A share of the table ends in a row of zeros, which stands for every other rank's tokens.
    fn rows(vocab: Share) -> usize {
        vocab.len + usize::from(!vocab.is_all())
    }

    /// The step's tokens as `[tokens, hidden]`, times the model's multiplier if it has one.
    pub fn forward(&self, step: &Step) -> Result<Tensor> {
        step.tap(&self.path, "", self.multiplier.apply(self.look_up(step)?)?)
    }

    /// Like [`forward`](Self::forward), as the start of the residual stream.
    pub(crate) fn start(&self, step: &Step) -> Result<Residual<'static>> {
        Residual::start(step, self.residual_multiplier.apply(self.look_up(step)?)?, &self.path)
    }

    fn look_up(&self, step: &Step) -> Result<Tensor> {
        step.sum_over_ranks(ops::index_select(&self.table, 0, &step.embedding_rows)?)
    }
}

/// Turns hidden states into logits.
#[derive(Debug)]
pub(crate) struct Head {
    linear: Linear,
    /// Applied to the input, which is far narrower than the logits and spares them a second rounding.
    multiplier: Multiplier,
    vocab_size: usize,
    communicator: Option<Communicator>,
}

impl Head {
    /// A model that ties its head to the embedding shares the memory of `embedding`, if one is loaded.
    pub(crate) fn load(loader: &Loader, embedding: Option<&Embedding>) -> Result<Self> {
        let (ModelSpec { head, is_tied, .. }, vocab) = (loader.spec(), loader.shares().vocab);
        let linear = match embedding.filter(|_| *is_tied) {
            Some(embedding) => Linear::from_weight(&embedding.table.narrow(0, 0, vocab.len)?)?,
            None => Linear::load_parts(loader, &[Part::new(head, vocab)], Share::all(head.shape[1]))?,
        };
        let multiplier = Multiplier::load(loader, loader.config().multipliers.logits)?;
        Ok(Self { linear, multiplier, vocab_size: vocab.whole, communicator: loader.communicator().cloned() })
    }

    /// `[rows, hidden]` to a contiguous `[rows, vocabulary]`, the same on every rank.
    pub(crate) fn forward(&self, hidden: &Tensor) -> Result<Tensor> {
        Ok(whole_rows(self.own_logits(hidden)?, self.vocab_size, self.communicator.as_ref())?)
    }

    /// Like [`forward`](Self::forward) for this rank's share of the vocabulary alone, with its padding.
    pub(crate) fn own_logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.linear.forward(&self.multiplier.apply(hidden.clone())?)
    }
}

/// Every rank's `own` matrix side by side, cut to at most `width` columns.
pub(crate) fn whole_rows(own: Tensor, width: usize, communicator: Option<&Communicator>) -> acl::Result<Tensor> {
    let Some(communicator) = communicator else { return Ok(own) };
    joined_rows(&communicator.all_gather(&own)?, width)
}

/// `[ranks, rows, columns]` as `[rows, ranks * columns]`, cut to at most `width` columns.
pub(crate) fn joined_rows(gathered: &Tensor, width: usize) -> acl::Result<Tensor> {
    let [ranks, rows, columns] = gathered.dims()?;
    // One row needs neither copy, and a width that divides not the second.
    let padded = ops::contiguous(&gathered.transpose(0, 1)?)?.reshape(&[rows, ranks * columns])?;
    ops::contiguous(&padded.narrow(1, 0, width.min(padded.shape()[1]))?)
}
