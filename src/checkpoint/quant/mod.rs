//! Quantised checkpoints, each linear module presented in one form whatever tool wrote it.
//!
//! A [`Scheme`] is what the config files say. Whether a module is quantised is decided from its tensors, because
//! configs list their exceptions unreliably. A [`Quantized`] module reads any block of rows and columns on demand.

mod auto_round;
mod block;
mod compressed;
mod fp8;
mod modelslim;
mod names;
mod reorder;
mod scheme;
mod source;
mod stored;
#[cfg(test)]
pub(crate) mod tests;
pub(super) mod unpack;

use std::ops::Range;

pub(crate) use block::{Block, Calibration, Codes};
pub(crate) use fp8::Fp8Module;
pub(crate) use scheme::Scheme;
pub(crate) use source::raw_rows;
pub(super) use stored::Stored;

use super::Result;
use super::module::{Module, Role};

/// Weights that share a scale in the int4 that this crate makes: the smallest group that CANN's operators take.
pub(super) const INT4_GROUP: usize = 32;

/// The width of a quantised weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IntType {
    /// -2 to 1.
    Int2,
    /// -8 to 7.
    Int4,
    /// -128 to 127.
    Int8,
}

impl IntType {
    /// Bits per weight.
    pub const fn bits(self) -> usize {
        match self {
            Self::Int2 => 2,
            Self::Int4 => 4,
            Self::Int8 => 8,
        }
    }

    fn from_bits(bits: usize) -> Option<Self> {
        [Self::Int2, Self::Int4, Self::Int8].into_iter().find(|int| int.bits() == bits)
    }

    /// The type that it is read as: no card has one narrower than int4.
    pub(crate) const fn widened(self) -> Self {
        if matches!(self, Self::Int8) { Self::Int8 } else { Self::Int4 }
    }

    /// The bytes that `count` weights fill.
    pub(crate) const fn bytes(self, count: usize) -> usize {
        (count * self.bits()).div_ceil(8)
    }
}

/// What a module's input is meant to be turned into before the product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Activations {
    Float,
    /// int8, with a scale for each token taken from its values.
    Dynamic,
    /// int8, as `round(x / scale + offset)`.
    Static {
        scale: f32,
        offset: f32,
    },
}

/// How a module of integers is quantised: `weight = (value - zero point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Form {
    pub int: IntType,
    /// The columns that share a scale. With one scale per row, it is the row's length or more.
    pub group: usize,
    pub zero_points: bool,
    pub activations: Activations,
}

impl Form {
    /// What `module` becomes when a float model is quantised to `int`, unless it stays in float.
    pub(super) fn quantizing(module: &Module, int: IntType) -> Option<Self> {
        let is_int4 = match module.role {
            // The device holds the last of these as floats, so quantising it would only lose precision.
            Role::Embedding | Role::Router | Role::LatentUp => return None,
            Role::Head => false,
            // compressed-tensors has no partial groups.
            Role::Projection | Role::Expert => int == IntType::Int4 && module.shape[1].is_multiple_of(INT4_GROUP),
        };
        let (int, group) = if is_int4 { (IntType::Int4, INT4_GROUP) } else { (IntType::Int8, scheme::WHOLE_ROW) };
        Some(Self { int, group, zero_points: false, activations: Activations::Float })
    }
}

/// Where a module's integers come from: a file, a caller's memory or a quantiser.
pub(crate) trait Source: Sync {
    /// The values in `rows` and `columns`, with the scales and zero points of *all* groups of those rows.
    fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Block>;
}

/// A matrix `[outputs, inputs]` of signed integers.
pub(crate) struct IntModule<'a> {
    pub shape: [usize; 2],
    pub form: Form,
    /// Each column's group, if that is not `column / form.group` (act-order).
    pub column_groups: Option<Vec<u32>>,
    /// `None` if only the config is at hand.
    pub source: Option<Box<dyn Source + 'a>>,
}

impl IntModule<'_> {
    pub fn group_of(&self, column: usize) -> usize {
        self.column_groups.as_ref().map_or(column / self.form.group, |groups| groups[column] as usize)
    }

    /// As [`Source::read`], for a module that has a source.
    pub fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Block> {
        self.source.as_ref().expect("a module without values is only allocated").read(rows, columns)
    }
}

/// A quantised linear module.
pub(crate) enum Quantized<'a> {
    Int(IntModule<'a>),
    Fp8(Fp8Module<'a>),
}

impl Quantized<'_> {
    /// The weights in `rows` and `columns` as floats, row by row.
    pub fn dequantize(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<f32>> {
        match self {
            Self::Int(module) => {
                let groups: Vec<_> = columns.clone().map(|column| module.group_of(column)).collect();
                Ok(module.read(rows, columns)?.dequantize(&groups))
            }
            Self::Fp8(module) => Ok(module.dequantize(rows, columns)),
        }
    }
}
