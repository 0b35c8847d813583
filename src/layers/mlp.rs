//! The dense feed-forward layer.

use super::linear::Linear;
use super::lookup::no_such_block;
use super::step::{Shard, Step};
use crate::acl::{Tensor, ops};
use crate::checkpoint::spec::{DenseSpec, MlpSpec};
use crate::weights::{Input, Loader, Part, Quantiser, Share};
use crate::{Error, Result};

/// `down(silu(gate(x)) * up(x))`
#[derive(Debug)]
pub struct Mlp {
    path: String,
    gate_up_proj: Linear,
    down_proj: Linear,
    width: Share,
}

impl Mlp {
    /// Loads the module at `path`, such as `model.layers.0.mlp`.
    pub fn load(loader: &Loader, path: &str) -> Result<Self> {
        match loader.spec().mlp(path) {
            Some(MlpSpec::Dense(spec)) => Self::from_spec(loader, spec, loader.shares().mlp_width),
            Some(MlpSpec::Sparse(_)) => Err(Error::InvalidInput(format!("{path} has experts; load it as SparseMoe"))),
            None => Err(no_such_block(loader, path)),
        }
    }

    /// `width` is the rank's share of the inner width.
    pub(crate) fn from_spec(loader: &Loader, spec: &DenseSpec, width: Share) -> Result<Self> {
        let hidden = Share::all(loader.config().hidden_size);
        let gate_up = spec.gate_up.each_ref().map(|module| Part::new(module, width));
        Ok(Self {
            path: spec.path.clone(),
            gate_up_proj: Linear::load_parts(loader, &gate_up, hidden)?,
            down_proj: Linear::load_parts(loader, &[Part::new(&spec.down, hidden)], width)?,
            width,
        })
    }

    /// `x` and the result are `[tokens, hidden]`.
    pub fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        self.forward_input(step, &x.into())
    }

    /// How it quantises its input, if the norm before it may do that for it.
    pub(crate) fn quantiser(&self) -> Option<&Quantiser> {
        self.gate_up_proj.quantiser()
    }

    pub(crate) fn forward_input(&self, step: &Step, x: &Input) -> Result<Tensor> {
        step.tap(&self.path, "", step.sum_over_ranks(self.partial(step, x)?)?)
    }

    /// This rank's term of the result.
    pub(super) fn partial(&self, step: &Step, x: &Input) -> Result<Tensor> {
        let tap = |name, shard, tensor| step.tap_shard(&self.path, name, shard, tensor);
        let gate_up = tap("gate_up_proj", Shard::of_fused(self.width, 2), self.gate_up_proj.forward_input(x)?)?;
        let hidden = tap("swiglu", Shard::of(self.width), ops::swiglu(&gate_up)?)?;
        self.down_proj.forward(&hidden)
    }
}
