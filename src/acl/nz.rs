//! FRACTAL_NZ, the tiled layout in which a card's cube cores read a weight without rearranging it.
//!
//! A matrix `[k, n]` is stored as `[n / c, k / 16, 16, c]`, where `c` elements fill 32 bytes. So each strip of `c` rows of
//! a checkpoint's `[n, k]` stays where it is, transposed, and the host can tile a weight as it streams past.

use super::error::{Result, require};
use super::tensor::Dims;
use super::{DType, Stream, Tensor};

const TILE_ROWS: usize = 16;
const TILE_ROW_BYTES: usize = 32;

/// How the elements of a weight lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    /// Row-major, as in checkpoints.
    Nd,
    Nz,
}

impl Layout {
    /// Whether a weight of these dimensions is made of whole tiles, and so takes the same memory in either layout.
    pub(crate) fn can_tile(dtype: DType, [outputs, inputs]: [usize; 2]) -> bool {
        matches!(dtype, DType::Bf16 | DType::F16 | DType::I8)
            && outputs.min(inputs) > 0
            && inputs.is_multiple_of(TILE_ROWS)
            && outputs.is_multiple_of(TILE_ROW_BYTES / dtype.size())
    }
}

impl Tensor {
    /// Like [`resident`](Self::resident), for a weight `[.., outputs, inputs]`. Whatever its layout, a
    /// [`Writer`](super::Writer) takes its rows in order, and the products take it or its transpose.
    pub(crate) fn weight(stream: &Stream, shape: &[usize], dtype: DType, layout: Layout) -> Result<Self> {
        match (layout, shape) {
            (Layout::Nz, &[ref experts @ .., outputs, inputs]) => {
                let stored = Self::resident(stream, &[experts, &[inputs, outputs]].concat(), dtype)?;
                stored.into_nz()?.transpose(experts.len(), experts.len() + 1)
            }
            _ => Self::resident(stream, shape, dtype),
        }
    }

    pub(crate) fn layout(&self) -> Layout {
        if self.is_nz { Layout::Nz } else { Layout::Nd }
    }

    /// The memory of this `[.., k, n]`, read as tiles.
    pub(super) fn into_nz(mut self) -> Result<Self> {
        self.tiled_shape()?;
        self.is_nz = true;
        Ok(self)
    }

    /// The storage shape of this `[.., k, n]` in FRACTAL_NZ.
    pub(super) fn tiled_shape(&self) -> Result<Dims> {
        let (experts, &[k, n]) = self.shape().split_last_chunk().unwrap_or((&[], &[0, 0]));
        require!(
            Layout::can_tile(self.dtype(), [n, k]) && self.is_contiguous() && self.offset() == 0,
            "{self} cannot be in FRACTAL_NZ, which takes whole tiles of 16-bit floats or of i8"
        );
        let width = TILE_ROW_BYTES / self.dtype().size();
        Ok(experts.iter().copied().chain([n / width, k / TILE_ROWS, TILE_ROWS, width]).collect())
    }
}

/// Turns the rows of a weight into its tiles, a strip at a time.
pub(super) struct Tiler {
    /// One row of a tile for each input.
    strip: Vec<[u8; TILE_ROW_BYTES]>,
    /// The bytes of an element.
    size: usize,
    /// The elements in the strip so far.
    filled: usize,
}

impl Tiler {
    /// For the tiled `[.., outputs, inputs]`, and the same as it is stored.
    pub(super) fn of(weight: &Tensor) -> Result<(Self, Tensor)> {
        let last = weight.shape().len() - 1;
        let strip = vec![[0; TILE_ROW_BYTES]; weight.shape()[last]];
        Ok((Self { strip, size: weight.dtype().size(), filled: 0 }, weight.transpose(last - 1, last)?))
    }

    /// Takes the next elements, and calls `send` with each strip that they complete.
    pub(super) fn put(&mut self, mut bytes: &[u8], mut send: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        require!(bytes.len().is_multiple_of(self.size), "a tiled weight must be written in whole elements");
        let inputs = self.strip.len();
        while !bytes.is_empty() {
            let (row, column) = (self.filled / inputs, self.filled % inputs);
            let (run, rest) = bytes.split_at(bytes.len().min((inputs - column) * self.size));
            match self.size {
                1 => scatter::<1>(run, row, &mut self.strip[column..]),
                _ => scatter::<2>(run, row, &mut self.strip[column..]),
            }
            (bytes, self.filled) = (rest, self.filled + run.len() / self.size);
            if self.filled * self.size == inputs * TILE_ROW_BYTES {
                self.filled = 0;
                send(self.strip.as_flattened())?;
            }
        }
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.filled == 0
    }
}

/// Puts each element of `run` at place `index` of a tile's row.
fn scatter<const SIZE: usize>(run: &[u8], index: usize, tile_rows: &mut [[u8; TILE_ROW_BYTES]]) {
    for (tile_row, element) in tile_rows.iter_mut().zip(run.as_chunks::<SIZE>().0) {
        tile_row.as_chunks_mut::<SIZE>().0[index] = *element;
    }
}

#[cfg(test)]
mod tests {
    use safetensors::SafeTensors;

    use super::*;
    use crate::acl::{Device, DeviceSpec, Writer};

    /// These vectors also hold, as `rows`, the weight that Huawei's function tiled.
    #[test]
    fn rows_in_pieces_of_any_length_become_huaweis_tiles() {
        let stream = Stream::new(&Device::open(DeviceSpec::Cpu).unwrap()).unwrap();
        for (operator, name, dtype) in [
            ("aclnnMatmulWeightNz.bf16", "mat2", DType::Bf16),
            ("aclnnGroupedMatmulWeightNz.quant-w8a8-per-token", "weight.0", DType::I8),
        ] {
            let file = std::fs::read(format!("test-data/vectors/{operator}.safetensors")).unwrap();
            let file = SafeTensors::deserialize(&file).unwrap();
            let (rows, tiles) = (file.tensor("rows").unwrap(), file.tensor(name).unwrap());
            let weight = Tensor::weight(&stream, rows.shape(), dtype, Layout::Nz).unwrap();
            let mut writer = Writer::new(&weight).unwrap();
            rows.data().chunks(150).for_each(|piece| writer.put(piece).unwrap());
            writer.finish().unwrap();
            let stored = Tiler::of(&weight).unwrap().1;
            assert_eq!(stored.tiled_shape().unwrap()[..], *tiles.shape());
            assert_eq!(stored.to_bytes().unwrap(), tiles.data());
            assert!(weight.write_bytes(&[rows.data(), &[0, 0]].concat()).is_err());
        }
    }
}
