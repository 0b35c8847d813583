//! The tokens that a check runs on, where a caller gives them.

use crate::checkpoint::{Checkpoint, Config};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(super) enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

impl Prompt {
    pub(super) fn token_ids(&self, checkpoint: &Checkpoint) -> Result<Vec<u32>> {
        match self {
            Self::Ids(ids) => Ok(ids.clone()),
            Self::Text(text) => Ok(checkpoint.tokenizer()?.encode(text)?),
        }
    }
}

/// Returns `tokens` if the model can run them.
pub(super) fn checked(tokens: Vec<u32>, config: &Config) -> Result<Vec<u32>> {
    let Config { vocab_size, max_context, .. } = *config;
    if let Some(position) = tokens.iter().position(|&id| id as usize >= vocab_size) {
        return Err(Error::TokenOutOfRange { id: tokens[position], position, vocab_size });
    }
    match tokens.len() {
        0 => Err(Error::EmptyPrompt),
        len if len > max_context => Err(Error::PromptTooLong { tokens: Some(len), limit: max_context, max_context }),
        _ => Ok(tokens),
    }
}
