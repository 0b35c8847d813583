//! Runs a model on a device. It knows nothing of references or tolerances.

mod draft;
mod gather;
mod plain;
mod probe;
mod steps;
mod walker;

use std::ops::Range;

pub(super) use draft::run_draft_head;
use gather::Gather;
pub(super) use plain::PlainRun;
pub(super) use steps::{StepNotes, StepRow, Steps};
use walker::Pass;
pub(super) use walker::{Route, Stage, Visitor, walk};

use super::tap::{Listener, Mode, PROBE_INPUT, PROBE_OUTPUT, PROBE_WEIGHTS, Tap};
use crate::Result;
use crate::acl::{Communicator, Tensor};
use crate::checkpoint::spec::{LayerSpec, MlpSpec};
use crate::layers::{Backdrop, Shard};
use crate::model::DecoderLayer;
use crate::weights::Loader;

/// Walks `route` and hands every tap to `listener`. Calls `progress` with the number of layers done and to do in all.
pub(super) fn listen(
    loader: &Loader,
    route: &Route,
    listener: &mut dyn Listener,
    progress: &mut dyn FnMut(usize, usize),
) -> Result<PlainRun> {
    let layers = route.stages.iter().filter(|stage| matches!(stage, Stage::Layer(_))).count();
    progress(0, layers);
    let mut done = 0;
    let layer_done = &mut || {
        done += 1;
        progress(done, layers);
    };
    let plain = PlainRun::new(route.token_ids.len());
    let mut downloads = Downloads { listener, communicator: loader.communicator(), layer_done, plain, term: None };
    walk(loader, route, &mut downloads)?;
    Ok(downloads.plain)
}

/// Brings each tap to the host, and uploads what the listener puts in its place.
struct Downloads<'a> {
    listener: &'a mut dyn Listener,
    communicator: Option<&'a Communicator>,
    layer_done: &'a mut dyn FnMut(),
    plain: PlainRun,
    /// This rank's term of the next tap.
    term: Option<Vec<f32>>,
}

impl<'a> Downloads<'a> {
    fn gather(&self, shard: Option<Shard>) -> Option<Gather<'a>> {
        self.communicator.zip(shard).map(|(communicator, shard)| Gather { communicator, shard })
    }

    /// The shape of a row of the tap that `tensor` is a `shard` of, and all its values.
    fn whole(&self, shard: Option<Shard>, tensor: &Tensor) -> Result<(Vec<usize>, Vec<f32>)> {
        match self.gather(shard) {
            Some(gather) => gather.whole(tensor),
            None => Ok((tensor.shape()[1..].to_vec(), tensor.to_f32()?)),
        }
    }
}

impl Visitor for Downloads<'_> {
    fn input(&mut self, mode: Mode, name: &str, tokens: Range<usize>) -> Result<Vec<f32>> {
        let values = self.listener.input(mode, name, tokens.clone())?;
        if mode == Mode::Accumulated {
            let kept = self.plain.kept(&tokens, &values);
            self.plain.push(name, kept, kept);
        }
        Ok(values)
    }

    fn wants_taps(&self) -> bool {
        true
    }

    fn tap(&mut self, pass: Pass, name: &str, shard: Option<Shard>, tensor: Tensor) -> Result<Tensor> {
        let (gather, (shape, values)) = (self.gather(shard), self.whole(shard, &tensor)?);
        let own =
            |whole: &[f32]| gather.as_ref().map_or_else(|| whole.to_vec(), |gather| gather.select(whole, &tensor));
        let Pass { mode, tokens } = pass;
        let computed = (mode == Mode::Accumulated).then(|| own(self.plain.kept(&tokens, &values)));
        let tap = Tap { mode, name, tokens: tokens.clone(), shape: &shape, values, shard, term: self.term.take() };
        let replacement = self.listener.tap(tap)?.map(|whole| own(&whole));
        if let Some(computed) = &computed {
            let carried = replacement.as_ref().map_or(&computed[..], |values| self.plain.kept(&tokens, values));
            self.plain.push(name, computed, carried);
        }
        let Some(values) = replacement else { return Ok(tensor) };
        Ok(Tensor::from_f32(tensor.stream(), &values, tensor.shape(), tensor.dtype())?)
    }

    fn wants_state(&self, name: &str) -> bool {
        self.listener.has_state(name)
    }

    fn state(&mut self, Pass { mode, tokens }: Pass, name: &str, shard: Option<Shard>, state: &Tensor) -> Result<()> {
        let (shape, values) = self.whole(shard, state)?;
        self.listener.tap(Tap { mode, name, tokens, shape: &shape, values, shard, term: None }).map(drop)
    }

    fn term(&mut self, term: &Tensor) -> Result<()> {
        self.term = Some(term.to_f32()?);
        Ok(())
    }

    fn isolate(&mut self, backdrop: &Backdrop, layer: &DecoderLayer, spec: &LayerSpec) -> Result<()> {
        let MlpSpec::Sparse(block) = &spec.mlp else { return Ok(()) };
        if !self.listener.has_probe(&block.path) {
            return Ok(());
        }
        let (mode, tokens) = (Mode::Isolated, 0..block.config.num_experts);
        let [input, weights, name] =
            [PROBE_INPUT, PROBE_WEIGHTS, PROBE_OUTPUT].map(|part| format!("{}{part}", block.path));
        let [input, weights] = [input, weights].map(|name| self.listener.input(mode, &name, tokens.clone()));
        let (values, term) = probe::probe_experts(backdrop, layer, &spec.norms[1].path, block, [&input?, &weights?])?;
        let shape = &[backdrop.config().hidden_size];
        self.listener.tap(Tap { mode, name: &name, tokens, shape, values, shard: None, term }).map(drop)
    }

    fn leave(&mut self, stage: Stage) {
        if let Stage::Layer(_) = stage {
            (self.layer_done)();
        }
    }
}
