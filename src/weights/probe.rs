//! Tries each integer format of a model on the device before any weight is uploaded: it is planned at full size, and a
//! few rows of it are run against the formula.

use super::input::Input;
use super::int_format::IntFormat;
use super::piece::Piece;
use super::stack::{Stack, Storage};
use super::upload::{IntUpload, Tables};
use crate::acl::ops::GroupedMatmulVersion;
use crate::acl::{self, DType, Layout, Stream, Tensor, Workspaces};
use crate::checkpoint::IntType;
use crate::checkpoint::quant::Activations;
use crate::difference::{Difference, PROBE_LIMIT, scattered};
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

    /// The largest workspaces that the device of `model_stream` wants for any of them.
    ///
    /// # Errors
    /// If it refuses one, or gives a wrong result.
    pub(super) fn run(&self, model_stream: &Stream, dtype: DType, version: GroupedMatmulVersion) -> Result<Workspaces> {
        let device = model_stream.device();
        let compares = device.computes() && !model_stream.has_checking_hook();
        self.0.iter().try_fold(Workspaces::default(), |largest, trial| {
            // A stream each, so that only one weight is allocated at a time.
            let stream = Stream::for_probing(device)?;
            let launch = |()| if compares { trial.error(&Stream::new(device)?, dtype, version) } else { Ok(0.0) };
            let Trial { path, description, .. } = trial;
            match trial.plan(&stream, dtype, version).and_then(launch) {
                Ok(error) if error <= PROBE_LIMIT => Ok(stream.planned_workspaces().max(largest)),
                Ok(error) => Err(Error::WrongResult(format!(
                    "the device {device} multiplies wrongly by weights like {path} ({description}): a small test is off \
                     by {error:.1e} in relative L2; use another quantisation, and report it with `doctor --full`"
                ))),
                Err(Error::Device(refusal @ (acl::Error::Operator { .. } | acl::Error::Missing { .. }))) => {
                    Err(Error::Unsupported(format!(
                        "the device {device} cannot run {path} ({description}); use another quantisation or a newer CANN \
                         release. It refused:\n  {refusal}"
                    )))
                }
                Err(error) => Err(error),
            }
        })
    }
}

impl Trial {
    /// How far a small product in this format is from the formula, in relative L2.
    fn error(&self, stream: &Stream, dtype: DType, version: GroupedMatmulVersion) -> Result<f64> {
        const OUTPUTS: usize = 64;
        // With these, every input is a whole number of steps.
        const STEP: f32 = 0.125;
        const ZERO: f32 = 3.0;
        let mut format = self.format.clone();
        if let Activations::Static { scale, offset } = &mut format.activations {
            (*scale, *offset) = (STEP, ZERO);
        }
        let (counts, experts) = if self.experts.is_some() { (&[1, 2][..], Some(2)) } else { (&[2][..], None) };
        let (rows, tokens) = (counts.len() * OUTPUTS, counts.iter().sum::<usize>());
        let (inputs, width, groups) = (format.inputs.len(), format.width(), format.columns.groups.len());
        let spread = if format.int == IntType::Int8 { 15.0 } else { 1.0 };
        let (x, values) = (scattered(tokens * inputs, -1.0, STEP), scattered(rows * width, -8.0 * spread, spread));
        let scales = scattered(rows * groups, 1.0 / 4096.0, 1.0 / 4096.0);
        let offsets = scattered(rows * groups, -7.0, 1.0).into_iter().map(|zero| zero * f32::from(format.has_offsets));
        let biases =
            scattered(rows, -4096.0, 512.0).into_iter().map(|bias| bias as i32 * i32::from(format.adds_bias()));
        let tables = Tables { scales, offsets: offsets.collect(), biases: biases.collect() };

        let mut expected = Vec::new();
        let expert_of_tokens =
            counts.iter().enumerate().flat_map(|(expert, &count)| std::iter::repeat_n(expert, count));
        let group_size = if groups == 1 { width } else { format.columns.group_size };
        for (x, expert) in x.chunks(inputs).zip(expert_of_tokens) {
            let input = |column: usize| {
                let x = x[format.columns.order.as_ref().map_or(column, |order| order[column].unwrap_or(0))];
                if matches!(format.activations, Activations::Static { .. }) { x / STEP + ZERO } else { x }
            };
            let x: Vec<f32> = (0..width).map(input).collect();
            for row in expert * OUTPUTS..(expert + 1) * OUTPUTS {
                let mut sum = tables.biases[row] as f32 * tables.scales[row * groups];
                let cells = x.chunks(group_size).zip(values[row * width..][..width].chunks(group_size));
                for ((x, values), at) in cells.zip(row * groups..) {
                    let (offset, scale) = (tables.offsets[at], tables.scales[at]);
                    sum += scale * x.iter().zip(values).map(|(x, value)| x * (value + offset)).sum::<f32>();
                }
                expected.push(sum);
            }
        }

        let weight = IntUpload { stream, slots: None, dtype, layout: Layout::Nd, format: &format, experts }.build(
            rows,
            |tensor| {
                tensor.write_bytes(&tensor.dtype().encode(&values))?;
                Ok(Some(tables))
            },
        )?;
        let x = Input::Float(Tensor::from_f32(stream, &x, &[tokens, inputs], dtype)?);
        let got = match experts {
            None => weight.matmul(&x)?,
            Some(experts) => {
                let counts: Vec<_> = counts.iter().map(|&count| count as i64).collect();
                weight.grouped_matmul(version, &x, &Tensor::from_slice(stream, &counts, &[experts])?)?
            }
        };
        Ok(Difference::between(&got.to_f32()?, &expected).relative_l2())
    }

    /// At full size, since a card's workspace grows with the number of experts.
    fn plan(&self, stream: &Stream, dtype: DType, version: GroupedMatmulVersion) -> Result<()> {
        let weight =
            IntUpload { stream, slots: None, dtype, layout: Layout::Nd, format: &self.format, experts: self.experts }
                .allocate(self.rows)?;
        // A card has one kernel for up to 64 rows of each expert, and another for more.
        for rows in [1, self.experts.map_or(65, |experts| 65 * experts)] {
            let x = Input::Float(Tensor::empty(stream, &[rows, self.format.inputs.len()], dtype)?);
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
