//! The online softmax: one task's rows meet their keys a block at a time.

use std::ops::Range;

use super::{Attention, Heads, Mask, Task};
use crate::kernels::element::{Element, convert};
use crate::kernels::memory::Scratch;
use crate::kernels::simd::{Simd, vectorized};
use crate::kernels::tile::{self, Block, Upcoming, panel_width};

/// The most keys in a block.
pub(super) const BLOCK_KEYS: usize = 128;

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
    let (rows, width) = (task.queries.len() * inputs.group(), panel_width::<S>());
    let parts = [Some((inputs.query, inputs.key)), inputs.extra];
    let depth: usize = parts.iter().flatten().map(|(query, _)| query.dim).sum();
    let sums_stride = inputs.value.dim.next_multiple_of(width);
    let [queries, scores, panel, maxima, totals, sums] =
        scratch.split([rows * depth, rows * BLOCK_KEYS, depth.max(BLOCK_KEYS) * width, rows, rows, rows * sums_stride]);
    maxima.fill(f32::NEG_INFINITY);
    totals.fill(0.0);
    sums.fill(0.0);
    let mut running = Running { maxima, totals, sums };

    // The two parts of a query lie end to end, as will those of a key, so one product gives the whole score.
    vectorized!(s, {
        for (row, place) in inputs.rows(task).enumerate() {
            let mut at = row * depth;
            for (query, _) in parts.iter().flatten() {
                let src = &query.data[inputs.query_offset(query.strides, task, place)..][..query.dim];
                convert(s, src, &mut queries[at..][..query.dim]);
                at += query.dim;
            }
        }
        s.scale(queries, inputs.scale);
    });
    let queries = Block { data: &*queries, rows, columns: depth, stride: depth };

    let mut keys = inputs.block_from(task, task.keys.start);
    while !keys.is_empty() {
        let next_keys = inputs.block_from(task, keys.end);
        let values = inputs.vectors(&inputs.value, task, &keys);

        let mut upcoming = Upcoming::rows(values);
        let scores_stride = keys.len().next_multiple_of(width);
        let scores = &mut scores[..rows * scores_stride];
        scores.fill(0.0);
        let key_parts = parts.map(|part| part.map(|(_, key)| inputs.vectors(&key, task, &keys)));
        for first in (0..keys.len()).step_by(width) {
            let mut at = 0;
            for part in key_parts.iter().flatten() {
                let some =
                    Block { data: &part.data[first * part.stride..], rows: width.min(keys.len() - first), ..*part };
                tile::pack_transposed(s, some, &mut panel[at..]);
                at += part.columns * width;
            }
            tile::multiply(s, queries, panel, &mut scores[first..], scores_stride, &mut upcoming);
        }

        inputs.hide(task, &keys, scores, scores_stride);
        exponentiate::<S, T>(s, scores, scores_stride, &mut running);

        if !next_keys.is_empty() {
            upcoming = Upcoming::rows(inputs.vectors(&inputs.key, task, &next_keys));
        }
        let probabilities = Block { data: &*scores, rows, columns: keys.len(), stride: scores_stride };
        for first in (0..values.columns).step_by(width) {
            let some = Block { data: &values.data[first..], columns: width.min(values.columns - first), ..values };
            tile::pack(s, some, panel);
            tile::multiply(s, probabilities, panel, &mut running.sums[first..], sums_stride, &mut upcoming);
        }
        keys = next_keys;
    }
    running
}

/// Turns a block's scores into unnormalised probabilities, rounded to `T`.
fn exponentiate<S: Simd, T: Element>(s: S, scores: &mut [f32], stride: usize, running: &mut Running) {
    let sums_stride = running.stride();
    vectorized!(s, {
        for (row, scores) in scores.chunks_exact_mut(stride).enumerate() {
            let shift = s.splat(running.raise_maximum(s, row, sums_stride, s.max_of(scores)));
            let mut total = s.splat(0.0);
            for scores in scores.chunks_exact_mut(S::LANES) {
                let probabilities = s.exp(s.sub(s.read(scores), shift));
                total = s.add(total, probabilities);
                s.write(scores, s.round::<T>(probabilities));
            }
            running.totals[row] += s.sum_lanes(total);
        }
    });
}

impl<'a, T> Attention<'a, T> {
    /// The block of a task's keys that begins at `start`. It never crosses a page.
    fn block_from(&self, task: &Task, start: usize) -> Range<usize> {
        let in_page = self.block_table.map_or(BLOCK_KEYS, |table| table.block_size - start % table.block_size);
        start..task.keys.end.min(start + in_page.min(BLOCK_KEYS))
    }

    /// The rows of `tensor` for a block of keys.
    fn vectors(&self, tensor: &Heads<'a, T>, task: &Task, keys: &Range<usize>) -> Block<'a, T> {
        let (outer, token) = match self.block_table {
            None => (task.sequence, self.sequences[task.sequence].kv_start + keys.start),
            Some(table) => {
                let page =
                    table.blocks[task.sequence * table.row_len..][..table.row_len][keys.start / table.block_size];
                (usize::try_from(page).expect("block ids are not negative"), keys.start % table.block_size)
            }
        };
        let data = &tensor.data[tensor.strides.offset(outer, token, task.kv_head)..];
        Block { data, rows: keys.len(), columns: tensor.dim, stride: tensor.strides.token }
    }

    /// Sets the scores of hidden keys, and the padding after the last key, to minus infinity.
    fn hide(&self, task: &Task, keys: &Range<usize>, scores: &mut [f32], stride: usize) {
        for (query, heads) in task.queries.clone().zip(scores.chunks_exact_mut(self.group() * stride)) {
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
