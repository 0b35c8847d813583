//! Attention over a batch of sequences, paged or not.
//!
//! A task is some queries of one sequence with all the heads that share a KV head, so that each block of keys and
//! values is read once for the group. `online` takes a task through its keys.
//!
//! A sequence with few queries is bound by memory. Its tasks take every KV head, so as to read the cache in the order
//! it is stored, and split the keys instead. The pieces are merged afterwards.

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
use online::Running;

/// The rows (queries times heads) per KV head that a task aims for.
const TASK_ROWS: usize = 96;
/// The most keys in a block, for tasks of one KV head and for tasks of all.
const BLOCK_KEYS: usize = 128;
const ALL_HEADS_BLOCK_KEYS: usize = 64;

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
    kv_heads: Range<usize>,
    queries: Range<usize>,
    keys: Range<usize>,
    block_keys: usize,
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

    fn row_count(&self, task: &Task) -> usize {
        task.kv_heads.len() * task.queries.len() * self.group()
    }

    /// The query and head of each of a task's rows, ordered by KV head, then query, then head.
    fn rows(&self, task: &Task) -> impl Iterator<Item = (usize, usize)> {
        let group = self.group();
        let groups = task.kv_heads.clone().flat_map(|kv_head| task.queries.clone().map(move |query| (query, kv_head)));
        groups.flat_map(move |(query, kv_head)| (0..group).map(move |head| (query, kv_head * group + head)))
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
            let few_queries = sequence.query_len <= task_queries;
            let (task_heads, block_keys) =
                if few_queries { (self.kv_heads, ALL_HEADS_BLOCK_KEYS) } else { (1, BLOCK_KEYS) };
            for kv_head in (0..self.kv_heads).step_by(task_heads) {
                for start in (0..sequence.query_len).step_by(task_queries) {
                    let queries = start..sequence.query_len.min(start + task_queries);
                    let keys = self.mask.span(sequence, start).start..self.mask.span(sequence, queries.end - 1).end;
                    // A longer sequence gets more pieces, for the threads, and longer ones, to keep merging cheap.
                    let piece_keys = if few_queries { 4 * keys.len().isqrt() } else { keys.len() };
                    let piece_keys = piece_keys.max(1).next_multiple_of(block_keys);
                    let pieces = tasks.len()..tasks.len() + keys.len().div_ceil(piece_keys).max(1);
                    let key_cost =
                        task_heads * (queries.len() * self.group() + 4) * (self.key.dim + self.value.dim) / 16;
                    for first in (keys.start..).step_by(piece_keys).take(pieces.len()) {
                        let keys = first..keys.end.min(first + piece_keys);
                        let cost_before = cost;
                        cost += 1 + keys.len() * key_cost;
                        tasks.push(Task {
                            sequence: index,
                            kv_heads: kv_head..kv_head + task_heads,
                            queries: queries.clone(),
                            keys,
                            block_keys,
                            pieces: pieces.clone(),
                            partial: OnceLock::new(),
                            cost_before,
                        });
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
    let merge_cost = inputs.heads * inputs.value.dim;
    pool.share(split.len(), MIN_CYCLES.div_ceil(merge_cost.max(1)), &|claims| {
        for pieces in claims.flatten().map(|index| split[index]) {
            let rows = inputs.row_count(&pieces[0]);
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
