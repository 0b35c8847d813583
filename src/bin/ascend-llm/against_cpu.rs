//! `ascend-llm validate --against cpu`

use std::ops::RangeInclusive;
use std::path::PathBuf;

use ascend_llm::acl::Device;
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::validate::AgainstCpu;
use serde_json::json;

use crate::args::token_id;
use crate::output::print;
use crate::{Error, Result};

#[derive(clap::Args)]
#[command(next_help_heading = "Without a dump")]
pub struct CpuArgs {
    /// Compare each operator call with the CPU device; --json then has passed, operators and first_disagreement
    #[arg(long, value_parser = ["cpu"], conflicts_with_all = ["golden", "tolerance", "report", "save"])]
    against: Option<String>,
    /// The prompt, whose last token is run as a decode step [default: a short sentence]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The prompt as token ids
    #[arg(long, value_name = "1,2,3", conflicts_with = "prompt", value_delimiter = ',', value_parser = token_id)]
    prompt_ids: Vec<u32>,
    /// Where to save the first call that disagrees, for `doctor --cases`
    #[arg(long, value_name = "FILE", default_value = "ascend-llm-case.safetensors")]
    save_case: PathBuf,
}

pub fn run(
    args: &CpuArgs,
    checkpoint: &Checkpoint,
    device: &Device,
    layers: &[RangeInclusive<usize>],
    json: bool,
) -> Result {
    let mut comparison = AgainstCpu::new().save_case(&args.save_case);
    if let Some(text) = &args.prompt {
        comparison = comparison.prompt(text);
    }
    if !args.prompt_ids.is_empty() {
        comparison = comparison.prompt_ids(args.prompt_ids.clone());
    }
    if !layers.is_empty() {
        comparison = comparison.layers(layers.iter().cloned().flatten());
    }
    let agreement = comparison.run(checkpoint, device)?;
    let printed = if json { print(format_args!("{}\n", json!(agreement))) } else { print(&agreement) };
    agreement.first_disagreement.map_or(printed, |first| Err(Error::Invalidated(first.module)))
}
