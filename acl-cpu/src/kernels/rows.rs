//! Kernels that work on one row at a time: norms, rotary embedding, activations and reductions.

use super::dtype::for_each_chunk;
use super::element::{Element, Encoding, convert};
use super::memory::{Scratch, SharedOutput};
use super::pool::ThreadPool;
use super::simd::{Simd, with_simd};

/// `y = x * rstd * gamma` over rows as wide as `gamma`, rounded once. `G` is `T` or `f32`.
pub fn rms_norm<T: Element, G: Element>(
    pool: &ThreadPool,
    x: &[T],
    gamma: &[G],
    epsilon: f32,
    y: &mut [T],
    rstd: &mut [f32],
) {
    assert_eq!(x.len(), y.len());
    let (width, rstd) = (gamma.len(), SharedOutput::new(rstd));
    pool.for_each_row(y, width, |row, y| {
        // SAFETY: each row is visited once.
        let rstd = unsafe { rstd.part(row, 1) };
        let x = &x[row * width..][..width];
        rstd[0] = with_simd!(pool.instruction_set(), |s| normalize::<_, T, G, f32>(s, x, gamma, epsilon, y));
    });
}

/// `sum = x[0] + x[1]`, then the norm of `sum`, where `sum * rstd` is rounded before `gamma` is applied.
pub fn add_rms_norm<T: Element>(
    pool: &ThreadPool,
    x: [&[T]; 2],
    gamma: &[T],
    epsilon: f32,
    y: &mut [T],
    rstd: &mut [f32],
    sum: &mut [T],
) {
    assert_eq!([x[0].len(), x[1].len(), sum.len()], [y.len(); 3]);
    let (width, rstd, sum) = (gamma.len(), SharedOutput::new(rstd), SharedOutput::new(sum));
    pool.for_each_row(y, width, |row, y| {
        // SAFETY: each row is visited once.
        let (rstd, sum) = unsafe { (rstd.part(row, 1), sum.part(row * width, width)) };
        let [a, b] = x.map(|x| &x[row * width..][..width]);
        rstd[0] = with_simd!(pool.instruction_set(), |s| {
            for at in vector_starts(s, width) {
                s.write(&mut sum[at..], s.add(s.read(&a[at..]), s.read(&b[at..])));
            }
            normalize::<_, T, T, T>(s, sum, gamma, epsilon, y)
        });
    });
}

/// Normalises one row, rounding to `R` before `gamma` is applied, and returns its `rstd`.
#[inline(always)]
fn normalize<S: Simd, T: Element, G: Element, R: Element>(
    s: S,
    x: &[T],
    gamma: &[G],
    epsilon: f32,
    y: &mut [T],
) -> f32 {
    let mut squares = s.splat(0.0);
    for x in x.chunks(S::LANES) {
        let x = s.read(x);
        squares = s.mul_add(x, x, squares);
    }
    let rstd = 1.0 / (s.sum_lanes(squares) / x.len() as f32 + epsilon).sqrt();
    for at in vector_starts(s, x.len()) {
        let unit = s.round::<R>(s.mul(s.read(&x[at..]), s.splat(rstd)));
        s.write(&mut y[at..], s.mul(unit, s.read(&gamma[at..])));
    }
    rstd
}

/// Half-form rotary embedding of `x[tokens, heads, dim]` in place, with `cos` and `sin` `[tokens, dim]`.
///
/// `bf16` is computed in `f32` and rounded once. `f16` is computed in `f16`, so its products are rounded too.
pub fn rope<T: Element>(pool: &ThreadPool, x: &mut [T], cos: &[T], sin: &[T], dim: usize) {
    if x.is_empty() {
        return;
    }
    assert!(dim.is_multiple_of(2) && cos.len() == sin.len() && cos.len().is_multiple_of(dim));
    assert!(x.len().is_multiple_of(cos.len()), "the tables do not have one row per token");
    pool.for_each_row(x, x.len() / cos.len() * dim, |token, heads| {
        let [cos, sin] = [cos, sin].map(|table| table[token * dim..][..dim].split_at(dim / 2));
        with_simd!(pool.instruction_set(), |s| {
            for head in heads.chunks_exact_mut(dim) {
                let (low, high) = head.split_at_mut(dim / 2);
                for at in vector_starts(s, dim / 2) {
                    let (a, b) = (s.read(&low[at..]), s.read(&high[at..]));
                    s.write(&mut low[at..], s.sub(rope_product(s, a, &cos.0[at..]), rope_product(s, b, &sin.0[at..])));
                    s.write(&mut high[at..], s.add(rope_product(s, b, &cos.1[at..]), rope_product(s, a, &sin.1[at..])));
                }
            }
        });
    });
}

#[inline(always)]
fn rope_product<S: Simd, T: Element>(s: S, x: S::Vector, table: &[T]) -> S::Vector {
    let product = s.mul(x, s.read(table));
    if T::ENCODING == Encoding::F16 { s.round::<T>(product) } else { product }
}

/// `out[rows, width] = silu(gate) * up`, where each row of `x` is `width` gates and then `width` ups.
pub fn swiglu<T: Element>(pool: &ThreadPool, x: &[T], width: usize, out: &mut [T]) {
    assert_eq!(x.len(), 2 * out.len());
    pool.for_each_costly_row(out, width, 2 * width, |row, out| {
        let (gates, ups) = x[2 * row * width..][..2 * width].split_at(width);
        with_simd!(pool.instruction_set(), |s| {
            for at in vector_starts(s, width) {
                s.write(&mut out[at..], s.mul(silu_of(s, s.read(&gates[at..])), s.read(&ups[at..])));
            }
        });
    });
}

/// `x * sigmoid(x)` for each element.
pub(crate) fn silu<T: Element>(pool: &ThreadPool, x: &[T], out: &mut [T]) {
    for_each_chunk(pool, bytemuck::cast_slice_mut(out), size_of::<T>(), |first, out| {
        let out = bytemuck::cast_slice_mut::<_, T>(out);
        let x = &x[first..][..out.len()];
        with_simd!(pool.instruction_set(), |s| {
            for at in vector_starts(s, x.len()) {
                s.write(&mut out[at..], silu_of(s, s.read(&x[at..])));
            }
        });
    });
}

#[inline(always)]
fn silu_of<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    s.div(x, s.add(s.splat(1.0), s.exp(s.sub(s.splat(0.0), x))))
}

/// Row `t` of `out` is the sum of `weight * row` over `terms(t)`, accumulated in `f32` and rounded once.
pub fn weighted_row_sum<'a, T: Element, I: IntoIterator<Item = (f32, &'a [T])>>(
    pool: &ThreadPool,
    terms: impl Fn(usize) -> I + Sync,
    width: usize,
    out: &mut [T],
) {
    pool.for_each_costly_row(out, width, 2 * width, |row, out| {
        let mut scratch = Scratch::take();
        let [sums] = scratch.split([width]);
        sums.fill(0.0);
        for (weight, term) in terms(row) {
            with_simd!(pool.instruction_set(), |s| s.add_scaled(sums, weight, &term[..width]));
        }
        with_simd!(pool.instruction_set(), |s| convert(s, sums, out));
    });
}

/// `e` to the power of each element. Results below the normal range are zero.
pub(crate) fn exp(pool: &ThreadPool, x: &[f32], out: &mut [u8]) {
    for_each_chunk(pool, out, size_of::<f32>(), |first, out| {
        let out = bytemuck::cast_slice_mut::<_, f32>(out);
        let x = &x[first..][..out.len()];
        with_simd!(pool.instruction_set(), |s| {
            for at in vector_starts(s, x.len()) {
                s.write(&mut out[at..], s.exp(s.read(&x[at..])));
            }
            // The vector form overflows a little early.
            if s.max_of(x) > 88.0 {
                out.iter_mut().zip(x).filter(|(_, x)| **x > 88.0).for_each(|(out, x)| *out = x.exp());
            }
        });
    });
}

/// The softmax of each `width`-long row, computed in `f32`.
pub fn softmax<T: Element, O: Element>(pool: &ThreadPool, x: &[T], width: usize, out: &mut [O]) {
    assert_eq!(x.len(), out.len());
    pool.for_each_costly_row(out, width, 3 * width, |row, out| {
        let x = &x[row * width..][..width];
        with_simd!(pool.instruction_set(), |s| {
            let (max, total) = max_and_total(s, x);
            for at in vector_starts(s, width) {
                s.write(&mut out[at..], s.div(s.exp(s.sub(s.read(&x[at..]), s.splat(max))), s.splat(total)));
            }
        });
    });
}

/// The log-softmax of each `width`-long row, computed in `f32`.
pub fn log_softmax<T: Element, O: Element>(pool: &ThreadPool, x: &[T], width: usize, out: &mut [O]) {
    assert_eq!(x.len(), out.len());
    pool.for_each_costly_row(out, width, 2 * width, |row, out| {
        let x = &x[row * width..][..width];
        with_simd!(pool.instruction_set(), |s| {
            let (max, total) = max_and_total(s, x);
            let log_total = s.splat(total.ln());
            for at in vector_starts(s, width) {
                s.write(&mut out[at..], s.sub(s.sub(s.read(&x[at..]), s.splat(max)), log_total));
            }
        });
    });
}

/// The maximum of `x`, and the sum of `exp(x - maximum)`.
#[inline(always)]
fn max_and_total<S: Simd, T: Element>(s: S, x: &[T]) -> (f32, f32) {
    let max = s.max_of(x);
    // Summed in stretches, or the long tail of a vocabulary would vanish beside its most likely token.
    let mut total = 0.0;
    for stretch in x.chunks(32 * S::LANES) {
        let mut sums = s.splat(0.0);
        for x in stretch.chunks(S::LANES) {
            sums = s.add(sums, s.exp(s.sub(s.read_or(x, f32::NEG_INFINITY), s.splat(max))));
        }
        total += f64::from(s.sum_lanes(sums));
    }
    (max, total as f32)
}

/// The index of the first maximum of each `width`-long row. A NaN counts as the maximum.
pub fn argmax<T: Element>(pool: &ThreadPool, x: &[T], width: usize, out: &mut [i64]) {
    assert_eq!(x.len(), out.len() * width);
    pool.for_each_costly_row(out, 1, width / 2, |row, out| {
        out[0] = with_simd!(pool.instruction_set(), |s| first_maximum(s, &x[row * width..][..width])) as i64;
    });
}

#[inline(always)]
fn first_maximum<S: Simd, T: Element>(s: S, x: &[T]) -> usize {
    let (mut best, mut max) = (0, f32::NEG_INFINITY);
    for at in vector_starts(s, x.len()) {
        if s.all_at_most(s.read_or(&x[at..], f32::NEG_INFINITY), s.splat(max)) {
            continue;
        }
        for (index, value) in (at..at + S::LANES).zip(&x[at..]) {
            let value = value.to_f32();
            if value.is_nan() {
                return index;
            } else if value > max {
                (best, max) = (index, value);
            }
        }
    }
    best
}

/// Where each vector of a `len`-long row begins. The last may be short.
#[inline(always)]
fn vector_starts<S: Simd>(_: S, len: usize) -> impl Iterator<Item = usize> {
    (0..len).step_by(S::LANES)
}
