//! Integer weights on the device, and the operators that multiply by them.

use crate::Result;
use crate::acl::ops::{self, GroupedMatmulVersion, QuantisedRows, QuantisedWeight, Routed, RowForm};
use crate::acl::{DType, Tensor};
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
pub(super) enum Product {
    WeightOnly(QuantisedWeight),
    Int8 { values: Tensor, scales: Tensor, fixed: Option<FixedInput> },
}

/// A static quantisation of the input.
#[derive(Clone, Debug)]
pub(super) struct FixedInput {
    pub factor: Tensor,
    pub offset: Tensor,
    pub bias: Option<Tensor>,
}

impl IntWeight {
    pub fn matmul(&self, x: &Tensor) -> Result<Tensor> {
        let x = &self.ordered(x)?;
        Ok(match &self.product {
            Product::WeightOnly(weight) => ops::weight_quant_matmul(x, weight)?,
            Product::Int8 { values, scales, fixed: None } => {
                ops::quant_matmul(&ops::dynamic_quant(x)?, values, scales, None, x.dtype())?
            }
            Product::Int8 { values, scales, fixed: Some(FixedInput { factor, offset, bias }) } => {
                let rows = ops::static_quant(x, factor, Some(offset))?;
                ops::quant_matmul(&rows, values, scales, bias.as_ref(), x.dtype())?
            }
        })
    }

    pub fn grouped_matmul(&self, version: GroupedMatmulVersion, rows: &Tensor, counts: &Tensor) -> Result<Tensor> {
        let rows = &self.ordered(rows)?;
        Ok(match &self.product {
            Product::WeightOnly(weights) => ops::grouped_weight_quant_matmul(rows, weights, counts, version)?,
            Product::Int8 { values, scales, .. } => {
                ops::grouped_quant_matmul(&ops::dynamic_quant(rows)?, values, scales, counts, rows.dtype(), version)?
            }
        })
    }

    pub fn row_form(&self) -> RowForm {
        match (&self.product, &self.order) {
            (Product::Int8 { .. }, None) => RowForm::Int8,
            _ => RowForm::Float,
        }
    }

    pub fn routed_matmul(&self, version: GroupedMatmulVersion, routed: &Routed, dtype: DType) -> Result<Tensor> {
        let (Product::Int8 { values, scales, .. }, Some(row_scales)) = (&self.product, &routed.scales) else {
            return self.grouped_matmul(version, &routed.rows, &routed.counts);
        };
        let rows = QuantisedRows { values: routed.rows.clone(), scales: Some(row_scales.clone()) };
        Ok(ops::grouped_quant_matmul(&rows, values, scales, &routed.counts, dtype, version)?)
    }

    fn ordered(&self, x: &Tensor) -> Result<Tensor> {
        // A card does not check the indices of a gather.
        ensure!(x.dims::<2>()?[1] == self.inputs, "the layer takes {} inputs, but was given {x}", self.inputs);
        Ok(self.order.as_ref().map_or_else(|| Ok(x.clone()), |order| ops::index_select(x, 1, order))?)
    }
}
