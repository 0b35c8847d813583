//! Writes floats to the device straight from the mapped files, converting them on the way.

use crate::Result;
use crate::acl::{DType, Writer};
use crate::checkpoint::spec::Module;
use crate::checkpoint::{FloatType, Weights};
use crate::weights::Share;

/// Elements converted at a time, when a tensor is not stored in the model's dtype.
const CONVERSION_CHUNK: usize = 1 << 16;

/// Appends to a float tensor that is being loaded.
pub(crate) struct Fill<'a> {
    pub(super) weights: &'a Weights,
    pub(super) writer: Writer<'a>,
    pub(super) dtype: DType,
    pub(super) progress: &'a mut dyn FnMut(usize),
}

impl Fill<'_> {
    pub(crate) fn weights(&self) -> &Weights {
        self.weights
    }

    /// These shares of the axes of the stored tensor called `name`. With an `order`, entry `r` on the first axis is the
    /// stored `order[r]`.
    pub(crate) fn tensor(&mut self, name: &str, shares: &[Share], order: Option<&[usize]>) -> Result<()> {
        let stored = self.weights.get_shaped(name, &shares.iter().map(|share| share.whole).collect::<Vec<_>>())?;
        self.copy(stored.bytes(), stored.float_type()?, shares, order)
    }

    /// Like [`tensor`](Self::tensor), for the floats of `module`.
    pub(crate) fn matrix(&mut self, module: &Module, shares: [Share; 2], order: Option<&[usize]>) -> Result<()> {
        let stored = self.weights.matrix(module)?;
        self.copy(stored.bytes, stored.tensor.float_type()?, &shares, order)
    }

    fn copy(&mut self, bytes: &[u8], float: FloatType, shares: &[Share], order: Option<&[usize]>) -> Result<()> {
        if let (Some(order), Some((outer, inner))) = (order, shares.split_first()) {
            return order[outer.range()].chunk_by(|a, b| a + 1 == *b).try_for_each(|run| {
                self.copy(bytes, float, &[&[Share { start: run[0], len: run.len(), ..*outer }], inner].concat(), None)
            });
        }
        for_each_run(bytes, shares, &mut |run| self.convert(run, dtype_of(float)))?;
        (self.progress)(shares.iter().map(|share| share.range().len()).product::<usize>() * self.dtype.size());
        Ok(())
    }

    /// The values of a small tensor, to be changed on the host before they are written.
    pub(crate) fn stored(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let stored = self.weights.get_shaped(name, shape)?;
        Ok(dtype_of(stored.float_type()?).decode(stored.bytes()))
    }

    pub(crate) fn floats(&mut self, values: &[f32]) -> Result<()> {
        self.writer.put(&self.dtype.encode(values))?;
        (self.progress)(values.len() * self.dtype.size());
        Ok(())
    }

    pub(crate) fn zeros(&mut self, count: usize) -> Result<()> {
        if count == 0 { Ok(()) } else { self.floats(&vec![0.0; count]) }
    }

    fn convert(&mut self, bytes: &[u8], stored_type: DType) -> Result<()> {
        if stored_type == self.dtype {
            return Ok(self.writer.put(bytes)?);
        }
        for chunk in bytes.chunks(CONVERSION_CHUNK * stored_type.size()) {
            self.writer.put(&self.dtype.encode(&stored_type.decode(chunk)))?;
        }
        Ok(())
    }
}

fn dtype_of(float: FloatType) -> DType {
    match float {
        FloatType::Bf16 => DType::Bf16,
        FloatType::F16 => DType::F16,
        FloatType::F32 => DType::F32,
    }
}

/// Visits the contiguous runs of a row-major tensor's `bytes` that `shares` select, and touches no others.
fn for_each_run(bytes: &[u8], shares: &[Share], visit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let Some((outer, inner)) = shares.split_first().filter(|_| !bytes.is_empty()) else { return visit(bytes) };
    let (stride, range) = (bytes.len() / outer.whole, outer.range());
    let selected = &bytes[range.start * stride..range.end * stride];
    if inner.iter().all(|share| share.is_all()) {
        return visit(selected);
    }
    selected.chunks(stride).try_for_each(|entry| for_each_run(entry, inner, visit))
}
