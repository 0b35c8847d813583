//! Rows of `x`, cut into *runs* of 32 values and readied for int4 weights. Every form holds the values exactly.

use super::fields::Fields;
use super::scaling::ROUNDER;
use crate::kernels::element::{Element, convert};
use crate::kernels::simd::{LIMB_BITS, Limbs, Simd, vectorized};

/// The 32-bit words of a column that meet one run.
pub(super) const WORDS: usize = 4;
pub(super) const FIELDS: usize = Fields::<4>::COUNT;
pub(super) const RUN: usize = WORDS * FIELDS;
/// The bits of magnitude that [`Limbs`] hold.
const INTEGER_BITS: u32 = 3 * LIMB_BITS as u32;

/// A run, for weights that are decoded to floats.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Floats {
    /// See [`Simd::lookup_order`].
    pub in_lookup_order: [f32; RUN],
    /// The values times the units of their fields.
    pub in_units: [f32; RUN],
    /// For each word, what cancels the excess of its fields.
    pub starts: [f32; WORDS],
    /// Keeps the next run's vectors within cache lines.
    padding: [f32; 16 - WORDS],
}

/// A run as integers times a power of two.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Integers {
    pub limbs: Limbs,
    /// What cancels the excess of unsigned nibbles.
    pub start: i32,
    pub unit: f32,
    /// 1, or 0 if the values are too far apart to be such integers.
    pub fits: u32,
}

// SAFETY: both are `repr(C)` and made of plain numbers, in fields whose sizes are multiples of their alignment of 4.
unsafe impl bytemuck::Zeroable for Floats {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Floats {}
// SAFETY: as above.
unsafe impl bytemuck::Zeroable for Integers {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Integers {}

/// Fills `floats` as `[run, row]`, and `integers`, which is empty unless there is one row. Zeros pad the last run.
pub(super) fn arrange<S: Simd, T: Element>(s: S, x: &[T], k: usize, floats: &mut [Floats], integers: &mut [Integers]) {
    let rows = x.len() / k;
    vectorized!(s, {
        for (row, x) in x.chunks_exact(k).enumerate() {
            for (run, x) in x.chunks(RUN).enumerate() {
                let Floats { in_lookup_order, in_units, starts, .. } = &mut floats[run * rows + row];
                let values = &mut [0.0; RUN];
                convert(s, x, &mut values[..x.len()]);
                for (position, value) in in_lookup_order.iter_mut().enumerate() {
                    *value = values[S::lookup_order::<T>(position)];
                }
                if let Some(integers) = integers.get_mut(run)
                    && integers.fill(values)
                {
                    continue;
                }
                *starts = [0.0; WORDS];
                for field in 0..FIELDS {
                    for (word, start) in starts.iter_mut().enumerate() {
                        let at = word * FIELDS + field;
                        in_units[at] = values[at] * Fields::<4>::unit(field);
                        *start -= values[at] * Fields::<4>::excess(field);
                    }
                }
            }
        }
    });
}

impl Integers {
    /// Whether every value fits, to the last bit.
    #[inline(always)]
    fn fill(&mut self, values: &[f32; RUN]) -> bool {
        let mut peak = 0;
        for value in values {
            peak = value.abs().to_bits().max(peak);
        }
        let exponent = (peak >> 23).max(INTEGER_BITS) + 1 - INTEGER_BITS;
        let [unit, inverse] = [exponent, 254 - exponent].map(|exponent| f32::from_bits(exponent << 23));
        let (mut integers, mut fits, mut sum) = ([0; RUN], peak < f32::INFINITY.to_bits(), 0i32);
        for (integer, &value) in integers.iter_mut().zip(values) {
            *integer = (value * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
            fits &= (*integer as f32 * unit == value) & (*integer < 1 << INTEGER_BITS);
            sum = sum.wrapping_add(*integer);
        }
        for (limb, digits) in self.limbs.iter_mut().enumerate() {
            // The top limb keeps the sign.
            let mask = if limb == 2 { -1 } else { (1 << LIMB_BITS) - 1 };
            for (at, pair) in integers.as_chunks::<2>().0.iter().enumerate() {
                digits[0][at] = (pair[0] >> (limb * LIMB_BITS) & mask) as i8;
                digits[1][at] = (pair[1] >> (limb * LIMB_BITS) & mask) as i8;
            }
        }
        (self.start, self.unit, self.fits) = (sum.wrapping_mul(-8), unit, fits.into());
        fits
    }
}
