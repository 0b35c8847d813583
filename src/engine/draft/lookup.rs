//! Prompt lookup: guesses that a sequence goes on as it did the last time its latest tokens appeared.

/// A match is of this many tokens at least and at most. The longest wins.
const SHORTEST_MATCH: usize = 2;
const LONGEST_MATCH: usize = 4;

/// The most steps without a draft after one that was wrong from its first token.
const LONGEST_PAUSE: usize = 32;

/// After so many steps in a row without a match, steps no longer wait for a token in case it makes one.
const PATIENCE: usize = 32;

/// How far back along a chain a match is sought. It bounds what a very common pair of tokens costs.
const MOST_CANDIDATES: usize = 128;

/// One sequence's guesses.
#[derive(Debug)]
pub(super) struct Lookup {
    pairs: Pairs,
    max_draft: usize,
    next_draft: usize,
    /// Steps left without a draft, and how many the next miss costs.
    pause: usize,
    next_pause: usize,
    steps_without_match: usize,
}

impl Lookup {
    pub fn new(max_draft: usize) -> Self {
        Self {
            pairs: Pairs::default(),
            max_draft,
            next_draft: max_draft,
            pause: 0,
            next_pause: 1,
            steps_without_match: 0,
        }
    }

    /// Whether the token that follows `tokens` is likely enough to make a match.
    pub fn expects_match(&mut self, tokens: &[u32]) -> bool {
        self.pause == 0 && (self.steps_without_match < PATIENCE || self.find(tokens).is_some())
    }

    /// Where `tokens` went on when they last ended as they do now. They must extend those of the last call.
    fn find(&mut self, tokens: &[u32]) -> Option<usize> {
        if self.pause > 0 {
            return None;
        }
        self.pairs.extend(tokens);
        self.pairs.best_match(tokens)
    }

    /// At most `limit` tokens that may follow `tokens`. It is called once a step.
    pub fn propose(&mut self, tokens: &[u32], limit: usize) -> Vec<u32> {
        let start = self.find(tokens);
        self.steps_without_match = if start.is_some() { 0 } else { self.steps_without_match + 1 };
        self.pause = self.pause.saturating_sub(1);
        // A match near the end means a loop, which is guessed to go on.
        tokens[start.unwrap_or(tokens.len())..].iter().copied().cycle().take(self.next_draft.min(limit)).collect()
    }

    /// Drafts grow while they are right and shrink when they are not. If it `may_pause`, misses in a row pause them for
    /// ever longer.
    pub fn record(&mut self, proposed: usize, accepted: usize, may_pause: bool) {
        self.next_draft = if accepted == proposed { 2 * self.next_draft } else { accepted + 1 }.min(self.max_draft);
        if accepted == 0 && may_pause {
            self.pause = self.next_pause;
            self.next_pause = (2 * self.next_pause).min(LONGEST_PAUSE);
        } else {
            self.next_pause = 1;
        }
    }
}

/// Where each pair of tokens has occurred, as hash chains like LZ77's. A place is the position after its pair, so 0 is
/// free to mean none.
///
/// Hundreds of these are visited in every step, so cache misses are the cost: a new token touches one slot of a table.
#[derive(Debug, Default)]
struct Pairs {
    /// By hash, the latest place. Its length is a power of two.
    latest: Vec<u32>,
    /// By place, the one before it with the same hash.
    earlier: Vec<u32>,
}

impl Pairs {
    fn extend(&mut self, tokens: &[u32]) {
        if self.latest.len() < 2 * tokens.len() {
            self.latest = vec![0; (2 * tokens.len()).next_power_of_two()];
            self.earlier = vec![0; SHORTEST_MATCH];
        }
        for place in self.earlier.len()..=tokens.len() {
            let pair = u64::from(tokens[place - 2]) << 32 | u64::from(tokens[place - 1]);
            let hash = pair.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - self.latest.len().ilog2());
            self.earlier.push(std::mem::replace(&mut self.latest[hash as usize], place as u32));
        }
    }

    /// The position after the longest earlier match of the last tokens, and the latest of those.
    fn best_match(&self, tokens: &[u32]) -> Option<usize> {
        let before = |&place: &usize| Some(self.earlier[place] as usize).filter(|&place| place > 0);
        let (mut best, mut best_length) = (None, SHORTEST_MATCH - 1);
        for place in std::iter::successors(before(&tokens.len()), before).take(MOST_CANDIDATES) {
            let backwards = tokens[..place].iter().rev().zip(tokens.iter().rev());
            let length = backwards.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count();
            if length == LONGEST_MATCH {
                return Some(place);
            }
            if length > best_length {
                (best, best_length) = (Some(place), length);
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let propose = |tokens: &[u32]| Lookup::new(2).propose(tokens, 9);
        assert_eq!(propose(&[1, 2, 3, 4, 5, 2, 3, 6, 7, 1, 2, 3]), [4, 5]);
        assert_eq!(propose(&[1, 2, 3, 4, 5, 2, 3, 6, 7, 8, 2, 3]), [6, 7]);
        assert_eq!(propose(&[1, 2, 3, 4, 2]), [0; 0]);
    }

    #[test]
    fn the_chains_find_what_a_full_search_does_as_the_table_grows() {
        use rand::{RngExt, SeedableRng};

        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for vocabulary in [4, 12, 60] {
            let (mut pairs, mut tokens) = (Pairs::default(), Vec::new());
            while tokens.len() < 600 {
                (0..random.random_range(1..4)).for_each(|_| tokens.push(random.random_range(0..vocabulary)));
                let end = tokens.len();
                let latest =
                    |length| (length..end).rfind(|&place| tokens[place - length..place] == tokens[end - length..]);
                pairs.extend(&tokens);
                assert_eq!(pairs.best_match(&tokens), (SHORTEST_MATCH..=LONGEST_MATCH).rev().find_map(latest));
            }
        }
    }

    #[test]
    fn a_loop_is_continued_within_every_limit() {
        let tokens = [1, 2, 1, 2];
        assert_eq!(Lookup::new(5).propose(&tokens, 9), [1, 2, 1, 2, 1]);
        assert_eq!(Lookup::new(5).propose(&tokens, 3), [1, 2, 1]);
    }

    #[test]
    fn steps_stop_waiting_for_a_lookup_that_finds_nothing_until_it_does() {
        let (mut lookup, mut tokens) = (Lookup::new(2), Vec::new());
        let mut step = |token| {
            tokens.push(token);
            lookup.propose(&tokens, 9);
            lookup.expects_match(&tokens)
        };
        assert_eq!((0..100).filter(|&token| step(token)).count(), PATIENCE - 1);
        assert_eq!([5, 6, 200].map(step), [false, true, true]);
    }

    #[test]
    fn misses_back_off_and_hits_recover() {
        let (mut drafter, mut tokens) = (Lookup::new(4), vec![7; 3]);
        let mut step = |is_right: bool| {
            tokens.push(7);
            let length = drafter.propose(&tokens, 9).len();
            if length > 0 {
                drafter.record(length, if is_right { length } else { 0 }, true);
            }
            length
        };
        assert_eq!([false; 10].map(&mut step), [4, 0, 1, 0, 0, 1, 0, 0, 0, 0]);
        assert_eq!([true; 4].map(&mut step), [1, 2, 4, 4]);
    }
}
