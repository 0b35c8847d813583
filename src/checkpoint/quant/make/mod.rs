//! Quantising a float checkpoint: while it is loaded, or into new files. Both get their integers from [`Quantizer`].

mod destination;
mod rounding;
mod shard;
#[cfg(test)]
mod tests;
mod write;

use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;
use std::thread;

use half::{bf16, f16};
use rounding::GROUP;
pub use write::Quantization;

use super::scheme::WHOLE_ROW;
use super::unpack::{Packed, Packing};
use super::{Activations, Block, Form, IntModule, IntType, Source};
use crate::checkpoint::{Config, Error, FloatType, Result, StoredTensor, Weights, files};

/// Less work than this does not repay starting a thread.
const WEIGHTS_PER_THREAD: usize = 1 << 17;
/// Added to each column's importance, whose largest is 1, so that none is ignored.
const LEAST_IMPORTANCE: f32 = 1e-4;

/// Presents a float checkpoint's linear modules as integers.
#[derive(Clone, Copy)]
pub(in crate::checkpoint) struct Quantizer<'a> {
    weights: &'a Weights,
    int: IntType,
    /// The type that the model computes in, and so holds its scales in.
    float: FloatType,
}

impl<'a> Quantizer<'a> {
    /// Refuses to quantise the model whose `config` is at `path` to `int` if that cannot be done well.
    pub fn check(path: &Path, config: &Config, int: IntType) -> Result<()> {
        let refuse = |what, fix| Err(Error::unsupported(path, what, fix));
        if config.quantization.is_some() {
            return refuse("quantising a quantised checkpoint", "use it as it is, or start from the bf16 release");
        }
        if int == IntType::Int2 {
            return refuse("quantising to int2", "it needs calibration, so use int8, int4 or a 2-bit GPTQ checkpoint");
        }
        Ok(())
    }

    pub fn new(weights: &'a Weights, int: IntType) -> Result<Self> {
        let is_f16 = weights.get("model.embed_tokens.weight")?.float_type()? == FloatType::F16;
        Ok(Self { weights, int, float: if is_f16 { FloatType::F16 } else { FloatType::Bf16 } })
    }

    /// What the module at `path` becomes when a model is quantised to `int`, unless it stays in float.
    pub fn form(int: IntType, path: &str, inputs: usize) -> Option<Form> {
        let is_head = path == "lm_head";
        // compressed-tensors has no partial groups.
        let is_int4 = int == IntType::Int4 && !is_head && inputs.is_multiple_of(GROUP);
        let (int, group) = if is_int4 { (IntType::Int4, GROUP) } else { (IntType::Int8, WHOLE_ROW) };
        let form = Form { int, group, zero_points: false, activations: Activations::Float };
        // `kv_b_proj` is held as floats on the device, so quantising it would only lose precision.
        let is_projection =
            (path.ends_with("_proj") || path.ends_with("_proj_with_mqa")) && !path.ends_with("kv_b_proj");
        (is_head || is_projection).then_some(form)
    }

    /// The module at `path`, unless it stays in float. An expert is named singly even if the files stack them.
    pub fn module(&self, path: &str, shape: [usize; 2]) -> Result<Option<IntModule<'a>>> {
        let Some(form) = Self::form(self.int, path, shape[1]) else { return Ok(None) };
        let (tensor, first_row) = self.matrix(path, shape)?;
        let source = FloatRows {
            tensor,
            stored: tensor.float_type()?,
            first_row,
            inputs: shape[1],
            form,
            float: self.float,
            importance: self.importance(path, shape[1])?,
        };
        Ok(Some(IntModule { shape, form, column_groups: None, source: Some(Box::new(source)) }))
    }

    /// The tensor that holds the module's weights, and the row of it at which they start.
    fn matrix(&self, path: &str, shape: [usize; 2]) -> Result<(StoredTensor<'a>, usize)> {
        let stacked = || {
            let (expert, projection) = path.rsplit_once('.')?;
            let (experts, index) = expert.rsplit_once('.')?;
            let index: usize = index.parse().ok()?;
            let (name, matrix) = match projection {
                "down_proj" => ("down_proj", index),
                _ => ("gate_up_proj", 2 * index + usize::from(projection == "up_proj")),
            };
            Some((self.weights.find(&format!("{experts}.{name}"))?, matrix * shape[0]))
        };
        stacked().map_or_else(|| Ok((self.weights.get_shaped(&format!("{path}.weight"), &shape)?, 0)), Ok)
    }

    /// How much an error in each column matters. A norm's weight scales the inputs of the modules after it, and is all
    /// that is known of them without calibration.
    fn importance(&self, path: &str, inputs: usize) -> Result<Vec<f32>> {
        let mut gains = vec![1.0; inputs];
        let layer = path.split('.').take(3).collect::<Vec<_>>().join(".");
        let norm = match path.rsplit('.').next() {
            Some("q_proj" | "k_proj" | "v_proj" | "q_a_proj" | "kv_a_proj_with_mqa") => "input_layernorm",
            Some("q_b_proj") => "self_attn.q_a_layernorm",
            Some("gate_proj" | "up_proj") => "post_attention_layernorm",
            _ => return Ok(gains),
        };
        let norm = self.weights.get_shaped(&format!("{layer}.{norm}.weight"), &[inputs])?;
        decode(norm.bytes(), norm.float_type()?, &mut gains);
        let largest = rounding::largest_magnitude(&gains).max(f32::MIN_POSITIVE);
        Ok(gains.iter().map(|gain| (gain / largest) * (gain / largest) + LEAST_IMPORTANCE).collect())
    }
}

/// A float matrix that is quantised as it is read.
struct FloatRows<'a> {
    tensor: StoredTensor<'a>,
    stored: FloatType,
    first_row: usize,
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
        let stride = self.inputs * self.tensor.dtype().bitsize() / 8;
        let stored = self.tensor.bytes()[(self.first_row + first) * stride..].chunks_exact(stride);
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
                let problem = format!("has a weight in {} that is NaN or too large to quantise", self.tensor.name());
                return Err(Error::bad_file(self.tensor.file(), problem, files::DOWNLOAD_AGAIN));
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
        let threads = match rows.len() * self.inputs / WEIGHTS_PER_THREAD {
            0 | 1 => 1,
            most => thread::available_parallelism().map_or(1, NonZeroUsize::get).min(most),
        };
        let each = rows.len().div_ceil(threads).max(1);
        thread::scope(|scope| {
            let outputs = bytes.chunks_mut(each * stride).zip(scales.chunks_mut(each * groups));
            let mut jobs = (rows.clone().step_by(each).zip(outputs))
                .map(|(first, (codes, scales))| move || self.quantize(first, codes, scales));
            let own = jobs.next();
            let others: Vec<_> = jobs.map(|job| scope.spawn(job)).collect();
            own.map_or(Ok(()), |mut job| job())?;
            others
                .into_iter()
                .try_for_each(|other| other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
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
