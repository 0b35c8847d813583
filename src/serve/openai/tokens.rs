//! How tokens and their log-probabilities are spelt.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::TokenLogprobs;
use crate::checkpoint::Tokenizer;

/// What OpenAI reports for a token that cannot occur. JSON has no infinity.
const LEAST_LOGPROB: f32 = -9999.0;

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

/// vLLM's `prompt_logprobs`: nothing for the first token, and for each other its own value and the likeliest, by id.
#[derive(Serialize)]
pub(super) struct PromptLogprobs(Vec<Option<BTreeMap<u32, Ranked>>>);

#[derive(Serialize)]
struct Ranked {
    logprob: f32,
    /// From 1. It is known only among the likeliest.
    rank: Option<usize>,
    decoded_token: String,
}

impl PromptLogprobs {
    pub fn new(tokenizer: Option<&Tokenizer>, prompt: &[u32], scores: &[TokenLogprobs], alternatives: usize) -> Self {
        let ranked = |(id, logprob), rank| {
            (id, Ranked { logprob: finite(logprob), rank, decoded_token: token_name(tokenizer, id) })
        };
        let position = |(&id, score): (&u32, &TokenLogprobs)| {
            let top = score.top.iter().take(alternatives).zip(1..).map(|(&token, rank)| ranked(token, Some(rank)));
            let mut tokens = BTreeMap::from([ranked((id, score.logprob), None)]);
            tokens.extend(top);
            Some(tokens)
        };
        Self([None].into_iter().chain(prompt[1..].iter().zip(scores).map(position)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_impossible_token_has_a_number() {
        assert_eq!(serde_json::to_string(&[f32::NEG_INFINITY, -0.5].map(finite)).unwrap(), "[-9999.0,-0.5]");
    }
}
