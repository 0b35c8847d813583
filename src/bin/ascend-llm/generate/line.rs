//! One line of `--input`, as a request.

use std::collections::BTreeMap;

use ascend_llm::{ChatOptions, Message, Request};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::Settings;

const FIELDS: &str = "prompt, prompt_ids, messages, tools, chat_template_kwargs, add_generation_prompt, max_tokens, \
    max_completion_tokens, temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, \
    logit_bias, seed, stop, stop_token_ids, ignore_eos, json_schema, logprobs and top_logprobs";
const WHOLE_NUMBERS: [&str; 8] = [
    "prompt_ids",
    "max_tokens",
    "max_completion_tokens",
    "top_k",
    "seed",
    "stop_token_ids",
    "logprobs",
    "top_logprobs",
];

/// What is wrong with a line.
type Result<T> = std::result::Result<T, String>;

/// The request, and the settings that it was made with. With `as_chat`, a `prompt` is a user's message.
pub fn parse(line: &[u8], defaults: &Settings, as_chat: bool) -> Result<(Request, Settings)> {
    let text = str::from_utf8(line)
        .map_err(|error| format!("byte {} is not valid UTF-8; save the file as UTF-8", error.valid_up_to() + 1))?;
    let mut fields = match serde_json::from_str(text) {
        Ok(Value::Object(fields)) => Fields(fields),
        Ok(_) => return Err(r#"a line must be a JSON object, such as {"prompt": "Hello"}"#.into()),
        Err(error) => {
            let cause = error.to_string().replace("line 1 column", "column");
            return Err(format!("not valid JSON ({cause}); each line must hold one whole object"));
        }
    };
    fields.0.retain(|_, value| !value.is_null());
    for name in WHOLE_NUMBERS {
        fields.0.get_mut(name).into_iter().for_each(drop_fraction);
    }
    let request = prompt(&mut fields, as_chat)?;
    let settings = settings(&mut fields, defaults.clone())?;
    // A misspelt `prompt` is better reported as that than as a missing one.
    if let Some(name) = fields.0.keys().next() {
        return Err(format!("unknown field {name:?}; a line takes {FIELDS}"));
    }
    let request = request.ok_or("a line needs one of `prompt`, `prompt_ids` and `messages`")?;
    Ok((settings.apply(request), settings))
}

/// pandas writes 2 as `2.0` in a column that has gaps. From 2^53 on, a float may no longer be the number meant.
fn drop_fraction(value: &mut Value) {
    if let Value::Array(items) = value {
        items.iter_mut().for_each(drop_fraction);
    } else if let Some(whole) = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 2f64.powi(53)) {
        *value = (whole as i64).into();
    }
}

fn prompt(fields: &mut Fields, as_chat: bool) -> Result<Option<Request>> {
    let text: Option<String> = fields.take("prompt")?;
    let ids: Option<Vec<u32>> = fields.take("prompt_ids")?;
    let messages: Option<Vec<Message>> = fields.take("messages")?;
    let options = chat_options(fields)?;
    let chat = |messages| Request::chat_with(messages, options.clone());
    Ok(Some(match (text, ids, messages) {
        (None, None, None) => return Ok(None),
        (None, None, Some(messages)) => chat(messages),
        (Some(text), None, None) if as_chat => chat(vec![Message::user(text)]),
        (_, _, None) if options != ChatOptions::new() => {
            return Err("`tools`, `chat_template_kwargs` and `add_generation_prompt` need `messages`".into());
        }
        (Some(text), None, None) => Request::text(text),
        (None, Some(ids), None) => Request::ids(ids),
        _ => return Err("a line takes only one of `prompt`, `prompt_ids` and `messages`".into()),
    }))
}

fn chat_options(fields: &mut Fields) -> Result<ChatOptions> {
    let variables: Map<String, Value> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    let mut reserved = ["messages", "tools", "add_generation_prompt"].into_iter();
    if let Some(name) = reserved.find(|&name| variables.get(name).is_some_and(|value| !value.is_null())) {
        return Err(format!("`{name}` belongs beside `chat_template_kwargs`, not in it"));
    }
    let options = ChatOptions::new().variables(variables);
    let options = options.add_generation_prompt(fields.take("add_generation_prompt")?.unwrap_or(true));
    Ok(match fields.take::<Vec<Map<String, Value>>>("tools")? {
        Some(tools) => options.tools(tools.into_iter().map(Value::Object)),
        None => options,
    })
}

fn settings(fields: &mut Fields, mut settings: Settings) -> Result<Settings> {
    let sampling = &mut settings.sampling;
    fields.set("max_tokens", &mut sampling.max_tokens)?;
    fields.set("max_completion_tokens", &mut sampling.max_tokens)?;
    fields.set("temperature", &mut sampling.temperature)?;
    fields.set("top_k", &mut sampling.top_k)?;
    if let Some(k) = sampling.top_k.filter(|&k| k < -1) {
        return Err(format!("`top_k` is {k}, but must be a count, or 0 or -1 for off"));
    }
    fields.set("top_p", &mut sampling.top_p)?;
    fields.set("min_p", &mut sampling.min_p)?;
    fields.set("repetition_penalty", &mut sampling.repetition_penalty)?;
    fields.set("presence_penalty", &mut sampling.presence_penalty)?;
    fields.set("frequency_penalty", &mut sampling.frequency_penalty)?;
    if let Some(biases) = fields.take::<BTreeMap<u32, f32>>("logit_bias")? {
        sampling.logit_bias = biases.into_iter().collect();
    }
    // OpenAI's seeds are signed.
    if let Some(seed) = fields.0.get_mut("seed").filter(|seed| seed.is_i64()) {
        *seed = seed.as_i64().map(i64::cast_unsigned).into();
    }
    fields.set("seed", &mut sampling.seed)?;
    if let Some(stop) = fields.0.get_mut("stop").filter(|stop| stop.is_string()) {
        *stop = vec![stop.take()].into();
    }
    fields.set("stop", &mut sampling.stop)?;
    fields.set("stop_token_ids", &mut sampling.stop_token_ids)?;
    fields.set("json_schema", &mut sampling.json_schema)?;
    fields.set("ignore_eos", &mut settings.ignore_eos)?;
    settings.logprobs = logprobs(fields, settings.logprobs)?;
    Ok(settings)
}

/// OpenAI's completions give a count in `logprobs`. Its chats give a flag there, and the count in `top_logprobs`.
fn logprobs(fields: &mut Fields, default: Option<usize>) -> Result<Option<usize>> {
    let count: Option<usize> = fields.take("top_logprobs")?;
    if fields.0.get("logprobs").is_some_and(|value| !value.is_boolean()) {
        let given = fields.take("logprobs")?;
        return if count.is_none() { Ok(given) } else { Err("with `top_logprobs`, `logprobs` must be true".into()) };
    }
    match fields.take("logprobs")? {
        Some(true) => Ok(count.or(default).or(Some(0))),
        Some(false) if count.is_some_and(|count| count > 0) => {
            Err("with `top_logprobs`, `logprobs` must be true".into())
        }
        Some(false) => Ok(None),
        None => Ok(count.or(default)),
    }
}

/// The fields that have not been read yet.
struct Fields(Map<String, Value>);

impl Fields {
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.shift_remove(name).map(serde_path_to_error::deserialize).transpose();
        value.map_err(|error: serde_path_to_error::Error<serde_json::Error>| {
            let path = error.path().to_string();
            let path = path.trim_start_matches(['.', '?']);
            let dot = if path.is_empty() || path.starts_with('[') { "" } else { "." };
            format!("`{name}{dot}{path}`: {}", error.inner())
        })
    }

    fn set<T: DeserializeOwned>(&mut self, name: &str, setting: &mut T) -> Result<()> {
        if let Some(value) = self.take(name)? {
            *setting = value;
        }
        Ok(())
    }
}
