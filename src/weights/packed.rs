//! Integer weights on the device, and the operators that multiply by them.

use super::plan::{Plan, Role};
use super::stack::{Piece, chunks};
use crate::Result;
use crate::acl::ops::{self, GroupedMatmulVersion, QuantisedRows, QuantisedWeight, Routed, RowForm};
use crate::acl::{self, DType, Stream, Tensor, Writer};
use crate::checkpoint::IntType;
use crate::checkpoint::quant::{Activations, Block};
use crate::error::ensure;

/// One matrix, or the same one of every expert.
#[derive(Clone, Debug)]
pub(crate) struct Packed {
    inputs: usize,
    /// Puts the input's columns in the weight's order. Padding repeats the first, and meets weights of zero.
    order: Option<Tensor>,
    product: Product,
}

#[derive(Clone, Debug)]
enum Product {
    WeightOnly(QuantisedWeight),
    Int8 { values: Tensor, scales: Tensor, fixed: Option<FixedInput> },
}

/// A static quantisation of the input.
#[derive(Clone, Debug)]
struct FixedInput {
    factor: Tensor,
    offset: Tensor,
    bias: Option<Tensor>,
}

impl Packed {
    /// `[tokens, inputs]` to `[tokens, outputs]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = &self.ordered(x)?;
        Ok(match &self.product {
            Product::WeightOnly(weight) => ops::weight_quant_matmul(x, weight)?,
            Product::Int8 { values, scales, fixed: None } => {
                ops::quant_matmul(&ops::dynamic_quant(x)?, values, scales, None, x.dtype())?
            }
            Product::Int8 { values, scales, fixed: Some(FixedInput { factor, offset, bias }) } => {
                let rows = ops::static_quant(x, factor, Some(offset))?;
                ops::quant_matmul(&rows, values, scales, bias.as_ref(), x.dtype())?
            }
        })
    }

    /// `rows` are sorted by expert, `counts[e]` of them for expert `e`.
    pub fn forward_grouped(&self, version: GroupedMatmulVersion, rows: &Tensor, counts: &Tensor) -> Result<Tensor> {
        let rows = &self.ordered(rows)?;
        Ok(match &self.product {
            Product::WeightOnly(weights) => ops::grouped_weight_quant_matmul(rows, weights, counts, version)?,
            Product::Int8 { values, scales, .. } => {
                ops::grouped_quant_matmul(&ops::dynamic_quant(rows)?, values, scales, counts, rows.dtype(), version)?
            }
        })
    }

    /// The form in which [`forward_routed`](Self::forward_routed) is quickest.
    pub fn row_form(&self) -> RowForm {
        match (&self.product, &self.order) {
            (Product::Int8 { .. }, None) => RowForm::Int8,
            _ => RowForm::Float,
        }
    }

    /// [`forward_grouped`](Self::forward_grouped) of rows that are floats or in [`row_form`](Self::row_form).
    pub fn forward_routed(&self, version: GroupedMatmulVersion, routed: &Routed, dtype: DType) -> Result<Tensor> {
        let (Product::Int8 { values, scales, .. }, Some(row_scales)) = (&self.product, &routed.scales) else {
            return self.forward_grouped(version, &routed.rows, &routed.counts);
        };
        let rows = QuantisedRows { values: routed.rows.clone(), scales: Some(row_scales.clone()) };
        Ok(ops::grouped_quant_matmul(&rows, values, scales, &routed.counts, dtype, version)?)
    }

    fn ordered(&self, x: &Tensor) -> Result<Tensor> {
        // A card does not check the indices of a gather.
        ensure!(x.dims::<2>()?[1] == self.inputs, "the layer takes {} inputs, but was given {x}", self.inputs);
        Ok(self.order.as_ref().map_or_else(|| Ok(x.clone()), |order| ops::index_select(x, 1, order))?)
    }
}

/// Puts quantised modules on the device as a plan says.
pub(crate) struct Upload<'a> {
    pub stream: &'a Stream,
    /// That of the activations.
    pub dtype: DType,
    pub plan: &'a Plan,
    /// How many matrices the rows make up, unless they are a single one.
    pub experts: Option<usize>,
}

/// What goes with the values, for all rows so far.
#[derive(Default)]
struct Tables {
    /// `[rows, groups]`
    scales: Vec<f32>,
    /// Empty until a module has zero points.
    offsets: Vec<f32>,
    biases: Vec<i32>,
}

impl Upload<'_> {
    /// Stacks the rows of `pieces`. Modules without values are only allocated.
    pub fn run(&self, pieces: &[Piece]) -> Result<Packed> {
        let has_values = pieces.iter().all(|piece| piece.integers().source.is_some());
        self.build(pieces.iter().map(|piece| piece.outputs.len).sum(), has_values.then_some(pieces))
    }

    /// A weight of `rows` rows that holds nothing.
    pub fn allocate(&self, rows: usize) -> Result<Packed> {
        self.build(rows, None)
    }

    fn build(&self, rows: usize, pieces: Option<&[Piece]>) -> Result<Packed> {
        let plan = self.plan;
        let outputs = self.experts.map_or(vec![rows], |experts| vec![experts, rows / experts]);
        let int = if plan.int == IntType::Int8 { DType::I8 } else { DType::I4 };
        let values = Tensor::resident(self.stream, &[&outputs[..], &[plan.width()]].concat(), int)?;
        let tables = pieces.map(|pieces| self.fill(&values, pieces)).transpose()?;

        let role = if self.experts.is_some() { Role::Expert } else { Role::Single };
        let scales =
            self.table(&outputs, tables.as_ref().map(|tables| &tables.scales), plan.scale_type(role, self.dtype))?;
        let product = match plan.activations {
            Activations::Float => {
                let offsets = plan.has_offsets.then(|| self.offsets(&outputs, tables.as_ref())).transpose()?;
                Product::WeightOnly(match plan.columns.groups.len() {
                    1 => QuantisedWeight::per_channel(&values, &scales, offsets.as_ref())?,
                    _ => QuantisedWeight::per_group(&values, &scales, offsets.as_ref(), plan.columns.group_size)?,
                })
            }
            Activations::Dynamic => Product::Int8 { values, scales, fixed: None },
            Activations::Static { scale, offset } => {
                let for_each_input = |value| {
                    self.resident(&[plan.width()], self.dtype, Some(&self.dtype.encode(&vec![value; plan.width()])))
                };
                let biases = tables.as_ref().map(|tables| bytemuck::cast_slice(&tables.biases));
                let bias = plan.adds_bias().then(|| self.resident(&outputs, DType::I32, biases)).transpose()?;
                let fixed =
                    FixedInput { factor: for_each_input(scale.recip())?, offset: for_each_input(offset)?, bias };
                Product::Int8 { values, scales, fixed: Some(fixed) }
            }
        };
        let order = plan.columns.order.as_ref().map(|order| {
            let indices: Vec<_> = order.iter().map(|column| column.unwrap_or(0) as i32).collect();
            self.resident(&[indices.len()], DType::I32, Some(bytemuck::cast_slice(&indices)))
        });
        Ok(Packed { inputs: plan.inputs.len(), order: order.transpose()?, product })
    }

    fn fill(&self, values: &Tensor, pieces: &[Piece]) -> Result<Tables> {
        let (plan, mut writer, mut tables) = (self.plan, Writer::new(values)?, Tables::default());
        let (largest_scale, mut rows) = (if self.dtype == DType::F16 { half::f16::MAX.into() } else { f32::MAX }, 0);
        for piece in pieces {
            match plan.activations {
                Activations::Static { scale, .. } => ensure!(
                    (..=largest_scale).contains(&scale.recip()),
                    "{}.input_scale is {scale}, whose reciprocal {} cannot hold; calibrate it again",
                    piece.module.path,
                    self.dtype
                ),
                _ => piece.require_no_folded_bias()?,
            }
            let earlier = tables.scales.len();
            for chunk in chunks(piece.outputs.range(), plan.inputs.len()) {
                self.put(piece.integers().read(chunk, plan.inputs.clone())?, &mut writer, &mut tables)?;
            }
            let is_sound = tables.scales[earlier..].iter().all(|scale| scale.abs() <= largest_scale);
            ensure!(
                is_sound,
                "a scale of {} is not a finite {} number; quantise it again",
                piece.module.path,
                self.dtype
            );

            writer.put(&vec![0; piece.padding() * plan.int.bytes(plan.width())])?;
            rows += piece.outputs.len;
            tables.scales.resize(rows * plan.columns.groups.len(), 0.0);
            tables.offsets.resize(usize::from(!tables.offsets.is_empty()) * tables.scales.len(), 0.0);
            tables.biases.resize(usize::from(plan.adds_bias()) * rows, 0);
        }
        writer.finish()?;
        Ok(tables)
    }

    fn put(&self, block: Block, writer: &mut Writer, tables: &mut Tables) -> acl::Result<()> {
        let (columns, block) = (&self.plan.columns, &block);
        let places =
            || (0..block.codes.rows().len()).flat_map(|row| columns.groups.iter().map(move |&group| (row, group)));
        match (&block.calibration, self.plan.activations) {
            (Some(calibration), Activations::Static { .. }) => {
                tables.scales.extend(&calibration.scales);
                tables.biases.extend(&calibration.biases);
            }
            _ => tables.scales.extend(places().map(|(row, group)| block.scale(row, group))),
        }
        if self.plan.has_offsets && block.zero_points.is_some() {
            tables.offsets.resize(tables.scales.len() - block.codes.rows().len() * columns.groups.len(), 0.0);
            // The operators add their offset.
            tables.offsets.extend(places().map(|(row, group)| f32::from(-i16::from(block.zero_point(row, group)))));
        }
        let Some(order) = &columns.order else { return writer.put(&block.codes.bytes) };
        let zero = |row, column: usize| block.zero_point(row, columns.groups[column / columns.group_size]);
        writer.put(
            &block.codes.rearranged(order.len(), |row, column| order[column].ok_or_else(|| zero(row, column))).bytes,
        )
    }

    /// The grouped operator wants offsets even for symmetric weights. Those are cleared and not uploaded, which on the
    /// CPU device leaves their pages untouched.
    fn offsets(&self, outputs: &[usize], tables: Option<&Tables>) -> acl::Result<Tensor> {
        let entries = tables.map(|tables| &tables.offsets);
        let offsets = self.table(outputs, entries.filter(|entries| !entries.is_empty()), self.dtype)?;
        if entries.is_some_and(Vec::is_empty) {
            offsets.as_strided(&[offsets.len()], &[1], 0)?.zero()?;
        }
        Ok(offsets)
    }

    /// Uploads `[rows, groups]` entries as a tensor of shape `outputs`, with an axis for groups if there are several.
    fn table(&self, outputs: &[usize], entries: Option<&Vec<f32>>, dtype: DType) -> acl::Result<Tensor> {
        let encode = |entries: &[f32]| match dtype {
            DType::I64 => entries.iter().flat_map(|scale| u64::from(scale.to_bits()).to_le_bytes()).collect(),
            _ => dtype.encode(entries),
        };
        let upload = |shape: &[usize], entries: Option<&Vec<f32>>| {
            self.resident(shape, dtype, entries.map(|entries| encode(entries)).as_deref())
        };
        match (outputs, self.plan.columns.groups.len()) {
            (_, 1) => upload(outputs, entries),
            // The grouped operator reads each expert's table group by group.
            (&[experts, rows], groups) => {
                let transposed = entries.map(|entries| {
                    let by_expert = entries.chunks(rows * groups);
                    let by_group = by_expert.flat_map(|table| (0..groups).map(move |group| &table[group..]));
                    by_group.flat_map(|from_group| from_group.iter().step_by(groups)).copied().collect()
                });
                upload(&[experts, groups, rows], transposed.as_ref())?.transpose(1, 2)
            }
            (_, groups) => upload(&[outputs[0], groups], entries),
        }
    }

    fn resident(&self, shape: &[usize], dtype: DType, bytes: Option<&[u8]>) -> acl::Result<Tensor> {
        let tensor = Tensor::resident(self.stream, shape, dtype)?;
        bytes.map_or(Ok(()), |bytes| tensor.write_bytes(bytes))?;
        Ok(tensor)
    }
}
