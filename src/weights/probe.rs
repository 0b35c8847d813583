//! Puts each integer format of a model to the device before any weight is uploaded.

use super::int_format::IntFormat;
use super::piece::Piece;
use super::stack::{Stack, Storage};
use super::upload::IntUpload;
use crate::acl::ops::GroupedMatmulVersion;
use crate::acl::{self, DType, Device, Stream, Tensor};
use crate::checkpoint::quant::Activations;
use crate::{Error, Result};

/// One of each integer weight that the operators can tell apart.
#[derive(Debug, Default)]
pub(super) struct Trials(Vec<Trial>);

#[derive(Debug)]
struct Trial {
    /// Names all that an operator sees of it.
    description: String,
    /// The first module of this kind.
    path: String,
    format: IntFormat,
    rows: usize,
    experts: Option<usize>,
}

impl Trials {
    pub(super) fn add(&mut self, stack: &Stack) {
        let (Storage::Int(format), [Piece { module, .. }, ..]) = (&stack.storage, &stack.pieces[..]) else { return };
        let (rows, experts) = (stack.rows(), stack.experts);
        let description = describe(format, rows, experts);
        if self.0.iter().all(|known| known.description != description) {
            self.0.push(Trial { description, path: module.path.clone(), format: format.clone(), rows, experts });
        }
    }

    /// The largest workspace that the device wants for any of them.
    ///
    /// # Errors
    /// If it refuses one.
    pub(super) fn run(&self, device: &Device, dtype: DType, version: GroupedMatmulVersion) -> Result<usize> {
        self.0.iter().try_fold(0, |largest, trial| {
            // A stream each, so that only one weight is allocated at a time.
            let stream = Stream::for_probing(device)?;
            match trial.multiply(&stream, dtype, version) {
                Err(Error::Device(refusal @ (acl::Error::Operator { .. } | acl::Error::Missing { .. }))) => {
                    Err(Error::Unsupported(format!(
                        "the device {device} cannot run {} ({}); use another quantisation or a newer CANN release. It \
                         refused:\n  {refusal}",
                        trial.path, trial.description
                    )))
                }
                result => result.map(|()| stream.largest_planned_workspace().max(largest)),
            }
        })
    }
}

impl Trial {
    /// At full size, since a card's workspace grows with the number of experts.
    fn multiply(&self, stream: &Stream, dtype: DType, version: GroupedMatmulVersion) -> Result<()> {
        let weight = IntUpload { stream, dtype, format: &self.format, experts: self.experts }.allocate(self.rows)?;
        // A card has one kernel for up to 64 rows of each expert, and another for more.
        for rows in [1, self.experts.map_or(65, |experts| 65 * experts)] {
            let x = Tensor::empty(stream, &[rows, self.format.inputs.len()], dtype)?;
            match self.experts {
                None => weight.matmul(&x)?,
                Some(experts) => weight.grouped_matmul(version, &x, &Tensor::empty(stream, &[experts], DType::I64)?)?,
            };
        }
        Ok(())
    }
}

fn describe(format: &IntFormat, rows: usize, experts: Option<usize>) -> String {
    let (bits, width) = (format.int.bits(), format.width());
    let mut text = match experts {
        None => format!("int{bits} [{rows}, {width}]"),
        Some(experts) => format!("int{bits} [{experts}, {}, {width}]", rows / experts),
    };
    if format.columns.groups.len() > 1 {
        text += &format!(", groups of {}", format.columns.group_size);
    }
    for (applies, words) in [
        // Experts always have offsets.
        (format.has_offsets && experts.is_none(), ", zero points"),
        (format.columns.order.is_some(), ", gathered inputs"),
        (format.activations == Activations::Dynamic, ", dynamic int8 inputs"),
        (matches!(format.activations, Activations::Static { .. }), ", static int8 inputs"),
        (format.adds_bias(), ", a bias"),
    ] {
        text += if applies { words } else { "" };
    }
    text
}
