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
    /// Qwen3-Next, in which most layers are gated DeltaNet.
    Qwen3Next,
    /// The text model of Qwen3.5 to 3.8 with mixture-of-experts layers.
    Qwen35Moe,
    /// The text model of dense Qwen3.5 and later.
    Qwen35,
}
