//! A weight on the device, which multiplies without telling how it is stored.

use super::input::{Input, Quantiser};
use super::int_weight::{IntWeight, Product};
use crate::Result;
use crate::acl::Tensor;
use crate::acl::ops::{self, GroupedMatmulVersion};

/// One matrix `[outputs, inputs]`, or the same one of every expert. Clones share its memory.
#[derive(Clone, Debug)]
pub(crate) struct Weight(Held);

#[derive(Clone, Debug)]
enum Held {
    /// The view `[.., inputs, outputs]`, which the operators take, in either layout.
    Float(Tensor),
    Int(Box<IntWeight>),
}

impl From<IntWeight> for Weight {
    fn from(weight: IntWeight) -> Self {
        Self(Held::Int(Box::new(weight)))
    }
}

impl Weight {
    /// Over the memory of `floats`, which is `[outputs, inputs]` or `[experts, outputs, inputs]`.
    pub fn over(floats: &Tensor) -> Result<Self> {
        let axes = floats.shape().len();
        Ok(Self(Held::Float(floats.transpose(axes - 2, axes - 1)?)))
    }

    /// `[tokens, inputs]` to `[tokens, outputs]`.
    pub fn matmul(&self, x: &Input) -> Result<Tensor> {
        match &self.0 {
            Held::Float(transposed) => Ok(ops::matmul(x.floats(), transposed)?),
            Held::Int(weight) => weight.matmul(x),
        }
    }

    /// The rows of `x` are sorted by expert, `counts[e]` of them for expert `e`.
    pub fn grouped_matmul(&self, version: GroupedMatmulVersion, x: &Input, counts: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Held::Float(transposed) => Ok(ops::grouped_matmul(x.floats(), transposed, counts, version)?),
            Held::Int(weight) => weight.grouped_matmul(version, x, counts),
        }
    }

    /// SwiGLU of [`grouped_matmul`](Self::grouped_matmul), for the experts that follow. Only those that the loader
    /// [has fused](super::Loader::fuses_swiglu) may ask for it `in_int8`.
    pub fn grouped_swiglu(
        &self,
        version: GroupedMatmulVersion,
        x: &Input,
        counts: &Tensor,
        in_int8: bool,
    ) -> Result<Input> {
        match &self.0 {
            Held::Int(weight) if in_int8 => weight.grouped_swiglu_quant(x, counts),
            _ => Ok(Input::Float(ops::swiglu(&self.grouped_matmul(version, x, counts)?)?)),
        }
    }

    /// How it quantises its input, if another operator may do that for it.
    pub fn quantiser(&self) -> Option<&Quantiser> {
        match &self.0 {
            Held::Float(_) => None,
            Held::Int(weight) => weight.quantiser(),
        }
    }

    /// The `[.., outputs, inputs]` of a W8A8 weight.
    pub(super) fn int8_values(&self) -> Option<&Tensor> {
        let Held::Int(weight) = &self.0 else { return None };
        let Product::Int8 { values, .. } = &weight.product else { return None };
        Some(values)
    }
}
