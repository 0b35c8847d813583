//! Models as people download them: config, weights, tokenizer and chat template. Nothing here touches a device.
//!
//! [`locate`] turns a folder or a hub id into a folder, and [`Checkpoint::open`] reads and checks it. What
//! transformers would compute from the files is what they are taken to mean. An option or a tensor that would
//! change the result is either applied or refused by name, and one that is known to play no part is skipped.
//!
//! ```
//! use ascend_llm::checkpoint::{self, ChatOptions, Checkpoint, Message};
//!
//! let checkpoint = Checkpoint::open(checkpoint::locate("test-data/tiny-qwen3-moe")?)?;
//! let (template, tokenizer) = (checkpoint.chat_template()?, checkpoint.tokenizer()?);
//! let ids = template.encode(&tokenizer, &[Message::user("Hello!")], &ChatOptions::new())?;
//! assert!(ids.len() < checkpoint.config().max_context);
//! # Ok::<(), checkpoint::Error>(())
//! ```

mod chat;
mod config;
pub(crate) mod draft;
mod error;
mod family;
mod files;
mod float;
mod generation;
mod json;
mod locate;
mod module;
pub(crate) mod quant;
mod quantize;
mod reconcile;
mod rope;
mod spare;
pub(crate) mod spec;
mod tokenizer;
#[cfg(feature = "tensor-files")]
pub(crate) mod torch;
mod weights;

use std::path::{Path, PathBuf};

pub use chat::{ChatOptions, ChatTemplate, Message};
pub use config::{Architecture, Config, LatentConfig, LinearConfig, MoeConfig, Overrides, Router};
pub use draft::DraftMethod;
pub use error::{Error, Result};
pub(crate) use files::{LFS_POINTER_START, read_text};
pub use float::FloatType;
pub use generation::GenerationConfig;
pub(crate) use locate::locate_config;
pub use locate::{locate, locate_draft_model, locate_with_progress};
pub use quant::IntType;
pub use quantize::Quantization;
pub use rope::RopeConfig;
pub use tokenizer::{StreamDecoder, Tokenizer};
pub(crate) use weights::read_header;
pub use weights::{StoredTensor, Weights};

/// A model folder whose config and weights are known to agree.
///
/// ```
/// let checkpoint = ascend_llm::checkpoint::Checkpoint::open("test-data/tiny-qwen3-moe")?;
/// assert_eq!(checkpoint.config().num_layers, 4);
/// assert!(checkpoint.has_tokenizer());
/// # Ok::<(), ascend_llm::checkpoint::Error>(())
/// ```
#[derive(Debug)]
pub struct Checkpoint {
    dir: PathBuf,
    overrides: Overrides,
    config: Config,
    generation: GenerationConfig,
    weights: Weights,
    float_type: FloatType,
    eagle3: Option<Box<Self>>,
}

impl Checkpoint {
    /// Reads the configs and the weights' headers, and checks every tensor's name, shape and type.
    ///
    /// No tensor is read, with two exceptions. A head that is tied to the embedding but stored anyway is compared
    /// with it. If they differ, the stored head is used, as in transformers, and [`config`](Self::config) shows no tie.
    /// And a bias that a quantiser has added is dropped if it is all zeros.
    ///
    /// # Errors
    /// If a file is missing or damaged, the model is not supported, or a tensor is missing, misshapen or unused.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(dir, &Overrides::default())
    }

    /// As [`open`](Self::open), with changes to the config.
    ///
    /// # Errors
    /// Also if an override is invalid, or asks for more context than the model has, or if the draft head that it
    /// names cannot be found, is of a kind that is not supported or was made for another model.
    pub fn open_with(dir: impl AsRef<Path>, overrides: &Overrides) -> Result<Self> {
        match Self::open_exactly(dir.as_ref(), overrides) {
            // A layer that nobody asked for must not keep its model from running.
            Err(error) if overrides.draft == Some(DraftMethod::Auto) => {
                let plain = Self::open_exactly(dir.as_ref(), &overrides.clone().draft_method(DraftMethod::Lookup))?;
                tracing::warn!("the model's MTP layer is left out: {error}");
                Ok(plain)
            }
            opened => opened,
        }
    }

    fn open_exactly(dir: &Path, overrides: &Overrides) -> Result<Self> {
        let config_path = dir.join(files::CONFIG);
        if !files::is_present(&config_path) {
            return Err(match weights::explain_missing_weights(dir) {
                other_format @ Error::Unsupported { .. } => other_format,
                _ => Error::missing_file(&config_path, "give the folder that holds the model's config and weights"),
            });
        }
        let mut config = Config::read(&config_path, overrides)?;
        let generation = GenerationConfig::read(dir, &config)?;
        let mut weights = Weights::open(dir)?;
        config.settle_mtp(overrides, dir, &weights)?;
        let stored_type = reconcile::reconcile(&mut config, &mut weights)?;
        let float_type = config.compute_type(stored_type);
        Self { dir: dir.into(), overrides: overrides.clone(), config, generation, weights, float_type, eagle3: None }
            .with_draft_head()
    }

    /// A model's settings alone, for a device that computes nothing. `model` is as for `locate_config`.
    pub(crate) fn without_weights(model: &Path, overrides: &Overrides) -> Result<Self> {
        let path = locate_config(model)?;
        let (config, dir) = (Config::read(&path, overrides)?, path.with_file_name(""));
        let (generation, float_type) = (GenerationConfig::read(&dir, &config)?, config.compute_type(config.dtype));
        Ok(Self {
            dir,
            overrides: overrides.clone(),
            config,
            generation,
            weights: Weights::none(),
            float_type,
            eagle3: None,
        })
    }

    pub(crate) fn has_weights(&self) -> bool {
        self.weights.names().len() > 0
    }

    /// The folder that was opened.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn overrides(&self) -> &Overrides {
        &self.overrides
    }

    /// The model's dimensions and options.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// For planting faults that no `config.json` can express.
    #[cfg(test)]
    pub(crate) fn config_mut(&mut self) -> &mut Config {
        &mut self.config
    }

    /// The model's defaults for sampling and stopping.
    pub fn generation(&self) -> &GenerationConfig {
        &self.generation
    }

    /// The tensors that the model uses. A tied matrix is there once, as `model.embed_tokens.weight`.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// The type that the model computes in: bf16 or f16.
    pub(crate) fn float_type(&self) -> FloatType {
        self.float_type
    }

    /// Whether the folder has a tokenizer. Without one, a model can still be run on token ids.
    pub fn has_tokenizer(&self) -> bool {
        files::is_present(&self.dir.join(files::TOKENIZER))
    }

    /// Loads the tokenizer. Each call reads its files again, so keep the result.
    ///
    /// # Errors
    /// Those of [`Tokenizer::from_dir`].
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::from_dir(&self.dir)
    }

    /// Loads the chat template. Each call compiles it again, so keep the result.
    ///
    /// # Errors
    /// Those of [`ChatTemplate::from_dir`].
    pub fn chat_template(&self) -> Result<ChatTemplate> {
        ChatTemplate::from_dir(&self.dir)
    }
}
