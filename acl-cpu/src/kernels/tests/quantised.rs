use half::{bf16, f16};
use proptest::prelude::*;
use rand::RngExt;

use super::{Expected, F32_SLACK, Noise, POOLS, check, config, exact, nans};
use crate::kernels::WeightLayout::{self, Kn, Nk};
use crate::kernels::element::Encoding;
use crate::kernels::{Bits, Element, IntegerWeights, QuantisedWeights, integer_matmul, quantise, quantised_matmul};

fn index(layout: WeightLayout, [n, k]: [usize; 2], group: usize, column: usize, at: usize) -> usize {
    group * n * k + if layout == Nk { column * k + at } else { at * n + column }
}

fn group_of_each_row(group_rows: &[usize]) -> Vec<usize> {
    group_rows.iter().enumerate().flat_map(|(group, &rows)| std::iter::repeat_n(group, rows)).collect()
}

fn integers(noise: &mut Noise, len: usize, bits: Bits) -> Vec<i8> {
    let bytes = std::iter::repeat_with(|| noise.0.random::<u64>().to_le_bytes()).flatten();
    bytes.take(len).map(|byte| byte as i8 >> (8 - bits as usize)).collect()
}

fn packed(q: &[i8], bits: Bits) -> Vec<u8> {
    match bits {
        Bits::Four => q.chunks(2).map(|pair| pair[0] as u8 & 0xf | (pair[1] as u8) << 4).collect(),
        Bits::Eight => bytemuck::cast_slice(q).into(),
    }
}

/// A card works in `f16` for `f16`, and in `f32` for `bf16`.
fn card_weight<T: Element>(q: i8, offset: T, scale: T) -> f64 {
    let sum = f32::from(q) + offset.to_f32();
    let sum = if T::ENCODING == Encoding::F16 { f16::from_f32(sum).to_f32() } else { sum };
    exact(T::from_f32(sum * scale.to_f32()))
}

/// What a matrix has besides its integers.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Extras {
    Scales,
    /// Scales of five bits, but for a rare one, and offsets of zero.
    ShortScales,
    /// With a bias.
    WholeOffsets,
    /// With a bias.
    AnyOffsets,
}
use Extras::{AnyOffsets, Scales, ShortScales, WholeOffsets};

/// `layouts` are those of the weights and of the scales.
fn check_weight_only<T: Element>(
    group_rows: &[usize],
    [n, k, span]: [usize; 3],
    bits: Bits,
    [layout, scale_layout]: [WeightLayout; 2],
    extras: Extras,
) {
    let (mut noise, groups, spans) = (Noise::new((n * k) as u64), group_of_each_row(group_rows), k.div_ceil(span));
    let x = noise.values::<T>(groups.len() * k, 1.0);
    let q = integers(&mut noise, group_rows.len() * n * k, bits);
    let data = packed(&q, bits);
    let [mut scales, mut offsets] = [0.05, 4.0].map(|size| noise.values::<T>(group_rows.len() * n * spans, size));
    for (scale, offset) in scales.iter_mut().zip(&mut offsets) {
        let mut is_usual = || noise.0.random_range(0..64 * spans) != 0;
        if extras == ShortScales && is_usual() {
            *scale = T::from_f32(f32::from_bits(scale.to_f32().to_bits() & 0xfff8_0000));
        }
        match extras {
            ShortScales if is_usual() => *offset = T::zeroed(),
            WholeOffsets => *offset = T::from_f32(offset.to_f32().round()),
            _ => {}
        }
    }
    let bias = noise.values::<f32>(group_rows.len() * n, 1.0);
    let offsets = (extras != Scales).then_some(&*offsets);
    let bias = matches!(extras, WholeOffsets | AnyOffsets).then_some(&*bias);

    let mut expected = vec![Expected::UNTOUCHED; (groups.len() + 1) * n];
    for (row, &group) in groups.iter().enumerate() {
        for column in 0..n {
            let products = (0..k).map(|at| {
                let scale = index(scale_layout, [n, spans], group, column, at / span);
                let q = q[index(layout, [n, k], group, column, at)];
                let offset = offsets.map_or(T::zeroed(), |offsets| offsets[scale]);
                exact(x[row * k + at]) * card_weight(q, offset, scales[scale])
            });
            let terms = products.chain(bias.map(|bias| exact(bias[group * n + column])));
            let (value, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
            expected[row * n + column] = Expected { value, slack: F32_SLACK * size };
        }
    }
    let weights =
        QuantisedWeights { data: &data, bits, layout, n, k, span, scales: &scales, offsets, scale_layout, bias };
    check(&expected, &|pool| {
        let mut out = nans::<T>(expected.len());
        quantised_matmul(pool, &x, weights, group_rows, &mut out);
        out
    });
}

fn check_integers(group_rows: &[usize], [n, k]: [usize; 2], layout: WeightLayout, x: &[i8], data: &[i8]) {
    let mut expected = Vec::new();
    for (row, group) in group_of_each_row(group_rows).into_iter().enumerate() {
        for column in 0..n {
            let product = |at| f64::from(x[row * k + at]) * f64::from(data[index(layout, [n, k], group, column, at)]);
            expected.push((group, row, column, (0..k).map(product).sum::<f64>()));
        }
    }
    for pool in POOLS.iter().flatten() {
        let mut out = vec![(0, 0, 0, f64::NAN); expected.len()];
        integer_matmul(pool, x, IntegerWeights { data, layout, n, k }, group_rows, &mut out, &|outputs| {
            for ((out, &sum), column) in outputs.out.iter_mut().zip(outputs.sums).zip(outputs.columns) {
                *out = (outputs.group, outputs.row, column, sum.into());
            }
        });
        assert!(out == expected, "{}", pool.instruction_set().name());
    }
}

fn ragged() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![0..6usize, 0..14usize], 1..5)
}

proptest! {
    #![proptest_config(config(64))]

    #[test]
    fn packed_weights_in_every_layout(
        group_rows in ragged(),
        half_n in 1..45usize,
        half_k in 1..330usize,
        span in prop::sample::select(vec![6, 16, 32, 32, 96, 128, 1000]),
        extras in prop::sample::select(vec![Scales, ShortScales, WholeOffsets, AnyOffsets]),
    ) {
        let sizes = [2 * half_n, 2 * half_k, span];
        for bits in [Bits::Four, Bits::Eight] {
            check_weight_only::<bf16>(&group_rows, sizes, bits, [Nk, Nk], extras);
            check_weight_only::<f16>(&group_rows, sizes, bits, [Nk, Kn], extras);
            check_weight_only::<bf16>(&group_rows, sizes, bits, [Kn, Kn], extras);
        }
    }

    #[test]
    fn integer_sums_are_exact(group_rows in ragged(), n in 1..90usize, k in 1..400usize, seed: u64) {
        let mut noise = Noise::new(seed);
        let [x, data] = [group_rows.iter().sum(), group_rows.len() * n].map(|rows| integers(&mut noise, rows * k, Bits::Eight));
        for layout in [Nk, Kn] {
            check_integers(&group_rows, [n, k], layout, &x, &data);
        }
    }
}

/// `f32` output shows the error of the sums themselves.
#[test]
fn long_and_wide_matrices() {
    for bits in [Bits::Four, Bits::Eight] {
        for scale_layout in [Nk, Kn] {
            check_weight_only::<f32>(&[1, 4, 7], [19, 6146, 6146], bits, [Nk, scale_layout], AnyOffsets);
            check_weight_only::<f32>(&[1, 2, 9], [19, 6146, 32], bits, [Nk, scale_layout], AnyOffsets);
            check_weight_only::<f32>(&[1, 3, 5], [515, 256, 64], bits, [Nk, scale_layout], Scales);
            check_weight_only::<f32>(&[1, 2, 5], [67, 6146, 32], bits, [Nk, scale_layout], ShortScales);
        }
    }
    for (bits, span, extras) in
        [(Bits::Four, 128, WholeOffsets), (Bits::Four, 32, ShortScales), (Bits::Eight, 2048, Scales)]
    {
        check_weight_only::<bf16>(&[1, 2, 7], [130, 2048, span], bits, [Nk, Kn], extras);
        check_weight_only::<f16>(&[1, 5], [130, 2048, span], bits, [Nk, Nk], extras);
    }
    check_weight_only::<bf16>(&[200, 1], [5, 77, 77], Bits::Eight, [Nk, Kn], AnyOffsets);
}

/// Multiplies `x` by columns that each hold `q` and have one scale, `rows` rows at a time, on every instruction set.
/// The sums must be exact in `f32`.
fn check_exact_sums<T: Element>(x: &[T], rows: usize, q: &[i8], bits: Bits, scales: &[T], offset: f32) {
    let (n, k, offset) = (scales.len(), q.len(), T::from_f32(offset));
    let (data, offsets, layout) = (packed(q, bits).repeat(n), vec![offset; n], Nk);
    let (offsets, scale_layout) = (Some(&*offsets), Nk);
    let w = QuantisedWeights { data: &data, bits, layout, n, k, span: k, scales, offsets, scale_layout, bias: None };
    for x in x.chunks(rows * k) {
        let mut expected = Vec::new();
        for x in x.chunks(k) {
            let terms = || x.iter().zip(q).filter(|&(&x, _)| exact(x) != 0.0);
            let sum = |&scale| terms().map(|(&x, &q)| exact(x) * card_weight(q, offset, scale)).sum::<f64>();
            expected.extend(scales.iter().map(|scale| exact(T::from_f32(sum(scale) as f32))));
        }
        for [pool, _] in POOLS.iter() {
            let mut out = nans::<T>(expected.len());
            quantised_matmul(pool, x, w, &[x.len() / k], &mut out);
            for (at, (&got, &expected)) in out.iter().zip(&expected).enumerate() {
                let (name, got, scale) = (pool.instruction_set().name(), exact(got), exact(scales[at % n]));
                assert!(
                    got == expected || (got.is_nan() && expected.is_nan()),
                    "{name}, {scale:e}: {got} for {expected}"
                );
            }
        }
    }
}

/// The output's own rounding would hide a weight's, so each is seen after a weight of a power of two is taken off it.
fn check_every_weight<T: Element>(scales: impl Iterator<Item = T>) {
    let scales: Vec<_> = scales.collect();
    let int4 = [0.0, 3.0, -128.0, 0.3].map(|offset| (Bits::Four, offset));
    for (bits, offset) in int4.into_iter().chain([(Bits::Eight, 0.0), (Bits::Eight, -128.0)]) {
        let limit = 1i16 << (bits as usize - 1);
        for q in (-limit..limit).map(|q| q as i8) {
            let nearest = if q == 0 { 0 } else { q.signum().wrapping_shl(q.unsigned_abs().ilog2()) };
            // One row streams the weights, and six take the panels.
            let x = [1.0, -1.0].map(T::from_f32).repeat(7);
            check_exact_sums(&x, 6, &[q, nearest], bits, &scales, offset);
        }
    }
}

#[test]
fn every_weight_is_rounded_to_nearest_even() {
    // Every significand: subnormal, just above, and ordinary. Then those that are short enough for int4 by themselves.
    check_every_weight((0..0x100).chain(0xbc00..0xbc80).chain((0x3c00..0x3c80).step_by(8)).map(bf16::from_bits));
    check_every_weight((0..0x40).chain(0xa000..0xa400).chain((0x2000..0x2400).step_by(8)).map(f16::from_bits));
    // Without a tiny scale among them, panels hold `bf16` in pairs.
    check_every_weight((0xbc00..0xbc80).chain([0]).map(bf16::from_bits));
}

/// Each weight is seen as above, wherever it lies in a long column.
#[test]
fn every_place_in_a_span_is_rounded() {
    const K: usize = 128;
    let q = Vec::from_iter((0..K).map(|at| if at == 0 { 1 } else { (at * 7 % 16) as i8 - 8 }));
    let mut x = vec![0.0; K * K];
    for (at, row) in x.chunks_mut(K).enumerate().skip(1) {
        (row[0], row[at]) = (-f32::from(q[at] + 3) / 4.0, 1.0);
    }
    for rows in [1, 7] {
        let scales = Vec::from_iter((0x3c00..0x3c80).step_by(3).map(bf16::from_bits));
        check_exact_sums(&Vec::from_iter(x.iter().map(|&x| bf16::from_f32(x))), rows, &q, Bits::Four, &scales, 3.0);
        let scales = Vec::from_iter((0x2000..0x2400).step_by(29).map(f16::from_bits));
        check_exact_sums(&Vec::from_iter(x.iter().map(|&x| f16::from_f32(x))), rows, &q, Bits::Four, &scales, 3.0);
    }
}

/// Spans this short cannot be streamed, so even one row takes the panels.
#[test]
fn a_subnormal_weight_of_a_later_group_counts() {
    let (n, k, span, bits, layout, bias) = (1, 32, 16, Bits::Four, Nk, None);
    let power = |exponent: f64| bf16::from_f64(exponent.exp2());
    for (byte, scale, offset) in [(0x11, power(-130.0), bf16::ZERO), (0, power(-50.0), power(-80.0))] {
        let (data, x) = (&[byte; 32], vec![power(100.0); 7 * k]);
        let (scales, offsets) = ([bf16::ZERO, bf16::ZERO, scale, scale], [bf16::ZERO, bf16::ZERO, offset, offset]);
        let (scales, offsets) = (&scales, Some(&offsets[..]));
        let w = QuantisedWeights { data, bits, layout, n, k, span, scales, offsets, scale_layout: Nk, bias };
        check(&[0.0, 0.0, 0.0, 0.0, 0.0, 0.0, (-25f64).exp2()].map(Expected::exactly), &|pool| {
            let mut out = nans::<bf16>(7);
            quantised_matmul(pool, &x, w, &[6, 1], &mut out);
            out
        });
    }
}

#[test]
fn a_nan_among_the_rows_scales_or_offsets_reaches_the_result() {
    let (n, k, layout, bias) = (1, 128, Nk, None);
    for (bits, rows) in [(Bits::Four, 1), (Bits::Four, 6), (Bits::Eight, 1), (Bits::Eight, 6)] {
        for spoilt in 0..3 {
            let mut inputs = [(0.5, rows * k), (0.3, 1), (3.0, 1)].map(|(value, len)| vec![bf16::from_f32(value); len]);
            inputs[spoilt][0] = bf16::NAN;
            let ([x, scales, offsets], data) = (&inputs, &packed(&vec![1; k], bits));
            let offsets = Some(&offsets[..]);
            let w = QuantisedWeights { data, bits, layout, n, k, span: k, scales, offsets, scale_layout: Nk, bias };
            for [pool, _] in POOLS.iter() {
                let mut out = vec![bf16::ZERO; rows];
                quantised_matmul(pool, x, w, &[rows], &mut out);
                assert!(out[0].is_nan(), "{}: {bits:?}, {rows} rows, input {spoilt}", pool.instruction_set().name());
            }
        }
    }
}

#[test]
fn weights_overflow_when_their_dtype_does() {
    for (bits, rows) in [(Bits::Four, 1), (Bits::Eight, 1), (Bits::Four, 6)] {
        let scales = [8192.0, 16384.0].map(f16::from_f32);
        check_exact_sums(&vec![f16::from_f32(0.125); 2 * rows], rows, &[7, 0], bits, &scales, 0.0);
        let scales = [120.0f32, 126.0].map(|exponent| bf16::from_f32(exponent.exp2()));
        check_exact_sums(&vec![bf16::from_f32(0.125); 2 * rows], rows, &[7, 0], bits, &scales, 0.0);
    }
}

/// The large values cancel, so the result is the small one with all its bits.
#[test]
fn a_small_activation_beside_large_ones_loses_nothing() {
    for exponent in 0..60 {
        let x = [1.0, -1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -255.0 / 256.0 / (1u64 << exponent) as f32, 0.0];
        let q = [4, 4, 0, 0, 0, 0, 0, 0, -8, 0];
        check_exact_sums(&x.map(bf16::from_f32), 1, &q, Bits::Four, &[bf16::ONE; 16], 0.0);
    }
    for odd_one in [f32::NAN, f32::NEG_INFINITY] {
        let (x, mut out) = ([1.0, odd_one].map(bf16::from_f32), [bf16::ZERO]);
        let (data, scales, bits, layout) = (&[0x11][..], &[bf16::ONE][..], Bits::Four, Nk);
        let (offsets, bias) = (None, None);
        let w = QuantisedWeights { data, bits, layout, n: 1, k: 2, span: 2, scales, offsets, scale_layout: Nk, bias };
        for [pool, _] in POOLS.iter() {
            quantised_matmul(pool, &x, w, &[1], &mut out);
            assert!(!out[0].is_finite());
        }
    }
}

#[test]
fn the_most_negative_integers_do_not_saturate() {
    let (rows, n, k) = (7, 70, 6146);
    check_integers(&[rows], [n, k], Nk, &vec![i8::MIN; rows * k], &vec![i8::MIN; n * k]);
}

#[test]
fn rows_round_halves_to_even_and_saturate() {
    let (width, mut noise) = (37, Noise::new(0));
    let ties = (0..width).map(|at| if at == 0 { -127.0 } else { at as f32 - 18.5 }).collect();
    let x = [ties, noise.values::<f32>(width, 300.0), vec![0.0; width]].concat();
    for pool in POOLS.iter().flatten() {
        let (mut out, mut scales) = (vec![1; x.len()], [f32::NAN; 3]);
        let fill = |row: usize, values: &mut [f32]| values.copy_from_slice(&x[row * width..][..width]);
        quantise::dynamic(pool, width, &fill, &mut out, &mut scales);
        for ((x, out), scale) in x.chunks(width).zip(out.chunks(width)).zip(scales) {
            let peak = x.iter().fold(0.0, |peak, &x| exact(x).abs().max(peak));
            assert_eq!(scale, (peak / 127.0) as f32);
            assert_eq!(out, x.iter().map(|&x| (exact(x) * 127.0 / peak).round_ties_even() as i8).collect::<Vec<_>>());
        }
        quantise::affine(pool, &x, &vec![2.0; width], &vec![0.5; width], &mut out);
        assert_eq!(out, x.iter().map(|&x| (exact(x) * 2.0 + 0.5).round_ties_even() as i8).collect::<Vec<_>>());
    }
}
