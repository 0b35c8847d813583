//! Plain Rust on four lanes, which the compiler maps to whatever vectors the target always has.

use std::array::from_fn;

use super::Simd;
use crate::kernels::Element;

const LANES: usize = 4;
type Vector = [f32; LANES];

#[derive(Clone, Copy, Debug)]
pub struct Portable;

macro_rules! lanewise {
    ($($name:ident: |$a:ident, $b:ident| $lane:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, a: Vector, b: Vector) -> Vector {
            let lane = |$a: f32, $b: f32| $lane;
            [lane(a[0], b[0]), lane(a[1], b[1]), lane(a[2], b[2]), lane(a[3], b[3])]
        }
    )*};
}

impl Simd for Portable {
    type Vector = Vector;
    const LANES: usize = LANES;

    fn name(self) -> &'static str {
        "portable"
    }

    #[inline(never)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        [value; LANES]
    }

    lanewise! {
        add: |a, b| a + b;
        sub: |a, b| a - b;
        mul: |a, b| a * b;
        div: |a, b| a / b;
        max: |a, b| if a > b { a } else { b };
        min: |a, b| if a < b { a } else { b };
    }

    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, c: Vector) -> Vector {
        // Where fusing is not part of the base instruction set, `f32::mul_add` is a library call.
        if cfg!(target_arch = "aarch64") { from_fn(|i| a[i].mul_add(b[i], c[i])) } else { self.add(self.mul(a, b), c) }
    }

    #[inline(always)]
    fn shift_into_exponent(self, a: Vector) -> Vector {
        a.map(|a| f32::from_bits(a.to_bits() << 23))
    }

    #[inline(always)]
    fn round<T: Element>(self, a: Vector) -> Vector {
        a.map(|a| T::from_f32(a).to_f32())
    }

    #[inline(always)]
    fn sum_lanes(self, a: Vector) -> f32 {
        (a[0] + a[2]) + (a[1] + a[3])
    }

    #[inline(always)]
    fn max_lane(self, a: Vector) -> f32 {
        a[0].max(a[2]).max(a[1].max(a[3]))
    }

    #[inline(always)]
    fn all_at_most(self, a: Vector, b: Vector) -> bool {
        (0..LANES).all(|i| a[i] <= b[i])
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    #[inline(always)]
    unsafe fn load<T: Element>(self, src: *const T) -> Vector {
        // SAFETY: the caller promises `LANES` elements.
        unsafe { src.cast::<[T; LANES]>().read() }.map(T::to_f32)
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, dst: *mut T, a: Vector) {
        // SAFETY: the caller promises room for `LANES` elements.
        unsafe { dst.cast::<[T; LANES]>().write(a.map(T::from_f32)) }
    }

    #[inline(always)]
    unsafe fn transpose<T: Element>(self, src: *const T, src_stride: usize, dst: *mut f32, dst_stride: usize) {
        // SAFETY: the caller promises both squares.
        unsafe {
            let rows: [Vector; LANES] = from_fn(|row| self.load(src.add(row * src_stride)));
            for column in 0..LANES {
                self.store(dst.add(column * dst_stride), rows.map(|row| row[column]));
            }
        }
    }
}
