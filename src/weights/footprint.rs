//! The device memory that a rank's share of a model will take, known before anything is loaded.

use std::collections::BTreeMap;

use super::int_format::Widening;
use super::probe::Trials;
use super::stack::{Stack, Storage};
use crate::Result;
use crate::acl::ops::GroupedMatmulVersion;
use crate::acl::{DType, Stream, Workspaces};
use crate::checkpoint::quant::Quantized;

/// What weights ask of a device.
#[derive(Debug, Default)]
pub(crate) struct Footprint {
    pub bytes: usize,
    /// The same with the padding and the pages that the device adds.
    pub allocated: usize,
    /// For each reason, the bytes of the weights concerned as stored and on the device.
    widened: BTreeMap<Widening, [usize; 2]>,
    trials: Trials,
}

impl Footprint {
    pub(super) fn add_bytes(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_add(bytes);
    }

    pub(super) fn add(&mut self, stack: &Stack, dtype: DType) {
        self.add_bytes(stack.bytes(dtype));
        self.trials.add(stack);
        for (piece, module) in stack.pieces.iter().filter_map(|piece| Some((piece, piece.quantized.as_deref()?))) {
            let (reason, row_bytes) = match &stack.storage {
                Storage::Float(reason) => (*reason, stack.inputs.len * dtype.size()),
                Storage::Int(format) => (format.widening(module), format.int.bytes(format.width())),
            };
            let stored_row_bytes = match module {
                Quantized::Int(module) => module.form.int.bytes(stack.inputs.len),
                Quantized::Fp8(_) => stack.inputs.len,
            };
            if let Some(reason) = reason {
                let [stored, held] = self.widened.entry(reason).or_default();
                *stored += piece.outputs.len * stored_row_bytes;
                *held += piece.outputs.len * row_bytes;
            }
        }
    }

    /// Tries each integer format on the device of `stream`, and gives the largest workspaces that it wants for one.
    pub fn probe(&self, stream: &Stream, dtype: DType, version: GroupedMatmulVersion) -> Result<Workspaces> {
        self.trials.run(stream, dtype, version)
    }

    /// Warns of any weights that the card cannot hold as compactly as the checkpoint does.
    pub(super) fn warn_if_widened(&self, dtype: DType, is_sharded: bool) {
        if self.widened.is_empty() {
            return;
        }
        let costs = self.widened.iter().map(|(reason, bytes)| {
            let [stored, held] = bytes.map(|bytes| bytes as f64 / 1e9);
            format!("{} and take {held:.3} GB in place of {stored:.3} GB", reason.describe(dtype))
        });
        let share = if is_sharded { " on each rank" } else { "" };
        let costs = costs.collect::<Vec<_>>().join("; ");
        tracing::warn!("the card has no operator for some weights as they are stored, so{share} {costs}");
    }
}
