//! Between a request's text and the model's tokens.

use std::path::PathBuf;
use std::sync::OnceLock;

use super::request::Prompt;
use crate::Result;
use crate::checkpoint::{ChatTemplate, Checkpoint, StreamDecoder, Tokenizer};

/// A model's tokenizer and chat template. It may lack either, which only matters to a request that needs it.
pub(super) struct Text {
    dir: PathBuf,
    tokenizer: Option<Tokenizer>,
    template: OnceLock<ChatTemplate>,
}

impl Text {
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let tokenizer = checkpoint.has_tokenizer().then(|| checkpoint.tokenizer()).transpose()?;
        let template = checkpoint.chat_template().map_or_else(|_| OnceLock::new(), OnceLock::from);
        Ok(Self { dir: checkpoint.dir().into(), tokenizer, template })
    }

    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.tokenizer.as_ref()
    }

    /// A template that did not load is tried again, which gives each caller the reason.
    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        if let Some(template) = self.template.get() {
            return Ok(template);
        }
        let template = ChatTemplate::from_dir(&self.dir)?;
        Ok(self.template.get_or_init(|| template))
    }

    /// The prompt's ids, and a decoder for those that follow if the model has a tokenizer.
    pub fn encode(&self, prompt: Prompt) -> Result<(Vec<u32>, Option<StreamDecoder>)> {
        let tokenizer = || self.tokenizer.clone().map_or_else(|| Tokenizer::from_dir(&self.dir), Ok);
        let ids = match prompt {
            Prompt::Ids(ids) => ids,
            Prompt::Text(text) => tokenizer()?.encode(&text)?,
            Prompt::Chat(messages, options) => {
                let tokenizer = tokenizer()?;
                let ids = tokenizer.encode_chat(&self.chat_template()?.render(&messages, &options)?)?;
                // An answer is a text of its own, and not the rest of the template's.
                return Ok((ids, Some(tokenizer.decoder())));
            }
        };
        let decoder = self.tokenizer().map(|tokenizer| tokenizer.decoder_after(&ids));
        Ok((ids, decoder))
    }
}
