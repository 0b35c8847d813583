//! From a conversation to the ids that the model reads.

use super::{ChatOptions, ChatTemplate, Message};
use crate::checkpoint::tokenizer::mask::Mask;
use crate::checkpoint::{Error, Result, Tokenizer};

/// Marks the end of a message that is left open. Its space shows whether the template trims.
const OPEN_END: &str = "ASCEND_LLM_CONTINUES_HERE ";

/// A rendered conversation that still knows which special tokens are the template's own.
pub(crate) struct ChatPrompt<'a> {
    pub text: String,
    masked: String,
    mask: Mask<'a>,
}

impl ChatPrompt<'_> {
    pub fn ids(&self) -> Result<Vec<u32>> {
        self.mask.encode(&self.masked)
    }
}

impl ChatTemplate {
    /// The ids of a conversation, as the engine makes them.
    ///
    /// They are transformers' ids, except that a special token spelt in a user's message or a tool's result stays
    /// text, so that a pasted page cannot end the turn. Only `system`, `developer` and `assistant` messages are trusted.
    ///
    /// # Errors
    /// Those of [`render`](Self::render) and [`Tokenizer::encode_chat`].
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        self.prompt(tokenizer, messages.into(), options)?.ids()
    }

    pub(crate) fn prompt<'a>(
        &self,
        tokenizer: &'a Tokenizer,
        mut messages: Vec<Message>,
        options: &ChatOptions,
    ) -> Result<ChatPrompt<'a>> {
        let mask = Mask::new(tokenizer);
        for message in &mut messages {
            if !matches!(message.role(), "system" | "developer" | "assistant") {
                message.edit_texts(&|text| mask.hide(text));
            }
        }
        let masked = self.render(&messages, options)?;
        Ok(ChatPrompt { text: mask.reveal(&masked), masked, mask })
    }

    /// Renders up to the end of the last message's text, without what would close its turn.
    pub(super) fn render_open(&self, earlier: &[Message], last: &Message, options: &ChatOptions) -> Result<String> {
        let last = last.with_content(last.content().unwrap_or_default().into_owned() + OPEN_END);
        let options = options.clone().continue_final_message(false).add_generation_prompt(false);
        let text = self.render(&[earlier, &[last]].concat(), &options)?;
        let end = text.rfind(OPEN_END.trim_end()).ok_or_else(|| Error::Render {
            path: self.path.clone(),
            reason: "it leaves out the last message's text, so that cannot be continued".into(),
        })?;
        let (open, rest) = text.split_at(end);
        Ok(if rest.starts_with(OPEN_END) { open } else { open.trim_end() }.into())
    }
}
