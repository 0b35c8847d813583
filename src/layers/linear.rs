//! Linear layers: single, fused, and one per expert. Only this file knows how weights are stored.
//!
//! A layer asks for a share of a module's output rows and a share of its input columns. With only some of the inputs,
//! its result is one term of a sum over the ranks.

use super::loader::{Loader, Slice};
use super::sharding::Share;
use super::step::Step;
use crate::Result;
use crate::acl::{Tensor, ops};

/// These output rows and input columns of the weight of the module at `path`.
fn weight_of(path: &str, outputs: Share, inputs: Share) -> Slice {
    (format!("{path}.weight"), vec![outputs, inputs])
}

/// `x @ weightᵀ + bias`
#[derive(Clone, Debug)]
pub struct Linear {
    /// The view `[inputs, outputs]` of a weight stored `[outputs, inputs]`.
    transposed: Tensor,
    bias: Option<Tensor>,
}

impl Linear {
    /// Loads the module at `path`, such as `lm_head`, with its bias if the checkpoint has one.
    pub fn load(loader: &Loader, path: &str, inputs: usize, outputs: usize) -> Result<Self> {
        Self::load_shares(loader, &[(path, Share::all(outputs))], Share::all(inputs))
    }

    /// Loads modules that read the same input, each a path and a share of its outputs, as one whose output is theirs
    /// side by side. Only the last share may have padding.
    pub(super) fn load_shares(loader: &Loader, modules: &[(&str, Share)], inputs: Share) -> Result<Self> {
        let width: usize = modules.iter().map(|(_, outputs)| outputs.len).sum();
        let padding = width - modules.iter().map(|(_, outputs)| outputs.range().len()).sum::<usize>();
        let weights = modules.iter().map(|&(path, outputs)| weight_of(path, outputs, inputs));
        let biases = modules.iter().map(|&(path, outputs)| (format!("{path}.bias"), vec![outputs]));
        // A sum over ranks must hold the bias once, so it goes with the first input column.
        let has_bias = inputs.start == 0 && modules.iter().any(|(path, _)| loader.has_bias(path));
        Ok(Self {
            transposed: loader.padded(&[width, inputs.len], weights, padding)?.transpose(0, 1)?,
            bias: has_bias.then(|| loader.padded(&[width], biases, padding)).transpose()?,
        })
    }

    /// A layer over `weight` (`[outputs, inputs]`), which is shared and not copied.
    pub fn from_weight(weight: &Tensor) -> Result<Self> {
        weight.dims::<2>()?;
        Ok(Self { transposed: weight.transpose(0, 1)?, bias: None })
    }

    /// The layer that computes `len` of the outputs from `start` on, over the same memory.
    fn outputs(&self, start: usize, len: usize) -> Result<Self> {
        let bias = self.bias.as_ref().map(|bias| bias.narrow(0, start, len)).transpose()?;
        Ok(Self { transposed: self.transposed.narrow(1, start, len)?, bias })
    }

    /// `[tokens, inputs]` to `[tokens, outputs]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let product = ops::matmul(x, &self.transposed)?;
        Ok(match &self.bias {
            Some(bias) => ops::add(&product, bias)?,
            None => product,
        })
    }
}

/// Three projections of one input, whose results must each be contiguous.
#[derive(Debug)]
pub(super) struct QkvLinear {
    fused: Linear,
    parts: [Linear; 3],
    widths: [usize; 3],
}

impl QkvLinear {
    pub(super) fn load(loader: &Loader, modules: [(&str, Share); 3], inputs: Share) -> Result<Self> {
        let fused = Linear::load_shares(loader, &modules, inputs)?;
        let widths @ [q, k, v] = modules.map(|(_, outputs)| outputs.len);
        let parts = [fused.outputs(0, q)?, fused.outputs(q, k)?, fused.outputs(q + k, v)?];
        Ok(Self { fused, parts, widths })
    }

    pub(super) fn forward(&self, x: &Tensor) -> Result<[Tensor; 3]> {
        // Column slices of one row are contiguous. Of more rows they would each cost a hidden copy, so three products
        // are fewer kernels than one.
        if x.shape().first() == Some(&1) {
            let ([q, k, v], fused) = (self.widths, self.fused.forward(x)?);
            return Ok([fused.narrow(1, 0, q)?, fused.narrow(1, q, k)?, fused.narrow(1, q + k, v)?]);
        }
        let [q, k, v] = &self.parts;
        Ok([q.forward(x)?, k.forward(x)?, v.forward(x)?])
    }
}

/// The same projection of every expert, run as one grouped product.
#[derive(Debug)]
pub(super) struct ExpertLinear {
    /// The view `[experts, inputs, outputs]` of weights stored `[experts, outputs, inputs]`.
    transposed: Tensor,
}

impl ExpertLinear {
    /// Loads `{path}.{fused}` if the checkpoint has the experts stacked, else stacks each `{path}.{expert}.{part}`.
    /// `outputs` is the share of each part.
    pub(super) fn load(
        loader: &Loader,
        path: &str,
        fused: &str,
        parts: &[&str],
        [experts, outputs, inputs]: [Share; 3],
    ) -> Result<Self> {
        let fused = format!("{path}.{fused}");
        let is_stacked = loader.has(&fused);
        let slice = |expert: usize, part: usize| {
            if !is_stacked {
                return weight_of(&format!("{path}.{expert}.{}", parts[part]), outputs, inputs);
            }
            let (whole, start) = (parts.len() * outputs.whole, part * outputs.whole + outputs.start);
            let expert = Share::part(experts.whole, expert, experts.whole);
            (fused.clone(), vec![expert, Share { whole, start, ..outputs }, inputs])
        };
        let slices = experts.range().flat_map(|expert| (0..parts.len()).map(move |part| slice(expert, part)));
        let stacked = loader.joined(&[experts.len, parts.len() * outputs.len, inputs.len], slices)?;
        Ok(Self { transposed: stacked.transpose(1, 2)? })
    }

    /// `rows` are sorted by expert, `counts[e]` of them for expert `e`.
    pub(super) fn forward(&self, step: &Step, rows: &Tensor, counts: &Tensor) -> Result<Tensor> {
        Ok(step.recipe().grouped_matmul.run(rows, &self.transposed, counts)?)
    }
}
