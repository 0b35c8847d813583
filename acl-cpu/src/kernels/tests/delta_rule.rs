use half::bf16;

use super::{Expected, Noise, check, exact, nans};
use crate::kernels::delta_rule::{DeltaRule, Stretch, delta_rule};
use crate::kernels::{Element, ThreadPool};

/// Two sequences, of which the second stores two of its states.
const STORES: [Option<usize>; 7] = [None, None, None, Some(2), Some(0), None, Some(1)];

fn check_shape<T: Element>([key_heads, value_heads, key_dim, value_dim]: [usize; 4]) {
    let (mut noise, tokens, size) = (Noise::new(5), STORES.len(), value_dim * key_dim);
    let [query, key] =
        [(); 2].map(|()| noise.values::<bf16>(tokens * key_heads * key_dim, (key_dim as f32).powf(-0.5)));
    let value = noise.values::<bf16>(tokens * value_heads * value_dim, 1.0);
    let beta = noise.values::<bf16>(tokens * value_heads, 1.0);
    let g: Vec<f32> = noise.values::<f32>(tokens * value_heads, 0.3).iter().map(|g| -g.abs()).collect();
    let initial = noise.values::<T>(4 * value_heads * size, 1.0);
    let stretches = [Stretch { tokens: 0..4, start_slot: 2 }, Stretch { tokens: 4..7, start_slot: 0 }];

    let mut states: Vec<_> = initial.iter().map(|&x| Expected::exactly(exact(x))).collect();
    let mut out = vec![Expected::UNTOUCHED; value.len()];
    for (stretch, row) in
        stretches.iter().flat_map(|stretch| (0..value_heads * value_dim).map(move |row| (stretch, row)))
    {
        let (head, place) = (row / value_dim, |slot: usize| slot * value_heads * size + row * key_dim);
        let mut state: Vec<f64> = initial[place(stretch.start_slot)..][..key_dim].iter().map(|&x| exact(x)).collect();
        for token in stretch.tokens.clone() {
            let at = (token * key_heads + head * key_heads / value_heads) * key_dim;
            let dot = |state: &[f64], x: &[bf16]| state.iter().zip(&x[at..]).map(|(s, &x)| s * exact(x)).sum::<f64>();
            let (gate, own) = (token * value_heads + head, token * value_heads * value_dim + row);
            state.iter_mut().for_each(|s| *s *= exact(g[gate]).exp());
            let delta = exact(beta[gate]) * (exact(value[own]) - dot(&state, &key));
            state.iter_mut().zip(&key[at..]).for_each(|(s, &k)| *s += delta * exact(k));
            out[own] = Expected { value: 0.5 * dot(&state, &query), slack: 1e-5 };
            if let Some(slot) = STORES[token] {
                for (stored, &value) in states[place(slot)..].iter_mut().zip(&state) {
                    *stored = Expected { value, slack: 1e-5 };
                }
            }
        }
    }

    let (query, key, value, beta, g) = (&query[..], &key[..], &value[..], &beta[..], Some(&g[..]));
    let rule = DeltaRule { query, key, value, beta, g, key_heads, value_heads, key_dim, value_dim, scale: 0.5 };
    let run = |pool: &ThreadPool| {
        let (mut states, mut out) = (initial.clone(), nans::<bf16>(value.len()));
        delta_rule(pool, &rule, &stretches, &STORES, &mut states, &mut out);
        (states, out)
    };
    check(&states, &|pool| run(pool).0);
    check(&out, &|pool| run(pool).1);
}

#[test]
fn the_delta_rule_follows_its_formula_at_whole_and_ragged_sizes() {
    for shape in [[1, 2, 128, 96], [2, 4, 21, 37], [1, 1, 1, 1]] {
        check_shape::<bf16>(shape);
        check_shape::<f32>(shape);
    }
}
