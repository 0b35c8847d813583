//! Replacing a model's weights in place.

use std::rc::Rc;

use super::{Model, load_weights};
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
        let layers = load_weights(&loader, 0..self.layers.len())?;

        let (theirs, ours) = (slots.tensors(), &self.weights);
        let differing = theirs.iter().zip(ours).find(|(a, b)| (a.shape(), a.dtype()) != (b.shape(), b.dtype()));
        if let Some((theirs, ours)) = differing {
            return Err(refusal(format!("it has a weight of {theirs} where that has {ours}")));
        }
        // Equal tensors can still serve other purposes, as a bias on another module does.
        let running = (&self.embed_tokens, &self.layers);
        if theirs.len() != ours.len() || format!("{:?}", (&layers.0, &layers.1)) != format!("{running:?}") {
            return Err(refusal("its modules differ in their biases or their quantisation".into()));
        }
        Ok(())
    }

    /// Overwrites the weights with those of a `checkpoint` that has passed [`check_reload`](Self::check_reload). After
    /// an error they are a mixture.
    pub(crate) fn reload(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        load_weights(&self.loader(self.stream(), checkpoint, &Slots::over(&self.weights))?, 0..self.layers.len())?;
        Ok(self.stream().synchronize()?)
    }

    fn loader<'a>(&self, stream: &'a Stream, checkpoint: &'a Checkpoint, slots: &Rc<Slots>) -> Result<Loader<'a>> {
        Ok(Loader::new(stream, checkpoint)?
            .tuned_by(self.backdrop.tuner().clone())
            .with_shares(*self.backdrop.shares())
            .filling(slots))
    }
}
