use half::{bf16, f16};
use proptest::prelude::*;
use rand::RngExt;

use super::{Expected, F32_SLACK, Noise, POOLS, check, config, exact, nans};
use crate::kernels::WeightLayout::{self, Kn, Nk};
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

/// `layouts` are those of the weights and of the scales. With `extras` there are offsets and a bias.
fn check_weight_only<T: Element>(
    group_rows: &[usize],
    [n, k, span]: [usize; 3],
    bits: Bits,
    [layout, scale_layout]: [WeightLayout; 2],
    extras: bool,
) {
    let (mut noise, groups, spans) = (Noise::new((n * k) as u64), group_of_each_row(group_rows), k.div_ceil(span));
    let x = noise.values::<T>(groups.len() * k, 1.0);
    let q = integers(&mut noise, group_rows.len() * n * k, bits);
    let data: Vec<u8> = match bits {
        Bits::Four => q.chunks(2).map(|pair| pair[0] as u8 & 0xf | (pair[1] as u8) << 4).collect(),
        Bits::Eight => bytemuck::cast_slice(&q).into(),
    };
    let [scales, offsets] = [0.05, 4.0].map(|size| noise.values::<T>(group_rows.len() * n * spans, size));
    let bias = noise.values::<f32>(group_rows.len() * n, 1.0);
    let (offsets, bias) = (extras.then_some(&*offsets), extras.then_some(&*bias));

    let mut expected = vec![Expected::UNTOUCHED; (groups.len() + 1) * n];
    for (row, &group) in groups.iter().enumerate() {
        for column in 0..n {
            let products = (0..k).map(|at| {
                let scale = index(scale_layout, [n, spans], group, column, at / span);
                let q = f64::from(q[index(layout, [n, k], group, column, at)]);
                exact(x[row * k + at])
                    * (q + offsets.map_or(0.0, |offsets| exact(offsets[scale])))
                    * exact(scales[scale])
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
    #![proptest_config(config(48))]

    #[test]
    fn packed_weights_in_every_layout(
        group_rows in ragged(),
        half_n in 1..45usize,
        half_k in 1..330usize,
        span in prop::sample::select(vec![6, 16, 32, 32, 96, 128, 1000]),
        extras: bool,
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
            check_weight_only::<f32>(&[1, 4, 7], [19, 6146, 6146], bits, [Nk, scale_layout], true);
            check_weight_only::<f32>(&[1, 2, 9], [19, 6146, 32], bits, [Nk, scale_layout], true);
            check_weight_only::<f32>(&[1, 3, 5], [515, 256, 64], bits, [Nk, scale_layout], false);
        }
    }
    check_weight_only::<bf16>(&[200, 1], [5, 77, 77], Bits::Eight, [Nk, Kn], true);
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
