//! The heavy numerical kernels: plain slices in, no CANN types.
//!
//! Slices are row-major and contiguous unless strides are given. Lengths that disagree panic: the operator contracts
//! check what callers pass.

use half::{bf16, f16};

/// The threads that kernels share.
pub struct ThreadPool(usize);

impl ThreadPool {
    /// A pool of `threads` threads, counting the caller.
    pub fn new(threads: usize) -> Self {
        Self(threads.max(1))
    }

    /// How many threads work on a job, counting the caller.
    pub fn threads(&self) -> usize {
        self.0
    }

    /// Calls `task(i)` for every `i` below `tasks`, and returns when all have finished.
    pub fn run(&self, tasks: usize, task: impl Fn(usize) + Sync) {
        (0..tasks).for_each(task);
    }

    /// Calls `task(i, row)` for each `width`-long row of `out`, on several threads if `out` is large.
    pub fn for_each_row<T: Send>(&self, out: &mut [T], width: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        out.chunks_exact_mut(width.max(1)).enumerate().for_each(|(i, row)| task(i, row));
    }
}

/// A floating-point storage type: `bf16`, `f16` or `f32`.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// Exact.
    fn to_f32(self) -> f32;
    /// Rounds to nearest even.
    fn from_f32(value: f32) -> Self;
}

macro_rules! element {
    ($t:ty, $from:expr) => {
        impl Element for $t {
            fn to_f32(self) -> f32 {
                self.into()
            }
            fn from_f32(value: f32) -> Self {
                $from(value)
            }
        }
    };
}
element!(bf16, bf16::from_f32);
element!(f16, f16::from_f32);
element!(f32, std::convert::identity);

/// Converts to `f32`.
pub fn widen<T: Element>(src: &[T], dst: &mut [f32]) {
    dst.iter_mut().zip(src).for_each(|(d, s)| *d = s.to_f32());
}

/// Converts from `f32`, rounding to nearest even.
pub fn narrow<T: Element>(src: &[f32], dst: &mut [T]) {
    dst.iter_mut().zip(src).for_each(|(d, s)| *d = T::from_f32(*s));
}

/// How a weight matrix is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightLayout {
    /// `[N, K]`, as in checkpoints. The fast one.
    Nk,
    /// `[K, N]`.
    Kn,
}

/// One weight matrix, or one per group, back to back.
#[derive(Clone, Copy)]
pub struct Weights<'a, T> {
    /// `N * K` elements per group.
    pub data: &'a [T],
    /// The order of each matrix's axes.
    pub layout: WeightLayout,
    /// Output width.
    pub n: usize,
    /// Input width.
    pub k: usize,
    /// `N` values per group, added before rounding.
    pub bias: Option<&'a [f32]>,
}

/// `out[M, N] = x[M, K] * w + bias`.
pub fn matmul<T: Element>(pool: &ThreadPool, x: &[T], w: Weights<T>, out: &mut [T]) {
    grouped_matmul(pool, x, w, &[out.len() / w.n.max(1)], out);
}

/// Multiplies the next `group_rows[g]` rows of `x` by matrix `g`. Rows past the total are left untouched.
pub fn grouped_matmul<T: Element>(_: &ThreadPool, x: &[T], w: Weights<T>, group_rows: &[usize], out: &mut [T]) {
    let (n, k) = (w.n, w.k);
    let groups = group_rows.iter().enumerate().flat_map(|(g, &rows)| std::iter::repeat_n(g, rows));
    for (row, g) in groups.enumerate() {
        for j in 0..n {
            let at = |i| g * n * k + if w.layout == WeightLayout::Nk { j * k + i } else { i * n + j };
            let sum: f32 = (0..k).map(|i| x[row * k + i].to_f32() * w.data[at(i)].to_f32()).sum();
            out[row * n + j] = T::from_f32(sum + w.bias.map_or(0.0, |b| b[g * n + j]));
        }
    }
}

/// Where the vector of one head of one token starts, in elements.
#[derive(Clone, Copy, Debug)]
pub struct Strides {
    /// Between sequences (0 when they are packed along the token axis), or between the blocks of a paged cache.
    pub outer: usize,
    /// Between tokens.
    pub token: usize,
    /// Between heads.
    pub head: usize,
}

/// An attention input: a contiguous vector of `dim` elements per token and head.
#[derive(Clone, Copy)]
pub struct Heads<'a, T> {
    /// The whole tensor.
    pub data: &'a [T],
    /// The head dimension.
    pub dim: usize,
    /// Where each vector starts.
    pub strides: Strides,
}

/// An attention output, addressed like the query.
pub struct HeadsMut<'a, T> {
    /// The whole tensor. Elements of no sequence are left untouched.
    pub data: &'a mut [T],
    /// Where each vector starts.
    pub strides: Strides,
}

/// One sequence of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    /// Its first query along the token axis: 0 unless sequences are packed.
    pub query_start: usize,
    /// How many queries it has.
    pub query_len: usize,
    /// Its first key along the token axis: 0 unless sequences are packed and unpaged.
    pub kv_start: usize,
    /// How many keys it has.
    pub kv_len: usize,
}

/// The blocks of a paged cache that each sequence owns.
#[derive(Clone, Copy)]
pub struct BlockTable<'a> {
    /// Row `b` lists sequence `b`'s blocks in order.
    pub blocks: &'a [i32],
    /// The length of a row.
    pub row_len: usize,
    /// Tokens per block.
    pub block_size: usize,
}

/// Which keys `j` query `i` sees.
#[derive(Clone, Copy)]
pub enum Mask<'a> {
    /// All.
    None,
    /// `j <= i`.
    CausalTopLeft,
    /// `j <= i + kv_len - query_len`.
    CausalBottomRight,
    /// A band around the bottom-right diagonal.
    Band {
        /// Keys seen before the diagonal.
        before: i64,
        /// Keys seen after it.
        after: i64,
    },
    /// Those where `hidden[b * sequence_stride + i * row_stride + j]` is 0.
    Explicit {
        /// Nonzero hides a key.
        hidden: &'a [u8],
        /// Between sequences; 0 shares one mask.
        sequence_stride: usize,
        /// Between queries.
        row_stride: usize,
    },
}

/// The inputs of [`attention`].
#[derive(Clone, Copy)]
pub struct Attention<'a, T> {
    /// The batch.
    pub sequences: &'a [Sequence],
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Queries.
    pub query: Heads<'a, T>,
    /// Keys, as wide as the queries.
    pub key: Heads<'a, T>,
    /// Values, as wide as the output.
    pub value: Heads<'a, T>,
    /// A second query and key, whose product is added to the scores.
    pub extra: Option<(Heads<'a, T>, Heads<'a, T>)>,
    /// Present when keys and values are paged.
    pub block_table: Option<BlockTable<'a>>,
    /// Which keys each query sees.
    pub mask: Mask<'a>,
    /// Multiplies the scores.
    pub scale: f32,
}

/// `out = softmax(scale * Q K^T, masked) V`, and the log-sum-exp of the visible scores in `lse`.
///
/// A query that sees no key gets zeros and a log-sum-exp of minus infinity.
pub fn attention<T: Element>(_: &ThreadPool, a: &Attention<T>, out: HeadsMut<T>, mut lse: Option<HeadsMut<f32>>) {
    for (b, s) in a.sequences.iter().enumerate() {
        for (i, h) in (0..s.query_len).flat_map(|i| (0..a.heads).map(move |h| (i, h))) {
            let q_at = |t: Strides| b * t.outer + (s.query_start + i) * t.token + h * t.head;
            let kv_at = |t: Strides, j: usize| {
                let (outer, token) = a.block_table.map_or((b, s.kv_start + j), |p| {
                    (p.blocks[b * p.row_len + j / p.block_size] as usize, j % p.block_size)
                });
                outer * t.outer + token * t.token + h / (a.heads / a.kv_heads) * t.head
            };
            let diagonal = (i + s.kv_len) as i64 - s.query_len as i64;
            let visible = |&j: &usize| match a.mask {
                Mask::None => true,
                Mask::CausalTopLeft => j <= i,
                Mask::CausalBottomRight => j as i64 <= diagonal,
                Mask::Band { before, after } => diagonal - j as i64 <= before && j as i64 - diagonal <= after,
                Mask::Explicit { hidden, sequence_stride, row_stride } => {
                    hidden[b * sequence_stride + i * row_stride + j] == 0
                }
            };
            let dot = |(q, k): (Heads<T>, Heads<T>), j| -> f32 {
                let (q_row, k_row) = (&q.data[q_at(q.strides)..][..q.dim], &k.data[kv_at(k.strides, j)..][..q.dim]);
                q_row.iter().zip(k_row).map(|(q, k)| q.to_f32() * k.to_f32()).sum()
            };
            let score = |j| a.scale * (dot((a.query, a.key), j) + a.extra.map_or(0.0, |e| dot(e, j)));
            let scores: Vec<_> = (0..s.kv_len).filter(visible).map(|j| (j, score(j))).collect();
            let max = scores.iter().fold(f32::NEG_INFINITY, |m, s| m.max(s.1));
            let (mut total, mut sums) = (0.0, vec![0.0; a.value.dim]);
            for (j, score) in scores {
                let p = (score - max).exp();
                total += p;
                let v = &a.value.data[kv_at(a.value.strides, j)..];
                sums.iter_mut().zip(v).for_each(|(sum, v)| *sum += T::from_f32(p).to_f32() * v.to_f32());
            }
            sums.iter_mut().for_each(|sum| *sum /= if total == 0.0 { 1.0 } else { total });
            narrow(&sums, &mut out.data[q_at(out.strides)..][..a.value.dim]);
            if let Some(lse) = &mut lse {
                lse.data[q_at(lse.strides)] = max + total.ln();
            }
        }
    }
}

fn rstd_of<T: Element>(x: &[T], epsilon: f32) -> f32 {
    1.0 / (x.iter().map(|x| x.to_f32().powi(2)).sum::<f32>() / x.len() as f32 + epsilon).sqrt()
}

/// `y = x * rstd * gamma` over rows as wide as `gamma`, rounded once. `G` is `T` or `f32`.
pub fn rms_norm<T: Element, G: Element>(
    pool: &ThreadPool,
    x: &[T],
    gamma: &[G],
    epsilon: f32,
    y: &mut [T],
    rstd: &mut [f32],
) {
    let width = gamma.len();
    pool.for_each_row(rstd, 1, |r, rstd| rstd[0] = rstd_of(&x[r * width..][..width], epsilon));
    for (i, y) in y.iter_mut().enumerate() {
        *y = T::from_f32(x[i].to_f32() * rstd[i / width] * gamma[i % width].to_f32());
    }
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
    let width = gamma.len();
    sum.iter_mut().enumerate().for_each(|(i, sum)| *sum = T::from_f32(x[0][i].to_f32() + x[1][i].to_f32()));
    pool.for_each_row(rstd, 1, |r, rstd| rstd[0] = rstd_of(&sum[r * width..][..width], epsilon));
    for (i, y) in y.iter_mut().enumerate() {
        *y = T::from_f32(T::from_f32(sum[i].to_f32() * rstd[i / width]).to_f32() * gamma[i % width].to_f32());
    }
}

/// Half-form rotary embedding of `x[tokens, heads, dim]` in place, with `cos` and `sin` `[tokens, dim]`.
pub fn rope<T: Element>(pool: &ThreadPool, x: &mut [T], cos: &[T], sin: &[T], dim: usize) {
    let heads = x.len() / cos.len().max(1);
    pool.for_each_row(x, dim, |row, x| {
        let (cos, sin) = (&cos[row / heads * dim..], &sin[row / heads * dim..]);
        for (i, j) in (0..dim / 2).zip(dim / 2..) {
            let (a, b) = (x[i].to_f32(), x[j].to_f32());
            x[i] = T::from_f32(a * cos[i].to_f32() - b * sin[i].to_f32());
            x[j] = T::from_f32(b * cos[j].to_f32() + a * sin[j].to_f32());
        }
    });
}

/// `out[rows, width] = silu(gate) * up`, where each row of `x` is `width` gates and then `width` ups.
pub fn swiglu<T: Element>(pool: &ThreadPool, x: &[T], width: usize, out: &mut [T]) {
    pool.for_each_row(out, width, |row, out| {
        for (i, out) in out.iter_mut().enumerate() {
            let gate = x[2 * row * width + i].to_f32();
            *out = T::from_f32(gate / (1.0 + (-gate).exp()) * x[(2 * row + 1) * width + i].to_f32());
        }
    });
}

/// Row `t` of `out` is the sum of `weight * row` over `terms(t)`, accumulated in `f32` and rounded once.
pub fn weighted_row_sum<'a, T: Element, I: IntoIterator<Item = (f32, &'a [T])>>(
    pool: &ThreadPool,
    terms: impl Fn(usize) -> I + Sync,
    width: usize,
    out: &mut [T],
) {
    pool.for_each_row(out, width, |t, out| {
        let mut sums = vec![0.0; width];
        for (weight, row) in terms(t) {
            sums.iter_mut().zip(row).for_each(|(sum, x)| *sum += weight * x.to_f32());
        }
        narrow(&sums, out);
    });
}

fn shifted<T: Element, O: Element>(pool: &ThreadPool, x: &[T], width: usize, out: &mut [O], f: fn(f32, f32) -> f32) {
    pool.for_each_row(out, width, |row, out| {
        let x = &x[row * width..][..width];
        let max = x.iter().fold(f32::NEG_INFINITY, |m, x| m.max(x.to_f32()));
        let total = x.iter().map(|x| (x.to_f32() - max).exp()).sum();
        out.iter_mut().zip(x).for_each(|(out, x)| *out = O::from_f32(f(x.to_f32() - max, total)));
    });
}

/// The softmax of each `width`-long row, computed in `f32`.
pub fn softmax<T: Element, O: Element>(pool: &ThreadPool, x: &[T], width: usize, out: &mut [O]) {
    shifted(pool, x, width, out, |x, total| x.exp() / total);
}

/// The log-softmax of each `width`-long row, computed in `f32`.
pub fn log_softmax<T: Element, O: Element>(pool: &ThreadPool, x: &[T], width: usize, out: &mut [O]) {
    shifted(pool, x, width, out, |x, total| x - total.ln());
}

/// The index of the first maximum of each `width`-long row. A NaN counts as the maximum.
pub fn argmax<T: Element>(pool: &ThreadPool, x: &[T], width: usize, out: &mut [i64]) {
    pool.for_each_row(out, 1, |row, out| {
        let at = |i: usize| x[row * width + i].to_f32();
        let better = |best, i| if !at(best).is_nan() && (at(i).is_nan() || at(i) > at(best)) { i } else { best };
        out[0] = (0..width).fold(0, better) as i64;
    });
}
