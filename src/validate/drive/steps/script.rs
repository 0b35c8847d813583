//! The steps that the executor is put through.
//!
//! Every sequence here is the start of the validated one, with each token repeated some number of times. A softmax does
//! not change when all its keys are repeated equally often. So the last copy of a token attends just as the token
//! itself did, and a short prompt gives known results for sequences that cross a block or differ from their neighbours.
//!
//! Linear attention comes out the same if the other copies leave its state alone, so they are given no strength and no
//! decay. Its convolution is known only where a sequence has no copies.

use std::ops::Range;

use crate::executor::{Read, StepPlan};
use crate::layers::{BLOCK_SIZE, Resume, StateSlots};
use crate::validate::tap::Condition;

/// The cache blocks that the script uses.
pub(super) const BLOCKS: usize = 14;
/// A long sequence is one block many times over, which repeats all its keys equally often.
const LONG_BLOCKS: &[u32] = &[13; 10];
pub(super) const LONG: usize = LONG_BLOCKS.len() * BLOCK_SIZE;
/// One to capture a graph, and two to replay it.
const DECODE_STEPS: usize = 3;

#[derive(Clone, Copy)]
struct Sequence {
    copies: usize,
    len: usize,
    /// After this many positions its tokens start again.
    period: usize,
    blocks: &'static [u32],
}

impl Sequence {
    fn at(self, positions: Range<usize>) -> Piece {
        Piece { sequence: self, positions }
    }

    /// The positions from `start` on that are not left for decoding.
    fn prefill(self, start: usize) -> Piece {
        self.at(start..self.len - DECODE_STEPS)
    }

    fn decode(self, step: usize) -> Piece {
        let position = self.len - DECODE_STEPS + step;
        self.at(position..position + 1)
    }
}

/// One sequence's share of a step.
struct Piece {
    sequence: Sequence,
    positions: Range<usize>,
}

/// One row of a step.
#[derive(Clone, Copy)]
pub(super) struct Row {
    /// The token of the validated sequence that it is a copy of.
    pub(super) token: usize,
    is_last_copy: bool,
    keeps_position: bool,
    is_padding: bool,
}

impl Row {
    pub(super) const PADDING: Self = Self { token: 0, is_last_copy: false, keeps_position: false, is_padding: true };

    /// Whether `tap` should come out here as it did for the token itself.
    pub(super) fn is_known_at(self, tap: &str) -> bool {
        let needs_position = tap.ends_with("_rope") || tap.ends_with("_conv");
        !self.is_padding
            && (self.is_last_copy || !tap.ends_with(".attention"))
            && (self.keeps_position || !needs_position)
    }

    /// The token by which it moves a recurrent state on, if it does.
    pub(super) fn state_token(self) -> Option<usize> {
        self.is_last_copy.then_some(self.token)
    }
}

pub(super) struct Scripted {
    /// `None` for a step that only fills the cache.
    pub(super) condition: Option<Condition>,
    pieces: Vec<Piece>,
}

impl Scripted {
    pub(super) fn rows(&self) -> Vec<Row> {
        self.pieces.iter().flat_map(|piece| piece.positions.clone().map(|position| piece.row(position))).collect()
    }

    /// Those that get logits.
    pub(super) fn wanted_rows(&self) -> Vec<Row> {
        let wanted = |piece: &Piece| match self.condition {
            None => 0..0,
            Some(Condition::SpeculativeReplay) => piece.positions.clone(),
            Some(_) => piece.positions.end - 1..piece.positions.end,
        };
        self.pieces.iter().flat_map(|piece| wanted(piece).map(|position| piece.row(position))).collect()
    }

    /// The tokens that its plan takes from the device. They are there in the opposite order to its rows.
    pub(super) fn carried_tokens(&self, token_ids: &[u32]) -> Option<Vec<i32>> {
        let tokens = || self.rows().iter().rev().map(|row| token_ids[row.token] as i32).collect();
        (self.condition == Some(Condition::RunAhead)).then(tokens)
    }

    pub(super) fn plan(&self, token_ids: &[u32]) -> StepPlan {
        let mut plan = StepPlan::default();
        plan.is_eager = self.condition.is_none_or(|condition| condition < Condition::Decode);
        for (index, piece) in self.pieces.iter().enumerate() {
            let ids: Vec<_> = piece.positions.clone().map(|position| token_ids[piece.row(position).token]).collect();
            let (tokens, draft) = match self.condition {
                Some(Condition::RunAhead) => (&[0][..], &[][..]),
                Some(Condition::SpeculativeReplay) => ids.split_at(1),
                _ => (&ids[..], &[][..]),
            };
            let read = if self.condition.is_some() { Read::Row } else { Read::Nothing };
            plan.push(tokens, draft, piece.positions.start, piece.sequence.blocks, read);
            // The states after a draft's tokens go where those of sequences that are over were.
            let drafts = Vec::from_iter((index * draft.len()..).take(draft.len()).map(|slot| slot as u32));
            plan.hold(Some(&StateSlots { end: piece.positions.end - draft.len(), drafts, ..piece.state_slots() }));
            if self.condition == Some(Condition::RunAhead) {
                plan.carry((self.pieces.len() - 1 - index) as u32, 0);
            }
        }
        plan
    }
}

impl Piece {
    /// A recurrent state has the number of the sequence's last block. A shared first block has a snapshot under its own.
    fn state_slots(&self) -> StateSlots {
        let (blocks, Range { start, end }) = (self.sequence.blocks, self.positions.clone());
        let shared = (blocks.len() > 1).then_some(blocks[0]);
        StateSlots {
            slot: blocks[blocks.len() - 1],
            end,
            resumes: shared.filter(|_| start == BLOCK_SIZE).map(|block| Resume { slot: block, block }),
            snapshots: Vec::from_iter(shared.filter(|_| end == BLOCK_SIZE).map(|slot| (end, slot))),
            drafts: Vec::new(),
        }
    }

    fn row(&self, position: usize) -> Row {
        let copies = self.sequence.copies;
        Row {
            token: position % self.sequence.period / copies,
            is_last_copy: (position + 1).is_multiple_of(copies),
            keeps_position: copies == 1,
            is_padding: false,
        }
    }
}

/// The steps for a sequence of so many `tokens`, without any sequence that `max_context` has no room for. A
/// [`LONG`] one is decoded only if that `has_own_kernel`.
pub(super) fn script(tokens: usize, max_context: usize, has_own_kernel: bool) -> Vec<Scripted> {
    let sequence = |most_tokens: usize, least_len: usize, blocks| {
        let tokens = tokens.min(most_tokens);
        let copies = least_len.div_ceil(tokens);
        Sequence { copies, len: tokens * copies, period: tokens * copies, blocks }
    };
    let chunked = sequence(tokens, 4, &[3]);
    let [hit, batched_hit] = [&[6, 1], &[6, 4]].map(|blocks| sequence(tokens, BLOCK_SIZE + 1 + DECODE_STEPS, blocks));
    let [long, short] = [sequence(tokens, 4, &[0]), sequence(3, 6, &[5])];
    let [whole, ending, lone] = [sequence(3, 3, &[2]), sequence(2, 4, &[7]), sequence(4, 4, &[8])];
    let [a, b, c, d] = [&[9], &[10], &[11], &[12]].map(|blocks| sequence(tokens.min(32), 32, blocks));

    let mut steps = vec![
        (Some(Condition::Chunks), vec![chunked.at(0..chunked.len / 2)]),
        (Some(Condition::Chunks), vec![chunked.at(chunked.len / 2..chunked.len)]),
        (
            None,
            vec![
                hit.at(0..BLOCK_SIZE),
                ending.at(0..ending.len - 1),
                lone.prefill(0),
                a.at(0..1),
                b.at(0..5),
                c.at(0..7),
                d.at(0..2),
            ],
        ),
        (Some(Condition::PrefixHit), vec![hit.at(BLOCK_SIZE..hit.len)]),
        (
            Some(Condition::Batch),
            vec![
                ending.at(ending.len - 1..ending.len),
                long.prefill(0),
                batched_hit.prefill(BLOCK_SIZE),
                short.prefill(0),
                whole.at(0..whole.len),
            ],
        ),
    ];
    steps.extend((0..DECODE_STEPS).map(|step| (Some(Condition::Decode), vec![lone.decode(step)])));
    steps.extend((0..DECODE_STEPS).map(|step| {
        // The sequences change places, so that a replay which keeps an old length or table is wrong.
        let mut sequences = [long, batched_hit, short];
        sequences.rotate_left(step);
        (Some(Condition::Decode), sequences.map(|sequence| sequence.decode(step)).into())
    }));
    // The first replays the last of those graphs. Of each pair, one step captures a graph and the other replays it.
    steps.extend([
        (Some(Condition::RunAhead), vec![a.at(1..2), b.at(5..6), c.at(7..8)]),
        (Some(Condition::MixedReplay), vec![b.at(6..7), a.at(2..11)]),
        (Some(Condition::MixedReplay), vec![a.at(11..12), c.at(8..12), b.at(7..13)]),
        (Some(Condition::SpeculativeReplay), vec![a.at(12..15), b.at(13..16)]),
        (Some(Condition::SpeculativeReplay), vec![c.at(12..15), d.at(2..5)]),
    ]);
    if has_own_kernel {
        let repeated = Sequence { len: LONG, ..sequence(1 << tokens.min(8).ilog2(), BLOCK_SIZE, LONG_BLOCKS) };
        // The capture is a block shorter than the replay, and leaves the block's last place to it.
        let [captured, replayed] =
            [LONG - BLOCK_SIZE - 2, LONG - 1].map(|position| repeated.at(position..position + 1));
        steps.extend([
            (None, vec![repeated.at(0..BLOCK_SIZE - 1)]),
            (Some(Condition::LongDecode), vec![captured]),
            (Some(Condition::LongDecode), vec![replayed]),
        ]);
    }
    let steps = steps.into_iter().map(|(condition, mut pieces)| {
        pieces.retain(|piece| piece.sequence.len <= max_context);
        Scripted { condition, pieces }
    });
    steps.filter(|step| !step.pieces.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_condition_has_known_attention_however_short_the_prompt() {
        for tokens in 1..=16 {
            let steps = script(tokens, 4096, true);
            let is_known = |step: &&Scripted| step.rows().iter().any(|row| row.is_known_at("self_attn.attention"));
            // The second chunk, the prefix hit, the batch, and the last replay of each graph.
            assert!([1, 3, 4, 7, 10, steps.len() - 1].map(|index| &steps[index]).iter().all(is_known), "{tokens}");
            assert!(steps.iter().flat_map(Scripted::rows).all(|row| row.token < tokens));
        }
        assert!(script(16, BLOCK_SIZE, true).iter().all(|step| step.condition != Some(Condition::PrefixHit)));
    }
}
