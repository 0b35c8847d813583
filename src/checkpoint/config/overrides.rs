//! Changes to a config that leave its file alone.

use serde_json::Value;

use crate::checkpoint::{DraftMethod, IntType};

/// What a user changes of `config.json` without editing it. Values are checked when the config is read.
///
/// ```
/// use ascend_llm::checkpoint::{Checkpoint, Overrides};
///
/// let checkpoint = Checkpoint::open_with("test-data/tiny-qwen3-moe", &Overrides::new().max_context(256))?;
/// assert_eq!(checkpoint.config().max_context, 256);
/// # Ok::<(), ascend_llm::checkpoint::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Overrides {
    pub(crate) rope_scaling: Option<Value>,
    pub(crate) max_context: Option<usize>,
    pub(crate) quantize: Option<IntType>,
    pub(crate) draft: Option<DraftMethod>,
}

impl Overrides {
    /// No changes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces `rope_scaling`. The config's `rope_theta` is kept, unless this has its own.
    pub fn rope_scaling(self, scaling: Value) -> Self {
        Self { rope_scaling: Some(scaling), ..self }
    }

    /// Lowers [`Config::max_context`](super::Config::max_context). It cannot raise it.
    pub fn max_context(self, tokens: usize) -> Self {
        Self { max_context: Some(tokens), ..self }
    }

    /// Quantises a float checkpoint's linear modules as they are loaded, to int8 or int4.
    pub fn quantize(self, int: IntType) -> Self {
        Self { quantize: Some(int), ..self }
    }

    /// Opens, checks and loads this method's draft head with the model. By default there is none.
    pub fn draft_method(self, method: DraftMethod) -> Self {
        Self { draft: Some(method), ..self }
    }
}
