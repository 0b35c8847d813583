//! Integer weights on the device, and the operators that multiply by them.

use std::borrow::Cow;

use super::input::{Input, Quantiser};
use crate::Result;
use crate::acl::Tensor;
use crate::acl::ops::{self, GroupedMatmulVersion, QuantisedRows, QuantisedWeight};
use crate::error::ensure;

/// The integer case of [`Weight`](super::Weight), which describes its methods.
#[derive(Clone, Debug)]
pub(super) struct IntWeight {
    pub inputs: usize,
    /// Puts the input's columns in the weight's order. Padding repeats the first, and meets weights of zero.
    pub order: Option<Tensor>,
    pub product: Product,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "it is boxed with its weight")]
pub(super) enum Product {
    WeightOnly(QuantisedWeight),
    /// `values` is `[.., outputs, inputs]`, in either layout.
    Int8 {
        quantiser: Quantiser,
        values: Tensor,
        scales: Tensor,
        bias: Option<Tensor>,
    },
}

impl IntWeight {
    pub fn matmul(&self, x: &Input) -> Result<Tensor> {
        Ok(match &self.product {
            Product::WeightOnly(weight) => ops::weight_quant_matmul(&self.ordered(x.floats())?, weight)?,
            Product::Int8 { quantiser, values, scales, bias } => {
                ops::quant_matmul(&*self.quantised(quantiser, x)?, values, scales, bias.as_ref(), x.dtype())?
            }
        })
    }

    pub fn grouped_matmul(&self, version: GroupedMatmulVersion, x: &Input, counts: &Tensor) -> Result<Tensor> {
        Ok(match &self.product {
            Product::WeightOnly(weights) => {
                ops::grouped_weight_quant_matmul(&self.ordered(x.floats())?, weights, counts, version)?
            }
            Product::Int8 { quantiser, values, scales, .. } => {
                ops::grouped_quant_matmul(&*self.quantised(quantiser, x)?, values, scales, counts, x.dtype(), version)?
            }
        })
    }

    pub fn grouped_swiglu_quant(&self, x: &Input, counts: &Tensor) -> Result<Input> {
        let Product::Int8 { quantiser, values, scales, .. } = &self.product else {
            unreachable!("the loader fuses only W8A8 experts")
        };
        let rows = self.quantised(quantiser, x)?;
        Ok(Input::Int8(ops::grouped_matmul_swiglu_quant(&rows, values, scales, &ops::cumsum(counts)?)?, x.dtype()))
    }

    pub fn quantiser(&self) -> Option<&Quantiser> {
        match (&self.product, &self.order) {
            (Product::Int8 { quantiser, .. }, None) => Some(quantiser),
            _ => None,
        }
    }

    fn quantised<'x>(&self, quantiser: &Quantiser, x: &'x Input) -> Result<Cow<'x, QuantisedRows>> {
        Ok(match x {
            Input::Float(x) => Cow::Owned(quantiser.apply(&self.ordered(x)?)?),
            Input::Int8(rows, _) => Cow::Borrowed(rows),
        })
    }

    fn ordered(&self, x: &Tensor) -> Result<Tensor> {
        // A card does not check the indices of a gather.
        ensure!(x.dims::<2>()?[1] == self.inputs, "the layer takes {} inputs, but was given {x}", self.inputs);
        Ok(self.order.as_ref().map_or_else(|| Ok(x.clone()), |order| ops::index_select(x, 1, order))?)
    }
}
