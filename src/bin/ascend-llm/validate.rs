//! `ascend-llm validate`

use std::ops::RangeInclusive;
use std::path::PathBuf;

use ascend_llm::checkpoint::{self, Checkpoint};
use ascend_llm::validate::{AgainstCpu, Validation};

use crate::args::{ModelArgs, token_id};
use crate::output::print;
use crate::{Error, Result, against_cpu, load};

/// Above any model's depth. It keeps a mistyped range from filling the memory.
const MAX_LAYER: usize = 1 << 16;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// A dump of scripts/dump_golden.py or --save, or tensors named by module: a .pt dict, a safetensors file, a folder
    /// of .npy files or an msprobe dump
    #[arg(long, value_name = "PATH", required_unless_present = "against")]
    #[arg(conflicts_with = "save_case")]
    golden: Option<PathBuf>,
    /// The prompt of golden tensors that have no input_ids, or of --against cpu [default there: a short sentence]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The prompt as token ids
    #[arg(long, value_name = "1,2,3", conflicts_with = "prompt", value_delimiter = ',', value_parser = token_id)]
    prompt_ids: Vec<u32>,
    /// Load and check only these layers [default: the whole model]
    #[arg(long, value_name = "0,3-5", value_delimiter = ',', value_parser = layer_range)]
    layers: Vec<RangeInclusive<usize>>,
    /// How many times its noise floor a module's own error may be; the other limits follow [default: 3]
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = tolerance)]
    tolerance: Option<f64>,
    /// Print one object with passed, first_failure and taps, in place of the table
    #[arg(long)]
    json: bool,
    /// Also write a web page with plots of error by depth, token and expert
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Also write this device's taps as a dump
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    against_cpu: against_cpu::CpuArgs,
}

pub fn run(args: &Args) -> Result {
    if args.golden.is_none() && (args.model.ranks() > 1 || args.model.expert_parallel) {
        let problem = "--against cpu compares single operators, on one device; use --golden to check several";
        return Err(ascend_llm::Error::InvalidInput(problem.into()).into());
    }
    if args.golden.is_none() && args.model.draft.is_on() {
        let problem = "--against cpu runs no draft head; use --golden to check one";
        return Err(ascend_llm::Error::InvalidInput(problem.into()).into());
    }
    if let Some(golden) = &args.golden {
        // A mistyped name should not cost a download.
        golden.metadata().map_err(|cause| Error::Input { name: golden.display().to_string(), cause })?;
    }
    let devices = load::devices(&args.model)?;
    let dir = checkpoint::locate_with_progress(&args.model.model, load::progress_bar("downloading"))?;
    let Some(golden) = &args.golden else {
        let checkpoint = Checkpoint::open_with(dir, &args.model.overrides())?;
        return against_cpu::run(&args.against_cpu, comparison(args), &checkpoint, &devices[0], args.json);
    };
    let overrides = args.model.draft.add_to(args.model.overrides());
    let mut validation = Validation::new(dir, golden).overrides(overrides).on_progress(load::layer_bar());
    if !args.layers.is_empty() {
        validation = validation.layers(args.layers.iter().cloned().flatten());
    }
    if let Some(text) = &args.prompt {
        validation = validation.prompt(text);
    }
    if !args.prompt_ids.is_empty() {
        validation = validation.prompt_ids(args.prompt_ids.clone());
    }
    validation = validation.expert_parallel(args.model.expert_parallel);
    if let Some(tolerance) = args.tolerance {
        validation = validation.tolerance(tolerance);
    }
    if let Some(path) = &args.report {
        validation = validation.save_html(path);
    }
    if let Some(path) = &args.save {
        validation = validation.save_taps(path);
    }
    let report = validation.run_sharded(&devices)?;

    let printed = if args.json { print(report.to_json() + "\n") } else { print(format_args!("{report}\n")) };
    // The verdict decides the exit status even if the reader has gone, as `head` does.
    let place = report.first_failure().map_or("a check at load", |tap| &tap.name);
    if report.passed() { printed } else { Err(Error::Invalidated(place.into())) }
}

fn comparison(args: &Args) -> AgainstCpu {
    let mut comparison = AgainstCpu::new();
    if let Some(text) = &args.prompt {
        comparison = comparison.prompt(text);
    }
    if !args.prompt_ids.is_empty() {
        comparison = comparison.prompt_ids(args.prompt_ids.clone());
    }
    if !args.layers.is_empty() {
        comparison = comparison.layers(args.layers.iter().cloned().flatten());
    }
    comparison
}

fn layer_range(text: &str) -> std::result::Result<RangeInclusive<usize>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last && last <= MAX_LAYER => Ok(first..=last),
        _ => Err("must be layer numbers and ascending ranges separated by commas, such as 0,3-5"),
    }
}

fn tolerance(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|&value: &f64| value > 0.0 && value.is_finite()).ok_or("must be a number above 0")
}
