//! `ascend-llm validate --against cpu`

use std::path::PathBuf;

use ascend_llm::acl::Device;
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::validate::AgainstCpu;
use serde_json::json;

use crate::output::print;
use crate::{Error, Result};

#[derive(clap::Args)]
#[command(next_help_heading = "Without a dump")]
pub struct CpuArgs {
    /// Compare each operator call with the CPU device; --json then has passed, operators and first_disagreement
    #[arg(long, value_parser = ["cpu"], conflicts_with_all = ["golden", "tolerance", "report", "save"])]
    against: Option<String>,
    /// Where to save the first call that disagrees, for `doctor --cases`; a name that is taken gets a number
    #[arg(long, value_name = "FILE", default_value = "ascend-llm-case.safetensors")]
    save_case: PathBuf,
}

pub fn run(args: &CpuArgs, comparison: AgainstCpu, checkpoint: &Checkpoint, device: &Device, json: bool) -> Result {
    let agreement = comparison.save_case(&args.save_case).run(checkpoint, device)?;
    let printed = if json { print(format_args!("{}\n", json!(agreement))) } else { print(&agreement) };
    agreement.first_disagreement.map_or(printed, |first| Err(Error::Invalidated(first.module)))
}
