//! The online softmax: one task's rows meet their keys a block at a time.

use std::ops::Range;

use super::{Attention, Heads, Mask, Task};
use crate::kernels::element::{Element, convert};
use crate::kernels::memory::Scratch;
use crate::kernels::prefetch::Upcoming;
use crate::kernels::simd::{Simd, vectorized};
use crate::kernels::tile::{self, Block, panel_width};

/// Vectors of scores that are exponentiated together: a whole number of panel widths.
const EXP_VECTORS: usize = 4;

/// For each row, over the keys so far: the greatest score, the sum of `exp(score - greatest)`, and the sum of the
/// values weighted likewise.
pub(super) struct Running<'a> {
    pub maxima: &'a mut [f32],
    pub totals: &'a mut [f32],
    pub sums: &'a mut [f32],
}

impl<'a> Running<'a> {
    pub fn to_vec(&self) -> Vec<f32> {
        [&*self.maxima, self.totals, self.sums].concat()
    }

    /// Views the result of [`Self::to_vec`].
    pub fn from_slice(state: &'a mut [f32], rows: usize) -> Self {
        let (maxima, rest) = state.split_at_mut(rows);
        let (totals, sums) = rest.split_at_mut(rows);
        Self { maxima, totals, sums }
    }

    /// The distance between rows of `sums`.
    pub fn stride(&self) -> usize {
        self.sums.len() / self.maxima.len()
    }

    /// Takes in the [`Self::to_vec`] of the same rows over other keys.
    pub fn merge<S: Simd>(&mut self, s: S, other: &[f32]) {
        let (rows, stride) = (self.maxima.len(), self.stride());
        vectorized!(s, {
            for row in 0..rows {
                let (max, total, sums) = (other[row], other[rows + row], &other[2 * rows + row * stride..][..stride]);
                let weight = (max - self.raise_maximum(s, row, stride, max)).exp();
                self.totals[row] += weight * total;
                s.add_scaled(&mut self.sums[row * stride..][..stride], weight, sums);
            }
        });
    }

    /// Rescales a row if `score` is its greatest yet, and returns what to subtract from its scores.
    #[inline(always)]
    fn raise_maximum<S: Simd>(&mut self, s: S, row: usize, stride: usize, score: f32) -> f32 {
        let max = &mut self.maxima[row];
        if score > *max {
            if *max > f32::NEG_INFINITY {
                let factor = (*max - score).exp();
                self.totals[row] *= factor;
                s.scale(&mut self.sums[row * stride..][..stride], factor);
            }
            *max = score;
        }
        // While every key is hidden, subtracting the maximum would give NaN.
        if *max == f32::NEG_INFINITY { 0.0 } else { *max }
    }
}

/// Takes `task` through all its keys.
pub(super) fn attend<'a, S: Simd, T: Element>(
    s: S,
    inputs: &Attention<T>,
    task: &Task,
    scratch: &'a mut Scratch,
) -> Running<'a> {
    let (rows, width, depth) = (inputs.row_count(task), panel_width::<S>(), inputs.score_depth());
    let (panel_len, sums_len) = (depth.max(task.block_keys) * width, rows * inputs.value.dim.next_multiple_of(width));
    let [queries, scores, panel, maxima, totals, sums] =
        scratch.split([rows * depth, rows * task.block_keys, panel_len, rows, rows, sums_len]);
    maxima.fill(f32::NEG_INFINITY);
    totals.fill(0.0);
    sums.fill(0.0);
    let mut running = Running { maxima, totals, sums };
    widen_queries(s, inputs, task, queries);

    let mut keys = inputs.block_from(task, task.keys.start, task.keys.end);
    while !keys.is_empty() {
        let stride = keys.len().next_multiple_of(EXP_VECTORS * S::LANES);
        let scores = &mut scores[..rows * stride];
        score(s, inputs, task, &keys, queries, panel, scores);
        inputs.hide(task, &keys, scores, stride);
        exponentiate::<S, T>(s, scores, stride, &mut running);
        add_values(s, inputs, task, &keys, scores, panel, running.sums);
        keys = inputs.block_from(task, keys.end, task.keys.end);
    }
    running
}

/// Writes the scaled queries. Their two parts lie end to end, as will a key's, so one product gives the whole score.
fn widen_queries<S: Simd, T: Element>(s: S, inputs: &Attention<T>, task: &Task, queries: &mut [f32]) {
    vectorized!(s, {
        let mut at = 0;
        for place in inputs.rows(task) {
            for (query, _) in inputs.score_parts() {
                let src = &query.data[inputs.query_offset(query.strides, task, place)..][..query.dim];
                convert(s, src, &mut queries[at..][..query.dim]);
                at += query.dim;
            }
        }
        s.scale(queries, inputs.scale);
    });
}

/// `scores = queries * K^T` for a block of keys, while their values are prefetched.
fn score<S: Simd, T: Element>(
    s: S,
    inputs: &Attention<T>,
    task: &Task,
    keys: &Range<usize>,
    queries: &[f32],
    panel: &mut [f32],
    scores: &mut [f32],
) {
    let (rows, width, depth) = (task.queries.len() * inputs.group(), panel_width::<S>(), inputs.score_depth());
    let stride = scores.len() / inputs.row_count(task);
    let mut upcoming = inputs.upcoming(&inputs.value, task, keys, keys.len().div_ceil(width) * depth);
    scores.fill(0.0);
    for first in keys.clone().step_by(width) {
        let panel_keys = first..keys.end.min(first + width);
        for (kv_head, row) in task.kv_heads.clone().zip((0..).step_by(rows)) {
            let mut at = 0;
            for (_, key) in inputs.score_parts() {
                tile::pack_transposed(
                    s,
                    inputs.vectors(key, task, kv_head, &panel_keys),
                    &mut panel[at..],
                    &mut upcoming,
                );
                at += key.dim * width;
            }
            let queries = Block { data: &queries[row * depth..], rows, columns: depth, stride: depth };
            tile::multiply(s, queries, panel, &mut scores[row * stride + first - keys.start..], stride, &mut upcoming);
        }
    }
}

/// Turns a block's scores into unnormalised probabilities, rounded to `T`.
fn exponentiate<S: Simd, T: Element>(s: S, scores: &mut [f32], stride: usize, running: &mut Running) {
    let sums_stride = running.stride();
    vectorized!(s, {
        for (row, scores) in scores.chunks_exact_mut(stride).enumerate() {
            let mut max = s.splat(f32::NEG_INFINITY);
            for scores in scores.chunks_exact(S::LANES) {
                max = s.max(s.read(scores), max);
            }
            let shift = s.splat(running.raise_maximum(s, row, sums_stride, s.max_lane(max)));
            let mut total = s.splat(0.0);
            for scores in scores.chunks_exact_mut(EXP_VECTORS * S::LANES) {
                let mut shifted = [shift; EXP_VECTORS];
                for (index, shifted) in shifted.iter_mut().enumerate() {
                    *shifted = s.sub(s.read(&scores[index * S::LANES..]), shift);
                }
                for (index, &probabilities) in s.exp_each(shifted).iter().enumerate() {
                    total = s.add(total, probabilities);
                    s.write(&mut scores[index * S::LANES..], s.round::<T>(probabilities));
                }
            }
            running.totals[row] += s.sum_lanes(total);
        }
    });
}

/// `sums += probabilities * V` for a block of keys, while the next block's keys are prefetched.
fn add_values<S: Simd, T: Element>(
    s: S,
    inputs: &Attention<T>,
    task: &Task,
    keys: &Range<usize>,
    probabilities: &[f32],
    panel: &mut [f32],
    sums: &mut [f32],
) {
    let (rows, width, dim) = (task.queries.len() * inputs.group(), panel_width::<S>(), inputs.value.dim);
    let [stride, sums_stride] = [probabilities.len(), sums.len()].map(|len| len / inputs.row_count(task));
    // The next block may be the next piece's, which this thread is likely to take.
    let next_keys = inputs.block_from(task, keys.end, inputs.sequences[task.sequence].kv_len);
    let mut upcoming = inputs.upcoming(&inputs.key, task, &next_keys, dim.div_ceil(width) * keys.len());
    for (kv_head, row) in task.kv_heads.clone().zip((0..).step_by(rows)) {
        let values = inputs.vectors(&inputs.value, task, kv_head, keys);
        let probabilities = Block { data: &probabilities[row * stride..], rows, columns: keys.len(), stride };
        for first in (0..dim).step_by(width) {
            let columns = Block { data: &values.data[first..], columns: width.min(dim - first), ..values };
            tile::pack(s, columns, panel, &mut upcoming);
            tile::multiply(s, probabilities, panel, &mut sums[row * sums_stride + first..], sums_stride, &mut upcoming);
        }
    }
}

impl<'a, T> Attention<'a, T> {
    /// The queries and keys whose products add up to a score.
    fn score_parts(&self) -> impl Iterator<Item = (&Heads<'a, T>, &Heads<'a, T>)> {
        std::iter::once((&self.query, &self.key)).chain(self.extra.as_ref().map(|(query, key)| (query, key)))
    }

    fn score_depth(&self) -> usize {
        self.score_parts().map(|(query, _)| query.dim).sum()
    }

    /// The first block of the keys `start..end`. It never crosses a page.
    fn block_from(&self, task: &Task, start: usize, end: usize) -> Range<usize> {
        let in_page = self.block_table.map_or(usize::MAX, |table| table.block_size - start % table.block_size);
        start..end.min(start + in_page.min(task.block_keys))
    }

    /// What a task reads of `tensor` for a block of keys, to arrive during panels of `depth` in all per KV head.
    fn upcoming(&self, tensor: &Heads<'a, T>, task: &Task, keys: &Range<usize>, depth: usize) -> Upcoming {
        if keys.is_empty() {
            return Upcoming::NOTHING;
        }
        let (first, heads) = (self.vectors(tensor, task, task.kv_heads.start, keys), task.kv_heads.len());
        let (at, rounds) = (first.data.as_ptr().cast(), heads * tile::rounds(task.queries.len() * self.group(), depth));
        let [bytes, gap] = [first.columns, first.stride].map(|len| len * size_of::<T>());
        if gap == heads * bytes {
            Upcoming::contiguous(at, first.rows * gap, rounds)
        } else {
            Upcoming::rows(at, [first.rows, bytes, gap], rounds)
        }
    }

    /// One head's rows of `tensor` for keys within a block.
    fn vectors(&self, tensor: &Heads<'a, T>, task: &Task, kv_head: usize, keys: &Range<usize>) -> Block<'a, T> {
        let (outer, token) = match self.block_table {
            None => (task.sequence, self.sequences[task.sequence].kv_start + keys.start),
            Some(table) => {
                let page =
                    table.blocks[task.sequence * table.row_len..][..table.row_len][keys.start / table.block_size];
                (usize::try_from(page).expect("block ids are not negative"), keys.start % table.block_size)
            }
        };
        let data = &tensor.data[tensor.strides.offset(outer, token, kv_head)..];
        Block { data, rows: keys.len(), columns: tensor.dim, stride: tensor.strides.token }
    }

    /// Sets the scores of hidden keys, and the padding after the last key, to minus infinity.
    fn hide(&self, task: &Task, keys: &Range<usize>, scores: &mut [f32], stride: usize) {
        for (query, heads) in task.queries.clone().cycle().zip(scores.chunks_exact_mut(self.group() * stride)) {
            let span = self.mask.span(&self.sequences[task.sequence], query);
            let [start, end] = [span.start, span.end].map(|key| key.clamp(keys.start, keys.end) - keys.start);
            for scores in heads.chunks_exact_mut(stride) {
                scores[..start].fill(f32::NEG_INFINITY);
                scores[end..].fill(f32::NEG_INFINITY);
                if let Mask::Explicit { hidden, sequence_stride, row_stride } = self.mask {
                    let hidden = &hidden[task.sequence * sequence_stride + query * row_stride..][keys.clone()];
                    for (score, &hidden) in scores.iter_mut().zip(hidden) {
                        *score = if hidden == 0 { *score } else { f32::NEG_INFINITY };
                    }
                }
            }
        }
    }
}
