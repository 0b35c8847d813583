use proptest::prelude::*;

use super::{Expected, F32_SLACK, Noise, check, config, exact, for_each_element, nans};
use crate::kernels::{Element, ThreadPool, WeightLayout, Weights, grouped_matmul, matmul};

const LAYOUTS: [WeightLayout; 2] = [WeightLayout::Nk, WeightLayout::Kn];

fn check_groups<T: Element>(group_rows: &[usize], [n, k]: [usize; 2], layout: WeightLayout, biased: bool, seed: u64) {
    let (mut noise, rows, spare_rows) = (Noise::new(seed), group_rows.iter().sum::<usize>(), 2);
    let x = [noise.values::<T>(rows * k, 1.0), nans(spare_rows * k)].concat();
    let data = noise.values::<T>(group_rows.len() * n * k, 1.0);
    let bias = noise.values::<f32>(group_rows.len() * n, 1.0);
    let weights = Weights { data: &data, layout, n, k, bias: biased.then_some(&bias) };

    let mut expected = vec![Expected::UNTOUCHED; (rows + spare_rows) * n];
    let groups = group_rows.iter().enumerate().flat_map(|(group, &rows)| std::iter::repeat_n(group, rows));
    for (row, group) in groups.enumerate() {
        for column in 0..n {
            let at = |i| group * n * k + if layout == WeightLayout::Nk { column * k + i } else { i * n + column };
            let products = (0..k).map(|i| exact(x[row * k + i]) * exact(data[at(i)]));
            let terms = products.chain(biased.then(|| exact(bias[group * n + column])));
            let (value, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
            expected[row * n + column] = Expected { value, slack: F32_SLACK * size };
        }
    }
    check(&expected, &|pool| {
        let mut out = nans::<T>(expected.len());
        match group_rows {
            [_] => matmul(pool, &x[..rows * k], weights, &mut out[..rows * n]),
            _ => grouped_matmul(pool, &x, weights, group_rows, &mut out),
        }
        out
    });
}

proptest! {
    #![proptest_config(config(48))]

    #[test]
    fn plain_product(rows in 0..16usize, n in 1..90usize, k in 0..600usize, biased: bool, seed: u64) {
        for layout in LAYOUTS {
            for_each_element!(check_groups(&[rows], [n, k], layout, biased, seed));
        }
    }

    #[test]
    fn ragged_and_empty_groups(
        group_rows in prop::collection::vec(prop_oneof![0..4usize, 0..20usize], 0..7),
        n in 1..70usize,
        k in 1..300usize,
        biased: bool,
        seed: u64,
    ) {
        for layout in LAYOUTS {
            for_each_element!(check_groups(&group_rows, [n, k], layout, biased, seed));
        }
    }
}

#[test]
fn shapes_at_the_edges() {
    for layout in LAYOUTS {
        for_each_element!(check_groups(&[401], [35, 67], layout, true, 0));
        for_each_element!(check_groups(&[1, 0, 200, 3], [32, 64], layout, false, 1));
        for_each_element!(check_groups(&[1, 7], [18, 6146], layout, false, 2));
        for_each_element!(check_groups(&[1, 2, 3, 4], [512, 256], layout, true, 3));
        // Whole vectors of pairs, in two and a bit pieces. Neighbouring groups take different kernels.
        check_groups::<half::bf16>(&[3, 4, 5, 7, 12, 13, 23, 64, 65], [67, 2080], layout, true, 6);
        for_each_element!(check_groups(&[1, 5], [3, 0], layout, true, 4));
        for_each_element!(check_groups(&[1, 5], [0, 3], layout, true, 5));
    }
}

#[test]
#[should_panic(expected = "the output is too short")]
fn a_short_output_panics() {
    let weights = Weights { data: &[1.0; 4], layout: WeightLayout::Nk, n: 2, k: 2, bias: None };
    grouped_matmul(&ThreadPool::new(1), &[1.0f32; 4], weights, &[2], &mut [0.0; 3]);
}
