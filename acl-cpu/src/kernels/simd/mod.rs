//! The vector operations that kernels are written in, and the choice of instruction set at run time.
//!
//! Another instruction set is one file that implements [`Simd`], a variant of [`Backend`], and a line each in
//! [`InstructionSet::detected`] and `with_backend!`.
//!
//! Vector instructions are only emitted inside [`Simd::enter`], and only for code inlined into it. So helpers are
//! `#[inline(always)]`, and kernels use `for` loops where a closure passed to an iterator might be left out of line.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod nibbles;
mod portable;
mod self_check;

use std::sync::LazyLock;

pub(super) use self::nibbles::{LIMB_BITS, Limbs, LookedUp, Table};
use super::element::Element;

/// The most lanes that any instruction set has.
pub(super) const MAX_LANES: usize = 16;
/// The bits of an `f32` that a `bf16` keeps.
const HIGH_HALF: u32 = 0xffff_0000;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet(pub(super) Backend);

#[derive(Clone, Copy, Debug)]
pub(super) enum Backend {
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    #[cfg(all(test, target_arch = "x86_64"))]
    Avx512Model(portable::Portable<MAX_LANES>),
    Portable(portable::Portable<4>),
}

impl InstructionSet {
    /// All that this processor has and that pass a quick check of their operations, fastest first. The last is the
    /// portable one.
    pub fn available() -> Vec<Self> {
        let mut sets = Self::detected();
        sets.retain(|set| matches!(set.0, Backend::Portable(_)) || set.first_fault().is_none());
        sets
    }

    pub(super) fn detected() -> Vec<Self> {
        let backends = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect_extended().map(Backend::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Backend::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Backend::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Backend::Neon),
            #[cfg(all(test, target_arch = "x86_64"))]
            Some(Backend::Avx512Model(portable::Portable)),
            Some(Backend::Portable(portable::Portable)),
        ];
        backends.into_iter().flatten().map(Self).collect()
    }

    /// The first kind of operation that disagrees with plain arithmetic.
    pub(super) fn first_fault(self) -> Option<&'static str> {
        with_backend!(self, |s| self_check::first_fault(s))
    }

    /// The fastest that this processor has, among those of the kind in `ACL_CPU_SIMD` if that is set. It is for
    /// [`Options::from_env`](crate::Options::from_env) to refuse a kind that the processor lacks.
    pub fn best() -> Self {
        static BEST: LazyLock<InstructionSet> = LazyLock::new(|| {
            let named = std::env::var("ACL_CPU_SIMD").ok().and_then(|kind| InstructionSet::named(kind.trim()));
            named.unwrap_or_else(|| InstructionSet::available()[0])
        });
        *BEST
    }

    /// The fastest of the kind `avx512`, `avx2`, `neon` or `portable`, if this processor has that.
    pub(crate) fn named(kind: &str) -> Option<Self> {
        let is_of_kind = |name: &str| name.replace('-', "").eq_ignore_ascii_case(&kind.replace('-', ""));
        Self::available().into_iter().find(|set| set.name().split(' ').next().is_some_and(is_of_kind))
    }

    /// A name for reports.
    pub fn name(self) -> &'static str {
        with_backend!(self, |s| s.name())
    }
}

/// Evaluates `$body` with `$s` bound to the [`Simd`] implementation of an [`InstructionSet`].
macro_rules! with_backend {
    ($set:expr, |$s:ident| $body:expr) => {
        match $set.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::simd::Backend::Avx2($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::simd::Backend::Avx512($s) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::kernels::simd::Backend::Neon($s) => $body,
            #[cfg(all(test, target_arch = "x86_64"))]
            $crate::kernels::simd::Backend::Avx512Model($s) => $body,
            $crate::kernels::simd::Backend::Portable($s) => $body,
        }
    };
}

/// Evaluates `$body` with the instructions of `$s` enabled.
macro_rules! vectorized {
    ($s:ident, $body:expr) => {
        $s.enter(
            #[inline(always)]
            || $body,
        )
    };
}

/// `with_backend!` and `vectorized!` in one.
macro_rules! with_simd {
    ($set:expr, |$s:ident| $body:expr) => {
        $crate::kernels::simd::with_backend!($set, |$s| $crate::kernels::simd::vectorized!($s, $body))
    };
}

/// Defines methods of an instruction set whose bodies use its intrinsics but touch no memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! register_ops {
    ($(fn $name:ident $(<$element:ident>)? ($($arg:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name $(<$element: Element>)? (self, $($arg: $type),*) -> $result {
            // SAFETY: `self` exists only where its instructions were detected.
            unsafe { $body }
        }
    )*};
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use register_ops;
pub(super) use {vectorized, with_backend, with_simd};

/// Operations on vectors of `f32`. Holding a value proves that the processor has the instructions.
pub(super) trait Simd: Copy + Send + Sync {
    type Vector: Copy;
    const LANES: usize;
    /// How many vectors the registers hold.
    const REGISTERS: usize = 16;

    fn name(self) -> &'static str;
    /// Calls `f`, compiled for this instruction set.
    fn enter<R>(self, f: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, fused where that is faster.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `b` where either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `b` where either is NaN.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Moves the low nine bits of each lane into the place of its sign and exponent.
    fn shift_into_exponent(self, a: Self::Vector) -> Self::Vector;
    /// The nearest values that `T` holds.
    fn round<T: Element>(self, a: Self::Vector) -> Self::Vector;

    /// Takes the bits of each lane as two neighbouring `bf16`, and widens the first ones and the second ones.
    fn split_pairs(self, a: Self::Vector) -> [Self::Vector; 2];

    /// Undoes [`Self::split_pairs`], for values that `bf16` holds.
    #[inline(always)]
    fn join_pairs(self, [first, second]: [Self::Vector; 2]) -> Self::Vector {
        let mut lanes = [0.0f32; MAX_LANES];
        self.write(&mut lanes, first);
        self.or_bits(self.read(&lanes.map(|lane| f32::from_bits(lane.to_bits() >> 16))), second)
    }

    /// Whether [`Self::mul_add_pairs`] is one instruction.
    #[inline(always)]
    fn has_pair_product(self) -> bool {
        false
    }

    /// `c` plus the dot product of the two `bf16` in each lane of `a` and `b`. Subnormals may count as zero.
    ///
    /// # Safety
    /// [`Self::has_pair_product`] must be true.
    #[inline(always)]
    unsafe fn mul_add_pairs(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        let (a, b) = (self.split_pairs(a), self.split_pairs(b));
        self.mul_add(a[0], b[0], self.mul_add(a[1], b[1], c))
    }

    /// Flips the bits of `mask` in each lane.
    fn flip_bits(self, a: Self::Vector, mask: u32) -> Self::Vector;
    /// The value of each lane's bits under `mask`, taken as an `i32`.
    fn masked_integer(self, a: Self::Vector, mask: u32) -> Self::Vector;
    /// The bits that are set in either.
    fn or_bits(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `c` plus the dot product of the two `i16` in each lane of `a` and `b`, with the lanes of `c` as wrapping `i32`.
    fn mul_add_integer_pairs(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// Whether [`Self::limb_product`] is faster than converting the nibbles to floats.
    const HAS_LIMB_PRODUCT: bool = false;

    /// For each lane, `start` plus the dot product of its 32 unsigned nibbles with the integers in `limbs`. The sum is
    /// exact until it becomes a float.
    #[inline(always)]
    fn limb_product(self, words: [Self::Vector; 4], limbs: &Limbs, start: i32) -> Self::Vector {
        nibbles::limb_product(self, words, limbs, start)
    }

    /// Readies the sixteen values in the first vectors, which `T` must hold exactly, for [`Self::look_up`].
    #[inline(always)]
    fn table<T: Element>(self, values: [Self::Vector; 4]) -> Table<Self> {
        values
    }

    /// The entry of `table` for each nibble of `bytes`.
    #[inline(always)]
    fn look_up<T: Element>(self, table: &Table<Self>, bytes: &[u8; 16]) -> LookedUp<Self> {
        nibbles::look_up(self, table, bytes)
    }

    /// Which nibble's entry [`Self::look_up`] puts at `position`.
    #[inline(always)]
    fn lookup_order<T: Element>(position: usize) -> usize {
        nibbles::low_then_high(position)
    }

    /// Gives each lane four neighbouring words, one in each vector. A lane's are `stride` bytes after the last lane's.
    ///
    /// # Safety
    /// Those 16 bytes must be readable for every lane. They need not be aligned.
    unsafe fn load_words_across(self, src: *const u8, stride: usize) -> [Self::Vector; 4];

    /// [`Self::load_words_across`] for `LANES` words of each lane, in the first vectors.
    ///
    /// # Safety
    /// Those `4 * LANES` bytes must be readable for every lane.
    #[inline(always)]
    unsafe fn load_square_across(self, src: *const u8, stride: usize) -> [Self::Vector; MAX_LANES] {
        let mut words = [self.splat(0.0); MAX_LANES];
        for (piece, words) in words[..Self::LANES].as_chunks_mut().0.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *words = unsafe { self.load_words_across(src.add(16 * piece), stride) };
        }
        words
    }

    /// Converts bytes to floats.
    ///
    /// # Safety
    /// `LANES` bytes must be readable at `src`.
    unsafe fn load_integers(self, src: *const i8) -> Self::Vector;

    /// Widens bytes to `i16`, two to a lane.
    ///
    /// # Safety
    /// `2 * LANES` bytes must be readable at `src`.
    unsafe fn load_integer_pairs(self, src: *const i8) -> Self::Vector;

    /// Fills the lanes with raw bits.
    ///
    /// # Safety
    /// `4 * LANES` bytes must be readable at `src`, which need not be aligned.
    #[inline(always)]
    unsafe fn load_bits(self, src: *const u8) -> Self::Vector {
        // SAFETY: a vector is that many bytes, any of which are valid.
        unsafe { src.cast::<Self::Vector>().read_unaligned() }
    }

    /// [`Self::load_bits`] from the start of `src`.
    #[inline(always)]
    fn read_bits(self, src: &[u8]) -> Self::Vector {
        // SAFETY: the slice has all the bytes.
        unsafe { self.load_bits(src[..4 * Self::LANES].as_ptr()) }
    }

    fn sum_lanes(self, a: Self::Vector) -> f32;
    /// [`Self::sum_lanes`] of each, perhaps in another order.
    #[inline(always)]
    fn sum_four(self, [a, b, c, d]: [Self::Vector; 4]) -> [f32; 4] {
        [self.sum_lanes(a), self.sum_lanes(b), self.sum_lanes(c), self.sum_lanes(d)]
    }
    /// Of lanes that are not NaN.
    fn max_lane(self, a: Self::Vector) -> f32;
    /// Whether `a <= b` in every lane, which a NaN makes false.
    fn all_at_most(self, a: Self::Vector, b: Self::Vector) -> bool;

    /// Whether memory is read fastest in few streams that are prefetched far ahead, as on Zen 5. Ice Lake wants many.
    /// Other cores are taken to be like their maker's.
    #[inline(always)]
    fn prefers_few_streams(self) -> bool {
        false
    }

    /// Hints that `address`, which need not be valid, will be read soon.
    fn prefetch(self, address: *const u8);
    /// The same for a later read, which need bring it only as far as the second-level cache.
    fn prefetch_far(self, address: *const u8);

    /// # Safety
    /// `LANES` elements must be readable at `src`.
    unsafe fn load<T: Element>(self, src: *const T) -> Self::Vector;

    /// # Safety
    /// `LANES` elements must be writable at `dst`.
    unsafe fn store<T: Element>(self, dst: *mut T, a: Self::Vector);

    /// Widens and transposes a square of `LANES` rows.
    ///
    /// # Safety
    /// The square must be readable at `src` and writable at `dst`, each with its stride between rows.
    unsafe fn transpose<T: Element>(self, src: *const T, src_stride: usize, dst: *mut f32, dst_stride: usize);

    /// The first `LANES` elements of `src`, padded with zeros.
    #[inline(always)]
    fn read<T: Element>(self, src: &[T]) -> Self::Vector {
        self.read_or(src, 0.0)
    }

    /// The first `LANES` elements of `src`, padded with `fill`.
    #[inline(always)]
    fn read_or<T: Element>(self, src: &[T], fill: f32) -> Self::Vector {
        const { assert!(Self::LANES <= MAX_LANES) };
        // SAFETY: both sources have at least `LANES` elements.
        unsafe { if src.len() >= Self::LANES { self.load(src.as_ptr()) } else { self.load(pad(src, fill).as_ptr()) } }
    }

    /// Writes as many lanes as `dst` has room for.
    #[inline(always)]
    fn write<T: Element>(self, dst: &mut [T], a: Self::Vector) {
        if dst.len() >= Self::LANES {
            // SAFETY: the length was just checked.
            unsafe { self.store(dst.as_mut_ptr(), a) };
        } else {
            let mut lanes = [0.0; MAX_LANES];
            // SAFETY: no instruction set has more than `MAX_LANES`.
            unsafe { self.store(lanes.as_mut_ptr(), a) };
            write_short(dst, &lanes);
        }
    }

    /// `e^x` to a few units in the last place. It is 0 below -87.7 and infinite above 88.4.
    #[inline(always)]
    fn exp(self, x: Self::Vector) -> Self::Vector {
        self.exp_each([x])[0]
    }

    /// [`Self::exp`] of several vectors in step, which hides the latency of the series.
    #[inline(always)]
    fn exp_each<const N: usize>(self, mut x: [Self::Vector; N]) -> [Self::Vector; N] {
        // Adding this rounds to an integer and leaves it, biased as an exponent, in the low bits.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        // The high part has so few bits that its product with `n` is exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

        // e^x = 2^n * e^r with |r| <= ln(2) / 2, where Taylor's series converges quickly.
        let (mut powers, mut series) = (x, [self.splat(1.0 / 720.0); N]);
        for (r, power) in x.iter_mut().zip(&mut powers) {
            let x = self.min(self.splat(89.0), self.max(self.splat(-88.0), *r));
            let biased = self.mul_add(x, self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDER));
            let n = self.sub(biased, self.splat(ROUNDER));
            *r = self.mul_add(n, self.splat(-LN_2_LOW), self.mul_add(n, self.splat(-LN_2_HIGH), x));
            *power = self.shift_into_exponent(biased);
        }
        for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            for (series, &r) in series.iter_mut().zip(&x) {
                *series = self.mul_add(*series, r, self.splat(1.0 / factorial));
            }
        }
        for (series, &power) in series.iter_mut().zip(&powers) {
            *series = self.mul(*series, power);
        }
        series
    }

    /// The largest element of `x` that is not NaN, or minus infinity.
    #[inline(always)]
    fn max_of<T: Element>(self, x: &[T]) -> f32 {
        let mut max = self.splat(f32::NEG_INFINITY);
        for x in x.chunks(Self::LANES) {
            max = self.max(self.read_or(x, f32::NEG_INFINITY), max);
        }
        self.max_lane(max)
    }

    /// `sums += weight * x`.
    #[inline(always)]
    fn add_scaled<T: Element>(self, sums: &mut [f32], weight: f32, x: &[T]) {
        assert_eq!(sums.len(), x.len());
        for (sums, x) in sums.chunks_mut(Self::LANES).zip(x.chunks(Self::LANES)) {
            self.write(sums, self.mul_add(self.splat(weight), self.read(x), self.read(sums)));
        }
    }

    /// `x *= factor`.
    #[inline(always)]
    fn scale(self, x: &mut [f32], factor: f32) {
        for x in x.chunks_mut(Self::LANES) {
            self.write(x, self.mul(self.splat(factor), self.read(x)));
        }
    }
}

#[cold]
#[inline(never)]
fn pad<T: Element>(src: &[T], fill: f32) -> [f32; MAX_LANES] {
    let mut lanes = [fill; MAX_LANES];
    lanes.iter_mut().zip(src).for_each(|(lane, x)| *lane = x.to_f32());
    lanes
}

#[cold]
#[inline(never)]
fn write_short<T: Element>(dst: &mut [T], lanes: &[f32; MAX_LANES]) {
    dst.iter_mut().zip(lanes).for_each(|(x, &lane)| *x = T::from_f32(lane));
}
