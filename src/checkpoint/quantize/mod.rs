//! Quantising a float checkpoint: while it is loaded, or into new files. Both get their integers from [`Quantizer`].

mod destination;
mod rounding;
mod shard;
#[cfg(test)]
mod tests;
mod write;

use std::ops::Range;

use half::{bf16, f16};
use rayon::prelude::*;
pub use write::Quantization;

use super::module::{Module, Role};
use super::quant::unpack::{Packed, Packing};
use super::quant::{Block, Form, IntModule, IntType, Quantized, Source, Stored};
use super::weights::Matrix;
use super::{Checkpoint, Error, FloatType, Result, Weights, files};

/// Less work than this does not repay handing it to another thread.
const WEIGHTS_PER_TASK: usize = 1 << 17;
/// Added to each column's importance, whose largest is 1, so that none is ignored.
const LEAST_IMPORTANCE: f32 = 1e-4;

impl Checkpoint {
    /// The quantised form of `module`, as stored or as made while loading, unless it is to be loaded as stored floats.
    pub(crate) fn quantized(&self, module: &Module) -> Result<Option<Quantized<'_>>> {
        let scheme = self.config().quantization.as_ref();
        let Some(scheme) = scheme.filter(|_| module.role != Role::Embedding) else { return Ok(None) };
        if let Some(int) = scheme.while_loading() {
            return Ok(Quantizer::new(self, int).module(module)?.map(Quantized::Int));
        }
        Stored::find(scheme, self.weights(), &module.path, module.shape)?.map(Stored::into_module).transpose()
    }
}

/// Presents a float checkpoint's linear modules as integers.
#[derive(Clone, Copy)]
struct Quantizer<'a> {
    weights: &'a Weights,
    int: IntType,
    /// The type that the model computes in, and so holds its scales in.
    float: FloatType,
    /// What the norms add to their weights.
    norm_offset: f32,
}

impl<'a> Quantizer<'a> {
    fn new(checkpoint: &'a Checkpoint, int: IntType) -> Self {
        let norm_offset = f32::from(checkpoint.config().architecture.is_hybrid());
        Self { weights: checkpoint.weights(), int, float: checkpoint.float_type(), norm_offset }
    }

    /// `None` for a module that stays in float.
    fn module(&self, module: &Module) -> Result<Option<IntModule<'a>>> {
        let Some(form) = Form::quantizing(module, self.int) else { return Ok(None) };
        let matrix = self.weights.matrix(module)?;
        let source = FloatRows {
            matrix,
            stored: matrix.tensor.float_type()?,
            inputs: module.shape[1],
            form,
            float: self.float,
            importance: self.importance(module)?,
        };
        Ok(Some(IntModule { shape: module.shape, form, column_groups: None, source: Some(Box::new(source)) }))
    }

    /// How much an error in each column matters. A norm's weight scales the inputs of the modules after it, and is all
    /// that is known of them without calibration.
    fn importance(&self, module: &Module) -> Result<Vec<f32>> {
        let mut gains = vec![1.0; module.shape[1]];
        let Some(norm) = &module.input_norm else { return Ok(gains) };
        let norm = self.weights.get_shaped(norm, &[gains.len()])?;
        decode(norm.bytes(), norm.float_type()?, &mut gains);
        gains.iter_mut().for_each(|gain| *gain += self.norm_offset);
        let largest = rounding::largest_magnitude(&gains).max(f32::MIN_POSITIVE);
        Ok(gains.iter().map(|gain| (gain / largest) * (gain / largest) + LEAST_IMPORTANCE).collect())
    }
}

/// A float matrix that is quantised as it is read.
struct FloatRows<'a> {
    matrix: Matrix<'a>,
    stored: FloatType,
    inputs: usize,
    form: Form,
    float: FloatType,
    importance: Vec<f32>,
}

impl FloatRows<'_> {
    fn groups(&self) -> usize {
        self.inputs.div_ceil(self.form.group)
    }

    /// Fills `codes` and `scales` with whole rows, from `first` on.
    fn quantize(&self, first: usize, codes: &mut [u8], scales: &mut [f32]) -> Result<()> {
        let Matrix { tensor, bytes } = self.matrix;
        let stride = self.inputs * tensor.dtype().bitsize() / 8;
        let stored = bytes[first * stride..].chunks_exact(stride);
        let rows = codes.chunks_exact_mut(self.form.int.bytes(self.inputs)).zip(scales.chunks_exact_mut(self.groups()));
        let mut weights = vec![0.0; self.inputs];
        for ((codes, scales), stored) in rows.zip(stored) {
            decode(stored, self.stored, &mut weights);
            if self.form.int == IntType::Int8 {
                scales[0] = rounding::int8_row(&weights, self.float, codes);
            } else {
                let groups = weights.as_chunks().0.iter().zip(self.importance.as_chunks().0);
                for (((weights, importance), codes), scale) in groups.zip(codes.as_chunks_mut().0).zip(&mut *scales) {
                    *scale = rounding::int4_group(weights, importance, self.float, codes);
                }
            }
            if ![&weights, &*scales].iter().all(|values| rounding::largest_magnitude(values).is_finite()) {
                let problem = format!("has a weight in {} that is NaN or too large to quantise", tensor.name());
                return Err(Error::bad_file(tensor.file(), problem, files::DOWNLOAD_AGAIN));
            }
        }
        Ok(())
    }
}

impl Source for FloatRows<'_> {
    /// Whole rows are quantised whichever columns are asked for, so a rank gets the integers that one device would.
    fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Block> {
        let (int, groups, stride) = (self.form.int, self.groups(), self.form.int.bytes(self.inputs));
        let (mut bytes, mut scales) = (vec![0; rows.len() * stride], vec![0.0; rows.len() * groups]);
        let each = WEIGHTS_PER_TASK.div_ceil(self.inputs);
        let tasks = bytes.par_chunks_mut(each * stride).zip(scales.par_chunks_mut(each * groups)).enumerate();
        tasks.try_for_each(|(task, (codes, scales))| self.quantize(rows.start + task * each, codes, scales))?;
        let codes = Packed { bytes: &bytes, stride, packing: Packing::Signed, int }.read(0..rows.len(), columns);
        Ok(Block { codes, groups, scales, zero_points: None, calibration: None })
    }
}

fn decode(bytes: &[u8], float: FloatType, values: &mut [f32]) {
    fn each<const N: usize>(bytes: &[u8], values: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
        values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &bytes)| *value = convert(bytes));
    }
    match float {
        FloatType::Bf16 => each(bytes, values, |bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)),
        FloatType::F16 => each(bytes, values, |bytes| f16::from_le_bytes(bytes).to_f32()),
        FloatType::F32 => each(bytes, values, f32::from_le_bytes),
    }
}

fn encode_scale(scale: f32, float: FloatType) -> [u8; 2] {
    if float == FloatType::F16 { f16::from_f32(scale).to_le_bytes() } else { bf16::from_f32(scale).to_le_bytes() }
}
