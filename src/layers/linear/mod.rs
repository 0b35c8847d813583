//! Linear layers: single, fused, and one per expert.
//!
//! A layer asks for a share of a module's output rows and a share of its input columns. With only some of the inputs,
//! its result is one term of a sum over the ranks.

mod experts;
mod split;

pub use experts::ExpertLinear;
pub(super) use experts::Experts;
pub(super) use split::SplitLinear;

use crate::Result;
use crate::acl::{DType, Stream, Tensor, ops};
use crate::checkpoint::spec::Module;
use crate::weights::{Input, Loader, PackedRows, Part, Quantiser, Share, Weight};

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
    pub(crate) fn load_whole(loader: &Loader, module: &Module) -> Result<Self> {
        let [outputs, inputs] = module.shape.map(Share::all);
        Self::load_parts(loader, &[Part::new(module, outputs)], inputs)
    }

    /// Loads parts that read the same input as one layer, whose output is theirs side by side.
    pub(super) fn load_parts(loader: &Loader, parts: &[Part], inputs: Share) -> Result<Self> {
        Ok(Self { weights: loader.weights(parts, inputs)?, bias: loader.bias(parts, inputs)? })
    }

    /// A layer over `weight` (`[outputs, inputs]`), which is shared and not copied.
    pub fn from_weight(weight: &Tensor) -> Result<Self> {
        weight.dims::<2>()?;
        Ok(Self { weights: vec![Weight::over(weight)?], bias: None })
    }

    /// Uploads `rows`, which stay packed, for activations of `dtype`.
    ///
    /// # Errors
    /// If `dtype` is not f16 or bf16, or a scale is not finite in it.
    pub fn from_packed(stream: &Stream, rows: PackedRows, dtype: DType) -> Result<Self> {
        Ok(Self { weights: rows.upload(stream, dtype)?, bias: None })
    }

    /// `[tokens, inputs]` to `[tokens, outputs]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_input(&x.into())
    }

    /// How it quantises its input, if the operator before it may do that for it.
    pub(super) fn quantiser(&self) -> Option<&Quantiser> {
        if let [weight] = &self.weights[..] { weight.quantiser() } else { None }
    }

    pub(super) fn forward_input(&self, x: &Input) -> Result<Tensor> {
        let product = match &self.weights[..] {
            [weight] => weight.matmul(x)?,
            several => {
                let products: Vec<_> = several.iter().map(|weight| weight.matmul(x)).collect::<Result<_>>()?;
                ops::side_by_side(&x.tensor().shape()[..1], &products)?
            }
        };
        Ok(match &self.bias {
            Some(bias) => ops::add(&product, bias)?,
            None => product,
        })
    }
}
