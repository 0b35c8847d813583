//! The forms in which instruction sets take int4 weights, and the plain ways to use them.

use super::{MAX_LANES, Simd};

/// Each limb of an integer counts for this many bits more than the one before.
pub const LIMB_BITS: usize = 7;

/// 32 integers as `[limb, index % 2, index / 2]`, with the lowest limb first.
pub type Limbs = [[[i8; 16]; 2]; 3];

/// A value for each nibble, in a form of the instruction set's own. Wide ones use only the first vectors.
pub type Table<S> = [<S as Simd>::Vector; 4];

/// The values of 32 nibbles, in the first `32 / LANES` vectors.
pub type LookedUp<S> = [<S as Simd>::Vector; 8];

/// [`Simd::limb_product`], lane by lane.
#[inline(always)]
pub(super) fn limb_product<S: Simd>(s: S, words: [S::Vector; 4], limbs: &Limbs, start: i32) -> S::Vector {
    let mut sums = [start; MAX_LANES];
    for (word, words) in words.into_iter().enumerate() {
        let mut lanes = [0.0f32; MAX_LANES];
        s.write(&mut lanes, words);
        for (sum, lane) in sums.iter_mut().zip(lanes) {
            for nibble in 0..8 {
                let digits = limbs.iter().rev().map(|limb| i32::from(limb[nibble % 2][4 * word + nibble / 2]));
                let value = digits.fold(0, |value, digit| (value << LIMB_BITS) + digit);
                *sum += value * (lane.to_bits() >> (4 * nibble) & 0xf) as i32;
            }
        }
    }
    s.read(&sums.map(|sum| sum as f32))
}

/// The usual [`Simd::lookup_order`]: the bytes' low nibbles, and then their high ones.
pub(super) const fn low_then_high(position: usize) -> usize {
    position % 16 * 2 + position / 16
}

/// [`Simd::look_up`] in a table of plain floats.
#[inline(always)]
pub(super) fn look_up<S: Simd>(s: S, table: &Table<S>, bytes: &[u8; 16]) -> LookedUp<S> {
    let (mut entries, mut values, mut vectors) = ([0.0f32; 16], [0.0; 32], [table[0]; 8]);
    for (entries, &vector) in entries.chunks_exact_mut(S::LANES).zip(table) {
        s.write(entries, vector);
    }
    for (at, &byte) in bytes.iter().enumerate() {
        (values[at], values[16 + at]) = (entries[usize::from(byte & 0xf)], entries[usize::from(byte >> 4)]);
    }
    for (vector, values) in vectors.iter_mut().zip(values.chunks_exact(S::LANES)) {
        *vector = s.read(values);
    }
    vectors
}
