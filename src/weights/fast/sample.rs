//! Made-up weights and inputs for trials.

use std::fmt;

use crate::Result;
use crate::acl::{DType, Layout, Stream, Tensor};
use crate::checkpoint::IntType;
use crate::checkpoint::quant::Activations;
use crate::difference::scattered;
use crate::weights::Weight;
use crate::weights::int_format::{Columns, IntFormat};
use crate::weights::stack::{Stack, Storage};
use crate::weights::upload::{IntUpload, Tables};

/// Floats, or W8A8 with one of its two kinds of input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    Float,
    Dynamic,
    Static,
}

/// All that an operator can tell of a weight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Matrix {
    pub(super) form: Form,
    pub(super) experts: Option<usize>,
    pub(super) outputs: usize,
    pub(super) inputs: usize,
}

impl Matrix {
    /// That of `stack`, if there is a product by it in tiles. Weight-only products of experts take none.
    pub(super) fn tileable(stack: &Stack, dtype: DType) -> Option<Self> {
        let (form, inputs) = match &stack.storage {
            Storage::Float(_) => (Form::Float, stack.inputs.len),
            Storage::Int(format) => match format.activations {
                Activations::Float => return None,
                Activations::Dynamic => (Form::Dynamic, format.width()),
                Activations::Static { .. } => (Form::Static, format.width()),
            },
        };
        let outputs = stack.rows() / stack.experts.unwrap_or(1);
        let matrix = Self { form, experts: stack.experts, outputs, inputs };
        Layout::can_tile(matrix.element(dtype), [outputs, inputs]).then_some(matrix)
    }

    /// That of its values, beside activations of `dtype`.
    pub(super) fn bytes(self, dtype: DType) -> usize {
        self.element(dtype).bytes_for(self.rows() * self.inputs)
    }

    fn element(self, dtype: DType) -> DType {
        if self.form == Form::Float { dtype } else { DType::I8 }
    }

    fn rows(self) -> usize {
        self.experts.unwrap_or(1) * self.outputs
    }

    fn shape(self) -> Vec<usize> {
        self.experts.into_iter().chain([self.outputs, self.inputs]).collect()
    }
}

impl fmt::Display for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let form = match self.form {
            Form::Float => "floats",
            Form::Dynamic => "dynamic W8A8",
            Form::Static => "static W8A8",
        };
        write!(f, "{form} {:?}", self.shape())
    }
}

/// Makes the same values whenever it is asked for the same shape.
#[derive(Clone, Copy)]
pub(super) struct Samples<'a> {
    pub stream: &'a Stream,
    pub dtype: DType,
    /// If not, floats and weights are only allocated.
    pub has_values: bool,
}

impl Samples<'_> {
    /// Values from `first` to `first + 2`.
    pub fn floats(self, shape: &[usize], first: f32) -> Result<Tensor> {
        Ok(match self.has_values {
            true => Tensor::from_f32(self.stream, &scattered(shape.iter().product(), first, 0.125), shape, self.dtype)?,
            false => Tensor::empty(self.stream, shape, self.dtype)?,
        })
    }

    /// Shares `rows` rows evenly among `experts`.
    pub fn counts(self, rows: usize, experts: usize) -> Result<Tensor> {
        let count = |expert: usize| (rows * (expert + 1) / experts - rows * expert / experts) as i64;
        Ok(Tensor::from_slice(self.stream, &Vec::from_iter((0..experts).map(count)), &[experts])?)
    }

    /// Goes the way of a checkpoint's weight, so that the tiling on the host is tried too.
    pub fn weight(self, matrix: Matrix, layout: Layout) -> Result<Weight> {
        let (Self { stream, dtype, has_values }, rows) = (self, matrix.rows());
        let write = |tensor: &Tensor, step: f32| match has_values {
            true => tensor.write_bytes(&tensor.dtype().encode(&scattered(tensor.len(), -7.5 * step, step))),
            false => Ok(()),
        };
        let activations = match matrix.form {
            Form::Float => {
                let floats = Tensor::weight(stream, &matrix.shape(), dtype, layout)?;
                write(&floats, 0.125)?;
                return Weight::over(&floats);
            }
            Form::Dynamic => Activations::Dynamic,
            Form::Static => Activations::Static { scale: 1.0 / 32.0, offset: 3.0 },
        };
        let columns = Columns { group_size: matrix.inputs, groups: vec![0], order: None };
        let format =
            IntFormat { int: IntType::Int8, activations, has_offsets: false, inputs: 0..matrix.inputs, columns };
        let tables = || Tables {
            scales: scattered(rows, 1.0 / 1024.0, 1.0 / 8192.0),
            offsets: Vec::new(),
            biases: scattered(rows, -4096.0, 512.0).into_iter().map(|bias| bias as i32).collect(),
        };
        let upload = IntUpload { stream, slots: None, dtype, layout, format: &format, experts: matrix.experts };
        let weight = upload.build(rows, |values| {
            write(values, 16.0)?;
            Ok(has_values.then(tables))
        });
        Ok(weight?.into())
    }
}
