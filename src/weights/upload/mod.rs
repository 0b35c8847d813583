//! Puts stacks and plain tensors on the device.

mod floats;
mod ints;

pub(crate) use floats::Fill;
pub(super) use ints::{IntUpload, Tables};

use super::piece::chunks;
use super::slots::{Purpose, Slots};
use super::stack::{Stack, Storage};
use super::weight::Weight;
use crate::Result;
use crate::acl::{DType, Layout, Stream, Tensor, Writer};
use crate::checkpoint::Weights;

pub(super) struct Upload<'a> {
    pub stream: &'a Stream,
    pub slots: Option<&'a Slots>,
    /// That of float tensors and of activations.
    pub dtype: DType,
    /// That of a matrix whose tensor is new.
    pub layout: Layout,
    /// `None` to allocate every tensor and write none.
    pub files: Option<&'a Weights>,
    /// Told of each further number of bytes that is on the device.
    pub progress: &'a mut dyn FnMut(usize),
}

impl Upload<'_> {
    pub fn weight(self, stack: &Stack) -> Result<Weight> {
        let Storage::Int(format) = &stack.storage else { return Weight::over(&self.floats(stack)?) };
        let Self { stream, slots, dtype, layout, .. } = self;
        let upload = IntUpload { stream, slots, dtype, layout, format, experts: stack.experts };
        let weight = if self.files.is_some() { upload.run(&stack.pieces)? } else { upload.allocate(stack.rows())? };
        (self.progress)(stack.bytes(self.dtype));
        Ok(weight.into())
    }

    /// `[.., outputs, inputs]`
    pub fn floats(self, stack: &Stack) -> Result<Tensor> {
        let (rows, inputs) = (stack.rows(), stack.inputs);
        let shape = stack.experts.map_or(vec![rows, inputs.len], |experts| vec![experts, rows / experts, inputs.len]);
        self.filled(Purpose::Floats, &shape, |fill| {
            for piece in &stack.pieces {
                piece.require_no_folded_bias()?;
                match &piece.quantized {
                    None => fill.matrix(&piece.module, [piece.outputs, inputs], piece.order.as_deref())?,
                    Some(module) => chunks(piece.outputs.range(), inputs.len)
                        .try_for_each(|rows| fill.floats(&module.dequantize(rows, inputs.range())?))?,
                }
                fill.zeros(piece.padding() * inputs.len)?;
            }
            Ok(())
        })
    }

    /// A float tensor of `shape`, whose elements `write` gives in order.
    pub fn filled(
        self,
        purpose: Purpose,
        shape: &[usize],
        write: impl FnOnce(&mut Fill) -> Result<()>,
    ) -> Result<Tensor> {
        let Self { stream, slots, dtype, layout, files, progress } = self;
        let tensor = Slots::take(slots, purpose, || Tensor::weight(stream, shape, dtype, layout))?;
        match files {
            Some(weights) => {
                let mut fill = Fill { weights, writer: Writer::new(&tensor)?, dtype, progress };
                write(&mut fill)?;
                fill.writer.finish()?;
            }
            None => progress(tensor.len() * dtype.size()),
        }
        Ok(tensor)
    }
}
