//! Flags that several commands share.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use ascend_llm::checkpoint::{IntType, Overrides};
use ascend_llm::{DeviceSpec, DraftMethod, EngineBuilder, Message, Request};
use clap::ArgGroup;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::Value;

/// For the commands that take many requests.
pub const DEFAULT_MAX_BATCH: usize = 256;

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A model folder, or a Hugging Face id such as Qwen/Qwen3-30B-A3B
    #[arg(long, value_name = "DIR_OR_HUB_ID")]
    pub model: PathBuf,
    /// cpu, npu:N, or one NPU for each rank as in npu:4,5,6,7 [default: NPUs if CANN is installed, else the CPU]
    #[arg(long, value_parser = |text: &str| DeviceSpec::parse_list(text).map(DeviceList))]
    pub device: Option<DeviceList>,
    /// Split the model over N devices [default: as many as --device lists or the launcher started, else 1]
    #[arg(long, value_name = "N", alias = "tensor-parallel-size")]
    pub tp: Option<NonZeroUsize>,
    /// Give each device whole experts, instead of a slice of every expert
    #[arg(long, alias = "enable-expert-parallel")]
    pub expert_parallel: bool,
    /// Use CANN's and HCCL's repeatable modes, which can be slower
    #[arg(long)]
    pub deterministic: bool,
    /// Let each card's thread run on any core, instead of on some near its card
    #[arg(long)]
    pub no_pin_threads: bool,
    /// Threads that the CPU device computes with [default: one per core]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// The most tokens in a request, prompt and output together [default: the model's context]
    #[arg(long, value_name = "N")]
    pub max_model_len: Option<NonZeroUsize>,
    /// Use this in place of config.json's rope_scaling, for example to extend the context with YaRN
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub rope_scaling: Option<Value>,
    /// Quantise a float checkpoint while loading it; a quantised one is recognised without this
    #[arg(long, value_name = "TYPE", value_parser = int_type())]
    pub quantize: Option<IntType>,
    #[command(flatten)]
    pub draft: DraftArgs,
}

#[derive(clap::Args)]
pub struct DraftArgs {
    /// Guess up to N tokens a step, and check them in one pass; 0 is off [default: 3 with a --draft flag, else 0]
    #[arg(long, value_name = "N")]
    speculate: Option<usize>,
    /// Guess with this EAGLE3 head, a folder or a Hugging Face id
    #[arg(long, value_name = "DIR_OR_HUB_ID")]
    draft_model: Option<PathBuf>,
    /// Guess with the model's own MTP layer, or by lookup in the request's text [default: mtp if the model has one]
    #[arg(long, value_name = "METHOD", conflicts_with = "draft_model", value_parser = ["mtp", "lookup"])]
    draft_method: Option<String>,
}

impl DraftArgs {
    /// The head's name, unless speculation is off.
    pub fn head(&self) -> Option<&Path> {
        self.draft_model.as_deref().filter(|_| self.is_on())
    }

    fn method(&self) -> Option<DraftMethod> {
        let named = |name| if name == "mtp" { DraftMethod::Mtp } else { DraftMethod::Lookup };
        self.draft_model.clone().map(DraftMethod::Eagle3).or(self.draft_method.as_deref().map(named))
    }

    pub fn apply(&self, mut builder: EngineBuilder) -> EngineBuilder {
        if let Some(tokens) = self.speculate {
            builder = builder.speculate(tokens);
        }
        if let Some(method) = self.method() {
            builder = builder.draft_method(method);
        }
        builder
    }

    /// The name of each flag, with its value if it was given.
    pub fn flags(&self) -> [(&'static str, Option<String>); 3] {
        [
            ("speculate", self.speculate.map(|tokens| tokens.to_string())),
            ("draft-model", self.draft_model.as_ref().map(|head| head.to_string_lossy().into())),
            ("draft-method", self.draft_method.clone()),
        ]
    }

    pub fn is_on(&self) -> bool {
        self.speculate.map_or(self.method().is_some(), |tokens| tokens > 0)
    }

    /// For a command that opens the model without an engine.
    pub fn add_to(&self, overrides: Overrides) -> Overrides {
        if self.is_on() { overrides.draft_method(self.method().unwrap_or(DraftMethod::Auto)) } else { overrides }
    }
}

#[derive(Clone)]
pub struct DeviceList(Vec<DeviceSpec>);

impl ModelArgs {
    pub fn devices(&self) -> &[DeviceSpec] {
        self.device.as_ref().map_or(&[DeviceSpec::Auto], |list| &list.0)
    }

    /// How many ranks there are when this process drives them all.
    pub fn ranks(&self) -> usize {
        self.tp.map_or(self.devices().len(), NonZeroUsize::get)
    }

    pub fn overrides(&self) -> Overrides {
        overrides(self.max_model_len, self.rope_scaling.as_ref(), self.quantize)
    }
}

#[derive(clap::Args)]
pub struct EngineArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub sizing: SizingArgs,
    /// Compute every prompt in full, even if an earlier one began the same
    #[arg(long, alias = "no-enable-prefix-caching")]
    pub no_prefix_cache: bool,
    /// Launch every operator from the host, instead of replaying decode steps as graphs
    #[arg(long, alias = "enforce-eager")]
    pub eager: bool,
}

#[derive(clap::Args)]
pub struct SizingArgs {
    /// The most requests that run at once [default: 256 for serve, plan and --input, else 1]
    #[arg(long, value_name = "N", alias = "max-num-seqs")]
    pub max_batch: Option<NonZeroUsize>,
    /// The most tokens in one step; longer prompts run in chunks [default: 2048, or up to 8192 for a prompt alone on an NPU]
    #[arg(long, value_name = "N", alias = "max-num-batched-tokens")]
    pub max_step_tokens: Option<NonZeroUsize>,
    /// The size of the KV cache, in blocks of 128 tokens [default: from free memory]
    #[arg(long, value_name = "N")]
    pub kv_blocks: Option<NonZeroUsize>,
    /// The share of the memory left by the weights that activations and the KV cache may take [default: 0.9]
    #[arg(long, value_name = "SHARE", conflicts_with = "kv_blocks")]
    pub memory_utilization: Option<f64>,
}

impl SizingArgs {
    pub fn apply(&self, mut builder: EngineBuilder) -> EngineBuilder {
        if let Some(requests) = self.max_batch {
            builder = builder.max_batch(requests.get());
        }
        if let Some(tokens) = self.max_step_tokens {
            builder = builder.max_step_tokens(tokens.get());
        }
        if let Some(blocks) = self.kv_blocks {
            builder = builder.kv_blocks(blocks.get());
        }
        if let Some(share) = self.memory_utilization {
            builder = builder.memory_utilization(share);
        }
        builder
    }
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("source").required(true))]
pub struct PromptArgs {
    /// The prompt, taken as it stands
    #[arg(long, value_name = "TEXT", group = "source", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The prompt as token ids, which needs no tokenizer
    #[arg(long, value_name = "1,2,3", group = "source", value_delimiter = ',', value_parser = token_id)]
    prompt_ids: Vec<u32>,
    /// Send the prompt through the model's chat template, as a user's message
    #[arg(long, conflicts_with = "prompt_ids")]
    pub chat: bool,
}

impl PromptArgs {
    pub fn is_text(&self) -> bool {
        self.prompt.is_some()
    }

    pub fn request(&self) -> Request {
        match &self.prompt {
            Some(text) if self.chat => Request::chat([Message::user(text)]),
            Some(text) => Request::text(text),
            None => Request::ids(self.prompt_ids.clone()),
        }
    }
}

fn overrides(context: Option<NonZeroUsize>, rope_scaling: Option<&Value>, quantize: Option<IntType>) -> Overrides {
    let mut overrides = Overrides::new();
    if let Some(tokens) = context {
        overrides = overrides.max_context(tokens.get());
    }
    if let Some(scaling) = rope_scaling {
        overrides = overrides.rope_scaling(scaling.clone());
    }
    if let Some(int_type) = quantize {
        overrides = overrides.quantize(int_type);
    }
    overrides
}

pub fn token_id(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().map_err(|_| "must be token ids separated by commas, such as 1,2,3")
}

pub fn int_type() -> impl TypedValueParser<Value = IntType> {
    PossibleValuesParser::new(["int8", "int4"]).map(|name| if name == "int8" { IntType::Int8 } else { IntType::Int4 })
}

pub fn json_object(text: &str) -> Result<Value, &'static str> {
    let example = r#"must be a JSON object, such as '{"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}'"#;
    serde_json::from_str(text).ok().filter(Value::is_object).ok_or(example)
}
