//! Weights as the fields of a 32-bit word, which become floats without a shift or a shuffle.
//!
//! A field is masked where it lies and converted, so it comes out as `(q + excess) / unit`. The top field has the sign
//! of the word. The others have their sign bit flipped, which makes them unsigned at the price of an excess.

use crate::kernels::simd::Simd;

/// The fields of `BITS` bits, counted from the low end.
pub(super) struct Fields<const BITS: usize>;

impl<const BITS: usize> Fields<BITS> {
    pub const COUNT: usize = 32 / BITS;
    /// Of all fields but the top one.
    const SIGN_BITS: u32 = (u32::MAX / ((1 << BITS) - 1)) >> 1;

    /// Readies words for [`Self::value`].
    #[inline(always)]
    pub fn unsigned<S: Simd>(s: S, words: S::Vector) -> S::Vector {
        s.flip_bits(words, Self::SIGN_BITS)
    }

    #[inline(always)]
    pub fn value<S: Simd>(s: S, unsigned: S::Vector, field: usize) -> S::Vector {
        s.masked_integer(unsigned, ((1 << BITS) - 1) << (field * BITS))
    }

    #[inline(always)]
    pub fn unit(field: usize) -> f32 {
        1.0 / (1u32 << (field * BITS)) as f32
    }

    #[inline(always)]
    pub fn excess(field: usize) -> f32 {
        if field + 1 == Self::COUNT { 0.0 } else { (1 << (BITS - 1)) as f32 }
    }
}
