//! vLLM's `/tokenize` and `/detokenize`.

use serde_json::{Value, json};

use super::chat::take_chat;
use super::fields::UNREAD;
use super::tokens::token_name;
use crate::engine::request::json::Fields;
use crate::serve::admission::Admitted;
use crate::serve::dialect::Query;
use crate::serve::error::{ApiError, Result};
use crate::serve::tokenize::{check_size, tokenizer};

/// A token can stand for a hundred bytes, so a short list of ids can be a long text.
const MAX_TEXT_BYTES: usize = 32 << 20;

pub(super) struct Tokenize;

impl Query for Tokenize {
    fn answer(mut fields: Fields, admitted: &Admitted) -> Result<Value> {
        admitted.shared().model_name(fields.take("model")?)?;
        let (tokenizer, returns_names) = (tokenizer(admitted)?, fields.take("return_token_strs")?.unwrap_or(false));
        let ids = if let Some(text) = fields.take::<String>("prompt")? {
            let adds_special_tokens = fields.take("add_special_tokens")?.unwrap_or(true);
            UNREAD.settle(fields)?;
            check_size(admitted, &text, "prompt")?;
            let ids = if adds_special_tokens { tokenizer.encode(&text) } else { tokenizer.encode_chat(&text) };
            ids.map_err(|error| ApiError::refused(error.into(), "prompt", None))?
        } else {
            let chat = take_chat(&mut fields)?;
            UNREAD.settle(fields)?;
            chat.into_ids(admitted, "messages")?
        };
        let names = returns_names.then(|| Vec::from_iter(ids.iter().map(|&id| token_name(Some(tokenizer), id))));
        let max_model_len = admitted.shared().max_model_len();
        Ok(json!({"count": ids.len(), "max_model_len": max_model_len, "tokens": ids, "token_strs": names}))
    }
}

pub(super) struct Detokenize;

impl Query for Detokenize {
    fn answer(mut fields: Fields, admitted: &Admitted) -> Result<Value> {
        admitted.shared().model_name(fields.take("model")?)?;
        let ids: Vec<u32> = fields.take_whole("tokens")?.ok_or_else(|| ApiError::missing("tokens"))?;
        UNREAD.settle(fields)?;
        let tokenizer = tokenizer(admitted)?;
        let vocab_size = admitted.engine().config().vocab_size.max(tokenizer.vocab_size());
        if let Some(id) = ids.iter().find(|&&id| id as usize >= vocab_size) {
            let message = format!("token id {id} is outside the model's vocabulary; ids must be below {vocab_size}");
            return Err(ApiError::invalid("tokens", message));
        }
        if ids.iter().map(|&id| tokenizer.token_bytes(id).len()).sum::<usize>() > MAX_TEXT_BYTES {
            return Err(ApiError::invalid("tokens", format!("their text is over {MAX_TEXT_BYTES} bytes; send fewer")));
        }
        let mut decoder = tokenizer.decoder().show_special(true);
        let text = ids.iter().map(|&id| decoder.push(id)).collect::<std::result::Result<String, _>>();
        let text = text.map_err(|error| ApiError::refused(error.into(), "tokens", None))?;
        Ok(json!({"prompt": text + &decoder.finish()}))
    }
}
