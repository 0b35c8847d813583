//! A module of integers as it lies in a file or in a caller's memory.

use std::ops::Range;

use super::scheme::WHOLE_ROW;
use super::unpack::{AWQ_ORDER, Floats, Packed, Packing, word};
use super::{Activations, Block, Calibration, Form, IntModule, IntType, Source};
use crate::checkpoint::{Error, FloatType, Result, StoredTensor};

/// The places of a module's parts. Their sizes have been checked, but nothing has been read.
pub(super) struct Parts<'a> {
    pub shape: [usize; 2],
    pub form: Form,
    pub values: Packed<'a>,
    pub scales: Scales<'a>,
    pub zeros: Zeros<'a>,
    pub column_groups: Option<StoredTensor<'a>>,
    /// A static input's scale and offset.
    pub input: Option<(StoredTensor<'a>, Option<StoredTensor<'a>>)>,
}

#[derive(Clone, Copy)]
pub(super) enum Scales<'a> {
    /// `[outputs, groups]`
    ByRow(Floats<'a>),
    /// `[groups, outputs]`
    ByGroup(Floats<'a>),
    /// For each row, the weight's scale times the input's, at every `step`th place; and an i32 to add to the sums.
    Calibrated { products: Floats<'a>, step: usize, biases: &'a [u8] },
}

/// All but `Signed` hold the zero point plus half the range, in fields packed along the outputs.
#[derive(Clone, Copy)]
pub(super) enum Zeros<'a> {
    None,
    /// Floats whose sign is disputed, so that only zeros can be trusted.
    MustBeZero(StoredTensor<'a>),
    /// Bytes `[outputs, groups]`.
    Signed(&'a [u8]),
    /// Words `[outputs / fields, groups]`.
    Compressed(&'a [u8]),
    /// Words `[groups, outputs / fields]`.
    Gptq {
        words: &'a [u8],
        less_one: bool,
    },
    /// Words `[groups, outputs / 8]` in [`AWQ_ORDER`].
    Awq(&'a [u8]),
}

/// Rows as [`PackedRows`](crate::layers::PackedRows) describes them, whose sizes the caller has checked.
pub(crate) fn raw_rows<'a>(int: IntType, shape: [usize; 2], bytes: &'a [u8], scales: &'a [f32]) -> IntModule<'a> {
    let packing = if int == IntType::Int8 { Packing::Signed } else { Packing::Offset };
    let form = Form { int, group: WHOLE_ROW, zero_points: false, activations: Activations::Float };
    let parts = Parts {
        shape,
        form,
        values: Packed { bytes, stride: int.bytes(shape[1]), packing, int },
        scales: Scales::ByRow(Floats { bytes: bytemuck::cast_slice(scales), float: FloatType::F32 }),
        zeros: Zeros::None,
        column_groups: None,
        input: None,
    };
    IntModule { shape, form, column_groups: None, source: Some(Box::new(parts)) }
}

impl<'a> Parts<'a> {
    /// Reads the small tensors that settle the module's form.
    pub fn into_module(mut self) -> Result<IntModule<'a>> {
        if let Some((scale, offset)) = self.input {
            let offset = offset.map_or(Ok(0.0), |offset| scalar(offset, |value| value.abs() <= 1024.0))?;
            let scale = scalar(scale, |value| value.is_normal() && value > 0.0)?;
            self.form.activations = Activations::Static { scale, offset };
        }
        self.form.zero_points = match self.zeros {
            Zeros::None => false,
            Zeros::MustBeZero(offsets) if offsets.is_all_zero() => false,
            Zeros::MustBeZero(offsets) => {
                let fix = "msModelSlim and the card's operators disagree on its sign, so use a symmetric checkpoint";
                return Err(Error::unsupported(offsets.file(), format!("the non-zero {}", offsets.name()), fix));
            }
            // GPTQ stores zero points for symmetric weights too: half the range, in every field.
            Zeros::Gptq { words, less_one } => {
                let ones = u32::MAX / ((1 << self.form.int.bits()) - 1);
                let symmetric = (ones << (self.form.int.bits() - 1)) - if less_one { ones } else { 0 };
                words.as_chunks().0.iter().any(|&word| word != symmetric.to_le_bytes())
            }
            _ => (0..self.groups()).any(|group| (0..self.shape[0]).any(|row| self.zero_point(row, group) != 0)),
        };
        let column_groups = self.column_groups.map(|groups| self.reordered(groups)).transpose()?.flatten();
        Ok(IntModule { shape: self.shape, form: self.form, column_groups, source: Some(Box::new(self)) })
    }

    fn groups(&self) -> usize {
        self.shape[1].div_ceil(self.form.group)
    }

    /// `None` if the columns are in the order of their groups.
    fn reordered(&self, tensor: StoredTensor) -> Result<Option<Vec<u32>>> {
        let groups: Vec<_> = (0..self.shape[1]).map(|column| word(tensor.bytes(), column)).collect();
        if let Some(&group) = groups.iter().find(|&&group| group as usize >= self.groups()) {
            let problem = format!("has group {} in {}, but {} groups", group as i32, tensor.name(), self.groups());
            return Err(Error::bad_file(tensor.file(), problem, crate::checkpoint::files::DOWNLOAD_AGAIN));
        }
        let mut runs = groups.chunks(self.form.group).zip(0..);
        Ok((!runs.all(|(run, index)| run.iter().all(|&group| group == index))).then_some(groups))
    }

    fn zero_point(&self, row: usize, group: usize) -> i8 {
        let bits = self.form.int.bits();
        let mask = (1 << bits) - 1;
        let fields = 32 / bits;
        let by_group = group * self.shape[0].div_ceil(fields) + row / fields;
        let (word, field) = match self.zeros {
            Zeros::None | Zeros::MustBeZero(_) => return 0,
            Zeros::Signed(bytes) => return bytes[row * self.groups() + group] as i8,
            Zeros::Compressed(words) => (word(words, row / fields * self.groups() + group), row % fields),
            // The ones were subtracted from the whole word, so a zero point of 0 has borrowed from its neighbour.
            Zeros::Gptq { words, less_one } => {
                (word(words, by_group).wrapping_add(if less_one { u32::MAX / mask } else { 0 }), row % fields)
            }
            Zeros::Awq(words) => {
                (word(words, by_group), AWQ_ORDER.iter().take_while(|&&output| output != row % 8).count())
            }
        };
        (word >> (field * bits) & mask).wrapping_sub(1 << (bits - 1)) as i8
    }

    fn scale(&self, row: usize, group: usize, groups: usize) -> f32 {
        match (self.scales, self.form.activations) {
            (Scales::ByRow(scales), _) => scales.get(row * groups + group),
            (Scales::ByGroup(scales), _) => scales.get(group * self.shape[0] + row),
            (Scales::Calibrated { products, step, .. }, Activations::Static { scale, .. }) => {
                products.get(row * step) / scale
            }
            (Scales::Calibrated { .. }, _) => unreachable!("a calibrated module has a static input"),
        }
    }

    fn calibration(&self, rows: Range<usize>) -> Option<Calibration> {
        let Activations::Static { scale, offset } = self.form.activations else { return None };
        if let Scales::Calibrated { products, step, biases } = self.scales {
            let scales = rows.clone().map(|row| products.get(row * step)).collect();
            return Some(Calibration { scales, biases: rows.map(|row| word(biases, row) as i32).collect() });
        }
        let whole_rows = self.values.read(rows.clone(), 0..self.shape[1]);
        Some(Calibration {
            scales: rows.map(|row| self.scale(row, 0, self.groups()) * scale).collect(),
            biases: whole_rows.sums().map(|sum| (-f64::from(offset) * sum as f64).round() as i32).collect(),
        })
    }
}

impl Source for Parts<'_> {
    fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Block> {
        let groups = self.groups();
        let places = || rows.clone().flat_map(|row| (0..groups).map(move |group| (row, group)));
        let zero_points = || places().map(|(row, group)| self.zero_point(row, group)).collect();
        Ok(Block {
            codes: self.values.read(rows.clone(), columns),
            groups,
            scales: places().map(|(row, group)| self.scale(row, group, groups)).collect(),
            zero_points: self.form.zero_points.then(zero_points),
            calibration: self.calibration(rows.clone()),
        })
    }
}

/// The one number in a float or int8 tensor.
fn scalar(tensor: StoredTensor, is_sound: impl Fn(f32) -> bool) -> Result<f32> {
    let value = match tensor.float_type() {
        Ok(float) => Floats { bytes: tensor.bytes(), float }.get(0),
        Err(_) => f32::from(tensor.bytes()[0] as i8),
    };
    let unsound = || Error::bad_file(tensor.file(), format!("has {value} as {}", tensor.name()), "calibrate it again");
    is_sound(value).then_some(value).ok_or_else(unsound)
}
