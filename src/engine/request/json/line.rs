//! A request as a line of `generate --input` spells it.

use serde_json::{Map, Value};

use super::{Fields, convert, take_chat_options, take_messages};
use crate::checkpoint::{ChatOptions, Message};
use crate::engine::request::{Prompt, Request};
use crate::error::ensure;
use crate::{Error, Result};

const FIELDS: &str = "prompt, prompt_ids, messages, tools, chat_template_kwargs, add_generation_prompt, \
    continue_final_message, min_tokens, skip_special_tokens, max_tokens, \
    max_completion_tokens, temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, \
    logit_bias, seed, stop, stop_token_ids, ignore_eos, json_schema, logprobs and top_logprobs";

impl Request {
    /// Reads a request from a JSON object with the fields of a line of `ascend-llm generate --input`: one of `prompt`,
    /// `prompt_ids` and `messages`, and settings under OpenAI's and vLLM's names.
    ///
    /// `defaults` gives the settings that the object leaves out. If it is a chat, it also gives the chat options, and
    /// makes a `prompt` a user's message. Its own text, ids or messages play no part.
    ///
    /// # Errors
    /// If `json` is no object, or a field is unknown or of the wrong type. Ranges are checked on submission.
    ///
    /// ```
    /// use ascend_llm::Request;
    ///
    /// let defaults = Request::text("").max_tokens(64);
    /// let request = Request::from_json(serde_json::json!({"prompt": "Hello", "logprobs": 2}), &defaults)?;
    /// assert!(request.wants_logprobs());
    /// # Ok::<(), ascend_llm::Error>(())
    /// ```
    pub fn from_json(json: Value, defaults: &Self) -> Result<Self> {
        let Value::Object(object) = json else {
            return Err(invalid(r#"a request must be a JSON object, such as {"prompt": "Hello"}"#));
        };
        let mut fields = Fields::new(object);
        let prompt = take_prompt(&mut fields, &defaults.prompt)?;
        let mut settings = defaults.settings.clone();
        settings.read(&mut fields)?;
        settings.logprobs = take_logprobs(&mut fields, settings.logprobs)?;
        let schema: Option<Value> = fields.take("json_schema")?;
        #[cfg(not(feature = "json-schema"))]
        ensure!(schema.is_none(), "`json_schema` needs the crate's `json-schema` feature");
        #[cfg(feature = "json-schema")]
        if let Some(schema) = schema {
            settings.format = Some(crate::engine::request::Format::Json(schema).into());
        }
        // A misspelt `prompt` is better reported as that than as a missing one.
        if let Some((name, _)) = fields.into_rest().next() {
            return Err(invalid(format!("unknown field {name:?}; a request takes {FIELDS}")));
        }
        let prompt = prompt.ok_or_else(|| invalid("a request needs one of `prompt`, `prompt_ids` and `messages`"))?;
        Ok(Self { prompt, settings })
    }
}

fn take_prompt(fields: &mut Fields, default: &Prompt) -> Result<Option<Prompt>> {
    let text: Option<String> = fields.take("prompt")?;
    let ids: Option<Vec<u32>> = fields.take_whole("prompt_ids")?;
    let messages = take_messages(fields)?;
    let (is_chat, default_options) = match default {
        Prompt::Chat(_, options) => (true, options.clone()),
        Prompt::Text(_) | Prompt::Ids(_) => (false, ChatOptions::new()),
    };
    let mut options = take_chat_options(fields, default_options.clone())?;
    if let Some(tools) = fields.take::<Vec<Map<String, Value>>>("tools")? {
        options = options.tools(tools.into_iter().map(Value::Object));
    }
    Ok(Some(match (text, ids, messages) {
        (None, None, None) => return Ok(None),
        (None, None, Some(messages)) => Prompt::Chat(messages, options),
        (Some(text), None, None) if is_chat => Prompt::Chat(vec![Message::user(text)], options),
        (_, _, None) if options != default_options => {
            return Err(invalid(
                "`tools`, `chat_template_kwargs`, `continue_final_message` and `add_generation_prompt` need `messages`",
            ));
        }
        (Some(text), None, None) => Prompt::Text(text),
        (None, Some(ids), None) => Prompt::Ids(ids),
        _ => return Err(invalid("a request takes only one of `prompt`, `prompt_ids` and `messages`")),
    }))
}

/// OpenAI's completions give a count in `logprobs`. Its chats give a flag there, and the count in `top_logprobs`.
fn take_logprobs(fields: &mut Fields, default: Option<usize>) -> Result<Option<usize>> {
    let count: Option<usize> = fields.take_whole("top_logprobs")?;
    let (logprobs, agree) = match fields.take_whole("logprobs")? {
        None => (count.or(default), true),
        Some(Value::Bool(true)) => (count.or(default).or(Some(0)), true),
        Some(Value::Bool(false)) => (None, count.unwrap_or(0) == 0),
        Some(number) => (convert("logprobs", number)?, count.is_none()),
    };
    ensure!(agree, "with `top_logprobs`, `logprobs` must be true");
    Ok(logprobs)
}

fn invalid(message: impl Into<String>) -> Error {
    Error::InvalidInput(message.into())
}
