//! A weight on the device, which multiplies without telling how it is stored.

use super::int_weight::IntWeight;
use crate::Result;
use crate::acl::ops::{self, GroupedMatmulVersion, Routed, RowForm};
use crate::acl::{DType, Tensor};

/// One matrix `[outputs, inputs]`, or the same one of every expert. Clones share its memory.
#[derive(Clone, Debug)]
pub(crate) struct Weight(Held);

#[derive(Clone, Debug)]
enum Held {
    /// The view `[.., inputs, outputs]`, which the operators take.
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
    pub fn matmul(&self, x: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Held::Float(transposed) => Ok(ops::matmul(x, transposed)?),
            Held::Int(weight) => weight.matmul(x),
        }
    }

    /// `rows` are sorted by expert, `counts[e]` of them for expert `e`.
    pub fn grouped_matmul(&self, version: GroupedMatmulVersion, rows: &Tensor, counts: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Held::Float(transposed) => Ok(ops::grouped_matmul(rows, transposed, counts, version)?),
            Held::Int(weight) => weight.grouped_matmul(version, rows, counts),
        }
    }

    /// The form in which [`routed_matmul`](Self::routed_matmul) is quickest.
    pub fn row_form(&self) -> RowForm {
        match &self.0 {
            Held::Float(_) => RowForm::Float,
            Held::Int(weight) => weight.row_form(),
        }
    }

    /// [`grouped_matmul`](Self::grouped_matmul) to `dtype`, of rows that are floats or in [`row_form`](Self::row_form).
    pub fn routed_matmul(&self, version: GroupedMatmulVersion, routed: &Routed, dtype: DType) -> Result<Tensor> {
        match &self.0 {
            Held::Float(_) => self.grouped_matmul(version, &routed.rows, &routed.counts),
            Held::Int(weight) => weight.routed_matmul(version, routed, dtype),
        }
    }
}
