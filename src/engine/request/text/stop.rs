//! Finding stop strings in text that arrives in pieces.

use std::sync::Arc;

use crate::{Error, Result};

// Each output byte is tried against each string on the engine's thread, which all requests share.
const MAX_STRINGS: usize = 256;
const MAX_BYTES: usize = 4096;

/// Passes text on as soon as it cannot be the start of a stop string.
///
/// The text ends before the stop string that is complete first, and before the longest of several that are complete
/// at once. So the result does not depend on where tokens begin and end. Clones share the strings.
#[derive(Debug, Clone)]
pub(in crate::engine) struct StopStrings {
    patterns: Arc<[Pattern]>,
    /// For each, the longest start of it that the text ends with.
    matched: Vec<u16>,
    held: String,
}

impl StopStrings {
    /// A request's `strings`, which have limits, and the model's.
    pub fn new(strings: &[String], models: &[String]) -> Result<Self> {
        let refuse = |value, expected| Err(Error::BadSetting { name: "stop", value, expected });
        if strings.len() > MAX_STRINGS {
            return refuse(format!("a list of {} strings", strings.len()), "one of at most 256");
        }
        if let Some(string) = strings.iter().find(|string| !(1..=MAX_BYTES).contains(&string.len())) {
            return refuse(format!("given a string of {} bytes", string.len()), "given strings of 1 to 4096 bytes");
        }
        let patterns = strings.iter().chain(models).map(|string| Pattern::new(string)).collect();
        Ok(Self { patterns, matched: vec![0; strings.len() + models.len()], held: String::new() })
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Returns the text that is now safe to show, and whether a stop string follows it, which ends the search.
    pub fn push(&mut self, piece: String) -> (String, bool) {
        if self.is_empty() {
            return (piece, false);
        }
        let start = self.held.len();
        self.held += &piece;
        for (end, byte) in (start + 1..).zip(piece.bytes()) {
            let searches = self.patterns.iter().zip(&mut self.matched);
            if let Some(length) = searches.filter_map(|(pattern, matched)| pattern.push(matched, byte)).max() {
                self.held.truncate(end - length);
                return (self.finish(), true);
            }
        }
        // A match starts with a character's first byte, so this splits none.
        let undecided = self.matched.iter().copied().max().map_or(0, usize::from);
        (self.held.drain(..self.held.len() - undecided).collect(), false)
    }

    /// The stop string that has ended the search.
    pub fn met(&self) -> Option<&str> {
        let searches = self.patterns.iter().zip(&self.matched);
        let complete = searches.filter(|&(pattern, &matched)| pattern.string.len() == usize::from(matched));
        complete.map(|(pattern, _)| &*pattern.string).max_by_key(|string| string.len())
    }

    /// What was held back for a stop string that never came.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// Knuth-Morris-Pratt for one string.
#[derive(Debug)]
struct Pattern {
    string: Box<str>,
    /// How much is still matched when a match of `index + 1` bytes cannot go on.
    fallback: Vec<u16>,
}

impl Pattern {
    fn new(string: &str) -> Self {
        let (mut pattern, mut matched) = (Self { string: string.into(), fallback: vec![0] }, 0);
        for byte in string.bytes().skip(1) {
            pattern.push(&mut matched, byte);
            pattern.fallback.push(matched);
        }
        pattern
    }

    /// Moves `matched` past a byte. Returns the string's length, if that completes it.
    fn push(&self, matched: &mut u16, byte: u8) -> Option<usize> {
        let (bytes, mut length) = (self.string.as_bytes(), usize::from(*matched));
        while length > 0 && bytes.get(length) != Some(&byte) {
            length = self.fallback[length - 1].into();
        }
        length += usize::from(bytes[length] == byte);
        *matched = length as u16;
        (length == bytes.len()).then_some(length)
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
            let mut search = StopStrings::new(&stops, &[]).unwrap();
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
