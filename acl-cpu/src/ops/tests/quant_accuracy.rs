//! Products at a large model's sizes against `f64`, on weights that are dequantised and rounded as a card does it.

use half::bf16;

use super::quant::{grouped, int4};
use super::*;

/// `[n, k]`
const SHAPES: [[usize; 2]; 2] = [[2048, 6144], [2050, 6146]];
const ROWS: [usize; 4] = [1, 4, 7, 64];
/// The most that rounding to `bf16` changes a value, relative to it.
const BF16_ROUNDING: f64 = 1.0 / 256.0;

/// A congruential generator, whose high bits are good enough. `rand`'s are too slow in a build that does not optimise it.
fn random_bits(seed: u64) -> impl Iterator<Item = u64> {
    std::iter::successors(Some(seed), |state| Some(state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1))).skip(2)
}

fn noise(seed: u64, dtype: Dtype, shape: &[usize], range: Range<f64>) -> Buffer {
    let value =
        |bits: u64| range.start + (range.end - range.start) * f64::from((bits >> 32) as u32) / f64::from(u32::MAX);
    tensor(dtype, shape, &random_bits(seed).take(shape.iter().product()).map(value).collect::<Vec<_>>())
}

fn integers(len: usize, bits: usize) -> Vec<i8> {
    random_bits(len as u64).take(len).map(|random| (random as i64 >> (64 - bits)) as i8).collect()
}

fn int8(values: &[i8], shape: &[usize]) -> Buffer {
    let buffer = zeros(I8, shape);
    buffer.with_bytes(|bytes| bytes.copy_from_slice(bytemuck::cast_slice(values)));
    buffer
}

fn dequantised(q: i8, offset: f64, scale: f64) -> f64 {
    bf16::from_f32(((f64::from(q) + offset) * scale) as f32).to_f64()
}

/// `x` (`[rows, k]`) times `weight(column, at)`: each sum, and the sum of its terms' magnitudes.
fn reference(x: &[f64], [n, k]: [usize; 2], weight: impl Fn(usize, usize) -> f64) -> Vec<[f64; 2]> {
    let rows = x.len() / k;
    let by_depth: Vec<_> = (0..x.len()).map(|at| x[at % rows * k + at / rows]).collect();
    let mut by_column = vec![[0.0; 2]; n * rows];
    for (column, sums) in by_column.chunks_exact_mut(rows).enumerate() {
        for (at, x) in by_depth.chunks_exact(rows).enumerate() {
            let weight = weight(column, at);
            for ([sum, magnitude], x) in sums.iter_mut().zip(x) {
                (*sum, *magnitude) = (*sum + x * weight, *magnitude + (x * weight).abs());
            }
        }
    }
    (0..rows * n).map(|at| by_column[at % n * rows + at / n]).collect()
}

/// Each output is within the rounding of `bf16`, and of a sum that is kept in `f32`.
#[track_caller]
fn assert_each_agrees(got: &[f64], expected: &[[f64; 2]]) {
    for (at, got) in got.iter().enumerate() {
        let [sum, magnitude] = expected[at];
        let bound = BF16_ROUNDING * sum.abs() + f64::from(f32::EPSILON) * magnitude;
        assert!((got - sum).abs() <= bound, "element {at}: {got} is not within {bound} of {sum}");
    }
}

fn first_rows(x: &Buffer, rows: usize) -> Buffer {
    x.with(|tensor| tensor.dims[0] = rows as i64)
}

fn check_weight_only(bits: usize, group_size: usize) {
    for [n, k] in SHAPES {
        let span = if group_size == 0 { k } else { group_size };
        let (x, q, spans) = (noise(0, BF16, &[64, k], -1.0..1.0), integers(n * k, bits), k.div_ceil(span));
        let (scales, offsets) = (noise(1, BF16, &[n, spans], 0.001..0.02), noise(2, BF16, &[n, spans], -2.0..2.0));
        let (scale_of, offset_of) = (scales.values(), offsets.values());
        let expected = reference(&x.values(), [n, k], |column, at| {
            let scale = column * spans + at / span;
            dequantised(q[column * k + at], offset_of[scale], scale_of[scale])
        });
        let transposed = |stored: Buffer, len: usize| stored.view(&[len as i64, n as i64], &[1, len as i64], 0);
        let call = case!(WeightQuantBatchMatmulV2,
            weight: transposed(if bits == 4 { int4(&q, &[], &[]) } else { int8(&q, &[n, k]) }, k),
            antiquantScale: transposed(scales, spans), antiquantOffset: transposed(offsets, spans),
            antiquantGroupSize: group_size as i64);
        for rows in ROWS {
            let y = zeros(BF16, &[rows, n]);
            case!(call; x: first_rows(&x, rows), y: &y).try_run(true).unwrap();
            assert_each_agrees(&y.values(), &expected);
        }
    }
}

#[test]
fn int8_per_channel() {
    check_weight_only(8, 0);
}

#[test]
fn int4_per_group() {
    check_weight_only(4, 32);
}

#[test]
fn int8_by_int8() {
    for [n, k] in SHAPES {
        let (x, q) = (int8(&integers(64 * k, 8), &[64, k]), integers(n * k, 8));
        let (scales, token_scales) = (noise(1, F32, &[n], 0.001..0.02), noise(2, F32, &[64], 0.001..0.02));
        let (scale_of, token_scale_of) = (scales.values(), token_scales.values());
        let sums = reference(&x.values(), [n, k], |column, at| q[column * k + at].into());
        let call = case!(QuantMatmulV4, x2: int8(&q, &[n, k]), scale: scales, transposeX2: true);
        for rows in ROWS {
            let out = zeros(BF16, &[rows, n]);
            let (x, token_scales) = (first_rows(&x, rows), first_rows(&token_scales, rows));
            case!(call; x1: x, pertokenScale: token_scales, out: &out).try_run(true).unwrap();
            let expected: Vec<_> =
                (0..rows * n).map(|at| sums[at][0] * scale_of[at % n] * token_scale_of[at / n]).collect();
            out.assert_holds(&expected);
        }
    }
}

#[test]
fn int4_experts() {
    const SPAN: usize = 128;
    let (hidden, width) = (2048, 768);
    for counts in [&[1; 8][..], &[3, 1, 4, 2, 1, 5]] {
        let (experts, rows) = (counts.len(), counts.iter().sum::<i32>() as usize);
        let project = |x: &Buffer, [n, k]: [usize; 2]| {
            let (q, out, shape) = (integers(experts * n * k, 4), zeros(BF16, &[rows, n]), [experts, k / SPAN, n]);
            let (scales, offsets) = (noise(1, BF16, &shape, 0.001..0.02), noise(2, BF16, &shape, -2.0..2.0));
            let weight = int4(&q, &[experts, k, n].map(|len| len as i64), &[n * k, 1, k].map(|step| step as i64));
            let call = grouped(x, &weight, counts, &out);
            case!(call; antiquantScale: &scales, antiquantOffset: &offsets).try_run(true).unwrap();

            let (mut x, scales, offsets, mut expected) = (x.values(), scales.values(), offsets.values(), Vec::new());
            for (expert, &count) in counts.iter().enumerate() {
                let x: Vec<_> = x.drain(..count as usize * k).collect();
                expected.extend(reference(&x, [n, k], |column, at| {
                    let scale = (expert * k + at) / SPAN * n + column;
                    dequantised(q[(expert * n + column) * k + at], offsets[scale], scales[scale])
                }));
            }
            assert_each_agrees(&out.values(), &expected);
            out
        };
        let gate_up = project(&noise(0, BF16, &[rows, hidden], -1.0..1.0), [2 * width, hidden]);
        let activated = zeros(BF16, &[rows, width]);
        case!(SwiGlu, x: gate_up, dim: -1, out: &activated).try_run(true).unwrap();
        project(&activated, [hidden, width]);
    }
}

#[test]
fn plain_f32() {
    let [n, k] = [1024, 6144];
    let (x, weight) = (noise(0, F32, &[7, k], -1.0..1.0), noise(1, F32, &[n, k], -0.05..0.05));
    let values = weight.values();
    let expected = reference(&x.values(), [n, k], |column, at| values[column * k + at]);
    for rows in [1, 7] {
        let (out, weight) = (zeros(F32, &[rows, n]), weight.view(&[k as i64, n as i64], &[1, k as i64], 0));
        case!(Matmul, self: first_rows(&x, rows), mat2: weight, out: &out).try_run(true).unwrap();
        assert!(out.values().iter().zip(&expected).all(|(got, [expected, _])| (got - expected).abs() <= 1e-4));
    }
}
