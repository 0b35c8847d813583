//! From integers to the weights that a card multiplies by.
//!
//! For `bf16` a card adds the offset and multiplies by the scale in `f32`, and rounds the product. For `f16` it does both
//! in `f16`, so the sum is rounded too. (`ops-nn: weight_quant_batch_matmul_v2_common.h`)

use std::marker::PhantomData;

use super::fields::Fields;
use crate::kernels::element::{Element, Encoding};
use crate::kernels::simd::Simd;

/// Adding this to a small `f32` leaves the nearest integer in the sum's low bits.
pub(super) const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

pub(super) fn weight<T: Element>(q: i8, offset: T, scale: T) -> f32 {
    let round = |value: f32| T::from_f32(value).to_f32();
    let sum = f32::from(q) + offset.to_f32();
    round(if T::ENCODING == Encoding::F16 { round(sum) } else { sum } * scale.to_f32())
}

/// The low bits of an `f32` that `T` has no room for.
pub(super) const fn dropped_bits<T: Element>() -> u32 {
    match T::ENCODING {
        Encoding::Bf16 => 16,
        Encoding::F16 => 13,
        Encoding::F32 => 0,
    }
}

/// A scale and an offset for each lane.
#[derive(Clone, Copy)]
pub(super) struct Scaling<S: Simd, T> {
    s: S,
    scales: S::Vector,
    offsets: S::Vector,
    /// The scales times `2^dropped_bits + 1`, and times `-2^dropped_bits`. Both are exact.
    splitters: [S::Vector; 2],
    element: PhantomData<T>,
}

impl<S: Simd, T: Element> Scaling<S, T> {
    #[inline(always)]
    pub fn new(s: S, scales: S::Vector, offsets: S::Vector) -> Self {
        let shift = (1 << dropped_bits::<T>()) as f32;
        let splitters = [s.mul(scales, s.splat(shift + 1.0)), s.mul(scales, s.splat(-shift))];
        Self { s, scales, offsets, splitters, element: PhantomData }
    }

    /// Whether [`Self::split`] applies: nothing can overflow, and the offsets are small integers.
    #[inline(always)]
    pub fn splits(&self) -> bool {
        let Self { s, scales, offsets, .. } = *self;
        let whole = s.sub(s.add(offsets, s.splat(ROUNDER)), s.splat(ROUNDER));
        T::ENCODING != Encoding::F32
            && s.all_at_most(s.mul(scales, scales), s.splat(128.0 * 128.0))
            && s.all_at_most(s.mul(offsets, offsets), s.splat(128.0 * 128.0))
            && s.all_at_most(s.max(whole, offsets), s.min(whole, offsets))
    }

    /// The weights of integers that already include their offsets, in two operations.
    ///
    /// The product `p` with a scale is exact in `f32`, with bits to spare. So rounding `p * 2^dropped_bits + p` to `f32`
    /// rounds only its second term, to nearest even at the precision of `T`, and the first term comes off exactly.
    #[inline(always)]
    pub fn split(&self, integers: S::Vector) -> S::Vector {
        self.s.mul_add(integers, self.splitters[1], self.s.mul(integers, self.splitters[0]))
    }

    /// [`Self::weights`] with `SPLITS`, in fewer operations for scales that serve only once.
    #[inline(always)]
    pub fn weights_once(&self, q: S::Vector) -> S::Vector {
        let (s, shift) = (self.s, (1 << dropped_bits::<T>()) as f32);
        let products = s.mul(s.add(q, self.offsets), self.scales);
        s.mul_add(products, s.splat(-shift), s.mul(products, s.splat(shift + 1.0)))
    }

    /// [`weight`] for each lane. `SPLITS` may be true only if [`Self::splits`] is, and changes only the speed.
    #[inline(always)]
    pub fn weights<const SPLITS: bool>(&self, q: S::Vector) -> S::Vector {
        let (s, sums) = (self.s, self.s.add(q, self.offsets));
        if SPLITS {
            return self.split(sums);
        }
        s.round::<T>(s.mul(if T::ENCODING == Encoding::F16 { s.round::<T>(sums) } else { sums }, self.scales))
    }

    /// [`Self::weights`] of one field of words that [`Fields::unsigned`] has readied.
    #[inline(always)]
    pub fn field<const BITS: usize, const SPLITS: bool>(&self, words: S::Vector, field: usize) -> S::Vector {
        let (s, value) = (self.s, Fields::<BITS>::value(self.s, words, field));
        let (unit, shift) = (s.splat(Fields::<BITS>::unit(field)), s.splat(-Fields::<BITS>::excess(field)));
        if SPLITS {
            self.split(s.mul_add(value, unit, s.add(self.offsets, shift)))
        } else {
            self.weights::<false>(s.mul_add(value, unit, shift))
        }
    }
}
