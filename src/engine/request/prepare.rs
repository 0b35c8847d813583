//! Renders, tokenises and checks a request. It needs no weights, so it also runs before they are loaded.

use std::cell::OnceCell;

use super::Request;
#[cfg(feature = "json-schema")]
use super::schema::{Guide, Schemas};
use super::text::{Encoded, OutputText, StopStrings, Text};
use crate::Result;
use crate::checkpoint::{Checkpoint, GenerationConfig, Tokenizer};
use crate::engine::limits::Limits;
use crate::engine::sample::{Sampler, Sampling};
use crate::engine::schedule::Salt;
use crate::executor::MAX_COUNT;

/// What requests are prepared with: a model's tokenizer, chat template and default settings.
pub(in crate::engine) struct Frontend {
    pub text: Text,
    defaults: GenerationConfig,
    #[cfg(feature = "json-schema")]
    schemas: Schemas,
}

/// What is built from a request's settings alone, and so only once for prompts that have the same.
#[derive(Default)]
pub(crate) struct Common {
    stops: OnceCell<StopStrings>,
    #[cfg(feature = "json-schema")]
    guide: OnceCell<Guide>,
}

/// A request that only a full queue or a stopped engine can still refuse. A clone is another choice for the same
/// prompt, which costs no second rendering, tokenising or compiling.
#[derive(Clone)]
pub(crate) struct Prepared {
    pub ids: Vec<u32>,
    /// A chat as its template rendered it. Its end tells a reply's parser whether the model is already thinking.
    pub rendered: Option<std::sync::Arc<str>>,
    pub seed: Option<u64>,
    /// Names the call that it is one of several choices of. Those share a part of the batch.
    pub parent: Option<u64>,
    pub(in crate::engine) salt: Option<Salt>,
    /// In ascending order.
    pub(in crate::engine) stop_tokens: Vec<u32>,
    /// The length, prompt included, at which it ends.
    pub(in crate::engine) max_length: usize,
    /// `None` for a model without a tokenizer.
    pub(in crate::engine) text: Option<OutputText>,
    pub(in crate::engine) may_speculate: bool,
    /// How many alternatives go with the log-probability of each of the prompt's tokens, if those are wanted.
    pub(in crate::engine) prompt_logprobs: Option<usize>,
    sampling: Sampling,
    #[cfg(feature = "json-schema")]
    guide: Option<Guide>,
}

impl Frontend {
    pub fn load(checkpoint: &Checkpoint, requires_tokenizer: bool) -> Result<Self> {
        let text = Text::load(checkpoint, requires_tokenizer)?;
        Ok(Self {
            defaults: defaults(checkpoint, text.tokenizer()),
            text,
            #[cfg(feature = "json-schema")]
            schemas: Schemas::default(),
        })
    }

    /// The prompt must leave room in the context for `reserved` more tokens.
    pub fn prepare(&self, request: Request, limits: &Limits, reserved: usize, common: &Common) -> Result<Prepared> {
        let Request { prompt, settings } = request;
        settings.check_ids(limits.vocab_size)?;
        let mut sampling = settings.sampling(&self.defaults, limits.vocab_size)?;
        let stops = match common.stops.get() {
            Some(stops) => stops.clone(),
            None => StopStrings::new(
                &settings.stop_strings,
                if settings.ignore_eos { &[] } else { &self.defaults.stop_strings },
            )?,
        };
        common.stops.get_or_init(|| stops.clone());
        let Encoded { ids, rendered, decoder } = self.text.encode(prompt, !stops.is_empty())?;
        limits.check_prompt(&ids, reserved)?;
        let stop_tokens = settings.all_stop_tokens(&self.defaults);
        sampling.min_tokens = settings.min_tokens.unwrap_or_else(|| self.defaults.fewest_after(ids.len()));
        if sampling.min_tokens > 0 {
            sampling.stop_tokens.clone_from(&stop_tokens);
        }
        let prepared = Prepared {
            max_length: limits.max_length(ids.len(), settings.max_tokens, self.defaults.most_after(ids.len()))?,
            ids,
            rendered: rendered.map(Into::into),
            seed: settings.seed,
            parent: None,
            salt: settings.salt,
            stop_tokens,
            text: decoder.map(|decoder| OutputText::new(decoder, stops, &settings, sampling.min_tokens)),
            may_speculate: !settings.never_speculates && settings.prompt_logprobs.is_none(),
            prompt_logprobs: settings.prompt_logprobs.map(|count| count.min(limits.vocab_size)),
            sampling,
            #[cfg(feature = "json-schema")]
            guide: None,
        };
        #[cfg(feature = "json-schema")]
        if let Some(guide) = self.schemas.guide(&settings, &prepared, &self.text, limits.vocab_size, &common.guide)? {
            return Ok(Prepared { guide: Some(guide), may_speculate: false, ..prepared });
        }
        Ok(prepared)
    }

    /// Gives the error that submitting `request` would. A cache of no given size is taken to be large enough.
    pub fn precheck(&self, request: &Request, checkpoint: &Checkpoint, kv_blocks: Option<usize>) -> Result<()> {
        let (vocab_size, max_context) = (checkpoint.config().vocab_size, checkpoint.config().max_context);
        let limits = Limits { vocab_size, max_context, kv_blocks: kv_blocks.unwrap_or(MAX_COUNT) };
        // A prompt that is only scored may fill the context.
        self.prepare(request.clone(), &limits, usize::from(request.settings.max_tokens != Some(0)), &Common::default())
            .map(drop)
    }
}

/// The model's settings. A special token has no text, so a stop string that spells one becomes a stop token.
fn defaults(checkpoint: &Checkpoint, tokenizer: Option<&Tokenizer>) -> GenerationConfig {
    let mut defaults = checkpoint.generation().clone();
    for string in std::mem::take(&mut defaults.stop_strings) {
        let Some(tokenizer) = tokenizer else {
            tracing::warn!("the `stop_strings` of generation_config.json need a tokenizer, and are not applied");
            break;
        };
        match tokenizer.encode_chat(&string).as_deref() {
            Ok(&[id]) if tokenizer.is_special(id) && (id as usize) < checkpoint.config().vocab_size => {
                defaults.stop_tokens.push(id);
            }
            _ => defaults.stop_strings.push(string),
        }
    }
    defaults
}

impl Prepared {
    /// The most log-probabilities that its output can come with.
    #[cfg(feature = "serve")]
    pub fn most_logprobs(&self) -> usize {
        self.sampling.logprobs.map_or(0, |alternatives| (alternatives + 1) * (self.max_length - self.ids.len()))
    }

    /// The request's sampler, which takes its schema along.
    pub(in crate::engine) fn take_sampler(&mut self) -> Sampler {
        let sampler = Sampler::new(self.sampling.clone(), self.seed, &self.ids);
        #[cfg(feature = "json-schema")]
        if let Some(guide) = self.guide.take() {
            return sampler.constrained(Some(Box::new(guide)));
        }
        sampler.constrained(None)
    }
}
