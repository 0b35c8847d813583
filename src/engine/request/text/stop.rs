//! Finding stop strings in text that arrives in pieces.

use crate::{Error, Result};

// Each output byte is tried against each string on the engine's thread, which all requests share.
const MAX_STRINGS: usize = 256;
const MAX_BYTES: usize = 4096;

/// Passes text on as soon as it cannot be the start of a stop string.
///
/// The text ends before the stop string that is complete first, and before the longest of several that are complete
/// at once. So the result does not depend on where tokens begin and end.
#[derive(Debug, Clone)]
pub(in crate::engine) struct StopStrings {
    matchers: Vec<Matcher>,
    held: String,
}

impl StopStrings {
    pub fn new(strings: &[String]) -> Result<Self> {
        let refuse = |value, expected| Err(Error::BadSetting { name: "stop", value, expected });
        if strings.len() > MAX_STRINGS {
            return refuse(format!("a list of {} strings", strings.len()), "one of at most 256");
        }
        if let Some(string) = strings.iter().find(|string| !(1..=MAX_BYTES).contains(&string.len())) {
            return refuse(format!("given a string of {} bytes", string.len()), "given strings of 1 to 4096 bytes");
        }
        Ok(Self { matchers: strings.iter().map(|string| Matcher::new(string)).collect(), held: String::new() })
    }

    pub fn is_empty(&self) -> bool {
        self.matchers.is_empty()
    }

    /// Returns the text that is now safe to show, and whether a stop string follows it, which ends the search.
    pub fn push(&mut self, piece: String) -> (String, bool) {
        if self.is_empty() {
            return (piece, false);
        }
        let start = self.held.len();
        self.held += &piece;
        for (end, byte) in (start + 1..).zip(piece.bytes()) {
            if let Some(length) = self.matchers.iter_mut().filter_map(|matcher| matcher.push(byte)).max() {
                self.held.truncate(end - length);
                return (self.finish(), true);
            }
        }
        // A match starts with a character's first byte, so this splits none.
        let undecided = self.matchers.iter().map(|matcher| matcher.matched).max().unwrap_or(0);
        (self.held.drain(..self.held.len() - undecided).collect(), false)
    }

    /// What was held back for a stop string that never came.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// Knuth-Morris-Pratt for one string.
#[derive(Debug, Clone)]
struct Matcher {
    bytes: Box<[u8]>,
    /// How much is still matched when a match of `index + 1` bytes cannot go on.
    fallback: Vec<usize>,
    /// The longest start of the string that the text ends with.
    matched: usize,
}

impl Matcher {
    fn new(string: &str) -> Self {
        let mut matcher = Self { bytes: string.as_bytes().into(), fallback: vec![0], matched: 0 };
        for byte in string.bytes().skip(1) {
            matcher.push(byte);
            matcher.fallback.push(matcher.matched);
        }
        Self { matched: 0, ..matcher }
    }

    /// The string's length, if this byte completes it.
    fn push(&mut self, byte: u8) -> Option<usize> {
        while self.matched > 0 && self.bytes.get(self.matched) != Some(&byte) {
            self.matched = self.fallback[self.matched - 1];
        }
        self.matched += usize::from(self.bytes[self.matched] == byte);
        (self.matched == self.bytes.len()).then_some(self.matched)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// By brute force: what may be shown of `text`, and whether it has stopped.
    fn expected<'a>(text: &'a str, stops: &[String]) -> (&'a str, bool) {
        let found = stops.iter().filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start))).min();
        if let Some((_, start)) = found {
            return (&text[..start], true);
        }
        let mut starts = text.char_indices().map(|(start, _)| start);
        let undecided = starts.find(|&start| stops.iter().any(|stop| stop.starts_with(&text[start..])));
        (&text[..undecided.unwrap_or(text.len())], false)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 3000, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default()
        })]

        /// 北 and 匠 share their first two bytes.
        #[test]
        fn any_split_shows_all_that_is_safe_and_nothing_else(
            pieces in vec("(a|a|a|b|北|匠){0,4}", 0..16),
            stops in vec("(a|a|a|b|北|匠){1,6}", 0..4),
        ) {
            let mut search = StopStrings::new(&stops).unwrap();
            let (mut text, mut shown) = (String::new(), String::new());
            for piece in pieces {
                text += &piece;
                let (safe, has_stopped) = search.push(piece);
                shown += &safe;
                prop_assert_eq!((shown.as_str(), has_stopped), expected(&text, &stops));
                if has_stopped {
                    prop_assert_eq!(search.finish(), "");
                    return Ok(());
                }
            }
            prop_assert_eq!(shown + &search.finish(), text);
        }
    }
}
