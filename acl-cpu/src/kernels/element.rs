//! The floating-point storage types, and conversion of whole slices.

use half::{bf16, f16};

use super::simd::{InstructionSet, Simd, with_simd};

/// Tells vector code how the bits of an [`Element`] are laid out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Bf16,
    F16,
    F32,
}

/// Cannot be named outside the kernels, whose vector loads rely on `ENCODING` being true.
pub trait Encoded {
    const ENCODING: Encoding;
}

/// A floating-point storage type: `bf16`, `f16` or `f32`.
pub trait Element: Encoded + bytemuck::Pod + Send + Sync {
    /// Exact.
    fn to_f32(self) -> f32;
    /// Rounds to nearest even.
    fn from_f32(value: f32) -> Self;
}

macro_rules! element {
    ($type:ty, $encoding:ident, $to_f32:expr, $from_f32:expr) => {
        impl Encoded for $type {
            const ENCODING: Encoding = Encoding::$encoding;
        }

        impl Element for $type {
            #[inline]
            fn to_f32(self) -> f32 {
                $to_f32(self)
            }

            #[inline]
            fn from_f32(value: f32) -> Self {
                $from_f32(value)
            }
        }
    };
}

// `bf16::to_f32` branches to quieten NaNs, which keeps loops over it from being vectorised.
element!(bf16, Bf16, |x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16), bf16::from_f32);
element!(f16, F16, f16::to_f32, f16::from_f32);
element!(f32, F32, std::convert::identity, std::convert::identity);

/// Converts to `f32`.
pub fn widen<T: Element>(src: &[T], dst: &mut [f32]) {
    with_simd!(InstructionSet::best(), |s| convert(s, src, dst));
}

/// Converts from `f32`, rounding to nearest even. A NaN stays a NaN.
pub fn narrow<T: Element>(src: &[f32], dst: &mut [T]) {
    with_simd!(InstructionSet::best(), |s| convert(s, src, dst));
}

#[inline(always)]
pub(super) fn convert<S: Simd, A: Element, B: Element>(s: S, src: &[A], dst: &mut [B]) {
    assert_eq!(src.len(), dst.len());
    let (mut src, mut dst) = (src.chunks_exact(S::LANES), dst.chunks_exact_mut(S::LANES));
    for (src, dst) in src.by_ref().zip(dst.by_ref()) {
        s.write(dst, s.read(src));
    }
    if !src.remainder().is_empty() {
        s.write(dst.into_remainder(), s.read(src.remainder()));
    }
}
