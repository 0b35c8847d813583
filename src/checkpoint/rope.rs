//! The rotary position embedding's options, and the frequencies that follow from them.

use std::f64::consts::TAU;

use serde_json::Value;

use super::Result;
use super::config::MAX_CONTEXT;
use super::json::Object;

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
/// Any type of RoPE may have these. The last three only tell how the model was trained, unless the type reads them.
const COMMON_KEYS: [&str; 7] = [
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    ORIGINAL_CONTEXT,
    "max_position_embeddings",
    "finetuned",
];
const SCALING_KEYS: [&str; 12] = [
    "factor",
    "attention_factor",
    "attn_factor",
    "apply_yarn_scaling",
    "extrapolation_factor",
    "mscale",
    "mscale_all_dim",
    "beta_fast",
    "beta_slow",
    "truncate",
    "low_freq_factor",
    "high_freq_factor",
];
/// These give parts of a head to an image's three axes. A text token has one position on all three.
const MULTIMODAL_KEYS: [&str; 2] = ["mrope_section", "mrope_interleaved"];
const MAX_FACTOR: f64 = 1e6;

/// How positions become rotations of a head's element pairs.
///
/// ```
/// let config = ascend_llm::checkpoint::Config::from_file("test-data/tiny-qwen3-moe/config.json")?;
/// assert_eq!(config.rope.inverse_frequencies().len(), config.head_dim / 2);
/// # Ok::<(), ascend_llm::checkpoint::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RopeConfig {
    /// The base of the frequencies.
    pub theta: f64,
    /// The share of a head that is rotated, and the elements that it comes to.
    part: f64,
    dim: usize,
    scaling: Scaling,
}

#[derive(Debug, Clone, PartialEq)]
enum Scaling {
    None,
    Linear { factor: f64 },
    Yarn(Yarn),
    Llama3(Llama3),
}

#[derive(Debug, Clone, PartialEq)]
struct Yarn {
    factor: f64,
    original_context: usize,
    attention_factor: f64,
    score_factor: f64,
    beta_fast: f64,
    beta_slow: f64,
    truncate: bool,
    extrapolation_factor: f64,
}

#[derive(Debug, Clone, PartialEq)]
struct Llama3 {
    factor: f64,
    original_context: usize,
    low_freq_factor: f64,
    high_freq_factor: f64,
}

impl RopeConfig {
    /// Radians per position for each of a head's [`rotary_dim`](super::Config::rotary_dim)` / 2` pairs.
    ///
    /// The steps round to f32 where transformers' do, because a position multiplies any difference.
    pub fn inverse_frequencies(&self) -> Vec<f32> {
        let frequency = |pair: usize| {
            let exponent = (2 * pair) as f32 / self.dim as f32;
            let positions_per_radian = f64::from(self.theta as f32).powf(exponent.into()) as f32;
            let unscaled = positions_per_radian.recip();
            match &self.scaling {
                Scaling::None => unscaled,
                Scaling::Linear { factor } => unscaled / *factor as f32,
                Scaling::Yarn(yarn) => {
                    let kept = (1.0 - yarn.ramp(pair, self.dim, self.theta)) * yarn.extrapolation_factor as f32;
                    (yarn.factor as f32 * positions_per_radian).recip() * (1.0 - kept) + unscaled * kept
                }
                Scaling::Llama3(llama3) => llama3.scale(unscaled),
            }
        };
        (0..self.dim / 2).map(frequency).collect()
    }

    /// What both cos and sin are multiplied by, at every position. It is 1 except with YaRN.
    pub fn attention_factor(&self) -> f32 {
        match &self.scaling {
            Scaling::Yarn(yarn) => yarn.attention_factor as f32,
            _ => 1.0,
        }
    }

    /// What latent attention multiplies its scores by, rotated or not. It is 1 except with YaRN's `mscale_all_dim`.
    pub(crate) fn latent_score_factor(&self) -> f64 {
        match &self.scaling {
            Scaling::Yarn(yarn) => yarn.score_factor,
            _ => 1.0,
        }
    }

    /// The context that YaRN reaches, which `max_position_embeddings` does not show. Zero without YaRN.
    pub(super) fn extended_context(&self) -> usize {
        match &self.scaling {
            Scaling::Yarn(yarn) => (yarn.factor * yarn.original_context as f64) as usize,
            _ => 0,
        }
    }

    pub(super) fn rotated_of(&self, head_dim: usize) -> usize {
        (head_dim as f64 * self.part) as usize
    }

    /// A `replacement` stands in for the config's scaling. Only a family with a `default_part` may rotate less than the
    /// whole head.
    pub(super) fn parse(
        config: &Object,
        replacement: Option<&Value>,
        head_dim: usize,
        default_part: Option<f64>,
        max_positions: usize,
    ) -> Result<Self> {
        let (scaling, parameters) = (config.object("rope_scaling")?, config.object("rope_parameters")?);
        if let Some((kind, _)) = parameters.entries().find(|(_, value)| value.is_object()) {
            return Err(parameters.unsupported(kind, "give one RoPE for all layers"));
        }
        let stored = if scaling.entries().next().is_some() { &scaling } else { &parameters };
        let replacement = replacement.map(|value| Object::from_flag("--rope-scaling", value)).transpose()?;
        let block = replacement.as_ref().unwrap_or(stored);
        // transformers 5 writes theta into `rope_parameters`, and it must outlive that block's replacement.
        let holder = |key: &str| {
            let holders = [block, stored, config, &parameters].map(|holder| holder.get(key).map(|_| holder));
            holders.into_iter().flatten().next().unwrap_or(config)
        };

        let key = "partial_rotary_factor";
        let part = holder(key).number(key, 0.0..=1.0)?.or(default_part).unwrap_or(1.0);
        if part != 1.0 && default_part.is_none() {
            return Err(holder(key).unsupported(key, "RoPE must rotate the whole head"));
        }
        let dim = (head_dim as f64 * part) as usize;
        if dim == 0 || !dim.is_multiple_of(2) {
            let expected = format!("a share of `head_dim` ({head_dim}) that is a positive even number of elements");
            return Err(holder(key).bad_value(key, expected));
        }
        let theta = holder("rope_theta").number("rope_theta", 1.001..=1e30)?.unwrap_or(10_000.0);

        // Unlike theta, the outer value wins here.
        let original_context = || -> Result<usize> {
            let inner = block.count(ORIGINAL_CONTEXT, 1..=MAX_CONTEXT)?;
            Ok(config.count(ORIGINAL_CONTEXT, 1..=MAX_CONTEXT)?.or(inner).unwrap_or(max_positions))
        };
        let type_key = block.spelling("rope_type", "type");
        let scaling = match block.text(type_key)?.unwrap_or("default") {
            "default" => Scaling::None,
            "linear" => Scaling::Linear { factor: required(block, "factor")? },
            "yarn" => Scaling::Yarn(Yarn::parse(block, original_context()?, max_positions)?),
            "llama3" => Scaling::Llama3(Llama3::parse(block, original_context()?)?),
            _ => return Err(block.unsupported(type_key, "the RoPE type must be default, linear, yarn or llama3")),
        };
        // Another type's options are left from an edit, and play no part. With no scaling they show a forgotten type.
        let is_known = |key: &str, value: &Value| match scaling {
            _ if COMMON_KEYS.contains(&key) => true,
            _ if MULTIMODAL_KEYS.contains(&key) => default_part.is_some(),
            Scaling::None => key == "factor" && value == 1.0,
            _ => SCALING_KEYS.contains(&key),
        };
        if let Some((key, _)) = block.entries().find(|(key, value)| !is_known(key, value)) {
            return Err(block.unsupported(key, "this `rope_type` has no such option: correct the type or the key"));
        }
        Ok(Self { theta, part, dim, scaling })
    }
}

impl Yarn {
    fn parse(block: &Object, original_context: usize, max_positions: usize) -> Result<Self> {
        let factor = match block.is_null("factor") {
            true => max_positions as f64 / original_context as f64,
            false => required(block, "factor")?,
        };
        // transformers takes a zero for an absent value.
        let nonzero = |key| block.number(key, 0.0..=MAX_FACTOR).map(|value| value.filter(|value| *value != 0.0));
        let magnitude = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
        let implied = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(rotary), Some(all)) => magnitude(rotary) / magnitude(all),
            // This key, `attn_factor` and `extrapolation_factor` are read as in vLLM. transformers ignores them.
            _ if block.flag("apply_yarn_scaling")? == Some(false) => 1.0,
            _ => magnitude(1.0),
        };
        let implied = implied * block.number("attn_factor", 1e-3..=1e3)?.unwrap_or(1.0);
        Ok(Self {
            factor,
            original_context,
            attention_factor: block.number("attention_factor", 1e-3..=1e3)?.unwrap_or(implied),
            score_factor: nonzero("mscale_all_dim")?.map_or(1.0, |all| magnitude(all).powi(2)),
            beta_fast: nonzero("beta_fast")?.unwrap_or(32.0),
            beta_slow: nonzero("beta_slow")?.unwrap_or(1.0),
            truncate: block.flag("truncate")?.unwrap_or(true),
            extrapolation_factor: block.number("extrapolation_factor", 0.0..=1.0)?.unwrap_or(1.0),
        })
    }

    /// 0 for a fast pair, which keeps its frequency, rising to 1 for a slow one, which is slowed by `factor`.
    fn ramp(&self, pair: usize, dim: usize, theta: f64) -> f32 {
        let pair_making =
            |turns: f64| dim as f64 * (self.original_context as f64 / (turns * TAU)).ln() / (2.0 * theta.ln());
        let (mut low, mut high) = (pair_making(self.beta_fast), pair_making(self.beta_slow));
        if self.truncate {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(dim as f64 - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        ((pair as f32 - low as f32) / span as f32).clamp(0.0, 1.0)
    }
}

impl Llama3 {
    fn parse(block: &Object, original_context: usize) -> Result<Self> {
        let low_freq_factor = required(block, "low_freq_factor")?;
        let high_freq_factor = required(block, "high_freq_factor")?;
        if high_freq_factor < low_freq_factor {
            return Err(block.bad_value("high_freq_factor", format!("at least `low_freq_factor` ({low_freq_factor})")));
        }
        Ok(Self { factor: required(block, "factor")?, original_context, low_freq_factor, high_freq_factor })
    }

    /// Slows the pairs that make few turns over the original context, and blends those in between.
    fn scale(&self, frequency: f32) -> f32 {
        let wavelength = frequency.recip() * TAU as f32;
        let turns = wavelength.recip() * self.original_context as f32;
        let (low, high) = (self.low_freq_factor as f32, self.high_freq_factor as f32);
        let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
        (1.0 - kept) * frequency / self.factor as f32 + kept * frequency
    }
}

fn required(block: &Object, key: &str) -> Result<f64> {
    block.number(key, 1e-3..=MAX_FACTOR)?.ok_or_else(|| block.bad_value(key, "given for this `rope_type`"))
}
