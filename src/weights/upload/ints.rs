//! Writes integer weights to the device, with their scales, offsets and biases.

use std::mem::discriminant;
use std::sync::LazyLock;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};

use crate::acl::ops::QuantisedWeight;
use crate::acl::{self, DType, Layout, Stream, Tensor, Writer};
use crate::checkpoint::IntType;
use crate::checkpoint::quant::{Activations, Block};
use crate::error::ensure;
use crate::weights::Quantiser;
use crate::weights::int_format::{IntFormat, Matmul};
use crate::weights::int_weight::{IntWeight, Product};
use crate::weights::piece::{Piece, chunks};
use crate::weights::slots::{Purpose, Slots};
use crate::{Error, Result};

/// Enough that threads finish together.
const CHUNKS_PER_THREAD: usize = 8;
/// On many cores, a rank holds no more unpacked chunks than this: about 64 MiB.
const MOST_CHUNKS: usize = 128;

/// Not rayon's global pool, whose threads may all be the caller's loads, each waiting for its other ranks.
fn unpackers() -> Result<&'static ThreadPool> {
    static POOL: LazyLock<std::result::Result<ThreadPool, ThreadPoolBuildError>> =
        LazyLock::new(|| ThreadPoolBuilder::new().thread_name(|index| format!("unpack-{index}")).build());
    POOL.as_ref().map_err(|error| {
        Error::Unsupported(format!(
            "cannot start the threads that unpack weights: {error}; set RAYON_NUM_THREADS lower"
        ))
    })
}

/// Puts quantised modules on the device in one format.
pub(in crate::weights) struct IntUpload<'a> {
    pub stream: &'a Stream,
    pub slots: Option<&'a Slots>,
    /// That of the activations.
    pub dtype: DType,
    /// That of the values, if their tensor is new. Only W8A8 has products by tiles.
    pub layout: Layout,
    pub format: &'a IntFormat,
    /// How many matrices the rows make up, unless they are a single one.
    pub experts: Option<usize>,
}

/// What goes with the values, for all rows so far.
#[derive(Default)]
pub(in crate::weights) struct Tables {
    /// `[rows, groups]`
    pub scales: Vec<f32>,
    /// Empty until a module has zero points.
    pub offsets: Vec<f32>,
    pub biases: Vec<i32>,
}

impl IntUpload<'_> {
    /// Stacks the rows of `pieces`.
    pub fn run(&self, pieces: &[Piece]) -> Result<IntWeight> {
        self.build(pieces.iter().map(|piece| piece.outputs.len).sum(), |values| self.fill(values, pieces).map(Some))
    }

    /// A weight of `rows` rows that holds nothing.
    pub fn allocate(&self, rows: usize) -> Result<IntWeight> {
        self.build(rows, |_| Ok(None))
    }

    /// `write` fills the values and gives their tables, or does neither.
    pub fn build(&self, rows: usize, write: impl FnOnce(&Tensor) -> Result<Option<Tables>>) -> Result<IntWeight> {
        let format = self.format;
        let outputs = self.experts.map_or(vec![rows], |experts| vec![experts, rows / experts]);
        let int = if format.int == IntType::Int8 { DType::I8 } else { DType::I4 };
        let values = self.slot(&[&outputs[..], &[format.width()]].concat(), int, self.layout)?;
        let tables = write(&values)?;

        let matmul = Matmul::of(self.experts);
        let scales =
            self.table(&outputs, tables.as_ref().map(|tables| &tables.scales), format.scale_type(matmul, self.dtype))?;
        let product = match format.activations {
            Activations::Float => {
                let offsets = format.has_offsets.then(|| self.offsets(&outputs, tables.as_ref())).transpose()?;
                Product::WeightOnly(match format.columns.groups.len() {
                    1 => QuantisedWeight::per_channel(&values, &scales, offsets.as_ref())?,
                    _ => QuantisedWeight::per_group(&values, &scales, offsets.as_ref(), format.columns.group_size)?,
                })
            }
            Activations::Dynamic => Product::Int8 { quantiser: Quantiser::Dynamic, values, scales, bias: None },
            Activations::Static { scale, offset } => {
                let for_each_input = |value, dtype: DType| {
                    self.resident(&[format.width()], dtype, Some(&dtype.encode(&vec![value; format.width()])))
                };
                let biases = tables.as_ref().map(|tables| bytemuck::cast_slice(&tables.biases));
                let bias = format.adds_bias().then(|| self.resident(&outputs, DType::I32, biases)).transpose()?;
                let for_norm = format.norm_types(self.dtype).map(|[scale_type, zero_type]| {
                    acl::Result::Ok([for_each_input(scale, scale_type)?, for_each_input(offset, zero_type)?])
                });
                let quantiser = Quantiser::Static {
                    factor: for_each_input(scale.recip(), self.dtype)?,
                    offset: for_each_input(offset, self.dtype)?,
                    for_norm: for_norm.transpose()?,
                };
                Product::Int8 { quantiser, values, scales, bias }
            }
        };
        let order = format.columns.order.as_ref().map(|order| {
            let indices: Vec<_> = order.iter().map(|column| column.unwrap_or(0) as i32).collect();
            self.resident(&[indices.len()], DType::I32, Some(bytemuck::cast_slice(&indices)))
        });
        Ok(IntWeight { inputs: format.inputs.len(), order: order.transpose()?, product })
    }

    fn fill(&self, values: &Tensor, pieces: &[Piece]) -> Result<Tables> {
        let (format, mut writer, mut tables) = (self.format, Writer::new(values)?, Tables::default());
        let (largest_scale, mut rows) = (if self.dtype == DType::F16 { half::f16::MAX.into() } else { f32::MAX }, 0);
        let mut blocks = self.blocks(pieces, unpackers()?);
        for piece in pieces {
            match format.activations {
                Activations::Static { scale, .. } => ensure!(
                    (..=largest_scale).contains(&scale.recip()),
                    "{}.input_scale is {scale}, whose reciprocal {} cannot hold; calibrate it again",
                    piece.module.path,
                    self.dtype
                ),
                _ => piece.require_no_folded_bias()?,
            }
            let earlier = tables.scales.len();
            for block in blocks.by_ref().take(chunks(piece.outputs.range(), format.inputs.len()).count()) {
                self.put(block?, &mut writer, &mut tables)?;
            }
            let is_sound = tables.scales[earlier..].iter().all(|scale| scale.abs() <= largest_scale);
            ensure!(
                is_sound,
                "a scale of {} is not a finite {} number; quantise it again",
                piece.module.path,
                self.dtype
            );

            writer.put(&vec![0; piece.padding() * format.int.bytes(format.width())])?;
            rows += piece.outputs.len;
            tables.scales.resize(rows * format.columns.groups.len(), 0.0);
            tables.offsets.resize(usize::from(!tables.offsets.is_empty()) * tables.scales.len(), 0.0);
            tables.biases.resize(usize::from(format.adds_bias()) * rows, 0);
        }
        writer.finish()?;
        Ok(tables)
    }

    /// Every chunk of every piece, in order. All cores unpack or quantise a few at a time.
    fn blocks(&self, pieces: &[Piece], pool: &ThreadPool) -> impl Iterator<Item = Result<Block>> {
        let inputs = &self.format.inputs;
        let mut jobs = pieces
            .iter()
            .flat_map(|piece| chunks(piece.outputs.range(), inputs.len()).map(|rows| (piece.integers(), rows)));
        let next_few = move || {
            let few =
                Vec::from_iter(jobs.by_ref().take(MOST_CHUNKS.min(CHUNKS_PER_THREAD * pool.current_num_threads())));
            let read = few.into_par_iter().map(|(module, rows)| Ok(module.read(rows, inputs.clone())?));
            Some(pool.install(|| read.collect::<Vec<_>>())).filter(|blocks| !blocks.is_empty())
        };
        std::iter::from_fn(next_few).flatten()
    }

    fn put(&self, block: Block, writer: &mut Writer, tables: &mut Tables) -> acl::Result<()> {
        let (columns, block) = (&self.format.columns, &block);
        let cells =
            || (0..block.codes.rows().len()).flat_map(|row| columns.groups.iter().map(move |&group| (row, group)));
        match (&block.calibration, self.format.activations) {
            (Some(calibration), Activations::Static { .. }) => {
                tables.scales.extend(&calibration.scales);
                tables.biases.extend(&calibration.biases);
            }
            _ => tables.scales.extend(cells().map(|(row, group)| block.scale(row, group))),
        }
        if self.format.has_offsets && block.zero_points.is_some() {
            tables.offsets.resize(tables.scales.len() - block.codes.rows().len() * columns.groups.len(), 0.0);
            // The operators add their offset.
            tables.offsets.extend(cells().map(|(row, group)| f32::from(-i16::from(block.zero_point(row, group)))));
        }
        let Some(order) = &columns.order else { return writer.put(&block.codes.bytes) };
        let zero = |row, column: usize| block.zero_point(row, columns.groups[column / columns.group_size]);
        writer.put(
            &block.codes.rearranged(order.len(), |row, column| order[column].ok_or_else(|| zero(row, column))).bytes,
        )
    }

    /// The grouped operator wants offsets even for symmetric weights. Those are cleared and not uploaded, which on the
    /// CPU device leaves their pages untouched.
    fn offsets(&self, outputs: &[usize], tables: Option<&Tables>) -> Result<Tensor> {
        let entries = tables.map(|tables| &tables.offsets);
        let offsets = self.table(outputs, entries.filter(|entries| !entries.is_empty()), self.dtype)?;
        if entries.is_some_and(Vec::is_empty) {
            offsets.as_strided(&[offsets.len()], &[1], 0)?.zero()?;
        }
        Ok(offsets)
    }

    /// Uploads `[rows, groups]` entries as a tensor of shape `outputs`, with an axis for groups if there are several.
    fn table(&self, outputs: &[usize], entries: Option<&Vec<f32>>, dtype: DType) -> Result<Tensor> {
        let encode = |entries: &[f32]| match dtype {
            DType::I64 => entries.iter().flat_map(|scale| u64::from(scale.to_bits()).to_le_bytes()).collect(),
            _ => dtype.encode(entries),
        };
        let upload = |shape: &[usize], entries: Option<&Vec<f32>>| {
            self.resident(shape, dtype, entries.map(|entries| encode(entries)).as_deref())
        };
        let table = match (outputs, self.format.columns.groups.len()) {
            (_, 1) => upload(outputs, entries),
            // The grouped operator reads each expert's table group by group.
            (&[experts, rows], groups) => {
                let by_group = |table: &[f32]| {
                    let mut transposed = Vec::with_capacity(table.len());
                    (0..groups).for_each(|group| transposed.extend(table.chunks_exact(groups).map(|row| row[group])));
                    encode(&transposed)
                };
                let pool = unpackers()?;
                let by_expert = |all: &[f32]| all.par_chunks(rows * groups).map(by_group).collect::<Vec<_>>();
                let bytes = entries.map(|all| pool.install(|| by_expert(all)).concat());
                self.resident(&[experts, groups, rows], dtype, bytes.as_deref())?.transpose(1, 2)
            }
            (_, groups) => upload(&[outputs[0], groups], entries),
        };
        Ok(table?)
    }

    fn resident(&self, shape: &[usize], dtype: DType, bytes: Option<&[u8]>) -> acl::Result<Tensor> {
        let tensor = self.slot(shape, dtype, Layout::Nd)?;
        bytes.map_or(Ok(()), |bytes| tensor.write_bytes(bytes))?;
        Ok(tensor)
    }

    fn slot(&self, shape: &[usize], dtype: DType, layout: Layout) -> acl::Result<Tensor> {
        let (activations, group_size) = (discriminant(&self.format.activations), self.format.columns.group_size);
        let allocate = || Tensor::weight(self.stream, shape, dtype, layout);
        Slots::take(self.slots, Purpose::Ints { activations, group_size }, allocate)
    }
}
