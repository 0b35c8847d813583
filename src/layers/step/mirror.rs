//! The host's copy of the indices that a graph reads, so that a replay uploads little besides what has changed.
//!
//! A graph's block table is as wide as the longest context: 327 KB for 256 sequences of Qwen3. From one decode step to
//! the next, few of its rows change.

use std::ops::Range;

use super::batch::StepIndices;

/// Copying this many entries costs the host about as much as another upload.
const LARGEST_GAP: usize = 16 << 10;
/// Entries in 64 bytes. Some of CANN's pages want every asynchronous copy aligned to that.
const ALIGNED: usize = 16;

#[derive(Debug, Default)]
pub(crate) struct IndexMirror {
    entries: Vec<i32>,
    /// Where the block table starts, its rows and its width. `None` if the device may hold anything.
    table: Option<[usize; 3]>,
    /// Past this column the table is all zeros.
    used_width: usize,
}

impl IndexMirror {
    pub fn entries(&self) -> &[i32] {
        &self.entries
    }

    /// For when the device's buffer is another one, or something else has written to it.
    pub fn forget(&mut self) {
        self.table = None;
    }

    /// Becomes what `packed` would be with a table of at least `table_width`, and gives the ranges to upload. The arrays
    /// before the table are always among them, since the device writes tokens there.
    pub fn update(&mut self, packed: &StepIndices, table_width: usize) -> Vec<Range<usize>> {
        let (at, rows, narrow) = (packed.table_at, packed.query_lengths.len(), packed.table_width);
        let width = table_width.max(narrow);
        let (head, table) = (&packed.indices[..at], &packed.indices[at..][..rows * narrow]);
        let tail = packed.indices.get((at + table.len()).next_multiple_of(ALIGNED)..).unwrap_or_default();
        let end = at + rows * width;
        let tail_at = if tail.is_empty() { end } else { end.next_multiple_of(ALIGNED) };

        let is_known = self.table.replace([at, rows, width]) == Some([at, rows, width]);
        if !is_known {
            self.entries.clear();
        }
        self.entries.resize(tail_at, 0);
        self.entries.extend_from_slice(tail);
        self.entries[..at].copy_from_slice(head);

        let (mut changes, mut last) = (Vec::new(), 0..if is_known { at } else { tail_at });
        let mut note = |range: Range<usize>| match range.start <= last.end + LARGEST_GAP {
            true => last.end = last.end.max(range.end),
            false => changes.push(std::mem::replace(&mut last, range)),
        };
        let used = std::mem::replace(&mut self.used_width, narrow).clamp(narrow, width);
        for (start, blocks) in (at..).step_by(width).zip(table.chunks_exact(narrow)) {
            let (held, rest) = self.entries[start..][..used].split_at_mut(narrow);
            if held != blocks || rest.iter().any(|&block| block != 0) {
                held.copy_from_slice(blocks);
                rest.fill(0);
                note(start / ALIGNED * ALIGNED..start + used);
            }
        }
        if !tail.is_empty() {
            note(tail_at..tail_at + tail.len());
        }
        changes.push(last);
        changes
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::layers::Batch;
    use crate::layers::kernels::BLOCK_SIZE;
    use crate::weights::Share;

    const WIDTH: usize = 2045;

    /// Each sequence is its first block and its length. A `tail` stands for the arrays of recurrent states.
    fn pack(sequences: &[(u32, usize)], table_width: usize, tail: &[i32]) -> StepIndices {
        let mut batch = Batch::new();
        sequences.iter().for_each(|&(first, past)| batch.push(&[1], past, &[first, first + 1, first + 2], 1));
        let mut packed = batch.pack(Share::all(2), WIDTH * BLOCK_SIZE, table_width).unwrap();
        if !tail.is_empty() {
            packed.indices.resize(packed.indices.len().next_multiple_of(16), 0);
            packed.indices.extend(tail);
        }
        packed
    }

    #[test]
    fn its_uploads_leave_the_device_with_the_whole_indices() {
        let (mut random, mut mirror) = (ChaCha8Rng::seed_from_u64(0), IndexMirror::default());
        let (mut sequences, mut device) = (Vec::from_iter((0..30).map(|row| (3 * row, 0))), vec![-1; 32 * WIDTH]);
        for step in 0..100 {
            for _ in 0..random.random_range(0..4) {
                let row = random.random_range(0..sequences.len());
                sequences[row].1 = random.random_range(0..3 * BLOCK_SIZE);
            }
            match random.random_range(0..12) {
                0 => sequences.rotate_left(1),
                1 => sequences.iter_mut().for_each(|sequence| sequence.1 = 0),
                2 => {
                    device.fill(-1);
                    mirror.forget();
                }
                _ => {}
            }
            let (rows, tail) = (&sequences[..30 - step / 25], &[step as i32; 5][..step / 10 % 2 * 5]);
            device[0] = -1;
            for range in mirror.update(&pack(rows, 0, tail), WIDTH) {
                assert_eq!(range.start * size_of::<i32>() % 64, 0, "step {step}");
                device[range.clone()].copy_from_slice(&mirror.entries()[range]);
            }
            // What pads the table to the tail is never read.
            let (whole, table_end) = (pack(rows, WIDTH, tail), pack(rows, WIDTH, &[]).indices.len());
            assert!(device[..table_end] == whole.indices[..table_end], "step {step}");
            assert_eq!(&device[whole.indices.len() - tail.len()..][..tail.len()], tail, "step {step}");
        }
    }

    #[test]
    fn rows_that_stay_the_same_are_not_uploaded() {
        let (mut mirror, mut sequences) = (IndexMirror::default(), Vec::from_iter((0..32).map(|row| (3 * row, 5))));
        let mut uploaded = |sequences: &[_]| -> Vec<_> {
            mirror.update(&pack(sequences, 0, &[]), WIDTH).iter().map(Range::len).collect()
        };
        assert_eq!(uploaded(&sequences), [4 * 32 + 32 * WIDTH]);
        assert_eq!(uploaded(&sequences), [4 * 32]);
        sequences[20].1 = BLOCK_SIZE;
        assert_eq!(uploaded(&sequences), [4 * 32, 20 * WIDTH % ALIGNED + 2]);
    }
}
