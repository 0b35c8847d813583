//! Rows of floats to int8. Halves round to even.

use super::element::{Element, convert};
use super::memory::{Scratch, SharedOutput};
use super::pool::ThreadPool;
use super::simd::{Simd, with_simd};

/// Has `fill(row, values)` produce each `width`-long row, then quantises it by its own scale, `max|x| / 127`.
///
/// A row of zeros has the scale 0, and a row with a NaN the scale NaN.
pub fn dynamic(
    pool: &ThreadPool,
    width: usize,
    fill: &(dyn Fn(usize, &mut [f32]) + Sync),
    out: &mut [i8],
    scales: &mut [f32],
) {
    let scales = SharedOutput::new(scales);
    pool.for_each_row(out, width, |row, out| {
        let mut scratch = Scratch::take();
        let [values] = scratch.split([width]);
        fill(row, values);
        let scale = with_simd!(pool.instruction_set(), |s| {
            // Magnitudes order as their bits do, with NaN on top.
            let mut peak = 0;
            for value in &*values {
                peak = peak.max(value.abs().to_bits());
            }
            let scale = f32::from_bits(peak) / 127.0;
            let divisor = if scale > 0.0 { scale } else { 1.0 };
            for (out, value) in out.iter_mut().zip(&*values) {
                *out = nearest_int8(value / divisor);
            }
            scale
        });
        // SAFETY: each row is visited once.
        unsafe { scales.part(row, 1)[0] = scale };
    });
}

/// Smooths a row before it is quantised.
pub fn multiply(values: &mut [f32], factors: &[f32]) {
    values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
}

/// `out = x * scales + offsets` over rows as wide as `scales`, saturating.
pub fn affine<T: Element>(pool: &ThreadPool, x: &[T], scales: &[f32], offsets: &[f32], out: &mut [i8]) {
    let width = scales.len();
    assert_eq!((x.len(), offsets.len()), (out.len(), width));
    pool.for_each_row(out, width, |row, out| {
        let mut scratch = Scratch::take();
        let [values] = scratch.split([width]);
        with_simd!(pool.instruction_set(), |s| {
            convert(s, &x[row * width..][..width], values);
            for ((out, value), (scale, offset)) in out.iter_mut().zip(&*values).zip(scales.iter().zip(offsets)) {
                *out = nearest_int8(value * scale + offset);
            }
        });
    });
}

#[inline(always)]
fn nearest_int8(value: f32) -> i8 {
    // Adding this rounds to an integer and leaves it in the low bits. Unlike a cast, that vectorises.
    const ROUNDER: f32 = 12_582_912.0;
    (value.clamp(-128.0, 127.0) + ROUNDER).to_bits() as i8
}
