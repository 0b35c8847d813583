//! `/v1/completions`.

use std::mem;

use serde::{Serialize, Serializer};
use serde_json::Value;

use super::envelope::{ChoiceWriter, Started};
use super::fields::UNREAD;
use super::settings::{take_alternatives, take_settings};
use super::tokens::{PromptLogprobs, finite, token_name};
use crate::checkpoint::{StreamDecoder, Tokenizer};
use crate::engine::request::json::{Fields, convert};
use crate::serve::admission::Admitted;
use crate::serve::error::{ApiError, Result};
use crate::serve::unread::allow_only;
use crate::{Event, Request, TokenLogprobs};

/// OpenAI's, for this route alone.
const DEFAULT_MAX_TOKENS: usize = 16;

enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

impl Prompt {
    /// A text, a list of ids, or a list of either.
    fn list(value: Value) -> Result<Vec<Self>> {
        Ok(match (&value, &value[0]) {
            (Value::String(_), _) => vec![Self::Text(convert("prompt", value)?)],
            (_, Value::Number(_)) => vec![Self::Ids(convert("prompt", value)?)],
            (_, Value::String(_)) => convert::<Vec<_>>("prompt", value)?.into_iter().map(Self::Text).collect(),
            (_, Value::Array(_)) => convert::<Vec<_>>("prompt", value)?.into_iter().map(Self::Ids).collect(),
            _ => {
                let message = "`prompt` must be a text, a list of token ids, or a list of one or more of either";
                return Err(ApiError::invalid("prompt", message));
            }
        })
    }

    fn request(&self) -> Request {
        match self {
            Self::Text(text) => Request::text(text),
            Self::Ids(ids) => Request::ids(ids.clone()),
        }
    }

    fn text(&self, tokenizer: Option<&Tokenizer>) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Ids(ids) => tokenizer.and_then(|tokenizer| tokenizer.decode(ids).ok()).unwrap_or_default(),
        }
    }
}

#[derive(Serialize)]
pub(super) struct TextChoice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
}

/// The first token of an echoed prompt has no values.
#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Alternatives>>,
    text_offset: Vec<usize>,
}

/// An object from tokens' names to their log-probabilities, likeliest first.
struct Alternatives(Vec<(String, f32)>);

impl Serialize for Alternatives {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, logprob)| (name, logprob)))
    }
}

/// What the request asks to know of its prompt.
#[derive(Clone, Copy)]
struct Asked {
    echoes: bool,
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
}

pub(super) struct TextWriter {
    unsent: TextChoice,
    tokenizer: Option<Tokenizer>,
    /// Tells where each token starts, which an event's text does not while a stop string holds some back.
    decoder: Option<StreamDecoder>,
    characters: usize,
    asked: Asked,
    /// The prompt, until the first event brings its log-probabilities.
    to_score: Option<Vec<u32>>,
}

impl TextWriter {
    fn push_prompt(&mut self, prompt: &[u32], scores: &[TokenLogprobs]) {
        let tokenizer = self.tokenizer.as_ref();
        self.unsent.prompt_logprobs =
            self.asked.prompt_logprobs.map(|count| PromptLogprobs::new(tokenizer, prompt, scores, count));
        if self.asked.echoes {
            self.decoder = tokenizer.map(Tokenizer::decoder);
            for (&id, score) in prompt.iter().zip([None].into_iter().chain(scores.iter().map(Some))) {
                self.push_logprobs(id, score);
            }
            self.characters = self.unsent.text.chars().count();
        }
    }

    fn push_logprobs(&mut self, id: u32, score: Option<&TokenLogprobs>) {
        let Some((logprobs, count)) = self.unsent.logprobs.as_mut().zip(self.asked.logprobs) else { return };
        let name = |id| token_name(self.tokenizer.as_ref(), id);
        logprobs.top_logprobs.push(score.map(|score| {
            let mut top: Vec<(String, f32)> = Vec::new();
            // The token itself is always among them, as it is in OpenAI's.
            for (id, logprob) in score.top.iter().take(count).copied().chain([(id, score.logprob)]) {
                let name = name(id);
                if top.iter().all(|(other, _)| *other != name) {
                    top.push((name, finite(logprob)));
                }
            }
            Alternatives(top)
        }));
        logprobs.tokens.push(name(id));
        logprobs.token_logprobs.push(score.map(|score| finite(score.logprob)));
        logprobs.text_offset.push(self.characters);
        let text = self.decoder.as_mut().and_then(|decoder| decoder.push(id).ok());
        self.characters += text.map_or(0, |text| text.chars().count());
    }
}

impl ChoiceWriter for TextWriter {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    type Choice = TextChoice;

    fn start(mut fields: Fields, admitted: &mut Admitted) -> Result<Started<Self>> {
        let prompts = Prompt::list(fields.take("prompt")?.ok_or_else(|| ApiError::missing("prompt"))?)?;
        let logprobs = take_alternatives(&mut fields, "logprobs")?;
        let echoes = fields.take("echo")?.unwrap_or(false);
        let mut settings = take_settings(&mut fields, logprobs)?;
        let asked = Asked { echoes, logprobs, prompt_logprobs: settings.each.prompt_logprobs };
        settings.each.prompt_logprobs = asked.prompt_logprobs.max(logprobs.filter(|_| echoes));
        settings.each.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
        let returns_token_ids = fields.take("return_token_ids")?.unwrap_or(false);
        allow_only(&mut fields, "add_special_tokens", &true.into())?;
        UNREAD.settle(fields)?;

        admitted.reserve(prompts.len() * settings.n, if settings.n > 1 { "n" } else { "prompt" })?;
        let prepared = prompts.iter().map(|prompt| admitted.prepare(prompt.request(), &settings, "prompt"));
        let prepared = prepared.collect::<Result<Vec<_>>>()?;
        let tokenizer = admitted.engine().tokenizer();
        if let Some(tokenizer) = tokenizer.filter(|_| echoes) {
            let ids = prepared.iter().flat_map(|prompt| &prompt.ids);
            let bytes: usize = ids.map(|&id| tokenizer.token_bytes(id).len()).sum();
            // Each choice has the text, and the answer has it again.
            admitted.keep(2 * settings.n * bytes, "echo fewer choices or prompts at once")?;
        }
        let submitted = admitted.submit(prepared, settings.n)?;
        let writers = submitted.generations.iter().enumerate().map(|(index, generation)| Self {
            unsent: TextChoice {
                index,
                text: if echoes { prompts[index / settings.n].text(tokenizer) } else { String::new() },
                logprobs: logprobs.map(|_| Logprobs::default()),
                finish_reason: None,
                prompt_token_ids: returns_token_ids.then(|| generation.prompt_ids().into()),
                token_ids: returns_token_ids.then(Vec::new),
                prompt_logprobs: None,
            },
            tokenizer: tokenizer.cloned(),
            decoder: tokenizer.map(|tokenizer| tokenizer.decoder_after(generation.prompt_ids())),
            characters: 0,
            asked,
            to_score: settings.each.prompt_logprobs.map(|_| generation.prompt_ids().into()),
        });
        Ok(Started { writers: writers.collect(), submitted, prompt_token_ids: None })
    }

    fn push(&mut self, event: &Event) {
        if let Some(prompt) = self.to_score.take() {
            self.push_prompt(&prompt, event.prompt_logprobs());
        }
        self.unsent.text += event.text();
        self.unsent.finish_reason = event.finish_reason().map(|reason| reason.as_str());
        if let Some(ids) = &mut self.unsent.token_ids {
            ids.extend(event.token_id());
        }
        if let Some((id, logprobs)) = event.token_id().zip(event.logprobs()) {
            self.push_logprobs(id, Some(logprobs));
        }
    }

    fn into_whole(self, index: usize) -> TextChoice {
        TextChoice { index, ..self.unsent }
    }

    fn take_delta(&mut self, index: usize) -> Option<TextChoice> {
        let TextChoice { text, logprobs, finish_reason, prompt_token_ids, token_ids, prompt_logprobs, .. } =
            &mut self.unsent;
        let has_news = !text.is_empty()
            || finish_reason.is_some()
            || logprobs.as_ref().is_some_and(|logprobs| !logprobs.tokens.is_empty())
            || token_ids.as_ref().is_some_and(|ids| !ids.is_empty());
        has_news.then(|| TextChoice {
            index,
            text: mem::take(text),
            logprobs: logprobs.as_mut().map(mem::take),
            finish_reason: *finish_reason,
            prompt_token_ids: prompt_token_ids.take(),
            token_ids: token_ids.as_mut().map(mem::take),
            prompt_logprobs: prompt_logprobs.take(),
        })
    }
}
