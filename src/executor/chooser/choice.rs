//! All that decides one token, besides its logits.

use serde::{Deserialize, Serialize};

/// One row's settings. They apply in transformers' order: bias, repetition penalty, frequency and presence penalties
/// (vLLM's), the mask, temperature, top-k, top-p, min-p.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Choice {
    /// Each names another token.
    pub adjustments: Vec<Adjustment>,
    /// Output that `adjustments` does not count yet.
    pub unseen: Vec<Unseen>,
    pub penalties: Penalties,
    pub mask: Option<Mask>,
    pub temperature: f32,
    /// At least 1.
    pub top_k: Option<usize>,
    pub top_p: f32,
    pub min_p: f32,
    /// From 0 to 1. The token is the one whose stretch holds it, when those that are left lie in the order of their ids.
    pub number: f64,
    /// How many alternatives go with the token's log-probability, if that is wanted.
    pub logprobs: Option<usize>,
}

impl Choice {
    /// The likeliest token.
    pub const GREEDY: Self = Self {
        adjustments: Vec::new(),
        unseen: Vec::new(),
        penalties: Penalties::NONE,
        mask: None,
        temperature: 0.0,
        top_k: None,
        top_p: 1.0,
        min_p: 0.0,
        number: 0.0,
        logprobs: None,
    };

    /// How many of the likeliest tokens stay, unless all do.
    pub(super) fn kept(&self) -> Option<usize> {
        if self.temperature == 0.0 { Some(1) } else { self.top_k }
    }
}

/// What changes one token's logit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Adjustment {
    pub id: u32,
    pub bias: f32,
    pub times_output: u32,
    pub is_in_prompt: bool,
    pub is_barred: bool,
}

impl Adjustment {
    pub(super) fn addend(&self) -> f32 {
        if self.is_barred { f32::NEG_INFINITY } else { self.bias }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Penalties {
    pub repetition: f32,
    pub frequency: f32,
    pub presence: f32,
}

impl Penalties {
    pub const NONE: Self = Self { repetition: 1.0, frequency: 0.0, presence: 0.0 };
}

/// A token that comes before a row, but that its request has not been given: that of a step in flight, or a draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Unseen {
    Known(u32),
    /// Its place in the tensor of earlier tokens that comes with the step.
    OnDevice(usize),
}

/// The tokens that may come next, a bit for each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Mask(Vec<u32>);

impl Mask {
    pub fn from_fn(vocab_size: usize, allows: impl Fn(u32) -> bool) -> Self {
        let mut mask = Self(vec![0; vocab_size.div_ceil(32)]);
        (0..vocab_size as u32).filter(|&id| allows(id)).for_each(|id| mask.set(id, true));
        mask
    }

    /// From bits in the same order, of which those past the vocabulary are dropped.
    #[cfg(feature = "json-schema")]
    pub fn from_words(vocab_size: usize, words: &[u32]) -> Self {
        let mut mask = Self(words[..vocab_size.div_ceil(32)].into());
        (vocab_size..vocab_size.next_multiple_of(32)).for_each(|id| mask.set(id as u32, false));
        mask
    }

    pub fn allows(&self, id: u32) -> bool {
        self.0.get(id as usize / 32).is_some_and(|word| word >> (id % 32) & 1 == 1)
    }

    pub fn set(&mut self, id: u32, is_allowed: bool) {
        if let Some(word) = self.0.get_mut(id as usize / 32) {
            *word = *word & !(1 << (id % 32)) | u32::from(is_allowed) << (id % 32);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }
}
