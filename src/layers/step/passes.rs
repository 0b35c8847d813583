//! The calls that take a step's sequences from their recurrent states to their next ones. They are worked out on the
//! host, once for all layers, and their index arrays travel with the batch's.
//!
//! A sequence is cut into pieces: where a snapshot is taken, before its draft, and wherever the operators' limits
//! demand. The first pieces of all sequences run together, then the second ones, and so on.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::slots::{MAX_STATE_DRAFT, StateSlots};
use crate::Result;
use crate::acl::ops::MAX_RECURRENT_TOKENS;
use crate::error::ensure;
use crate::layers::kernels::BLOCK_SIZE;

/// On the device, two slots come before those that a batch names. This one is all zeros, to start from.
pub(super) const ZERO_SLOT: usize = 0;
/// Padding rows all write this one. A card's cores race for it, but what they leave is finite and only they read it.
const SPARE_SLOT: usize = 1;
pub(super) const RESERVED_SLOTS: usize = 2;
/// Bounds the states that one call of the chunk operator holds beside the cache.
pub(super) const MAX_CHUNKED_SEQUENCES: usize = 32;

const _: () = assert!(MAX_STATE_DRAFT < MAX_RECURRENT_TOKENS);

/// What a batch says of a sequence's state. If it says nothing, the slot has the number of the sequence's first block.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Hold {
    Leased(StateSlots),
    Padding,
}

/// One sequence of a checked batch.
pub(super) struct Row<'a> {
    pub positions: Range<usize>,
    pub blocks: &'a [u32],
    pub hold: Option<&'a Hold>,
}

/// An array among the step's indices.
pub(super) type Array = Range<usize>;

/// Every source is read before any target is written.
#[derive(Clone, Debug)]
pub(super) struct Copies {
    pub from: Array,
    pub to: Array,
}

#[derive(Clone, Debug)]
pub(super) enum Pass {
    Copy(Copies),
    /// `slots` has an entry for each token.
    Recurrent {
        rows: Range<usize>,
        lengths: Array,
        slots: Array,
    },
    /// `slots` has an entry for each sequence.
    Chunked {
        rows: Range<usize>,
        lengths: Array,
        slots: Array,
    },
}

/// How the convolution finds each token's window of inputs, and stores the latest. A slot keeps those in a ring of
/// rows, by position, and beside it has a spare ring, since no two padding tokens may write one row. A padded batch
/// can have more sequences than the cache has slots, so those fill the spare rings row by row.
#[derive(Clone, Debug)]
pub(super) enum Windows {
    /// Every sequence has one token, which is written to its ring before the windows are read from there.
    InPlace { written: Array, windows: Array },
    /// The `earlier` rows are joined with the step's. `windows` and the sources of `stored` count in that.
    Joined { earlier: Array, windows: Array, stored: Copies },
}

/// One step's work on the recurrent states.
#[derive(Clone, Debug)]
pub(super) struct Passes {
    pub windows: Windows,
    /// The passes' rows as those of the step, and the reverse, unless they are the same.
    pub order: Option<[Array; 2]>,
    pub passes: Vec<Pass>,
    /// The last blocks of the snapshots that sequences resume from.
    pub blocks: Option<Copies>,
    /// Each sequence's slot on the device, and the positions that take it to its new state.
    pub sequences: Vec<(usize, Range<usize>)>,
    /// How many slots the device must have.
    pub slots_needed: usize,
    /// Whether its calls depend only on the numbers of sequences and tokens.
    pub is_regular: bool,
}

/// A [`Row`] in the device's slots.
struct Sequence {
    first_row: usize,
    past: usize,
    start_slot: usize,
    slot: usize,
    end: usize,
    snapshots: Vec<(usize, usize)>,
    /// For each token after `end`.
    later_slots: Vec<usize>,
}

impl Sequence {
    fn new(first_row: usize, Row { positions, blocks, hold }: &Row) -> Result<Self> {
        let (past, len) = (positions.start, positions.end);
        let unleased;
        let slots = match hold {
            Some(Hold::Leased(slots)) => slots,
            Some(Hold::Padding) => {
                let (slot, later_slots) = (SPARE_SLOT, vec![SPARE_SLOT; len - past - 1]);
                return Ok(Self {
                    first_row,
                    past,
                    start_slot: slot,
                    slot,
                    end: past + 1,
                    snapshots: vec![],
                    later_slots,
                });
            }
            None => {
                unleased = StateSlots { slot: blocks[0], end: len, ..StateSlots::default() };
                &unleased
            }
        };
        let StateSlots { slot, end, resumes, ref snapshots, ref drafts } = *slots;
        let cuts = || snapshots.iter().map(|&(cut, _)| cut);
        ensure!(
            past < end
                && (end..=end.saturating_add(MAX_STATE_DRAFT)).contains(&len)
                && (past > 0 || resumes.is_none())
                && cuts().all(|cut| (past + 1..=end).contains(&cut))
                && cuts().is_sorted_by(|a, b| a < b),
            "a sequence's state slots do not fit its positions, {positions:?}"
        );
        let on_device = |slot: u32| slot as usize + RESERVED_SLOTS;
        let later_slot = |guess| drafts.get(guess).map_or(SPARE_SLOT, |&slot| on_device(slot));
        Ok(Self {
            first_row,
            past,
            start_slot: if past == 0 { ZERO_SLOT } else { on_device(resumes.map_or(slot, |resumes| resumes.slot)) },
            slot: on_device(slot),
            end,
            snapshots: snapshots.iter().map(|&(cut, slot)| (cut, on_device(slot))).collect(),
            later_slots: (0..len - end).map(later_slot).collect(),
        })
    }

    fn len(&self) -> usize {
        self.end + self.later_slots.len()
    }

    fn is_regular(&self) -> bool {
        let is_one_piece = self.end == self.past + 1 && self.later_slots.len() < MAX_RECURRENT_TOKENS;
        is_one_piece && self.start_slot == self.slot && self.snapshots.is_empty()
    }

    /// Every state that it leaves, as a length and a slot.
    fn stores(&self) -> impl Iterator<Item = (usize, usize)> {
        let later = (self.end + 1..).zip(self.later_slots.iter().copied());
        self.snapshots.iter().copied().chain([(self.end, self.slot)]).chain(later)
    }

    /// Where the piece that starts at `start` ends.
    fn piece_end(&self, start: usize, can_chunk: bool) -> usize {
        // The last token goes with the draft, since a call starts from the slot that its first token writes.
        let last = if self.later_slots.is_empty() { self.end } else { self.end - 1 };
        if start >= last {
            return self.len().min(start + MAX_RECURRENT_TOKENS);
        }
        let cut = self.snapshots.iter().map(|&(cut, _)| cut).find(|&cut| cut > start).map_or(last, |cut| cut.min(last));
        if can_chunk { cut } else { cut.min(start + MAX_RECURRENT_TOKENS) }
    }

    /// The slot that receives the state after the token at `position`.
    fn slot_at(&self, position: usize) -> usize {
        position.checked_sub(self.end).map_or(self.slot, |guess| self.later_slots[guess])
    }
}

/// Appends arrays to a step's indices, each on 64 bytes.
struct Arrays<'a>(&'a mut Vec<i32>);

impl Arrays<'_> {
    fn add(&mut self, values: impl IntoIterator<Item = usize>) -> Array {
        let start = self.0.len().next_multiple_of(16);
        self.0.resize(start, 0);
        self.0.extend(values.into_iter().map(|value| value as i32));
        start..self.0.len()
    }

    fn copies(&mut self, pairs: &[(usize, usize)]) -> Copies {
        Copies { from: self.add(pairs.iter().map(|pair| pair.0)), to: self.add(pairs.iter().map(|pair| pair.1)) }
    }

    fn copies_if_any(&mut self, pairs: impl Iterator<Item = (usize, usize)>) -> Option<Copies> {
        Some(Vec::from_iter(pairs)).filter(|pairs| !pairs.is_empty()).map(|pairs| self.copies(&pairs))
    }
}

impl Passes {
    /// For a convolution `width` tokens wide. Its arrays are appended to `indices`.
    pub fn new(rows: &[Row], width: usize, can_chunk: bool, indices: &mut Vec<i32>) -> Result<Self> {
        let (mut arrays, mut sequences, mut tokens) = (Arrays(indices), Vec::with_capacity(rows.len()), 0);
        for row in rows {
            sequences.push(Sequence::new(tokens, row)?);
            tokens += row.positions.len();
        }
        let mut written = Vec::from_iter(sequences.iter().flat_map(Sequence::stores).map(|(_, slot)| slot));
        written.sort_unstable();
        let padding = written.partition_point(|&slot| slot == SPARE_SLOT);
        for pair in written[padding..].windows(2) {
            ensure!(
                pair[0] != pair[1],
                "the batch has two sequences that start with block {}, but a sequence's recurrent state is kept under \
                 the number of its first block; give each a first block of its own, and push it once",
                pair[0] - RESERVED_SLOTS
            );
        }
        let highest = sequences.iter().map(|sequence| sequence.start_slot).chain(written.last().copied()).max();

        let is_regular = sequences.iter().all(Sequence::is_regular);
        let is_in_place = is_regular && tokens == sequences.len();
        let windows = windows(&sequences, width, is_in_place, &mut arrays);
        let spare_rings = (padding * if is_in_place { 1 } else { width - 1 }).div_ceil(width);
        let (passes, order) = passes(&sequences, can_chunk, &mut arrays);
        let order = (!order.is_sorted()).then(|| {
            let mut reverse = vec![0; tokens];
            order.iter().enumerate().for_each(|(place, &row)| reverse[row] = place);
            [arrays.add(order), arrays.add(reverse)]
        });
        let last_blocks = rows.iter().filter_map(|row| match row.hold? {
            Hold::Leased(StateSlots { resumes: Some(resumes), .. }) => {
                Some((resumes.block as usize, row.blocks[(row.positions.start - 1) / BLOCK_SIZE] as usize))
            }
            _ => None,
        });
        let blocks = arrays.copies_if_any(last_blocks);
        Ok(Self {
            windows,
            order,
            passes,
            is_regular: is_regular && blocks.is_none(),
            blocks,
            sequences: sequences.iter().map(|sequence| (sequence.slot, sequence.past..sequence.end)).collect(),
            slots_needed: highest.map_or(0, |slot| slot + 1).max(spare_rings),
        })
    }
}

fn windows(sequences: &[Sequence], width: usize, is_in_place: bool, arrays: &mut Arrays) -> Windows {
    // The row of the input that is `back` tokens before the last of `len`. Before a sequence's start, it holds zeros.
    let row = |ring: usize, len: usize, back: usize| ring * width + (len + width - 1 - back) % width;
    let mut spare_rows = (0..).map(|index: usize| (2 * (index / width) + 1) * width + index % width);
    let mut row_to_write = |slot: usize, len: usize, back: usize| match slot {
        SPARE_SLOT => spare_rows.next().unwrap_or(0),
        _ => row(2 * slot, len, back),
    };
    if is_in_place {
        let written = arrays.add(sequences.iter().map(|it| row_to_write(it.slot, it.end, 0)));
        let windows = (0..width).rev().flat_map(|back| sequences.iter().map(move |it| row(2 * it.slot, it.end, back)));
        return Windows::InPlace { written, windows: arrays.add(windows) };
    }

    let kept = width - 1;
    let earlier =
        sequences.iter().flat_map(|it| (0..kept).rev().map(move |back| row(2 * it.start_slot, it.past, back)));
    let joined = |index: usize, len: usize, back: usize| {
        let Sequence { first_row, past, .. } = sequences[index];
        match (len - past).checked_sub(back + 1) {
            Some(offset) => sequences.len() * kept + first_row + offset,
            None => (index + 1) * kept + len - past - back - 1,
        }
    };
    let tokens = || sequences.iter().enumerate().flat_map(|(index, it)| (it.past..it.len()).map(move |at| (index, at)));
    let windows = (0..width).rev().flat_map(|back| tokens().map(move |(index, at)| joined(index, at + 1, back)));
    let mut stored = Vec::new();
    for (index, sequence) in sequences.iter().enumerate() {
        for (len, slot) in sequence.stores() {
            stored.extend((0..kept).map(|back| (joined(index, len, back), row_to_write(slot, len, back))));
        }
    }
    Windows::Joined { earlier: arrays.add(earlier), windows: arrays.add(windows), stored: arrays.copies(&stored) }
}

/// Also returns the step's rows in the order in which the passes take them.
fn passes(sequences: &[Sequence], can_chunk: bool, arrays: &mut Arrays) -> (Vec<Pass>, Vec<usize>) {
    let starts = sequences.iter().map(|it| (it.start_slot, it.slot)).filter(|(from, to)| from != to);
    let (mut passes, mut order) = (Vec::from_iter(arrays.copies_if_any(starts).map(Pass::Copy)), Vec::new());
    let mut pieces = Vec::from_iter(sequences.iter().map(|it| (it, it.past..it.past)));
    loop {
        pieces.retain(|(it, piece)| piece.end < it.len());
        if pieces.is_empty() {
            return (passes, order);
        }
        pieces.iter_mut().for_each(|(it, piece)| *piece = piece.end..it.piece_end(piece.end, can_chunk));
        let (short, long): (Vec<_>, Vec<_>) = pieces.iter().partition(|(_, piece)| piece.len() <= MAX_RECURRENT_TOKENS);
        let groups = long.chunks(MAX_CHUNKED_SEQUENCES).map(|group| (group, true));
        for (group, is_long) in [(&short[..], false)].into_iter().chain(groups).filter(|(group, _)| !group.is_empty()) {
            let tokens = || group.iter().flat_map(|(it, piece)| piece.clone().map(move |position| (*it, position)));
            let first = order.len();
            order.extend(tokens().map(|(it, position)| it.first_row + position - it.past));
            let (rows, lengths) = (first..order.len(), arrays.add(group.iter().map(|(_, piece)| piece.len())));
            passes.push(match is_long {
                true => Pass::Chunked { rows, lengths, slots: arrays.add(group.iter().map(|(it, _)| it.slot)) },
                false => Pass::Recurrent { rows, lengths, slots: arrays.add(tokens().map(|(it, at)| it.slot_at(at))) },
            });
        }
        let snapshots = pieces.iter().filter_map(|(it, piece)| {
            it.snapshots.iter().find(|&&(cut, _)| cut == piece.end.min(it.end)).map(|&(_, to)| (it.slot, to))
        });
        passes.extend(arrays.copies_if_any(snapshots).map(Pass::Copy));
    }
}
