//! What can be known about a request before the weights are loaded.

use super::Request;
use super::limits::{Limits, MAX_COUNT};
use super::text::{StopStrings, Text};
use crate::Result;
use crate::checkpoint::Checkpoint;

/// Gives the error that submitting `request` would. A cache of no given size is taken to be large enough.
pub(super) fn check(request: &Request, checkpoint: &Checkpoint, text: &Text, kv_blocks: Option<usize>) -> Result<()> {
    let (Request { prompt, options }, config, defaults) = (request, checkpoint.config(), checkpoint.generation());
    let (vocab_size, max_context) = (config.vocab_size, config.max_context);
    let limits = Limits { vocab_size, max_context, kv_blocks: kv_blocks.unwrap_or(MAX_COUNT) };
    options.sampling(defaults, vocab_size)?;
    #[cfg_attr(not(feature = "json-schema"), expect(unused_variables))]
    let stop_tokens = options.stop_tokens(defaults, vocab_size)?;
    let stops = StopStrings::new(&options.stop_strings)?;
    let (ids, _) = text.encode(prompt.clone(), !stops.is_empty())?;
    limits.check_prompt(&ids, usize::from(options.max_tokens != Some(0)))?;
    limits.max_length(ids.len(), options.max_tokens, defaults.max_new_tokens)?;
    #[cfg(feature = "json-schema")]
    {
        let is_chat = matches!(prompt, super::request::Prompt::Chat(..));
        let subject = super::schema::Subject { options, prompt: &ids, is_chat, stop_tokens: &stop_tokens };
        super::schema::Schemas::default().constraint(subject, text, vocab_size)?;
    }
    Ok(())
}
