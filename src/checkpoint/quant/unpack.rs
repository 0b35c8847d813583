//! The ways in which files pack integers and lay out scales, each read as rows.

use std::ops::Range;

use half::{bf16, f16};

use super::{Codes, IntType};
use crate::checkpoint::FloatType;

/// The output that each nibble of an AWQ word belongs to, from the lowest up.
pub(super) const AWQ_ORDER: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];
/// Reading starts at a multiple of this many columns, which is a whole word in every packing.
const WORD_COLUMNS: usize = 16;
/// Words in a cache line. A transposition takes this many from each stored row at a time.
const TILE: usize = 16;

/// How the values of a matrix `[outputs, inputs]` lie in a file. Fields fill a byte or word from the lowest bits up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::checkpoint) enum Packing {
    /// Rows of two's complement bytes.
    Signed,
    /// Rows of fields that hold the value plus half the range.
    Offset,
    /// Words `[inputs / fields, outputs]` of offset fields.
    Gptq,
    /// Words `[inputs, outputs / 8]` of offset nibbles in [`AWQ_ORDER`].
    Awq,
    /// Bytes `[outputs / 2, inputs]` of two's complement nibbles, the even output's in the low one.
    RowPairs,
}

#[derive(Clone, Copy)]
pub(in crate::checkpoint) struct Packed<'a> {
    pub bytes: &'a [u8],
    /// Bytes in a stored row.
    pub stride: usize,
    pub packing: Packing,
    pub int: IntType,
}

impl Packed<'_> {
    pub fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Codes {
        let skipped = columns.start % WORD_COLUMNS;
        let codes = self.read_from_word(rows, columns.start - skipped..columns.end);
        if skipped == 0 { codes } else { codes.rearranged(columns.len(), |_, column| Ok(column + skipped)) }
    }

    fn read_from_word(&self, rows: Range<usize>, columns: Range<usize>) -> Codes {
        let span = self.int.bytes(columns.start)..self.int.bytes(columns.end);
        let mut bytes = vec![0; rows.len() * span.len()];
        match self.packing {
            Packing::Signed | Packing::Offset => {
                for (row, out) in rows.zip(bytes.chunks_exact_mut(span.len())) {
                    out.copy_from_slice(&self.stored_row(row)[span.clone()]);
                }
            }
            Packing::Gptq => self.transpose_words(rows, span.clone(), &mut bytes),
            Packing::Awq => self.transpose_nibbles(rows, columns.clone(), &mut bytes),
            Packing::RowPairs => {
                for (row, out) in rows.zip(bytes.chunks_exact_mut(span.len())) {
                    let nibble = |byte: &u8| byte >> (row % 2 * 4) & 0xF;
                    for (out, pair) in out.iter_mut().zip(self.stored_row(row / 2)[columns.clone()].chunks(2)) {
                        *out = nibble(&pair[0]) | pair.get(1).map_or(0, nibble) << 4;
                    }
                }
            }
        }
        // Subtracting half the range flips a field's top bit.
        match self.int {
            _ if matches!(self.packing, Packing::Signed | Packing::RowPairs) => {}
            IntType::Int8 => bytes.iter_mut().for_each(|byte| *byte ^= 0x80),
            IntType::Int4 => bytes.iter_mut().for_each(|byte| *byte ^= 0x88),
            IntType::Int2 => bytes = widen_offset_int2(&bytes, columns.len()),
        }
        Codes { int: self.int.widened(), columns: columns.len(), bytes }
    }

    fn stored_row(&self, row: usize) -> &[u8] {
        &self.bytes[row * self.stride..][..self.stride]
    }

    /// `span` is the bytes wanted of each transposed row.
    fn transpose_words(&self, rows: Range<usize>, span: Range<usize>, out: &mut [u8]) {
        for (first, out) in rows.step_by(TILE).zip(out.chunks_mut(TILE * span.len())) {
            for at in (0..span.len()).step_by(4) {
                let words = &self.stored_row((span.start + at) / 4).as_chunks().0[first..];
                for (word, out) in words.iter().zip(out.chunks_exact_mut(span.len())) {
                    put_word(&mut out[at..], *word);
                }
            }
        }
    }

    fn transpose_nibbles(&self, rows: Range<usize>, columns: Range<usize>, out: &mut [u8]) {
        let (width, words) = (columns.len().div_ceil(2), rows.start / 8..rows.end.div_ceil(8));
        for first_word in words.clone().step_by(TILE) {
            let count = TILE.min(words.end - first_word);
            for column in columns.clone().step_by(8) {
                let mut squares = [[0; TILE]; 8];
                for (step, tile) in squares.iter_mut().enumerate() {
                    let stored = &self.stored_row((column + step).min(columns.end - 1)).as_chunks().0[first_word..];
                    tile.iter_mut().zip(&stored[..count]).for_each(|(word, &bytes)| *word = u32::from_le_bytes(bytes));
                }
                transpose_squares(&mut squares);
                for (tile, output) in squares.iter().zip(AWQ_ORDER) {
                    for (row, fields) in (first_word * 8 + output..).step_by(8).zip(&tile[..count]) {
                        if rows.contains(&row) {
                            let row = &mut out[(row - rows.start) * width..][..width];
                            put_word(&mut row[(column - columns.start) / 2..], fields.to_le_bytes());
                        }
                    }
                }
            }
        }
    }
}

/// Writes as much of `word` as there is room for.
fn put_word(out: &mut [u8], word: [u8; 4]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = word,
        None => out.copy_from_slice(&word[..out.len()]),
    }
}

/// Transposes squares of 8 by 8 nibbles side by side, by swapping ever smaller off-diagonal blocks.
fn transpose_squares(rows: &mut [[u32; TILE]; 8]) {
    for (distance, mask) in [(4, 0x0000_FFFF), (2, 0x00FF_00FF), (1, 0x0F0F_0F0F)] {
        for block in rows.chunks_exact_mut(2 * distance) {
            let (upper, lower) = block.split_at_mut(distance);
            for (upper, lower) in upper.as_flattened_mut().iter_mut().zip(lower.as_flattened_mut()) {
                let differing = (*upper >> (4 * distance) ^ *lower) & mask;
                *upper ^= differing << (4 * distance);
                *lower ^= differing;
            }
        }
    }
}

fn widen_offset_int2(bytes: &[u8], columns: usize) -> Vec<u8> {
    let nibble = |field: u8| (field & 3).wrapping_sub(2) & 0xF;
    let width = columns.div_ceil(2);
    let mut wide = Vec::with_capacity(bytes.len() * 2);
    for row in bytes.chunks_exact(columns.div_ceil(4)) {
        wide.extend((0..width).map(|at| row[at / 2] >> (at % 2 * 4)).map(|two| nibble(two) | nibble(two >> 2) << 4));
    }
    wide
}

/// Floats of any stored type, which need not be aligned.
#[derive(Clone, Copy)]
pub(super) struct Floats<'a> {
    pub bytes: &'a [u8],
    pub float: FloatType,
}

impl Floats<'_> {
    pub fn get(&self, index: usize) -> f32 {
        match self.float {
            FloatType::Bf16 => bf16::from_le_bytes(self.bytes.as_chunks().0[index]).to_f32(),
            FloatType::F16 => f16::from_le_bytes(self.bytes.as_chunks().0[index]).to_f32(),
            FloatType::F32 => f32::from_le_bytes(self.bytes.as_chunks().0[index]),
        }
    }
}

/// The little-endian word at `index`.
pub(super) fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}
