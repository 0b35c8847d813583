//! AVX-512F, with the `bf16` dot product where present: sixteen lanes. Work across lanes is left to AVX2.

use std::arch::asm;
use std::arch::x86_64::*;

use super::avx2::Avx2;
use super::{HIGH_HALF, Simd, register_ops};
use crate::kernels::element::{Element, Encoding};

#[derive(Clone, Copy, Debug)]
pub struct Avx512 {
    narrow: Avx2,
    bf16: bool,
}

impl Avx512 {
    /// Without the `bf16` dot product.
    pub fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avx512f")).map(|narrow| Self { narrow, bf16: false })
    }

    pub fn detect_with_bf16() -> Option<Self> {
        Self::detect().filter(|_| is_x86_feature_detected!("avx512bf16")).map(|plain| Self { bf16: true, ..plain })
    }

    register_ops! {
        fn joined(low: __m256, high: __m256) -> __m512 {
            _mm512_castpd_ps(_mm512_insertf64x4::<1>(_mm512_castpd256_pd512(_mm256_castps_pd(low)), _mm256_castps_pd(high)))
        }

        fn halves(a: __m512) -> [__m256; 2] {
            [_mm512_castps512_ps256(a), _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(a)))]
        }
    }
}

/// Rounds to nearest even in the high half of each lane, and leaves the low half unspecified.
#[inline]
#[target_feature(enable = "avx512f")]
fn round_high_half(a: __m512) -> __m512i {
    let bits = _mm512_castps_si512(a);
    let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
    // The carry could turn a NaN into a number. All ones is a NaN.
    let numbers = _mm512_cmp_ps_mask::<_CMP_ORD_Q>(a, a);
    _mm512_mask_add_epi32(_mm512_set1_epi32(-1), numbers, bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)))
}

/// In assembly, because the intrinsic would need a second copy of every kernel, compiled with the extension.
///
/// # Safety
/// The processor must have AVX512-BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn dot_bf16(a: __m512, b: __m512, mut sums: __m512) -> __m512 {
    // SAFETY: the caller's promise.
    unsafe {
        asm!(
            "vdpbf16ps {}, {}, {}",
            inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Avx512 {
    type Vector = __m512;
    const LANES: usize = 16;

    fn name(self) -> &'static str {
        if self.bf16 { "AVX-512 with bf16" } else { "AVX-512" }
    }

    #[inline(always)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx2,fma,f16c")]
        fn enabled<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: an `Avx512` exists only where the instructions were detected.
        unsafe { enabled(f) }
    }

    register_ops! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn all_at_most(a: __m512, b: __m512) -> bool { _mm512_cmp_ps_mask::<_CMP_LE_OQ>(a, b) == u16::MAX }

        fn shift_into_exponent(a: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)))
        }

        fn split_pairs(a: __m512) -> [__m512; 2] {
            let bits = _mm512_castps_si512(a);
            let odd = _mm512_and_si512(bits, _mm512_set1_epi32(HIGH_HALF as i32));
            [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits)), _mm512_castsi512_ps(odd)]
        }

        fn flip_bits(a: __m512, mask: u32) -> __m512 {
            _mm512_castsi512_ps(_mm512_xor_si512(_mm512_castps_si512(a), _mm512_set1_epi32(mask as i32)))
        }

        fn masked_integer(a: __m512, mask: u32) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_and_si512(_mm512_castps_si512(a), _mm512_set1_epi32(mask as i32)))
        }

        fn or_bits(a: __m512, b: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_or_si512(_mm512_castps_si512(a), _mm512_castps_si512(b)))
        }

        fn round<T>(a: __m512) -> __m512 {
            match T::ENCODING {
                Encoding::Bf16 => {
                    _mm512_castsi512_ps(_mm512_and_si512(round_high_half(a), _mm512_set1_epi32(HIGH_HALF as i32)))
                }
                Encoding::F16 => _mm512_cvtph_ps(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)),
                Encoding::F32 => a,
            }
        }
    }

    #[inline(always)]
    fn has_pair_product(self) -> bool {
        self.bf16
    }

    #[inline(always)]
    unsafe fn mul_add_pairs(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: the caller promises that the extension was detected.
        unsafe { dot_bf16(a, b, c) }
    }

    #[inline(always)]
    fn sum_lanes(self, a: __m512) -> f32 {
        let [low, high] = self.halves(a);
        self.narrow.sum_lanes(self.narrow.add(low, high))
    }

    #[inline(always)]
    fn max_lane(self, a: __m512) -> f32 {
        let [low, high] = self.halves(a);
        self.narrow.max_lane(self.narrow.max(low, high))
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.narrow.prefetch(address);
    }

    // AVX-512F has no 16-bit arithmetic.
    #[inline(always)]
    fn mul_add_integer_pairs(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        let (a, b, c) = (self.halves(a), self.halves(b), self.halves(c));
        self.joined(
            self.narrow.mul_add_integer_pairs(a[0], b[0], c[0]),
            self.narrow.mul_add_integer_pairs(a[1], b[1], c[1]),
        )
    }

    #[inline(always)]
    unsafe fn load_words_across(self, src: *const u8, stride: usize) -> [__m512; 4] {
        // SAFETY: the caller promises sixteen lanes' bytes.
        let (low, high) = unsafe {
            (self.narrow.load_words_across(src, stride), self.narrow.load_words_across(src.add(8 * stride), stride))
        };
        [
            self.joined(low[0], high[0]),
            self.joined(low[1], high[1]),
            self.joined(low[2], high[2]),
            self.joined(low[3], high[3]),
        ]
    }

    #[inline(always)]
    unsafe fn load_integers(self, src: *const i8) -> __m512 {
        // SAFETY: the instructions were detected, and the caller promises sixteen bytes.
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(src.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_integer_pairs(self, src: *const i8) -> __m512 {
        // SAFETY: the caller promises thirty-two bytes.
        unsafe { self.joined(self.narrow.load_integer_pairs(src), self.narrow.load_integer_pairs(src.add(16))) }
    }

    #[inline(always)]
    unsafe fn load<T: Element>(self, src: *const T) -> __m512 {
        // SAFETY: the instructions were detected, and the caller promises sixteen elements.
        unsafe {
            match T::ENCODING {
                Encoding::Bf16 => {
                    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(src.cast()))))
                }
                Encoding::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(src.cast())),
                Encoding::F32 => _mm512_loadu_ps(src.cast()),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, dst: *mut T, a: __m512) {
        // SAFETY: the instructions were detected, and the caller promises room for sixteen elements.
        unsafe {
            match T::ENCODING {
                Encoding::Bf16 => {
                    _mm256_storeu_si256(dst.cast(), _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(round_high_half(a))));
                }
                Encoding::F16 => _mm256_storeu_si256(dst.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)),
                Encoding::F32 => _mm512_storeu_ps(dst.cast(), a),
            }
        }
    }

    #[inline(always)]
    unsafe fn transpose<T: Element>(self, src: *const T, src_stride: usize, dst: *mut f32, dst_stride: usize) {
        for (row, column) in [(0, 0), (0, 8), (8, 0), (8, 8)] {
            // SAFETY: these are quarters of the squares that the caller promises.
            unsafe {
                let (src, dst) = (src.add(row * src_stride + column), dst.add(column * dst_stride + row));
                self.narrow.transpose(src, src_stride, dst, dst_stride);
            }
        }
    }
}
