//! Flags that several commands share. Ranges are checked here too, so that a typo does not cost a model load.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use ascend_llm::{DeviceSpec, Message, Request};
use clap::ArgGroup;

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A model folder, or a Hugging Face id such as Qwen/Qwen3-30B-A3B
    #[arg(long, value_name = "DIR_OR_HUB_ID")]
    pub model: PathBuf,
    /// cpu or npu:N [default: an NPU if there is one, else the CPU]
    #[arg(long)]
    pub device: Option<DeviceSpec>,
    /// Threads that the CPU device computes with [default: one per core]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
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
    chat: bool,
}

impl PromptArgs {
    pub fn request(&self) -> Request {
        match &self.prompt {
            Some(text) if self.chat => Request::chat([Message::user(text)]),
            Some(text) => Request::text(text),
            None => Request::ids(self.prompt_ids.clone()),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (defaults come from the model's generation_config.json)")]
pub struct SamplingArgs {
    /// Generate at most this many tokens
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    max_tokens: Option<usize>,
    /// Divide the logits by this; 0 is greedy
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = temperature)]
    temperature: Option<f32>,
    /// Sample among the K likeliest tokens; 0 is off
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    top_k: Option<usize>,
    /// Sample among the likeliest tokens that hold this share of the probability; 1 is off
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = top_p)]
    top_p: Option<f32>,
    /// Make sampling repeatable
    #[arg(long, value_name = "S", allow_negative_numbers = true)]
    seed: Option<u64>,
}

impl SamplingArgs {
    pub fn apply(&self, request: Request) -> Request {
        let request = self.max_tokens.into_iter().fold(request, Request::max_tokens);
        let request = self.temperature.into_iter().fold(request, Request::temperature);
        let request = self.top_k.into_iter().fold(request, Request::top_k);
        let request = self.top_p.into_iter().fold(request, Request::top_p);
        self.seed.into_iter().fold(request, Request::seed)
    }
}

pub fn token_id(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().map_err(|_| "must be token ids separated by commas, such as 1,2,3")
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..f32::INFINITY).contains(value)).ok_or("must be a number, 0 (greedy) or more")
}

fn top_p(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|&value| value > 0.0 && value <= 1.0).ok_or("must be a number above 0 and at most 1")
}
