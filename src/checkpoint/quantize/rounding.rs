//! Choosing the scales and integers of one row of weights.
//!
//! The loops are written for the compiler to vectorise, and never reorder a sum, so every host gets the same integers.

use half::{bf16, f16};

use crate::checkpoint::FloatType;
use crate::checkpoint::quant::INT4_GROUP as GROUP;

/// The last place of an int4 scale, in the bits of an f32. It leaves five significant bits, so that the scale's product
/// with any int4 is exact in bf16 and in f16: no device has to round a weight.
const SCALE_STEP: u32 = 1 << 19;

/// The scales that are tried for a group. They are neighbours, and half of them take its largest weight beyond
/// [`PEAK_TARGET`].
const TRIALS: usize = 8;

/// The largest weight always goes to the negative side, which has a step more.
const PEAK_TARGET: f32 = -7.8;

/// Adding this to a small f32 leaves the nearest integer in the sum's low bits, in two's complement.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// Fills `codes` with a row's int8 values, and gives their scale, which is exact in `float`.
pub(super) fn int8_row(weights: &[f32], float: FloatType, codes: &mut [u8]) -> f32 {
    let scale = representable(largest_magnitude(weights) / 127.0, float);
    let inverse = 1.0 / scale;
    for (code, weight) in codes.iter_mut().zip(weights) {
        *code = to_code(weight * inverse, -127.0, 127.0);
    }
    scale
}

/// Fills `codes` with a group's int4 values, and gives their scale, which is exact in `float`. `importance` weighs
/// each column's squared error.
pub(super) fn int4_group(
    weights: &[f32; GROUP],
    importance: &[f32; GROUP],
    float: FloatType,
    codes: &mut [u8; GROUP / 2],
) -> f32 {
    let scale = representable(search_scale(weights, importance), float);
    let inverse = 1.0 / scale;
    let nibbles = weights.map(|weight| to_code(weight * inverse, -8.0, 7.0) & 0xF);
    for (code, [low, high]) in codes.iter_mut().zip(nibbles.as_chunks().0) {
        *code = low | high << 4;
    }
    scale
}

/// Rounds the group with each of [`TRIALS`] scales, and keeps the one with the least error. The trials are the lanes of
/// a vector.
fn search_scale(weights: &[f32; GROUP], importance: &[f32; GROUP]) -> f32 {
    let magnitude = largest_magnitude(weights);
    if !(magnitude / 16.0).is_normal() {
        return 0.0;
    }
    let is_positive = weights.iter().fold(false, |found, &weight| found | (weight == magnitude));
    let peak = if is_positive { magnitude } else { -magnitude };
    let first = (peak / PEAK_TARGET).to_bits() / SCALE_STEP + 1 - TRIALS as u32 / 2;
    let scales: [f32; TRIALS] = std::array::from_fn(|trial| f32::from_bits((first + trial as u32) * SCALE_STEP));
    // As shares of the peak, so that no square underflows.
    let (inverse, steps, targets) = (1.0 / peak, scales.map(|scale| scale / peak), scales.map(|scale| peak / scale));
    let mut errors = [0.0f32; TRIALS];
    for (&weight, &importance) in weights.iter().zip(importance) {
        let share = weight * inverse;
        for trial in 0..TRIALS {
            let value = (bounded(share * targets[trial], -8.0, 7.0) + ROUNDER) - ROUNDER;
            let error = value * steps[trial] - share;
            errors[trial] += importance * error * error;
        }
    }
    let best = (0..TRIALS).fold(TRIALS / 2, |best, trial| if errors[trial] < errors[best] { trial } else { best });
    scales[best]
}

/// NaN if a weight is.
pub(super) fn largest_magnitude(weights: &[f32]) -> f32 {
    f32::from_bits(weights.iter().fold(0, |largest, weight| largest.max(weight.abs().to_bits())))
}

/// The scale as the device will hold it. Weights too small to have one get 1, and so become zeros.
fn representable(scale: f32, float: FloatType) -> f32 {
    let rounded = if float == FloatType::F16 { f16::from_f32(scale).to_f32() } else { bf16::from_f32(scale).to_f32() };
    if rounded.abs() < f32::MIN_POSITIVE { 1.0 } else { rounded }
}

/// Unlike `f32::clamp`, this is two vector instructions.
#[inline(always)]
fn bounded(value: f32, low: f32, high: f32) -> f32 {
    let value = if value > low { value } else { low };
    if value < high { value } else { high }
}

#[inline(always)]
fn to_code(value: f32, low: f32, high: f32) -> u8 {
    (bounded(value, low, high) + ROUNDER).to_bits() as u8
}
