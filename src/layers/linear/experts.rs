//! The same projection of every expert.

use crate::Result;
use crate::acl::Tensor;
use crate::acl::ops::{self, GroupedMatmulVersion, Routed, RowForm};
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
    /// Loads `{path}.{fused}` if the checkpoint has the experts stacked, else stacks each `{path}.{expert}.{part}`.
    /// `outputs` is the share of each part.
    pub(in crate::layers) fn load(
        loader: &Loader,
        path: &str,
        fused: &str,
        parts: &[&str],
        shares @ [experts, outputs, inputs]: [Share; 3],
    ) -> Result<Self> {
        if let Some(stack) = quantized(loader, path, parts, shares)? {
            return Ok(Self { weights: stack.load(loader)? });
        }
        let fused = format!("{path}.{fused}");
        let is_stacked = loader.has(&fused);
        let slice = |expert: usize, part: usize| {
            if !is_stacked {
                return (format!("{path}.{expert}.{}.weight", parts[part]), vec![outputs, inputs]);
            }
            let (whole, start) = (parts.len() * outputs.whole, part * outputs.whole + outputs.start);
            let expert = Share::part(experts.whole, expert, experts.whole);
            (fused.clone(), vec![expert, Share { whole, start, ..outputs }, inputs])
        };
        let slices = experts.range().flat_map(|expert| (0..parts.len()).map(move |part| slice(expert, part)));
        let stacked = loader.joined(&[experts.len, parts.len() * outputs.len, inputs.len], slices)?;
        Ok(Self { weights: Weight::Float(stacked.transpose(1, 2)?) })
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

/// The rank's experts, unless all are to be loaded as stored floats.
fn quantized<'a>(
    loader: &Loader<'a>,
    path: &str,
    parts: &[&str],
    [experts, outputs, inputs]: [Share; 3],
) -> Result<Option<Stack<'a>>> {
    if loader.config().quantization.is_none() {
        return Ok(None);
    }
    let paths = experts.range().flat_map(|expert| parts.iter().map(move |part| format!("{path}.{expert}.{part}")));
    let pieces: Vec<_> =
        paths.map(|path| Piece::open(loader, &Part::new(path, outputs), inputs)).collect::<Result<_>>()?;
    Ok(pieces.iter().any(|piece| piece.module.is_some()).then(|| stack(pieces, inputs, experts.len)))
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
