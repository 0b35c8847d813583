//! What the sampler's operators take besides logits: constants, and arrays that travel in one upload.

use std::ops::Range;

use crate::acl::{DType, Result, Stream, Tensor, allocated_bytes};
use crate::weights::Share;

/// Arrays of i32 and f32, each starting on 64 bytes as it would in an allocation of its own.
#[derive(Default)]
pub(super) struct Arrays(Vec<i32>);

/// Where one of the [`Arrays`] lies.
pub(super) struct Slot(Range<usize>, DType);

impl Arrays {
    pub fn ints(&mut self, values: impl IntoIterator<Item = i32>) -> Slot {
        let start = self.0.len().next_multiple_of(16);
        self.0.resize(start, 0);
        self.0.extend(values);
        Slot(start..self.0.len(), DType::I32)
    }

    pub fn floats(&mut self, values: impl IntoIterator<Item = f32>) -> Slot {
        Slot(self.ints(values.into_iter().map(|value| value.to_bits() as i32)).0, DType::F32)
    }

    pub fn upload(&self, stream: &Stream) -> Result<Tensor> {
        Tensor::from_slice(stream, &self.0, &[self.0.len()])
    }
}

impl Slot {
    /// As `[len]`.
    pub fn of(&self, uploaded: &Tensor) -> Result<Tensor> {
        uploaded.narrow(0, self.0.start, self.0.len())?.view_as(self.1)
    }

    /// As `[len, 1]`.
    pub fn column_of(&self, uploaded: &Tensor) -> Result<Tensor> {
        self.of(uploaded)?.reshape(&[self.0.len(), 1])
    }
}

/// Single values, of f32 unless their names say otherwise, and the positions of a row.
#[derive(Debug)]
pub(super) struct Constants {
    pub zero: Tensor,
    pub one: Tensor,
    pub minus_one: Tensor,
    pub infinity: Tensor,
    pub minus_infinity: Tensor,
    /// The id of this rank's first token.
    pub first_id: Tensor,
    pub int_zero: Tensor,
    pub int_one: Tensor,
    positions: Tensor,
}

impl Constants {
    pub fn bytes(vocab_size: usize) -> usize {
        allocated_bytes((vocab_size + 8 * 16) * size_of::<f32>())
    }

    pub fn new(stream: &Stream, vocab: Share) -> Result<Self> {
        let mut arrays = Arrays::default();
        let floats = [0.0, 1.0, -1.0, f32::INFINITY, f32::NEG_INFINITY, vocab.start as f32].map(|x| arrays.floats([x]));
        let ints = [0, 1].map(|value| arrays.ints([value]));
        let positions = arrays.floats((0..vocab.whole).map(|position| position as f32));
        let table = Tensor::resident(stream, &[arrays.0.len()], DType::I32)?;
        table.write(&arrays.0)?;
        Ok(Self {
            zero: floats[0].of(&table)?,
            one: floats[1].of(&table)?,
            minus_one: floats[2].of(&table)?,
            infinity: floats[3].of(&table)?,
            minus_infinity: floats[4].of(&table)?,
            first_id: floats[5].of(&table)?,
            int_zero: ints[0].of(&table)?,
            int_one: ints[1].of(&table)?,
            positions: positions.of(&table)?,
        })
    }

    /// 0, 1, 2 and so on along a row of `matrix`.
    pub fn positions(&self, matrix: &Tensor) -> Result<Tensor> {
        self.positions.narrow(0, 0, matrix.shape()[1])
    }
}
