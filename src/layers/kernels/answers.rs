//! What the kernels should compute, as formulas on the host.

/// Rotates `[tokens, heads, dim]` by `[tokens, dim]` tables.
pub(super) fn rotated(x: &[f32], cos: &[f32], sin: &[f32], dim: usize) -> Vec<f32> {
    let (per_token, half) = (x.len() / (cos.len() / dim), dim / 2);
    let rotate = |at: usize| {
        let (angle, turned) =
            (at / per_token * dim + at % dim, if at % dim < half { -x[at + half] } else { x[at - half] });
        x[at] * cos[angle] + turned * sin[angle]
    };
    (0..x.len()).map(rotate).collect()
}

pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Causal attention, `[tokens, heads, value width]`. `lengths` has each sequence's new and cached tokens, `query` takes
/// a token and a head, and `cached` gives the key and value of a sequence, position and head.
pub(super) fn attention(
    lengths: impl Iterator<Item = (usize, usize)>,
    heads: usize,
    scale: f32,
    query: impl Fn(usize, usize) -> Vec<f32>,
    cached: impl Fn(usize, usize, usize) -> [Vec<f32>; 2],
) -> Vec<f32> {
    let (mut output, mut token) = (Vec::new(), 0);
    for (sequence, (new, all)) in lengths.enumerate() {
        let of_head = |head| (0..all).map(|position| cached(sequence, position, head)).collect::<Vec<_>>();
        let cache: Vec<_> = (0..heads).map(of_head).collect();
        for visible in all - new + 1..=all {
            for (head, cache) in cache.iter().enumerate() {
                let query = query(token, head);
                let weights = softmax(cache[..visible].iter().map(|[key, _]| scale * dot(&query, key)));
                let mut sum = vec![0.0; cache[0][1].len()];
                for (weight, [_, value]) in weights.into_iter().zip(cache) {
                    add_scaled(&mut sum, weight, value);
                }
                output.extend(sum);
            }
            token += 1;
        }
    }
    output
}

/// For scores that are too small to overflow.
pub(super) fn softmax(scores: impl Iterator<Item = f32>) -> Vec<f32> {
    normalised(scores.map(f32::exp).collect(), 1.0)
}

pub(super) fn normalised(mut weights: Vec<f32>, total: f32) -> Vec<f32> {
    let factor = total / weights.iter().sum::<f32>();
    weights.iter_mut().for_each(|weight| *weight *= factor);
    weights
}

/// Adds to the start of `sum`.
pub(super) fn add_scaled(sum: &mut [f32], factor: f32, row: &[f32]) {
    sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value);
}
