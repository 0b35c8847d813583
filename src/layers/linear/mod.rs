//! Linear layers: single, fused, and one per expert. Only this module knows how weights are stored.
//!
//! A layer asks for a share of a module's output rows and a share of its input columns. With only some of the inputs,
//! its result is one term of a sum over the ranks.

mod experts;
mod raw;
mod split;
#[cfg(test)]
mod tests;

pub use experts::ExpertLinear;
pub use raw::PackedRows;
pub(super) use split::SplitLinear;

use crate::Result;
use crate::acl::{Tensor, ops};
use crate::checkpoint::spec::Module;
use crate::weights::plan::{MAX_AXIS, Role, Widening};
use crate::weights::stack::{Form, Piece, Stack, Weight};
use crate::weights::{Loader, Part, Share};

/// `x @ weightᵀ + bias`, with a float or a quantised weight.
#[derive(Clone, Debug)]
pub struct Linear {
    /// Their outputs lie side by side. There is one, unless fused modules differ in form or are too wide for it.
    weights: Vec<Weight>,
    bias: Option<Tensor>,
}

impl Linear {
    /// Loads the module at `path`, such as `lm_head`, with its bias if the checkpoint has one.
    pub fn load(loader: &Loader, path: &str, inputs: usize, outputs: usize) -> Result<Self> {
        Self::load_whole(loader, &loader.spec().module(path, [outputs, inputs]))
    }

    /// All of `module`, on every rank.
    pub(super) fn load_whole(loader: &Loader, module: &Module) -> Result<Self> {
        let [outputs, inputs] = module.shape.map(Share::all);
        Self::load_parts(loader, &[Part::new(module, outputs)], inputs)
    }

    /// Loads parts that read the same input as one layer, whose output is theirs side by side.
    pub(super) fn load_parts(loader: &Loader, parts: &[Part], inputs: Share) -> Result<Self> {
        Self::load_stacks(loader, &Self::plan(loader, parts, inputs)?, parts, inputs)
    }

    /// The weight alone, `[outputs, inputs]`, in the model's dtype however it is stored.
    pub(super) fn load_as_floats(loader: &Loader, part: &Part, inputs: usize) -> Result<Tensor> {
        let (inputs, form) = (Share::all(inputs), Form::Float(Some(Widening::PerHead)));
        Stack { pieces: vec![Piece::open(loader, part)?], form, inputs, experts: None }.load_floats(loader)
    }

    fn load_stacks(loader: &Loader, stacks: &[Stack], parts: &[Part], inputs: Share) -> Result<Self> {
        let weights = stacks.iter().map(|stack| stack.load(loader)).collect::<Result<_>>()?;
        let bias = bias_width(loader, parts, inputs).map(|width| {
            loader.filled(&[width], loader.dtype(), |fill| {
                parts.iter().try_for_each(|Part { module, outputs, order }| {
                    if !loader.has_bias(module) {
                        return fill.zeros(outputs.len);
                    }
                    fill.tensor(&module.bias_name(), &[*outputs], order.as_deref())?;
                    fill.zeros(outputs.len - outputs.range().len())
                })
            })
        });
        Ok(Self { weights, bias: bias.transpose()? })
    }

    fn plan<'a>(loader: &Loader<'a>, parts: &[Part], inputs: Share) -> Result<Vec<Stack<'a>>> {
        let pieces = parts.iter().map(|part| Piece::open(loader, part));
        Ok(stacks(pieces.collect::<Result<_>>()?, inputs))
    }

    /// A layer over `weight` (`[outputs, inputs]`), which is shared and not copied.
    pub fn from_weight(weight: &Tensor) -> Result<Self> {
        weight.dims::<2>()?;
        Ok(Self { weights: vec![Weight::Float(weight.transpose(0, 1)?)], bias: None })
    }

    /// The layer that computes `len` of the outputs from `start` on over the same memory, if the weight is float.
    fn outputs(&self, start: usize, len: usize) -> Result<Option<Self>> {
        let [Weight::Float(transposed)] = &self.weights[..] else { return Ok(None) };
        let bias = self.bias.as_ref().map(|bias| bias.narrow(0, start, len)).transpose()?;
        Ok(Some(Self { weights: vec![Weight::Float(transposed.narrow(1, start, len)?)], bias }))
    }

    /// `[tokens, inputs]` to `[tokens, outputs]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let times = |weight: &Weight| match weight {
            Weight::Float(transposed) => Ok(ops::matmul(x, transposed)?),
            Weight::Packed(packed) => packed.forward(x),
        };
        let product = match &self.weights[..] {
            [weight] => times(weight)?,
            several => ops::concat(&x.shape()[..1], &several.iter().map(times).collect::<Result<Vec<_>>>()?)?,
        };
        Ok(match &self.bias {
            Some(bias) => ops::add(&product, bias)?,
            None => product,
        })
    }
}

/// Joins neighbours that one product can serve, and cuts a packed module that is too wide for one.
fn stacks(pieces: Vec<Piece>, inputs: Share) -> Vec<Stack> {
    let mut stacks = Vec::<Stack>::new();
    for piece in pieces {
        let (form, Share { whole, start, len }) = (piece.plan(inputs, Role::Single), piece.outputs);
        let limit = if matches!(form, Form::Packed(_)) { MAX_AXIS } else { usize::MAX };
        // Cuts fall on round numbers, which suit the card's tiles.
        let height =
            if len <= limit { len.max(1) } else { len.div_ceil(len.div_ceil(limit / 256 * 256)).next_multiple_of(256) };
        for first in (0..len.max(1)).step_by(height) {
            let outputs = Share { whole, start: start + first, len: height.min(len - first) };
            let cut = Piece { outputs, ..piece.clone() };
            let last = stacks.last_mut().filter(|last| last.rows() + outputs.len <= limit);
            match last.and_then(|last| last.form.absorb(&form).then_some(last)) {
                Some(last) => last.pieces.push(cut),
                None => stacks.push(Stack { pieces: vec![cut], form: form.clone(), inputs, experts: None }),
            }
        }
    }
    stacks
}

/// A sum over ranks must hold the bias once, so it goes with the first input column.
fn bias_width(loader: &Loader, parts: &[Part], inputs: Share) -> Option<usize> {
    let has_bias = inputs.start == 0 && parts.iter().any(|part| loader.has_bias(&part.module));
    has_bias.then(|| parts.iter().map(|part| part.outputs.len).sum())
}
