//! Runs a fast path and its plain twin on made-up inputs: to compare them, to time them, or to see the first accepted.

use std::cell::Cell;
use std::fmt;

use super::Twin;
use super::sample::{Form, Matrix, Samples};
use crate::Result;
use crate::acl::ops::{self, GroupedMatmulVersion};
use crate::acl::{DType, Device, Layout, Operator, Stream, Tensor};
use crate::difference::{Difference, PROBE_LIMIT, worst};
use crate::weights::Input;

/// A comparison keeps one axis of the model's weight, and cuts the other to this.
const SHORT_AXIS: usize = 128;
/// Timing is for a decode step of this many sequences, with eight experts for each.
const TIMED_TOKENS: usize = 16;
/// More than a card's L2 cache. A step finds none of its weights there, so a timed run must not either.
const COLD_BYTES: usize = 256 << 20;
/// More than the tuner has runs.
const MAX_COPIES: usize = 64;

/// A sequence of operators that is meant to be faster than another, at one shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FastPath {
    /// A product by a weight in FRACTAL_NZ. Its twin is in ND.
    Tiles(Matrix),
    /// The first product of W8A8 experts, SwiGLU and the next product's quantising.
    SwigluQuant(Matrix),
    /// A residual addition, a norm and the next product's quantising.
    NormQuant { form: Form, width: usize, has_bias: bool },
}

/// Queues one twin, and gives its results.
type Run = Box<dyn Fn() -> Result<Vec<Input>>>;

impl FastPath {
    /// One of each kind, at small shapes.
    pub fn examples() -> impl Iterator<Item = Self> {
        use Form::{Dynamic, Float, Static};
        let matrix = |form, experts| Matrix { form, experts, outputs: 64, inputs: 48 };
        let weights = [(Float, None), (Float, Some(2)), (Dynamic, None), (Static, None), (Dynamic, Some(2))];
        let norms = [(Dynamic, false), (Static, false), (Static, true)];
        (weights.into_iter().map(move |(form, experts)| Self::Tiles(matrix(form, experts))))
            .chain([Self::SwigluQuant(matrix(Dynamic, Some(2)))])
            .chain(norms.map(|(form, has_bias)| Self::NormQuant { form, width: 256, has_bias }))
    }

    /// The one that its twin does without.
    pub(super) fn operator(self) -> Operator {
        match self {
            Self::Tiles(Matrix { experts: Some(_), .. }) => Operator::GroupedMatmulWeightNz,
            Self::Tiles(Matrix { form: Form::Float, .. }) => Operator::MatmulWeightNz,
            Self::Tiles(_) => Operator::QuantMatmulWeightNz,
            Self::SwigluQuant(_) => Operator::GroupedMatmulSwigluQuantWeightNZ,
            Self::NormQuant { form: Form::Dynamic, .. } => Operator::AddRmsNormDynamicQuant,
            Self::NormQuant { has_bias: true, .. } => Operator::AddRmsNormQuantV2,
            Self::NormQuant { .. } => Operator::AddRmsNormQuant,
        }
    }

    /// Has `device` plan it at full size. A card has one kernel for up to 64 rows of each expert, and another for more.
    pub(super) fn plan(self, device: &Device, dtype: DType) -> Result<()> {
        [1, 65 * self.matrix().and_then(|matrix| matrix.experts).unwrap_or(1)].into_iter().try_for_each(|rows| {
            let samples = Samples { stream: &Stream::for_probing(device)?, dtype, has_values: false };
            self.prepare(samples, Twin::Fast, rows)?().map(drop)
        })
    }

    /// How far its results are from its twin's, in relative L2. Weights of the model's size would take long to make up.
    pub fn distance(self, device: &Device, dtype: DType) -> Result<f64> {
        let few = |matrix: Matrix| Matrix { experts: matrix.experts.map(|_| 2), ..matrix };
        let small = match self {
            Self::Tiles(matrix) => Self::Tiles(Matrix { outputs: matrix.outputs.min(SHORT_AXIS), ..few(matrix) }),
            // The kernel for SwiGLU depends on the number of outputs.
            Self::SwigluQuant(matrix) => {
                Self::SwigluQuant(Matrix { inputs: matrix.inputs.min(SHORT_AXIS), ..few(matrix) })
            }
            Self::NormQuant { .. } => self,
        };
        let samples = Samples { stream: &Stream::new(device)?, dtype, has_values: true };
        let results = |twin| small.prepare(samples, twin, 5)?()?.iter().map(to_f32).collect::<Result<Vec<_>>>();
        let (fast, plain) = (results(Twin::Fast)?, results(Twin::Plain)?);
        let distance = |(fast, plain): (&Vec<f32>, &Vec<f32>)| Difference::between(fast, plain).relative_l2();
        let distances = Vec::from_iter(fast.iter().zip(&plain).map(distance));
        Ok(distances[worst(distances.iter().copied())])
    }

    pub fn wrong_result(self, distance: f64) -> String {
        format!("{self}, which is {distance:.1e} from its plain twin in relative L2 where {PROBE_LIMIT:.0e} is allowed")
    }

    /// One twin at full size, to be timed.
    pub(super) fn workload(self, stream: &Stream, dtype: DType, twin: Twin) -> Result<impl Fn() -> Result<()> + use<>> {
        let (samples, matrix) = (Samples { stream, dtype, has_values: false }, self.matrix());
        let rows = TIMED_TOKENS * matrix.and_then(|matrix| matrix.experts).map_or(1, |_| 8);
        let copies = matrix.map_or(1, |matrix| COLD_BYTES.div_ceil(matrix.bytes(dtype)).min(MAX_COPIES));
        let runs = (0..copies).map(|_| self.prepare(samples, twin, rows)).collect::<Result<Vec<_>>>()?;
        let turn = Cell::new(0);
        Ok(move || runs[turn.replace((turn.get() + 1) % copies)]().map(drop))
    }

    fn matrix(self) -> Option<Matrix> {
        match self {
            Self::Tiles(matrix) | Self::SwigluQuant(matrix) => Some(matrix),
            Self::NormQuant { .. } => None,
        }
    }

    fn prepare(self, samples: Samples, twin: Twin, rows: usize) -> Result<Run> {
        let (is_fast, version) = (twin == Twin::Fast, GroupedMatmulVersion::offered_by(samples.stream.device()));
        let rows_of = |width| samples.floats(&[rows, width], -1.0);
        Ok(match self {
            Self::Tiles(matrix) => {
                let weight = samples.weight(matrix, if is_fast { Layout::Nz } else { Layout::Nd })?;
                let counts = matrix.experts.map(|experts| samples.counts(rows, experts)).transpose()?;
                let x = Input::Float(rows_of(matrix.inputs)?);
                Box::new(move || {
                    let product = match &counts {
                        None => weight.matmul(&x)?,
                        Some(counts) => weight.grouped_matmul(version, &x, counts)?,
                    };
                    Ok(vec![Input::Float(product)])
                })
            }
            Self::SwigluQuant(matrix) => {
                let weight = samples.weight(matrix, Layout::Nz)?;
                let counts = samples.counts(rows, matrix.experts.unwrap_or(1))?;
                let x = Input::Int8(ops::dynamic_quant(&rows_of(matrix.inputs)?)?, samples.dtype);
                Box::new(move || {
                    Ok(vec![match weight.grouped_swiglu(version, &x, &counts, is_fast)? {
                        Input::Float(hidden) => Input::Int8(ops::dynamic_quant(&hidden)?, hidden.dtype()),
                        quantised => quantised,
                    }])
                })
            }
            Self::NormQuant { form, width, has_bias } => {
                let matrix = Matrix { form, experts: None, outputs: 1, inputs: width };
                let next = Samples { has_values: false, ..samples }.weight(matrix, Layout::Nd)?;
                let quantiser = next.quantiser().cloned().unwrap_or_else(|| unreachable!("{matrix} is W8A8"));
                let (x, y) = (rows_of(width)?, samples.floats(&[rows, width], -0.875)?);
                let weight = samples.floats(&[width], 0.125)?;
                let bias = has_bias.then(|| samples.floats(&[width], -1.0)).transpose()?;
                // Large enough to show if it is left out.
                let epsilon = 0.25;
                Box::new(move || {
                    if is_fast {
                        let (rows, sum) = quantiser.after_norm([&x, &y], &weight, bias.as_ref(), epsilon)?;
                        return Ok(vec![rows, Input::Float(sum)]);
                    }
                    let (mut normed, sum) = ops::add_rms_norm(&x, &y, &weight, epsilon)?;
                    if let Some(bias) = &bias {
                        normed = ops::add(&normed, bias)?;
                    }
                    Ok(vec![Input::Int8(quantiser.apply(&normed)?, sum.dtype()), Input::Float(sum)])
                })
            }
        })
    }
}

/// What the rows stand for, but for a static scale.
fn to_f32(rows: &Input) -> Result<Vec<f32>> {
    let mut values = rows.tensor().to_f32()?;
    if let Input::Int8(rows, _) = rows
        && let Some(scales) = rows.scales.as_ref().map(Tensor::to_f32).transpose()?
    {
        for (row, scale) in values.chunks_mut(rows.values.shape()[1]).zip(scales) {
            row.iter_mut().for_each(|value| *value *= scale);
        }
    }
    Ok(values)
}

impl fmt::Display for FastPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tiles(matrix) | Self::SwigluQuant(matrix) => write!(f, "{} for {matrix}", self.operator()),
            Self::NormQuant { width, .. } => write!(f, "{} for rows of {width}", self.operator()),
        }
    }
}
