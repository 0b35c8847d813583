//! A module with its output rows in another order. Scales go with their rows, so no weight changes.

use std::ops::Range;
use std::sync::Arc;

use super::{Block, Calibration, Codes, IntModule, Quantized, Source};
use crate::checkpoint::Result;

impl Quantized<'_> {
    /// The module whose row `r` is row `order[r]` of this one.
    pub fn reordered(self, order: Arc<[usize]>) -> Self {
        match self {
            Self::Int(module) => {
                let source = module.source.map(|stored| Box::new(Reordered { stored, order }) as _);
                Self::Int(IntModule { source, ..module })
            }
            Self::Fp8(module) => Self::Fp8(module.reordered(order)),
        }
    }
}

struct Reordered<'a> {
    stored: Box<dyn Source + 'a>,
    order: Arc<[usize]>,
}

impl Source for Reordered<'_> {
    /// Reads all rows from the first that is wanted to the last, since some packings are slow to read row by row.
    fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Block> {
        let wanted = &self.order[rows];
        let first = wanted.iter().copied().min().unwrap_or(0);
        let end = wanted.iter().max().map_or(first, |last| last + 1);
        let Block { codes, groups, scales, zero_points, calibration } = self.stored.read(first..end, columns)?;
        let rows: Vec<_> = wanted.iter().map(|row| row - first).collect();
        Ok(Block {
            codes: Codes { bytes: pick(&codes.bytes, codes.int.bytes(codes.columns), &rows), ..codes },
            groups,
            scales: pick(&scales, groups, &rows),
            zero_points: zero_points.map(|zero_points| pick(&zero_points, groups, &rows)),
            calibration: calibration.map(|Calibration { scales, biases }| Calibration {
                scales: pick(&scales, 1, &rows),
                biases: pick(&biases, 1, &rows),
            }),
        })
    }
}

fn pick<T: Copy>(matrix: &[T], width: usize, rows: &[usize]) -> Vec<T> {
    let mut picked = Vec::with_capacity(rows.len() * width);
    rows.iter().for_each(|row| picked.extend_from_slice(&matrix[row * width..][..width]));
    picked
}
