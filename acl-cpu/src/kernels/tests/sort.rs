use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::POOLS;
use crate::kernels::dtype::{Dtype, Lane};
use crate::kernels::sort::{Order, first_of_rows};

/// The widths and `k` reach both the scan and the counting sort, which the last row in f32 gives too many values for
/// its first table.
#[test]
fn the_first_of_a_row_are_those_of_a_stable_sort() {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    let odd = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0];
    for (width, k) in [(1, 1), (9, 1), (100, 100), (999, 20), (2500, 300), (2500, 2500), (20_000, 20_000)] {
        for dtype in [Dtype::F32, Dtype::BF16, Dtype::F16] {
            let mut value = || *odd.get(random.random_range(0..400)).unwrap_or(&random.random_range(-9.0..9.0));
            let mut values: Vec<f32> = (0..3 * width).map(|_| value()).collect();
            let mut words = vec![0u32; values.len()];
            let x = &mut bytemuck::cast_slice_mut(&mut words)[..values.len() * dtype.size()];
            f32::store(dtype, &values, x);
            f32::load(dtype, x, &mut values);
            for descending in [true, false] {
                let first = |row: &[f32]| {
                    let rising = |a: f32, b: f32| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
                    let mut order: Vec<_> = (0..width).collect();
                    order.sort_by(|&a, &b| if descending { rising(row[b], row[a]) } else { rising(row[a], row[b]) });
                    order.into_iter().take(k).map(|position| position as i64)
                };
                let expected: Vec<_> = values.chunks(width).flat_map(first).collect();
                for pool in POOLS.iter().flatten() {
                    let mut got = vec![-1; 3 * k];
                    first_of_rows(pool, dtype, x, [width, k], Order { descending, later_first: false }, &mut got);
                    assert_eq!(got, expected, "{k} of {width} {dtype}, descending: {descending}");
                }
            }
        }
    }
}
