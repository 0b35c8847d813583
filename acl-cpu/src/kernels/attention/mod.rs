//! Attention over a batch of sequences, paged or not.
//!
//! A task is some queries of one sequence with all the heads that share a KV head, so that each block of keys and
//! values is read once for the group. `online` takes a task through its keys. A sequence with too few queries to make
//! several tasks is split along its keys, and the pieces are merged afterwards.

mod inputs;
mod online;

use std::ops::Range;
use std::sync::OnceLock;

use super::element::convert;
use super::memory::{Scratch, SharedOutput};
use super::pool::MIN_CYCLES;
use super::simd::{Simd, vectorized, with_backend};
use super::{Element, ThreadPool};
pub use inputs::{Attention, BlockTable, Heads, HeadsMut, Mask, Sequence, Strides};
use online::{BLOCK_KEYS, Running};

/// The rows (queries times heads) that a task aims for.
const TASK_ROWS: usize = 96;
/// The fewest keys in a piece of a split sequence.
const MIN_PIECE_KEYS: usize = 2 * BLOCK_KEYS;
const MAX_PIECES: usize = 16;

/// `out = softmax(scale * Q K^T, masked) V`, and the log-sum-exp of the visible scores in `lse`.
///
/// Probabilities are rounded to `T` for the second product. Keys and values past a sequence's length are never read.
/// A query that sees no key gets zeros and a log-sum-exp of minus infinity.
pub fn attention<T: Element>(pool: &ThreadPool, inputs: &Attention<T>, out: HeadsMut<T>, lse: Option<HeadsMut<f32>>) {
    let Attention { sequences, heads, kv_heads, .. } = *inputs;
    assert!(heads > 0 && heads.is_multiple_of(kv_heads), "query heads must be a multiple of KV heads");
    assert!(inputs.query.dim == inputs.key.dim && inputs.extra.is_none_or(|(query, key)| query.dim == key.dim));
    assert!(out.strides.keep_apart(sequences, heads, inputs.value.dim), "the output's vectors overlap");
    assert!(lse.as_ref().is_none_or(|lse| lse.strides.keep_apart(sequences, heads, 1)), "log-sum-exps overlap");
    let outputs = Outputs {
        out: (SharedOutput::new(out.data), out.strides),
        lse: lse.map(|lse| (SharedOutput::new(lse.data), lse.strides)),
    };
    with_backend!(pool.instruction_set(), |s| run(s, pool, inputs, &outputs));
}

struct Task {
    sequence: usize,
    kv_head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    /// The tasks that cover these queries' keys between them, this one included.
    pieces: Range<usize>,
    /// The [`Running`] state of a piece, until it is merged.
    partial: OnceLock<Vec<f32>>,
    /// Estimated cycles of all earlier tasks.
    cost_before: usize,
}

impl<T> Attention<'_, T> {
    /// Query heads per KV head.
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The query and head of each of a task's rows.
    fn rows(&self, task: &Task) -> impl Iterator<Item = (usize, usize)> + use<T> {
        let heads = task.kv_head * self.group()..(task.kv_head + 1) * self.group();
        task.queries.clone().flat_map(move |query| heads.clone().map(move |head| (query, head)))
    }

    /// Where a query's vector starts in a tensor with these strides.
    fn query_offset(&self, strides: Strides, task: &Task, (query, head): (usize, usize)) -> usize {
        strides.offset(task.sequence, self.sequences[task.sequence].query_start + query, head)
    }

    /// The tasks and their total cost. They depend on each sequence alone, so neither batch nor threads change a result.
    fn plan(&self) -> (Vec<Task>, usize) {
        let (mut tasks, mut cost) = (Vec::new(), 0);
        let task_queries = (TASK_ROWS / self.group()).max(1);
        for (index, sequence) in self.sequences.iter().enumerate() {
            for kv_head in 0..self.kv_heads {
                for start in (0..sequence.query_len).step_by(task_queries) {
                    let queries = start..sequence.query_len.min(start + task_queries);
                    let keys = self.mask.span(sequence, start).start..self.mask.span(sequence, queries.end - 1).end;
                    let most_pieces = if sequence.query_len <= task_queries { MAX_PIECES } else { 1 };
                    let piece_keys = keys.len().div_ceil(most_pieces).next_multiple_of(BLOCK_KEYS).max(MIN_PIECE_KEYS);
                    let pieces = tasks.len()..tasks.len() + keys.len().div_ceil(piece_keys).max(1);
                    let key_cost = (queries.len() * self.group() + 4) * (self.key.dim + self.value.dim) / 16;
                    for first in (keys.start..).step_by(piece_keys).take(pieces.len()) {
                        let keys = first..keys.end.min(first + piece_keys);
                        let cost_before = cost;
                        cost += 1 + keys.len() * key_cost;
                        let (queries, pieces, partial) = (queries.clone(), pieces.clone(), OnceLock::new());
                        tasks.push(Task { sequence: index, kv_head, queries, keys, pieces, partial, cost_before });
                    }
                }
            }
        }
        (tasks, cost)
    }
}

struct Outputs<'a, T> {
    out: (SharedOutput<'a, T>, Strides),
    lse: Option<(SharedOutput<'a, f32>, Strides)>,
}

fn run<S: Simd, T: Element>(s: S, pool: &ThreadPool, inputs: &Attention<T>, outputs: &Outputs<T>) {
    let (tasks, cost) = inputs.plan();
    pool.share(cost, MIN_CYCLES, &|claims| {
        let mut scratch = Scratch::take();
        for claim in claims {
            let [first, end] =
                [claim.start, claim.end].map(|cost| tasks.partition_point(|task| task.cost_before < cost));
            for task in &tasks[first..end] {
                let running = online::attend(s, inputs, task, &mut scratch);
                if task.pieces.len() == 1 {
                    // SAFETY: each task is claimed once, and this one shares its rows with no other.
                    unsafe { finish(s, inputs, task, running, outputs) };
                } else {
                    task.partial.get_or_init(|| running.to_vec());
                }
            }
        }
    });

    let split: Vec<&[Task]> = tasks.chunk_by(|a, b| a.pieces == b.pieces).filter(|pieces| pieces.len() > 1).collect();
    let merge_cost = MAX_PIECES * inputs.group() * inputs.value.dim / S::LANES;
    pool.share(split.len(), MIN_CYCLES.div_ceil(merge_cost.max(1)), &|claims| {
        for pieces in claims.flatten().map(|index| split[index]) {
            let rows = pieces[0].queries.len() * inputs.group();
            let mut partials = pieces.iter().map(|piece| piece.partial.get().expect("every task has run"));
            let mut state = partials.next().expect("a split has pieces").clone();
            let mut running = Running::from_slice(&mut state, rows);
            partials.for_each(|partial| running.merge(s, partial));
            // SAFETY: each split is claimed once, and its rows belong to no other task.
            unsafe { finish(s, inputs, &pieces[0], running, outputs) };
        }
    });
}

/// Normalises a task's rows and writes them out.
///
/// # Safety
/// No other thread may finish the same rows.
unsafe fn finish<S: Simd, T: Element>(s: S, inputs: &Attention<T>, task: &Task, running: Running, to: &Outputs<T>) {
    let (dim, stride) = (inputs.value.dim, running.stride());
    vectorized!(s, {
        for (row, place) in inputs.rows(task).enumerate() {
            let (total, sums) = (running.totals[row], &mut running.sums[row * stride..][..dim]);
            if total == 0.0 {
                sums.fill(0.0);
            } else {
                s.scale(sums, 1.0 / total);
            }
            let (out, strides) = &to.out;
            // SAFETY: the row is ours by the caller's promise, and `attention` checked that rows do not overlap.
            convert(s, sums, unsafe { out.part(inputs.query_offset(*strides, task, place), dim) });
            if let Some((lse, strides)) = &to.lse {
                // SAFETY: as above.
                let lse = unsafe { lse.part(inputs.query_offset(*strides, task, place), 1) };
                lse[0] = running.maxima[row] + total.ln();
            }
        }
    });
}
