//! What the walk leaves for the executor's steps to be compared with.

use std::collections::HashMap;
use std::ops::Range;

/// The most tokens that are kept. Longer sequences are made by repeating them.
const MAX_TOKENS: usize = 16;

/// One rank's taps of the first tokens in the accumulated run, where the sequence is alone and every step is eager.
pub(crate) struct PlainRun {
    tokens: usize,
    /// What was computed, and what the run carried on with.
    taps: HashMap<String, [Vec<f32>; 2]>,
}

impl PlainRun {
    /// For a sequence of so many `tokens`.
    pub(super) fn new(tokens: usize) -> Self {
        Self { tokens: tokens.min(MAX_TOKENS), taps: HashMap::new() }
    }

    pub(super) fn tokens(&self) -> usize {
        self.tokens
    }

    /// Those of a step's rows of `values` that are kept.
    pub(super) fn kept<'v>(&self, tokens: &Range<usize>, values: &'v [f32]) -> &'v [f32] {
        &values[..values.len() / tokens.len() * self.tokens.saturating_sub(tokens.start).min(tokens.len())]
    }

    /// Adds the next [`kept`](Self::kept) rows of `name`.
    pub(super) fn push(&mut self, name: &str, computed: &[f32], carried: &[f32]) {
        let rows = self.taps.entry(name.into()).or_default();
        rows[0].extend_from_slice(computed);
        rows[1].extend_from_slice(carried);
    }

    pub(crate) fn computed(&self, name: &str, token: usize) -> Option<&[f32]> {
        let [rows, _] = self.taps.get(name)?;
        rows.chunks(rows.len() / self.tokens).nth(token)
    }

    pub(super) fn carried(&self, name: &str) -> Option<&[f32]> {
        Some(&self.taps.get(name)?[1])
    }
}
