//! Draft heads, which guess a model's next tokens from its hidden states: the MTP layer in its own files, or an EAGLE3
//! head from a folder of its own. The model is then called the head's target.

mod eagle3;
mod mtp;
mod weights;

use std::path::{Path, PathBuf};

pub(crate) use eagle3::{Eagle3Config, Eagle3Spec};
pub(crate) use mtp::MtpSpec;
pub(super) use weights::TOKEN_OFFSETS;

use super::{Checkpoint, Config, Error, Overrides, Result, Weights, locate_config, locate_draft_model};

/// Where speculation gets its drafts.
///
/// ```
/// use ascend_llm::{DraftMethod, Engine};
///
/// let built = Engine::builder("test-data/tiny-qwen3-moe").draft_method(DraftMethod::Mtp).build();
/// assert!(built.unwrap_err().to_string().contains("no MTP layer"));
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum DraftMethod {
    /// The model's MTP layer if its files hold a usable one and the device has room for it, and else lookup.
    Auto,
    /// What followed the same tokens earlier in the request. It needs no weights.
    Lookup,
    /// The multi-token prediction layer in the model's own files.
    Mtp,
    /// The EAGLE3 head in this folder, or of this hub id.
    Eagle3(PathBuf),
}

/// The head that is loaded with a model.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum DraftConfig {
    Mtp,
    Eagle3(Box<Eagle3Config>),
}

impl Config {
    pub(crate) fn eagle3(&self) -> Option<&Eagle3Config> {
        if let Some(DraftConfig::Eagle3(head)) = &self.draft { Some(head) } else { None }
    }

    /// The kind of draft head that is loaded with the model, in a word.
    pub(crate) fn draft_name(&self) -> &'static str {
        match self.draft {
            None => "none",
            Some(DraftConfig::Mtp) => "MTP",
            Some(DraftConfig::Eagle3(_)) => "EAGLE3",
        }
    }

    /// Where the model's folder holds the matrix by which its residual stream is rotated, if it is.
    pub(super) fn rotation_file(&self) -> Option<&str> {
        self.quantization.as_ref()?.rotation_file()
    }

    /// The head that `method` gives the model whose config is at `path`, as far as configs tell.
    pub(super) fn choose_draft(&self, path: &Path, method: &DraftMethod) -> Result<Option<DraftConfig>> {
        let obstacle = match method {
            DraftMethod::Lookup => return Ok(None),
            DraftMethod::Eagle3(head) => {
                return Ok(Some(DraftConfig::Eagle3(Eagle3Config::read(&locate_config(head)?, self)?.into())));
            }
            _ if self.prediction_layers == 0 => no_mtp_layer(path),
            _ if self.rotation_file().is_some() => {
                Error::unsupported(path, "the MTP layer of a rotated (QuaRot) model", OTHER_METHODS)
            }
            _ => return Ok(Some(DraftConfig::Mtp)),
        };
        if *method == DraftMethod::Auto { Ok(None) } else { Err(obstacle) }
    }

    /// Gives up an MTP layer that the config promises and the files lack, as those do that transformers has saved.
    pub(super) fn settle_mtp(&mut self, overrides: &Overrides, dir: &Path, weights: &Weights) -> Result<()> {
        if self.mtp().is_some_and(|mtp| !weights.contains(&mtp.input_norms[0].weight_name())) {
            if overrides.draft != Some(DraftMethod::Auto) {
                return Err(no_mtp_layer(dir));
            }
            self.draft = None;
        }
        Ok(())
    }
}

const OTHER_METHODS: &str = "use --draft-model with an EAGLE3 head, or --draft-method lookup";

fn no_mtp_layer(path: &Path) -> Error {
    Error::bad_file(path, "is of a model with no MTP layer", OTHER_METHODS)
}

impl Checkpoint {
    /// Opens the EAGLE3 head that the overrides name, if they do, and leaves in them what a reload is to open.
    ///
    /// A reload keeps the running head unless the new files hold an MTP layer for it, since trainers save none.
    pub(super) fn with_draft_head(mut self) -> Result<Self> {
        let next = if self.config.draft == Some(DraftConfig::Mtp) { DraftMethod::Auto } else { DraftMethod::Lookup };
        if let Some(DraftMethod::Eagle3(head)) = self.overrides.draft.replace(next)
            && let Some(mut config) = self.config.eagle3().cloned()
        {
            let dir = locate_draft_model(head, |_, _| {})?;
            let weights = weights::open(&dir, &mut config, &self)?;
            let (overrides, generation) = (Overrides::default(), self.generation.clone());
            let (layer, float_type) = (config.layer.clone(), self.float_type);
            let head = Self { dir, overrides, config: layer, generation, weights, float_type, eagle3: None };
            self.eagle3 = Some(head.into());
            self.config.draft = Some(DraftConfig::Eagle3(config.into()));
        }
        Ok(self)
    }

    /// The files of the model's EAGLE3 head.
    pub(crate) fn eagle3(&self) -> Option<&Self> {
        self.eagle3.as_deref()
    }
}
