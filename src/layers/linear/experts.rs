//! The same projection of every expert.

use crate::Result;
use crate::acl::Tensor;
use crate::acl::ops::{self, GroupedMatmulVersion, Routed, RowForm};
use crate::checkpoint::spec::ExpertsSpec;
use crate::layers::step::Step;
use crate::weights::plan::{Role, Widening};
use crate::weights::stack::{Form, Part, Piece, Stack, Weight};
use crate::weights::{Loader, Share};

/// The same projection of every expert, run as one grouped product.
#[derive(Clone, Debug)]
pub struct ExpertLinear {
    pub(super) weights: Weight,
}

impl ExpertLinear {
    /// Loads these shares of the experts, of each module's outputs, and of its inputs.
    pub(in crate::layers) fn load(
        loader: &Loader,
        spec: &ExpertsSpec,
        [experts, outputs, inputs]: [Share; 3],
    ) -> Result<Self> {
        let modules = experts.range().flat_map(|expert| spec.modules(expert));
        let pieces = modules.map(|module| Piece::open(loader, &Part::new(&module, outputs))).collect::<Result<_>>()?;
        Ok(Self { weights: stack(pieces, inputs, experts.len).load(loader)? })
    }

    /// `[rows, inputs]` to `[rows, outputs]`. The rows are sorted by expert, and `counts` (`[experts]`, i64) says how
    /// many each has. Rows of the result past their total are unspecified.
    pub fn forward(&self, rows: &Tensor, counts: &Tensor) -> Result<Tensor> {
        self.run(GroupedMatmulVersion::offered_by(rows.stream().device()), rows, counts)
    }

    /// Like [`forward`](Self::forward), with the operator that was chosen for the model.
    pub(in crate::layers) fn forward_in(&self, step: &Step, rows: &Tensor, counts: &Tensor) -> Result<Tensor> {
        self.run(step.kernels().grouped_matmul, rows, counts)
    }

    /// The form to ask routing for, of those that the device can give.
    pub(in crate::layers) fn row_form(&self, step: &Step) -> RowForm {
        match &self.weights {
            Weight::Packed(packed) if step.kernels().routes_to_int8 => packed.row_form(),
            _ => RowForm::Float,
        }
    }

    /// Like [`forward_in`](Self::forward_in), for rows that were routed in [`row_form`](Self::row_form).
    pub(in crate::layers) fn forward_routed(&self, step: &Step, routed: &Routed) -> Result<Tensor> {
        match &self.weights {
            Weight::Float(_) => self.forward_in(step, &routed.rows, &routed.counts),
            Weight::Packed(packed) => {
                packed.forward_routed(step.kernels().grouped_matmul, routed, step.backdrop.dtype())
            }
        }
    }

    fn run(&self, version: GroupedMatmulVersion, rows: &Tensor, counts: &Tensor) -> Result<Tensor> {
        match &self.weights {
            Weight::Float(transposed) => Ok(ops::grouped_matmul(rows, transposed, counts, version)?),
            Weight::Packed(packed) => packed.forward_grouped(version, rows, counts),
        }
    }
}

/// One product serves all of `pieces`, so they are floats unless they share a packed form.
pub(super) fn stack(pieces: Vec<Piece>, inputs: Share, experts: usize) -> Stack {
    let forms = pieces.iter().map(|piece| piece.plan(inputs, Role::Expert));
    let common = forms.reduce(|mut common, form| match common.absorb(&form) {
        true => common,
        false => Form::Float(Some(Widening::MixedExperts)),
    });
    Stack { form: common.unwrap_or(Form::Float(None)), pieces, inputs, experts: Some(experts) }
}
