//! The gated delta rule: `S = exp(g) S`, `S += beta (v - S k) k^T`, `out = scale S q`, token by token.
//!
//! No row of a state affects another. So a task is a strip of one head's rows, which stays in the first-level cache
//! for a whole sequence, and is the only task to touch that strip in any slot.

use std::ops::Range;

use half::bf16;

use super::element::{Element, convert};
use super::memory::{Scratch, SharedOutput};
use super::pool::ThreadPool;
use super::simd::{MAX_LANES, Simd, with_simd};

/// 16 KiB in `f32`, for keys of 128.
const STRIP_ROWS: usize = 32;
/// The rows that share each load of the query and the key.
const BLOCK_ROWS: usize = 4;
/// Less work than this, in elements of a state times tokens, is not worth another thread.
const MIN_WORK: usize = 1 << 16;

/// A call's tokens. Value head `h` reads key head `h / (value_heads / key_heads)`.
pub struct DeltaRule<'a> {
    /// `[tokens, key_heads, key_dim]`.
    pub query: &'a [bf16],
    pub key: &'a [bf16],
    /// `[tokens, value_heads, value_dim]`, as the output is.
    pub value: &'a [bf16],
    /// `[tokens, value_heads]`.
    pub beta: &'a [bf16],
    /// The logarithm of the decay, shaped like `beta`.
    pub g: Option<&'a [f32]>,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub scale: f32,
}

/// Tokens that are run from one stored state, which stays in `f32` between them.
pub struct Stretch {
    pub tokens: Range<usize>,
    pub start_slot: usize,
}

/// Runs `stretches` in order on `states`, `[slots, value_heads, value_dim, key_dim]`. The state after a token is stored
/// in its entry of `slots`, if that is not `None`.
pub fn delta_rule<T: Element>(
    pool: &ThreadPool,
    rule: &DeltaRule,
    stretches: &[Stretch],
    slots: &[Option<usize>],
    states: &mut [T],
    out: &mut [bf16],
) {
    assert_eq!(out.len(), rule.value.len());
    let strips = rule.value_dim.div_ceil(STRIP_ROWS);
    let (states, out) = (SharedOutput::new(states), SharedOutput::new(out));
    // Zeros pad a row to whole vectors.
    let width = rule.key_dim.next_multiple_of(MAX_LANES);
    let work = (slots.len() * STRIP_ROWS * width).max(1);
    pool.share(rule.value_heads * strips, MIN_WORK.div_ceil(work), &|claims| {
        let mut scratch = Scratch::take();
        let [rows, query, key] = scratch.split([STRIP_ROWS * width, width, width]);
        let mut strip = Strip { rows, query, key };
        for task in claims.flatten() {
            let (head, first) = (task / strips, task % strips * STRIP_ROWS);
            let len = STRIP_ROWS.min(rule.value_dim - first);
            let row = |outer: usize| (outer * rule.value_heads + head) * rule.value_dim + first;
            // SAFETY: only this task touches these rows of this head, and it holds one part at a time.
            let stored = |slot: usize| unsafe { states.part(row(slot) * rule.key_dim, len * rule.key_dim) };
            if len < STRIP_ROWS || width > rule.key_dim {
                [&mut strip.rows, &mut strip.query, &mut strip.key].into_iter().for_each(|part| part.fill(0.0));
            }
            with_simd!(pool.instruction_set(), |s| {
                for stretch in stretches {
                    let start = stored(stretch.start_slot).chunks_exact(rule.key_dim);
                    for (from, to) in start.zip(strip.rows.chunks_exact_mut(width)) {
                        convert(s, from, &mut to[..rule.key_dim]);
                    }
                    for token in stretch.tokens.clone() {
                        // SAFETY: as for the states.
                        let out = unsafe { out.part(row(token), len) };
                        strip.advance(s, rule, [token, head], &rule.value[row(token)..][..len], out);
                        let Some(slot) = slots[token] else { continue };
                        for (to, from) in
                            stored(slot).chunks_exact_mut(rule.key_dim).zip(strip.rows.chunks_exact(width))
                        {
                            convert(s, &from[..rule.key_dim], to);
                        }
                    }
                }
            });
        }
    });
}

/// Some rows of a state, and one token's query and key, all of one width.
struct Strip<'a> {
    rows: &'a mut [f32],
    query: &'a mut [f32],
    key: &'a mut [f32],
}

impl Strip<'_> {
    #[inline(always)]
    fn advance<S: Simd>(
        &mut self,
        s: S,
        rule: &DeltaRule,
        [token, head]: [usize; 2],
        value: &[bf16],
        out: &mut [bf16],
    ) {
        let key_head = head / (rule.value_heads / rule.key_heads);
        let (at, dim) = ((token * rule.key_heads + key_head) * rule.key_dim, rule.key_dim);
        convert(s, &rule.query[at..][..dim], &mut self.query[..dim]);
        convert(s, &rule.key[at..][..dim], &mut self.key[..dim]);
        let gate = token * rule.value_heads + head;
        let (beta, decay) = (rule.beta[gate].to_f32(), rule.g.map_or(1.0, |g| g[gate].exp()));

        let (mut values, mut results) = ([0.0f32; STRIP_ROWS], [0.0f32; STRIP_ROWS]);
        convert(s, value, &mut values[..value.len()]);
        let blocks = self.rows.chunks_exact_mut(BLOCK_ROWS * self.key.len()).take(value.len().div_ceil(BLOCK_ROWS));
        for (block, rows) in blocks.enumerate() {
            let recalled = recall(s, rows, self.key);
            let mut deltas = [0.0; BLOCK_ROWS];
            for row in 0..BLOCK_ROWS {
                deltas[row] = beta * (values[block * BLOCK_ROWS + row] - decay * recalled[row]);
            }
            let read = update(s, rows, decay, deltas, self.key, self.query);
            for row in 0..BLOCK_ROWS {
                results[block * BLOCK_ROWS + row] = rule.scale * read[row];
            }
        }
        convert(s, &results[..out.len()], out);
    }
}

/// Each of a block's rows times `key`.
#[inline(always)]
fn recall<S: Simd>(s: S, rows: &[f32], key: &[f32]) -> [f32; BLOCK_ROWS] {
    let width = key.len();
    assert!(rows.len() == BLOCK_ROWS * width && width.is_multiple_of(S::LANES));
    let mut sums = [s.splat(0.0); BLOCK_ROWS];
    for at in (0..width).step_by(S::LANES) {
        // SAFETY: the assertion puts a whole vector at `at` in the key and in each row.
        unsafe {
            let key = s.load(key.as_ptr().add(at));
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum = s.mul_add(s.load(rows.as_ptr().add(row * width + at)), key, *sum);
            }
        }
    }
    totals(s, sums)
}

/// Makes each row `decay * row + delta * key`, and returns that times `query`.
#[inline(always)]
fn update<S: Simd>(
    s: S,
    rows: &mut [f32],
    decay: f32,
    deltas: [f32; BLOCK_ROWS],
    key: &[f32],
    query: &[f32],
) -> [f32; BLOCK_ROWS] {
    let width = key.len();
    assert!(rows.len() == BLOCK_ROWS * width && query.len() == width && width.is_multiple_of(S::LANES));
    let mut sums = [s.splat(0.0); BLOCK_ROWS];
    for at in (0..width).step_by(S::LANES) {
        // SAFETY: the assertion puts a whole vector at `at` in the key, the query and each row.
        unsafe {
            let (key, query) = (s.load(key.as_ptr().add(at)), s.load(query.as_ptr().add(at)));
            for (row, sum) in sums.iter_mut().enumerate() {
                let place = rows.as_mut_ptr().add(row * width + at);
                let new = s.mul_add(s.splat(deltas[row]), key, s.mul(s.splat(decay), s.load(place.cast_const())));
                s.store(place, new);
                *sum = s.mul_add(new, query, *sum);
            }
        }
    }
    totals(s, sums)
}

#[inline(always)]
fn totals<S: Simd>(s: S, sums: [S::Vector; BLOCK_ROWS]) -> [f32; BLOCK_ROWS] {
    let mut totals = [0.0; BLOCK_ROWS];
    for (total, sum) in totals.iter_mut().zip(sums) {
        *total = s.sum_lanes(sum);
    }
    totals
}
