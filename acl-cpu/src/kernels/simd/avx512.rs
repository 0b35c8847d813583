//! AVX-512F and BW, with the dot products of bytes and of `bf16` where present: sixteen lanes.

use std::arch::asm;
use std::arch::x86_64::*;

use super::avx2::Avx2;
use super::{HIGH_HALF, LIMB_BITS, Limbs, LookedUp, Simd, Table, register_ops};
use crate::kernels::element::{Element, Encoding};

#[derive(Clone, Copy, Debug)]
pub struct Avx512 {
    narrow: Avx2,
    bf16: bool,
    vnni: bool,
}

impl Avx512 {
    /// Without either dot product.
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        Avx2::detect().filter(|_| present).map(|narrow| Self { narrow, bf16: false, vnni: false })
    }

    /// Every processor with the product of `bf16` has that of bytes too.
    pub fn detect_extended() -> Option<Self> {
        let plain = Self::detect().filter(|_| is_x86_feature_detected!("avx512vnni"))?;
        Some(Self { bf16: is_x86_feature_detected!("avx512bf16"), vnni: true, ..plain })
    }

    /// # Safety
    /// `VNNI` needs that extension.
    #[inline(always)]
    unsafe fn sum_limbs<const VNNI: bool>(self, words: [__m512; 4], limbs: &Limbs, start: i32) -> __m512 {
        // SAFETY: the instructions were detected, and the caller vouches for VNNI.
        unsafe {
            // Without VNNI, each half of a lane sums sixteen products of at most 15 * 128, which an `i16` holds.
            let mut sums = [_mm512_setzero_si512(); 3];
            for (word, words) in words.into_iter().enumerate() {
                let words = _mm512_castps_si512(words);
                let [low, high] = [words, _mm512_srli_epi32::<4>(words)];
                let nibbles =
                    [_mm512_and_si512(low, _mm512_set1_epi8(0xf)), _mm512_and_si512(high, _mm512_set1_epi8(0xf))];
                if VNNI {
                    sums = dot_limbs(nibbles, &limbs.as_flattened().as_flattened()[4 * word..], sums);
                    continue;
                }
                for (sum, limb) in sums.iter_mut().zip(limbs) {
                    for (nibbles, digits) in nibbles.into_iter().zip(limb) {
                        let digits = _mm512_set1_epi32(bytemuck::cast(digits.as_chunks::<4>().0[word]));
                        *sum = _mm512_add_epi16(*sum, _mm512_maddubs_epi16(nibbles, digits));
                    }
                }
            }
            let mut total = _mm512_set1_epi32(start);
            for (limb, sum) in sums.into_iter().enumerate() {
                let term = match VNNI {
                    true => _mm512_sllv_epi32(sum, _mm512_set1_epi32((limb * LIMB_BITS) as i32)),
                    false => _mm512_madd_epi16(sum, _mm512_set1_epi16(1 << (limb * LIMB_BITS))),
                };
                total = _mm512_add_epi32(total, term);
            }
            _mm512_cvtepi32_ps(total)
        }
    }

    register_ops! {
        // Transposes the 4x4 square in each quarter of `rows`.
        fn transpose_quarters(rows: [__m512; 4]) -> [__m512; 4] {
            let [a, b, c, d] = rows;
            let (ab_low, ab_high) = (_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let (cd_low, cd_high) = (_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            [
                _mm512_shuffle_ps::<0x44>(ab_low, cd_low),
                _mm512_shuffle_ps::<0xee>(ab_low, cd_low),
                _mm512_shuffle_ps::<0x44>(ab_high, cd_high),
                _mm512_shuffle_ps::<0xee>(ab_high, cd_high),
            ]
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

/// Adds to each limb's sum the products of a word's low and high `nibbles` with their digits, four of every sixteen in
/// `digits`. In assembly for the same reason.
///
/// # Safety
/// The processor must have AVX512-VNNI.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn dot_limbs(nibbles: [__m512i; 2], digits: &[i8], mut sums: [__m512i; 3]) -> [__m512i; 3] {
    // SAFETY: the caller's promise, and the slice covers every operand.
    unsafe {
        asm!(
            "vpdpbusd {a}, {low}, dword ptr [{digits}]{{1to16}}",
            "vpdpbusd {b}, {low}, dword ptr [{digits} + 32]{{1to16}}",
            "vpdpbusd {c}, {low}, dword ptr [{digits} + 64]{{1to16}}",
            "vpdpbusd {a}, {high}, dword ptr [{digits} + 16]{{1to16}}",
            "vpdpbusd {b}, {high}, dword ptr [{digits} + 48]{{1to16}}",
            "vpdpbusd {c}, {high}, dword ptr [{digits} + 80]{{1to16}}",
            a = inout(zmm_reg) sums[0], b = inout(zmm_reg) sums[1], c = inout(zmm_reg) sums[2],
            low = in(zmm_reg) nibbles[0], high = in(zmm_reg) nibbles[1], digits = in(reg) digits[..84].as_ptr(),
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Avx512 {
    type Vector = __m512;
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const HAS_LIMB_PRODUCT: bool = true;

    fn name(self) -> &'static str {
        match (self.vnni, self.bf16) {
            (_, true) => "AVX-512 with VNNI and bf16",
            (true, _) => "AVX-512 with VNNI",
            _ => "AVX-512",
        }
    }

    #[inline(always)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx2,fma,f16c")]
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

        fn join_pairs(pair: [__m512; 2]) -> __m512 {
            let first = _mm512_srli_epi32::<16>(_mm512_castps_si512(pair[0]));
            _mm512_castsi512_ps(_mm512_or_si512(first, _mm512_castps_si512(pair[1])))
        }

        fn sum_four(vectors: [__m512; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let all = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let high = _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(all)));
            let half = _mm256_add_ps(_mm512_castps512_ps256(all), high);
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps::<1>(half)))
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

        fn mul_add_integer_pairs(a: __m512, b: __m512, c: __m512) -> __m512 {
            let products = _mm512_madd_epi16(_mm512_castps_si512(a), _mm512_castps_si512(b));
            _mm512_castsi512_ps(_mm512_add_epi32(products, _mm512_castps_si512(c)))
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
    fn prefers_few_streams(self) -> bool {
        self.narrow.prefers_few_streams()
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.narrow.prefetch(address);
    }

    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        self.narrow.prefetch_far(address);
    }

    #[inline(always)]
    fn limb_product(self, words: [__m512; 4], limbs: &Limbs, start: i32) -> __m512 {
        // SAFETY: VNNI is used only where it was detected.
        unsafe {
            if self.vnni {
                self.sum_limbs::<true>(words, limbs, start)
            } else {
                self.sum_limbs::<false>(words, limbs, start)
            }
        }
    }

    #[inline(always)]
    fn look_up<T: Element>(self, table: &Table<Self>, bytes: &[u8; 16]) -> LookedUp<Self> {
        let mut values = [table[0]; 8];
        // SAFETY: the instructions were detected, and the load reads the 16 bytes that it is given.
        unsafe {
            // A permutation looks only at the low four bits of each lane.
            let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(bytes.as_ptr().cast()));
            values[0] = _mm512_permutexvar_ps(bytes, table[0]);
            values[1] = _mm512_permutexvar_ps(_mm512_srli_epi32::<4>(bytes), table[0]);
        }
        values
    }

    #[inline(always)]
    unsafe fn load_words_across(self, src: *const u8, stride: usize) -> [__m512; 4] {
        // SAFETY: the instructions were detected, and the caller promises each lane's bytes.
        unsafe {
            let mut rows = [_mm512_setzero_ps(); 4];
            for (lane, row) in rows.iter_mut().enumerate() {
                let at = |quarter: usize| src.add((lane + 4 * quarter) * stride).cast();
                *row = _mm512_castps128_ps512(_mm_loadu_ps(at(0)));
                *row = _mm512_insertf32x4::<1>(*row, _mm_loadu_ps(at(1)));
                *row = _mm512_insertf32x4::<2>(*row, _mm_loadu_ps(at(2)));
                *row = _mm512_insertf32x4::<3>(*row, _mm_loadu_ps(at(3)));
            }
            self.transpose_quarters(rows)
        }
    }

    /// It is done with each cache line at once. Lanes that are a page apart would push each other's lines out.
    #[inline(always)]
    unsafe fn load_square_across(self, src: *const u8, stride: usize) -> [__m512; 16] {
        // SAFETY: the instructions were detected, and the caller promises each lane's bytes.
        unsafe {
            // As `[half of the words, half of the lanes]`, the rows of two lanes that are four apart.
            let mut rows = [[[_mm512_setzero_ps(); 4]; 2]; 2];
            for lane in [0, 1, 2, 3, 8, 9, 10, 11] {
                for (half, rows) in rows.iter_mut().enumerate() {
                    let low = src.add(lane * stride + 32 * half);
                    let (low, high) = (_mm256_loadu_pd(low.cast()), _mm256_loadu_pd(low.add(4 * stride).cast()));
                    rows[lane / 8][lane % 4] =
                        _mm512_castpd_ps(_mm512_insertf64x4::<1>(_mm512_castpd256_pd512(low), high));
                }
            }
            let mut words = [_mm512_setzero_ps(); 16];
            for (half, [first, last]) in rows.into_iter().enumerate() {
                let (first, last) = (self.transpose_quarters(first), self.transpose_quarters(last));
                for word in 0..4 {
                    words[8 * half + word] = _mm512_shuffle_f32x4::<0b10_00_10_00>(first[word], last[word]);
                    words[8 * half + 4 + word] = _mm512_shuffle_f32x4::<0b11_01_11_01>(first[word], last[word]);
                }
            }
            words
        }
    }

    #[inline(always)]
    unsafe fn load_integers(self, src: *const i8) -> __m512 {
        // SAFETY: the instructions were detected, and the caller promises sixteen bytes.
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(src.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_integer_pairs(self, src: *const i8) -> __m512 {
        // SAFETY: the instructions were detected, and the caller promises thirty-two bytes.
        unsafe { _mm512_castsi512_ps(_mm512_cvtepi8_epi16(_mm256_loadu_si256(src.cast()))) }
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
        // SAFETY: every access is to a part of the squares that the caller promises.
        unsafe {
            if T::ENCODING == Encoding::F32 {
                for (column, words) in self.load_square_across(src.cast(), 4 * src_stride).into_iter().enumerate() {
                    self.store(dst.add(column * dst_stride), words);
                }
                return;
            }
            for (row, column) in [(0, 0), (0, 8), (8, 0), (8, 8)] {
                let (src, dst) = (src.add(row * src_stride + column), dst.add(column * dst_stride + row));
                self.narrow.transpose(src, src_stride, dst, dst_stride);
            }
        }
    }
}
