//! Puts each packed form of a model to the device before any weight is uploaded.

use super::packed::Upload;
use super::plan::Plan;
use super::stack::{Form, Piece, Stack};
use crate::acl::ops::GroupedMatmulVersion;
use crate::acl::{self, DType, Device, Stream, Tensor};
use crate::checkpoint::quant::Activations;
use crate::{Error, Result};

/// One of each packed weight that the operators can tell apart.
#[derive(Debug, Default)]
pub(crate) struct Specimens(Vec<Specimen>);

#[derive(Debug)]
struct Specimen {
    /// Names all that an operator sees of it.
    description: String,
    /// The first module of this kind.
    path: String,
    plan: Plan,
    rows: usize,
    experts: Option<usize>,
}

impl Specimens {
    pub(crate) fn add(&mut self, stack: &Stack) {
        let (Form::Packed(plan), [Piece { module, .. }, ..]) = (&stack.form, &stack.pieces[..]) else { return };
        let (rows, experts) = (stack.rows(), stack.experts);
        let description = describe(plan, rows, experts);
        if self.0.iter().all(|known| known.description != description) {
            self.0.push(Specimen { description, path: module.path.clone(), plan: plan.clone(), rows, experts });
        }
    }

    /// The largest workspace that the device wants for any of them.
    ///
    /// # Errors
    /// If it refuses one.
    pub(crate) fn probe(&self, device: &Device, dtype: DType, version: GroupedMatmulVersion) -> Result<usize> {
        self.0.iter().try_fold(0, |largest, specimen| {
            // A stream each, so that only one weight is allocated at a time.
            let stream = Stream::for_probing(device)?;
            match specimen.multiply(&stream, dtype, version) {
                Err(Error::Device(refusal @ (acl::Error::Operator { .. } | acl::Error::Missing { .. }))) => {
                    Err(Error::Unsupported(format!(
                        "the device {device} cannot run {} ({}); use another quantisation or a newer CANN release. It \
                         refused:\n  {refusal}",
                        specimen.path, specimen.description
                    )))
                }
                result => result.map(|()| stream.largest_planned_workspace().max(largest)),
            }
        })
    }
}

impl Specimen {
    /// At full size, since a card's workspace grows with the number of experts.
    fn multiply(&self, stream: &Stream, dtype: DType, version: GroupedMatmulVersion) -> Result<()> {
        let packed = Upload { stream, dtype, plan: &self.plan, experts: self.experts }.allocate(self.rows)?;
        // A card has one kernel for up to 64 rows of each expert, and another for more.
        for rows in [1, self.experts.map_or(65, |experts| 65 * experts)] {
            let x = Tensor::empty(stream, &[rows, self.plan.inputs.len()], dtype)?;
            match self.experts {
                None => packed.forward(&x)?,
                Some(experts) => {
                    packed.forward_grouped(version, &x, &Tensor::empty(stream, &[experts], DType::I64)?)?
                }
            };
        }
        Ok(())
    }
}

fn describe(plan: &Plan, rows: usize, experts: Option<usize>) -> String {
    let (bits, width) = (plan.int.bits(), plan.width());
    let mut text = match experts {
        None => format!("int{bits} [{rows}, {width}]"),
        Some(experts) => format!("int{bits} [{experts}, {}, {width}]", rows / experts),
    };
    if plan.columns.groups.len() > 1 {
        text += &format!(", groups of {}", plan.columns.group_size);
    }
    for (applies, words) in [
        // Experts always have offsets.
        (plan.has_offsets && experts.is_none(), ", zero points"),
        (plan.columns.order.is_some(), ", gathered inputs"),
        (plan.activations == Activations::Dynamic, ", dynamic int8 inputs"),
        (matches!(plan.activations, Activations::Static { .. }), ", static int8 inputs"),
        (plan.adds_bias(), ", a bias"),
    ] {
        text += if applies { words } else { "" };
    }
    text
}

#[cfg(test)]
mod tests {
    use crate::acl::{Operator, Stream, faulty};
    use crate::checkpoint::{Checkpoint, IntType, Overrides};
    use crate::model::Model;

    #[test]
    fn a_refused_form_is_named_before_any_weight_is_uploaded() {
        let overrides = Overrides { quantize: Some(IntType::Int4), ..Overrides::default() };
        let checkpoint = Checkpoint::open_with("test-data/tiny-qwen3-moe", &overrides).unwrap();
        for (device, words) in [
            (
                faulty::lacking(&[Operator::WeightQuantBatchMatmulV2]),
                ["0.self_attn.q_proj (int4", "aclnnWeightQuantBatch"],
            ),
            (faulty::no_weight_only_experts(), ["experts.0.gate_proj (int4", "aclnnGroupedMatmulV4"]),
        ] {
            let loaded = Model::load(&Stream::new(&device).unwrap(), &checkpoint, &mut |_, _| panic!("uploaded"));
            let error = loaded.unwrap_err().to_string();
            assert!(words.iter().all(|words| error.contains(words)) && error.contains("groups of 32"), "{error}");
        }
    }
}
