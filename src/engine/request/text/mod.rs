//! Between a request's text and the model's tokens.

mod stop;

use std::path::PathBuf;
use std::sync::OnceLock;

pub(super) use self::stop::StopStrings;
use super::{Prompt, Settings};
use crate::checkpoint::{ChatTemplate, Checkpoint, StreamDecoder, Tokenizer};
use crate::{Error, Result};

/// A model's tokenizer and chat template. It may lack either, which only matters to a request that needs it.
pub(in crate::engine) struct Text {
    pub dir: PathBuf,
    tokenizer: Option<Tokenizer>,
    template: OnceLock<ChatTemplate>,
    max_context: usize,
}

/// A prompt as the model takes it.
pub(in crate::engine) struct Encoded {
    pub ids: Vec<u32>,
    /// A chat's text.
    pub rendered: Option<String>,
    /// For the tokens that follow, if the model has a tokenizer.
    pub decoder: Option<StreamDecoder>,
}

impl Text {
    pub fn load(checkpoint: &Checkpoint, requires_tokenizer: bool) -> Result<Self> {
        let tokenizer = match checkpoint.tokenizer() {
            Ok(tokenizer) => Some(tokenizer),
            Err(error) if requires_tokenizer => return Err(error.into()),
            Err(error) => {
                if checkpoint.has_tokenizer() {
                    tracing::warn!("prompts must be token ids, and output will have no text: {error}");
                }
                None
            }
        };
        let template = checkpoint.chat_template().map_or_else(|_| OnceLock::new(), OnceLock::from);
        Ok(Self { dir: checkpoint.dir().into(), tokenizer, template, max_context: checkpoint.config().max_context })
    }

    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.tokenizer.as_ref()
    }

    pub fn set_chat_template(&mut self, template: ChatTemplate) {
        self.template = template.into();
    }

    /// A template that did not load is tried again, which gives each caller the reason.
    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        if let Some(template) = self.template.get() {
            return Ok(template);
        }
        let template = ChatTemplate::from_dir(&self.dir)?;
        Ok(self.template.get_or_init(|| template))
    }

    /// Without a tokenizer, it is an error for the prompt to be text, or for the request to say that it `needs_text`.
    pub fn encode(&self, prompt: Prompt, needs_text: bool) -> Result<Encoded> {
        let (prompt, tokenizer) = match (prompt, &self.tokenizer) {
            (Prompt::Ids(ids), None) if !needs_text => return Ok(Encoded { ids, rendered: None, decoder: None }),
            (Prompt::Ids(_), None) => {
                let problem = "stop strings need a working tokenizer.json, which the model lacks; give stop tokens";
                return Err(Error::InvalidInput(problem.into()));
            }
            (prompt, Some(tokenizer)) => (prompt, tokenizer.clone()),
            // As with the template, trying again gives the reason.
            (prompt, None) => (prompt, Tokenizer::from_dir(&self.dir)?),
        };
        let ids = match prompt {
            Prompt::Ids(ids) => ids,
            Prompt::Text(text) => {
                self.refuse_huge(&tokenizer, &text)?;
                tokenizer.encode(&text)?
            }
            Prompt::Chat(messages, options) => {
                let prompt = self.chat_template()?.prompt(&tokenizer, messages, &options)?;
                self.refuse_huge(&tokenizer, &prompt.text)?;
                let ids = prompt.ids()?;
                // A new answer is a text of its own, and not the rest of the template's.
                let decoder = tokenizer.decoder_after(if options.continues_final_message { &ids } else { &[] });
                let decoder = decoder.keeping(crate::reply::is_tag);
                return Ok(Encoded { ids, rendered: Some(prompt.text), decoder: Some(decoder) });
            }
        };
        let decoder = tokenizer.decoder_after(&ids);
        Ok(Encoded { ids, rendered: None, decoder: Some(decoder) })
    }

    fn refuse_huge(&self, tokenizer: &Tokenizer, text: &str) -> Result<()> {
        let max_context = self.max_context;
        if tokenizer.is_far_over(text, max_context) {
            return Err(Error::PromptTooLong { tokens: None, limit: max_context, max_context });
        }
        Ok(())
    }
}

/// A generation's text: whole characters, up to its first stop string.
#[derive(Clone)]
pub(in crate::engine) struct OutputText {
    pub decoder: StreamDecoder,
    pub stops: StopStrings,
    /// How many more tokens come before stop strings are looked for.
    unsearched: usize,
}

impl OutputText {
    pub(super) fn new(decoder: StreamDecoder, stops: StopStrings, settings: &Settings, min_tokens: usize) -> Self {
        let decoder = decoder.show_special(settings.shows_special_tokens);
        Self { decoder, stops, unsearched: min_tokens }
    }

    /// The text that `token` releases, which is all that is left if it `is_last`, and whether a stop string ends it.
    pub fn push(&mut self, token: Option<u32>, is_last: bool) -> Result<(String, bool)> {
        let mut piece = token.map(|token| self.decoder.push(token)).transpose()?.unwrap_or_default();
        if is_last {
            piece += &self.decoder.finish();
        }
        if self.unsearched > 0 {
            self.unsearched -= 1;
            return Ok((piece, false));
        }
        let (mut text, has_stopped) = self.stops.push(piece);
        if is_last {
            text += &self.stops.finish();
        }
        Ok((text, has_stopped))
    }
}
