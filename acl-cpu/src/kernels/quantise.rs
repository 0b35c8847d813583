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

pub fn swiglu(gate: f32, up: f32) -> f32 {
    gate / (1.0 + (-gate).exp()) * up
}

/// `rms_norm(x[0] + x[1]) * gamma + beta`, over rows as wide as `gamma`.
#[derive(Clone, Copy)]
pub struct Norm<'a, T> {
    pub x: [&'a [T]; 2],
    pub gamma: &'a [T],
    pub beta: Option<&'a [T]>,
    pub epsilon: f32,
    /// Whether the norm sees the sum as it is stored.
    pub rounds_sum: bool,
    /// Whether the products by `rstd` and by `gamma` are rounded to `T`.
    pub rounds_products: bool,
}

/// What a step of int8 is worth.
pub enum Scale<'a> {
    /// As in [`dynamic`], which writes them here.
    PerRow(&'a mut [f32]),
    /// `value / scale + zero_point`, saturating, with one of each for a column.
    Fixed { scales: &'a [f32], zero_points: &'a [f32] },
}

/// Writes the sum of the inputs of `norm`, and its result in int8.
pub fn add_rms_norm<T: Element>(pool: &ThreadPool, norm: Norm<T>, scale: Scale, sum: &mut [T], out: &mut [i8]) {
    assert_eq!([norm.x[0].len(), norm.x[1].len(), sum.len()], [out.len(); 3]);
    let (width, sum) = (norm.gamma.len(), SharedOutput::new(sum));
    let fill = |row: usize, values: &mut [f32]| {
        // SAFETY: each row is visited once.
        let sum = unsafe { sum.part(row * width, width) };
        with_simd!(pool.instruction_set(), |s| norm.row(s, row, sum, values));
    };
    match scale {
        Scale::PerRow(scales) => dynamic(pool, width, &fill, out, scales),
        Scale::Fixed { scales, zero_points } => pool.for_each_row(out, width, |row, out| {
            let mut scratch = Scratch::take();
            let [values] = scratch.split([width]);
            fill(row, values);
            with_simd!(pool.instruction_set(), |s| {
                for ((out, value), (scale, zero)) in out.iter_mut().zip(&*values).zip(scales.iter().zip(zero_points)) {
                    *out = nearest_int8(value / scale + zero);
                }
            });
        }),
    }
}

impl<T: Element> Norm<'_, T> {
    #[inline(always)]
    fn row<S: Simd>(&self, s: S, row: usize, sum: &mut [T], values: &mut [f32]) {
        let width = values.len();
        let [a, b] = self.x.map(|x| &x[row * width..][..width]);
        let mut squares = s.splat(0.0);
        for at in (0..width).step_by(S::LANES) {
            let mut x = s.add(s.read(&a[at..]), s.read(&b[at..]));
            s.write(&mut sum[at..], x);
            if self.rounds_sum {
                x = s.round::<T>(x);
            }
            s.write(&mut values[at..], x);
            squares = s.mul_add(x, x, squares);
        }
        let rstd = s.splat(1.0 / (s.sum_lanes(squares) / width as f32 + self.epsilon).sqrt());
        for at in (0..width).step_by(S::LANES) {
            let (unit, gamma) = (s.mul(s.read(&values[at..]), rstd), s.read(&self.gamma[at..]));
            let mut y = match self.rounds_products {
                true => s.round::<T>(s.mul(s.round::<T>(unit), gamma)),
                false => s.mul(unit, gamma),
            };
            if let Some(beta) = self.beta {
                y = s.add(y, s.read(&beta[at..]));
            }
            s.write(&mut values[at..], y);
        }
    }
}

#[inline(always)]
fn nearest_int8(value: f32) -> i8 {
    // Adding this rounds to an integer and leaves it in the low bits. Unlike a cast, that vectorises.
    const ROUNDER: f32 = 12_582_912.0;
    (value.clamp(-128.0, 127.0) + ROUNDER).to_bits() as i8
}
