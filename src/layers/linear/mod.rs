//! Linear layers: single, fused, and one per expert. Only this module knows how weights are stored.
//!
//! A layer asks for a share of a module's output rows and a share of its input columns. With only some of the inputs,
//! its result is one term of a sum over the ranks.

mod experts;
mod packed;
mod piece;
mod plan;
mod probe;
mod raw;
#[cfg(test)]
mod tests;

pub use experts::ExpertLinear;
pub(super) use piece::Footprint;
use piece::{Form, Piece, Stack, Weight, chunks};
use plan::{MAX_AXIS, Role};
pub use raw::PackedRows;

use super::loader::Loader;
use super::sharding::Share;
use crate::Result;
use crate::acl::{Tensor, ops};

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
        Self::load_shares(loader, &[(path, Share::all(outputs))], Share::all(inputs))
    }

    /// Loads modules that read the same input, each a path and a share of its outputs, as one whose output is theirs
    /// side by side.
    pub(super) fn load_shares(loader: &Loader, modules: &[(&str, Share)], inputs: Share) -> Result<Self> {
        Self::load_stacks(loader, &Self::plan(loader, modules, inputs)?, modules, inputs)
    }

    fn load_stacks(loader: &Loader, stacks: &[Stack], modules: &[(&str, Share)], inputs: Share) -> Result<Self> {
        let weights = stacks.iter().map(|stack| stack.load(loader)).collect::<Result<_>>()?;
        let bias = bias_width(loader, modules, inputs).map(|width| {
            loader.filled(&[width], |fill| {
                modules.iter().try_for_each(|&(path, outputs)| {
                    if !loader.has_bias(path) {
                        return fill.zeros(outputs.len);
                    }
                    fill.slice(&format!("{path}.bias"), &[outputs])?;
                    fill.zeros(outputs.len - outputs.range().len())
                })
            })
        });
        Ok(Self { weights, bias: bias.transpose()? })
    }

    /// Adds what [`load_shares`](Self::load_shares) would allocate.
    pub(super) fn count(
        loader: &Loader,
        modules: &[(&str, Share)],
        inputs: Share,
        total: &mut Footprint,
    ) -> Result<()> {
        Self::plan(loader, modules, inputs)?.iter().for_each(|stack| stack.count(loader, total));
        total.add(bias_width(loader, modules, inputs).unwrap_or(0) * loader.dtype().size());
        Ok(())
    }

    fn plan<'a>(loader: &Loader<'a>, modules: &[(&str, Share)], inputs: Share) -> Result<Vec<Stack<'a>>> {
        let pieces = modules.iter().map(|&(path, outputs)| Piece::open(loader, path.into(), outputs, inputs));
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
            several => side_by_side(&several.iter().map(times).collect::<Result<Vec<_>>>()?)?,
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
fn bias_width(loader: &Loader, modules: &[(&str, Share)], inputs: Share) -> Option<usize> {
    let has_bias = inputs.start == 0 && modules.iter().any(|(path, _)| loader.has_bias(path));
    has_bias.then(|| modules.iter().map(|(_, outputs)| outputs.len).sum())
}

fn side_by_side(parts: &[Tensor]) -> Result<Tensor> {
    let (first, width) = (&parts[0], parts.iter().map(|part| part.shape()[1]).sum());
    let (joined, mut start) = (Tensor::empty(first.stream(), &[first.shape()[0], width], first.dtype())?, 0);
    for part in parts {
        ops::copy_into(&joined.narrow(1, start, part.shape()[1])?, part)?;
        start += part.shape()[1];
    }
    Ok(joined)
}

/// Three projections of one input, whose results must each be contiguous.
#[derive(Debug)]
pub(super) enum QkvLinear {
    Fused {
        fused: Linear,
        widths: [usize; 3],
        /// Views of a float weight.
        parts: Option<[Linear; 3]>,
    },
    /// They differ in form, or in how their input is quantised or ordered.
    Separate([Linear; 3]),
}

impl QkvLinear {
    pub(super) fn load(loader: &Loader, modules: [(&str, Share); 3], inputs: Share) -> Result<Self> {
        let stacks = Linear::plan(loader, &modules, inputs)?;
        if stacks.len() > 1 {
            let [q, k, v] = modules.map(|module| Linear::load_shares(loader, &[module], inputs));
            return Ok(Self::Separate([q?, k?, v?]));
        }
        let fused = Linear::load_stacks(loader, &stacks, &modules, inputs)?;
        let widths @ [q, k, v] = modules.map(|(_, outputs)| outputs.len);
        let parts = match (fused.outputs(0, q)?, fused.outputs(q, k)?, fused.outputs(q + k, v)?) {
            (Some(q), Some(k), Some(v)) => Some([q, k, v]),
            _ => None,
        };
        Ok(Self::Fused { fused, widths, parts })
    }

    /// Adds what [`load`](Self::load) would allocate.
    pub(super) fn count(
        loader: &Loader,
        modules: [(&str, Share); 3],
        inputs: Share,
        total: &mut Footprint,
    ) -> Result<()> {
        let together = if Linear::plan(loader, &modules, inputs)?.len() > 1 { 1 } else { 3 };
        modules.chunks(together).try_for_each(|modules| Linear::count(loader, modules, inputs, total))
    }

    pub(super) fn forward(&self, x: &Tensor) -> Result<[Tensor; 3]> {
        let [q, k, v] = match self {
            Self::Separate(parts) => parts,
            // Column slices of one row are contiguous. Of more rows they each cost a copy, so three products are fewer
            // kernels than one.
            Self::Fused { parts: Some(parts), .. } if x.shape().first() != Some(&1) => parts,
            &Self::Fused { ref fused, widths: [q, k, v], .. } => {
                let fused = fused.forward(x)?;
                let part = |start, len| ops::contiguous(&fused.narrow(1, start, len)?);
                return Ok([part(0, q)?, part(q, k)?, part(q + k, v)?]);
            }
        };
        Ok([q.forward(x)?, k.forward(x)?, v.forward(x)?])
    }
}
