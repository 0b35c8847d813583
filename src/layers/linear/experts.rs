//! The same projection of every expert.

use crate::Result;
use crate::acl::ops::{GroupedMatmulVersion, Routed, RowForm};
use crate::acl::{DType, Stream, Tensor};
use crate::checkpoint::spec::ExpertsSpec;
use crate::layers::step::Step;
use crate::weights::{Loader, PackedRows, Share, Weight};

/// The same projection of every expert, run as one grouped product.
#[derive(Clone, Debug)]
pub struct ExpertLinear {
    weight: Weight,
}

impl ExpertLinear {
    /// Loads these shares of the experts, of each module's outputs, and of its inputs.
    pub(in crate::layers) fn load(loader: &Loader, spec: &ExpertsSpec, shares: [Share; 3]) -> Result<Self> {
        Ok(Self { weight: loader.experts(spec, shares)? })
    }

    /// Uploads one matrix for each expert, as [`Linear::from_packed`](super::Linear::from_packed) does. For
    /// [`swiglu`](crate::acl::ops::swiglu) to follow, an expert's gate rows come before its up rows.
    ///
    /// # Errors
    /// Also if there is no expert, or they differ in type or shape.
    pub fn from_packed(stream: &Stream, experts: &[PackedRows], dtype: DType) -> Result<Self> {
        Ok(Self { weight: PackedRows::upload_experts(experts, stream, dtype)? })
    }

    /// `[rows, inputs]` to `[rows, outputs]`. The rows are sorted by expert, and `counts` (`[experts]`, i64) says how
    /// many each has. Rows of the result past their total are unspecified.
    pub fn forward(&self, rows: &Tensor, counts: &Tensor) -> Result<Tensor> {
        self.weight.grouped_matmul(GroupedMatmulVersion::offered_by(rows.stream().device()), rows, counts)
    }

    /// Like [`forward`](Self::forward), with the operator that was chosen for the model.
    pub(in crate::layers) fn forward_in(&self, step: &Step, rows: &Tensor, counts: &Tensor) -> Result<Tensor> {
        self.weight.grouped_matmul(step.kernels().grouped_matmul, rows, counts)
    }

    /// The form to ask routing for, of those that the device can give.
    pub(in crate::layers) fn row_form(&self, step: &Step) -> RowForm {
        if step.kernels().routes_to_int8 { self.weight.row_form() } else { RowForm::Float }
    }

    /// Like [`forward_in`](Self::forward_in), for rows that were routed in [`row_form`](Self::row_form).
    pub(in crate::layers) fn forward_routed(&self, step: &Step, routed: &Routed) -> Result<Tensor> {
        self.weight.routed_matmul(step.kernels().grouped_matmul, routed, step.backdrop.dtype())
    }
}
