//! The rows that a weight multiplies, and how a W8A8 weight has them rounded to int8.

use crate::Result;
use crate::acl::ops::{self, QuantisedRows, Routed};
use crate::acl::{DType, Tensor};

/// `[rows, inputs]`
#[derive(Clone, Debug)]
pub(crate) enum Input {
    Float(Tensor),
    /// What the weight's own [`Quantiser`] would make of floats of this type, from an operator that does so in passing.
    Int8(QuantisedRows, DType),
}

impl From<&Tensor> for Input {
    fn from(x: &Tensor) -> Self {
        Self::Float(x.clone())
    }
}

impl Input {
    /// The sorted rows of `routed`, which were floats of `dtype`.
    pub fn routed(routed: &Routed, dtype: DType) -> Self {
        match &routed.scales {
            None => Self::Float(routed.rows.clone()),
            scales => Self::Int8(QuantisedRows { values: routed.rows.clone(), scales: scales.clone() }, dtype),
        }
    }

    /// The values, in whichever type.
    pub fn tensor(&self) -> &Tensor {
        match self {
            Self::Float(values) | Self::Int8(QuantisedRows { values, .. }, _) => values,
        }
    }

    /// For a consumer that has no [`Quantiser`], and so is never given int8.
    pub fn floats(&self) -> &Tensor {
        assert!(matches!(self, Self::Float(_)), "rows were quantised for a layer that did not ask for it");
        self.tensor()
    }

    /// That of the floats, and so of a product.
    pub(super) fn dtype(&self) -> DType {
        match self {
            Self::Float(x) => x.dtype(),
            Self::Int8(_, dtype) => *dtype,
        }
    }
}

/// Rounds the input of a W8A8 weight to int8.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has a few for each layer")]
pub(crate) enum Quantiser {
    /// With a scale for each row.
    Dynamic,
    /// `round(x * factor + offset)`
    Static {
        factor: Tensor,
        offset: Tensor,
        /// The same as a scale to divide by and a whole zero point, which is all that the fused norm takes.
        for_norm: Option<[Tensor; 2]>,
    },
}

impl Quantiser {
    pub(super) fn apply(&self, x: &Tensor) -> Result<QuantisedRows> {
        Ok(match self {
            Self::Dynamic => ops::dynamic_quant(x)?,
            Self::Static { factor, offset, .. } => ops::static_quant(x, factor, Some(offset))?,
        })
    }

    /// Whether [`after_norm`](Self::after_norm) has an operator for it.
    pub(super) fn can_follow_norm(&self, has_bias: bool) -> bool {
        match self {
            Self::Dynamic => !has_bias,
            Self::Static { for_norm, .. } => for_norm.is_some(),
        }
    }

    /// Returns `(rms_norm(x + y) * weight + bias, x + y)`, the first in int8, from one kernel.
    pub fn after_norm(
        &self,
        terms: [&Tensor; 2],
        weight: &Tensor,
        bias: Option<&Tensor>,
        epsilon: f64,
    ) -> Result<(Input, Tensor)> {
        let (rows, sum) = match (self, bias) {
            (Self::Dynamic, None) => ops::add_rms_norm_dynamic_quant(terms, weight, epsilon)?,
            (Self::Static { for_norm: Some(steps), .. }, _) => {
                ops::add_rms_norm_quant(terms, weight, bias, epsilon, steps)?
            }
            _ => unreachable!("the loader fuses only a quantiser that can follow the norm"),
        };
        Ok((Input::Int8(rows, sum.dtype()), sum))
    }
}
