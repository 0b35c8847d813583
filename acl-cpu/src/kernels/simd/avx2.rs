//! AVX2 with FMA and F16C: eight lanes.

use std::arch::x86_64::*;

use super::{HIGH_HALF, LIMB_BITS, Limbs, LookedUp, Simd, Table, nibbles, register_ops};
use crate::kernels::element::{Element, Encoding};

#[derive(Clone, Copy, Debug)]
pub struct Avx2 {
    is_amd: bool,
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then(|| Self { is_amd: __cpuid(0).ebx.to_le_bytes() == *b"Auth" })
    }
}

impl Avx2 {
    register_ops! {
        // Rounds to nearest even in the high half of each lane, and leaves the low half unspecified.
        fn round_high_half(a: __m256) -> __m256i {
            let bits = _mm256_castps_si256(a);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
            // The carry could turn a NaN into a number. All ones is a NaN.
            _mm256_or_si256(rounded, _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(a, a)))
        }

        // Transposes the 4x4 square in the low halves of `rows`, and the one in the high halves.
        fn transpose_halves(rows: [__m256; 4]) -> [__m256; 4] {
            let [a, b, c, d] = rows;
            let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            [
                _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
                _mm256_shuffle_ps::<0xee>(ab_low, cd_low),
                _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
            ]
        }
    }
}

impl Simd for Avx2 {
    type Vector = __m256;
    const LANES: usize = 8;
    const HAS_LIMB_PRODUCT: bool = true;

    fn name(self) -> &'static str {
        "AVX2"
    }

    #[inline(always)]
    fn enter<R>(self, f: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(f: impl FnOnce() -> R) -> R {
            f()
        }
        // SAFETY: an `Avx2` exists only where the instructions were detected.
        unsafe { enabled(f) }
    }

    register_ops! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn all_at_most(a: __m256, b: __m256) -> bool { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LE_OQ>(a, b)) == 0xff }

        fn shift_into_exponent(a: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)))
        }

        fn split_pairs(a: __m256) -> [__m256; 2] {
            let bits = _mm256_castps_si256(a);
            let odd = _mm256_and_si256(bits, _mm256_set1_epi32(HIGH_HALF as i32));
            [_mm256_castsi256_ps(_mm256_slli_epi32::<16>(bits)), _mm256_castsi256_ps(odd)]
        }

        fn flip_bits(a: __m256, mask: u32) -> __m256 { _mm256_xor_ps(a, _mm256_set1_ps(f32::from_bits(mask))) }

        fn masked_integer(a: __m256, mask: u32) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_and_si256(_mm256_castps_si256(a), _mm256_set1_epi32(mask as i32)))
        }

        fn or_bits(a: __m256, b: __m256) -> __m256 { _mm256_or_ps(a, b) }

        fn limb_product(words: [__m256; 4], limbs: &Limbs, start: i32) -> __m256 {
            // Each half of a lane sums sixteen products of at most 15 * 128, which an `i16` holds.
            let mut sums = [_mm256_setzero_si256(); 3];
            for (word, words) in words.into_iter().enumerate() {
                let words = _mm256_castps_si256(words);
                for (parity, bytes) in [words, _mm256_srli_epi16::<4>(words)].into_iter().enumerate() {
                    let nibbles = _mm256_and_si256(bytes, _mm256_set1_epi8(0xf));
                    for (sum, limb) in sums.iter_mut().zip(limbs) {
                        let digits = _mm256_set1_epi32(bytemuck::cast(limb[parity].as_chunks::<4>().0[word]));
                        *sum = _mm256_add_epi16(*sum, _mm256_maddubs_epi16(nibbles, digits));
                    }
                }
            }
            let mut total = _mm256_set1_epi32(start);
            for (limb, sum) in sums.into_iter().enumerate() {
                total = _mm256_add_epi32(total, _mm256_madd_epi16(sum, _mm256_set1_epi16(1 << (limb * LIMB_BITS))));
            }
            _mm256_cvtepi32_ps(total)
        }

        fn mul_add_integer_pairs(a: __m256, b: __m256, c: __m256) -> __m256 {
            let products = _mm256_madd_epi16(_mm256_castps_si256(a), _mm256_castps_si256(b));
            _mm256_castsi256_ps(_mm256_add_epi32(products, _mm256_castps_si256(c)))
        }

        fn round<T>(a: __m256) -> __m256 {
            match T::ENCODING {
                Encoding::Bf16 => {
                    let bits = Avx2 { is_amd: false }.round_high_half(a);
                    _mm256_castsi256_ps(_mm256_and_si256(bits, _mm256_set1_epi32(HIGH_HALF as i32)))
                }
                Encoding::F16 => _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)),
                Encoding::F32 => a,
            }
        }

        fn sum_lanes(a: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }

        fn sum_four(vectors: [__m256; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let all = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
        }

        fn max_lane(a: __m256) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }

        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }

        // 16-bit values become a vector of their low bytes and one of their high bytes, each in both halves.
        fn table<T>(values: [__m256; 4]) -> Table<Self> {
            let [a, b, ..] = values;
            let [low, high] = match T::ENCODING {
                Encoding::F32 => return values,
                Encoding::Bf16 => {
                    let pairs = _mm256_or_si256(_mm256_srli_epi32::<16>(_mm256_castps_si256(a)), _mm256_castps_si256(b));
                    let by_byte = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
                    let words = _mm256_shuffle_epi8(pairs, _mm256_broadcastsi128_si256(by_byte));
                    [
                        _mm256_permutevar8x32_epi32(words, _mm256_setr_epi32(0, 4, 2, 6, 0, 4, 2, 6)),
                        _mm256_permutevar8x32_epi32(words, _mm256_setr_epi32(1, 5, 3, 7, 1, 5, 3, 7)),
                    ]
                }
                Encoding::F16 => {
                    const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
                    let entries = _mm256_setr_m128i(_mm256_cvtps_ph::<NEAREST>(a), _mm256_cvtps_ph::<NEAREST>(b));
                    let by_byte = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
                    let eights = _mm256_shuffle_epi8(entries, _mm256_broadcastsi128_si256(by_byte));
                    [_mm256_permute4x64_epi64::<0b10_00_10_00>(eights), _mm256_permute4x64_epi64::<0b11_01_11_01>(eights)]
                }
            };
            [_mm256_castsi256_ps(low), _mm256_castsi256_ps(high), a, b]
        }
    }

    #[inline(always)]
    fn prefers_few_streams(self) -> bool {
        self.is_amd
    }

    /// Zen 5 is up to a tenth faster if even these lines go to the first-level cache.
    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        // SAFETY: every x86-64 processor has the instruction, which takes any address.
        if self.is_amd { self.prefetch(address) } else { unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) } }
    }

    #[inline(always)]
    fn look_up<T: Element>(self, table: &Table<Self>, bytes: &[u8; 16]) -> LookedUp<Self> {
        if T::ENCODING == Encoding::F32 {
            return nibbles::look_up(self, table, bytes);
        }
        // SAFETY: the instructions were detected, and the load reads the 16 bytes that it is given.
        let [a, b, c, d] = unsafe {
            let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(bytes.as_ptr().cast()));
            let shifted = _mm256_srlv_epi32(twice, _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4));
            let nibbles = _mm256_and_si256(shifted, _mm256_set1_epi8(0xf));
            let low = _mm256_shuffle_epi8(_mm256_castps_si256(table[0]), nibbles);
            let high = _mm256_shuffle_epi8(_mm256_castps_si256(table[1]), nibbles);
            let (first, last) = (_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high));
            if T::ENCODING == Encoding::Bf16 {
                let (first, last) = (_mm256_castsi256_ps(first), _mm256_castsi256_ps(last));
                let ([a, b], [c, d]) = (self.split_pairs(first), self.split_pairs(last));
                [a, b, c, d]
            } else {
                [
                    _mm256_cvtph_ps(_mm256_castsi256_si128(first)),
                    _mm256_cvtph_ps(_mm256_castsi256_si128(last)),
                    _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(first)),
                    _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(last)),
                ]
            }
        };
        [a, b, c, d, a, b, c, d]
    }

    #[inline(always)]
    fn lookup_order<T: Element>(position: usize) -> usize {
        if T::ENCODING != Encoding::Bf16 {
            return nibbles::low_then_high(position);
        }
        let (vector, lane) = (position / 8, position % 8);
        2 * (vector / 2 * 8 + lane % 4 * 2 + vector % 2) + lane / 4
    }

    #[inline(always)]
    unsafe fn load_words_across(self, src: *const u8, stride: usize) -> [__m256; 4] {
        let mut rows = [self.splat(0.0); 4];
        for (lane, row) in rows.iter_mut().enumerate() {
            // SAFETY: the instructions were detected, and the caller promises each lane's bytes.
            *row = unsafe {
                let (low, high) = (src.add(lane * stride), src.add((lane + 4) * stride));
                _mm256_castsi256_ps(_mm256_loadu2_m128i(high.cast(), low.cast()))
            };
        }
        self.transpose_halves(rows)
    }

    #[inline(always)]
    unsafe fn load_integers(self, src: *const i8) -> __m256 {
        // SAFETY: the instructions were detected, and the caller promises eight bytes.
        unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(src.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_integer_pairs(self, src: *const i8) -> __m256 {
        // SAFETY: the instructions were detected, and the caller promises sixteen bytes.
        unsafe { _mm256_castsi256_ps(_mm256_cvtepi8_epi16(_mm_loadu_si128(src.cast()))) }
    }

    #[inline(always)]
    unsafe fn load<T: Element>(self, src: *const T) -> __m256 {
        // SAFETY: the instructions were detected, and the caller promises eight elements.
        unsafe {
            match T::ENCODING {
                Encoding::Bf16 => {
                    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(src.cast()))))
                }
                Encoding::F16 => _mm256_cvtph_ps(_mm_loadu_si128(src.cast())),
                Encoding::F32 => _mm256_loadu_ps(src.cast()),
            }
        }
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, dst: *mut T, a: __m256) {
        // SAFETY: the instructions were detected, and the caller promises room for eight elements.
        unsafe {
            match T::ENCODING {
                Encoding::Bf16 => {
                    let bits = _mm256_srli_epi32::<16>(self.round_high_half(a));
                    let packed = _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256::<1>(bits));
                    _mm_storeu_si128(dst.cast(), packed);
                }
                Encoding::F16 => _mm_storeu_si128(dst.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)),
                Encoding::F32 => _mm256_storeu_ps(dst.cast(), a),
            }
        }
    }

    #[inline(always)]
    unsafe fn transpose<T: Element>(self, src: *const T, src_stride: usize, dst: *mut f32, dst_stride: usize) {
        // SAFETY: the instructions were detected, and the caller promises both squares.
        unsafe {
            let (mut left, mut right) = ([self.splat(0.0); 4], [self.splat(0.0); 4]);
            for row in 0..4 {
                let (upper, lower) = (src.add(row * src_stride), src.add((row + 4) * src_stride));
                if T::ENCODING == Encoding::Bf16 {
                    left[row] = _mm256_castsi256_ps(_mm256_loadu2_m128i(lower.cast(), upper.cast()));
                } else {
                    let (upper, lower) = (self.load(upper), self.load(lower));
                    left[row] = _mm256_permute2f128_ps::<0x20>(upper, lower);
                    right[row] = _mm256_permute2f128_ps::<0x31>(upper, lower);
                }
            }
            let (left, right) = (self.transpose_halves(left), self.transpose_halves(right));
            for i in 0..4 {
                if T::ENCODING == Encoding::Bf16 {
                    // Neighbours moved together as one lane, which halves the shuffles.
                    let [even, odd] = self.split_pairs(left[i]);
                    self.store(dst.add(2 * i * dst_stride), even);
                    self.store(dst.add((2 * i + 1) * dst_stride), odd);
                } else {
                    self.store(dst.add(i * dst_stride), left[i]);
                    self.store(dst.add((i + 4) * dst_stride), right[i]);
                }
            }
        }
    }
}
