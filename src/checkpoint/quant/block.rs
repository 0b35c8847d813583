//! Some rows of a quantised matrix, in memory.

use super::IntType;

/// Rows of two's complement integers. int4 has the low nibble first, and each row starts on a byte.
pub(crate) struct Codes {
    /// int4 or int8.
    pub int: IntType,
    pub columns: usize,
    pub bytes: Vec<u8>,
}

impl Codes {
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.bytes.chunks_exact(self.int.bytes(self.columns))
    }

    /// Each row's sum.
    pub fn sums(&self) -> impl Iterator<Item = i64> {
        self.rows().map(|row| (0..self.columns).map(|column| i64::from(self.value(row, column))).sum())
    }

    /// Rows of `columns` values, each either `Ok(one of these columns)` or `Err(a value)` as `pick(row, column)` says.
    pub fn rearranged(&self, columns: usize, pick: impl Fn(usize, usize) -> Result<usize, i8>) -> Self {
        let mut bytes = Vec::with_capacity(self.rows().len() * self.int.bytes(columns));
        for (index, row) in self.rows().enumerate() {
            let value = |column| pick(index, column).map_or_else(|fill| fill, |from| self.value(row, from)) as u8;
            if self.int == IntType::Int8 {
                bytes.extend((0..columns).map(value));
            } else {
                let high = |column| if column < columns { value(column) << 4 } else { 0 };
                bytes.extend((0..columns).step_by(2).map(|column| value(column) & 0xF | high(column + 1)));
            }
        }
        Self { int: self.int, columns, bytes }
    }

    fn value(&self, row: &[u8], column: usize) -> i8 {
        match self.int {
            IntType::Int8 => row[column] as i8,
            _ => (row[column / 2] << (4 - column % 2 * 4)) as i8 >> 4,
        }
    }
}

/// What a statically quantised input needs for each row: `y = (xq · values + bias) * scale`.
pub(crate) struct Calibration {
    pub scales: Vec<f32>,
    /// For the whole row, whichever columns were read. It undoes the input's offset, and may hold the layer's bias.
    pub biases: Vec<i32>,
}

pub(crate) struct Block {
    pub codes: Codes,
    /// Groups in a whole row.
    pub groups: usize,
    /// `[rows, groups]`
    pub scales: Vec<f32>,
    /// `[rows, groups]`, if the form has them.
    pub zero_points: Option<Vec<i8>>,
    /// Present if the activations are static.
    pub calibration: Option<Calibration>,
}

impl Block {
    pub fn scale(&self, row: usize, group: usize) -> f32 {
        self.scales[row * self.groups + group]
    }

    pub fn zero_point(&self, row: usize, group: usize) -> i8 {
        self.zero_points.as_ref().map_or(0, |zero_points| zero_points[row * self.groups + group])
    }

    /// `groups` has the group of each column that was read.
    pub(super) fn dequantize(&self, groups: &[usize]) -> Vec<f32> {
        let mut weights = Vec::with_capacity(self.codes.rows().len() * groups.len());
        for (index, row) in self.codes.rows().enumerate() {
            weights.extend(groups.iter().enumerate().map(|(column, &group)| {
                let steps = i16::from(self.codes.value(row, column)) - i16::from(self.zero_point(index, group));
                f32::from(steps) * self.scale(index, group)
            }));
        }
        weights
    }
}
