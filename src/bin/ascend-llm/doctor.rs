//! `ascend-llm doctor`

use std::path::PathBuf;

use ascend_llm::DeviceSpec;
use ascend_llm::checkpoint::Config;
use ascend_llm::doctor::Doctor;
use serde_json::json;

use crate::output::print;
use crate::{Error, Result};

/// An alias, so that clap takes the list as one value.
type DeviceList = Vec<DeviceSpec>;

#[derive(clap::Args)]
pub struct Args {
    /// cpu, npu:N, or a list such as npu:4,5,6,7 to test collectives across [default: the visible NPUs, else the CPU]
    #[arg(long, value_parser = DeviceSpec::parse_list)]
    device: Option<DeviceList>,
    /// Choose operators for the model in this folder, of which only config.json is read [default: Qwen3-30B-A3B]
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
    /// Run the operator cases in this folder, or this one file, in place of the built-in ones
    #[arg(long, value_name = "DIR")]
    cases: Option<PathBuf>,
    /// Print the report as one object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result {
    let mut doctor = Doctor::new();
    if let Some(dir) = &args.cases {
        doctor = doctor.cases(dir);
    }
    if let Some(dir) = &args.model {
        let config = Config::from_file(dir.join("config.json")).map_err(ascend_llm::Error::from)?;
        doctor = doctor.model(dir.display().to_string(), config);
    }
    let report = doctor.run_group(args.device.as_deref().unwrap_or_default());
    let printed = if args.json { print(format_args!("{}\n", json!(report))) } else { print(&report) };
    if report.passed { printed } else { Err(Error::ChecksFailed) }
}
