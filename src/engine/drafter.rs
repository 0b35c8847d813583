//! Prompt lookup: guesses that a sequence goes on as it did the last time its latest tokens appeared.

use std::collections::HashMap;

/// A match is of this many tokens at least and at most. The longest wins.
const SHORTEST_MATCH: usize = 2;
const LONGEST_MATCH: usize = 4;

/// The most steps without a draft after one that was wrong from its first token.
const LONGEST_PAUSE: usize = 32;

/// Fills the front of a shorter n-gram. No vocabulary has this id.
const NO_TOKEN: u32 = u32::MAX;

/// One sequence's guesses.
#[derive(Debug)]
pub(super) struct Drafter {
    /// For each n-gram, the position after its latest occurrence.
    ends: HashMap<[u32; LONGEST_MATCH], u32>,
    /// How many tokens `ends` covers.
    indexed: usize,
    max_draft: usize,
    /// The length at which the sequence ends.
    max_length: usize,
    next_draft: usize,
    /// Steps left without a draft, and how many the next miss costs.
    pause: usize,
    next_pause: usize,
}

impl Drafter {
    pub fn new(max_draft: usize, max_length: usize) -> Self {
        Self { ends: HashMap::new(), indexed: 0, max_draft, max_length, next_draft: max_draft, pause: 0, next_pause: 1 }
    }

    /// At most `limit` tokens that may follow `tokens`, which must extend those of the last call.
    pub fn propose(&mut self, tokens: &[u32], limit: usize) -> Vec<u32> {
        if self.pause > 0 {
            self.pause -= 1;
            return Vec::new();
        }
        let Some(start) = self.index(tokens) else { return Vec::new() };
        // The step yields one token beyond the draft.
        let length = self.next_draft.min(limit).min(self.max_length.saturating_sub(tokens.len() + 1));
        // A match near the end means a loop, which is guessed to go on.
        tokens[start..].iter().copied().cycle().take(length).collect()
    }

    /// Drafts grow while they are right and shrink when they are not. Misses in a row pause them for ever longer.
    pub fn record(&mut self, proposed: usize, accepted: usize) {
        self.next_draft = if accepted == proposed { 2 * self.next_draft } else { accepted + 1 }.min(self.max_draft);
        if accepted == 0 {
            self.pause = self.next_pause;
            self.next_pause = (2 * self.next_pause).min(LONGEST_PAUSE);
        } else {
            self.next_pause = 1;
        }
    }

    /// Indexes the new tokens, and returns the position after the best earlier match of the last ones.
    fn index(&mut self, tokens: &[u32]) -> Option<usize> {
        let mut best = None;
        for end in self.indexed + 1..=tokens.len() {
            best = None;
            for length in SHORTEST_MATCH..=LONGEST_MATCH.min(end) {
                let mut key = [NO_TOKEN; LONGEST_MATCH];
                key[LONGEST_MATCH - length..].copy_from_slice(&tokens[end - length..end]);
                best = self.ends.insert(key, end as u32).or(best);
            }
        }
        self.indexed = tokens.len();
        best.map(|end| end as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let propose = |tokens: &[u32]| Drafter::new(2, 100).propose(tokens, 9);
        assert_eq!(propose(&[1, 2, 3, 4, 5, 2, 3, 6, 7, 1, 2, 3]), [4, 5]);
        assert_eq!(propose(&[1, 2, 3, 4, 5, 2, 3, 6, 7, 8, 2, 3]), [6, 7]);
        assert_eq!(propose(&[1, 2, 3, 4, 2]), [0; 0]);
    }

    #[test]
    fn a_loop_is_continued_within_every_limit() {
        let tokens = [1, 2, 1, 2];
        assert_eq!(Drafter::new(5, 100).propose(&tokens, 9), [1, 2, 1, 2, 1]);
        assert_eq!(Drafter::new(5, 100).propose(&tokens, 3), [1, 2, 1]);
        assert_eq!(Drafter::new(5, 7).propose(&tokens, 9), [1, 2]);
    }

    #[test]
    fn misses_back_off_and_hits_recover() {
        let (mut drafter, mut tokens) = (Drafter::new(4, 100), vec![7; 3]);
        let mut step = |is_right: bool| {
            tokens.push(7);
            let length = drafter.propose(&tokens, 9).len();
            if length > 0 {
                drafter.record(length, if is_right { length } else { 0 });
            }
            length
        };
        assert_eq!([false; 10].map(&mut step), [4, 0, 1, 0, 0, 1, 0, 0, 0, 0]);
        assert_eq!([true; 4].map(&mut step), [1, 2, 4, 4]);
    }
}
