//! Plain Rust, whose four lanes the compiler maps to whatever vectors the target always has.
//!
//! Tests also run it with sixteen lanes and the product of pairs, to take AVX-512's paths on any processor.

use std::array::from_fn;

use super::{HIGH_HALF, MAX_LANES, Simd};
use crate::kernels::Element;

#[derive(Clone, Copy, Debug)]
pub struct Portable<const LANES: usize>;

macro_rules! lanewise {
    ($($name:ident: |$a:ident, $b:ident| $lane:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, a: [f32; LANES], b: [f32; LANES]) -> [f32; LANES] {
            let lane = |$a: f32, $b: f32| $lane;
            let mut result = a;
            for i in 0..LANES {
                result[i] = lane(a[i], b[i]);
            }
            result
        }
    )*};
}

impl<const LANES: usize> Simd for Portable<LANES> {
    type Vector = [f32; LANES];
    const LANES: usize = LANES;
    const REGISTERS: usize = if LANES == MAX_LANES { 32 } else { 16 };

    fn name(self) -> &'static str {
        if self.has_pair_product() { "model of AVX-512" } else { "portable" }
    }

    #[inline(never)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; LANES] {
        [value; LANES]
    }

    lanewise! {
        add: |a, b| a + b;
        sub: |a, b| a - b;
        mul: |a, b| a * b;
        div: |a, b| a / b;
        max: |a, b| if a > b { a } else { b };
        min: |a, b| if a < b { a } else { b };
        or_bits: |a, b| f32::from_bits(a.to_bits() | b.to_bits());
    }

    #[inline(always)]
    fn mul_add(self, a: [f32; LANES], b: [f32; LANES], c: [f32; LANES]) -> [f32; LANES] {
        // Where fusing is not part of the base instruction set, `f32::mul_add` is a library call.
        if cfg!(target_arch = "aarch64") { from_fn(|i| a[i].mul_add(b[i], c[i])) } else { self.add(self.mul(a, b), c) }
    }

    #[inline(always)]
    fn shift_into_exponent(self, a: [f32; LANES]) -> [f32; LANES] {
        a.map(|a| f32::from_bits(a.to_bits() << 23))
    }

    #[inline(always)]
    fn split_pairs(self, a: [f32; LANES]) -> [[f32; LANES]; 2] {
        [a.map(|a| f32::from_bits(a.to_bits() << 16)), a.map(|a| f32::from_bits(a.to_bits() & HIGH_HALF))]
    }

    #[inline(always)]
    fn has_pair_product(self) -> bool {
        LANES == MAX_LANES
    }

    /// Takes subnormal factors for zero, as the instruction does.
    #[inline(always)]
    unsafe fn mul_add_pairs(self, a: [f32; LANES], b: [f32; LANES], c: [f32; LANES]) -> [f32; LANES] {
        let flush = |factor: f32| if factor.is_subnormal() { 0.0 } else { factor };
        let [a, b] = [a, b].map(|pairs| self.split_pairs(pairs).map(|factors| factors.map(flush)));
        self.mul_add(a[0], b[0], self.mul_add(a[1], b[1], c))
    }

    #[inline(always)]
    fn round<T: Element>(self, a: [f32; LANES]) -> [f32; LANES] {
        a.map(|a| T::from_f32(a).to_f32())
    }

    #[inline(always)]
    fn flip_bits(self, a: [f32; LANES], mask: u32) -> [f32; LANES] {
        a.map(|a| f32::from_bits(a.to_bits() ^ mask))
    }

    #[inline(always)]
    fn masked_integer(self, a: [f32; LANES], mask: u32) -> [f32; LANES] {
        a.map(|a| (a.to_bits() & mask) as i32 as f32)
    }

    #[inline(always)]
    fn mul_add_integer_pairs(self, a: [f32; LANES], b: [f32; LANES], c: [f32; LANES]) -> [f32; LANES] {
        from_fn(|lane| {
            let [a, b] = [a[lane], b[lane]].map(|pair| bytemuck::cast::<f32, [i16; 2]>(pair).map(i32::from));
            bytemuck::cast((a[0] * b[0]).wrapping_add(a[1] * b[1]).wrapping_add(bytemuck::cast(c[lane])))
        })
    }

    #[inline(always)]
    unsafe fn load_words_across(self, src: *const u8, stride: usize) -> [[f32; LANES]; 4] {
        // SAFETY: the caller promises each lane's bytes.
        from_fn(|word| from_fn(|lane| unsafe { src.add(lane * stride + 4 * word).cast::<f32>().read_unaligned() }))
    }

    #[inline(always)]
    unsafe fn load_integers(self, src: *const i8) -> [f32; LANES] {
        // SAFETY: the caller promises `LANES` bytes.
        unsafe { src.cast::<[i8; LANES]>().read() }.map(f32::from)
    }

    #[inline(always)]
    unsafe fn load_integer_pairs(self, src: *const i8) -> [f32; LANES] {
        // SAFETY: the caller promises `2 * LANES` bytes.
        unsafe { src.cast::<[[i8; 2]; LANES]>().read() }.map(|pair| bytemuck::cast(pair.map(i16::from)))
    }

    #[inline(always)]
    fn sum_lanes(self, a: [f32; LANES]) -> f32 {
        a.as_chunks().0.iter().map(|[a, b, c, d]| (a + c) + (b + d)).sum()
    }

    #[inline(always)]
    fn max_lane(self, a: [f32; LANES]) -> f32 {
        a.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn all_at_most(self, a: [f32; LANES], b: [f32; LANES]) -> bool {
        (0..LANES).all(|i| a[i] <= b[i])
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    #[inline(always)]
    fn prefetch_far(self, _: *const u8) {}

    #[inline(always)]
    unsafe fn load<T: Element>(self, src: *const T) -> [f32; LANES] {
        // SAFETY: the caller promises `LANES` elements.
        unsafe { src.cast::<[T; LANES]>().read() }.map(T::to_f32)
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, dst: *mut T, a: [f32; LANES]) {
        // SAFETY: the caller promises room for `LANES` elements.
        unsafe { dst.cast::<[T; LANES]>().write(a.map(T::from_f32)) }
    }

    #[inline(always)]
    unsafe fn transpose<T: Element>(self, src: *const T, src_stride: usize, dst: *mut f32, dst_stride: usize) {
        // SAFETY: the caller promises both squares.
        unsafe {
            let rows: [[f32; LANES]; LANES] = from_fn(|row| self.load(src.add(row * src_stride)));
            for column in 0..LANES {
                self.store(dst.add(column * dst_stride), rows.map(|row| row[column]));
            }
        }
    }
}
