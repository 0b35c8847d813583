//! Runs a model on a device. It knows nothing of references or tolerances.

mod gather;
mod walker;

use std::ops::Range;

use gather::Gather;
use walker::Pass;
pub(super) use walker::{Route, Stage, Visitor, walk};

use super::tap::{Listener, Mode, Tap};
use crate::Result;
use crate::acl::{Communicator, Tensor};
use crate::layers::Shard;
use crate::weights::Loader;

/// Walks `route` and hands every tap to `listener`. Calls `progress` with the number of layers done and to do in all.
pub(super) fn listen(
    loader: &Loader,
    route: &Route,
    listener: &mut dyn Listener,
    progress: &mut dyn FnMut(usize, usize),
) -> Result<()> {
    let layers = route.stages.iter().filter(|stage| matches!(stage, Stage::Layer(_))).count();
    progress(0, layers);
    let mut done = 0;
    let layer_done = &mut || {
        done += 1;
        progress(done, layers);
    };
    walk(loader, route, &mut Downloads { listener, communicator: loader.communicator(), layer_done })
}

/// Brings each tap to the host, and uploads what the listener puts in its place.
struct Downloads<'a> {
    listener: &'a mut dyn Listener,
    communicator: Option<&'a Communicator>,
    layer_done: &'a mut dyn FnMut(),
}

impl Visitor for Downloads<'_> {
    fn input(&mut self, mode: Mode, name: &str, tokens: Range<usize>) -> Result<Vec<f32>> {
        self.listener.input(mode, name, tokens)
    }

    fn wants_taps(&self) -> bool {
        true
    }

    fn tap(&mut self, pass: Pass, name: &str, shard: Option<Shard>, tensor: Tensor) -> Result<Tensor> {
        let gather = self.communicator.zip(shard).map(|(communicator, shard)| Gather { communicator, shard });
        let (shape, values) = match &gather {
            Some(gather) => gather.whole(&tensor)?,
            None => (tensor.shape()[1..].to_vec(), tensor.to_f32()?),
        };
        let tap = Tap { mode: pass.mode, name, tokens: pass.tokens, shape: &shape, values, shard };
        let Some(mut values) = self.listener.tap(tap)? else { return Ok(tensor) };
        if let Some(gather) = gather {
            values = gather.select(&values, &tensor);
        }
        Ok(Tensor::from_f32(tensor.stream(), &values, tensor.shape(), tensor.dtype())?)
    }

    fn leave(&mut self, stage: Stage) {
        if let Stage::Layer(_) = stage {
            (self.layer_done)();
        }
    }
}
