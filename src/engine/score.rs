//! The log-probabilities of a prompt, gathered from its chunks.

use super::output::TokenLogprobs;
use super::schedule::Chunk;
use crate::executor::{Read, Scored};
use crate::{Error, Result};

/// Scores a prompt while all but its last token run as a sequence.
pub(super) struct Scorer {
    /// The token that follows each of the sequence's.
    targets: Vec<u32>,
    alternatives: usize,
    logprobs: Vec<TokenLogprobs>,
}

impl Scorer {
    /// `None` for a prompt of one token, which has nothing to score.
    pub fn new(prompt: &[u32], alternatives: usize) -> Option<Self> {
        (prompt.len() > 1).then(|| Self { targets: prompt[1..].into(), alternatives, logprobs: Vec::new() })
    }

    /// The prompt's last token, which the sequence lacks.
    pub fn last_token(&self) -> u32 {
        self.targets[self.targets.len() - 1]
    }

    pub fn read(&self, chunk: &Chunk) -> Read {
        Read::Score { targets: self.targets[chunk.positions.clone()].into(), k: self.alternatives }
    }

    /// Takes a chunk's answer, and gives all the values after the last.
    pub fn record(&mut self, chunk: &Chunk, rows: &[Scored]) -> Result<Option<Vec<TokenLogprobs>>> {
        if let Some(row) = rows.iter().position(|row| !row.logprob.is_finite()) {
            return Err(Error::NonFiniteLogits { position: chunk.positions.start + row });
        }
        // After a preemption the chunks start over.
        self.logprobs.truncate(chunk.positions.start);
        let own = |row: &Scored| TokenLogprobs { logprob: row.logprob, top: row.top[..self.alternatives].into() };
        self.logprobs.extend(rows.iter().map(own));
        Ok(chunk.is_last.then(|| std::mem::take(&mut self.logprobs)))
    }
}
