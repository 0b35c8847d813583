//! Linear layers: single, fused, and one per expert. Only this file knows how weights are stored.

use super::loader::Loader;
use super::step::Step;
use crate::Result;
use crate::acl::{Tensor, ops};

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
        Self::load_fused(loader, &[(path, outputs)], inputs)
    }

    /// Loads modules that read the same input, each a path and a width, as one whose output is theirs side by side.
    pub(super) fn load_fused(loader: &Loader, modules: &[(&str, usize)], inputs: usize) -> Result<Self> {
        let outputs = modules.iter().map(|(_, width)| width).sum();
        let weights = modules.iter().map(|&(path, width)| (format!("{path}.weight"), [width, inputs]));
        let biases = || modules.iter().map(|&(path, width)| (format!("{path}.bias"), [width]));
        let has_bias = biases().any(|(name, _)| loader.has(&name));
        Ok(Self {
            transposed: loader.joined(&[outputs, inputs], weights)?.transpose(0, 1)?,
            bias: has_bias.then(|| loader.joined(&[outputs], biases())).transpose()?,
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
    pub(super) fn load(loader: &Loader, modules: [(&str, usize); 3], inputs: usize) -> Result<Self> {
        let fused = Linear::load_fused(loader, &modules, inputs)?;
        let widths @ [q, k, v] = modules.map(|(_, width)| width);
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
    /// `shape` is `[experts, outputs of all parts, inputs]`.
    pub(super) fn load(loader: &Loader, path: &str, fused: &str, parts: &[&str], shape: [usize; 3]) -> Result<Self> {
        let [experts, outputs, inputs] = shape;
        let fused = format!("{path}.{fused}");
        let stacked = if loader.has(&fused) {
            loader.tensor(&fused, &shape)?
        } else {
            let names =
                (0..experts).flat_map(|expert| parts.iter().map(move |part| format!("{path}.{expert}.{part}.weight")));
            loader.joined(&shape, names.map(|name| (name, [outputs / parts.len(), inputs])))?
        };
        Ok(Self { transposed: stacked.transpose(1, 2)? })
    }

    /// `rows` are sorted by expert, `counts[e]` of them for expert `e`.
    pub(super) fn forward(&self, step: &Step, rows: &Tensor, counts: &Tensor) -> Result<Tensor> {
        Ok(step.recipe().grouped_matmul.run(rows, &self.transposed, counts)?)
    }
}
