//! `ascend-llm doctor`

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use ascend_llm::DeviceSpec;
use ascend_llm::checkpoint::Config;
use ascend_llm::doctor::{Doctor, Report};
use serde_json::json;

use crate::output::{note, print};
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
    /// Also run every sequence of operators and a built-in model, and take times. A crash or hang is reported by name
    #[arg(long)]
    full: bool,
    /// Also write the report to this file, as JSON. It holds no weights, prompts or secrets
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// With --full, how long one check may take before it counts as a hang
    #[arg(long, value_name = "SECONDS", default_value = "120", requires = "full")]
    timeout: NonZeroU64,
    /// How --full runs each of its parts
    #[arg(long, hide = true)]
    part: Option<PathBuf>,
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
    let devices = args.device.as_deref().unwrap_or_default();
    if let Some(part) = &args.part {
        return Ok(doctor.run_part(devices, part)?);
    }
    let report = if args.full { run_full(&doctor, args)? } else { doctor.run_group(devices) };
    let saved = save(args, &report);
    let printed = if args.json { print(format_args!("{}\n", json!(report))) } else { print(&report) };
    saved?;
    if report.passed { printed } else { Err(Error::ChecksFailed) }
}

/// The file is written before each part, so a bad path costs no wait and a host that goes down leaves a report.
fn run_full(doctor: &Doctor, args: &Args) -> Result<Report> {
    let program =
        std::env::current_exe().map_err(|cause| Error::Input { name: "this program's path".into(), cause })?;
    let start = |part: &Path| {
        let mut command = Command::new(&program);
        command.arg("doctor").arg("--part").arg(part).args(std::env::args_os().skip(2));
        command
    };
    let before_part = |report: &Report, part: &str| {
        save(args, report)?;
        note(format_args!("checking: {part}"));
        Ok(())
    };
    Ok(doctor.run_full(Duration::from_secs(args.timeout.get()), start, before_part)?)
}

fn save(args: &Args, report: &Report) -> ascend_llm::Result<()> {
    let Some(path) = &args.out else { return Ok(()) };
    std::fs::write(path, format!("{:#}\n", json!(report)))
        .map_err(|cause| ascend_llm::Error::InvalidInput(format!("cannot write {}: {cause}", path.display())))
}
