//! The names of the families of models.

/// A family of models.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Architecture {
    /// Qwen3 with mixture-of-experts layers.
    Qwen3Moe,
    /// Dense Qwen3.
    Qwen3,
    /// Llama, and the models that share its layout.
    Llama,
    /// DeepSeek-V3 and R1, Kimi K2 and Moonlight.
    DeepseekV3,
    /// IBM's Granite 3 with mixture-of-experts layers.
    GraniteMoe,
}
