//! Holds a request's output to a JSON schema. llguidance says which tokens can continue the value; thinking before
//! it, and stopping after it, are decided here.

mod compile;
mod grammar;
mod rewrite;
mod size;

use std::cell::OnceCell;
use std::fmt;
use std::sync::{Arc, OnceLock};

use llguidance::Matcher;

use self::compile::{Vocabulary, cause};
use super::text::Text;
use super::{Prepared, Settings};
use crate::engine::sample::Constraint;
use crate::error::ensure;
use crate::executor::Mask;
use crate::reply::{self, END_THINK};
use crate::{Error, Result};

/// Templates put a blank line between the thinking and the answer.
const NEWLINES_AFTER_THINKING: usize = 2;

/// What an engine's schemas share. It is built for the first of them.
#[derive(Default)]
pub(super) struct Schemas(OnceLock<std::result::Result<Arc<Vocabulary>, String>>);

impl Schemas {
    /// The request's compiled schema, if it has one. The model has `width` logits. `earlier` keeps it for
    /// other prompts with the same settings.
    pub fn guide(
        &self,
        settings: &Settings,
        request: &Prepared,
        text: &Text,
        width: usize,
        earlier: &OnceCell<Guide>,
    ) -> Result<Option<Guide>> {
        let Some(format) = &settings.format else { return Ok(None) };
        ensure!(!settings.ignore_eos, "nothing can follow a JSON schema's value; leave out ignore_eos");
        let tokenizer = text.tokenizer().ok_or_else(|| {
            Error::InvalidInput("a JSON schema needs a working tokenizer.json, which the model lacks".into())
        })?;
        let vocabulary = self.0.get_or_init(|| Vocabulary::new(tokenizer, width).map(Arc::new)).clone();
        let vocabulary = vocabulary
            .map_err(|cause| Error::Unsupported(format!("JSON schemas do not work with this tokenizer: {cause}")))?;
        let matcher =
            earlier.get().map_or_else(|| vocabulary.compile(format), |guide| Ok(guide.matcher.deep_clone()))?;

        let phase = if request.rendered.is_none() {
            Phase::after_text(&request.ids, &vocabulary)
        } else if reply::thinks(text.chat_template()?) {
            Phase::after_chat(&request.ids, &vocabulary)
        } else {
            Phase::Value
        };
        let stop_tokens = request.stop_tokens.iter().copied().filter(|&id| (id as usize) < width).collect();
        let guide = Guide { vocabulary, matcher, phase, stop_tokens };
        earlier.get_or_init(|| guide.clone());
        Ok(Some(guide))
    }
}

#[derive(Debug, Clone, Copy)]
enum Phase {
    /// The first token may open a thinking block.
    MayThink,
    /// The text ends in this many bytes of the closing tag.
    Thinking {
        spelt: usize,
    },
    /// This many more newlines may come before the value.
    Gap(usize),
    Value,
}

impl Phase {
    /// Goes by the prompt's end alone, as [`reply::ReplyParser`] does, so that tags in a message do not count.
    fn after_chat(prompt: &[u32], vocabulary: &Vocabulary) -> Self {
        let Some([open, close]) = vocabulary.thinking_tags else { return Self::Value };
        match prompt.iter().rfind(|&&id| !vocabulary.tokenizer.token_bytes(id).trim_ascii().is_empty()) {
            Some(&id) if id == open => Self::Thinking { spelt: 0 },
            Some(&id) if id == close => Self::Value,
            _ => Self::MayThink,
        }
    }

    /// A block is open if neither its closing tag nor a special token, which would end the turn, has followed.
    fn after_text(prompt: &[u32], vocabulary: &Vocabulary) -> Self {
        let Some(tags @ [open, _]) = vocabulary.thinking_tags else { return Self::Value };
        let last = prompt.iter().rfind(|&&id| tags.contains(&id) || vocabulary.tokenizer.is_special(id));
        if last == Some(&open) { Self::Thinking { spelt: 0 } } else { Self::Value }
    }
}

/// One request's place in its schema. It sees each token once, so preemption does not concern it.
pub(super) struct Guide {
    vocabulary: Arc<Vocabulary>,
    matcher: Matcher,
    phase: Phase,
    /// In ascending order.
    stop_tokens: Vec<u32>,
}

/// A clone has a lexer of its own, so that one choice's text does not count against another's limits.
impl Clone for Guide {
    fn clone(&self) -> Self {
        let (vocabulary, matcher) = (self.vocabulary.clone(), self.matcher.deep_clone());
        Self { vocabulary, matcher, phase: self.phase, stop_tokens: self.stop_tokens.clone() }
    }
}

impl Guide {
    fn is_stop(&self, id: u32) -> bool {
        self.stop_tokens.binary_search(&id).is_ok()
    }

    /// The phase that `id` leads to, if it may come now and is no part of the value.
    fn before_value(&self, id: u32) -> Option<Phase> {
        let [open, close] = self.vocabulary.thinking_tags?;
        let bytes = self.vocabulary.text(id);
        match self.phase {
            Phase::MayThink => (id == open).then_some(Phase::Thinking { spelt: 0 }),
            Phase::Thinking { .. } if id == close => Some(Phase::Gap(NEWLINES_AFTER_THINKING)),
            _ if bytes.is_empty() => None,
            // Spelt in pieces, the tag would end the thinking for the text's reader but not here.
            Phase::Thinking { spelt } => spell_closing_tag(spelt, bytes).map(|spelt| Phase::Thinking { spelt }),
            Phase::Gap(left) if bytes.iter().all(|&byte| byte == b'\n') => {
                left.checked_sub(bytes.len()).map(Phase::Gap)
            }
            Phase::Gap(_) | Phase::Value => None,
        }
    }
}

/// How much of the closing tag a text ends in once `bytes` are added, or `None` if they complete it.
fn spell_closing_tag(spelt: usize, bytes: &[u8]) -> Option<usize> {
    bytes.iter().try_fold(spelt, |spelt, &byte| {
        let spelt = if END_THINK.as_bytes()[spelt] == byte { spelt + 1 } else { usize::from(byte == b'<') };
        (spelt < END_THINK.len()).then_some(spelt)
    })
}

impl Constraint for Guide {
    fn mask(&mut self) -> Result<Mask> {
        let width = self.vocabulary.end as usize;
        let (mut mask, is_complete) = match self.phase {
            Phase::Thinking { .. } => (Mask::from_fn(width, |id| self.before_value(id).is_some()), false),
            phase => {
                let of_value = self.matcher.compute_mask_or_eos().map_err(failed)?;
                let mask = match phase {
                    Phase::Value => Mask::from_words(width, of_value.as_slice()),
                    _ => Mask::from_fn(width, |id| of_value.is_allowed(id) || self.before_value(id).is_some()),
                };
                (mask, of_value.is_allowed(self.vocabulary.end))
            }
        };
        self.stop_tokens.iter().for_each(|&id| mask.set(id, is_complete));
        ensure!(!mask.is_empty(), "only a stop token could continue the JSON schema's value; give other ones");
        Ok(mask)
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        if self.is_stop(token) {
            return Ok(());
        }
        self.phase = self.before_value(token).unwrap_or(Phase::Value);
        if matches!(self.phase, Phase::Value) { self.matcher.consume_token(token).map_err(failed) } else { Ok(()) }
    }

    fn is_exhausted(&self) -> bool {
        self.stop_tokens.is_empty() && self.matcher.is_stopped()
    }
}

impl fmt::Debug for Guide {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Guide").field("phase", &self.phase).finish_non_exhaustive()
    }
}

fn failed(error: impl fmt::Display) -> Error {
    Error::InvalidInput(format!("the JSON schema could not be followed further ({}); simplify it", cause(error)))
}
