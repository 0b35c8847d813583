use half::{bf16, f16};
use proptest::prelude::*;
use rand::RngExt;

use super::{Expected, F32_SLACK, Noise, POOLS, check, config, exact, for_each_element, nans};
use crate::kernels::element::{Encoding, convert};
use crate::kernels::simd::{Simd, with_simd};
use crate::kernels::{self, Element, ThreadPool};

/// A small value that the norms add to the mean square, large enough here to show in a result.
const EPSILON: f32 = 0.05;

fn rounded<T: Element>(value: f64) -> f64 {
    exact(T::from_f32(value as f32))
}

/// [`check`] for a kernel that fills one output.
fn check_output<T: Element>(expected: &[Expected], kernel: &dyn Fn(&ThreadPool, &mut [T])) {
    check(expected, &|pool| {
        let mut out = nans(expected.len());
        kernel(pool, &mut out);
        out
    });
}

fn expected_rstd<T: Element>(x: &[T], width: usize) -> Vec<Expected> {
    let mean_square = |row: &[T]| row.iter().map(|&x| exact(x).powi(2)).sum::<f64>() / width as f64;
    let rstd = |row| (mean_square(row) + f64::from(EPSILON)).sqrt().recip();
    x.chunks(width).map(|row| Expected::relative(rstd(row), F32_SLACK)).collect()
}

fn check_rms_norm<T: Element>(rows: usize, width: usize, seed: u64) {
    let mut noise = Noise::new(seed);
    let (x, gamma) = (noise.values::<T>(rows * width, 3.0), noise.values::<T>(width, 2.0));
    let wide_gamma: Vec<f32> = gamma.iter().map(|gamma| gamma.to_f32()).collect();
    let rstd = expected_rstd(&x, width);
    let y = |at: usize| Expected::relative(exact(x[at]) * rstd[at / width].value * exact(gamma[at % width]), F32_SLACK);
    let y = Vec::from_iter((0..x.len()).map(y));
    check_output(&y, &|pool, y| kernels::rms_norm(pool, &x, &gamma, EPSILON, y, &mut nans(rows)));
    check_output(&y, &|pool, y| kernels::rms_norm(pool, &x, &wide_gamma, EPSILON, y, &mut nans(rows)));
    check_output(&rstd, &|pool, rstd| kernels::rms_norm(pool, &x, &gamma, EPSILON, &mut nans(x.len()), rstd));
}

fn check_add_rms_norm<T: Element>(rows: usize, width: usize, seed: u64) {
    let (mut noise, len) = (Noise::new(seed), rows * width);
    let [a, b, gamma] = [len, len, width].map(|len| noise.values::<T>(len, 2.0));
    let sum: Vec<T> = a.iter().zip(&b).map(|(a, b)| T::from_f32(a.to_f32() + b.to_f32())).collect();
    let rstd = expected_rstd(&sum, width);
    let y = |at: usize| {
        // The middle rounding is in doubt only next to a tie.
        let (unit, gamma) = (exact(sum[at]) * rstd[at / width].value, exact(gamma[at % width]));
        let [low, high] = [1.0 - F32_SLACK, 1.0 + F32_SLACK].map(|factor| rounded::<T>(unit * factor) * gamma);
        Expected { value: low.midpoint(high), slack: (high - low).abs() / 2.0 }
    };
    let run = |pool: &ThreadPool| {
        let (mut y, mut rstd, mut sum) = (nans::<T>(len), nans(rows), nans(len));
        kernels::add_rms_norm(pool, [&a, &b], &gamma, EPSILON, &mut y, &mut rstd, &mut sum);
        (y, rstd, sum)
    };
    check(&Vec::from_iter((0..len).map(y)), &|pool| run(pool).0);
    check(&rstd, &|pool| run(pool).1);
    check(&Vec::from_iter(sum.iter().map(|&sum| Expected::exactly(exact(sum)))), &|pool| run(pool).2);
}

fn check_rope<T: Element>(tokens: usize, heads: usize, dim: usize, seed: u64) {
    let mut noise = Noise::new(seed);
    let [x, cos, sin] = [heads, 1, 1].map(|heads| noise.values::<T>(tokens * heads * dim, 1.0));
    let product = |a, b| if T::ENCODING == Encoding::Bf16 { a * b } else { rounded::<T>(a * b) };
    let rotated = |at: usize| {
        let partner = if at % dim < dim / 2 { -exact(x[at + dim / 2]) } else { exact(x[at - dim / 2]) };
        let table = at / (heads * dim) * dim + at % dim;
        Expected::exactly(rounded::<T>(product(exact(x[at]), exact(cos[table])) + product(partner, exact(sin[table]))))
    };
    check_output(&Vec::from_iter((0..x.len()).map(rotated)), &|pool, out| {
        out.copy_from_slice(&x);
        kernels::rope(pool, out, &cos, &sin, dim);
    });
}

fn check_swiglu<T: Element>(rows: usize, width: usize, seed: u64) {
    let x = Noise::new(seed).values::<T>(2 * rows * width, 20.0);
    let expected = |at: usize| {
        let [gate, up] = [0, width].map(|half| exact(x[at / width * width + at + half]));
        Expected::relative(gate / (1.0 + (-gate).exp()) * up, F32_SLACK)
    };
    check_output(&Vec::from_iter((0..rows * width).map(expected)), &|pool, out| kernels::swiglu(pool, &x, width, out));
}

fn check_silu<T: Element>(len: usize, seed: u64) {
    let x = Noise::new(seed).values::<T>(len, 20.0);
    let expected = x.iter().map(|&x| Expected::relative(exact(x) / (1.0 + (-exact(x)).exp()), F32_SLACK));
    check_output(&Vec::from_iter(expected), &|pool, out| kernels::silu(pool, &x, out));
}

fn check_weighted_row_sum<T: Element>(rows: usize, width: usize, seed: u64) {
    let mut noise = Noise::new(seed);
    let (table, weights) = (noise.values::<T>(7 * width, 2.0), noise.values::<f32>(rows + 5, 1.0));
    let terms =
        |row: usize| Vec::from_iter((row..row + row % 5).map(|i| (weights[i], &table[i % 7 * width..][..width])));
    let expected = |at: usize| {
        let products = terms(at / width).into_iter().map(|(weight, row)| exact(weight) * exact(row[at % width]));
        let (value, size) = products.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
        Expected { value, slack: F32_SLACK * size }
    };
    let expected = Vec::from_iter((0..rows * width).map(expected));
    check_output(&expected, &|pool, out| kernels::weighted_row_sum(pool, terms, width, out));
}

fn check_softmax<T: Element>(rows: usize, width: usize, seed: u64) {
    let logit = |(at, x): (usize, f32)| T::from_f32(if at % width % 5 == 4 { f32::NEG_INFINITY } else { 1000.0 + x });
    let x: Vec<T> = Noise::new(seed).values(rows * width, 12.0).into_iter().enumerate().map(logit).collect();
    let (mut logs, mut probabilities) = (Vec::new(), Vec::new());
    for row in x.chunks(width) {
        let log_total = row.iter().map(|&x| (exact(x) - 1000.0).exp()).sum::<f64>().ln();
        for log in row.iter().map(|&x| exact(x) - 1000.0 - log_total) {
            logs.push(Expected { value: log, slack: F32_SLACK * (1.0 - log) });
            probabilities.push(Expected::relative(log.exp(), F32_SLACK));
        }
    }
    check_output::<T>(&probabilities, &|pool, out| kernels::softmax(pool, &x, width, out));
    check_output::<f32>(&logs, &|pool, out| kernels::log_softmax(pool, &x, width, out));
}

#[test]
fn exp_is_right_over_the_normal_range_and_keeps_its_limits() {
    let x: Vec<f32> = (-8700..8872).map(|hundredths| hundredths as f32 / 100.0).collect();
    let expected: Vec<_> = x.iter().map(|&x| Expected::relative(f64::from(x).exp(), F32_SLACK)).collect();
    check_output::<f32>(&expected, &|pool, out| kernels::exp(pool, &x, bytemuck::cast_slice_mut(out)));
    for pool in POOLS.iter().flatten() {
        let mut out = [0.5f32; 4];
        kernels::exp(pool, &[0.0, f32::NEG_INFINITY, f32::INFINITY, f32::NAN], bytemuck::cast_slice_mut(&mut out));
        assert!(out[..3] == [1.0, 0.0, f32::INFINITY] && out[3].is_nan(), "{out:?}");
    }
}

fn assert_argmax<T: Element>(x: &[T], width: usize, expected: &[i64]) {
    for pool in POOLS.iter().flatten() {
        let mut out = vec![-1; expected.len()];
        kernels::argmax(pool, x, width, &mut out);
        assert_eq!(out, expected, "{}", pool.instruction_set().name());
    }
}

fn check_argmax<T: Element>(rows: usize, width: usize, seed: u64) {
    // Few values, so that there are ties, and all negative, so that padding with zeros would win.
    let mut noise = Noise::new(seed);
    let x: Vec<i8> = (0..rows * width).map(|_| noise.0.random_range(-40..0)).collect();
    let first_maximum = |row: &[i8]| row.iter().position(|x| Some(x) == row.iter().max()).unwrap() as i64;
    let expected: Vec<_> = x.chunks(width).map(first_maximum).collect();
    assert_argmax(&Vec::from_iter(x.iter().map(|&x| T::from_f32(x.into()))), width, &expected);
}

proptest! {
    #![proptest_config(config(16))]

    #[test]
    fn norms(rows in 0..150usize, width in 1..300usize, seed: u64) {
        for_each_element!(check_rms_norm(rows, width, seed));
        for_each_element!(check_add_rms_norm(rows, width, seed));
    }

    #[test]
    fn rope(tokens in 0..80usize, heads in 1..6usize, half_dim in 1..70usize, seed: u64) {
        for_each_element!(check_rope(tokens, heads, 2 * half_dim, seed));
    }

    #[test]
    fn swiglu(rows in 0..100usize, width in 1..300usize, seed: u64) {
        for_each_element!(check_swiglu(rows, width, seed));
    }

    #[test]
    fn weighted_row_sum(rows in 0..100usize, width in 1..300usize, seed: u64) {
        for_each_element!(check_weighted_row_sum(rows, width, seed));
    }

    #[test]
    fn softmax(rows in 0..50usize, width in 1..600usize, seed: u64) {
        for_each_element!(check_softmax(rows, width, seed));
    }

    #[test]
    fn argmax(rows in 0..200usize, width in 1..300usize, seed: u64) {
        for_each_element!(check_argmax(rows, width, seed));
    }
}

#[test]
fn softmax_over_a_whole_vocabulary() {
    check_softmax::<f32>(1, 151_936, 0);
}

#[test]
fn argmax_takes_the_first_nan_and_copes_with_infinities() {
    let mut x = [f32::NEG_INFINITY; 60];
    (x[22], x[30], x[37], x[59]) = (f32::INFINITY, f32::NAN, f32::NAN, -1e30);
    assert_argmax(&x, 20, &[0, 10, 19]);
}

#[test]
fn silu_of_short_and_long_tensors() {
    for len in [0, 1, 37, 100_003] {
        for_each_element!(check_silu(len, 0));
    }
}

#[test]
fn swiglu_saturates_and_keeps_nan() {
    let x = [-3e38, -200.0, 200.0, f32::INFINITY, f32::NAN, 1.0, 1.0, 1.0, 1.0, 1.0];
    let expected = [0.0, 0.0, 200.0, f64::INFINITY, f64::NAN].map(Expected::exactly);
    check_output(&expected, &|pool, out| kernels::swiglu(pool, &x, 5, out));
}

/// Every 16-bit value, and the `f32`s at and around each tie between two of them, against the `half` crate.
fn check_conversions<T: Element>(dropped_bits: u32) {
    let all: Vec<T> = (0..=u16::MAX).map(bytemuck::cast).collect();
    let expected = Vec::from_iter(all.iter().map(|&x| Expected::exactly(exact(x))));
    check_output(&expected, &|pool, out: &mut [f32]| with_simd!(pool.instruction_set(), |s| convert(s, &all, out)));
    check_output(&expected, &|_, out| kernels::widen(&all, out));

    let tie = 1 << (dropped_bits - 1);
    let near = |x: &T| [0, 1, tie - 1, tie, tie + 1].map(|low_bits| f32::from_bits(x.to_f32().to_bits() | low_bits));
    let wide: Vec<f32> = all.iter().flat_map(near).chain([f32::MAX, 1e-40, f32::from_bits(u32::MAX)]).collect();
    let expected = Vec::from_iter(wide.iter().map(|&x| Expected::exactly(exact(T::from_f32(x)))));
    check_output(&expected, &|pool, out: &mut [T]| with_simd!(pool.instruction_set(), |s| convert(s, &wide, out)));
    check_output::<T>(&expected, &|_, out| kernels::narrow(&wide, out));
}

#[test]
fn conversions_round_to_nearest_even_and_keep_nan() {
    check_conversions::<bf16>(16);
    check_conversions::<f16>(13);
}
