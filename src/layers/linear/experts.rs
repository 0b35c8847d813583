//! Grouped products, in which each row meets the matrix of its expert.

use crate::Result;
use crate::acl::ops::{GroupedMatmulVersion, Routed, RowForm};
use crate::acl::{DType, Stream, Tensor};
use crate::checkpoint::spec::SparseSpec;
use crate::layers::step::Step;
use crate::weights::{Input, Loader, PackedRows, Share, Shares, Weight};

/// The same projection of every expert, run as one grouped product.
#[derive(Clone, Debug)]
pub struct ExpertLinear {
    weight: Weight,
}

impl ExpertLinear {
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
        self.weight.grouped_matmul(GroupedMatmulVersion::offered_by(rows.stream().device()), &rows.into(), counts)
    }
}

/// The gated MLP of every expert.
#[derive(Debug)]
pub(in crate::layers) struct Experts {
    gate_up_proj: Weight,
    down_proj: Weight,
    /// Whether one operator takes the rows as far as the input of `down_proj`.
    is_fused: bool,
}

impl Experts {
    /// Loads the rank's share.
    pub fn load(loader: &Loader, spec: &SparseSpec) -> Result<Self> {
        let Shares { experts, expert_width: width, .. } = *loader.shares();
        let hidden = Share::all(loader.config().hidden_size);
        let gate_up_proj = loader.experts(&spec.gate_up, [experts, width, hidden])?;
        let down_proj = loader.experts(&spec.down, [experts, hidden, width])?;
        Ok(Self { is_fused: loader.fuses_swiglu(&spec.path, &gate_up_proj, &down_proj)?, gate_up_proj, down_proj })
    }

    /// The form to ask routing for, of those that the device can give.
    pub fn row_form(&self, step: &Step) -> RowForm {
        let takes_int8 = self.gate_up_proj.quantiser().is_some();
        if takes_int8 && step.kernels().routes_to_int8 { RowForm::Int8 } else { RowForm::Float }
    }

    /// Each row through its expert. Rows of the result past the counts' total are unspecified.
    pub fn forward(&self, step: &Step, routed: &Routed) -> Result<Tensor> {
        let (version, x) = (step.kernels().grouped_matmul, Input::routed(routed, step.backdrop.dtype()));
        let hidden = self.gate_up_proj.grouped_swiglu(version, &x, &routed.counts, self.is_fused)?;
        self.down_proj.grouped_matmul(version, &hidden, &routed.counts)
    }
}
