//! The parts of an answer's JSON that chats and completions share.

use std::hash::{BuildHasher, RandomState};

use serde::Serialize;

use crate::checkpoint::Tokenizer;

/// What OpenAI reports for a token that cannot occur. JSON has no infinity.
const LEAST_LOGPROB: f32 = -9999.0;

/// A whole answer, or one chunk of a stream.
#[derive(Serialize)]
pub(super) struct Envelope<'a, C> {
    pub id: &'a str,
    pub object: &'static str,
    pub created: u64,
    pub model: &'a str,
    pub choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<Vec<u32>>,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub(super) struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

impl Usage {
    pub fn of_prompt(tokens: usize) -> Self {
        Self { prompt_tokens: tokens, total_tokens: tokens, ..Self::default() }
    }

    pub fn add(&mut self, generated: usize, cached: usize) {
        self.completion_tokens += generated;
        self.total_tokens += generated;
        self.prompt_tokens_details.cached_tokens += cached;
    }
}

pub(super) fn finite(logprob: f32) -> f32 {
    logprob.max(LEAST_LOGPROB)
}

/// A token's text. Part of a character is spelt `bytes:\xe4\xb8`, and a token without text `token_id:7`, so that
/// different tokens have different names.
pub(super) fn token_name(tokenizer: Option<&Tokenizer>, id: u32) -> String {
    let bytes = tokenizer.map_or(&[][..], |tokenizer| tokenizer.token_bytes(id));
    match str::from_utf8(bytes) {
        Ok("") => format!("token_id:{id}"),
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".into(), |name, byte| format!("{name}\\x{byte:02x}")),
    }
}

/// Unique, but no secret.
pub(super) fn random_id(prefix: &str) -> String {
    let state = RandomState::new();
    format!("{prefix}{:016x}{:016x}", state.hash_one(0), state.hash_one(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_impossible_token_has_a_number() {
        assert_eq!(serde_json::to_string(&[f32::NEG_INFINITY, -0.5].map(finite)).unwrap(), "[-9999.0,-0.5]");
    }
}
