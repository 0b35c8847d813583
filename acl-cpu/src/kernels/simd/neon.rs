//! NEON: eight lanes in two registers, so that a tile's sums fill 24 of the 32.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{HIGH_HALF, LookedUp, Simd, Table, nibbles, register_ops};
use crate::kernels::element::{Element, Encoding};

type Half = float32x4_t;
type Vector = [Half; 2];

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        cfg!(target_feature = "neon").then_some(Self(()))
    }

    register_ops! {
        // Rounds to nearest even in the high half of each lane, and leaves the low half unspecified.
        fn round_high_half(a: Half) -> uint32x4_t {
            let bits = vreinterpretq_u32_f32(a);
            let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
            // The carry could turn a NaN into a number. All ones is a NaN.
            vornq_u32(vaddq_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff))), vceqq_f32(a, a))
        }

        // The `f16` intrinsics ask for the half-precision extension, which these conversions do not need.
        fn widen_f16(bits: uint16x8_t) -> Vector {
            let (low, high): (Half, Half);
            asm!(
                "fcvtl {low:v}.4s, {bits:v}.4h",
                "fcvtl2 {high:v}.4s, {bits:v}.8h",
                bits = in(vreg) bits, low = out(vreg) low, high = lateout(vreg) high, options(pure, nomem, nostack),
            );
            [low, high]
        }

        fn narrow_f16(a: Vector) -> uint16x8_t {
            let bits: uint16x8_t;
            asm!(
                "fcvtn {bits:v}.4h, {low:v}.4s",
                "fcvtn2 {bits:v}.8h, {high:v}.4s",
                low = in(vreg) a[0], high = in(vreg) a[1], bits = out(vreg) bits, options(pure, nomem, nostack),
            );
            bits
        }

        fn transpose_quarter(rows: [Half; 4]) -> [Half; 4] {
            let [a, b, c, d] = rows;
            let (ac_low, ac_high) = (vzip1q_f32(a, c), vzip2q_f32(a, c));
            let (bd_low, bd_high) = (vzip1q_f32(b, d), vzip2q_f32(b, d));
            [
                vzip1q_f32(ac_low, bd_low),
                vzip2q_f32(ac_low, bd_low),
                vzip1q_f32(ac_high, bd_high),
                vzip2q_f32(ac_high, bd_high),
            ]
        }
    }
}

/// The vector whose two registers are `$body`, with the named vectors standing for their matching register.
macro_rules! both {
    (|$($name:ident),*| $body:expr) => {
        [{ $(let $name = $name[0];)* $body }, { $(let $name = $name[1];)* $body }]
    };
}

impl Simd for Neon {
    type Vector = Vector;
    const LANES: usize = 8;

    fn name(self) -> &'static str {
        "NEON"
    }

    #[inline(never)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    register_ops! {
        fn splat(value: f32) -> Vector { [vdupq_n_f32(value); 2] }
        fn add(a: Vector, b: Vector) -> Vector { both!(|a, b| vaddq_f32(a, b)) }
        fn sub(a: Vector, b: Vector) -> Vector { both!(|a, b| vsubq_f32(a, b)) }
        fn mul(a: Vector, b: Vector) -> Vector { both!(|a, b| vmulq_f32(a, b)) }
        fn div(a: Vector, b: Vector) -> Vector { both!(|a, b| vdivq_f32(a, b)) }
        fn mul_add(a: Vector, b: Vector, c: Vector) -> Vector { both!(|a, b, c| vfmaq_f32(c, a, b)) }
        // Neither of NEON's own maxima picks by position when it meets a NaN.
        fn max(a: Vector, b: Vector) -> Vector { both!(|a, b| vbslq_f32(vcgtq_f32(a, b), a, b)) }
        fn min(a: Vector, b: Vector) -> Vector { both!(|a, b| vbslq_f32(vcltq_f32(a, b), a, b)) }
        fn sum_lanes(a: Vector) -> f32 { vaddvq_f32(vaddq_f32(a[0], a[1])) }
        fn max_lane(a: Vector) -> f32 { vmaxnmvq_f32(vmaxnmq_f32(a[0], a[1])) }

        fn all_at_most(a: Vector, b: Vector) -> bool {
            vminvq_u32(vandq_u32(vcleq_f32(a[0], b[0]), vcleq_f32(a[1], b[1]))) != 0
        }

        fn shift_into_exponent(a: Vector) -> Vector {
            both!(|a| vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a))))
        }

        fn split_pairs(a: Vector) -> [Vector; 2] {
            let bits = both!(|a| vreinterpretq_u32_f32(a));
            [
                both!(|bits| vreinterpretq_f32_u32(vshlq_n_u32::<16>(bits))),
                both!(|bits| vreinterpretq_f32_u32(vandq_u32(bits, vdupq_n_u32(HIGH_HALF)))),
            ]
        }

        fn or_bits(a: Vector, b: Vector) -> Vector {
            both!(|a, b| vreinterpretq_f32_u32(vorrq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b))))
        }

        fn flip_bits(a: Vector, mask: u32) -> Vector {
            both!(|a| vreinterpretq_f32_u32(veorq_u32(vreinterpretq_u32_f32(a), vdupq_n_u32(mask))))
        }

        fn masked_integer(a: Vector, mask: u32) -> Vector {
            both!(|a| vcvtq_f32_s32(vandq_s32(vreinterpretq_s32_f32(a), vdupq_n_s32(mask as i32))))
        }

        fn mul_add_integer_pairs(a: Vector, b: Vector, c: Vector) -> Vector {
            let (a, b) = (both!(|a| vreinterpretq_s16_f32(a)), both!(|b| vreinterpretq_s16_f32(b)));
            let products = both!(|a, b| vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
            both!(|products, c| vreinterpretq_f32_s32(vaddq_s32(products, vreinterpretq_s32_f32(c))))
        }

        fn round<T>(a: Vector) -> Vector {
            let s = Neon(());
            match T::ENCODING {
                Encoding::Bf16 => {
                    both!(|a| vreinterpretq_f32_u32(vandq_u32(s.round_high_half(a), vdupq_n_u32(HIGH_HALF))))
                }
                Encoding::F16 => s.widen_f16(s.narrow_f16(a)),
                Encoding::F32 => a,
            }
        }

        fn prefetch(address: *const u8) -> () {
            asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
        }

        fn prefetch_far(address: *const u8) -> () {
            asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
        }
    }

    /// 16-bit values become a register of their low bytes and one of their high bytes.
    #[inline(always)]
    fn table<T: Element>(self, mut values: [Vector; 4]) -> Table<Self> {
        if T::ENCODING != Encoding::F32 {
            let mut entries = [T::zeroed(); 16];
            self.write(&mut entries, values[0]);
            self.write(&mut entries[8..], values[1]);
            // SAFETY: the instructions are present, and the entries are 32 bytes.
            values[0] = unsafe {
                let uint8x16x2_t(low, high) = vld2q_u8(entries.as_ptr().cast());
                [vreinterpretq_f32_u8(low), vreinterpretq_f32_u8(high)]
            };
        }
        values
    }

    #[inline(always)]
    fn look_up<T: Element>(self, table: &Table<Self>, bytes: &[u8; 16]) -> LookedUp<Self> {
        if T::ENCODING == Encoding::F32 {
            return nibbles::look_up(self, table, bytes);
        }
        let (planes, mut values) = (table[0], [table[0]; 8]);
        // SAFETY: the instructions are present, and each load reads the 16 bytes that it is given.
        unsafe {
            let bytes = vld1q_u8(bytes.as_ptr());
            for (parity, nibbles) in [vandq_u8(bytes, vdupq_n_u8(0xf)), vshrq_n_u8::<4>(bytes)].into_iter().enumerate()
            {
                let [low, high] = both!(|planes| vqtbl1q_u8(vreinterpretq_u8_f32(planes), nibbles));
                for (half, entries) in [vzip1q_u8(low, high), vzip2q_u8(low, high)].iter().enumerate() {
                    values[2 * parity + half] = self.load(std::ptr::from_ref(entries).cast::<T>());
                }
            }
        }
        values
    }

    #[inline(always)]
    unsafe fn load_words_across(self, src: *const u8, stride: usize) -> [Vector; 4] {
        // SAFETY: the instructions are present, and the caller promises each lane's bytes.
        let row = |lane: usize| unsafe { vreinterpretq_f32_u8(vld1q_u8(src.add(lane * stride))) };
        let (low, high) =
            (self.transpose_quarter([0, 1, 2, 3].map(row)), self.transpose_quarter([4, 5, 6, 7].map(row)));
        std::array::from_fn(|word| [low[word], high[word]])
    }

    #[inline(always)]
    unsafe fn load_integers(self, src: *const i8) -> Vector {
        // SAFETY: the instructions are present, and the caller promises eight bytes.
        unsafe {
            let halves = vmovl_s8(vld1_s8(src));
            [vcvtq_f32_s32(vmovl_s16(vget_low_s16(halves))), vcvtq_f32_s32(vmovl_high_s16(halves))]
        }
    }

    #[inline(always)]
    unsafe fn load_integer_pairs(self, src: *const i8) -> Vector {
        // SAFETY: the instructions are present, and the caller promises sixteen bytes.
        unsafe {
            let bytes = vld1q_s8(src);
            [vreinterpretq_f32_s16(vmovl_s8(vget_low_s8(bytes))), vreinterpretq_f32_s16(vmovl_high_s8(bytes))]
        }
    }

    #[inline(always)]
    unsafe fn load<T: Element>(self, src: *const T) -> Vector {
        // SAFETY: the instructions are present, and the caller promises eight elements.
        unsafe {
            match T::ENCODING {
                Encoding::Bf16 => {
                    let bits = vld1q_u16(src.cast());
                    let wide = [vshll_n_u16::<16>(vget_low_u16(bits)), vshll_high_n_u16::<16>(bits)];
                    both!(|wide| vreinterpretq_f32_u32(wide))
                }
                Encoding::F16 => self.widen_f16(vld1q_u16(src.cast())),
                Encoding::F32 => src.cast::<Vector>().read_unaligned(),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, dst: *mut T, a: Vector) {
        // SAFETY: the instructions are present, and the caller promises room for eight elements.
        unsafe {
            match T::ENCODING {
                Encoding::Bf16 => {
                    let [low, high] = both!(|a| vreinterpretq_u16_u32(self.round_high_half(a)));
                    vst1q_u16(dst.cast(), vuzp2q_u16(low, high));
                }
                Encoding::F16 => vst1q_u16(dst.cast(), self.narrow_f16(a)),
                Encoding::F32 => dst.cast::<Vector>().write_unaligned(a),
            }
        }
    }

    #[inline(always)]
    unsafe fn transpose<T: Element>(self, src: *const T, src_stride: usize, dst: *mut f32, dst_stride: usize) {
        // SAFETY: the instructions are present, and the caller promises both squares.
        unsafe {
            for top in [0, 4] {
                let (mut left, mut right) = ([vdupq_n_f32(0.0); 4], [vdupq_n_f32(0.0); 4]);
                for row in 0..4 {
                    let src = src.add((top + row) * src_stride);
                    if T::ENCODING == Encoding::Bf16 {
                        left[row] = vreinterpretq_f32_u16(vld1q_u16(src.cast()));
                    } else {
                        [left[row], right[row]] = self.load(src);
                    }
                }
                let (left, right) = (self.transpose_quarter(left), self.transpose_quarter(right));
                for i in 0..4 {
                    if T::ENCODING == Encoding::Bf16 {
                        // Neighbours moved together as one lane, which halves the shuffles.
                        let [even, odd] = self.split_pairs([left[i]; 2]);
                        vst1q_f32(dst.add(2 * i * dst_stride + top), even[0]);
                        vst1q_f32(dst.add((2 * i + 1) * dst_stride + top), odd[0]);
                    } else {
                        vst1q_f32(dst.add(i * dst_stride + top), left[i]);
                        vst1q_f32(dst.add((i + 4) * dst_stride + top), right[i]);
                    }
                }
            }
        }
    }
}
