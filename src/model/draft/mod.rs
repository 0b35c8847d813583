//! A draft head: one more layer, which guesses the token after next from the model's hidden states.
//!
//! Row `j` of a head pairs the *features* of position `j` with the token at `j + 1`, and has position `j` in the head's
//! own layer of the cache. The model gives the features of the tokens that it has run. The head's own hidden state stands
//! in for those of a token that it has only guessed.

mod eagle3;
mod mtp;
#[cfg(test)]
mod tests;

use self::eagle3::Eagle3;
use self::mtp::Mtp;
use super::{KvCache, Model, check_fit, load_weights};
use crate::acl::{Device, Stream, Tensor, ops};
use crate::error::ensure;
use crate::layers::{Backdrop, LayerCache, Loader, Step};
use crate::{Error, Result};

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has one")]
pub(super) enum DraftHead {
    Eagle3(Eagle3),
    Mtp(Mtp),
}

impl DraftHead {
    /// The head that the loader's config has, if any.
    pub fn load(loader: &Loader) -> Result<Option<Self>> {
        Ok(match (loader.config().eagle3(), loader.config().mtp()) {
            (Some(config), _) => Some(Self::Eagle3(Eagle3::load(loader, config)?)),
            (_, Some(spec)) => Some(Self::Mtp(Mtp::load(loader, &spec)?)),
            (None, None) => None,
        })
    }

    /// The backdrop of a head whose attention is not shaped like the model's.
    pub fn own_backdrop(loader: &Loader) -> Result<Option<Backdrop>> {
        let backdrop = |head| loader.for_head(head, loader.config().vocab_size, Backdrop::new);
        loader.config().eagle3().map(backdrop).transpose()
    }
}

impl Model {
    pub(crate) fn has_draft_head(&self) -> bool {
        self.draft_head.is_some()
    }

    /// Whether the device has room for the weights of both the model and its head.
    pub(crate) fn fits_with_draft_head(loader: &Loader) -> Result<bool> {
        let nowhere = Stream::new(&Device::without_memory()?)?;
        let dry_run = loader.dry_run(&nowhere);
        let _weights = (load_weights(&dry_run, 0..loader.config().num_layers)?, DraftHead::load(&dry_run)?);
        let memory = nowhere.device().memory()?;
        Ok(check_fit(loader, memory.total - memory.free).is_ok())
    }

    /// Gives the head's memory back, before any cache is made.
    pub(crate) fn drop_draft_head(&mut self) -> Result<()> {
        (self.draft_head, self.draft_backdrop) = (None, None);
        self.weights.truncate(self.own_weights);
        Ok(self.stream().release_cached_memory()?)
    }

    /// What the steps of [`draft`](Self::draft) are made on. It packs a batch as the model's own does.
    pub(crate) fn draft_backdrop(&self) -> &Backdrop {
        self.draft_backdrop.as_ref().unwrap_or(&self.backdrop)
    }

    /// Like [`run`](Self::run), and also gives the head's features of all the step's tokens, `[tokens, hidden]`.
    pub(crate) fn run_tapped(&self, step: &Step, cache: &mut KvCache) -> Result<(Tensor, Tensor)> {
        let (layers, mut taps) = (self.config().eagle3().map_or(&[][..], |head| &head.taps), Vec::new());
        let mut hidden = self.run_to_last_mlp(step, cache, |index, hidden| {
            for _ in layers.iter().filter(|&&layer| layer == index) {
                taps.push(hidden.without_pending(step)?);
            }
            Ok(())
        })?;
        if !layers.is_empty() && taps.len() == layers.len() {
            return Ok((self.finish(step, hidden)?, self.draft_features(&taps)?));
        }
        // The head reads the last layer's output, so no row can be dropped before it.
        if let Some(last) = self.layers.last() {
            last.feed_forward(step, &mut hidden)?;
        }
        let normed = hidden.normed(step, &self.norm)?;
        if layers.is_empty() {
            taps.push(normed.clone());
        } else {
            taps.resize(layers.len(), hidden.without_pending(step)?);
        }
        let wanted = if step.wants_results() { step.wanted_rows_of(&normed)? } else { self.no_rows()? };
        Ok((wanted, self.draft_features(&taps)?))
    }

    /// From the residual stream at each of an EAGLE3 head's taps or, for MTP, from the last norm's output.
    pub(crate) fn draft_features(&self, taps: &[Tensor]) -> Result<Tensor> {
        match self.loaded_draft_head()? {
            DraftHead::Eagle3(head) => head.features(taps),
            DraftHead::Mtp(_) => Ok(taps[0].clone()),
        }
    }

    /// Queues one pass of the head, which fills its layer of `cache`. Each token of `step` is the one that follows its
    /// row of `features`. It gives the hidden state of the wanted rows, which is also the next draft's features.
    pub(crate) fn draft(&self, step: &Step, features: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        ensure!(step.is_on(self.draft_backdrop()), "a draft head's step must be made on its own backdrop");
        let cache = cache.draft.as_mut().ok_or_else(no_head)?;
        let hidden = match self.loaded_draft_head()? {
            DraftHead::Eagle3(head) => head.forward(step, &self.embed_tokens, features, cache)?,
            DraftHead::Mtp(head) => head.forward(step, &self.embed_tokens, features, cache)?,
        };
        hidden.map_or_else(|| self.no_rows(), Ok)
    }

    /// From some rows of what [`draft`](Self::draft) gave to `[rows, the head's vocabulary]`.
    pub(crate) fn draft_logits(&self, hidden: &Tensor) -> Result<Tensor> {
        match self.loaded_draft_head()? {
            DraftHead::Eagle3(head) => head.logits(hidden, &self.lm_head),
            DraftHead::Mtp(_) => self.lm_head.forward(hidden),
        }
    }

    /// The likeliest token of each of those rows, as the model numbers them: `[rows]` of i32, the same on every rank.
    pub(crate) fn draft_tokens(&self, hidden: &Tensor) -> Result<Tensor> {
        let best = ops::arg_max(&self.draft_logits(hidden)?)?;
        match self.loaded_draft_head()? {
            DraftHead::Eagle3(Eagle3 { token_ids: Some(ids), .. }) => Ok(ops::index_select(ids, 0, &best)?),
            _ => Ok(best),
        }
    }

    fn loaded_draft_head(&self) -> Result<&DraftHead> {
        self.draft_head.as_ref().ok_or_else(no_head)
    }

    /// The device memory that one cache block takes in each of the head's buffers.
    pub(super) fn draft_block_parts(&self) -> impl Iterator<Item = usize> {
        self.has_draft_head().then(|| LayerCache::part_bytes(self.draft_backdrop())).into_iter().flatten()
    }

    /// The widths of the head's tensors that have a row for each token, beyond those of one of the model's layers.
    pub(super) fn draft_widths(&self) -> Vec<usize> {
        let hidden = self.config().hidden_size;
        let Some(head) = self.config().eagle3().filter(|_| self.has_draft_head()) else {
            return if self.has_draft_head() { vec![hidden, hidden, 2 * hidden] } else { Vec::new() };
        };
        let shares = self.draft_backdrop().shares();
        let qkv = (shares.heads.len + 2 * shares.kv_heads.len) * head.layer.head_dim;
        let (taps, mlp) = (head.taps.len() * hidden, shares.mlp_width.len);
        vec![taps, taps, hidden, 2 * hidden, qkv, qkv, 2 * mlp, mlp]
    }
}

fn no_head() -> Error {
    Error::InvalidInput("the model was loaded without a draft head".into())
}
