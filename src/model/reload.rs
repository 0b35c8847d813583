//! Replacing a model's weights in place.

use std::rc::Rc;

use super::{DraftHead, Model, load_weights};
use crate::acl::{Device, Stream};
use crate::checkpoint::Checkpoint;
use crate::weights::{Loader, Slots};
use crate::{Error, Result};

impl Model {
    /// Fails unless [`reload`](Self::reload) would give the model that loading `checkpoint` afresh does. It changes nothing.
    pub(crate) fn check_reload(&self, checkpoint: &Checkpoint) -> Result<()> {
        let refusal = |difference: String| {
            Error::InvalidInput(format!(
                "{} cannot be reloaded over the running model: {difference}; build a new engine for it",
                checkpoint.dir().display()
            ))
        };
        if let Some([theirs, ours]) = checkpoint.config().first_difference(self.config()) {
            return Err(refusal(format!("it has {theirs} where that has {ours}")));
        }
        let (nowhere, slots) = (Stream::new(&Device::without_memory()?)?, Slots::over(&[]));
        let loader = self.loader(&nowhere, checkpoint, &slots)?;
        // Only quantised weights can be refused for their values, so only those are worth reading twice.
        let loader = if checkpoint.config().quantization.is_some() { loader } else { loader.without_values() };
        load_weights(&loader, 0..self.layers.len())?;
        let has_head = self.has_draft_head() && DraftHead::load(&loader)?.is_some();
        let replaced = if has_head { self.weights.len() } else { self.own_weights };
        slots.mismatch(&self.weights[..replaced]).map_or(Ok(()), |difference| Err(refusal(difference)))
    }

    /// Overwrites the weights with those of a `checkpoint` that has passed [`check_reload`](Self::check_reload). After
    /// an error they are a mixture. The draft head stays as it is, unless the checkpoint has one.
    pub(crate) fn reload(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let loader = self.loader(self.stream(), checkpoint, &Slots::over(&self.weights))?;
        load_weights(&loader, 0..self.layers.len())?;
        if self.has_draft_head() {
            DraftHead::load(&loader)?;
        }
        Ok(self.stream().synchronize()?)
    }

    fn loader<'a>(&self, stream: &'a Stream, checkpoint: &'a Checkpoint, slots: &Rc<Slots>) -> Result<Loader<'a>> {
        Ok(Loader::new(stream, checkpoint)?.with_shares(*self.backdrop.shares()).filling(slots))
    }
}
